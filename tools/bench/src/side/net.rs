//! metaroce through its async layer, on one thread of tokio's.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use metaroce_bench::store::{Load, Server, runtime};
use metaroce_verbs::net::{self, Connection};
use metaroce_verbs::{Access, Bytes, BytesMut, RemoteAddr};
use tokio::task::JoinSet;

use super::meter::{self, Stopwatch};
use super::{Partner, region};
use crate::sample::{Metric, Sample};
use crate::work::{Op, Stream};

/// The store, over this layer or else over tokio's TCP. The side that leads has the clients.
pub(super) fn store(partner: &mut Partner, tcp: bool, connections: usize) -> Result<Sample> {
    let context = (!tcp).then(metaroce_verbs::Context::loopback).transpose()?;
    runtime()?.block_on(async {
        if !partner.we_lead {
            let server = Server::listen(([127, 0, 0, 1], 0).into(), context.as_ref()).await?;
            partner.swap(Some(server.addr()?))?;
            return server.run(connections).await.map(|()| Sample::default());
        }
        let addr = partner.swap(None)?.context("no address")?;
        let mut load = Load::connect(addr, context.as_ref(), connections).await?;
        load.run(partner.warm_up()).await?;
        let (gets, footprint) = (load.run(partner.duration).await?, meter::footprint()?);
        load.close().await?;
        Ok(footprint
            .with(Metric::MsgsPerS, gets.per_second)
            .with(Metric::P50Us, gets.p50.as_secs_f64() * 1e6)
            .with(Metric::P99Us, gets.p99.as_secs_f64() * 1e6))
    })
}

pub(super) fn stream(partner: &mut Partner, stream: Stream) -> Result<Sample> {
    runtime()?.block_on(async {
        let connection = connect(partner).await?;
        let is_source = partner.we_lead == (stream.op == Op::Write);
        let bytes = region::new(stream.region, is_source);
        match (stream.op, partner.we_lead) {
            (Op::Send, true) => receive(partner, &connection, stream).await,
            (Op::Send, false) => send(&connection, bytes.freeze(), stream.size).await,
            (_, true) => lead(partner, &connection, stream, bytes).await,
            (_, false) => {
                let mr = connection.pd().reg_mr(bytes, Access::all())?;
                partner.swap(mr.remote().to_bytes())?;
                connection.closed().await?;
                region::verify(&mr.retire().await.context("the region is not whole")?)?;
                meter::footprint()
            }
        }
    })
}

async fn connect(partner: &mut Partner) -> Result<Connection> {
    if partner.we_lead {
        let addr = partner.swap(None::<SocketAddr>)?.context("no address")?;
        return Ok(net::connect(addr).await?);
    }
    let endpoint = net::listen("127.0.0.1:0").await?;
    partner.swap(endpoint.local_addr())?;
    Ok(endpoint.accept().await?)
}

/// Sends until the receiver closes.
async fn send(connection: &Connection, bytes: Bytes, size: usize) -> Result<Sample> {
    for offset in (0..bytes.len()).step_by(size).cycle() {
        match connection.send(bytes.slice(offset..offset + size)).await {
            Err(net::Error::PeerClosed) => break,
            sent => sent?,
        }
    }
    connection.closed().await?;
    meter::footprint()
}

/// The side that leads receives, so that only delivered bytes count.
async fn receive(partner: &Partner, connection: &Connection, stream: Stream) -> Result<Sample> {
    let next = async || connection.recv().await?.context("the other side has gone");
    let mut first = Vec::new();
    while first.len() < stream.region {
        first.extend_from_slice(&next().await?);
    }
    region::verify(&first)?;
    let mut sample = Sample::default();
    for time in [partner.warm_up(), partner.duration] {
        let (start, stopwatch, mut messages) = (Instant::now(), Stopwatch::start(partner)?, 0);
        while start.elapsed() < time {
            messages += next().await.map(|_| 1)?;
        }
        sample = stopwatch.rate(partner, messages.into(), stream.size)?;
    }
    connection.close().await?;
    Ok(sample)
}

/// Gives each message of the region a task, which writes or reads it over and over.
async fn lead(
    partner: &mut Partner,
    connection: &Connection,
    stream: Stream,
    bytes: BytesMut,
) -> Result<Sample> {
    let remote = RemoteAddr::from_bytes(&partner.swap([0; 12])?).context("no remote address")?;
    let (bytes, mut sample) = (bytes.freeze(), Sample::default());
    for time in [partner.warm_up(), partner.duration] {
        let stopwatch = Stopwatch::start(partner)?;
        let task = |offset: usize| {
            let ours = bytes.slice(offset..offset + stream.size);
            repeat(connection.clone(), stream.op, ours, remote.offset(offset), time)
        };
        let tasks = JoinSet::from_iter((0..stream.region).step_by(stream.size).map(task));
        let messages = tasks.join_all().await.into_iter().sum::<Result<u32>>()?;
        sample = stopwatch.rate(partner, messages.into(), stream.size)?;
    }
    region::verify(&connection.read(remote, stream.region).await?)?;
    connection.close().await?;
    Ok(sample)
}

/// Returns how often.
async fn repeat(
    peer: Connection,
    op: Op,
    ours: Bytes,
    at: RemoteAddr,
    time: Duration,
) -> Result<u32> {
    let (start, mut count) = (Instant::now(), 0);
    while count == 0 || start.elapsed() < time {
        match op {
            Op::Read => drop(peer.read(at, ours.len()).await?),
            _ => peer.write(at, ours.clone()).await?,
        }
        count += 1;
    }
    Ok(count)
}
