//! The `metaroce` command. Each subcommand is a module with an `Args` and a `run`.
#![forbid(unsafe_code)]

mod check;
mod collective;
mod device;
mod doctor;
mod generate;
mod keygen;
mod library;
mod log;
mod outcome;
mod perf;
mod ping;
mod run;
mod shell;
mod sim;
mod stat;
mod table;
mod topo;
mod units;

use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};

/// Tools for the Meta-RoCE multipath RDMA transport.
#[derive(Parser)]
#[command(name = "metaroce", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log to standard error; repeat for more. METAROCE_LOG takes a filter instead.
    #[arg(long, short, global = true, action = ArgAction::Count, help_heading = "Logging")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Hold a capture to the specification's packet validity rules.
    Check(check::Args),
    /// Time a collective over a range of sizes, as nccl-tests does.
    Collective(collective::Args),
    /// Print the script that completes this command's arguments in a shell.
    Completions(generate::Completions),
    /// Check this host's planes, offloads, socket buffers and MTU, and say how to fix them.
    Doctor(doctor::Args),
    /// Write a new key, with which programs authenticate and encrypt all that they send.
    Keygen(keygen::Args),
    /// Write the manual pages.
    #[command(hide = true)]
    Man(generate::Man),
    /// Measure bandwidth, message rate and latency.
    Perf(perf::Args),
    /// Send echoes to a device, on each plane.
    Ping(ping::Args),
    /// Run an unmodified ibverbs or rdma_cm program over Meta-RoCE.
    Run(run::Args),
    /// Run a scenario on a simulated fabric.
    Sim(sim::Args),
    /// Watch the devices of other processes, and drain their planes.
    Stat(stat::Args),
    /// Count the switches, links and transceivers of a fabric.
    Topo(topo::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    outcome::exit(log::init(cli.verbose).and_then(|()| match cli.command {
        Command::Check(args) => check::run(&args),
        Command::Collective(args) => collective::run(&args),
        Command::Completions(args) => args.run(Cli::command()),
        Command::Doctor(args) => doctor::run(&args),
        Command::Keygen(args) => keygen::run(&args),
        Command::Man(args) => args.run(Cli::command()),
        Command::Perf(args) => perf::run(&args),
        Command::Ping(args) => ping::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Sim(args) => sim::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Topo(args) => topo::run(&args),
    }))
}

#[test]
fn the_command_lines_of_the_manual_parse() {
    metaroce_examples::assert_command_lines_parse::<Cli>("metaroce");
}
