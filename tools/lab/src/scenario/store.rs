//! The async layer: a store's gets beside those over tokio's TCP, and small reads beside a large one.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use metaroce_bench::store::{CLIENTS, Gets, Load, Server, runtime};
use metaroce_verbs::net::Endpoint;
use metaroce_verbs::{ConnectOptions, Context, DeviceConfig, parse_planes};

use super::Lab;
use crate::fabric::{Fabric, Fault};
use crate::report::{Comparison, Kind};
use crate::traffic::{SERVER, Transport};

const CLIENT: usize = 1;

/// A device on all the planes of `host`. Its threads stay on that host.
fn device(fabric: &Fabric, host: usize) -> Result<Context> {
    let planes = fabric.addresses(host).join(",");
    fabric.host(host).enter(|| Ok(Context::open(DeviceConfig::new(parse_planes(&planes)?))?))
}

fn any_port(fabric: &Fabric) -> SocketAddr {
    SocketAddr::new(fabric.address(SERVER, 0), 0)
}

pub(super) fn through_a_cut(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(lab.standard())?;
    let transports = [Transport::Metaroce, Transport::Tcp];
    let mut outcomes = BTreeMap::new();
    for transport in transports.into_iter().take(if lab.settings.peers { 2 } else { 1 }) {
        outcomes.insert(transport, gets(&fabric, transport, lab.settings.phase)?);
    }
    lab.report.require("No error, and every value checked", true);
    for (phase, name) in ["clean", "with plane 0 cut"].into_iter().enumerate() {
        let mut compare = |what: &str, unit, figure: fn(&Gets) -> f64| {
            let figures = outcomes.iter().map(|(&it, gets)| (it, figure(&gets[phase]))).collect();
            let what = format!("{what} {name}");
            lab.report.comparisons.push(Comparison { what, unit, figures });
        };
        compare("Gets", "thousands a second", |gets| gets.per_second / 1e3);
        compare("p99 of a get", "milliseconds", |gets| gets.p99.as_secs_f64() * 1e3);
    }
    Ok(())
}

/// A clean phase, and one in which the plane that the connections were made over is silent.
fn gets(fabric: &Fabric, transport: Transport, phase: Duration) -> Result<[Gets; 2]> {
    let open = |host| (transport == Transport::Metaroce).then(|| device(fabric, host)).transpose();
    let (theirs, ours, serving) = (open(SERVER)?, open(CLIENT)?, runtime()?);
    let (host, listen) = (fabric.host(SERVER), Server::listen(any_port(fabric), theirs.as_ref()));
    let server = host.enter(|| serving.block_on(listen))?;
    let addr = server.addr()?;
    // Not joined if the clients fail, since it might wait for them for ever.
    let serving = thread::spawn(move || host.enter(|| serving.block_on(server.run(CLIENTS))));
    let gets = fabric.host(CLIENT).enter(|| {
        let runtime = runtime()?;
        let mut load = runtime.block_on(Load::connect(addr, ours.as_ref(), CLIENTS))?;
        runtime.block_on(load.run(phase / 4))?;
        let clean = runtime.block_on(load.run(phase))?;
        fabric.inject(0, None, Fault::Silent)?;
        let cut = thread::scope(|scope| {
            let healing = scope.spawn(|| {
                thread::sleep(phase);
                fabric.inject(0, None, Fault::Healed)
            });
            let gets = runtime.block_on(load.run(phase));
            healing.join().expect("healing panicked").and(gets)
        })?;
        runtime.block_on(load.close())?;
        Ok([clean, cut])
    })?;
    serving.join().expect("the server panicked").map(|()| gets)
}

pub(super) fn small_beside_large(lab: &mut Lab) -> Result<()> {
    const TARGET: Duration = Duration::from_millis(20);
    let fabric = lab.build(lab.standard())?;
    let len = if lab.settings.check { 16 << 20 } else { 64 << 20 };
    let data = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
    let (theirs, ours, options) =
        (device(&fabric, SERVER)?, device(&fabric, CLIENT)?, ConnectOptions::new());
    let listen = Endpoint::server(any_port(&fabric), &theirs, &options);
    let server = fabric.host(SERVER).enter(|| Ok(runtime()?.block_on(listen)?))?;
    let (addr, region) =
        (server.local_addr().context("no address")?, server.publish(data.clone())?);

    let host = fabric.host(SERVER);
    let accepting = thread::spawn(move || host.enter(|| Ok(runtime()?.block_on(server.accept())?)));

    let race = async {
        let client = Endpoint::client(&ours, &options);
        let peer = client.connect(addr).await?;
        let mut times = Vec::new();
        let small_reads = async {
            loop {
                let start = Instant::now();
                ensure!(peer.read(region.remote(), 4096).await? == data[..4096], "wrong bytes");
                times.push(start.elapsed());
            }
        };
        let large = tokio::select! {
            biased;
            large = peer.read(region.remote(), len) => large?,
            failed = small_reads => return failed,
        };
        ensure!(large == data, "wrong bytes");
        Ok(times)
    };
    let mut times: Vec<Duration> = fabric.host(CLIENT).enter(|| runtime()?.block_on(race))?;
    accepting.join().expect("the server panicked")?;
    lab.report.require("Small reads end while the large one is under way", times.len() > 1);
    times.sort_unstable();
    let (median, worst) = times.get(times.len() / 2).zip(times.last()).context("no small read")?;
    let measured = format!("{worst:.1?} at worst, {median:.1?} the median of {}", times.len());
    let what = "A 4 KiB read beside one of 64 MiB";
    lab.report.judge(Kind::Rate, what, measured, format!("under {TARGET:?}"), *worst < TARGET);
    Ok(())
}
