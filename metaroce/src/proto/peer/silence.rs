//! How much is sent to a peer device that has stopped answering.
//!
//! Each flow of each queue pair would go on retransmitting by its own timer. A process that is only
//! held up would find its socket full of copies, and a dead one would cost a link's worth. So while
//! the whole device is silent its queue pairs take turns within one allowance, and its first answer
//! lets them all go.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::proto::Time;
use crate::wire::QpNum;

/// A timeout marks the device as silent only if no queue pair has had an ack for this long.
const QUIET: Duration = Duration::from_millis(25);
/// The allowance, as the time that each packet uses up: 250 data packets and 100 echoes a second,
/// after a burst of each.
const DATA_COST: Duration = Duration::from_millis(4);
const ECHO_COST: Duration = Duration::from_millis(10);
const BURST: u32 = 32;

#[derive(Debug, Default)]
pub(crate) struct Silence {
    is_on: bool,
    /// When the last silence ended.
    ended_at: Time,
    /// When the data and the echoes so far will have been paid for.
    data_paid_at: Time,
    echoes_paid_at: Time,
    /// The queue pairs that have something to send, and which of them did so last.
    waiting: BTreeSet<QpNum>,
    last: QpNum,
    /// The queue pair that had the last answer.
    answered: Option<QpNum>,
}

impl Silence {
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on
    }

    #[inline]
    pub(crate) fn note_answer(&mut self, qp: QpNum) {
        self.answered = Some(qp);
    }

    /// A queue pair has timed out. The peer last acknowledged anything at `acked_at`.
    ///
    /// If a silence starts, returns the queue pair that was answered last, to probe the peer at
    /// once. The others may fail for reasons of their own, and this one would wait long for its
    /// turn.
    pub(crate) fn on_timeout(&mut self, acked_at: Time, now: Time) -> Option<QpNum> {
        if self.is_on || now - acked_at.max(self.ended_at) < QUIET {
            return None;
        }
        tracing::debug!("the peer device is silent");
        (self.is_on, self.data_paid_at, self.echoes_paid_at) = (true, now, now);
        self.answered
    }

    /// The peer has answered. Returns the queue pairs that were waiting.
    pub(crate) fn end(&mut self, now: Time) -> BTreeSet<QpNum> {
        (self.is_on, self.ended_at) = (false, now);
        std::mem::take(&mut self.waiting)
    }

    /// Whether an echo request may go now, which is then paid for.
    pub(crate) fn take_echo(&mut self, now: Time) -> bool {
        let allowed = self.echoes_paid_at <= now + ECHO_COST * BURST;
        if allowed {
            self.echoes_paid_at = self.echoes_paid_at.max(now) + ECHO_COST;
        }
        allowed || !self.is_on
    }

    /// Whether `qp` may take a turn now. If not, it joins the line, and if it is first the error
    /// says when to try again. It also sends an echo at that time, since the data of one queue pair
    /// may be lost for reasons of its own.
    pub(crate) fn admit(&mut self, qp: QpNum, now: Time) -> Result<(), Option<Time>> {
        self.waiting.insert(qp);
        let wait = self.data_paid_at - (now + DATA_COST * BURST);
        match self.next() == Some(qp) {
            true if wait.is_zero() => Ok(()),
            true => Err(Some(now + wait.min(ECHO_COST))),
            false => Err(None),
        }
    }

    /// Ends the turn of `qp`, which sent so many `packets`.
    pub(crate) fn on_turn(&mut self, qp: QpNum, packets: u16, now: Time) {
        self.data_paid_at = self.data_paid_at.max(now) + DATA_COST * packets.into();
        self.last = qp;
        self.leave(qp);
    }

    pub(crate) fn leave(&mut self, qp: QpNum) {
        self.waiting.remove(&qp);
    }

    /// Whose turn it is.
    pub(crate) fn next(&self) -> Option<QpNum> {
        let mut later = self.waiting.range(self.last..).filter(|&&qp| qp != self.last);
        later.next().or(self.waiting.first()).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_the_burst_is_spent_queue_pairs_wait_their_turn_or_for_an_answer() {
        let (mut silence, now) = (Silence::default(), Time::ZERO + QUIET);
        silence.on_timeout(Time::from_nanos(1), now);
        assert!(!silence.is_on(), "another queue pair has just had an ack");
        silence.on_timeout(Time::ZERO, now);
        assert_eq!(silence.admit(QpNum(2), now), Ok(()));
        silence.on_turn(QpNum(2), BURST as u16 + 1, now);
        let waits = [3, 1].map(|qp| silence.admit(QpNum(qp), now));
        assert_eq!(waits, [Err(Some(now + DATA_COST)), Err(None)]);
        assert_eq!(Vec::from_iter(silence.end(now)), [QpNum(1), QpNum(3)]);
    }
}
