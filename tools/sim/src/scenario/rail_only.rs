//! What a fabric without spines between its rails costs in time.

use std::ops::RangeInclusive;
use std::time::Duration;

use metaroce_collectives::schedule::Collective::{AllReduce, AllToAll, Broadcast};
use metaroce_toolkit::figures::micros;
use serde_json::json;

use super::SEEDS;
use crate::collective::Job;
use crate::domain::Domains;
use crate::graph::{Cable, HostId};
use crate::net::Switching;
use crate::traffic::Spread;
use crate::{Axis, Design, Error, Fabric, Plot, Report, Run, Table};

const DELAY: Duration = Duration::from_micros(1);
const NIC_GBPS: u32 = 400;
/// A GPU's rate into its domain, over that of its NIC: a slow domain to show the trend, a DGX H100
/// and a DGX A100.
const RATIOS: [u32; 3] = [3, 9, 12];

/// One training step: the stages of its pipeline, and the microbatches that pass through them.
const STAGES: usize = 4;
const MICROBATCHES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Training,
    AllToAll,
    /// First within each node and then along each rail, which needs no forwarding.
    TwoPhases,
    /// As many bytes leave each node as in an all-to-all, but none changes rail.
    SecondPhase,
}

#[derive(Clone, Copy, PartialEq)]
enum Cabling {
    RailOnly,
    RailOptimized,
    /// All GPUs on one switch. Like the published model, it has no extra hops and no spines to queue in.
    OneSwitch,
}

/// Traffic on the rail-only fabric, and what it is held against.
struct Comparison {
    key: &'static str,
    name: &'static str,
    traffic: Traffic,
    reference: (Cabling, Traffic),
    /// The published penalty, in words and in percent.
    published: (&'static str, RangeInclusive<f64>),
}

const COMPARISONS: [Comparison; 5] = [
    Comparison {
        key: "3d-parallel",
        name: "3D-parallel, against rail-optimized",
        traffic: Traffic::Training,
        reference: (Cabling::RailOptimized, Traffic::Training),
        published: NONE,
    },
    Comparison {
        key: "all-to-all",
        name: "All-to-all, against rail-optimized",
        traffic: Traffic::AllToAll,
        reference: (Cabling::RailOptimized, Traffic::AllToAll),
        published: ALL_TO_ALL,
    },
    Comparison {
        key: "two-phases",
        name: "Two phases, against the second alone",
        traffic: Traffic::TwoPhases,
        reference: (Cabling::RailOnly, Traffic::SecondPhase),
        published: ALL_TO_ALL,
    },
    Comparison {
        key: "3d-parallel-one-switch",
        name: "3D-parallel, against one switch",
        traffic: Traffic::Training,
        reference: (Cabling::OneSwitch, Traffic::Training),
        published: NONE,
    },
    Comparison {
        key: "all-to-all-one-switch",
        name: "All-to-all, against one switch",
        traffic: Traffic::AllToAll,
        reference: (Cabling::OneSwitch, Traffic::AllToAll),
        published: ALL_TO_ALL,
    },
];
const NONE: (&str, RangeInclusive<f64>) = ("none", 0.0..=0.0);
const ALL_TO_ALL: (&str, RangeInclusive<f64>) = ("+8.2% to +11.2%", 8.2..=11.2);
/// The percentage points by which a penalty may miss the published one, on either side.
const TOLERANCE: f64 = 2.0;

/// The domain's rate over the NIC's, and what runs where.
type Case = (u32, (Cabling, Traffic));

impl Comparison {
    /// The reference, and the rail-only fabric.
    fn cases(&self, ratio: u32) -> [Case; 2] {
        [(ratio, self.reference), (ratio, (Cabling::RailOnly, self.traffic))]
    }
}

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let ratios: &[u32] = if run.small { &RATIOS[1..2] } else { &RATIOS };
    let mut cases = Vec::new();
    for case in COMPARISONS.iter().flat_map(|it| ratios.iter().flat_map(|&ratio| it.cases(ratio))) {
        if !cases.contains(&case) {
            cases.push(case);
        }
    }
    let seeds = run.seeds(SEEDS);
    let times =
        run.sweep(&cases, &seeds, |&case, seed, progress| simulate(run, case, seed, progress))?;
    let time = |case| {
        let index = cases.iter().position(|&it| it == case).expect("every case was run");
        Spread::from_iter(times[index].iter().copied())
    };

