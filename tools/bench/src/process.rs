//! The sides' processes, each on its own core.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use metaroce_toolkit::process::{Job, wait_with_pause};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

/// How long set-up may take. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// Between looks at a child, each of which takes a core from a side for some microseconds.
const LOOK: Duration = Duration::from_millis(20);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// The cores of the two sides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cores(pub(crate) [usize; 2]);

impl FromStr for Cores {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cores =
            text.split_once(',').and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
        cores.map(Self).ok_or("expected two core numbers, such as 2,3")
    }
}

impl Cores {
    /// `wanted` if this process may use them, or by default the last two that it may.
    pub(crate) fn choose(wanted: Option<Self>) -> Result<Self> {
        let set = sched_getaffinity(THIS_THREAD)?;
        let allowed: Vec<_> = (0..CpuSet::count()).filter(|&i| set.is_set(i) == Ok(true)).collect();
        let last = || Self(allowed.last_chunk().copied().unwrap_or([allowed[0]; 2]));
        let cores = wanted.unwrap_or_else(last);
        ensure!(cores.0.iter().all(|core| allowed.contains(core)), "the cores are {allowed:?}");
        Ok(cores)
    }
}

/// Starts `command` with all its threads confined to `cores`.
pub(crate) fn spawn(command: &mut Command, cores: &[usize]) -> Result<Job> {
    let name = Path::new(command.get_program()).file_name().unwrap_or_default().to_owned();
    let (ours, mut theirs) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
    cores.iter().try_for_each(|&core| theirs.set(core))?;
    // A child inherits the affinity of the thread that starts it.
    sched_setaffinity(THIS_THREAD, &theirs)?;
    let job = Job::spawn_with_input(&name.to_string_lossy(), command);
    sched_setaffinity(THIS_THREAD, &ours)?;
    job
}

/// The standard output of each, once all have succeeded. They are meant to take about `duration`.
pub(crate) fn finish<const N: usize>(
    mut jobs: [Job; N],
    duration: Duration,
) -> Result<[String; N]> {
    // Each is asked every time, since one that has failed may leave the other waiting.
    wait_with_pause(LOOK, "a result", PATIENCE + 20 * duration, || {
        jobs.iter_mut().try_fold(true, |all, job| Ok(!job.running()? && all))
    })?;
    let mut outputs = [const { String::new() }; N];
    for (output, job) in outputs.iter_mut().zip(&jobs) {
        *output = job.stdout()?;
    }
    Ok(outputs)
}

/// The CPU time of all children that have ended.
pub(crate) fn children_cpu() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64))
}

/// A TCP port that was free a moment ago, for programs that cannot pick their own.
pub(crate) fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
