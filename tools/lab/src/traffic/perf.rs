//! Traffic from `metaroce perf`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::{INTERVAL, Load, MESSAGE, SERVER, SMALL_MESSAGE, Transfer, Trial};
use crate::fabric::Fabric;
use crate::process::{Job, PATIENCE, scratch_file, sibling};

const SETUP_PORT: u16 = 18515;

pub(super) struct Perf<'a> {
    fabric: &'a Fabric,
    /// One for each host.
    jobs: Vec<Job>,
}

pub(super) fn start<'a>(fabric: &'a Fabric, trial: &Trial) -> Result<Perf<'a>> {
    let perf = |host, side| -> Result<Command> {
        let mut command = fabric.command(host, sibling("metaroce")?)?;
        command.args(["perf", side]);
        if let Some(text) = trial.profiles.get(&host) {
            command.env("METAROCE_PROFILES", scratch_file(text)?);
        }
        command.args(trial.socket_buffer.iter().flat_map(|size| ["--socket-buffer", size]));
        Ok(command)
    };
    let address = SocketAddr::new(fabric.address(SERVER, 0), SETUP_PORT).to_string();
    let mut server = Job::spawn("the server", perf(SERVER, "serve")?.args(["--listen", &address]))?;
    fabric.host(SERVER).await_listener(&mut server, SETUP_PORT)?;
    let mut jobs = vec![server];
    for host in SERVER + 1..fabric.hosts {
        let mut client = perf(host, "run")?;
        let size = if trial.small { SMALL_MESSAGE } else { MESSAGE };
        client.args([&address, "--verify", "--json", "--size", &size.to_string()]);
        client.args(["--qps", &trial.qps.unwrap_or(1).to_string()]);
        if trial.small {
            // With a deeper queue, the work still posted at the end would take longer than the
            // trial.
            client.args(["--depth", if trial.qps.is_some() { "1" } else { "16" }]);
        } else if let Some(delay) = fabric.delay {
            // Enough for two round trips, as TCP's buffers would grow to.
            let bytes = 4.0 * delay.as_secs_f64() * fabric.capacity(fabric.planes) * 1e9 / 8.0;
            client.args(["--depth", &(bytes as usize / size).max(32).to_string()]);
        }
        client.args(["--op", if trial.pull { "read" } else { "write" }]);
        client.args(["--duration", &format!("{}ms", trial.duration.as_millis())]);
        client.args(["--interval", &format!("{}ms", INTERVAL.as_millis())]);
        jobs.push(Job::spawn(&format!("the client on h{host}"), &mut client)?);
    }
    Ok(Perf { fabric, jobs })
}

impl Load for Perf<'_> {
    fn check(&mut self) -> Result<()> {
        self.jobs.iter_mut().try_for_each(|job| job.running().map(drop))
    }

    fn drain(&self, plane: usize, host: usize, drained: bool) -> Result<()> {
        let mut stat = self.fabric.command(host, sibling("metaroce")?)?;
        stat.args(["stat", &self.jobs[host].id().to_string()]);
        stat.args([if drained { "--drain" } else { "--undrain" }, &plane.to_string()]);
        Job::spawn("metaroce stat", &mut stat)?.finish(PATIENCE).map(drop)
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<Transfer>> {
        let clients = self.jobs.split_off(SERVER + 1).into_iter();
        let transfers = clients.map(|client| parse(&client.finish(PATIENCE)?)).collect();
        self.check()?;
        transfers
    }
}

#[derive(Deserialize)]
struct Summary {
    max_stall_ms: f64,
    verified: bool,
    timeline: Vec<Point>,
    counters: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Point {
    gbps: f64,
}

fn parse(json: &str) -> Result<Transfer> {
    let summary: Summary = serde_json::from_str(json).context("cannot read what perf printed")?;
    let counters = summary.counters.into_iter();
    Ok(Transfer {
        timeline: summary.timeline.iter().map(|point| point.gbps).collect(),
        max_stall: Duration::try_from_secs_f64(summary.max_stall_ms / 1e3)?,
        verified: summary.verified,
        counters: counters.filter_map(|(name, count)| Some((name, count.as_u64()?))).collect(),
    })
}
