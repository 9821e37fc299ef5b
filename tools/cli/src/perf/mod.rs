//! `metaroce perf`: bandwidth, message rate and latency, through the safe API alone.
//!
//! The client names its workload during set-up. From then on both sides talk only over queue
//! pairs: one for control (`session`), and those that carry the load (`initiator`, `target`).

mod client;
mod fault;
mod initiator;
mod meter;
mod pattern;
mod quota;
mod report;
mod server;
mod session;
mod target;
mod workload;

use self::fault::Fault;
use crate::outcome::Outcome;

/// The private data of a client that only wants to see which paths set-up finds.
pub(crate) const PATHS_ONLY: &[u8] = b"doctor";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    side: Side,
}

#[derive(clap::Subcommand)]
enum Side {
    /// Be the passive side, for any number of clients.
    Serve(server::Args),
    /// Run one measurement against a server.
    Run(client::Args),
}

pub(crate) fn run(args: &Args) -> Outcome {
    match &args.side {
        Side::Serve(args) => server::run(args),
        Side::Run(args) => client::run(args),
    }
}

/// Checks the form of a TCP address. Set-up looks the host up.
pub(crate) fn parse_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected a host and a port, such as 127.0.0.1:7471"),
    }
}
