//! Makes the communicators once the ranks have met. Each rank opens its device and learns the
//! others' addresses, and all agree on the network's rate and round trip.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use metaroce_verbs::{Context, Plane};

use super::Options;
use super::meeting::Terms;
use crate::node::{Card, Node, UnjoinedNode};
use crate::plan::Network;
use crate::{Communicator, Fault, Op, Result};

/// Any round trip below a millisecond counts as this, since the ranks' own delays outweigh such a
/// path.
const NEAR: Duration = Duration::from_micros(100);
/// How many times a longer round trip is measured, since a busy host makes a short one look long.
const MEASUREMENTS: usize = 5;
/// About what one thread can send, whatever its ports could.
const SOFTWARE_GBPS: u32 = 25;

/// Opens the device of `options`, which with no planes takes `address`.
pub(crate) fn open(options: &Options, address: IpAddr) -> metaroce_verbs::Result<Context> {
    let mut config = options.device.clone();
    if config.planes.is_empty() {
        config.planes.push(Plane::from_addr(address)?);
    }
    Context::open(config)
}

/// Opens the device and makes the communicators. `share` gives every rank the cards of all, or any
/// rank's fault. It may return on some ranks up to `skew` before it does on others.
pub(super) fn assemble(
    (rank, address): (usize, IpAddr),
    terms: Terms,
    options: &Options,
    skew: Duration,
    share: impl FnOnce(Result<Card, Fault>) -> Result<Vec<Card>, Fault>,
) -> Result<Vec<Communicator>> {
    let unjoined = open(options, address).and_then(|context| UnjoinedNode::new(&context));
    let unjoined = unjoined.map_err(|error| Fault::setup(rank, error));
    let cards = share(unjoined.as_ref().map(UnjoinedNode::card).map_err(Fault::clone))?;
    if cards.len() != terms.size {
        return Err(Fault::setup(0, "it sent the addresses of another number of ranks").into());
    }
    if let Some(odd) = cards.iter().position(|card| card.is_big_endian != cards[0].is_big_endian) {
        return Err(Fault::setup(odd, "its byte order differs from that of rank 0").into());
    }
    let node = Arc::new(unjoined?.join(rank, &cards, options)?);
    check_hosts(&node)?;
    let gbps = cards.iter().map(|card| card.gbps).fold(SOFTWARE_GBPS, u32::min);
    let whole = |rtt, timeout| Communicator::whole(&node, rank, Network { rtt, gbps }, timeout);

    node.set_grace(skew);
    let rtt = agree_on_rtt(&node, whole(NEAR, options.setup_timeout), options)?;
    node.set_grace(Duration::ZERO);
    node.end_set_up();
    Ok((0..terms.communicators).map(|_| whole(rtt, options.timeout)).collect())
}

fn check_hosts(node: &Node) -> Result<(), Fault> {
    let is_local = |host: &IpAddr| host.is_loopback();
    match node.hosts.iter().position(is_local).zip(node.hosts.iter().find(|host| !is_local(host))) {
        // An address of our own host can reach loopback.
        Some((rank, remote)) if Plane::from_addr(*remote).is_err() => {
            let why = "it has only a loopback address, which other hosts cannot reach: set METAROCE_PLANES";
            Err(Fault::setup(rank, why))
        }
        _ => Ok(()),
    }
}

/// Agrees on the round trip to plan for, which also shows that the ranks can reach each other.
fn agree_on_rtt(node: &Node, mut ranks: Communicator, options: &Options) -> Result<Duration> {
    let is_one_host = node.hosts.iter().all(|host| host.is_loopback() || *host == node.hosts[0]);
    let mut agreed = Duration::MAX;
    ranks.barrier()?;
    for _ in 0..MEASUREMENTS {
        let measured = if is_one_host { NEAR } else { coarsen(node.rtt()) };
        let mut seconds = [options.rtt.unwrap_or(measured).as_secs_f64()];
        ranks.all_reduce(&mut seconds, Op::Max)?;
        agreed = Duration::try_from_secs_f64(seconds[0]).unwrap_or(NEAR);
        if agreed <= NEAR {
            break;
        }
    }
    Ok(agreed)
}

/// Rounds a round trip to one of a few values. It selects the schedule, and so the order of a sum
/// and its last bits, which noise should not change.
fn coarsen(rtt: Duration) -> Duration {
    rtt.as_millis().checked_ilog(4).map_or(NEAR, |power| Duration::from_millis(2 << (2 * power)))
}

#[test]
fn round_trips_of_one_kind_count_the_same() {
    let coarse =
        [5, 999, 1000, 3999, 4000, 50_000].map(|us| coarsen(Duration::from_micros(us)).as_micros());
    assert_eq!(coarse, [100, 100, 2000, 2000, 8000, 32_000]);
}
