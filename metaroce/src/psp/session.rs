//! The two keys that one handshake gives, and what keeps each from being used twice.

use super::fork::Generation;
use super::packet::{Header, Spi, TrafficKey};
use super::replay::ReplayWindow;

#[derive(Debug)]
pub(super) struct Session {
    pub sending: Sending,
    pub receiving: Receiving,
}

/// The only user of a key's IVs. It cannot be cloned, and lives in no file.
#[derive(Debug)]
pub(super) struct Sending {
    key: TrafficKey,
    next_iv: u64,
    /// After so many packets it should be replaced. It stops at twice as many.
    allowance: u64,
    /// A forked child has a copy of `next_iv`, so only this process may seal.
    process: Generation,
}

impl Sending {
    pub(super) fn new(key: TrafficKey, allowance: u64, process: Generation) -> Self {
        Self { key, next_iv: 0, allowance, process }
    }

    /// Seals all packets of `train`, each but the last of `segment` bytes, or else none.
    #[inline]
    #[must_use]
    pub(super) fn seal(&mut self, segment: usize, train: &mut [u8]) -> bool {
        let packets = train.chunks_mut(segment);
        if self.next_iv + packets.len() as u64 > 2 * self.allowance || !self.process.is_current() {
            return false;
        }
        for packet in packets {
            self.key.seal(self.next_iv, packet);
            self.next_iv += 1;
        }
        true
    }

    pub(super) fn needs_replacing(&self) -> bool {
        self.next_iv >= self.allowance
    }
}

/// Why a sealed packet was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    UnknownSpi,
    Forged,
    Replayed,
}

#[derive(Debug)]
pub(super) struct Receiving {
    key: TrafficKey,
    window: ReplayWindow,
}

impl Receiving {
    pub(super) fn new(key: TrafficKey) -> Self {
        Self { key, window: ReplayWindow::default() }
    }

    pub(super) fn spi(&self) -> Spi {
        self.key.spi()
    }

    /// The contents of `packet`, which starts with `header`. Only an authentic one moves the
    /// window.
    #[inline]
    pub(super) fn open<'a>(
        &mut self,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Result<&'a [u8], Rejection> {
        let contents = self.key.open(packet).ok_or(Rejection::Forged)?;
        self.window.admit(header.iv()).then_some(contents).ok_or(Rejection::Replayed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::psp::packet::{FRAMING, framed};

    fn sending(allowance: u64) -> Sending {
        Sending::new(TrafficKey::new(Spi(1), &[7; 16]), allowance, Generation::current().unwrap())
    }

    #[test]
    fn a_key_counts_its_packets_and_stops_at_twice_its_allowance() {
        let (mut key, mut ivs) = (sending(3), Vec::new());
        for (packets, sealed, worn) in [(2, true, false), (3, true, true), (2, false, true)] {
            let mut train = vec![0; packets * FRAMING];
            assert_eq!((key.seal(FRAMING, &mut train), key.needs_replacing()), (sealed, worn));
            ivs.extend(train.chunks(FRAMING).filter_map(Header::of).map(|header| header.iv()));
        }
        assert_eq!(ivs, [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_forked_child_seals_nothing_under_its_parents_key() {
        let (mut key, mut packet) = (sending(3), framed(b"contents"));
        assert!(!crate::psp::fork::in_a_child(|| key.seal(packet.len(), &mut packet)));
        assert!(key.seal(packet.len(), &mut packet));
    }
}
