//! Round-trip time estimation (4.5.1, 4.5.2).

use std::time::Duration;

use crate::profile::Recovery;
use crate::proto::time::span;

/// The weight of a sample in the mean deviation, as in RFC 6298.
const DEVIATION_GAIN: f64 = 0.25;

/// An estimate, in nanoseconds, that has seen at least one sample.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rtt {
    smoothed: f64,
    deviation: f64,
    latest: f64,
    least: f64,
}

impl Rtt {
    pub(crate) fn new(sample: Duration) -> Self {
        let sample = nanos(sample);
        Self { smoothed: sample, deviation: sample / 2.0, latest: sample, least: sample }
    }

    /// Folds `sample` into `estimate` with the weight `alpha`, or starts it.
    pub(crate) fn observe(estimate: &mut Option<Self>, sample: Duration, alpha: f64) {
        let Some(rtt) = estimate else {
            *estimate = Some(Self::new(sample));
            return;
        };
        let sample = nanos(sample);
        rtt.deviation += DEVIATION_GAIN * ((sample - rtt.smoothed).abs() - rtt.deviation);
        rtt.smoothed += alpha * (sample - rtt.smoothed);
        rtt.latest = sample;
        rtt.least = rtt.least.min(sample);
    }

    pub(crate) fn smoothed(&self) -> Duration {
        duration(self.smoothed)
    }

    pub(crate) fn deviation(&self) -> Duration {
        duration(self.deviation)
    }

    pub(crate) fn latest(&self) -> Duration {
        duration(self.latest)
    }

    pub(crate) fn least(&self) -> Duration {
        duration(self.least)
    }

    /// Whether `sample` is above the average, by more than an average that is still catching up
    /// with a steady path would explain.
    pub(crate) fn is_slow(&self, sample: Duration) -> bool {
        nanos(sample) > self.smoothed * (1.0 + 1.0 / 32.0)
    }

    pub(crate) fn forget_least(&mut self) {
        self.least = self.smoothed.min(self.latest);
    }

    /// This smoothed round trip as a multiple of `other`.
    pub(crate) fn relative_to(&self, other: &Self) -> f64 {
        self.smoothed.max(1.0) / other.smoothed.max(1.0)
    }

    pub(crate) fn rto(&self, rules: &Recovery) -> Duration {
        let expected = self.smoothed + 4.0 * self.deviation;
        let rto = (duration(expected) + rules.rto_offset).max(self.latest()).max(rules.min_rto);
        // A cap below the round trip would have every packet sent twice.
        if rto <= rules.max_rto { rto } else { rules.max_rto.max(duration(expected)) }
    }

    /// The silence after which an ack is overdue, though not yet by enough for a timeout (4.7).
    pub(crate) fn eager_delay(&self, rules: &Recovery) -> Duration {
        duration(1.5 * self.smoothed + 2.0 * self.deviation).max(rules.min_eager_delay)
    }

    /// The age beyond which an ack is discarded (4.2.3).
    pub(crate) fn max_ack_age(&self, rules: &Recovery) -> Duration {
        let rounds = duration(f64::from(rules.max_ack_age) * (self.smoothed + self.deviation));
        rounds.min(2 * rules.max_rto).max(rules.ack_age_floor)
    }
}

fn nanos(span: Duration) -> f64 {
    span.as_nanos() as i64 as f64
}

fn duration(nanos: f64) -> Duration {
    // No estimate is negative, and the signed conversion is one instruction.
    span(nanos as i64 as u64)
}
