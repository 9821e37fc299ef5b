//! Runs: data packets that follow each other in their flow and in their message. Their headers
//! differ only in the FSN, the POSN and the A bit, so a run is written from one template, and read
//! by comparing with one.

use std::ops::Range;

use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cursor::Writer;
use super::data::ACK_REQUEST;
use super::packet::{BASE_LEN, MCRC_LEN, Mcrc, decode_covered, lay_out};
use super::{Body, Data, DecodeError, Header, Packet};

/// The length of a [`Front`], and the most that follows it in a run: a RETH.
const FRONT: usize = size_of::<Front>();
const BACK: usize = 16;

/// The base header and the METH, which every data packet starts with.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Front {
    base: [u8; BASE_LEN],
    /// The FSN, the UNA, the tag, the flags and the POSN.
    place: U64,
    rest: [u8; 12],
}

/// What `place` gains from one packet to the next. No run goes past the last POSN.
const STEP: u64 = 1 << 48 | 1;
const A_BIT: u64 = (ACK_REQUEST as u64) << 16;

/// Writes the headers of a run's packets, one after another.
pub(crate) struct Template {
    front: Front,
    back: [u8; BACK],
    /// How much of those two is headers.
    len: usize,
    /// The [`Front::place`] of the next packet, and of the one that gets the A bit.
    place: u64,
    asking: u64,
}

impl Template {
    /// For a run that starts with `first`, which is a full packet and not the last of its message.
    /// The one that is `asks` packets later gets the A bit.
    #[inline]
    pub(crate) fn new(first: &Header, asks: Option<u16>) -> Self {
        let mut bytes = [0; FRONT + BACK + MCRC_LEN];
        let len = lay_out(&mut bytes, first, 0, |_| {}) - MCRC_LEN;
        let Laid { front, back, .. } = zerocopy::transmute!(bytes);
        let place = front.place.get();
        // No run is long enough to reach the last of these.
        let asking = place.wrapping_add(u64::from(asks.unwrap_or(u16::MAX)) * STEP);
        Self { front, back, len, place, asking }
    }

    /// Writes the next packet's headers at the start of `out`, and returns the rest of that.
    /// It may overwrite the first [`BACK`] bytes of the rest, which saves a branch.
    #[inline]
    pub(crate) fn write_next<'a>(&mut self, out: &'a mut [u8]) -> &'a mut [u8] {
        let asks = if self.place == self.asking { A_BIT } else { 0 };
        let mut to = Writer(&mut out[..FRONT + BACK]);
        to.put(self.front);
        to.put(self.back);
        Writer(&mut out[BASE_LEN..]).put(U64::new(self.place | asks));
        self.place = self.place.wrapping_add(STEP);
        &mut out[self.len..]
    }
}

/// Room for any packet of a run, without its payload.
#[derive(FromBytes)]
#[repr(C)]
struct Laid {
    front: Front,
    back: [u8; BACK],
    _mcrc: [u8; MCRC_LEN],
}

/// The packets of a train that continue the run of a packet before them. Their mCRCs are checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Followers<'a> {
    /// The whole packets, end to end.
    packets: &'a [u8],
    packet_len: usize,
    headers_len: usize,
    count: u16,
}

impl<'a> Followers<'a> {
    /// Finds the packets at the start of `rest` that continue the run of `leader`, whose datagram
    /// is `bytes`.
    #[inline]
    pub(crate) fn find(leader: &Packet<'_>, bytes: &[u8], rest: &'a [u8]) -> Option<Self> {
        let Body::Data(Data { meth, op }) = &leader.header.body else { return None };
        if !op.may_continue() || meth.pad != 0 {
            return None;
        }
        let (packet_len, headers_len) = (bytes.len(), BASE_LEN + op.headers_len());
        let (first, more) = Front::read_from_prefix(bytes).ok()?;
        let back = more.first_chunk::<BACK>().filter(|_| headers_len > FRONT);
        let (fresh, mut place) = (Mcrc::new(), first.place.get() & !A_BIT);
        let follows = |packet: &&[u8]| {
            place = place.wrapping_add(STEP);
            let Some((covered, crc)) = packet.split_last_chunk() else { return false };
            let Ok((front, more)) = Front::read_from_prefix(covered) else { return false };
            (front.base, front.rest) == (first.base, first.rest)
                && front.place.get() & !A_BIT == place
                && back.is_none_or(|back| more.first_chunk() == Some(back))
                && fresh.of([covered]) == *crc
        };
        let count = rest
            .chunks_exact(packet_len)
            .take((u16::MAX - meth.posn.0).into())
            .take_while(follows)
            .count();
        Self { packets: rest, packet_len, headers_len, count: 0 }.first(count)
    }

    /// The first `count` of them, unless that is none.
    fn first(self, count: usize) -> Option<Self> {
        let packets = &self.packets[..count * self.packet_len];
        (count > 0).then_some(Self { packets, count: count as u16, ..self })
    }

    /// No more than `most` of them, unless that is none.
    pub(crate) fn at_most(self, most: u32) -> Option<Self> {
        self.first(most.min(self.count.into()) as usize)
    }

    pub(crate) fn count(&self) -> u16 {
        self.count
    }

    /// The length of each payload.
    pub(crate) fn payload_len(&self) -> usize {
        self.packet_len - self.headers_len - MCRC_LEN
    }

    /// Whether any has the A bit.
    pub(crate) fn ask_for_ack(&self) -> bool {
        let fronts = self.packets.chunks_exact(self.packet_len).map(Front::read_from_prefix);
        fronts.flatten().rev().any(|(front, _)| front.place.get() & A_BIT != 0)
    }

    /// Decodes each packet by itself, after skipping the `first` so many.
    pub(crate) fn decode_from(
        self,
        first: u16,
    ) -> impl Iterator<Item = Result<Packet<'a>, DecodeError>> {
        let packets = self.packets.chunks_exact(self.packet_len).skip(first.into());
        packets.map(|packet| decode_covered(&packet[..packet.len() - MCRC_LEN]))
    }

    /// The parts that hold `range` of the payloads, as if those were laid end to end.
    #[inline]
    pub(crate) fn parts(&self, range: Range<usize>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let (len, start) = (self.payload_len(), self.headers_len);
        let (mut skip, mut left) = (range.start % len, range.len());
        let packets = self.packets[range.start / len * self.packet_len..].chunks(self.packet_len);
        packets.map_while(move |packet| {
            let part = &packet[start + skip..start + len.min(skip + left)];
            (skip, left) = (0, left - part.len());
            (!part.is_empty()).then_some(part)
        })
    }
}
