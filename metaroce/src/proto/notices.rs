//! Packets that are built when their cause occurs and never merged with another: NAKs,
//! RNR-Cancels, echoes, and acks that cannot wait.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::Route;
use super::limits::MAX_QPS;
use crate::wire::{Body, Header, QpNum};

/// How many notices may wait in all. Dropping one is safe: the peer repeats whatever caused it.
const SHARED: usize = 4096;
/// How many notices without payload each queue pair may have waiting even when the queue is full,
/// so that one peer cannot crowd out the answers to another.
const RESERVED: u32 = 4;

#[derive(Debug)]
pub(crate) struct Notice {
    pub route: Route,
    pub header: Header,
    pub payload: Bytes,
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    queue: VecDeque<Notice>,
    /// How many at the front are acks that report a flow's window. They go first, or a later ack of
    /// the flow could overtake them, and they would be discarded as stale (4.2.3).
    acks: usize,
    /// How many each queue pair has in the queue.
    shares: FxHashMap<QpNum, u32>,
}

impl Notices {
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(crate) fn has_acks(&self) -> bool {
        self.acks > 0
    }

    /// Says whether there was room.
    pub(crate) fn push(&mut self, notice: Notice) -> bool {
        let (from, len) = (notice.header.src_qp, self.queue.len());
        let has_reserve = || {
            notice.payload.is_empty()
                && len < SHARED + RESERVED as usize * MAX_QPS
                && self.shares.get(&from).is_none_or(|&share| share < RESERVED)
        };
        let fits = len < SHARED || has_reserve();
        if fits {
            *self.shares.entry(from).or_default() += 1;
            let is_ack =
                matches!(&notice.header.body, Body::Ack(ack) if ack.status.is_cumulative());
            self.queue.insert(if is_ack { self.acks } else { len }, notice);
            self.acks += usize::from(is_ack);
        }
        fits
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Notice> {
        let notice = self.queue.pop_front()?;
        self.acks = self.acks.saturating_sub(1);
        if let Entry::Occupied(mut share) = self.shares.entry(notice.header.src_qp) {
            *share.get_mut() -= 1;
            if *share.get() == 0 {
                share.remove();
            }
        }
        Some(notice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Ack, FlowId, RnrCancel};

    #[test]
    fn acks_go_before_other_notices_and_keep_their_order() {
        let mut notices = Notices::default();
        let (ack, other) = (Body::Ack(Ack::default()), Body::RnrCancel(RnrCancel::default()));
        for (flow, body) in (0..).zip([other, ack, other, ack]) {
            let header = Header { flow: FlowId(flow), dst_qp: QpNum(1), src_qp: QpNum(2), body };
            let route = Route { port: 0, entropy: 0, to: ([10, 0, 0, 2], 2766).into(), tos: 0 };
            assert!(notices.push(Notice { route, header, payload: Bytes::new() }));
        }
        let order = [(); 4].map(|()| (notices.has_acks(), notices.pop().unwrap().header.flow.0));
        assert_eq!(order, [(true, 1), (true, 3), (false, 0), (false, 2)]);
    }
}
