//! Moves window from paths with long queues to paths with short ones, leaving QWND as it is.
//!
//! Steering only the growth (6.1.2) would take hundreds of round trips, and does nothing once
//! QWND is at its cap. Here a slow flow offers part of what was just acknowledged and a quick
//! flow takes it, so neither changes by more than a share of its window in one round trip.

use super::Feedback;
use crate::wire::FlowId;

/// The most that a flow gives, and that one takes, for each packet acknowledged.
const MAX_GIVEN: f64 = 0.25;
const MAX_TAKEN: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
struct Offer {
    from: FlowId,
    relative_rtt: f64,
    packets: f64,
}

#[derive(Debug)]
pub(super) struct Balance {
    /// By what share a round trip must be longer than another for window to move between them.
    tolerance: f64,
    offer: Option<Offer>,
    /// The fraction of a packet that has been taken. It moves once it adds up to a whole one.
    carried: f64,
}

impl Balance {
    pub(super) fn new(tolerance: f64) -> Self {
        Self { tolerance, offer: None, carried: 0.0 }
    }

    /// Notes an ack on `flow`. Returns the flow that it takes window from, and how much.
    pub(super) fn on_ack(&mut self, flow: FlowId, feedback: Feedback) -> Option<(FlowId, u16)> {
        let (acked, relative_rtt) = (f64::from(feedback.acked), feedback.relative_rtt);
        let Some(offer) = self
            .offer
            .as_mut()
            .filter(|offer| offer.from != flow && offer.relative_rtt > relative_rtt)
        else {
            // A path that is long but has no queue needs all the window that it has.
            let queued = feedback.stretch > 1.0 + 2.0 * self.tolerance;
            self.offer = (relative_rtt >= 1.0 && queued).then_some(Offer {
                from: flow,
                relative_rtt,
                packets: MAX_GIVEN * acked,
            });
            return None;
        };
        let share =
            ((offer.relative_rtt / relative_rtt - 1.0 - self.tolerance) / 2.0).min(MAX_TAKEN);
        let (from, taken) = (offer.from, offer.packets.min(share * acked));
        offer.packets -= taken.max(0.0);
        self.offer.take_if(|offer| offer.packets <= 0.0);
        self.carried += taken.max(0.0);
        let whole = self.carried as u16;
        self.carried = self.carried.fract();
        (whole > 0).then_some((from, whole))
    }
}
