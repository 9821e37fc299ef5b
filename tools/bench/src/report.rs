//! The results, and whether each target holds: as JSON, and as Markdown.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use metaroce_toolkit::figures::significant;
use metaroce_toolkit::target::{Bound, Verdict};
use serde::Serialize;

use crate::contest::{Contest, Entry};
use crate::host::Host;
use crate::rows::Row;
use crate::sample::{Metric, Sample, Summary};
use crate::work::Transport;

#[derive(Debug, Serialize)]
pub(crate) struct Report<'a> {
    host: Host,
    rounds: u16,
    duration_s: f64,
    rows: Vec<RowReport<'a>>,
}

#[derive(Debug, Serialize)]
struct RowReport<'a> {
    name: &'a str,
    title: &'a str,
    targets: Vec<Target>,
    /// metaroce first.
    results: Vec<Outcome<'a>>,
}

#[derive(Debug, Serialize)]
struct Target {
    metric: Metric,
    /// The transport whose figure metaroce's is divided by, if any.
    over: Option<Transport>,
    at_least: Option<f64>,
    at_most: Option<f64>,
    /// The median over the rounds. Absent if a figure is missing.
    measured: Option<f64>,
    holds: Verdict,
}

impl Target {
    fn new(metric: Metric, over: Option<Transport>, bound: Bound, measured: Option<f64>) -> Self {
        let (at_least, at_most) = match bound {
            Bound::AtLeast(least) => (Some(least), None),
            Bound::AtMost(most) | Bound::Under(most) => (None, Some(most)),
        };
        let holds = measured.map_or(Verdict::NotMeasured, |value| bound.admits(value).into());
        Self { metric, over, at_least, at_most, measured, holds }
    }
}

#[derive(Debug, Serialize)]
struct Outcome<'a> {
    transport: Transport,
    metric: Metric,
    /// The variant that `summary` is of. Absent if the transport is not installed, or failed.
    best: Option<&'a str>,
    summary: BTreeMap<Metric, Summary>,
    variants: Vec<VariantReport<'a>>,
}

#[derive(Debug, Serialize)]
struct VariantReport<'a> {
    name: &'a str,
    samples: &'a [Sample],
    error: Option<&'a str>,
}

impl<'a> Outcome<'a> {
    fn new(entry: &'a Entry, metric: Metric) -> Self {
        let variants = entry.variants.iter().map(|variant| VariantReport {
            name: &variant.name,
            samples: &variant.samples,
            error: variant.error.as_deref(),
        });
        Self {
            transport: entry.transport,
            metric: entry.nearest_to(metric),
            best: entry.best().map(|best| &*best.name),
            summary: entry.best().map(|best| Summary::all(&best.samples)).unwrap_or_default(),
            variants: variants.collect(),
        }
    }
}

impl<'a> RowReport<'a> {
    fn new(row: &'a Row, contest: &'a Contest) -> Self {
        let median = |entry: Option<&Entry>, metric| {
            Some(Summary::of(&entry?.best()?.samples, metric)?.median)
        };
        let ours = contest.entry(Transport::Metaroce, row.work);
        let outcome = |entry| Outcome::new(entry, row.metric);
        let (mut targets, mut results) = (Vec::new(), Vec::from_iter(ours.map(outcome)));
        for rival in &row.rivals {
            let theirs = contest.entry(rival.transport, rival.work);
            results.extend(theirs.map(outcome));
            let ratio = ours.and_then(Entry::best).zip(theirs.and_then(Entry::best)).and_then(
                |(ours, theirs)| Summary::of_ratios(&ours.samples, &theirs.samples, row.metric),
            );
            let ratio = ratio.map(|ratio| ratio.median);
            let target = |bound| Target::new(row.metric, Some(rival.transport), bound, ratio);
            targets.extend(rival.ratio.filter(|_| theirs.is_some()).map(target));
        }
        let bounds = row.bounds.iter();
        targets.extend(bounds.map(|&(of, bound)| Target::new(of, None, bound, median(ours, of))));
        Self { name: row.name, title: &row.title, targets, results }
    }
}

