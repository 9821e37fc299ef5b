//! Schedules that cut data into pieces, and keep several under way.

use std::ops::Range;

use super::{Seat, Step, part, share};

impl Seat {
    /// A reduce-scatter and then an all-gather. Each element is reduced at one rank and copied
    /// to the others, so all get the same bits.
    pub(super) fn ring_all_reduce(self, len: usize) -> Vec<Step> {
        let complete = self.ranks - 1;
        self.ring(len, 2 * complete, 1, |hop, at| {
            ((hop <= complete).then_some(at), (hop >= complete).then_some(at))
        })
    }

    pub(super) fn ring_reduce_scatter(self, len: usize) -> Vec<Step> {
        let (hops, own) = (self.ranks - 1, share(len, self.ranks, self.rank));
        self.ring(len, hops, 1, |hop, at| (Some(at), (hop == hops).then(|| at - own.start)))
    }

    pub(super) fn ring_all_gather(self, len: usize) -> Vec<Step> {
        let own = share(len, self.ranks, self.rank);
        self.ring(len, self.ranks - 1, 0, |hop, at| ((hop == 0).then(|| at - own.start), Some(at)))
    }

    /// Sends each rank's share `hops` hops round the ring, from the rank `lead` after its owner.
    /// `access` says where to read and to write a piece, given its hops so far and its offset.
    ///
    /// `depth` pieces of each share make the whole trip before the next ones start, so that they
    /// are still in the cache when they come back.
    fn ring(
        self,
        len: usize,
        hops: usize,
        lead: usize,
        access: impl Fn(usize, usize) -> (Option<usize>, Option<usize>),
    ) -> Vec<Step> {
        let pieces = self.pieces(len.div_ceil(self.ranks));
        let step = |hop: usize, piece: usize| {
            let span = part(&share(len, self.ranks, self.behind(lead + hop)), pieces, piece);
            let (read, write) = access(hop, span.start);
            let (from, to) =
                ((hop > 0).then(|| self.behind(1)), (hop < hops).then(|| self.ahead(1)));
            Step { len: span.len(), from, read, write, to }
        };
        if hops == 0 {
            return (0..pieces).map(|piece| step(0, piece)).collect();
        }
        let mut steps: Vec<_> = (0..pieces.min(self.depth)).map(|piece| step(0, piece)).collect();
        for first in (0..pieces).step_by(self.depth) {
            let batch = first..pieces.min(first + self.depth);
            for hop in 1..hops {
                steps.extend(batch.clone().map(|piece| step(hop, piece)));
            }
            // Each piece that ends its trip makes room for a new one, so the ring never drains.
            for piece in batch {
                steps.push(step(hops, piece));
                steps.extend((piece + self.depth < pieces).then(|| step(0, piece + self.depth)));
            }
        }
        steps
    }

    /// Broadcast along the ranks from the root on.
    pub(super) fn chain(self, root: usize, len: usize) -> Vec<Step> {
        let from = (self.rank != root).then(|| self.behind(1));
        let to = Some(self.ahead(1)).filter(|&next| next != root);
        let pieces = self.pieces(len);
        let step = |span: Range<usize>| {
            let (read, write) = (from.is_none().then_some(span.start), from.map(|_| span.start));
            Step { len: span.len(), from, read, write, to }
        };
        (0..pieces).map(|piece| step(share(len, pieces, piece))).collect()
    }

    /// All-to-all of `block` elements a pair. At any time each rank is the target of one other.
    pub(super) fn pairwise(self, block: usize) -> Vec<Step> {
        let pieces = self.pieces(block);
        let span = |peer: usize, index: usize| {
            let span = part(&(peer * block..(peer + 1) * block), pieces, index % pieces);
            (span.len(), Some(span.start))
        };
        let send = |index: usize| {
            let to = self.ahead(1 + index / pieces);
            let (len, read) = span(to, index);
            Step { len, read, to: Some(to), ..Step::default() }
        };
        let receive = |index: usize| {
            let from = self.behind(1 + index / pieces);
            let (len, write) = span(from, index);
            Step { len, from: Some(from), write, ..Step::default() }
        };
        let messages = (self.ranks - 1) * pieces;
        let mut steps: Vec<_> = (0..messages.min(self.depth)).map(send).collect();
        let own = Some(self.rank * block);
        steps.push(Step { len: block, read: own, write: own, ..Step::default() });
        for index in 0..messages {
            steps.push(receive(index));
            steps.extend((index + self.depth < messages).then(|| send(index + self.depth)));
        }
        steps
    }
}
