//! Many senders share one receiver, without PFC.

use std::sync::Arc;
use std::time::Duration;

use metaroce::proto::Time;
use metaroce_toolkit::figures::{fairness, micros};

use super::{EIGHT_PLANES, LINE_GBPS, SEEDS, us};
use crate::cluster::Cluster;
use crate::graph::{Cable, Graph};
use crate::net::Switching;
use crate::nic::Nics;
use crate::traffic::{Spread, Streams};
use crate::world::World;
use crate::{Axis, Error, Plot, Report, Run, Table};

/// The smoothed round trips from one join to the next, and within which shares should be fair.
const ROUNDS_APART: usize = 10;
const ROUNDS_ALLOWED: usize = 5;
/// The round trips for which a simultaneous start is watched.
const ROUNDS_TOGETHER: usize = 60;
const FAIR: f64 = 0.95;
const FULL: f64 = 0.95;
/// The senders whose rates are plotted.
const PLOTTED: usize = 4;

struct Case {
    label: &'static str,
    key: &'static str,
    planes: u8,
    hints: bool,
}

const CASES: [Case; 4] = [
    Case { label: "800G, hints", key: "hints", planes: 1, hints: true },
    Case { label: "8 x 100G, hints", key: "planes_hints", planes: 8, hints: true },
    Case { label: "800G, no hints", key: "no_hints", planes: 1, hints: false },
    Case { label: "8 x 100G, no hints", key: "planes_no_hints", planes: 8, hints: false },
];

/// Each sender's Gbit/s during one smoothed round trip.
struct Round {
    began: Time,
    ended: Time,
    rates: Vec<f64>,
}

struct Outcome {
    /// The rounds after each join, from that of the second sender.
    joins: Vec<Vec<Round>>,
    drops_joining: u64,
    /// The rounds after a simultaneous start.
    together: Vec<Round>,
    drops_together: u64,
}

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let (seeds, senders) = (run.seeds(SEEDS), if run.small { 12 } else { 64 });
    let results = run.sweep(&CASES, &seeds, |case, seed, _| simulate(run, case, senders, seed))?;

    let mut report = Report { seeds, ..Report::default() };
    let mut joining = Table::new(
        &format!("{senders} senders join one at a time: the worst join"),
        &["Receiver", "Jain's index", "Fair after, RTTs", "Utilisation, %", "Drops in all"],
    );
    let mut together = Table::new(
        &format!("{senders} senders start at once"),
        &["Receiver", "Drops", "Fair and full after, µs", "Jain's index at the end"],
    );
    let axes = (Axis::linear("Senders"), Axis::linear("Jain's index"));
    let mut plot = Plot::new("incast", "Fairness from 5 RTTs after each join", axes.0, axes.1);
    for (Case { label, key, hints, .. }, runs) in CASES.iter().zip(&results) {
        let each = |figure: &dyn Fn(&Outcome) -> f64| Spread::from_iter(runs.iter().map(figure));
        let worst = |figure: fn(&[Round]) -> f64| {
            each(&|run| Spread::from_iter(run.joins.iter().map(|join| figure(join))).least)
        };
        let (jain, used) = (worst(late_fairness), worst(utilisation));
        let slowest = |run: &Outcome| {
            let rounds =
                run.joins.iter().map(|join| settles(join, |round| fairness(&round.rates) >= FAIR));
            rounds.collect::<Option<Vec<_>>>()?.into_iter().max().map(|round| round as f64 + 1.0)
        };
        let rounds: Option<Spread> = runs.iter().map(slowest).collect();
        let drops = each(&|run| run.drops_joining as f64);
        let cells = [format!("{jain:.3}"), or_never(rounds), format!("{:.1}", used.percent())];
        joining.row([label.to_string()].into_iter().chain(cells).chain([format!("{drops:.0}")]));

        let settling: Option<Spread> = runs.iter().map(|run| settling(&run.together)).collect();
        let drops = each(&|run| run.drops_together as f64);
        let at_end = each(&|run| run.together.last().map_or(0.0, |round| fairness(&round.rates)));
        together.row([
            label.to_string(),
            format!("{drops:.0}"),
            or_never(settling),
            format!("{at_end:.3}"),
        ]);

        plot.add(
            label,
            (2..).map(f64::from).zip(runs[0].joins.iter().map(|join| late_fairness(join))),
        );
        report.figure(&format!("{key}_jain_index"), jain.least);
        report.figure(&format!("{key}_utilisation"), used.least);
        report.figure(&format!("{key}_fair_after_rtts"), rounds.map(|rounds| rounds.most));
        report.figure(&format!("{key}_together_drops"), drops.mean);
        report.figure(&format!("{key}_together_settles_us"), settling.map(|time| time.mean));
        if *hints {
            report.target(
                &format!("{label}: the worst join"),
                ["its share in 1-2 RTTs", "index 0.95 in 5 RTTs, 95% used"],
                format!("index {:.3}, {:.1}% used", jain.least, 100.0 * used.least),
                jain.least >= FAIR && used.least >= FULL,
            );
        }
    }
    report.tables.extend([joining, together]);
    report.plots.extend([plot, first_joins(&results[0][0])]);
    Ok(report)
}

