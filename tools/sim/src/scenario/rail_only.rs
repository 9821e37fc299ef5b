//! What a fabric without spines between its rails costs in time.

use std::time::Duration;

use metaroce_collectives::schedule::Collective::{AllReduce, AllToAll, Broadcast};
use serde_json::json;

use super::SEEDS;
use crate::collective::Job;
use crate::domain::Domains;
use crate::graph::{Cable, HostId};
use crate::net::Switching;
use crate::traffic::{Spread, micros};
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

/// Traffic on the rail-only fabric, and what it is held against.
struct Comparison {
    key: &'static str,
    name: &'static str,
    traffic: Traffic,
    reference: (Design, Traffic),
    /// The published penalty, and its upper end in percent.
    published: (&'static str, f64),
}

const COMPARISONS: [Comparison; 3] = [
    Comparison {
        key: "3d-parallel",
        name: "3D-parallel, against rail-optimized",
        traffic: Traffic::Training,
        reference: (Design::RailOptimized, Traffic::Training),
        published: ("none", 0.0),
    },
    Comparison {
        key: "all-to-all",
        name: "All-to-all, against rail-optimized",
        traffic: Traffic::AllToAll,
        reference: (Design::RailOptimized, Traffic::AllToAll),
        published: ALL_TO_ALL,
    },
    Comparison {
        key: "two-phases",
        name: "Two phases, against the second alone",
        traffic: Traffic::TwoPhases,
        reference: (Design::RailOnly, Traffic::SecondPhase),
        published: ALL_TO_ALL,
    },
];
const ALL_TO_ALL: (&str, f64) = ("+8.2% to +11.2%", 11.2);

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let ratios: &[u32] = if run.small { &RATIOS[1..2] } else { &RATIOS };
    let mut cases = Vec::new();
    for Comparison { traffic, reference, .. } in COMPARISONS {
        for &ratio in ratios {
            cases.extend([(ratio, reference), (ratio, (Design::RailOnly, traffic))]);
        }
    }
    let seeds = run.seeds(SEEDS);
    let times =
        run.sweep(&cases, &seeds, |&case, seed, progress| simulate(run, case, seed, progress))?;
    let times: Vec<Spread> = times.into_iter().map(Spread::from_iter).collect();

    let mut report = Report { seeds, ..Report::default() };
    let columns = ["Traffic", "Domain/NIC", "Reference", "Rail-only", "Penalty"];
    let mut table = Table::new("Completion time in µs", &columns);
    let axes =
        (Axis::log("Rate of the domain over that of the NIC"), Axis::linear("Extra time (%)"));
    let mut plot = Plot::new("rail-only", "The penalty of rail-only", axes.0, axes.1);
    let mut rows = Vec::new();
    for (comparison, times) in COMPARISONS.iter().zip(times.chunks(2 * ratios.len())) {
        let Comparison { key, name, published: (published, most), .. } = *comparison;
        let (mut curve, mut real) = (Vec::new(), Vec::new());
        for (&ratio, &[reference, only]) in ratios.iter().zip(times.as_chunks().0) {
            let penalty = only.mean / reference.mean - 1.0;
            curve.push((f64::from(ratio), 100.0 * penalty));
            real.extend((ratio > RATIOS[0]).then_some(100.0 * penalty));
            let [a, b] = [reference, only].map(|time| format!("{time:.0}"));
            table.row([name.into(), ratio.to_string(), a, b, format!("{:+.1}%", 100.0 * penalty)]);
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
        report.target(name, [published, "no more"], simulated, real.most <= most);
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
    (ratio, (design, traffic)): (u32, (Design, Traffic)),
    seed: u64,
    progress: &dyn Fn(f64),
) -> Result<f64, Error> {
    // A rail fits one switch, so that rail-only has a tier less, as it does at full scale.
    let (nodes, gpus, bytes) = if run.small { (8, 4, 8 << 20) } else { (16, 8, 32 << 20) };
    let fabric = Fabric::new(design, nodes, gpus, nodes);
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
    }
}
