//! One NIC sends within its site and to another site at once, with a profile for each.

use std::sync::Arc;
use std::time::Duration;

use super::{SEEDS, us};
use crate::cluster::{Cluster, ConnStats};
use crate::graph::{Cable, Graph, Node};
use crate::net::Switching;
use crate::run::FAR;
use crate::traffic::{Spread, Streams};
use crate::{Axis, Error, Plot, Report, Run, Table};

const PORT_GBPS: u32 = 400;
const LONG_GBPS: u32 = 100;
/// The run is sampled in steps of two long round trips, and judged by the last quarter of them.
const STEPS: usize = 100;
const SETTLED: usize = 75;
/// The share of its bottleneck that counts as filling it.
const FULL: f64 = 0.95;

/// The rate, window and flows of the near queue pair and of the far one, in one step.
type Sample = [[f64; 3]; 2];

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let (near_rtts, far_rtt): (&[u64], _) = if run.small { (&[10], 200) } else { (&[5, 15], 1500) };
    let seeds = run.seeds(SEEDS);
    let results = run.sweep(near_rtts, &seeds, |&near_rtt, seed, progress| {
        simulate(run, [us(near_rtt), us(far_rtt)], seed, progress)
    })?;

    let mut report = Report { seeds, ..Report::default() };
    let mut table = Table::new(
        "Two queue pairs of one 400G NIC",
        &["Queue pair", "Round trip, µs", "Gbit/s", "Window, packets", "Flows"],
    );
    let axes = (Axis::linear("Time (ms)"), Axis::linear("Payload (Gbit/s)"));
    let mut plot = Plot::new("scale-across", "One 400G NIC sends near and far", axes.0, axes.1);
    let sides = [
        ("Near", PORT_GBPS - LONG_GBPS, "line rate; window about 75, 12 paths"),
        ("Far", LONG_GBPS, "line rate; window 3,500-7,000, 30-50 paths"),
    ];
    for (side, (name, bottleneck, published)) in sides.into_iter().enumerate() {
        let figures = |runs: &[Vec<Sample>]| {
            [0, 1, 2].map(|field| {
                let settled = |steps: &Vec<Sample>| {
                    Spread::from_iter(steps[SETTLED..].iter().map(|step| step[side][field])).mean
                };
                Spread::from_iter(runs.iter().map(settled))
            })
        };
        for (&near_rtt, runs) in near_rtts.iter().zip(&results) {
            let [gbps, window, flows] = figures(runs);
            let what =
                if side == 0 { name.to_owned() } else { format!("Far, beside {near_rtt} µs") };
            let rtt = [near_rtt, far_rtt][side].to_string();
            table.row([
                what,
                rtt,
                format!("{gbps:.1}"),
                format!("{window:.0}"),
                format!("{flows:.0}"),
            ]);
        }
        let [gbps, window, flows] = figures(&results.concat());
        let (share, key) = (gbps.least / f64::from(bottleneck), name.to_lowercase());
        for (unit, figure) in [("gbps", gbps), ("window_packets", window), ("flows", flows)] {
            report.figure(&format!("{key}_{unit}"), figure.mean);
        }
        report.target(
            &format!("{name}: payload over its {bottleneck} Gbit/s"),
            [published, "95%"],
            format!("{:.1}%; window {window:.0}, {flows:.0} flows", 100.0 * share),
            share >= FULL,
        );
        let times = (1..).map(|step| (step * 2 * far_rtt) as f64 / 1e3);
        let label = format!("{name}, {} µs", [near_rtts[0], far_rtt][side]);
        plot.add(&label, times.zip(results[0][0].iter().map(|step| step[side][0])));
    }
    let opens = |steps: &Vec<Sample>| {
        let step = steps.iter().position(|step| step[1][0] >= FULL * f64::from(LONG_GBPS))?;
        Some(((step as u64 + 1) * 2 * far_rtt) as f64 / 1e3)
    };
    let opened: Option<Spread> = results.iter().flatten().map(opens).collect();
    report.figure("far_opens_ms", opened.map(|time| time.most));
    report.tables.push(table);
    report.plots.push(plot);
    Ok(report)
}

fn simulate(
    run: &Run<'_>,
    [near_rtt, far_rtt]: [Duration; 2],
    seed: u64,
    progress: &dyn Fn(f64),
) -> Result<Vec<Sample>, Error> {
    let cable = Cable { gbps: PORT_GBPS, delay: near_rtt / 4 };
    let mut graph = Graph::new(3, 1);
    let [here, there] = [graph.add_switch(), graph.add_switch()];
    for (host, site) in [(0, here), (1, here), (2, there)] {
        graph.link(Node::Port(host, 0), site, cable);
    }
    graph.link(here, there, Cable { gbps: LONG_GBPS, delay: (far_rtt - near_rtt) / 2 });
    let mut streams = Streams::new(run.world(&graph, Switching::default(), seed)?, 1 << 20);
    streams.cluster.transport.far = Some((2, Arc::clone(run.profile(FAR)?)));
    let conns = [1, 2].map(|to| streams.start(0, to));
    let sample = |step| {
        progress(step as f64 / STEPS as f64);
        let rates = streams.measure(2 * far_rtt)?;
        Ok([0, 1].map(|side| {
            let ConnStats { window, flows, .. } = streams.cluster.stats(conns[side]);
            [rates[side], window.into(), flows.into()]
        }))
    };
    (0..STEPS).map(sample).collect()
}
