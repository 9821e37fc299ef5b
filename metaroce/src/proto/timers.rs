//! The queue pairs' timers, earliest first.

use rustc_hash::FxHashMap;

use super::Time;
use crate::wire::QpNum;

/// A binary heap in which an entry can be moved or removed. A B-tree would do the same, but it
/// allocates and frees nodes as timers come and go.
#[derive(Debug, Default)]
pub(super) struct Timers {
    heap: Vec<(Time, QpNum)>,
    places: FxHashMap<QpNum, usize>,
}

impl Timers {
    pub(super) fn len(&self) -> usize {
        self.heap.len()
    }

    pub(super) fn first(&self) -> Option<(Time, QpNum)> {
        self.heap.first().copied()
    }

    /// Sets the one timer of `qp`.
    #[inline(never)]
    pub(super) fn set(&mut self, qp: QpNum, at: Time) {
        let place = self.places.get(&qp).copied().unwrap_or_else(|| {
            self.heap.push((at, qp));
            self.heap.len() - 1
        });
        self.sift(place, (at, qp));
    }

    pub(super) fn remove(&mut self, qp: QpNum) {
        if let Some(place) = self.places.remove(&qp)
            && let Some(last) = self.heap.pop()
            && place < self.heap.len()
        {
            self.sift(place, last);
        }
    }

    /// Puts `entry` where it belongs, starting from the vacant `place`.
    fn sift(&mut self, mut place: usize, entry: (Time, QpNum)) {
        loop {
            let parent = place.checked_sub(1).map(|before| before / 2);
            let children = 2 * place + 1..self.heap.len().min(2 * place + 3);
            let later_parent = parent.filter(|&parent| self.heap[parent] > entry);
            let earlier_child =
                || children.min_by_key(|&child| self.heap[child]).filter(|&c| self.heap[c] < entry);
            let Some(next) = later_parent.or_else(earlier_child) else { break };
            self.put(place, self.heap[next]);
            self.heap[next] = entry;
            place = next;
        }
        self.put(place, entry);
    }

    fn put(&mut self, place: usize, entry: (Time, QpNum)) {
        self.heap[place] = entry;
        self.places.insert(entry.1, place);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_first_is_always_the_earliest(changes: Vec<(u8, Option<u8>)>) {
            let (mut timers, mut model) = (Timers::default(), BTreeMap::new());
            let changes = changes.into_iter().map(|(qp, at)| (QpNum(u32::from(qp) % 32), at));
            for (qp, at) in changes.chain((0..32).map(|qp| (QpNum(qp), None))) {
                if let Some(at) = at.map(|nanos| Time::from_nanos(nanos.into())) {
                    timers.set(qp, at);
                    model.insert(qp, at);
                } else {
                    timers.remove(qp);
                    model.remove(&qp);
                }
                prop_assert_eq!(timers.first(), model.iter().map(|(&qp, &at)| (at, qp)).min());
                prop_assert_eq!(timers.len(), model.len());
            }
        }
    }
}
