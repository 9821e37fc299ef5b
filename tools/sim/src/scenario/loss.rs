//! One queue pair on links that lose packets at random, acks as well as data.

use std::sync::Arc;

use metaroce::profile::Profile;
use metaroce::proto::Time;
use metaroce_toolkit::figures::micros;

use super::{EIGHT_PLANES, LINE_GBPS, SEEDS, us};
use crate::cluster::{Cluster, Event};
use crate::graph::{Cable, Graph};
use crate::net::{MTU, Switching};
use crate::roce::Setup;
use crate::traffic::{Spread, Streams};
use crate::{Axis, Error, Plot, Report, Run, Table};

#[derive(Clone, Copy)]
enum Contender {
    Tuned,
    Defaults,
    Roce(Setup),
}

/// The label of each curve, and the key of what it keeps.
const CURVES: [(&str, &str); 4] = [
    ("Meta-RoCE", "kept_at_1pct"),
    ("With the spec's defaults", "defaults_kept_at_1pct"),
    ("RoCEv2, 1 QP", "roce_kept_at_1pct"),
    ("RoCEv2, best", "roce_best_kept_at_1pct"),
];

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let percents: &[f64] =
        if run.small { &[0.0, 1.0] } else { &[0.0, 0.01, 0.1, 0.3, 1.0, 2.0, 5.0, 10.0] };
    let mut setups = Setup::candidates(run)?;
    // With a queue pair for each packet of a message, going back repeats little but the lost one.
    setups.extend((!run.small).then_some(Setup { qps: 256, turn: 1 }));
    let curve = |contender| percents.iter().map(move |&percent| (contender, percent));
    let roce = setups.iter().copied().map(Contender::Roce);
    let cases: Vec<_> =
        [Contender::Tuned, Contender::Defaults].into_iter().chain(roce).flat_map(curve).collect();
    let seeds = run.seeds(SEEDS);
    let results = run.sweep(&cases, &seeds, |&(contender, percent), seed, _| {
        simulate(run, contender, percent / 100.0, seed)
    })?;
    let rates: Vec<Spread> = results.into_iter().map(Spread::from_iter).collect();
    let all: Vec<_> = rates.chunks(percents.len()).collect();
    let best_at = |row: usize| {
        Setup::best(setups.iter().zip(&all[2..]).map(|(&setup, curve)| (setup, curve[row])))
    };
    let (best_setups, best): (Vec<_>, Vec<_>) = (0..percents.len()).map(best_at).unzip();
    let curves = [all[0], all[1], all[2], &best];

    let mut report = Report { seeds, ..Report::default() };
    let labels = CURVES.map(|(label, _)| label);
    let mut table = Table::new("Payload in Gbit/s", &[&["Loss"], &labels[..], &["QPs"]].concat());
    for (row, (percent, setup)) in percents.iter().zip(best_setups).enumerate() {
        let cells = curves.iter().map(|curve| format!("{:.0}", curve[row]));
        table.row([format!("{percent}%")].into_iter().chain(cells).chain([setup.to_string()]));
    }
    report.tables.push(table);
    let axes = (Axis::log("Packets lost (%)"), Axis::linear("Payload (Gbit/s)"));
    let mut plot = Plot::new("loss", "One connection, 800G, 10 µs round trip", axes.0, axes.1);
    let one_percent = percents.partition_point(|&percent| percent < 1.0);
    for ((label, key), curve) in CURVES.iter().zip(&curves) {
        plot.add(label, percents.iter().zip(*curve).skip(1).map(|(&x, rate)| (x, rate.mean)));
        report.figure(key, curve[one_percent].mean / curve[0].mean);
    }
    report.plots.push(plot);
    report.figure("rate_gbps", LINE_GBPS as u32);
    report.figure("rtt_us", idle_rtt(run)?);
    report.figure("lossless_gbps", curves[0][0].mean);
    let kept = curves[0][one_percent].scaled(1.0 / curves[0][0].mean);
    let simulated = format!("{:.1}%", kept.percent());
    report.target("Throughput kept at 1% loss", ["86%", "90%"], simulated, kept.least >= 0.9);
    Ok(report)
}

fn simulate(run: &Run<'_>, contender: Contender, loss: f64, seed: u64) -> Result<f64, Error> {
    let switching = Switching { loss, ..Switching::default() };
    if let Contender::Roce(setup) = contender {
        // A queue pair of RoCEv2 has one path, so it gets the whole rate on one port.
        let graph = Graph::star(2, 1, Cable { gbps: LINE_GBPS as u32, ..EIGHT_PLANES });
        return goodput(run, setup.cluster(&graph, switching, seed)?);
    }
    let mut world = run.world(&Graph::star(2, 8, EIGHT_PLANES), switching, seed)?;
    if let Contender::Defaults = contender {
        use_defaults(Arc::make_mut(&mut world.transport.profile));
    }
    goodput(run, world)
}

/// The values of table 6.1.
fn use_defaults(profile: &mut Profile) {
    let rules = &mut profile.congestion;
    (rules.epsilon, rules.beta, rules.lambda, rules.fast_start_burst) = (1.0, 0.5, 1.0, 4);
}

fn goodput(run: &Run<'_>, cluster: impl Cluster) -> Result<f64, Error> {
    let mut streams = Streams::new(cluster, 1 << 20);
    streams.start(0, 1);
    // With the defaults, the window takes this long to grow to the path's size.
    streams.run_for(us(2000))?;
    streams.measure_all(us(if run.small { 1000 } else { 3000 }))
}

/// The microseconds from the posting of one full packet to its ack, to a tenth.
fn idle_rtt(run: &Run<'_>) -> Result<f64, Error> {
    let mut world = run.world(&Graph::star(2, 8, EIGHT_PLANES), Switching::default(), 0)?;
    let conn = world.connect(0, 1);
    world.send(conn, MTU);
    while world.next(Time::ZERO + us(1000)).is_some_and(|event| event != Event::Sent(conn)) {}
    Ok((10.0 * micros(world.now() - Time::ZERO)).round() / 10.0)
}