    let mut report = Report { seeds, ..Report::default() };
    let columns = ["Traffic", "Domain/NIC", "Reference", "Rail-only", "Penalty"];
    let mut table = Table::new("Completion time in µs", &columns);
    let axes =
        (Axis::log("Rate of the domain over that of the NIC"), Axis::linear("Extra time (%)"));
    let mut plot = Plot::new("rail-only", "The penalty of rail-only", axes.0, axes.1);
    let mut rows = Vec::new();
    for comparison in &COMPARISONS {
        let Comparison { key, name, published: (published, range), .. } = comparison;
        let (mut curve, mut real) = (Vec::new(), Vec::new());
        for &ratio in ratios {
            let [reference, only] = comparison.cases(ratio).map(time);
            let penalty = only.mean / reference.mean - 1.0;
            curve.push((f64::from(ratio), 100.0 * penalty));
            real.extend((ratio > RATIOS[0]).then_some(100.0 * penalty));
            let [a, b] = [reference, only].map(|time| format!("{time:.0}"));
            table.row([
                name.to_string(),
                ratio.to_string(),
                a,
                b,
                format!("{:+.1}%", 100.0 * penalty),
            ]);
            rows.push(json!({
                "traffic": key,
                "domain_gbps": ratio * NIC_GBPS,
                "reference_us": reference.mean,
                "rail_only_us": only.mean,
                "penalty": penalty,
            }));
        }
        let real = Spread::from_iter(real);
        let simulated = format!("{:+.1}% to {:+.1}%", real.least, real.most);
        let met = real.least >= range.start() - TOLERANCE && real.most <= range.end() + TOLERANCE;
        report.target(name, [published, &format!("within {TOLERANCE} points")], simulated, met);
        plot.add(name, curve);
    }
    report.tables.push(table);
    report.plots.push(plot);
    report.figure("rate_gbps", NIC_GBPS);
    report.figure("results", rows);
    Ok(report)
}

/// The microseconds that the traffic takes.
fn simulate(
    run: &Run<'_>,
    (ratio, (cabling, traffic)): Case,
    seed: u64,
    progress: &dyn Fn(f64),
) -> Result<f64, Error> {
    // A rail fits one switch, so that rail-only has a tier less, as it does at full scale.
    let (nodes, gpus, bytes) = if run.small { (8, 4, 8 << 20) } else { (16, 8, 32 << 20) };
    let fabric = match cabling {
        Cabling::RailOnly => Fabric::new(Design::RailOnly, nodes, gpus, nodes),
        Cabling::RailOptimized => Fabric::new(Design::RailOptimized, nodes, gpus, nodes),
        Cabling::OneSwitch => Fabric::new(Design::RailOptimized, nodes, gpus, nodes * gpus),
    };
    let link = Cable { gbps: NIC_GBPS, delay: DELAY };
    let graph = fabric.graph(link, link)?;
    let world = run.world(&graph, Switching::default(), seed)?;
    let domain = Cable { gbps: ratio * NIC_GBPS, delay: DELAY };
    let mut cluster = Domains::new(Box::new(world), &fabric, domain);

    let mut nodes: Vec<Vec<HostId>> =
        (0..nodes).map(|n| (n * gpus..(n + 1) * gpus).collect()).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut nodes);
    let mut job = Job::new(&mut cluster, &graph);
    let mut time = Duration::ZERO;
    // A small round warms up the connections.
    for (bytes, progress) in [(bytes / 16, &(|_| {}) as &dyn Fn(f64)), (bytes, progress)] {
        match traffic {
            Traffic::Training => train(&mut job, &nodes, bytes),
            Traffic::AllToAll => job.call(&nodes.concat(), AllToAll, bytes),
            Traffic::TwoPhases | Traffic::SecondPhase => {
                if traffic == Traffic::TwoPhases {
                    nodes.iter().for_each(|node| job.call(node, AllToAll, bytes));
                }
                rails(&nodes).for_each(|rail| job.call(&rail, AllToAll, bytes));
            }
        }
        time = job.run(progress)?;
    }
    Ok(micros(time))
}

/// The GPUs of `nodes` in each slot.
fn rails(nodes: &[Vec<HostId>]) -> impl Iterator<Item = Vec<HostId>> {
    (0..nodes[0].len()).map(|slot| nodes.iter().map(|node| node[slot]).collect())
}

/// The traffic of one step with tensor parallelism in each node, and pipeline and data parallelism
/// between nodes. Computing takes no time, so nothing hides the network.
fn train(job: &mut Job<'_>, nodes: &[Vec<HostId>], bytes: usize) {
    let (gradients, activations) = (bytes / 2, bytes / 8);
    for pipeline in nodes.chunks(STAGES) {
        let mut stages = pipeline.to_vec();
        for _forward_and_backward in 0..2 {
            for stage in (0..MICROBATCHES).flat_map(|_| 0..STAGES) {
                job.call(&stages[stage], AllReduce, activations);
                // Each GPU hands its slice of the result to its like in the next stage.
                for pair in stages.get(stage..stage + 2).into_iter().flat_map(rails) {
                    job.call(&pair, Broadcast { root: 0 }, activations / nodes[0].len());
                }
            }
            stages.reverse();
        }
    }
    for stage in 0..STAGES {
        let replicas: Vec<_> = nodes.iter().skip(stage).step_by(STAGES).cloned().collect();
        rails(&replicas).for_each(|group| job.call(&group, AllReduce, gradients));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_separate_change_of_rail_costs_time() {
        let report = run(&Run::small(1)).unwrap();
        println!("seed 1\n{}", report.to_markdown());
        let penalty = |row: usize| report.figures["results"][row]["penalty"].as_f64().unwrap();
        assert!(penalty(0) <= 0.0 && penalty(1) <= 0.0);
        // Three quarters of the data cross the domain, at nine times the rate of the other 7/8.
        assert!((penalty(2) - 0.75 / 9.0 / 0.875).abs() < 0.03);
        // The gains are those of one tier over two, and a gain does not meet a published penalty.
        assert!(penalty(3).abs() < 0.01 && penalty(4).abs() < 0.05);
        let met = Vec::from_iter(report.targets.iter().map(|target| target.met));
        assert_eq!(met, [false, false, true, true, false]);
    }
}
