//! Tells a route that has grown longer from a standing queue.
//!
//! Both put the round trip above the least that was ever seen. But a queue that drops makes its
//! senders cut their windows, and so it moves. A delay that stays the same through loss after loss
//! is the path's own.

use std::time::Duration;

use crate::proto::Time;

/// How many round trips with loss a delay must stay the same through, and how many in all.
const LOSSY_ROUNDS: u32 = 3;
const ROUNDS: u32 = 16;
/// And for how long. Many senders can keep a queue nearly full for some tenths of a second.
const SPAN: Duration = Duration::from_secs(2);
/// A sender that has paused for this long, beyond two round trips, has not seen what the delay did.
const PAUSE: Duration = Duration::from_millis(500);

/// A time in which the round trip has stayed the same.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plateau {
    began: Time,
    seen_at: Time,
    low: Duration,
    high: Duration,
    lossy_rounds: u32,
    /// When the latest packet that was counted in those was sent.
    lost_at: Time,
}

impl Plateau {
    pub(super) fn new(rtt: Duration, now: Time) -> Self {
        Self { began: now, seen_at: now, low: rtt, high: rtt, lossy_rounds: 0, lost_at: now }
    }

    /// Takes the least round trip of a period. One that differs by more than `noise` starts anew.
    /// Says whether the delay is the path's own, since no queue would have stayed the same so long.
    pub(super) fn on_period(&mut self, rtt: Duration, noise: Duration, now: Time) -> bool {
        (self.low, self.high) = (self.low.min(rtt), self.high.max(rtt));
        let unseen = now - std::mem::replace(&mut self.seen_at, now);
        if self.high - self.low > noise || unseen > PAUSE + 2 * self.high {
            *self = Self::new(rtt, now);
        }
        self.lossy_rounds >= LOSSY_ROUNDS && now - self.began > SPAN.max(ROUNDS * self.high)
    }

    /// A packet that was `sent_at` is lost, and that is taken for congestion.
    pub(super) fn on_loss(&mut self, sent_at: Time) {
        if sent_at - self.lost_at > self.high {
            (self.lossy_rounds, self.lost_at) = (self.lossy_rounds.saturating_add(1), sent_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a delay is taken for the path's, if it varies by `swing` and every tenth round trip
    /// has a loss or not.
    fn is_the_path(swing: u64, lossy: bool) -> bool {
        let ms = Duration::from_millis;
        let mut plateau = Plateau::new(ms(50), Time::ZERO);
        (1..100).any(|round| {
            let now = Time::ZERO + ms(50 * round);
            if lossy && round % 10 == 0 {
                plateau.on_loss(now);
            }
            plateau.on_period(ms(50 + round / 20 % 2 * swing), ms(1), now)
        })
    }

    #[test]
    fn a_pause_shows_nothing() {
        let (rtt, at) = (Duration::from_millis(10), |ms| Time::ZERO + Duration::from_millis(ms));
        let mut plateau = Plateau::new(rtt, at(0));
        [100, 200, 300].into_iter().for_each(|ms| plateau.on_loss(at(ms)));
        assert!(!plateau.on_period(rtt, rtt, at(3000)));
    }

    #[test]
    fn only_a_delay_that_losses_do_not_move_is_the_paths_own() {
        assert_eq!(
            [(1, true), (2, true), (0, false)].map(|it| is_the_path(it.0, it.1)),
            [true, false, false]
        );
    }
}
