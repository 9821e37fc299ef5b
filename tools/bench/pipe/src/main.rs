//! Fails if a count of instructions has risen by a tenth. It needs a release build for x86-64.
#![forbid(unsafe_code)]

use std::io;
use std::process::ExitCode;

use metaroce_pipe::instructions::{self, Count};

/// What each took when it was last changed on purpose.
const RECORDED: [(Count, f64); 3] =
    [(Count::Sent, 196.0), (Count::Received, 161.0), (Count::Hop, 11023.0)];

fn main() -> io::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    if instructions::serve() {
        return Ok(status);
    }
    for (count, recorded) in RECORDED {
        let measured = count.measure()?;
        let rose = measured >= 1.1 * recorded;
        let verdict = if rose { "ROSE" } else { "ok" };
        println!("{verdict:6} {count:?}: {measured:.0} instructions, and {recorded} are recorded");
        if rose {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
