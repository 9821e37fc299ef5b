//! The command that runs scenarios by name.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use metaroce_toolkit::output::print;
use metaroce_toolkit::parse::duration_between;

use crate::fabric::Fabric;
use crate::process::sibling;
use crate::report::Summary;
use crate::sandbox::Sandbox;
use crate::scenario::{SCENARIOS, Scenario, Settings};
use crate::traffic::congestion_control;
use crate::usage;

/// The scenario that `--plot` draws.
const PLOTTED: &str = "plane-failure";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The scenarios to run, or `all`.
    #[arg(value_name = "SCENARIO", required_unless_present = "list")]
    names: Vec<String>,
    /// Print the scenarios' names.
    #[arg(long, exclusive = true)]
    list: bool,
    /// Run short, slow versions without the peers, and judge correctness only.
    #[arg(long)]
    check: bool,
    /// Print one JSON object instead of Markdown tables.
    #[arg(long)]
    json: bool,
    /// The length of one phase of a scenario [default: 3s, or 1s with --check].
    #[arg(long, value_name = "TIME", value_parser = phase)]
    duration: Option<Duration>,
    /// The rate of a plane in Mbit/s [default: 500, or 50 with --check].
    #[arg(long, value_parser = value_parser!(u32).range(10..=10_000))]
    rate: Option<u32>,
    /// Do not measure TCP and MPTCP.
    #[arg(long)]
    no_peers: bool,
    /// Draw the throughput of plane-failure.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

fn phase(text: &str) -> Result<Duration, String> {
    duration_between(text, "500ms", "10min")
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if args.list {
        print(SCENARIOS.iter().map(|scenario| scenario.name).collect::<Vec<_>>().join("\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let chosen: Vec<_> = args.names.iter().flat_map(|name| named(name)).collect();
    if args.plot.is_some() && chosen.iter().all(|scenario| scenario.name != PLOTTED) {
        usage(&format!("--plot needs the scenario {PLOTTED}"));
    }
    Fabric::require_tools()?;
    if chosen.iter().any(|scenario| scenario.needs_metaroce) {
        sibling("metaroce")?;
    }
    let settings = Settings {
        check: args.check,
        peers: !args.check && !args.no_peers,
        phase: args.duration.unwrap_or(Duration::from_secs(if args.check { 1 } else { 3 })),
        rate: args.rate.unwrap_or(if args.check { 50 } else { 500 }),
    };

    let sandbox = Sandbox::enter()?;
    let reports = chosen.iter().enumerate().map(|(index, scenario)| {
        eprintln!("[{}/{}] {}", index + 1, chosen.len(), scenario.name);
        scenario.run(&sandbox, settings)
    });
    let summary = Summary::new(reports.collect(), congestion_control()?);
    let status = summary.print(args.json)?;
    let plot = summary.scenarios.iter().find_map(|report| report.plot.as_ref());
    if let (Some(path), Some(plot)) = (&args.plot, plot) {
        fs::write(path, plot.to_svg())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(status)
}

fn named(name: &str) -> Vec<&'static Scenario> {
    let found: Vec<_> = SCENARIOS.iter().filter(|s| name == "all" || s.name == name).collect();
    if found.is_empty() {
        usage(&format!("there is no scenario `{name}`; --list prints them"));
    }
    found
}
