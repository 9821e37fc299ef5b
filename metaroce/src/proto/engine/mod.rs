//! The engine: one device's queue pairs and what they share.
//!
//! It keeps next to no state itself, and passes each call to its parts. The calls are grouped by
//! file: `objects` and `regions` create and destroy things, `work` posts and polls, `input` takes
//! packets and time, and `output` gives packets. `datagrams` has the calls of unreliable queue
//! pairs, and `unconnected` those that need no queue pair.

mod datagrams;
mod input;
mod objects;
mod output;
mod regions;
mod unconnected;
mod work;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use self::work::Notification;

use super::agenda::Agenda;
use super::cc::RateSharing;
use super::host::Host;
use super::message::Stores;
use super::notices::Notices;
use super::peer::Peers;
use super::port::{LocalPorts, Pins};
use super::qp::{Qp, Turn};
use super::qp_table::QpTable;
use super::survey::Surveys;
use super::unconnected::{Directory, Echoes, Endpoint, Prober};
use super::{Addressing, EngineStats, Error, Event, QpStats, Time, WcStatus, limits};
use crate::profile::Profile;
use crate::wire::{DEFAULT_UDP_PORT, Mtu, PortSet, QpNum};

/// What an engine must know about the device that it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineConfig {
    /// How many ports, that is planes, the device has: 1 to 16.
    pub ports: usize,
    /// The address of each port, if known. The [`Grh`](super::Grh) of a datagram names one.
    pub addresses: Vec<IpAddr>,
    /// The rate of each port, in Gbit/s.
    pub port_gbps: u32,
    /// The most that the device can take in, in Gbit/s, if that is less than its ports carry.
    pub receive_gbps: u32,
    /// For how long after its last packet a peer's queue pair is given a share of the receive rate
    /// (6.3.1).
    pub sender_period: Duration,
    /// How many source ports each port has for [`Route::entropy`](super::Route::entropy) to pick.
    pub entropy_values: u16,
    /// How queue pair numbers map to UDP ports.
    pub addressing: Addressing,
    /// The UDP port that this device listens on.
    pub udp_port: u16,
    /// The settings for queue pairs that are not connected yet.
    pub profile: Arc<Profile>,
    /// The source of all the engine's choices. Memory keys are only as secret as this is.
    pub seed: u128,
}

impl EngineConfig {
    /// A device with `ports` ports of 100 Gbit/s on the standard UDP port.
    pub fn new(ports: usize, seed: u128) -> Self {
        Self {
            ports,
            addresses: Vec::new(),
            port_gbps: 100,
            receive_gbps: u32::MAX,
            sender_period: Duration::from_millis(5),
            entropy_values: 1 << 14,
            addressing: Addressing::default(),
            udp_port: DEFAULT_UDP_PORT,
            profile: Arc::default(),
            seed,
        }
    }
}

