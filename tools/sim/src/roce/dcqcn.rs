//! The sender's half of DCQCN (Zhu et al., SIGCOMM 2015), in the form that NICs run it.
//!
//! The reaction to a notification has the defaults of ConnectX firmware. Its defaults for the
//! recovery, 5 Mbit/s every 300 µs, would take seconds at these rates and make the comparison
//! unfair. So the timer is the paper's, and the steps are shares of the line rate.

use std::time::Duration;

use metaroce::proto::Time;

/// The least time between two notifications for a queue pair, and so between two cuts.
pub(super) const NOTIFY_GAP: Duration = Duration::from_micros(4);
/// The weight of each microsecond in `alpha`.
const GAIN: f64 = 5.0 / 1024.0;
const INCREASE_PERIOD: Duration = Duration::from_micros(55);
/// The increases that only approach the target, and as many again that raise it gently.
const FAST_RECOVERY: u32 = 1;
const ADDITIVE_STEP: f64 = 0.005;
const HYPER_STEP: f64 = 0.05;
const LEAST_RATE: f64 = 0.001;
/// The rate at which the limiter is released.
const RECOVERED: f64 = 0.999;

/// The rate limiter of a queue pair that has been notified. Rates are shares of the line rate.
/// Its timers are worked out when it is used, so they cost no events.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limiter {
    rate: f64,
    target: f64,
    /// How much of the recent time had notifications.
    alpha: f64,
    last_cut: Time,
    /// The increases since then.
    stage: u32,
}

impl Limiter {
    /// The state after a first notification, which halves the rate.
    pub(super) fn new(now: Time) -> Self {
        Self { rate: 0.5, target: 1.0, alpha: 1.0, last_cut: now, stage: 0 }
    }

    /// Takes a further notification.
    pub(super) fn cut(&mut self, now: Time) {
        if self.rate(now).is_none() {
            *self = Self::new(now);
            return;
        }
        let micros = i32::try_from((now - self.last_cut).as_micros()).unwrap_or(i32::MAX);
        self.alpha = (self.alpha * (1.0 - GAIN).powi(micros) + GAIN).min(1.0);
        // A run of cuts keeps the target from before the first.
        if self.stage > 0 {
            self.target = self.rate;
        }
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(LEAST_RATE);
        (self.last_cut, self.stage) = (now, 0);
    }

    /// The rate allowed at `now`, or nothing once it is back at the line rate.
    pub(super) fn rate(&mut self, now: Time) -> Option<f64> {
        while self.rate < RECOVERED && self.last_cut + INCREASE_PERIOD * (self.stage + 1) <= now {
            let step = match self.stage / FAST_RECOVERY {
                0 => 0.0,
                1 => ADDITIVE_STEP,
                _ => HYPER_STEP,
            };
            self.target = (self.target + step).min(1.0);
            self.rate = self.rate.midpoint(self.target);
            self.stage += 1;
        }
        (self.rate < RECOVERED).then_some(self.rate)
    }
}
