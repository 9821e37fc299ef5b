//! Sends the libraries' tracing output to standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::outcome::{Failure, Outcome};

/// Set-up's warnings are shown unasked, since nothing else tells that a plane goes unused.
const SET_UP: &str = "metaroce_verbs::negotiation";

/// Starts logging as `verbosity`, the number of `-v` flags, asks, or else as `METAROCE_LOG` does.
pub(crate) fn init(verbosity: u8) -> Outcome {
    let setting = std::env::var("METAROCE_LOG").unwrap_or_default();
    let targets = match verbosity {
        0 if setting.is_empty() => Targets::new().with_target(SET_UP, LevelFilter::WARN),
        0 => setting.parse().map_err(|_| {
            Failure::Usage(format!(
                "METAROCE_LOG={setting:?} is not a filter such as debug or metaroce::udp=trace"
            ))
        })?,
        1 => Targets::new().with_default(LevelFilter::INFO),
        2 => Targets::new().with_default(LevelFilter::DEBUG),
        _ => Targets::new().with_default(LevelFilter::TRACE),
    };
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(output.log_internal_errors(false).with_ansi(false))
        .with(targets)
        .init();
    Ok(())
}