fn simulate(run: &Run<'_>, case: &Case, senders: u32, seed: u64) -> Result<Outcome, Error> {
    let cable = Cable { gbps: LINE_GBPS as u32 / u32::from(case.planes), ..EIGHT_PLANES };
    let idle = || {
        let graph = Graph::star(senders + 1, case.planes, cable);
        let mut world = run.world(&graph, Switching::default(), seed)?;
        Arc::make_mut(&mut world.transport.profile).rate.obey_hints &= case.hints;
        Ok::<_, Error>(Streams::new(world, 1 << 20))
    };
    let mut streams = idle()?;
    streams.start(1, 0);
    streams.run_for(us(300))?;
    let join = |sender| {
        streams.start(sender, 0);
        watch(&mut streams, ROUNDS_APART)
    };
    let joins = (2..=senders).map(join).collect::<Result<_, _>>()?;
    let drops_joining = streams.cluster.net_stats().dropped;

    let mut streams = idle()?;
    for sender in 1..=senders {
        streams.start(sender, 0);
    }
    let together = watch(&mut streams, ROUNDS_TOGETHER)?;
    let drops_together = streams.cluster.net_stats().dropped;
    Ok(Outcome { joins, drops_joining, together, drops_together })
}

/// Runs `rounds` times for the mean of the senders' smoothed round trips.
fn watch(streams: &mut Streams<World<Nics>>, rounds: usize) -> Result<Vec<Round>, Error> {
    let round = |_| {
        let srtts = streams.conns().iter().map(|&conn| streams.cluster.stats(conn).srtt);
        let known: Vec<_> = srtts.filter(|srtt| !srtt.is_zero()).collect();
        let mean = known.iter().sum::<Duration>().checked_div(known.len() as u32);
        let began = streams.cluster.now();
        let rates = streams.measure(mean.unwrap_or(4 * EIGHT_PLANES.delay))?;
        Ok(Round { began, ended: streams.cluster.now(), rates })
    };
    (0..rounds).map(round).collect()
}

/// The worst index of the last round that is allowed and of those after it.
fn late_fairness(join: &[Round]) -> f64 {
    Spread::from_iter(join[ROUNDS_ALLOWED - 1..].iter().map(|round| fairness(&round.rates))).least
}

/// Payload over line rate.
fn utilisation(rounds: &[Round]) -> f64 {
    let span = |round: &Round| micros(round.ended - round.began);
    let carried = rounds.iter().map(|round| span(round) * round.rates.iter().sum::<f64>());
    carried.sum::<f64>() / rounds.iter().map(span).sum::<f64>() / LINE_GBPS
}

/// The first round from which all are `good`.
fn settles(rounds: &[Round], good: impl Fn(&Round) -> bool) -> Option<usize> {
    let first = rounds.iter().rposition(|round| !good(round)).map_or(0, |bad| bad + 1);
    (first < rounds.len()).then_some(first)
}

/// The microseconds until the link is fairly shared and full, if it then stays so for a while.
fn settling(rounds: &[Round]) -> Option<f64> {
    let good = |round: &Round| {
        fairness(&round.rates) >= FAIR && utilisation(std::slice::from_ref(round)) >= FULL
    };
    let first = settles(rounds, good).filter(|first| first + ROUNDS_APART <= rounds.len())?;
    Some(micros(rounds[first].ended - Time::ZERO))
}

fn or_never(figure: Option<Spread>) -> String {
    figure.map_or_else(|| "not in the time".to_owned(), |figure| format!("{figure:.0}"))
}

fn first_joins(outcome: &Outcome) -> Plot {
    let axes = (Axis::linear("Time (µs)"), Axis::linear("Payload (Gbit/s)"));
    let mut plot = Plot::new("incast-joins", "Senders join an 800G receiver", axes.0, axes.1);
    for sender in 0..PLOTTED {
        let rounds = outcome.joins[..PLOTTED - 1].iter().flatten();
        let point =
            |round: &Round| Some((micros(round.ended - Time::ZERO), *round.rates.get(sender)?));
        plot.add(&format!("Sender {}", sender + 1), rounds.filter_map(point));
    }
    plot
}
