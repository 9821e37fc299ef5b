//! Completion queues.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::proto::event::Events;
use crate::proto::memory::Discards;
use crate::proto::{Error, Event, Wc, WcStatus};

/// Names a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(u64);

#[derive(Debug)]
struct CompletionQueue {
    entries: VecDeque<Wc>,
    depth: usize,
    /// Whether the next completion is to be announced.
    armed: bool,
    /// Whether an overflow has been reported and the queue not yet emptied.
    overflowed: bool,
    failure_report: FailureReport,
}

/// The completion that reports the failure of a connection that had no work to flush. Without it, a
/// caller that only polls would never learn of the failure.
#[derive(Debug)]
enum FailureReport {
    /// The queue may serve several connections, or has already reported a failure.
    Unwanted,
    Wanted,
    Ready(Box<Wc>),
}

/// The completion was lost (5.3.5).
#[derive(Debug)]
pub(crate) struct Overflow;

#[derive(Debug, Default)]
pub(crate) struct CompletionQueues {
    table: FxHashMap<CqId, CompletionQueue>,
    created: u64,
    notifications: VecDeque<CqId>,
}

impl CompletionQueues {
    pub(crate) fn create(&mut self, depth: usize) -> CqId {
        self.created += 1;
        let id = CqId(self.created);
        self.table.insert(
            id,
            CompletionQueue {
                entries: VecDeque::new(),
                depth,
                armed: false,
                overflowed: false,
                failure_report: FailureReport::Unwanted,
            },
        );
        id
    }

    pub(crate) fn resize(&mut self, id: CqId, depth: usize) -> Result<(), Error> {
        let cq = self.table.get_mut(&id).ok_or(Error::NotFound("completion queue"))?;
        if cq.entries.len() > depth {
            return Err(Error::Invalid("the completion queue holds more entries than that"));
        }
        cq.depth = depth;
        Ok(())
    }

    pub(crate) fn retain(&mut self, id: CqId, keep: impl Fn(&Wc) -> bool, discards: &mut Discards) {
        if let Some(cq) = self.table.get_mut(&id) {
            cq.entries.retain_mut(|wc| {
                if !keep(wc) {
                    discards.buffers(std::mem::take(&mut wc.sg_list));
                }
                keep(wc)
            });
        }
    }

    pub(crate) fn destroy(&mut self, id: CqId, discards: &mut Discards) {
        discards.other(self.table.remove(&id));
    }

    pub(crate) fn contains(&self, id: CqId) -> bool {
        self.table.contains_key(&id)
    }

    #[inline]
    pub(crate) fn push(
        &mut self,
        id: CqId,
        wc: Wc,
        events: &mut Events,
        discards: &mut Discards,
    ) -> Result<(), Overflow> {
        let Some(cq) = self.table.get_mut(&id) else {
            discards.buffers(wc.sg_list);
            return Ok(());
        };
        if wc.status != WcStatus::Success {
            cq.failure_report = FailureReport::Unwanted;
        }
        if cq.entries.len() >= cq.depth {
            if !std::mem::replace(&mut cq.overflowed, true) {
                tracing::warn!(depth = cq.depth, "a completion queue overflowed");
                events.push(Event::CqErr(id));
            }
            discards.buffers(wc.sg_list);
            return Err(Overflow);
        }
        cq.entries.push_back(wc);
        if std::mem::take(&mut cq.armed) {
            self.notifications.push_back(id);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&mut self, id: CqId) -> Option<Wc> {
        let cq = self.table.get_mut(&id)?;
        cq.overflowed &= cq.entries.len() > 1;
        cq.entries.pop_front()
    }

    pub(crate) fn want_failure_report(&mut self, id: CqId) {
        if let Some(cq) = self.table.get_mut(&id) {
            cq.failure_report = FailureReport::Wanted;
        }
    }

    pub(crate) fn offer_failure_report(&mut self, id: CqId, wc: Wc) {
        if let Some(cq) = self.table.get_mut(&id)
            && matches!(cq.failure_report, FailureReport::Wanted)
        {
            cq.failure_report = FailureReport::Ready(Box::new(wc));
            self.notifications.extend(std::mem::take(&mut cq.armed).then_some(id));
        }
    }

    pub(crate) fn take_failure_report(&mut self, id: CqId) -> Option<Wc> {
        let cq = self
            .table
            .get_mut(&id)
            .filter(|cq| matches!(cq.failure_report, FailureReport::Ready(_)))?;
        match std::mem::replace(&mut cq.failure_report, FailureReport::Unwanted) {
            FailureReport::Ready(wc) => Some(*wc),
            _ => None,
        }
    }

    pub(crate) fn arm(&mut self, id: CqId) {
        if let Some(cq) = self.table.get_mut(&id) {
            cq.armed = true;
        }
    }

    pub(crate) fn pop_notification(&mut self) -> Option<CqId> {
        self.notifications.pop_front()
    }
}