impl<'a> Report<'a> {
    pub(crate) fn new(
        rows: &'a [Row],
        contest: &'a Contest,
        host: Host,
        rounds: u16,
        duration: Duration,
    ) -> Self {
        let rows = rows.iter().map(|row| RowReport::new(row, contest)).collect();
        Self { host, rounds, duration_s: duration.as_secs_f64(), rows }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Host { cpu, virtual_machine, cores: [a, b], kernel, rmem_max } = &self.host;
        let kind = if *virtual_machine { " (a virtual machine)" } else { "" };
        let rmem_max = rmem_max.map_or("unknown".into(), |bytes| format!("{} KiB", bytes >> 10));
        writeln!(f, "{}{kind}, cores {a} and {b}, Linux {kernel},", text(cpu))?;
        let Self { rounds, duration_s, .. } = self;
        writeln!(f, "`net.core.rmem_max` {rmem_max}. Rounds: {rounds} of {duration_s} s.\n")?;

        writeln!(f, "| Work | Figure | Target | Measured | Holds |\n|---|---|--:|--:|---|")?;
        self.lines(f, |row| &row.targets)?;
        writeln!(
            f,
            "\n| Work | Transport | Median | Range | CPU s/GB | Flows | Sockets | Threads |"
        )?;
        writeln!(f, "|---|---|--:|--:|--:|--:|--:|--:|")?;
        self.lines(f, |row| &row.results)
    }
}

impl<'a> Report<'a> {
    /// The lines of a table. Only the first of each row has its title.
    fn lines<'s, T: fmt::Display + 's>(
        &'s self,
        f: &mut fmt::Formatter<'_>,
        items: impl Fn(&'s RowReport<'a>) -> &'s [T],
    ) -> fmt::Result {
        for row in &self.rows {
            for (index, cells) in items(row).iter().enumerate() {
                writeln!(f, "| {} | {cells} |", if index == 0 { row.title } else { "" })?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quantity = if self.metric.is_rate() { "rate" } else { "time" };
        match self.over {
            Some(Transport::Metaroce) => write!(f, "{quantity} over one QP's alone")?,
            Some(transport) => write!(f, "{quantity} over {transport}'s")?,
            None => write!(f, "{}", self.metric.unit())?,
        }
        self.at_least.map_or(Ok(()), |least| write!(f, " | ≥ {least}"))?;
        self.at_most.map_or(Ok(()), |most| write!(f, " | ≤ {most}"))?;
        let Some(value) = self.measured else {
            return write!(f, " | | {}", self.holds);
        };
        let value =
            if self.over.is_some() { significant(value) } else { self.metric.number(value) };
        write!(f, " | {value} | {}", self.holds)
    }
}

impl fmt::Display for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, metric, .. } = *self;
        let Some((best, summary)) = self.best.zip(self.summary.get(&metric)) else {
            return match self.variants.iter().find_map(|variant| variant.error) {
                Some(error) => write!(f, "{transport} | failed: {} | | | | |", text(error)),
                None => write!(f, "{transport} | not installed | | | | |"),
            };
        };
        let [median, min, max] =
            [summary.median, summary.min, summary.max].map(|v| metric.number(v));
        write!(f, "{transport}: {} | {median} {} | {min} to {max}", text(best), metric.unit())?;
        for column in [Metric::CpuSPerGb, Metric::Flows, Metric::Sockets, Metric::Threads] {
            // The cost of a gigabyte says nothing about tiny messages.
            let shown = column != Metric::CpuSPerGb || metric == Metric::Gbps;
            let summary = self.summary.get(&column).filter(|_| shown);
            let cell = summary.map(|summary| column.number(summary.median));
            write!(f, " | {}", cell.unwrap_or_default())?;
        }
        Ok(())
    }
}

/// Another program's words, kept from acting as Markdown.
fn text(words: &str) -> String {
    let escape = |c: char| "\\`*[]<>|&".contains(c).then_some('\\').into_iter().chain([c]);
    words.chars().filter(|c| !c.is_control()).flat_map(escape).collect()
}