/// The protocol state of one device.
///
/// After any call that takes the time, call [`poll_transmit`](Self::poll_transmit) until it has
/// nothing, and call [`handle_timeout`](Self::handle_timeout) at
/// [`next_deadline`](Self::next_deadline). Hand over the packets that have arrived before the
/// timeout, or a late caller looks like a lossy network.
///
/// ```
/// use metaroce::proto::{Arrival, EchoRequest, Engine, EngineConfig, Outlet, Payload, Route, Time};
/// use metaroce::wire::{self, Header};
///
/// #[derive(Default)]
/// struct Datagrams(Vec<Vec<u8>>);
///
/// impl Outlet for Datagrams {
///     fn push(&mut self, header: &Header, payload: Payload<'_>) {
///         let mut bytes = vec![0; payload.len()];
///         payload.copy_to(&mut bytes);
///         self.0.push(wire::encode(header, &bytes));
///     }
///     fn send(&mut self, _route: &Route) {}
///     fn coalesces(&self, _port: u8) -> bool {
///         false
///     }
/// }
///
/// // An echo between two engines, over a network that takes 5 µs each way.
/// let addrs = ["10.0.0.1:2766".parse()?, "10.0.0.2:2766".parse()?];
/// let mut ends = [Engine::new(EngineConfig::new(1, 1))?, Engine::new(EngineConfig::new(1, 2))?];
/// let mut now = Time::ZERO;
/// ends[0].post_echo(now, EchoRequest::new(0, addrs[1], 7))?;
/// for (from, to) in [(0, 1), (1, 0)] {
///     let mut sent = Datagrams::default();
///     while ends[from].poll_transmit(now, &mut sent) {}
///     now = now + std::time::Duration::from_micros(5);
///     for datagram in sent.0 {
///         ends[to].handle_datagram(now, &Arrival::new(0, addrs[from], false), &datagram);
///     }
/// }
/// assert_eq!(ends[0].poll_echo().map(|reply| reply.id), Some(7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Engine {
    host: Host,
    qps: QpTable,
    endpoint: Endpoint,
    echoes: Echoes,
    directory: Directory,
    prober: Prober,
    /// How many protection domains there have been.
    pds: u64,
    /// How many trains of notices or acks in a row were sent while acks or data waited.
    overtakes: u32,
    /// Kept between turns so that planning one allocates nothing.
    turn: Turn,
}

impl Engine {
    /// An engine with nothing in it.
    pub fn new(config: EngineConfig) -> Result<Self, Error> {
        limits::check("planes", config.ports, limits::MAX_PORTS)?;
        if config.ports == 0 || config.entropy_values == 0 || config.port_gbps == 0 {
            return Err(Error::Invalid("a device needs a port, a source port and a rate"));
        }
        config.profile.validate()?;
        let numbers = config.addressing.qp_numbers(config.udp_port);
        let stores = Stores::new(config.seed);
        let salt = stores.regions.public_hash();
        Ok(Self {
            host: Host {
                now: Time::ZERO,
                stores,
                ports: LocalPorts::new(config.ports as u8, config.port_gbps, config.entropy_values),
                addresses: config.addresses,
                addressing: config.addressing,
                sharing: RateSharing::new(config.sender_period),
                receive_gbps: config.receive_gbps,
                telemetry: [0; 64],
                salt,
                peers: Peers::default(),
                surveys: Surveys::new(config.seed),
                pins: Pins::default(),
                notices: Notices::default(),
                agenda: Agenda::default(),
            },
            qps: QpTable::new(numbers.start + 1..numbers.end, salt),
            endpoint: Endpoint::new(QpNum(numbers.start), config.profile),
            echoes: Echoes::default(),
            directory: Directory::default(),
            prober: Prober::new(config.udp_port),
            pds: 0,
            overtakes: 0,
            turn: Turn::default(),
        })
    }

    /// Notes the time, which never goes back.
    fn advance(&mut self, now: Time) {
        self.host.now = self.host.now.max(now);
    }

    /// A queue pair that the application still has, and the host for it to work with.
    fn qp(&mut self, qp: QpNum) -> Result<(&mut Qp, &mut Host), Error> {
        Ok((self.qps.live_mut(qp).ok_or(Error::NotFound("queue pair"))?, &mut self.host))
    }

    /// Ends each call: serves what queue pairs have asked of each other, and deals with completions
    /// that were lost.
    #[inline]
    fn settle(&mut self) {
        while self.host.agenda.has_calls() || !self.host.stores.overflowed.is_empty() {
            self.serve_calls();
            self.report_overflows();
        }
    }

    fn serve_calls(&mut self) {
        while let Some((num, call)) = self.host.agenda.next_call() {
            if let Some(qp) = self.qps.get_mut(num) {
                qp.on_call(&mut self.host, call);
            }
        }
    }

    /// Tells the tags whose completions were lost. One that fails flushes its work, which may
    /// overflow a queue again.
    fn report_overflows(&mut self) {
        while let Some((qp, tag)) = self.host.stores.overflowed.pop_front() {
            if let Ok((qp, host)) = self.qp(qp) {
                qp.on_cq_overflow(host, tag);
            } else if let Some(qp) = self.qps.ud_mut(qp) {
                qp.fail(&mut self.host.stores, WcStatus::CqOverflow);
            }
        }
    }

