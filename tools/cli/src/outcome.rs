//! How every subcommand prints and ends: status 0 on success, 1 on a failed run, 2 on bad usage.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// The result of a subcommand.
pub(crate) type Outcome = Result<(), Failure>;

/// Why a subcommand did not succeed, in one sentence without its full stop.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The run failed.
    Run(String),
    /// The arguments make no sense, in a way that parsing them did not show.
    Usage(String),
    /// Another program could not be started, which shells report with this status.
    Exec(u8, String),
}

impl Failure {
    pub(crate) fn run(why: impl Display) -> Self {
        Self::Run(why.to_string())
    }

    pub(crate) fn usage(why: impl Display) -> Self {
        Self::Usage(why.to_string())
    }
}

impl From<metaroce_verbs::Error> for Failure {
    fn from(error: metaroce_verbs::Error) -> Self {
        Self::run(error)
    }
}

/// Prints a line on standard output. A reader that has left changes nothing, not even the status.
pub(crate) fn print(line: impl Display) -> Outcome {
    metaroce_toolkit::output::print(line).map_err(Failure::run)
}

/// Prints a sentence on standard error.
pub(crate) fn warn(why: impl Display) {
    // With standard error gone too, there is nothing left to say it with.
    let _ = writeln!(io::stderr(), "metaroce: {why}");
}

/// Reports a failure on standard error and gives the exit status.
pub(crate) fn exit(outcome: Outcome) -> ExitCode {
    let (status, why) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Run(why)) => (1, why),
        Err(Failure::Usage(why)) => (2, why),
        Err(Failure::Exec(status, why)) => (status, why),
    };
    warn(why);
    ExitCode::from(status)
}
