//! The report on a plan, over all its seeds.

use metaroce::proto::Time;
use metaroce_collectives::schedule::Collective;
use metaroce_toolkit::figures::{fairness, gbps, micros};
use serde_json::{Map, Value};

use super::Plan;
use super::plan::Work;
use super::schema;
use super::simulate::{Outcome, Transfer};
use super::traffic::Traffic;
use crate::net::NetStats;
use crate::traffic::Spread;
use crate::{Axis, Error, Plot, Report, Run, Table};

/// The most traffic that gets a curve.
const PLOTTED: usize = 8;

/// A result's JSON key, its heading, and its decimals.
type Column = (&'static str, &'static str, usize);

const TRAFFIC: [Column; 9] = [
    ("connections", "Connections", 0),
    ("finished", "Finished", 0),
    ("failed", "Failed", 0),
    ("gbps", "Gbit/s", 1),
    ("jain_index", "Jain's index", 3),
    ("median_us", "Median, µs", 1),
    ("slowest_us", "Slowest, µs", 1),
    ("retransmits", "Retransmits", 0),
    ("timeouts", "Timeouts", 0),
];
const COLLECTIVE: [Column; 3] = [
    ("first_call_us", "First call, µs", 1),
    ("second_call_us", "Second call, µs", 1),
    ("bus_gbps", "Its bus bandwidth, Gbit/s", 1),
];
const NETWORK: [Column; 6] = [
    ("packets", "Packets", 0),
    ("marked", "Marked", 0),
    ("dropped", "Dropped", 0),
    ("lost", "Lost", 0),
    ("pauses", "Pauses", 0),
    ("peak_queue_bytes", "Longest queue, bytes", 0),
];

impl Plan {
    pub(crate) fn run(&self, name: &str, run: &Run<'_>) -> Result<Report, Error> {
        let mut report = Report {
            scenario: name.to_owned(),
            seeds: run.seeds(self.seeds.into()),
            ..Report::default()
        };
        let networks = match &self.work {
            Work::Traffic(traffic) => self.report_traffic(traffic, run, &mut report)?,
            Work::Collective(table) => self.report_calls(table, run, &mut report)?,
        };
        let counts = networks.iter().map(|net| {
            [net.packets, net.marked, net.dropped, net.lost, net.pauses, net.peak_queue.into()]
                .map(|count| count as f64)
        });
        add_section(&mut report, ("network", "Network"), NETWORK, &Vec::from_iter(counts));
        Ok(report)
    }

    fn report_traffic(
        &self,
        all: &[Traffic],
        run: &Run<'_>,
        report: &mut Report,
    ) -> Result<Vec<NetStats>, Error> {
        let outcomes =
            run.map(&report.seeds, |&seed, progress| self.send(all, run, seed, progress))?;
        let mut table = Table::new("Traffic", &[&["Pattern"], &TRAFFIC.map(|c| c.1)[..]].concat());
        let axes = (Axis::linear("Time (ms)"), Axis::linear("Payload (Gbit/s)"));
        let mut plot = Plot::new(&report.scenario, "Traffic, with the first seed", axes.0, axes.1);
        let mut objects = Vec::new();
        for (index, traffic) in all.iter().enumerate() {
            let runs = outcomes.iter().map(|outcome| results(traffic, index, outcome));
            let (cells, mut object) = over_seeds(TRAFFIC, &Vec::from_iter(runs));
            table.row([traffic.name()].into_iter().chain(cells));
            object.insert("name".into(), traffic.name().into());
            objects.push(Value::from(object));
            if index < PLOTTED {
                plot.add(&traffic.name(), outcomes[0].curve(index));
            }
        }
        report.figure("traffic", objects);
        report.tables.push(table);
        report.plots.push(plot);
        Ok(outcomes.iter().map(|outcome| outcome.net).collect())
    }

    fn report_calls(
        &self,
        table: &schema::Collective,
        run: &Run<'_>,
        report: &mut Report,
    ) -> Result<Vec<NetStats>, Error> {
        let runs =
            run.map(&report.seeds, |&seed, progress| self.call(table, run, seed, progress))?;
        let factor = Collective::from(table.op).bus_factor(self.graph.hosts as usize);
        let times = runs.iter().map(|(calls, _)| {
            [micros(calls[0]), micros(calls[1]), factor * gbps(table.size.0, calls[1])]
        });
        add_section(report, ("collective", "Collective"), COLLECTIVE, &Vec::from_iter(times));
        Ok(runs.iter().map(|(_, net)| *net).collect())
    }
}

/// The [`TRAFFIC`] columns of one run. A time that does not exist is not a number.
fn results(traffic: &Traffic, index: usize, outcome: &Outcome) -> [f64; 9] {
    let transfers = Vec::from_iter(outcome.transfers.iter().filter(|one| one.traffic == index));
    let end = outcome.timeline.last().map_or(Time::ZERO, |(at, _)| *at);
    let lasted = |one: &Transfer| one.ended.unwrap_or(end) - (Time::ZERO + traffic.start);
    let finished = transfers.iter().filter(|one| one.ended.is_some() && !one.failed);
    let mut times = Vec::from_iter(finished.map(|one| micros(lasted(one))));
    times.sort_by(f64::total_cmp);
    let all_finished = times.len() == transfers.len();
    let rates = Vec::from_iter(transfers.iter().map(|one| gbps(one.stats.delivered, lasted(one))));
    let sum = |count: fn(&Transfer) -> u64| transfers.iter().map(|one| count(one)).sum::<u64>();
    let longest = transfers.iter().map(|one| lasted(one)).max().unwrap_or_default();
    [
        transfers.len() as f64,
        times.len() as f64,
        sum(|one| one.failed.into()) as f64,
        gbps(sum(|one| one.stats.delivered), longest),
        fairness(&rates),
        times.get(transfers.len() / 2).copied().unwrap_or(f64::NAN),
        if all_finished { micros(longest) } else { f64::NAN },
        sum(|one| one.stats.retransmits) as f64,
        sum(|one| one.stats.timeouts) as f64,
    ]
}

/// A table's cells, and an object of the means.
fn over_seeds<const N: usize>(
    columns: [Column; N],
    runs: &[[f64; N]],
) -> (Vec<String>, Map<String, Value>) {
    let column = |(index, (key, _, decimals)): (usize, Column)| {
        let spread = Spread::from_iter(runs.iter().map(|run| run[index]));
        let (cell, value) = match spread.mean {
            mean if mean.is_nan() => ("-".to_owned(), Value::Null),
            mean if decimals == 0 => (format!("{spread}"), (mean.round() as u64).into()),
            mean => (format!("{spread:.decimals$}"), mean.into()),
        };
        (cell, (key.to_owned(), value))
    };
    columns.into_iter().enumerate().map(column).unzip()
}

/// Adds a table of one row, and its object.
fn add_section<const N: usize>(
    report: &mut Report,
    (key, title): (&str, &str),
    columns: [Column; N],
    runs: &[[f64; N]],
) {
    let (cells, object) = over_seeds(columns, runs);
    let mut table = Table::new(title, &columns.map(|(_, heading, _)| heading));
    table.row(cells);
    report.tables.push(table);
    report.figure(key, object);
}
