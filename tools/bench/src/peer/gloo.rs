//! Gloo on TCP, which is what PyTorch uses on CPUs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Program, Variants, all_reduce_sample};
use crate::process::{self, Cores};
use crate::sample::Sample;
use crate::work::Work;

#[derive(Debug)]
pub(crate) struct Job {
    /// Where `all_reduce.cc` is compiled to, by the first run that needs it.
    executable: PathBuf,
    algorithm: &'static str,
}

/// None unless Gloo's headers are installed.
pub(super) fn variants(scratch: &Path) -> Variants {
    let variant = |algorithm| {
        let job = Job { executable: scratch.join("gloo"), algorithm };
        (format!("Gloo, {algorithm}"), Program::Gloo(job))
    };
    let is_installed = Path::new("/usr/include/gloo/allreduce.h").exists();
    ["ring", "chunked ring", "halving"].into_iter().filter(|_| is_installed).map(variant).collect()
}

impl Job {
    pub(super) fn run(&self, work: Work, duration: Duration, cores: Cores) -> Result<Sample> {
        let Work::AllReduce(bytes) = work else { bail!("Gloo cannot do {work:?}") };
        if !self.executable.exists() {
            self.compile(cores).context("cannot compile the Gloo program")?;
        }
        let folder = tempfile::tempdir()?;
        let start = |rank: usize| {
            let mut command = Command::new(&self.executable);
            command.args([rank.to_string(), duration.as_secs_f64().to_string(), bytes.to_string()]);
            command.arg(self.algorithm).arg(folder.path()).stdin(Stdio::null());
            process::spawn(&mut command, &cores.0[rank..=rank])
        };
        let [output, _] = process::finish([start(0)?, start(1)?], duration)?;
        all_reduce_sample(&output, bytes)
    }

    fn compile(&self, cores: Cores) -> Result<()> {
        let source = self.executable.with_extension("cc");
        fs::write(&source, include_str!("all_reduce.cc"))?;
        let mut command = Command::new("c++");
        command.args(["-std=c++17", "-O3", "-march=native"]).arg(source).stdin(Stdio::null());
        command.args(["-lgloo", "-pthread", "-o"]).arg(&self.executable);
        process::finish([process::spawn(&mut command, &cores.0)?], Duration::ZERO).map(drop)
    }
}
