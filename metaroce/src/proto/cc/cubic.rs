//! How a path's window grows between cuts: as a TCP flow's would (RFC 9438), so that the two end up
//! with like shares of a link. Windows are in packets.

use std::time::Duration;

use crate::proto::Time;

/// How many of our packets carry what one TCP segment does. Our MTU is a power of two, so on a
/// 1500-byte link a packet holds 1024 bytes.
const SEGMENT: f64 = 1.5;
/// The share of the window that a cut leaves.
pub(super) const KEPT: f64 = 0.7;
/// The curve's steepness in packets and seconds, and the growth in each round trip that matches Reno.
const STEEPNESS: f64 = 0.4 * SEGMENT;
const RENO_GAIN: f64 = 3.0 * (1.0 - KEPT) / (1.0 + KEPT) * SEGMENT;
/// That growth falls in proportion below these windows, and rises by the square root above them,
/// within the limits that follow. Many senders that each added a packet to a window of two would
/// lose one in four. And a large window that is paced has packets in every overflow of the queue,
/// while TCP's bursts miss some.
const MIDDLING: std::ops::RangeInclusive<f64> = 14.0..=64.0;
const SCALED: std::ops::RangeInclusive<f64> = 0.25..=2.5;
/// Behind a deep queue, a round trip is so long that shares would take minutes to even out. There a
/// window gains at least so many packets a second, or this share of itself if that is less.
const DEEP_GAIN: f64 = 52.0;
const DEEP_SHARE: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Cubic {
    /// The window at which the curve is flat, and how many seconds it takes to get there.
    plateau: f64,
    climb: f64,
    /// The seconds that the window has been in use since the cut, and when they were last counted.
    elapsed: f64,
    counted_at: Time,
    /// The window that Reno would have.
    reno: f64,
}

impl Cubic {
    /// The growth after a cut `from` one window `to` another, which ends an `earlier` curve.
    pub(super) fn after_cut(earlier: Option<&Self>, from: f64, to: f64, now: Time) -> Self {
        // Fast convergence: a cut below the last plateau suggests that another sender has joined,
        // so the new plateau is lower, to leave it room.
        let yields = earlier.is_some_and(|earlier| from < earlier.plateau);
        let plateau = if yields { (from + to) / 2.0 } else { from };
        let climb = ((plateau - to) / STEEPNESS).cbrt();
        Self { plateau, climb, elapsed: 0.0, counted_at: now, reno: to }
    }

    /// The window after `acked` packets of `window` were acknowledged. `deep` says that a queue is,
    /// or may be, much of the round trip.
    pub(super) fn grow(
        &mut self,
        window: f64,
        acked: f64,
        (rtt, deep): (Duration, bool),
        now: Time,
    ) -> f64 {
        // A pause does not count, or the curve would run away from a sender that has little to send.
        self.elapsed += (now - std::mem::replace(&mut self.counted_at, now)).min(rtt).as_secs_f64();
        let rounds = acked / window.max(1.0);
        let least = if deep { DEEP_GAIN.min(DEEP_SHARE * window) * rtt.as_secs_f64() } else { 0.0 };
        let ratio = window / window.clamp(*MIDDLING.start(), *MIDDLING.end());
        let scale = ratio.min(ratio.sqrt()).clamp(*SCALED.start(), *SCALED.end());
        self.reno += rounds * least.max(RENO_GAIN * scale);
        let curve =
            self.plateau + STEEPNESS * (self.elapsed + rtt.as_secs_f64() - self.climb).powi(3);
        (window + rounds * (curve - window).clamp(0.0, window / 2.0)).max(self.reno)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window so many seconds after a cut from `from`.
    fn window_after(seconds: f64, from: f64, rtt: Duration) -> f64 {
        let mut cubic = Cubic::after_cut(None, from, KEPT * from, Time::ZERO);
        let rounds = (seconds / rtt.as_secs_f64()) as u32;
        (1..=rounds).fold(KEPT * from, |window, n| {
            cubic.grow(window, window, (rtt, false), Time::ZERO + n * rtt)
        })
    }

    #[test]
    fn a_large_window_returns_to_where_it_was_cut_lingers_there_and_then_goes_on() {
        let [back, lingering, beyond] = [8.0, 10.0, 20.0]
            .map(|seconds| window_after(seconds, 1000.0, Duration::from_millis(100)));
        assert!(
            back > 990.0 && lingering < 1010.0 && beyond > 1900.0,
            "{back} {lingering} {beyond}"
        );
    }

    #[test]
    fn on_a_short_path_it_grows_about_as_reno_does_and_a_larger_window_faster() {
        for (cut_to, scale) in [(1.0, 0.25), (7.0, 0.5), (32.0, 1.0), (256.0, 2.0), (1000.0, 2.5)] {
            let window = window_after(0.001, cut_to / KEPT, Duration::from_millis(1));
            assert!((window - cut_to - scale * RENO_GAIN).abs() < 0.01, "{window}");
        }
    }
}
