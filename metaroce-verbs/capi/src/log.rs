//! What the library says on standard error.

use std::fmt::Display;
use std::io::Write;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Starts the log if `METAROCE_LOG` asks for one. It must be called only once.
pub(crate) fn start() {
    let setting = std::env::var("METAROCE_LOG").unwrap_or_default();
    match setting.parse::<Targets>() {
        _ if setting.is_empty() => {}
        Ok(targets) => {
            let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
            let output = output.log_internal_errors(false).with_ansi(false);
            tracing_subscriber::registry().with(output).with(targets).init();
        }
        Err(_) => tell_user(format_args!("METAROCE_LOG={setting:?} is not a filter")),
    }
}

/// Says something that the user must see, whether or not the log is on.
pub(crate) fn tell_user(what: impl Display) {
    let _ = writeln!(std::io::stderr(), "metaroce: {what}");
}
