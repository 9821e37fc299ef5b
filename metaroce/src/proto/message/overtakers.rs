//! Which bytes later writes have stored ahead of earlier ones.
//!
//! Packets are placed as they arrive, so a late one could put old bytes over new. Holding the
//! later write back would cost a round trip whenever a program reuses a buffer. Instead each packet
//! that overtakes an unfinished message is noted here, and older packets leave its bytes alone.
//! While messages arrive in order, nothing is noted or looked up.

use std::collections::BTreeMap;
use std::ops::Range;

/// A bound on memory. Only a peer that withholds part of a message on purpose can reach it.
const MAX_NOTES: usize = 1 << 18;
const FIRST_SWEEP: usize = 64;

/// A message's place among those of its tag. Serial numbers count from zero and never wrap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub serial: u64,
    /// The serial of the first message that may still store anything.
    pub oldest: u64,
}

#[derive(Clone, Copy, Debug)]
struct Note {
    start: u128,
    serial: u64,
}

/// There are too many notes.
#[derive(Debug)]
pub(super) struct Overflow;

#[derive(Debug, Default)]
pub(super) struct Overtakers {
    /// Ranges that do not overlap, by their ends.
    notes: BTreeMap<u128, Note>,
    /// The highest serial among them.
    newest: u64,
    /// How many notes the last sweep left.
    swept: usize,
}

impl Overtakers {
    /// Gives `store` each part of `bytes` that no later message has stored, in rising order.
    #[inline]
    pub(super) fn filter<E: From<Overflow>>(
        &mut self,
        position: Position,
        bytes: Range<u128>,
        mut store: impl FnMut(Range<u128>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.sweep(position.oldest)?;
        let mut next = bytes.start;
        while next < bytes.end {
            let mut later =
                self.overlapping(next..bytes.end).filter(|(_, note)| note.serial > position.serial);
            let kept = later.next().map_or(bytes.end..bytes.end, |(end, note)| note.start..end);
            drop(later);
            if next < kept.start {
                store(next..kept.start)?;
                if position.serial > position.oldest {
                    self.note(next..kept.start, position.serial);
                }
            }
            next = kept.end;
        }
        Ok(())
    }

    /// Drops the notes that no unfinished message is older than. That is done when it clears them
    /// all, or when their number has doubled.
    fn sweep(&mut self, oldest: u64) -> Result<(), Overflow> {
        let is_due = self.newest <= oldest || self.notes.len() >= FIRST_SWEEP.max(2 * self.swept);
        if is_due && !self.notes.is_empty() {
            self.notes.retain(|_, note| note.serial > oldest);
            self.swept = self.notes.len();
        }
        if self.swept > MAX_NOTES { Err(Overflow) } else { Ok(()) }
    }

    fn overlapping(&self, bytes: Range<u128>) -> impl Iterator<Item = (u128, Note)> {
        let after = self.notes.range(bytes.start + 1..).map(|(&end, &note)| (end, note));
        after.take_while(move |(_, note)| note.start < bytes.end)
    }

    /// Gives `bytes` to `serial`, in place of the older messages that had any of them.
    fn note(&mut self, bytes: Range<u128>, serial: u64) {
        self.newest = self.newest.max(serial);
        while let Some((end, older)) = { self.overlapping(bytes.clone()).next() } {
            self.notes.remove(&end);
            if older.start < bytes.start {
                self.notes.insert(bytes.start, older);
            }
            if end > bytes.end {
                self.notes.insert(end, Note { start: bytes.end, ..older });
            }
        }
        // The packets of one message grow into one note.
        let joins = self.notes.get(&bytes.start).is_some_and(|before| before.serial == serial);
        let before = joins.then(|| self.notes.remove(&bytes.start)).flatten();
        let start = before.map_or(bytes.start, |before| before.start);
        match self.notes.range_mut(bytes.end + 1..).next() {
            Some((_, after)) if (after.start, after.serial) == (bytes.end, serial) => {
                after.start = start
            }
            _ => drop(self.notes.insert(bytes.end, Note { start, serial })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_order_of_arrival_leaves_what_the_order_of_sending_would() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut expected, mut packets) = ([0; 80], Vec::new());
            for serial in 0..40 {
                let start = random.u128(..60);
                for start in (start..).step_by(5).take(random.usize(1..=4)) {
                    expected[start as usize..][..5].fill(serial);
                    packets.push((serial + random.u64(..20), serial, start..start + 5));
                }
            }
            packets.sort_by_key(|&(arrival, ..)| arrival);
            let (mut overtakers, mut memory) = (Overtakers::default(), [0; 80]);
            for (place, (_, serial, bytes)) in packets.iter().enumerate() {
                let oldest = packets[place..].iter().map(|&(_, serial, _)| serial).min().unwrap();
                let store = |part: Range<u128>| {
                    memory[part.start as usize..part.end as usize].fill(*serial);
                    Ok::<_, Overflow>(())
                };
                overtakers
                    .filter(Position { serial: *serial, oldest }, bytes.clone(), store)
                    .unwrap();
            }
            assert_eq!(memory, expected, "seed {seed}");
        }
    }

    #[test]
    fn notes_are_bounded_while_a_message_is_held_back_and_go_with_it() {
        let mut overtakers = Overtakers::default();
        let mut store = |serial, oldest, at: u128| {
            overtakers
                .filter(Position { serial, oldest }, 2 * at..2 * at + 1, |_| Ok::<_, Overflow>(()))
        };
        assert!((0..3 * MAX_NOTES as u128).any(|at| store(1, 0, at).is_err()));
        assert!(store(1, 1, 0).is_ok() && overtakers.notes.is_empty());
    }
}
