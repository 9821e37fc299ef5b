//! Schedules for data so small that the number of hops is all that counts.

use super::{Seat, Step, share};

impl Seat {
    /// Repeats `steps`, given an offset and a length, for each message that `len` elements take.
    pub(super) fn piecewise(
        self,
        len: usize,
        steps: impl Fn(usize, usize) -> Vec<Step>,
    ) -> Vec<Step> {
        let pieces = self.pieces(len);
        let spans = (0..pieces).map(|piece| share(len, pieces, piece));
        spans.flat_map(|span| steps(span.start, span.len())).collect()
    }

    /// All-reduce by recursive doubling among the largest power of two of ranks. Each rank beyond
    /// those hands its input to one of them, and gets the result back.
    ///
    /// Partners reduce the same two values in opposite order. They get the same bits because the
    /// reductions commute exactly.
    pub(super) fn doubling(self, at: usize, len: usize) -> Vec<Step> {
        let send = |to| Step { len, read: Some(at), to: Some(to), ..Step::default() };
        let store = |from| Step { len, from: Some(from), write: Some(at), ..Step::default() };
        let reduce = |from| Step { read: Some(at), ..store(from) };

        let core = 1 << self.ranks.ilog2();
        if let Some(host) = self.rank.checked_sub(core) {
            return vec![send(host), store(host)];
        }
        let extra = Some(self.rank + core).filter(|&extra| extra < self.ranks);
        let partners = (0..self.ranks.ilog2()).map(|bit| self.rank ^ (1 << bit));
        let swaps = partners.flat_map(|partner| [send(partner), reduce(partner)]);
        extra.map(reduce).into_iter().chain(swaps).chain(extra.map(send)).collect()
    }

    /// Broadcast down a binomial tree.
    pub(super) fn tree(self, root: usize, at: usize, len: usize) -> Vec<Step> {
        let place = self.behind(root);
        let parent = place.checked_ilog2().map(|bit| self.behind(1 << bit));
        let receive = Step { len, from: parent, write: Some(at), ..Step::default() };
        let sends = (0..usize::BITS)
            .map(|bit| 1 << bit)
            .take_while(|&distance| distance < self.ranks - place)
            .filter(|&distance| distance > place)
            .map(|distance| Some(self.ahead(distance)))
            .map(|to| Step { len, read: Some(at), to, ..Step::default() });
        parent.map(|_| receive).into_iter().chain(sends).collect()
    }
}
