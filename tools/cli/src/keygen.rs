//! `metaroce keygen`: the one file that protects a job.

use std::path::PathBuf;

use metaroce_verbs::Keys;

use crate::outcome::{Failure, Outcome, print};
use crate::shell::{printable, quote};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the key. The file must not exist, and only you will be able to read it.
    file: PathBuf,
}

pub(crate) fn run(args: &Args) -> Outcome {
    Keys::create(&args.file).map_err(Failure::run)?;
    let path = std::path::absolute(&args.file).map_err(Failure::run)?;
    let path = quote(printable(&path.to_string_lossy()));
    print(format_args!("Copy the file to every host, and there: export METAROCE_KEY_FILE={path}"))
}
