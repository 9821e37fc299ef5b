//! Congestion control by queueing delay.

use std::time::Duration;

use super::{Controller, Controls, Signals};

/// The least of the window that a decrease leaves.
const MIN_KEPT: f64 = 0.125;
/// If the least RTT falls by more than the target divided by this, the old value had included a
/// queue.
const DIP_DIVISOR: u32 = 32;

/// Keeps queues short on networks that do not mark ECN, such as most clouds.
///
/// While the round trip is within a target of its minimum, the baseline grows the window as
/// usual. Above it, the window is cut. The reactions to marks and loss stay in force.
///
/// A sender that joins a busy link takes the queue there for part of the path, and would crowd
/// out the earlier ones. So a cut aims to empty the queue and one target more, and a sender that
/// sees a new minimum cuts as well. That leaves latecomers a larger share, but starves nobody.
#[derive(Debug)]
pub struct DelayController {
    target: Duration,
    /// The profile's ε, kept while growth is off.
    epsilon: Option<f64>,
    /// The evaluations in a row that found the queue too long.
    queued_rounds: u32,
    /// The least RTT at the last evaluation.
    min_rtt: Duration,
}

impl DelayController {
    /// The [`Telemetry`](super::Telemetry) counter of its evaluations.
    pub const EVALUATIONS: usize = 0;
    /// The [`Telemetry`](super::Telemetry) counter of its decreases.
    pub const DECREASES: usize = 1;

    /// A controller that aims for `target` of queueing delay.
    pub fn new(target: Duration) -> Self {
        Self { target, epsilon: None, queued_rounds: 0, min_rtt: Duration::ZERO }
    }
}

impl Controller for DelayController {
    fn evaluate(&mut self, signals: &Signals<'_>, controls: &mut Controls<'_>) {
        controls.telemetry()[Self::EVALUATIONS] += 1;
        let epsilon = *self.epsilon.get_or_insert(controls.gains().epsilon);
        // One late ack is not a queue, and a queue that has drained is not one either.
        let rtt = signals.srtt.min(signals.latest_rtt);
        let queued = rtt > signals.min_rtt + self.target;
        let former_min = std::mem::replace(&mut self.min_rtt, signals.min_rtt);
        let dipped = signals.min_rtt + self.target / DIP_DIVISOR < former_min;
        self.queued_rounds = if queued { self.queued_rounds.wrapping_add(1) } else { 0 };
        // Equal growth is what evens out the windows, so it stops only if a cut has not helped.
        controls.gains().epsilon = if self.queued_rounds > 2 { 0.0 } else { epsilon };
        // The evaluation after a cut cannot have seen its effect yet.
        if dipped || self.queued_rounds % 2 == 1 {
            let kept = signals.min_rtt.saturating_sub(self.target).div_duration_f64(rtt);
            controls.set_qwnd((f64::from(signals.qwnd) * kept.max(MIN_KEPT)) as u32);
            controls.telemetry()[Self::DECREASES] += 1;
        }
    }
}
