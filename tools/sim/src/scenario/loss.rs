//! One queue pair on links that lose packets at random, acks as well as data.

use std::sync::Arc;

use metaroce::profile::Profile;
use metaroce::proto::Time;

use super::{EIGHT_PLANES, LINE_GBPS, SEEDS, us};
use crate::cluster::{Cluster, Event};
use crate::graph::{Cable, Graph};
use crate::net::{MTU, Switching};
use crate::roce::{Roce, Striped};
use crate::traffic::{Spread, Streams, micros};
use crate::world::World;
use crate::{Axis, Error, Plot, Report, Run, Table};

#[derive(Clone, Copy)]
enum Contender {
    Tuned,
    Defaults,
    /// With whichever of these numbers of queue pairs does best.
    Roce(&'static [u32]),
}

const CONTENDERS: [(Contender, &str, &str); 4] = [
    (Contender::Tuned, "Meta-RoCE", "kept_at_1pct"),
    (Contender::Defaults, "With the spec's defaults", "defaults_kept_at_1pct"),
    (Contender::Roce(&[1]), "RoCEv2", "roce_kept_at_1pct"),
    (Contender::Roce(&[1, 4, 16, 64]), "RoCEv2, best of 1 to 64 QPs", "roce_best_kept_at_1pct"),
];

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let percents: &[f64] =
        if run.small { &[0.0, 1.0] } else { &[0.0, 0.01, 0.1, 0.3, 1.0, 2.0, 5.0, 10.0] };
    let curve = |(contender, _, _)| percents.iter().map(move |&percent| (contender, percent));
    let cases: Vec<_> = CONTENDERS.into_iter().flat_map(curve).collect();
    let seeds = run.seeds(SEEDS);
    let results = run.sweep(&cases, &seeds, |&(contender, percent), seed, _| {
        simulate(run, contender, percent / 100.0, seed)
    })?;
    let rates: Vec<Spread> = results.into_iter().map(Spread::from_iter).collect();
    let curves: Vec<_> = rates.chunks(percents.len()).collect();

    let mut report = Report { seeds, ..Report::default() };
    let labels = CONTENDERS.map(|(_, label, _)| label);
    let mut table = Table::new("Payload in Gbit/s", &[&["Loss"], &labels[..]].concat());
    for (row, percent) in percents.iter().enumerate() {
        let cells = curves.iter().map(|curve| format!("{:.0}", curve[row]));
        table.row([format!("{percent}%")].into_iter().chain(cells));
    }
    report.tables.push(table);
    let axes = (Axis::log("Packets lost (%)"), Axis::linear("Payload (Gbit/s)"));
    let mut plot = Plot::new("loss", "One connection, 800G, 10 µs round trip", axes.0, axes.1);
    let one_percent = percents.partition_point(|&percent| percent < 1.0);
    for ((_, label, key), curve) in CONTENDERS.iter().zip(&curves) {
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
    if let Contender::Roce(counts) = contender {
        // A queue pair of RoCEv2 has one path, so it gets the whole rate on one port.
        let graph = Graph::star(2, 1, Cable { gbps: LINE_GBPS as u32, ..EIGHT_PLANES });
        return counts.iter().try_fold(0.0, |best, &qps| {
            let world = World::new(&graph, switching, Roce::new(&graph, seed), seed)?;
            Ok(goodput(run, Striped::new(Box::new(world), qps))?.max(best))
        });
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
