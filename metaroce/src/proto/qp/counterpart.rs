//! Whether the queue pair at the other end still exists, when its device does answer.

use std::time::Duration;

use super::attr::RtrAttr;
use crate::proto::Time;

/// A control type of our own (8.7), with no payload: the sender's queue pair is destroyed.
pub(super) const GOODBYE: u16 = 0x4d54;

/// How often at most a peer that is not ready is asked why.
const ASK_EVERY: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Counterpart {
    /// Whether the application has asked for a keepalive, and so wants to hear of the peer's end
    /// even when idle. The peer's application is assumed to want the same.
    is_watched: bool,
    /// Whether the remote queue pair may merely have been reset, and deny knowing us until it is
    /// connected again.
    may_return: bool,
    ask_at: Time,
    is_asked: bool,
    has_closed: bool,
}

impl Counterpart {
    /// `reused` says that our queue pair was connected to the same peer before a reset.
    pub(super) fn new(attr: &RtrAttr, reused: bool) -> Self {
        Self {
            is_watched: attr.keepalive,
            may_return: reused,
            ask_at: Time::ZERO,
            is_asked: false,
            has_closed: false,
        }
    }

    /// Takes an HRNR, which a device also sends for a queue pair that it does not have (5.2.3), as
    /// after a restart. Says whether to send an echo, whose answer tells the two apart. Without a
    /// keepalive, a peer that never `was_ready` is simply waited for (5.4).
    pub(super) fn on_not_ready(&mut self, was_ready: bool, now: Time) -> bool {
        let is_missed = (was_ready || self.is_watched) && !self.may_return;
        let is_due = is_missed && self.ask_at <= now;
        if is_due {
            (self.ask_at, self.is_asked) = (now + ASK_EVERY, true);
        }
        is_due
    }

    /// Whether that echo is still unanswered. It may need repeating, since a device limits its
    /// answers to senders that it has no connection with.
    pub(super) fn is_asked(&self) -> bool {
        self.is_asked
    }

    /// Takes the answer to an echo. Says whether it explains an HRNR: the peer is `gone` for good.
    pub(super) fn on_echo(&mut self, gone: bool) -> bool {
        std::mem::take(&mut self.is_asked) && gone
    }

    pub(super) fn wants_goodbye(&self) -> bool {
        self.is_watched && !self.has_closed
    }

    pub(super) fn on_goodbye(&mut self) {
        self.has_closed = true;
    }

    pub(super) fn has_closed(&self) -> bool {
        self.has_closed
    }

    /// Whether our queue pair is to end as soon as its own work has.
    #[inline]
    pub(super) fn ends_us(&self) -> bool {
        self.has_closed && self.is_watched
    }
}
