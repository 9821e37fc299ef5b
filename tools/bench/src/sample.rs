//! What one run yields.

use std::collections::BTreeMap;
use std::time::Duration;

use metaroce_toolkit::figures::significant;
use serde::{Deserialize, Serialize};

/// Something that is measured. Latencies of a ping-pong are half a round trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Metric {
    Gbps,
    MsgsPerS,
    MeanUs,
    P50Us,
    P99Us,
    P99OverP50,
    /// Of both sides together.
    CpuSPerGb,
    Flows,
    Sockets,
    Threads,
    IdleKibPerQp,
    IdleCpuPercent,
    AllocationsPerPacket,
    Instructions,
}

impl Metric {
    pub(crate) fn is_rate(self) -> bool {
        matches!(self, Self::Gbps | Self::MsgsPerS)
    }

    /// `value` without its unit.
    pub(crate) fn number(self, value: f64) -> String {
        match self {
            Self::Flows | Self::Sockets | Self::Threads => format!("{value:.0}"),
            Self::MsgsPerS => significant(value / 1e6),
            _ => significant(value),
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Gbps => "Gbit/s",
            Self::MsgsPerS => "million/s",
            Self::MeanUs | Self::P50Us | Self::P99Us => "µs",
            Self::P99OverP50 => "medians at p99",
            Self::CpuSPerGb => "CPU s/GB",
            Self::Flows => "flows",
            Self::Sockets => "sockets",
            Self::Threads => "threads",
            Self::IdleKibPerQp => "KiB an idle QP",
            Self::IdleCpuPercent => "% of a core while idle",
            Self::AllocationsPerPacket => "allocations a packet",
            Self::Instructions => "instructions",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sample(BTreeMap<Metric, f64>);

impl Sample {
    /// The rates of `messages` of `size` bytes in `time`, which took `cpu` on both sides together.
    pub(crate) fn of_rate(messages: f64, size: usize, time: Duration, cpu: Duration) -> Self {
        let (gigabytes, seconds) = (messages * size as f64 / 1e9, time.as_secs_f64());
        Self::default()
            .with(Metric::Gbps, 8.0 * gigabytes / seconds)
            .with(Metric::MsgsPerS, messages / seconds)
            .with(Metric::CpuSPerGb, cpu.as_secs_f64() / gigabytes)
    }

    /// Leaves out a value that is not finite.
    pub(crate) fn with(mut self, metric: Metric, value: f64) -> Self {
        self.0.extend(value.is_finite().then_some((metric, value)));
        self
    }

    pub(crate) fn get(&self, metric: Metric) -> Option<f64> {
        self.0.get(&metric).copied()
    }

    /// Where both have a value, the greater counts.
    pub(crate) fn merge(self, other: Self) -> Self {
        other.0.into_iter().fold(self, |sample, (metric, value)| {
            let greater = sample.get(metric).map_or(value, |ours| ours.max(value));
            sample.with(metric, greater)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Summary {
    pub(crate) median: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
}

impl Summary {
    pub(crate) fn of(samples: &[Sample], metric: Metric) -> Option<Self> {
        Self::of_values(samples.iter().filter_map(|sample| sample.get(metric)).collect())
    }

    /// Of `ours` over `theirs`, round by round. A machine whose speed jumps between two levels could
    /// give one median at each.
    pub(crate) fn of_ratios(ours: &[Sample], theirs: &[Sample], metric: Metric) -> Option<Self> {
        let rounds = ours.iter().zip(theirs);
        Self::of_values(rounds.filter_map(|(a, b)| Some(a.get(metric)? / b.get(metric)?)).collect())
    }

    fn of_values(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (&min, &max) = values.first().zip(values.last())?;
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { median, min, max })
    }

    /// Of each metric that a sample has.
    pub(crate) fn all(samples: &[Sample]) -> BTreeMap<Metric, Self> {
        let metrics = samples.iter().flat_map(|sample| sample.0.keys());
        metrics.filter_map(|&metric| Some((metric, Self::of(samples, metric)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_speed_within_one_round_does_not_move_the_ratio() {
        let rounds = |rates: [f64; 3]| rates.map(|rate| Sample::default().with(Metric::Gbps, rate));
        let ratio =
            Summary::of_ratios(&rounds([1.0, 2.0, 2.0]), &rounds([2.0, 2.0, 4.0]), Metric::Gbps);
        assert_eq!(ratio.unwrap().median, 0.5);
    }

    #[test]
    fn medians_of_odd_and_even_counts() {
        let samples = [4.0, 1.0, 9.0, 2.0].map(|rate| Sample::default().with(Metric::Gbps, rate));
        let summary = |count| Summary::of(&samples[..count], Metric::Gbps);
        assert_eq!(summary(0), None);
        assert_eq!(summary(3), Some(Summary { median: 4.0, min: 1.0, max: 9.0 }));
        assert_eq!(summary(4), Some(Summary { median: 3.0, min: 1.0, max: 9.0 }));
    }

    #[test]
    fn rates() {
        let sample =
            Sample::of_rate(4e3, 1_000_000, Duration::from_secs(2), Duration::from_secs(1));
        let values = [Metric::Gbps, Metric::MsgsPerS, Metric::CpuSPerGb].map(|m| sample.get(m));
        assert_eq!(values, [Some(16.0), Some(2000.0), Some(0.25)]);
    }
}
