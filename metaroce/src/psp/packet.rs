//! The PSP format, version 0: a header of 16 bytes, the packet under AES-128-GCM, and the ICV.

use std::fmt;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The length of the header.
pub const HEADER_LEN: usize = size_of::<Header>();
/// The length of the integrity check value that ends a packet.
pub const ICV_LEN: usize = 16;
/// The bytes of a sealed packet that are not its contents.
pub const FRAMING: usize = HEADER_LEN + ICV_LEN;
/// How much longer a Meta-RoCE packet is when sealed. The ICV takes the place of the mCRC (4.1).
pub const OVERHEAD: usize = FRAMING - 4;

/// Meta-RoCE has no IP protocol number, so it takes one that RFC 3692 leaves for experiments.
const EXPERIMENTAL: u8 = 253;
const NO_NEXT_HEADER: u8 = 59;
/// The header's length beyond 8 bytes, in units of 8, when it has no cookie.
const EXTENSION: u8 = 1;
/// Version 0, no cookie, and the bit that is always set.
const FLAGS: u8 = 0x01;
/// The sample and drop bits, which ask nothing of software.
const IGNORED_FLAGS: u8 = 0xc0;
const CLEAR_WORDS_MASK: u8 = 0x3f;

/// A security parameter index: the receiver's name for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spi(pub u32);

impl Spi {
    /// The top bit selects one of a NIC's master keys, and the rest must not be zero.
    pub(super) fn random() -> Option<Self> {
        getrandom::u32().ok().map(|bits| Self((bits >> 1).max(1)))
    }
}

/// The start of a sealed packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    next_header: u8,
    extension: u8,
    /// How many words after the header are authenticated but not encrypted. We leave none.
    clear_words: u8,
    flags: u8,
    spi: U32,
    iv: U64,
}

impl Header {
    /// The header of `datagram`, if that has the shape of a sealed packet. It proves nothing.
    #[inline]
    pub fn of(datagram: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(datagram).ok()?;
        let known = header.extension == EXTENSION && header.flags & !IGNORED_FLAGS == FLAGS;
        (known && datagram.len() >= header.clear_len() + ICV_LEN).then_some(header)
    }

    /// The key that it names.
    pub fn spi(&self) -> Spi {
        Spi(self.spi.get())
    }

    /// Its number under that key.
    pub fn iv(&self) -> u64 {
        self.iv.get()
    }

    fn clear_len(&self) -> usize {
        HEADER_LEN + 4 * usize::from(self.clear_words & CLEAR_WORDS_MASK)
    }

    fn nonce(&self) -> Nonce {
        let [_, _, _, _, spi_and_iv @ ..]: [u8; HEADER_LEN] = zerocopy::transmute!(*self);
        Nonce::assume_unique_for_key(spi_and_iv)
    }
}

/// The key of one direction.
pub struct TrafficKey {
    spi: Spi,
    key: LessSafeKey,
}

impl TrafficKey {
    /// The length of a key in bytes.
    pub const LEN: usize = 16;

    /// The key `bytes`, by the name `spi`.
    pub fn new(spi: Spi, bytes: &[u8; Self::LEN]) -> Self {
        let key = UnboundKey::new(&AES_128_GCM, bytes).expect("the length is that of AES-128");
        Self { spi, key: LessSafeKey::new(key) }
    }

    /// Its name.
    pub fn spi(&self) -> Spi {
        self.spi
    }

    /// Seals in place a `packet` that has room for the header and the ICV around its contents.
    /// **An `iv` must never be used twice.**
    ///
    /// # Panics
    ///
    /// If `packet` is shorter than [`FRAMING`].
    #[inline]
    pub fn seal(&self, iv: u64, packet: &mut [u8]) {
        let (start, rest) = packet.split_at_mut(HEADER_LEN);
        let (contents, icv) = rest.split_at_mut(rest.len() - ICV_LEN);
        let header = Header {
            next_header: if contents.is_empty() { NO_NEXT_HEADER } else { EXPERIMENTAL },
            extension: EXTENSION,
            clear_words: 0,
            flags: FLAGS,
            spi: self.spi.0.into(),
            iv: iv.into(),
        };
        start.copy_from_slice(header.as_bytes());
        let tag = self.key.seal_in_place_separate_tag(header.nonce(), Aad::from(start), contents);
        icv.copy_from_slice(tag.expect("AES-GCM takes 64 GiB at once").as_ref());
    }

    /// Opens `packet` in place and gives its contents, if its ICV is right.
    #[inline]
    pub fn open<'a>(&self, packet: &'a mut [u8]) -> Option<&'a [u8]> {
        let header = Header::of(packet)?;
        let (clear, sealed) = packet.split_at_mut(header.clear_len());
        self.key.open_in_place(header.nonce(), Aad::from(clear), sealed).ok()?;
        Some(&packet[HEADER_LEN..packet.len() - ICV_LEN])
    }
}

impl fmt::Debug for TrafficKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrafficKey").field("spi", &self.spi).finish_non_exhaustive()
    }
}

/// `contents` with room around them, ready to be sealed.
pub fn framed(contents: &[u8]) -> Vec<u8> {
    [&[0; HEADER_LEN], contents, &[0; ICV_LEN]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> TrafficKey {
        TrafficKey::new(Spi(0x1234_5678), b"sixteen byte key")
    }

    fn sealed() -> Vec<u8> {
        let mut packet = framed(b"twelve bytes");
        key().seal(0x0102_0304_0506_0708, &mut packet);
        packet
    }

    fn hex(text: &str) -> Vec<u8> {
        let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
        (0..text.len()).step_by(2).map(byte).collect()
    }

    /// Both packets are what Scapy 2.8's PSP layer made of the same key, IV and contents.
    #[test]
    fn packets_are_those_of_another_implementation() {
        let plain = "fd010001123456780102030405060708f7116918978a9efa97a1791fbd184cce58ce7e5baf577120cab961a6";
        assert_eq!(sealed(), hex(plain));
        let sampled_with_a_clear_word = "fd0101811234567801020304050607087477656cf5032c16989bdbeba7d8f2c60779ff16826b097ef92bea10";
        for packet in [plain, sampled_with_a_clear_word] {
            assert_eq!(key().open(&mut hex(packet)), Some(&b"twelve bytes"[..]));
        }
    }

    #[test]
    fn no_bit_can_change_and_no_byte_can_go() {
        let good = sealed();
        for bit in 0..8 * good.len() {
            let mut packet = good.clone();
            packet[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(key().open(&mut packet), None, "bit {bit}");
        }
        for len in 0..good.len() {
            assert_eq!(key().open(&mut good.clone()[..len]), None, "{len} bytes");
        }
    }
}
