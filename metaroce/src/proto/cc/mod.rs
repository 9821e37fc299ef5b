//! Congestion control (chapter 6).

mod balance;
mod controller;
mod cubic;
mod delay;
mod fast_start;
mod hint;
mod judge;
mod path;
mod plateau;
mod windows;

pub use controller::{Controller, Controls, FlowSignals, Gains, Signals, Tally, Telemetry};
pub use delay::DelayController;
pub(crate) use fast_start::FastStart;
pub(crate) use hint::{RateSharing, SenderMark, desired_gbps, window_cap};
pub(crate) use path::{Delivery, Opening, PathWindow};
pub(crate) use windows::{Feedback, Windows};

use crate::profile::{Algorithm, Profile};

/// For how many round trips after a mark the network counts as one that marks.
pub(crate) const MARKS_REMEMBERED_ROUNDS: u32 = 64;

/// Whether the queue pairs with `profile` obey their peer's [`PathWindow`]s.
pub(crate) fn is_adaptive(profile: &Profile) -> bool {
    let rules = &profile.congestion;
    rules.adaptive && rules.algorithm == Algorithm::Baseline && profile.rate.per_peer
}
