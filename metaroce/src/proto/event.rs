//! What an engine reports other than through completions.

use std::collections::VecDeque;

use super::limits::MAX_EVENTS;
use super::{CqId, WcStatus};
use crate::wire::{QpNum, Tag};

/// An asynchronous event (5.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The whole queue pair is in error; its work was flushed.
    QpFatal {
        /// The queue pair.
        qp_num: QpNum,
        /// What went wrong.
        status: WcStatus,
    },
    /// One tag is in error; its work was flushed and the other tags go on.
    TagFatal {
        /// The queue pair.
        qp_num: QpNum,
        /// The tag.
        tag: Tag,
        /// What went wrong.
        status: WcStatus,
    },
    /// A read or an atomic could not be answered to its end.
    ResponseFailed {
        /// The queue pair.
        qp_num: QpNum,
        /// The tag that the request came on.
        tag: Tag,
    },
    /// A completion queue was full, and lost a completion.
    CqErr(CqId),
    /// A completion of this tag was lost to a full completion queue. It is reported once for each
    /// tag.
    CompletionLost {
        /// The queue pair.
        qp_num: QpNum,
        /// The tag.
        tag: Tag,
    },
    /// The link of this port went down.
    PortErr(u8),
    /// The link of this port came up.
    PortActive(u8),
}

/// Events that nobody has read yet.
#[derive(Debug, Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    /// How many did not fit.
    pub(crate) lost: u64,
    /// Whether one was added since this was last cleared.
    pub(crate) fresh: bool,
}

impl Events {
    pub(crate) fn push(&mut self, event: Event) {
        if self.queue.len() < MAX_EVENTS {
            self.queue.push_back(event);
            self.fresh = true;
        } else {
            self.lost += 1;
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }
}
