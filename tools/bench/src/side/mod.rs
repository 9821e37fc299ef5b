//! The transports that this program drives itself, as two copies of itself.

mod all_reduce;
mod meter;
mod net;
mod partner;
mod region;
mod stock;
mod tcp;
mod tls;
mod udp;
mod verbs;

use std::env;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use metaroce_verbs::Keys;
use serde::{Deserialize, Serialize};

use self::partner::Partner;
pub(crate) use self::udp::Handover;
use crate::process::{self, Cores};
use crate::sample::Sample;
use crate::work::{Stream, Work};

/// The environment variable that makes this program one side of a run.
pub(crate) const ORDER: &str = "METAROCE_BENCH_SIDE";
const KEY_FILE: &str = "METAROCE_KEY_FILE";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Side {
    Metaroce,
    Tcp {
        /// Whether it polls a non-blocking socket.
        spin: bool,
        congestion: String,
        tls: bool,
    },
    /// tokio's TCP, with the host's settings.
    TokioTcp,
    Udp(Handover),
}

#[derive(Debug, Serialize, Deserialize)]
struct Order {
    side: Side,
    work: Work,
    duration: Duration,
    /// Whether this is the side that keeps the time. The other serves until it is told to stop.
    leads: bool,
}

/// Runs both sides.
pub(crate) fn run(side: &Side, work: Work, duration: Duration, cores: Cores) -> Result<Sample> {
    let (folder, sealed) =
        (tempfile::tempdir()?, matches!(work, Work::SealedStream(_) | Work::SealedPingPong));
    let key = folder.path().join("key");
    if sealed {
        Keys::create(&key)?;
    }
    let spawn = |leads: bool, channel: UnixStream| {
        let order = serde_json::to_string(&Order { side: side.clone(), work, duration, leads })?;
        let mut command = Command::new(env::current_exe()?);
        command.env(ORDER, order).stdin(OwnedFd::from(channel));
        command.env_remove(KEY_FILE).envs(sealed.then_some((KEY_FILE, &key)));
        process::spawn(&mut command, &[cores.0[usize::from(leads)]])
    };
    let (one, other) = UnixStream::pair()?;
    let [first, second] = process::finish([spawn(false, one)?, spawn(true, other)?], duration)?;
    Ok(serde_json::from_str::<Sample>(&first)?.merge(serde_json::from_str(&second)?))
}

/// Is one side, and prints its sample.
pub(crate) fn serve(order: &str) -> Result<()> {
    let Order { side, work, duration, leads } = serde_json::from_str(order)?;
    let partner = &mut Partner::meet(leads, duration)?;
    if let Work::Stream(Stream { link_mtu: Some(link_mtu), .. }) = work {
        partner.addr = stock::enter(partner, link_mtu)?;
    }
    let sample = match (side, work) {
        (Side::Metaroce, Work::Stream(stream)) => verbs::stream(partner, stream),
        (Side::Metaroce, Work::AsyncStream(stream)) => net::stream(partner, stream),
        (Side::Metaroce, Work::Store(connections)) => net::store(partner, false, connections),
        (Side::TokioTcp, Work::Store(connections)) => net::store(partner, true, connections),
        (Side::Metaroce, Work::PingPong) => verbs::ping_pong(partner),
        (Side::Metaroce, Work::AllReduce(bytes)) => all_reduce::run(partner, bytes),
        (Side::Metaroce, Work::SealedStream(stream)) => verbs::stream(partner, stream),
        (Side::Metaroce, Work::SealedPingPong) => verbs::ping_pong(partner),
        (Side::Tcp { spin, congestion, tls: true }, Work::Stream(stream)) => {
            tls::connect(partner, spin, &congestion)?.stream(partner, stream)
        }
        (Side::Tcp { spin, congestion, tls: true }, Work::PingPong) => {
            tls::connect(partner, spin, &congestion)?.ping_pong(partner)
        }
        (Side::Tcp { spin, congestion, .. }, Work::Stream(stream)) => {
            tcp::Tcp::connect(partner, spin, &congestion)?.stream(partner, stream)
        }
        (Side::Tcp { spin, congestion, .. }, Work::PingPong) => {
            tcp::Tcp::connect(partner, spin, &congestion)?.ping_pong(partner)
        }
        (Side::Udp(handover), Work::Stream(stream)) => {
            udp::Trains::connect(partner, stream.region, stream.link_mtu, handover)?
                .stream(partner, stream.size)
        }
        (Side::Udp(handover), Work::AllReduce(bytes)) => {
            udp::Trains::connect(partner, bytes, None, handover)?.exchange(partner)
        }
        (Side::Udp(_), Work::PingPong) => udp::ping_pong(partner),
        (side, work) => bail!("{side:?} cannot do {work:?}"),
    };
    println!("{}", serde_json::to_string(&sample?)?);
    Ok(())
}
