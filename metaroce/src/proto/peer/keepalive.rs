//! Lets the idle queue pairs to one peer device take turns at sending keepalive echoes.
//!
//! Up to [`MAX_ASKING`] queue pairs each run their own keepalive. If there are more, the idle ones
//! rest with no timer, and that many at a time are woken to send one echo. So idleness costs the
//! same however many there are. The loss of the whole device is noticed as soon as ever, and fails
//! them all. The loss of a single remote queue pair is noticed when ours has its turn.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::proto::Time;
use crate::wire::QpNum;

const MAX_ASKING: u32 = 64;

/// A queue pair's part in the keepalive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Duty {
    /// It has no keepalive.
    #[default]
    Exempt,
    /// It runs its own keepalive.
    Awake,
    /// It has no timer, and waits for its turn.
    Resting,
    /// It was woken to send an echo, and has had no answer yet.
    Asking,
}

#[derive(Debug, Default)]
pub(crate) struct Keepalive {
    members: u32,
    asking: u32,
    resting: BTreeSet<QpNum>,
    last_asker: QpNum,
    /// When any member last found that it had heard from the peer.
    heard_at: Time,
}

impl Keepalive {
    /// Whether there are too many members for each to run its own keepalive.
    pub(crate) fn is_crowded(&self) -> bool {
        self.members > MAX_ASKING
    }

    pub(crate) fn on_heard(&mut self, now: Time) {
        self.heard_at = now;
    }

    /// For how long no member has heard from the peer.
    pub(crate) fn silence(&self, now: Time) -> Duration {
        now - self.heard_at
    }

    /// Moves `qp` from one duty to another.
    pub(crate) fn assign(&mut self, qp: QpNum, duty: &mut Duty, to: Duty) {
        let from = std::mem::replace(duty, to);
        let recount =
            |count: u32, is: fn(Duty) -> bool| count + u32::from(is(to)) - u32::from(is(from));
        self.members = recount(self.members, |duty| duty != Duty::Exempt);
        self.asking = recount(self.asking, |duty| duty == Duty::Asking);
        if to == Duty::Asking {
            self.last_asker = qp;
        }
        if to == Duty::Resting {
            self.resting.insert(qp);
        } else if from == Duty::Resting {
            self.resting.remove(&qp);
        }
    }

    pub(crate) fn needs_askers(&self) -> bool {
        self.asking < MAX_ASKING
    }

    /// The resting member whose turn it is, if too few are asking. The turn passes only once it
    /// asks, so that a call that comes to nothing skips nobody.
    pub(crate) fn next_to_ask(&self) -> Option<QpNum> {
        if !self.needs_askers() {
            return None;
        }
        let mut later = self.resting.range(self.last_asker..).filter(|&&qp| qp != self.last_asker);
        later.next().or(self.resting.first()).copied()
    }

    pub(crate) fn resting(&self) -> impl Iterator<Item = QpNum> {
        self.resting.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resting_members_ask_in_turn_and_only_so_many_at_once() {
        let (mut keepalive, mut duties) = (Keepalive::default(), [Duty::Exempt; 100]);
        for (qp, duty) in (1..).zip(&mut duties) {
            keepalive.assign(QpNum(qp), duty, Duty::Resting);
        }
        while let Some(qp) = keepalive.next_to_ask() {
            keepalive.assign(qp, &mut duties[qp.0 as usize - 1], Duty::Asking);
        }
        keepalive.assign(QpNum(1), &mut duties[0], Duty::Resting);
        assert_eq!(keepalive.next_to_ask(), Some(QpNum(MAX_ASKING + 1)));
    }
}
