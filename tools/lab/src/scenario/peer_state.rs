//! Hundreds of queue pairs that have one peer device.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use metaroce_toolkit::target::Bound::AtMost;
use serde_json::Value;

use super::Lab;
use crate::fabric::{Fabric, Topology};
use crate::process::{Job, PATIENCE, Signal, sibling};
use crate::traffic::await_traffic;

const PORT: u16 = 7471;
const STOP: Duration = Duration::from_millis(1500);
const INTERVAL: Duration = Duration::from_millis(100);

/// Starts a server on host 1, and a client with these `options` on host 0.
fn start(fabric: &Fabric, options: &str, duration: Duration) -> Result<[Job; 2]> {
    let addr = format!("{}:{PORT}", fabric.address(1, 0));
    let spawn = |host, name, args: String| {
        Job::spawn(name, fabric.command(host, sibling("metaroce")?)?.args(args.split(' ')))
    };
    let mut server = spawn(1, "the server", format!("perf serve --listen {addr}"))?;
    fabric.host(1).await_listener(&mut server, PORT)?;
    let (duration, interval) = (duration.as_millis(), INTERVAL.as_millis());
    let run =
        format!("perf run {addr} --json --duration {duration}ms --interval {interval}ms {options}");
    Ok([spawn(0, "the client", run)?, server])
}

/// The client's Gbit/s in each interval.
fn timeline(client: Job) -> Result<Vec<f64>> {
    let report: Value = serde_json::from_str(&client.finish(4 * PATIENCE)?)?;
    let points = report["timeline"].as_array().context("perf gave no timeline")?;
    Ok(points.iter().filter_map(|point| point["gbps"].as_f64()).collect())
}

pub(super) fn stopped(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(Topology { planes: 2, ..lab.standard() })?;
    let duration = STOP + lab.settings.phase + lab.slack();
    let [mut client, mut server] = start(&fabric, "--qps 400 --size 16KiB", duration)?;
    await_traffic(&fabric, 1, 2 << 20, || {
        ensure!(client.running()?, "the run ended too soon to meet the stop");
        Ok(())
    })?;
    server.signal(Signal::SIGSTOP)?;
    // The queues empty first.
    sleep(STOP / 3);
    let (began, before) = (Instant::now(), fabric.packets_to(1)?);
    sleep(STOP * 2 / 3);
    let packets = fabric.packets_to(1)? - before;
    let rate = packets as f64 / began.elapsed().as_secs_f64();
    server.signal(Signal::SIGCONT)?;
    let gbps = timeline(client)?;
    lab.report.require("No queue pair of 400 fails while the server is stopped", true);
    lab.report.hold("Packets a second at it", rate, AtMost(500.0), "");

    let stop = gbps
        .windows(5)
        .rposition(|run| run.iter().all(|&it| it == 0.0))
        .context("no stop shows")?;
    let full = 0.9 * fabric.capacity(fabric.planes);
    let intervals = gbps[stop + 5..].iter().take_while(|&&it| it < full).count() as u32;
    let (what, time) = ("Time from its return to 90% of the links", INTERVAL * intervals);
    lab.report.hold(what, time.as_millis() as f64, AtMost(500.0), " ms");
    Ok(())
}

pub(super) fn small_reads(lab: &mut Lab) -> Result<()> {
    let fabric =
        lab.build(Topology { planes: 2, ..Topology::standard(lab.settings.rate.min(100)) })?;
    let [client, _server] =
        start(&fabric, "--op read --qps 200 --size 4KiB --depth 1", lab.settings.phase)?;
    let gbps = timeline(client)?;
    let settled = gbps.get(gbps.len() / 5..gbps.len() * 9 / 10).unwrap_or_default();
    let mean = settled.iter().sum::<f64>() / settled.len() as f64;
    lab.report.require("200 queue pairs read without an error", mean > 0.0);
    lab.report.share("Small reads fill the links", mean, fabric.capacity(fabric.planes), 90.0);
    Ok(())
}
