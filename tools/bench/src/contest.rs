//! Lets the transports take turns, so that a change in the machine's speed hits them all.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::peer::{Peers, Program};
use crate::process::Cores;
use crate::rows::Row;
use crate::sample::{Metric, Sample, Summary};
use crate::work::{Transport, Work};

/// A variant with less than this part of the best one's speed is not run again. One that comes
/// closer may only have met a slow moment of the machine.
const HOPELESS: f64 = 0.6;

/// One transport at one work. Rows that need the same one share it.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) transport: Transport,
    pub(crate) work: Work,
    metric: Metric,
    /// The best first. There are none if the transport is not installed.
    pub(crate) variants: Vec<Variant>,
}

/// One way to run a transport: a build, a test, a setting.
#[derive(Debug)]
pub(crate) struct Variant {
    pub(crate) name: String,
    program: Program,
    pub(crate) samples: Vec<Sample>,
    /// Why its last run failed, after which it is not run again.
    pub(crate) error: Option<String>,
    /// Whether it was so slow that it is not run again.
    eliminated: bool,
    is_exact: bool,
}

impl Entry {
    /// What the transport is ranked by. libfabric's test reports no median.
    pub(crate) fn metric(&self) -> Metric {
        self.nearest_to(self.metric)
    }

    /// What it has for `metric`. Rows that share it may show different ones.
    pub(crate) fn nearest_to(&self, metric: Metric) -> Metric {
        match (self.transport, metric) {
            (Transport::Libfabric, Metric::P50Us) => Metric::MeanUs,
            (_, metric) => metric,
        }
    }

    pub(crate) fn best(&self) -> Option<&Variant> {
        self.variants.first().filter(|variant| variant.error.is_none())
    }

    fn rank(&mut self) {
        let metric = self.metric();
        let merit = |variant: &Variant| match Summary::of(&variant.samples, metric)
            .filter(|_| variant.is_running())
        {
            Some(summary) if metric.is_rate() => summary.median,
            Some(summary) => summary.median.recip(),
            None => 0.0,
        };
        self.variants.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
        let bar = HOPELESS * self.variants.first().map_or(0.0, merit);
        // The second stays in any case, for the first may yet fail.
        for variant in self.variants.iter_mut().skip(2) {
            variant.eliminated |= merit(variant) < bar;
        }
    }
}

impl Variant {
    fn is_running(&self) -> bool {
        self.error.is_none() && !self.eliminated
    }
}

#[derive(Debug)]
pub(crate) struct Contest {
    entries: Vec<Entry>,
    /// Owns the programs that it compiled.
    _peers: Peers,
}

impl Contest {
    /// An empty `chosen` means all.
    pub(crate) fn new(rows: &[Row], chosen: &[Transport], prefixes: &[PathBuf]) -> Result<Self> {
        let peers = Peers::new(prefixes)?;
        let mut entries: Vec<Entry> = Vec::new();
        for row in rows {
            let rivals = row.rivals.iter().map(|rival| (rival.transport, rival.work));
            for (transport, work) in [(Transport::Metaroce, row.work)].into_iter().chain(rivals) {
                let wanted = transport == Transport::Metaroce
                    || chosen.is_empty()
                    || chosen.contains(&transport);
                if !wanted || entries.iter().any(|e| (e.transport, e.work) == (transport, work)) {
                    continue;
                }
                let variants =
                    peers.variants(transport, work).into_iter().map(|(name, program)| Variant {
                        name,
                        program,
                        samples: Vec::new(),
                        error: None,
                        eliminated: false,
                        is_exact: false,
                    });
                let variants = variants.collect();
                entries.push(Entry { transport, work, metric: row.metric, variants });
            }
        }
        Ok(Self { entries, _peers: peers })
    }

    pub(crate) fn run(&mut self, rounds: u16, duration: Duration, cores: Cores) {
        for round in 1..=rounds {
            for entry in &mut self.entries {
                let (transport, work, metric) = (entry.transport, entry.work, entry.metric());
                for variant in
                    entry.variants.iter_mut().filter(|it| it.is_running() && !it.is_exact)
                {
                    let outcome = match variant.program.run(work, duration, cores) {
                        Ok(sample) => {
                            let value = sample.get(metric).unwrap_or(f64::NAN);
                            variant.samples.push(sample);
                            // A count comes out the same each time.
                            variant.is_exact = metric == Metric::Instructions;
                            format!("{} {}", metric.number(value), metric.unit())
                        }
                        Err(error) => variant.error.insert(format!("{error:#}")).clone(),
                    };
                    eprintln!(
                        "[{round}/{rounds}] {work}: {transport}, {}: {outcome}",
                        variant.name
                    );
                }
                entry.rank();
            }
            // So that no transport always comes after the same other one.
            self.entries.reverse();
        }
    }

    /// Nothing if the transport was not chosen.
    pub(crate) fn entry(&self, transport: Transport, work: Work) -> Option<&Entry> {
        self.entries.iter().find(|entry| (entry.transport, entry.work) == (transport, work))
    }

    pub(crate) fn has_failed(&self, transport: Transport) -> bool {
        self.entries.iter().any(|entry| entry.transport == transport && entry.best().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::side::Side;

    fn ranked(metric: Metric, values: [f64; 3]) -> Entry {
        let variants = values.map(|value| Variant {
            name: value.to_string(),
            program: Program::Own(Side::Metaroce),
            samples: vec![Sample::default().with(metric, value)],
            error: None,
            eliminated: false,
            is_exact: false,
        });
        let (transport, work) = (Transport::Ucx, Work::PingPong);
        let mut entry = Entry { transport, work, metric, variants: variants.into() };
        entry.rank();
        entry
    }

    #[test]
    fn a_peer_is_shown_at_its_best() {
        assert_eq!(ranked(Metric::Gbps, [2.0, 3.0, 1.0]).best().unwrap().name, "3");
        let mut entry = ranked(Metric::P50Us, [2.0, 3.0, 1.0]);
        assert_eq!(entry.best().unwrap().name, "1");
        entry.variants[0].error = Some("it failed".into());
        entry.rank();
        assert_eq!(entry.best().unwrap().name, "2");
    }

    #[test]
    fn only_a_hopeless_variant_is_dropped() {
        let running = |values| ranked(Metric::Gbps, values).variants[2].is_running();
        assert!(running([10.0, 7.0, 9.0]));
        assert!(!running([10.0, 5.0, 9.0]));
    }
}
