//! How calls have ended, until their callers have asked.

use std::any::Any;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::{CallId, Envelope};
use crate::Result;

/// Who cares for a call that has not ended. Either is the user's code, and so is not to be run or
/// dropped with a lock held.
#[derive(Debug)]
pub(super) enum Heir {
    Task(Waker),
    /// Nobody, but these buffers must last as long as it does.
    Buffers(#[expect(dead_code, reason = "it is only kept")] Box<dyn Any + Send>),
}

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    ended: FxHashMap<CallId, Result<Envelope>>,
    heirs: FxHashMap<CallId, Heir>,
    /// Whether any call has ended since `take_news`, and the heirs of those.
    news: Option<Vec<Heir>>,
}

impl Outcomes {
    pub(super) fn record(&mut self, id: CallId, outcome: Result<Envelope>) {
        let heir = self.heirs.remove(&id);
        if !matches!(heir, Some(Heir::Buffers(_))) {
            self.ended.insert(id, outcome);
        }
        self.news.get_or_insert_default().extend(heir);
    }

    pub(super) fn has(&self, id: CallId) -> bool {
        self.ended.contains_key(&id)
    }

    pub(super) fn take(&mut self, id: CallId) -> Option<Result<Envelope>> {
        self.ended.remove(&id)
    }

    /// Gives back the heir that is no longer needed.
    pub(super) fn bequeath(&mut self, id: CallId, heir: Heir) -> Option<Heir> {
        self.heirs.insert(id, heir)
    }

    pub(super) fn take_news(&mut self) -> Option<Vec<Heir>> {
        self.news.take()
    }
}
