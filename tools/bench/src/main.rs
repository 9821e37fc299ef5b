//! Measures metaroce on loopback, beside other transports and the limits of UDP.
//!
//! `rows` says what is compared and what the targets are, and `contest` has the contenders take
//! turns. Each run is two processes with a core each: two `side`s, or a `peer`'s own programs.

mod contest;
mod host;
mod peer;
mod process;
mod report;
mod rows;
mod sample;
mod side;
mod work;

use std::alloc::System;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use metaroce_toolkit::output::print;
use metaroce_toolkit::parse::duration_between;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::contest::Contest;
use crate::process::Cores;
use crate::report::Report;
use crate::work::Transport;

/// Counts allocations, at the cost of two atomic additions each.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Measures metaroce on loopback, beside other transports and the limits of UDP.
///
/// Prints Markdown. The status is 1 if a run of metaroce failed, whether or not the targets hold.
#[derive(Debug, Parser)]
#[command(version)]
struct Args {
    /// The rows to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(rows::all().into_iter().map(|row| row.name)))]
    rows: Vec<String>,
    /// The transports to run beside metaroce; `metaroce` alone for none [default: all]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    peers: Vec<Transport>,
    /// How often each transport is run
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each run is measured, after a warm-up of a quarter of that
    #[arg(long, default_value = "1s", value_parser = duration)]
    duration: Duration,
    /// The cores of the two sides [default: the last two that are allowed]
    #[arg(long, value_name = "A,B")]
    cores: Option<Cores>,
    /// A directory whose bin/ has more builds of UCX, libfabric or MPI than PATH has; repeatable
    #[arg(long, value_name = "DIR", value_parser = prefix)]
    prefix: Vec<PathBuf>,
    /// Print JSON, with every sample, instead of Markdown
    #[arg(long)]
    json: bool,
    /// Also write report.md and report.json to this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn duration(text: &str) -> Result<Duration, String> {
    duration_between(text, "1ms", "1h")
}

fn prefix(text: &str) -> Result<PathBuf, &'static str> {
    let path = fs::canonicalize(text).ok().filter(|path| path.join("bin").is_dir());
    path.ok_or("expected a directory with a bin/ in it")
}

fn main() -> ExitCode {
    if metaroce_pipe::instructions::serve() {
        return ExitCode::SUCCESS;
    }
    let outcome = match env::var(side::ORDER) {
        Ok(order) => side::serve(&order).map(|()| true),
        Err(_) => compare(&Args::parse()),
    };
    let succeeded = outcome.inspect_err(|error| eprintln!("metaroce-bench: {error:#}"));
    if succeeded.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Says whether all runs of metaroce succeeded.
fn compare(args: &Args) -> Result<bool> {
    let cores = Cores::choose(args.cores).unwrap_or_else(|error| {
        Args::command().error(ErrorKind::InvalidValue, format!("{error:#}")).exit()
    });
    if cfg!(debug_assertions) {
        eprintln!("metaroce-bench: this is a debug build, whose figures mean nothing");
    }
    if let Some(out) = &args.out {
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    }
    let mut rows = rows::all();
    rows.retain(|row| args.rows.is_empty() || args.rows.iter().any(|name| name == row.name));
    let mut contest = Contest::new(&rows, &args.peers, &args.prefix)?;
    contest.run(args.rounds, args.duration, cores);

    let report = Report::new(&rows, &contest, host::describe(cores), args.rounds, args.duration);
    let (markdown, json) = (report.to_string(), serde_json::to_string_pretty(&report)? + "\n");
    if let Some(out) = &args.out {
        for (path, text) in [(out.join("report.md"), &markdown), (out.join("report.json"), &json)] {
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    print(if args.json { json } else { markdown }.trim_end())?;
    Ok(!contest.has_failed(Transport::Metaroce))
}

#[test]
fn the_command_lines_of_the_manual_parse() {
    metaroce_examples::assert_command_lines_parse::<Args>("metaroce-bench");
}
