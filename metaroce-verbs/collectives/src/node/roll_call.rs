//! Finding whom to blame for a collective that cannot end.
//!
//! Ranks say nothing while all goes well. One that gets a message of some other call, or whose time
//! is up, asks every member where it is. That shows who disagrees and who is absent, even to ranks
//! that exchange no data with them.

use std::time::Duration;

use super::message::{Presence, Stamp};
use crate::{Cause, Fault};

/// How long the answers are awaited, and how often those that are missing are asked for again.
const LIMIT: Duration = Duration::from_secs(2);
const REPEAT: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct RollCall {
    own: Stamp,
    /// By rank.
    answers: Vec<Option<Presence>>,
    waited: Duration,
    next_round: Duration,
}

impl RollCall {
    pub(super) fn new(rank: usize, ranks: usize, own: Stamp) -> Self {
        let mut answers = vec![None; ranks];
        answers[rank] = Some(Presence::In(own));
        Self { own, answers, waited: Duration::ZERO, next_round: Duration::ZERO }
    }

    /// Answers may overtake each other, so once a rank was seen in the call, no other answer
    /// replaces that.
    pub(super) fn record(&mut self, rank: usize, presence: Presence) {
        if !matches!(self.answers[rank], Some(Presence::In(_))) {
            self.answers[rank] = Some(presence);
        }
    }

    /// The ranks to ask now.
    pub(super) fn tick(&mut self, passed: Duration) -> Vec<usize> {
        self.waited += passed;
        if self.waited < self.next_round {
            return Vec::new();
        }
        self.next_round = self.waited + REPEAT;
        self.ranks(|answer| matches!(answer, None | Some(Presence::Absent))).collect()
    }

    fn ranks(&self, test: impl Fn(Option<Presence>) -> bool) -> impl Iterator<Item = usize> {
        (0..self.answers.len()).filter(move |&rank| test(self.answers[rank]))
    }

    fn callers(&self) -> impl DoubleEndedIterator<Item = (usize, Stamp)> {
        self.answers.iter().enumerate().filter_map(|(rank, answer)| match answer {
            Some(Presence::In(stamp)) => Some((rank, *stamp)),
            _ => None,
        })
    }

    pub(super) fn has_dissent(&self) -> bool {
        self.callers().any(|(_, stamp)| !stamp.agrees(self.own))
    }

    /// Who is to blame, once that can be said. If all are in the call, it is the rank `awaited`.
    pub(super) fn verdict(&self, awaited: usize, timeout: Duration) -> Option<Fault> {
        let silent = self.ranks(|answer| answer.is_none()).next();
        let absent = self.ranks(|answer| matches!(answer, Some(Presence::Absent))).next();
        // When calls differ, the majority decides who is wrong, so every rank's call is needed.
        let missing = if self.has_dissent() { silent.or(absent) } else { silent };
        if missing.is_some() && self.waited < LIMIT {
            return None;
        }
        let late = || Fault::new(absent.or(silent).unwrap_or(awaited), Cause::Late(timeout));
        Some(self.dissenter().unwrap_or_else(late))
    }

    /// The lowest rank that differs from the most common call. In a tie, the call of the lowest
    /// rank counts as right, so that all ranks blame the same one.
    fn dissenter(&self) -> Option<Fault> {
        let votes = |stamp| self.callers().filter(|(_, theirs)| theirs.agrees(stamp)).count();
        let (witness, common) = self.callers().rev().max_by_key(|&(_, stamp)| votes(stamp))?;
        let (rank, odd) = self.callers().find(|(_, stamp)| !stamp.agrees(common))?;
        let cause = match odd.call == common.call {
            true => Cause::Counts { witness },
            false => Cause::Mismatch { call: odd.call, witness, expected: common.call },
        };
        Some(Fault::new(rank, cause))
    }
}
