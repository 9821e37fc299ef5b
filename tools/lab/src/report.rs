//! What the scenarios found, as JSON or as Markdown tables.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::process::ExitCode;

use anyhow::Result;
use metaroce_sim::Plot;
use metaroce_toolkit::figures::significant;
use metaroce_toolkit::output::print;
use metaroce_toolkit::target::{Bound, Verdict};
use serde::Serialize;

use crate::traffic::Transport;

/// What a finding depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// It holds on any machine, however busy.
    Correctness,
    /// It needs a release build and a quiet machine.
    Rate,
}

/// One measurement held to its target.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub kind: Kind,
    pub what: String,
    pub measured: String,
    pub target: String,
    pub met: Verdict,
}

/// One figure for each transport that ran.
#[derive(Debug, Serialize)]
pub(crate) struct Comparison {
    pub what: String,
    pub unit: &'static str,
    #[serde(flatten)]
    pub figures: BTreeMap<Transport, f64>,
}

/// What one scenario found.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    pub name: &'static str,
    pub comparisons: Vec<Comparison>,
    pub findings: Vec<Finding>,
    /// Those of metaroce's clients, added up.
    pub counters: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plot: Option<Plot>,
}

impl Report {
    pub(crate) fn judge(
        &mut self,
        kind: Kind,
        what: &str,
        measured: impl Display,
        target: impl Display,
        met: bool,
    ) {
        let (measured, target) = (measured.to_string(), target.to_string());
        self.findings.push(Finding { kind, what: what.into(), measured, target, met: met.into() });
    }

    /// Something that must be so.
    pub(crate) fn require(&mut self, what: &str, holds: bool) {
        self.judge(Kind::Correctness, what, if holds { "yes" } else { "no" }, "yes", holds);
    }

    /// Something that must be so, but that this system cannot show.
    pub(crate) fn skip(&mut self, what: &str, why: &str) {
        let (what, measured, target) = (what.into(), why.into(), "yes".into());
        self.findings.push(Finding {
            kind: Kind::Correctness,
            what,
            measured,
            target,
            met: Verdict::NotMeasured,
        });
    }

    /// A rate that should reach a percentage of another.
    pub(crate) fn share(&mut self, what: &str, gbps: f64, whole: f64, least: f64) {
        let percent = 100.0 * gbps / whole;
        let measured = format!("{percent:.1}% ({gbps:.3} of {whole:.3} Gbit/s)");
        let bound = Bound::AtLeast(least);
        self.judge(Kind::Rate, what, measured, format!("{bound}%"), bound.admits(percent));
    }

    /// A figure that depends on the machine's speed. `unit` is written straight after a number.
    pub(crate) fn hold(&mut self, what: &str, value: f64, bound: Bound, unit: &str) {
        let (measured, target) =
            (format!("{}{unit}", significant(value)), format!("{bound}{unit}"));
        self.judge(Kind::Rate, what, measured, target, bound.admits(value));
    }
}

/// What all the scenarios found.
#[derive(Debug, Serialize)]
pub(crate) struct Summary {
    /// The peers' congestion control.
    pub tcp_congestion_control: String,
    pub scenarios: Vec<Report>,
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl Summary {
    pub(crate) fn new(scenarios: Vec<Report>, tcp_congestion_control: String) -> Self {
        let findings = || scenarios.iter().flat_map(|report| &report.findings);
        let count = |met| findings().filter(|finding| finding.met == met).count();
        let (passed, failed, skipped) =
            [Verdict::Met, Verdict::Missed, Verdict::NotMeasured].map(count).into();
        Self { tcp_congestion_control, scenarios, passed, failed, skipped }
    }

    /// Prints it, and gives the exit status that it calls for.
    pub(crate) fn print(&self, as_json: bool) -> Result<ExitCode> {
        print(if as_json { serde_json::to_string(self)? } else { self.to_string() })?;
        Ok(if self.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.scenarios.iter().any(|report| !report.comparisons.is_empty()) {
            let algorithm = &self.tcp_congestion_control;
            writeln!(
                f,
                "| Scenario | Figure | metaroce | TCP ({algorithm}) | MPTCP ({algorithm}) |"
            )?;
            writeln!(f, "|---|---|--:|--:|--:|")?;
            for Report { name, comparisons, .. } in &self.scenarios {
                for Comparison { what, unit, figures } in comparisons {
                    let digits = if *unit == "ms" { 0 } else { 2 };
                    let cells = Transport::ALL.map(|transport| {
                        figures.get(&transport).map_or("-".into(), |n| format!("{n:.digits$}"))
                    });
                    writeln!(f, "| {name} | {what}, {unit} | {} |", cells.join(" | "))?;
                }
            }
            writeln!(f)?;
        }
        writeln!(f, "| Scenario | Check | Measured | Target | Met |\n|---|---|---|---|---|")?;
        for Report { name, findings, .. } in &self.scenarios {
            for Finding { what, measured, target, met, .. } in findings {
                writeln!(f, "| {name} | {what} | {measured} | {target} | {met} |")?;
            }
        }
        write!(f, "\n{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_nothing_and_a_skip_do_not_pass() {
        let mut report = Report { name: "case", ..Report::default() };
        report.share("enough", 0.95, 1.0, 90.0);
        report.share("short", 0.89, 1.0, 90.0);
        report.share("nothing", 0.0, 0.0, 90.0);
        report.skip("marks", "needs root");
        let text = Summary::new(vec![report], "bbr".into()).to_string();
        assert!(
            text.contains(
                "| case | short | 89.0% (0.890 of 1.000 Gbit/s) | at least 90% | **no** |"
            )
        );
        assert!(text.ends_with("\n1 passed, 2 failed, 1 skipped"), "{text}");
    }
}
