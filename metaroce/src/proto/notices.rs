//! Packets that are built when their cause occurs and never merged with another: NAKs,
//! RNR-Cancels, echoes, and acks that cannot wait.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::Route;
use super::limits::MAX_QPS;
use crate::wire::{Header, QpNum};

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
    /// How many each queue pair has in the queue.
    shares: FxHashMap<QpNum, u32>,
}

impl Notices {
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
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
            self.queue.push_back(notice);
        }
        fits
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Notice> {
        let notice = self.queue.pop_front()?;
        if let Entry::Occupied(mut share) = self.shares.entry(notice.header.src_qp) {
            *share.get_mut() -= 1;
            if *share.get() == 0 {
                share.remove();
            }
        }
        Some(notice)
    }
}
