//! How long a packet that was overtaken is waited for before it counts as lost (4.6.1).
//!
//! As in RFC 8985, the wait starts at nothing and grows when a retransmission proves needless.

use std::time::Duration;

/// The wait is at most this many round trips, by when a probe would have been sent anyway.
const MAX_ROUNDS: u32 = 2;
/// Once reordering has been seen, the wait is at least a round trip divided by this.
const LEAST_DIVISOR: u32 = 4;
/// Each packet that was really lost shortens the wait by the wait divided by this.
const DECAY_DIVISOR: u32 = 32;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reordering(Duration);

impl Reordering {
    pub(crate) fn wait(self) -> Duration {
        self.0
    }

    /// A packet that was taken for lost has arrived after `took`, where the `usual` trip is
    /// shorter. Others may be early by as much as it was late, so the wait must cover twice the
    /// difference.
    pub(crate) fn on_false_loss(&mut self, took: Duration, usual: Duration) {
        let needed = (2 * took.saturating_sub(usual)).max(usual / LEAST_DIVISOR);
        self.0 = self.0.max(needed).min(MAX_ROUNDS * usual);
    }

    pub(crate) fn on_true_loss(&mut self) {
        self.0 -= self.0 / DECAY_DIVISOR;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_covers_what_came_late_up_to_a_bound_and_fades_with_real_loss() {
        let (mut reordering, ms) = (Reordering::default(), Duration::from_millis);
        for (took, wait) in [(7, 2), (11, 6), (9, 6), (30, 16)] {
            reordering.on_false_loss(ms(took), ms(8));
            assert_eq!(reordering.wait(), ms(wait));
        }
        (0..100).for_each(|_| reordering.on_true_loss());
        assert!(reordering.wait() < ms(1));
    }
}
