//! Every way in which a transport can do a work, and the peers that bring their own programs.

mod gloo;
mod libfabric;
mod mpi;
mod ucx;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use metaroce_pipe::instructions::Count;
use metaroce_toolkit::process::{Protocol, wait_for};
use tempfile::TempDir;

use crate::host::sysctl;
use crate::process::{self, Cores};
use crate::sample::{Metric, Sample};
use crate::side::{self, Handover, Side};
use crate::work::{Stream, Transport, Work};

#[derive(Debug)]
pub(crate) enum Program {
    Own(Side),
    Callgrind(Count),
    Ucx(ucx::Perftest),
    Libfabric(PathBuf),
    Mpi(mpi::Job),
    Gloo(gloo::Job),
}

impl Program {
    pub(crate) fn run(&self, work: Work, duration: Duration, cores: Cores) -> Result<Sample> {
        match self {
            Self::Own(side) => side::run(side, work, duration, cores),
            Self::Callgrind(count) => {
                Ok(Sample::default().with(Metric::Instructions, count.measure()?))
            }
            Self::Ucx(perftest) => perftest.run(work, duration, cores),
            Self::Libfabric(path) => libfabric::run(path, work, duration, cores),
            Self::Mpi(job) => job.run(work, duration, cores),
            Self::Gloo(job) => job.run(work, duration, cores),
        }
    }
}

/// Programs with their names.
type Variants = Vec<(String, Program)>;

#[derive(Debug)]
pub(crate) struct Peers {
    directories: Vec<PathBuf>,
    /// For the programs that MPI and Gloo need compiled.
    scratch: TempDir,
}

impl Peers {
    pub(crate) fn new(prefixes: &[PathBuf]) -> Result<Self> {
        let mut directories =
            Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        directories.extend(prefixes.iter().map(|prefix| prefix.join("bin")));
        Ok(Self { directories, scratch: tempfile::tempdir()? })
    }

    pub(crate) fn variants(&self, transport: Transport, work: Work) -> Variants {
        let own = |name: &str, side| (name.to_owned(), Program::Own(side));
        match (transport, work) {
            (_, Work::Instructions(count)) => vec![("callgrind".into(), Program::Callgrind(count))],
            (Transport::Metaroce, Work::Stream(Stream { qps, idle_qps, .. })) => {
                let count = qps + idle_qps;
                vec![own(
                    &format!("{count} QP{}", if count > 1 { "s" } else { "" }),
                    Side::Metaroce,
                )]
            }
            (Transport::Metaroce, Work::AsyncStream(_) | Work::Store(_)) => {
                vec![own("async", Side::Metaroce)]
            }
            (Transport::Tcp, Work::Store(_)) => vec![own("tokio", Side::TokioTcp)],
            (Transport::Metaroce | Transport::Verbs | Transport::Clear, _) => {
                vec![own("1 QP", Side::Metaroce)]
            }
            (Transport::Udp, Work::PingPong) => vec![own("spinning", Side::Udp(Handover::Staged))],
            (Transport::Udp, _) => vec![
                own("staged", Side::Udp(Handover::Staged)),
                own("gathered", Side::Udp(Handover::Gathered)),
                own("spliced", Side::Udp(Handover::Spliced)),
            ],
            (Transport::Tcp, Work::Stream(Stream { link_mtu: Some(_), .. })) => ["cubic", "reno"]
                .map(|name| {
                    own(name, Side::Tcp { spin: false, congestion: name.into(), tls: false })
                })
                .into(),
            (Transport::Tcp, _) => tcp_variants(false).take(1).collect(),
            (Transport::TunedTcp, _) => tcp_variants(false).collect(),
            (Transport::Tls, _) => tcp_variants(true).collect(),
            (Transport::Ucx, _) => {
                self.find("ucx_perftest").flat_map(|path| ucx::variants(&path, work)).collect()
            }
            (Transport::Libfabric, _) => self.find("fi_pingpong").map(libfabric::variant).collect(),
            (Transport::Gloo, _) => {
                self.find("c++").take(1).flat_map(|_| gloo::variants(self.scratch.path())).collect()
            }
            (Transport::Mpi, _) => self
                .find("mpirun")
                .flat_map(|path| mpi::variants(&path, self.scratch.path()))
                .collect(),
        }
    }

    /// Each different program called `name`.
    fn find(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let mut seen = HashSet::new();
        let paths = self.directories.iter().map(move |directory| directory.join(name));
        paths.filter(move |path| fs::canonicalize(path).is_ok_and(|file| seen.insert(file)))
    }
}

/// The host's own settings first. Its congestion control may pace, which only costs on loopback.
fn tcp_variants(tls: bool) -> impl Iterator<Item = (String, Program)> {
    let mut algorithms = vec![sysctl("net/ipv4/tcp_congestion_control"), "reno".to_owned()];
    algorithms.dedup();
    algorithms.into_iter().flat_map(move |congestion| {
        [("blocking", false), ("spinning", true)].map(|(mode, spin)| {
            let side = Side::Tcp { spin, congestion: congestion.clone(), tls };
            (format!("{congestion}, {mode}"), Program::Own(side))
        })
    })
}

/// What `program` prints when it is asked for its version with `flag`.
fn banner(program: &Path, flag: &str) -> String {
    let output = Command::new(program).arg(flag).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

/// The first word of `banner` that looks like 1.2.3.
fn version(banner: &str) -> &str {
    let is_version =
        |word: &&str| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.');
    banner.split_whitespace().find(is_version).unwrap_or("of unknown version")
}

/// Runs a server and its client, which `command` makes from the port and whether it is the client.
/// Returns what the client printed, and the CPU time of both from start to end.
fn client_and_server(
    duration: Duration,
    cores: Cores,
    command: impl Fn(u16, bool) -> Command,
) -> Result<(String, Duration)> {
    let (port, cpu) = (process::free_port()?, process::children_cpu()?);
    let mut server = process::spawn(command(port, false).stdin(Stdio::null()), &cores.0[..1])?;
    wait_for("the server to listen", process::PATIENCE, || {
        ensure!(server.running()?, "the server ended without listening");
        Protocol::Tcp.listens_on(port)
    })?;
    let client = process::spawn(command(port, true).stdin(Stdio::null()), &cores.0[1..])?;
    let [output, _] = process::finish([client, server], duration)?;
    Ok((output, process::children_cpu()? - cpu))
}

/// From what `all_reduce.c` or `all_reduce.cc` has printed.
fn all_reduce_sample(output: &str, bytes: usize) -> Result<Sample> {
    let result = output.lines().find_map(|line| line.strip_prefix("result "));
    let [calls, seconds, cpu]: [f64; 3] = serde_json::from_str(result.context("no result")?)?;
    let (time, cpu) = (Duration::try_from_secs_f64(seconds)?, Duration::try_from_secs_f64(cpu)?);
    Ok(Sample::of_rate(calls, bytes, time, cpu).with(Metric::MeanUs, 1e6 * seconds / calls))
}

/// How many iterations fill `duration` at `rate` a second, for programs that take no duration.
fn iterations(rate: f64, duration: Duration) -> u64 {
    (rate * duration.as_secs_f64()).ceil() as u64
}
