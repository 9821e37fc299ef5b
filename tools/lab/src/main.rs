//! `metaroce-lab`: faulty multi-plane networks made of namespaces, and scenarios to run on them.

mod fabric;
mod plot;
mod process;
mod report;
mod sandbox;
mod scenario;
mod shell;
mod soak;
mod suite;
mod traffic;

use std::process::{ExitCode, exit};

use clap::{Parser, Subcommand};

/// Build a network from namespaces, break it, and see what the transport makes of it.
#[derive(Parser)]
#[command(name = "metaroce-lab", version, args_conflicts_with_subcommands = true)]
#[command(subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    suite: suite::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Build a fabric, and run a command or a shell on its first host.
    Run(shell::RunArgs),
    /// Inside `run`: run a command or a shell on another host.
    On(shell::OnArgs),
    /// Inside `run`: break or heal a plane.
    Fault(shell::FaultArgs),
    /// Work for a long time under every kind of fault, and check that nothing goes wrong or grows.
    Soak(soak::Args),
    #[command(hide = true)]
    SoakPeer(soak::PeerArgs),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command {
        Some(Command::Run(args)) => shell::run(args),
        Some(Command::On(args)) => shell::on(args),
        Some(Command::Fault(args)) => shell::fault(args),
        Some(Command::Soak(args)) => soak::run(&args),
        Some(Command::SoakPeer(args)) => soak::peer(args),
        None => suite::run(&cli.suite),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("metaroce-lab: {error:#}");
        ExitCode::FAILURE
    })
}

/// Ends with the status of bad usage, for arguments that parsing alone could not fault.
fn usage(why: &str) -> ! {
    eprintln!("metaroce-lab: {why}");
    exit(2)
}

#[test]
fn the_command_lines_of_the_manual_parse() {
    metaroce_examples::assert_command_lines_parse::<Cli>("metaroce-lab");
}