    /// Reports that the link of `port` went up or down (7.5.5).
    pub fn set_link(&mut self, port: u8, up: bool) {
        if port < self.host.ports.count() && self.host.ports.up.contains(port) != up {
            tracing::info!(port, up, "link state changed");
            self.host.ports.up.set(port, up);
            self.host.stores.events.push(if up {
                Event::PortActive(port)
            } else {
                Event::PortErr(port)
            });
            self.reconsider_all();
        }
    }

    /// Reports the largest MTU that the link of `port` carries, so that a connection that dies
    /// because it fell can end with [`WcStatus::LocMtuErr`].
    pub fn set_link_mtu(&mut self, port: u8, mtu: Option<Mtu>) {
        if let Some(known) = self.host.ports.mtus.get_mut(usize::from(port)) {
            *known = mtu;
        }
    }

    /// Drains `port` for maintenance, or puts it back (7.5.1). It goes on receiving, what is in
    /// flight on it arrives, and peers learn of the change from our acks.
    pub fn set_drained(&mut self, port: u8, drained: bool) -> Result<(), Error> {
        if port >= self.host.ports.count() {
            return Err(Error::NotFound("port"));
        }
        tracing::info!(port, drained, "drain state changed");
        self.host.ports.drained.set(port, drained);
        self.reconsider_all();
        Ok(())
    }

    fn reconsider_all(&mut self) {
        self.qps.iter_mut().for_each(|qp| qp.on_ports_changed(&mut self.host));
        self.settle();
    }

    /// Whether a destroyed queue pair is still answering retransmissions. A device that closes
    /// before this turns false may leave a peer without its last ack.
    pub fn is_lingering(&self) -> bool {
        self.qps.any_lingers()
    }

    /// The ports whose links are up.
    pub fn ports_up(&self) -> PortSet {
        self.host.ports.up
    }

    /// A snapshot of the device. It visits every queue pair.
    pub fn stats(&self) -> EngineStats {
        let mut stats = self.census();
        let qps = stats.qps.iter().filter_map(|&num| self.qps.get(num));
        qps.for_each(|qp| stats.counters += qp.counters());
        stats
    }

    /// Like [`stats`](Self::stats), but its counters leave out the queue pairs that it lists. It
    /// is for a caller that fetches those one by one, so as not to hold a busy device up.
    #[doc(hidden)] // For the monitor.
    pub fn census(&self) -> EngineStats {
        let mut counters = self.qps.counters_of_destroyed();
        counters += &self.endpoint.counters;
        counters.events_lost += self.host.stores.events.lost;
        EngineStats {
            counters,
            qps: self.qps.live_numbers(),
            regions: self.host.stores.regions.count(),
            pinned_ranges: self.host.stores.regions.pinned_ranges(),
            ports_up: self.host.ports.up,
            ports_drained: self.host.ports.drained,
            telemetry: self.host.telemetry,
        }
    }

    /// A snapshot of one queue pair.
    pub fn qp_stats(&self, qp: QpNum) -> Option<QpStats> {
        self.qps.live(qp).map(|qp| qp.stats(&self.host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::TagAttr;

    #[test]
    fn no_queue_pair_gets_the_number_that_the_device_itself_sends_from() {
        // Such a device has only 64 numbers.
        let config = EngineConfig { udp_port: DEFAULT_UDP_PORT + 128, ..EngineConfig::new(1, 1) };
        let numbers = config.addressing.qp_numbers(config.udp_port);
        let mut engine = Engine::new(config).unwrap();
        let (pd, cq) = (engine.alloc_pd(), engine.create_cq(1).unwrap());
        while engine.create_qp(pd, TagAttr::new(cq, cq)).is_ok() {}
        assert_eq!(engine.endpoint.num(), QpNum(numbers.start));
        assert_eq!(engine.stats().qps, Vec::from_iter(numbers.skip(1).map(QpNum)));
    }
}
