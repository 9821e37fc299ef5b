//! The named scenarios, and what they share.

mod allreduce;
mod allreduce_speed;
mod calibration;
mod distance;
mod drop_tail;
mod networks;
mod outage;
mod peer_state;
mod sharing;
mod steady;
mod store;

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::fabric::{Fabric, Fault, Topology};
use crate::report::{Comparison, Kind, Report};
use crate::sandbox::Sandbox;
use crate::traffic::{Outcome, Transport, Trial, has_mptcp};

/// Why marks cannot be seen, where the kernel refused the rule.
const NO_MARKING: &str = "marking needs root on this kernel";

#[derive(Debug)]
pub(crate) struct Scenario {
    pub name: &'static str,
    /// Whether it runs the `metaroce` command.
    pub needs_metaroce: bool,
    play: fn(&mut Lab) -> Result<()>,
}

const fn scenario(name: &'static str, play: fn(&mut Lab) -> Result<()>) -> Scenario {
    Scenario { name, needs_metaroce: true, play }
}

pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario { needs_metaroce: false, ..scenario("fabric", calibration::fabric) },
    scenario("clean", steady::clean),
    scenario("loss-1", |lab| steady::loss(lab, 1.0, 90.0)),
    scenario("loss-10", |lab| steady::loss(lab, 10.0, 50.0)),
    scenario("plane-failure", outage::first_plane),
    scenario("plane-silent", |lab| outage::each_plane(lab, Fault::Silent)),
    scenario("plane-down", |lab| outage::each_plane(lab, Fault::Down)),
    scenario("plane-lossy", |lab| outage::each_plane(lab, Fault::Loss(30.0))),
    scenario("plane-flap", outage::flap),
    scenario("drain", outage::drain),
    scenario("ecmp", sharing::ecmp),
    scenario("incast", |lab| sharing::incast(lab, true)),
    scenario("incast-no-ecn", |lab| sharing::incast(lab, false)),
    scenario("plain-ipv4", |lab| steady::plain(lab, false)),
    scenario("plain-ipv6", |lab| steady::plain(lab, true)),
    scenario("long-distance", distance::beside_short),
    scenario("beside-cubic", drop_tail::beside_cubic),
    scenario("deep-queue", drop_tail::deep_queue),
    scenario("incast-drop", drop_tail::incast),
    scenario("many-qps", drop_tail::many_queue_pairs),
    scenario("long-start", drop_tail::long_start),
    scenario("long-loss", drop_tail::long_loss),
    scenario("ack-loss", drop_tail::ack_loss),
    scenario("jitter", drop_tail::jitter),
    scenario("networks", networks::as_found),
    scenario("peer-stopped", peer_state::stopped),
    scenario("small-reads", peer_state::small_reads),
    Scenario { needs_metaroce: false, ..scenario("store", store::through_a_cut) },
    Scenario { needs_metaroce: false, ..scenario("small-read", store::small_beside_large) },
    Scenario { needs_metaroce: false, ..scenario("allreduce", allreduce::through_a_cut) },
    scenario("allreduce-speed", allreduce_speed::two_ranks),
];

/// How to run scenarios.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// Judge correctness only.
    pub check: bool,
    /// Measure TCP and MPTCP too.
    pub peers: bool,
    /// The length of one phase.
    pub phase: Duration,
    /// Of a plane, in Mbit/s.
    pub rate: u32,
}

impl Scenario {
    pub(crate) fn run(&self, sandbox: &Sandbox, settings: Settings) -> Report {
        let report = Report { name: self.name, ..Report::default() };
        let mut lab = Lab { sandbox, settings, report };
        if let Err(error) = (self.play)(&mut lab) {
            lab.report.judge(Kind::Correctness, "Errors", format!("{error:#}"), "none", false);
        }
        if settings.check {
            lab.report.comparisons.clear();
            lab.report.findings.retain(|finding| finding.kind == Kind::Correctness);
        }
        lab.report
    }
}

/// What a scenario works with.
struct Lab<'a> {
    sandbox: &'a Sandbox,
    settings: Settings,
    report: Report,
}

impl Lab<'_> {
    fn standard(&self) -> Topology {
        Topology::standard(self.settings.rate)
    }

    fn build(&self, topology: Topology) -> Result<Fabric> {
        Fabric::build(self.sandbox, topology)
    }

    /// Runs a trial over metaroce, which must deliver every byte intact.
    fn run(&mut self, fabric: &Fabric, trial: &Trial) -> Result<Outcome> {
        let outcome = trial.run(fabric, Transport::Metaroce)?;
        let verified = outcome.transfers.iter().all(|transfer| transfer.verified);
        self.report.require("No error, and every byte verified", verified);
        self.report.counters = outcome.counters();
        Ok(outcome)
    }

    /// Runs a trial over metaroce, whose outcome comes first, and then over the peers.
    fn race(&mut self, fabric: &Fabric, trial: &Trial) -> Result<Vec<Outcome>> {
        let mut outcomes = vec![self.run(fabric, trial)?];
        if self.settings.peers {
            outcomes.push(trial.run(fabric, Transport::Tcp).context("TCP")?);
            if has_mptcp() {
                outcomes.push(trial.run(fabric, Transport::Mptcp).context("MPTCP")?);
            }
        }
        Ok(outcomes)
    }

    /// Reports a figure for each transport, and returns metaroce's.
    fn compare(
        &mut self,
        (what, unit): (&str, &'static str),
        outcomes: &[Outcome],
        figure: impl Fn(&Outcome) -> f64,
    ) -> f64 {
        let figures = outcomes.iter().map(|outcome| (outcome.transport, figure(outcome))).collect();
        self.report.comparisons.push(Comparison { what: what.into(), unit, figures });
        figure(&outcomes[0])
    }

    /// Reports each transport's rate once it has settled in `phase`, and returns metaroce's.
    fn compare_rates(&mut self, what: &str, outcomes: &[Outcome], phase: Range<Duration>) -> f64 {
        self.compare((what, "Gbit/s"), outcomes, |outcome| outcome.gbps(&settled(&phase)))
    }

    /// The first phase of a trial.
    fn first_phase(&self) -> Range<Duration> {
        Duration::ZERO..self.settings.phase
    }

    /// Time to add after the last event, so that a busy machine cannot make it miss the traffic.
    fn slack(&self) -> Duration {
        Duration::from_secs(if self.settings.check { 2 } else { 0 })
    }

    /// The share of the last trial's packets that were retransmissions.
    fn percent_resent(&self) -> Result<f64> {
        Ok(100.0 * self.counter("retransmits")? as f64 / self.counter("packets_sent")? as f64)
    }

    fn counter(&self, name: &str) -> Result<u64> {
        self.report.counters.get(name).copied().with_context(|| format!("perf gave no `{name}`"))
    }
}

/// A phase without its start, when windows open, and its end, when clients leave one by one.
fn settled(phase: &Range<Duration>) -> Range<Duration> {
    let length = phase.end - phase.start;
    phase.start + length / 5..phase.end - length / 10
}
