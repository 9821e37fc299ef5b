//! Which IVs of one key have come before.
//!
//! Packets overtake each other in whole trains, and an ack can pass a deep queue of data, so a
//! bitmap would have to be very wide. This keeps the gaps instead. A late packet is taken however
//! late it is, and while packets come in order there is nothing to keep.

use std::collections::VecDeque;
use std::ops::Range;

/// Beyond this the oldest gap is forgotten, and its packets count as replays. Most gaps that live
/// so long are losses, which never fill.
const MAX_GAPS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct ReplayWindow {
    /// One more than the highest IV so far.
    next: u64,
    /// The IVs below that which have not come, lowest first. No range is empty.
    gaps: VecDeque<Range<u64>>,
}

impl ReplayWindow {
    /// Notes the IV of an authentic packet, and says whether it is new.
    #[inline]
    pub(super) fn admit(&mut self, iv: u64) -> bool {
        let Some(after) = iv.checked_add(1) else { return false };
        if iv < self.next {
            return self.fill(iv);
        }
        if iv > self.next {
            self.insert(self.gaps.len(), self.next..iv);
        }
        self.next = after;
        true
    }

    fn fill(&mut self, iv: u64) -> bool {
        let place = self.gaps.partition_point(|gap| gap.end <= iv);
        let Some(gap) = self.gaps.get_mut(place).filter(|gap| gap.contains(&iv)) else {
            return false;
        };
        let (below, above) = (gap.start..iv, iv + 1..gap.end);
        match (below.is_empty(), above.is_empty()) {
            (true, true) => drop(self.gaps.remove(place)),
            (true, false) => *gap = above,
            (false, true) => *gap = below,
            (false, false) => {
                *gap = above;
                self.insert(place, below);
            }
        }
        true
    }

    fn insert(&mut self, place: usize, gap: Range<u64>) {
        self.gaps.insert(place, gap);
        if self.gaps.len() > MAX_GAPS {
            self.gaps.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_iv_is_admitted_once_in_any_order(ivs in prop::collection::vec(0..100u64, 0..300)) {
            let (mut window, mut seen) = (ReplayWindow::default(), HashSet::new());
            for iv in ivs {
                prop_assert_eq!(window.admit(iv), seen.insert(iv));
            }
        }
    }

    #[test]
    fn a_packet_that_a_million_have_overtaken_is_still_admitted() {
        let mut window = ReplayWindow::default();
        assert!((1..=1_000_000).all(|iv| window.admit(iv)));
        assert!(window.admit(0) && !window.admit(0));
        assert!(window.gaps.is_empty());
    }

    #[test]
    fn a_forgotten_gap_admits_nothing() {
        let mut window = ReplayWindow::default();
        assert!((0..=MAX_GAPS as u64).all(|n| window.admit(2 * n + 1)));
        assert_eq!(window.gaps.len(), MAX_GAPS);
        assert_eq!([0, 1, 2].map(|iv| window.admit(iv)), [false, false, true]);
        assert!(!window.admit(u64::MAX));
    }
}
