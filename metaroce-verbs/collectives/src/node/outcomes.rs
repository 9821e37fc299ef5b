//! How calls have ended, until their callers have asked.

use std::any::Any;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::task::{CallId, Envelope};
use crate::Result;

/// What is attached to a call that has not ended. Both kinds hold the user's code, so they must not
/// be woken or dropped with a lock held.
#[derive(Debug)]
pub(super) enum Waiter {
    Task(Waker),
    /// The handle was dropped, and these buffers must last as long as the call.
    Buffers(#[expect(dead_code, reason = "it is only kept")] Box<dyn Any + Send>),
}

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    ended: FxHashMap<CallId, Result<Envelope>>,
    waiters: FxHashMap<CallId, Waiter>,
    /// `Some` if any call has ended since `take_news`, with the waiters of those calls.
    news: Option<Vec<Waiter>>,
}

impl Outcomes {
    pub(super) fn record(&mut self, id: CallId, outcome: Result<Envelope>) {
        let waiter = self.waiters.remove(&id);
        if !matches!(waiter, Some(Waiter::Buffers(_))) {
            self.ended.insert(id, outcome);
        }
        self.news.get_or_insert_default().extend(waiter);
    }

    pub(super) fn has(&self, id: CallId) -> bool {
        self.ended.contains_key(&id)
    }

    pub(super) fn take(&mut self, id: CallId) -> Option<Result<Envelope>> {
        self.ended.remove(&id)
    }

    /// Attaches `waiter` to a call, and returns the one that it replaces.
    pub(super) fn set_waiter(&mut self, id: CallId, waiter: Waiter) -> Option<Waiter> {
        self.waiters.insert(id, waiter)
    }

    pub(super) fn take_news(&mut self) -> Option<Vec<Waiter>> {
        self.news.take()
    }
}
