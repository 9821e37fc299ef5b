//! How long a packet that was overtaken is waited for before it counts as lost (4.6.1).
//!
//! As in RFC 8985, the wait starts at nothing and grows when a retransmission proves needless.

use std::time::Duration;

/// The wait is at most this many round trips, by when a probe would have been sent anyway.
const MAX_ROUNDS: u32 = 2;
/// Once there is reordering, it is at least this share of one.
const LEAST_DIVISOR: u32 = 4;
/// Each packet that was really lost takes this share off it.
const DECAY_DIVISOR: u32 = 32;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reordering(Duration);

impl Reordering {
    pub(crate) fn wait(self) -> Duration {
        self.0
    }

    /// A packet that was taken for lost has made the trip in `took`, where the `usual` one takes that.
    /// As others are as much quicker as it was slower, it was overtaken by twice the difference.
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
