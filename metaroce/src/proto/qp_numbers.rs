//! The numbers that a device gives its queue pairs.

use std::ops::Range;

use super::{Error, limits};
use crate::wire::QpNum;

/// Numbers go round, so that none is used again soon.
#[derive(Debug)]
pub(super) struct QpNumbers {
    range: Range<u32>,
    next: u32,
}

impl QpNumbers {
    /// The first of `range` is the [`reserved`](Self::reserved) one. `salt` picks where the rest start.
    pub(super) fn new(range: Range<u32>, salt: u64) -> Self {
        let range = range.start + 1..range.end;
        Self { next: range.start + (salt % range.len() as u64) as u32, range }
    }

    /// The number that packets of no connection come from.
    pub(super) fn reserved(&self) -> QpNum {
        QpNum(self.range.start - 1)
    }

    /// The next number that is free. `taken` is how many are not.
    pub(super) fn draw(
        &mut self,
        taken: usize,
        is_free: impl Fn(QpNum) -> bool,
    ) -> Result<QpNum, Error> {
        limits::check("queue pairs", taken + 1, limits::MAX_QPS.min(self.range.len()))?;
        loop {
            let num = QpNum(self.next);
            self.next = if num.0 + 1 < self.range.end { num.0 + 1 } else { self.range.start };
            if is_free(num) {
                return Ok(num);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_go_round_past_those_in_use_and_the_reserved_one() {
        let mut numbers = QpNumbers::new(10..14, 1);
        let drawn = [(); 3].map(|()| numbers.draw(1, |num| num.0 != 13).unwrap().0);
        assert_eq!((drawn, numbers.reserved()), ([12, 11, 12], QpNum(10)));
        assert!(numbers.draw(3, |_| false).is_err());
    }
}
