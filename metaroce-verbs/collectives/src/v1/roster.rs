//! What a rank knows of the others, and whom it blames.
//!
//! Ranks say nothing while all goes well. One that is kept waiting, or that gets a message of
//! some other call, tells everyone which call it is in, and whoever is in that call answers.
//! That shows who disagrees and who is absent, even to ranks that exchange no data with them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Call, Cause, Fault};

/// What one rank tells all others. Calls are numbered from zero on each communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Notice {
    /// The sender is in this call.
    Present(u64, Call),
    /// Neither this call nor a later one can succeed. It is the sender's last notice.
    Stop(u64, Fault),
}

#[derive(Debug)]
pub(super) struct Roster {
    /// The last call that each rank has said it was in.
    present: Vec<Option<(u64, Call)>>,
    /// The highest number among those, which spares a healthy call from looking at them.
    newest: Option<u64>,
    stop: Option<(u64, Fault)>,
}

impl Roster {
    pub(super) fn new(ranks: usize) -> Self {
        Self { present: vec![None; ranks], newest: None, stop: None }
    }

    pub(super) fn record(&mut self, rank: usize, notice: Notice) {
        match notice {
            Notice::Present(number, call) => {
                self.present[rank] = Some((number, call));
                self.newest = self.newest.max(Some(number));
            }
            Notice::Stop(number, fault) => {
                if self.stop.as_ref().is_none_or(|(first, _)| number < *first) {
                    self.stop = Some((number, fault));
                }
            }
        }
    }

    /// Why call `number` cannot succeed, if a rank has said so.
    pub(super) fn stop(&self, number: u64) -> Option<&Fault> {
        self.stop.as_ref().filter(|(first, _)| *first <= number).map(|(_, fault)| fault)
    }

    /// The ranks that have said they are in call `number`, with their arguments.
    pub(super) fn callers(&self, number: u64) -> impl Iterator<Item = (usize, Call)> {
        let news = if self.newest >= Some(number) { &self.present[..] } else { &[] };
        news.iter().enumerate().filter_map(move |(rank, present)| {
            present.filter(|&(theirs, _)| theirs == number).map(|(_, call)| (rank, call))
        })
    }

    /// The lowest rank that is not known to have reached call `number`.
    pub(super) fn absentee(&self, number: u64) -> Option<usize> {
        self.present.iter().position(|present| present.is_none_or(|(theirs, _)| theirs < number))
    }

    /// Blames a rank that never reached call `number`, or else the one that we `awaited`.
    pub(super) fn latecomer(&self, number: u64, awaited: usize, timeout: Duration) -> Fault {
        Fault::new(self.absentee(number).unwrap_or(awaited), Cause::Late(timeout))
    }

    /// Blames the lowest rank that differs from the most common call. In a tie, the call of the
    /// lowest rank counts as right, so that all ranks blame the same one.
    pub(super) fn dissenter(&self, number: u64) -> Option<Fault> {
        let callers: Vec<_> = self.callers(number).collect();
        let votes = |call| callers.iter().filter(|&&(_, theirs)| theirs == call).count();
        let &(witness, expected) = callers.iter().rev().max_by_key(|&&(_, call)| votes(call))?;
        let &(rank, call) = callers.iter().find(|&&(_, call)| call != expected)?;
        Some(Fault::new(rank, Cause::Mismatch { call, witness, expected }))
    }
}
