//! What `--verify` sends and expects.

use std::collections::BTreeMap;

use super::Fault;

/// Names a message by its queue pair and its place in that pair's order, and so fixes its bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pattern {
    pub(super) qp: usize,
    pub(super) number: u64,
}

impl Pattern {
    /// Odd, so that no word comes twice in a message.
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

    fn words(self) -> impl Iterator<Item = u64> {
        // Mixed, so that no message is a shifted copy of one near it.
        let mut word = (self.number ^ (self.qp as u64) << 48).wrapping_add(1);
        for _ in 0..2 {
            word = word.wrapping_mul(Self::STEP);
            word ^= word >> 32;
        }
        std::iter::repeat_with(move || {
            word = word.wrapping_add(Self::STEP);
            word
        })
    }

    pub(super) fn fill(self, bytes: &mut [u8]) {
        let (mut words, (whole, tail)) = (self.words(), bytes.as_chunks_mut());
        whole.iter_mut().zip(&mut words).for_each(|(room, word)| *room = word.to_le_bytes());
        tail.iter_mut().zip(words.flat_map(u64::to_le_bytes)).for_each(|(room, byte)| *room = byte);
    }

    /// Checks that `bytes` are this message, and `len` of them.
    pub(super) fn check(self, bytes: &[u8], len: usize) -> Result<(), Fault> {
        if bytes.len() != len {
            return Err(self.mismatch(format!("has {} bytes instead of {len}", bytes.len())));
        }
        let (mut words, (whole, tail)) = (self.words(), bytes.as_chunks());
        let pairs = whole.iter().zip(&mut words);
        let wrong = pairs.fold(0, |wrong, (found, word)| wrong | u64::from_le_bytes(*found) ^ word);
        if wrong == 0 && words.flat_map(u64::to_le_bytes).take(tail.len()).eq(tail.iter().copied())
        {
            return Ok(());
        }
        let expected = self.words().flat_map(u64::to_le_bytes);
        let offset = bytes.iter().zip(expected).take_while(|(found, byte)| *found == byte).count();
        Err(self.mismatch(format!("is wrong at byte {offset}")))
    }

    fn mismatch(self, how: String) -> Fault {
        Fault::Mismatch(format!("message {} of queue pair {} {how}", self.number, self.qp))
    }
}

/// The values that fetch-and-adds of one have returned, as runs from a start to an end.
#[derive(Default)]
pub(super) struct Tickets(BTreeMap<u64, u64>);

impl Tickets {
    /// Notes `value`, which came when `posted` additions had been posted.
    pub(super) fn take(&mut self, value: u64, posted: u64) -> Result<(), Fault> {
        let before = self.0.range(..=value).next_back().map(|(&start, &end)| start..end);
        let start = match before {
            _ if value >= posted => {
                return Err(Fault::Mismatch(format!("{posted} additions returned {value}")));
            }
            Some(run) if run.contains(&value) => {
                return Err(Fault::Mismatch(format!("two additions returned {value}")));
            }
            Some(run) if run.end == value => run.start,
            _ => value,
        };
        // If no value repeats and each is below the number of additions, then in the end every
        // value from zero up to that number has come once.
        let end = self.0.remove(&(value + 1)).unwrap_or(value + 1);
        self.0.insert(start, end);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATTERN: Pattern = Pattern { qp: 3, number: 7 };

    fn message(pattern: Pattern, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(&mut bytes);
        bytes
    }

    #[test]
    fn any_wrong_bit_is_located() {
        for len in [0, 1, 8, 21] {
            PATTERN.check(&message(PATTERN, len), len).unwrap();
            for bit in 0..8 * len {
                let mut bytes = message(PATTERN, len);
                bytes[bit / 8] ^= 1 << (bit % 8);
                let fault = PATTERN.check(&bytes, len).unwrap_err().to_string();
                assert!(fault.ends_with(&format!("at byte {}", bit / 8)), "{fault}");
            }
        }
    }

    #[test]
    fn other_messages_offsets_and_lengths_do_not_pass() {
        for bytes in [
            message(Pattern { qp: 4, ..PATTERN }, 512),
            message(Pattern { number: 8, ..PATTERN }, 512),
            message(PATTERN, 768).split_off(256),
            message(PATTERN, 511),
        ] {
            assert!(PATTERN.check(&bytes, 512).is_err());
        }
    }

    #[test]
    fn each_ticket_is_taken_once() {
        let mut tickets = Tickets::default();
        for value in [2, 0, 4, 1, 3] {
            tickets.take(value, 5).unwrap();
            assert!(tickets.take(value, 5).is_err());
        }
        assert_eq!(tickets.0, BTreeMap::from([(0, 5)]));
        assert!(tickets.take(5, 5).is_err());
    }
}
