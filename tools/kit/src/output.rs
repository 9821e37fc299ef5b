//! Standard output.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

/// Prints a line. It is no error that the reader has left, as `head` does.
pub fn print(line: impl Display) -> io::Result<()> {
    match writeln!(io::stdout().lock(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(io::Error::new(error.kind(), format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}
