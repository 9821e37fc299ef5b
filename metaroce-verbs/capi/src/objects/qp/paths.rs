//! From address vectors to port pairs (10.8).

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use metaroce_verbs::limits::MAX_PORTS;
use metaroce_verbs::negotiation::{Names, Remote, Survey};
use metaroce_verbs::{self as verbs, Mtu, PortPair, QpNum};

use crate::abi::ibv_ah_attr;
use crate::error::{Result, require};
use crate::objects::codes::destination;
use crate::objects::device::Device;

/// The address vectors that a queue pair has been given.
#[derive(Clone, Default)]
pub(super) struct Paths {
    /// Our plane, and the peer's address.
    listed: Vec<(u8, IpAddr)>,
    /// The pools: each of these planes reaches each of those addresses.
    sources: Vec<u8>,
    destinations: Vec<IpAddr>,
}

/// How long a survey may take if the peer has answered the query for its planes, and if it has not.
const LIMITS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(300));

/// The ways to a peer.
pub(super) enum Ways {
    /// The peer has listed its planes, as only this library does, or else has not answered at all.
    ToProve { survey: Survey, is_ours: bool },
    /// The peer is another implementation, so the paths are not surveyed. It would not lower its
    /// MTU with ours, and may answer no long echo.
    AsNamed(Vec<PortPair>),
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

impl Paths {
    pub(super) fn append(&mut self, device: &Device, attr: &ibv_ah_attr) -> Result<()> {
        let (global, grh) = (attr.is_global != 0, &attr.grh);
        if global && (attr.port_num, grh.sgid_index) == (u8::MAX, u8::MAX) {
            add(&mut self.destinations, destination(grh.dgid)?);
        } else if global && grh.dgid == [u8::MAX; 16] {
            add(&mut self.sources, device.plane(attr.port_num, grh.sgid_index)?);
        } else {
            add(&mut self.listed, device.route(attr)?);
        }
        require!(
            self.listed.is_empty() || self.sources.is_empty() && self.destinations.is_empty(),
            "`ah_attr` mixes GID pairs with GID pools"
        );
        let mut remote = self.destinations.clone();
        self.listed.iter().for_each(|&(_, addr)| add(&mut remote, addr));
        require!(remote.len() <= MAX_PORTS, "`ah_attr` adds a `dgid` beyond the {MAX_PORTS}th");
        Ok(())
    }

    /// Starts to survey the paths from our queue pair to the peer's, at `max_mtu` at most. If the
    /// program named just one pair, of planes with the same number, all of the peer's planes are
    /// used.
    pub(super) fn resolve(
        &self,
        device: &verbs::Context,
        (ours, peer): (QpNum, QpNum),
        max_mtu: Mtu,
    ) -> Result<Ways> {
        let pools = self
            .destinations
            .iter()
            .flat_map(|&to| self.sources.iter().map(move |&from| (from, to)));
        let named: Vec<_> = self.listed.iter().copied().chain(pools).collect();
        require!(!named.is_empty(), "`attr_mask` lacks IBV_QP_AV, or a GID pool is empty");
        let udp_port = device.config().addressing.port_of(peer);
        let pair = |local, remote: usize, ip| PortPair {
            local,
            remote: remote as u8,
            addr: SocketAddr::new(ip, udp_port),
        };
        // Without a route this fails at once, and names the setting.
        device.path_mtu(&named.iter().map(|&(from, to)| pair(from, 0, to)).collect::<Vec<_>>())?;
        let (from, to) = named[0];
        let told = device.planes_of(from, SocketAddr::new(to, udp_port));
        let limit = if told.is_some() { LIMITS.0 } else { LIMITS.1 };
        let is_foreign = told.as_ref().is_some_and(Vec::is_empty);
        let (mut planes, names) = (told.unwrap_or_default(), Names::QueuePairs(ours, peer));
        let is_ours = !planes.is_empty();
        if self.listed.len() == 1 && planes.get(usize::from(from)) == Some(&to) {
            let mut remote = Remote::new(planes, udp_port);
            remote.names = names;
            return Ok(Ways::ToProve { survey: device.survey(&remote, max_mtu, limit)?, is_ours });
        }
        // A peer that does not list its planes is taken to number them as they were named.
        named.iter().for_each(|&(_, to)| add(&mut planes, to));
        let number = |to| planes.iter().position(|&plane| plane == to).unwrap_or_default();
        let pairs = named.iter().map(|&(from, to)| pair(from, number(to), to)).collect();
        if is_foreign {
            return Ok(Ways::AsNamed(pairs));
        }
        Ok(Ways::ToProve { survey: device.survey_pairs((pairs, names), max_mtu, limit)?, is_ours })
    }
}
