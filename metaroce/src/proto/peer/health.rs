//! Whether one port pair is fit for data, judged from its losses and from echoes.

use std::time::Duration;

use crate::proto::Time;

/// The weight of one packet in the loss estimate.
const LOSS_GAIN: f64 = 1.0 / 64.0;
/// The loss above which it is better not to use a pair at all, because messages complete in order
/// and each waits for its slowest packet. A run of lost packets counts once: that is a full queue.
const LOSSY_ABOVE: f64 = 0.13;
/// A lossy pair is taken out of use only if the others have at most this share of its loss.
const BETTER_BY: f64 = 0.25;
/// How many echoes in a row must be answered to put a lossy pair back in use. At 30% loss, one try
/// in five thousand passes.
const PROOF_ECHOES: u8 = 12;
/// A peer limits the rate of its echo responses after a first burst, and one that it leaves out
/// looks lost. So after this many tries at clearing a lossy pair, the tries are spaced to stay
/// within that rate.
const QUICK_RUNS: u8 = 16;
const RUN_SPACING: Duration = Duration::from_millis(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Complaint {
    Silent,
    Lossy,
}

#[derive(Clone, Copy, Debug)]
struct Suspension {
    why: Complaint,
    since: Time,
    /// The echoes answered in a row, and how many that was when we last looked.
    streak: u8,
    seen: u8,
    /// How many runs of echoes have begun, and when the last did.
    runs: u8,
    run_began: Time,
}

#[derive(Debug, Default)]
pub(super) struct Health {
    loss: f64,
    suspension: Option<Suspension>,
}

impl Health {
    pub(super) fn complaint(&self) -> Option<Complaint> {
        self.suspension.map(|suspension| suspension.why)
    }

    pub(super) fn loss(&self) -> f64 {
        self.loss
    }

    pub(super) fn count_delivered(&mut self, packets: u32) {
        // Stopping short of zero keeps the arithmetic off subnormal numbers.
        if self.loss > 1e-6 {
            self.loss *= (1.0 - LOSS_GAIN).powi(packets as i32);
        }
    }

    pub(super) fn count_lost(&mut self, runs: u32) {
        self.loss = 1.0 - (1.0 - self.loss) * (1.0 - LOSS_GAIN).powi(runs as i32);
    }

    /// Whether it loses so much more than the `others` do on average that it should be left.
    pub(super) fn is_lossy(&self, others: impl FnOnce() -> Option<f64>) -> bool {
        self.loss > LOSSY_ABOVE && others().is_some_and(|others| others < BETTER_BY * self.loss)
    }

    /// Takes it out of use. A lossy pair that falls silent still counts as lossy, so that one
    /// answered echo does not bring it back.
    pub(super) fn suspend(&mut self, why: Complaint, now: Time) {
        let why = if self.complaint() == Some(Complaint::Lossy) { Complaint::Lossy } else { why };
        self.suspension =
            Some(Suspension { why, since: now, streak: 0, seen: 0, runs: 0, run_began: now });
    }

    /// Counts an answered echo, and says whether that is proof enough.
    pub(super) fn count_echo(&mut self) -> bool {
        self.suspension.as_mut().is_some_and(|suspension| {
            suspension.streak += 1;
            suspension.why == Complaint::Silent || suspension.streak >= PROOF_ECHOES
        })
    }

    /// Whether a new run of echoes should start, because none was answered since the last call.
    pub(super) fn needs_probe(&mut self, now: Time) -> bool {
        let Some(suspension) = &mut self.suspension else { return false };
        if suspension.seen == suspension.streak {
            suspension.streak = 0;
        }
        suspension.seen = suspension.streak;
        let paced = suspension.why == Complaint::Lossy && suspension.runs >= QUICK_RUNS;
        let due = suspension.streak == 0 && !(paced && now - suspension.run_began < RUN_SPACING);
        if due {
            (suspension.runs, suspension.run_began) = (suspension.runs.saturating_add(1), now);
        }
        due
    }

    pub(super) fn is_suspended_for(&self, span: Duration, now: Time) -> bool {
        self.suspension.is_some_and(|suspension| now - suspension.since >= span)
    }

    pub(super) fn clear(&mut self) {
        // The loss estimate outlives a silence, so that a pair that keeps coming and going is in
        // the end found lossy.
        if self.suspension.take().is_some_and(|suspension| suspension.why == Complaint::Lossy) {
            self.loss = 0.0;
        }
    }
}
