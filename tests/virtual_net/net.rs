//! The hosts, the packets between them, and the clock.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use metaroce::profile::Profile;
use metaroce::proto::{Arrival, Engine, EngineConfig, Route, Time};
use metaroce::wire::{self, DEFAULT_UDP_PORT, Header, Mtu};
use metaroce_check::{Checker, Observed, Options};

use crate::digest::Digest;
use crate::packet::Collector;
use crate::plane::Link;
use crate::{Action, Held, Nat, Plane, Sent};

const FIRST_SOURCE_PORT: u16 = 49152;
/// Steps at one instant after which the engines are taken to be spinning.
const MAX_STEPS_AN_INSTANT: u32 = 100_000;

/// The shape of a network.
#[derive(Clone, Debug)]
pub struct Setup {
    /// How many hosts there are.
    pub hosts: usize,
    /// How many planes join them.
    pub planes: usize,
    /// Decides every random choice.
    pub seed: u64,
    /// The time at first.
    pub start: Time,
    /// The settings of all queue pairs, unless a test gives others.
    pub profile: Profile,
    /// Their MTU, likewise.
    pub mtu: Mtu,
    /// Whether the hosts have GSO, so that acks join trains.
    pub coalesces: bool,
    /// Changes each host's configuration.
    pub configure: fn(usize, &mut EngineConfig),
}

impl Default for Setup {
    fn default() -> Self {
        let seed = std::env::var("METAROCE_SEED")
            .map_or(1, |seed| seed.parse().expect("METAROCE_SEED is a number"));
        Self {
            hosts: 2,
            planes: 1,
            seed,
            start: Time::ZERO,
            profile: Profile::local(),
            mtu: Mtu::Mtu4096,
            coalesces: true,
            configure: |_, _| {},
        }
    }
}

#[derive(Clone, Debug)]
struct InTransit {
    to: usize,
    arrival: Arrival,
    /// Whether it may be marked.
    ect: bool,
    /// What its way adds after the switch; nothing once it is past the switch.
    extra_delay: Option<Duration>,
    bytes: Vec<u8>,
}

type Filter = Box<dyn FnMut(&Sent) -> Action>;

/// A network of engines. Host `h` has the address 10.`p`.0.`h + 1` on plane `p`.
pub struct Net {
    /// What it was made from.
    pub setup: Setup,
    /// The planes, which a test may change at any time.
    pub planes: Vec<Plane>,
    /// Watches every packet sent. A test that plays a faulty peer takes it away.
    pub checker: Option<Checker>,
    /// Every packet sent since [`record`](Self::record).
    pub log: Vec<Sent>,
    /// The packets that the filter has kept, oldest first.
    pub held: Vec<Held>,
    /// A NAT in front of one host.
    pub nat: Option<Nat>,
    pub(crate) engines: Vec<Engine>,
    now: Time,
    rng: Rng,
    recording: bool,
    digest: Digest,
    filter: Option<Filter>,
    /// For each host, until when its process does not run.
    stopped_until: Vec<Time>,
    links: Vec<Vec<Link>>,
    /// By time, then in the order of entry.
    transit: BTreeMap<(Time, u64), InTransit>,
    entries: u64,
    trains: u64,
    steps_this_instant: u32,
}

impl Net {
    /// A clean network, whose seed is printed.
    pub fn new(setup: Setup) -> Self {
        println!("METAROCE_SEED={}", setup.seed);
        Self::quiet(setup)
    }

    /// The same, for a caller that reports the seed itself.
    pub fn quiet(setup: Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed);
        let engines = (0..setup.hosts).map(|host| Self::boot(&setup, host, &mut rng)).collect();
        let hosts = (0..setup.hosts)
            .map(|host| (0..setup.planes).map(|plane| Self::addr(host, plane).ip()).collect())
            .collect();
        Self {
            planes: vec![Plane::default(); setup.planes],
            checker: Some(Checker::new(Options { complete: true, hosts, ..Options::default() })),
            log: Vec::new(),
            held: Vec::new(),
            nat: None,
            engines,
            now: setup.start,
            rng,
            recording: false,
            digest: Digest::default(),
            filter: None,
            stopped_until: vec![Time::ZERO; setup.hosts],
            links: vec![vec![Link::default(); setup.planes]; setup.hosts],
            transit: BTreeMap::new(),
            entries: 0,
            trains: 0,
            steps_this_instant: 0,
            setup,
        }
    }

    fn boot(setup: &Setup, host: usize, rng: &mut Rng) -> Engine {
        let mut config = EngineConfig::new(setup.planes, rng.u128(..));
        config.profile = Arc::new(setup.profile.clone());
        config.addresses = (0..setup.planes).map(|plane| Self::addr(host, plane).ip()).collect();
        (setup.configure)(host, &mut config);
        Engine::new(config).expect("the setup is valid")
    }

    /// Kills the process on `host`, and starts another that knows nothing.
    pub fn restart(&mut self, host: usize) {
        self.engines[host] = Self::boot(&self.setup, host, &mut self.rng);
    }

    /// Where `host` listens on `plane`.
    pub fn addr(host: usize, plane: usize) -> SocketAddr {
        SocketAddr::new(Ipv4Addr::new(10, plane as u8, 0, host as u8 + 1).into(), DEFAULT_UDP_PORT)
    }

    /// The time.
    pub fn now(&self) -> Time {
        self.now
    }

    /// The engine of `host`. What a call makes ready is sent when the network next runs.
    pub fn engine(&mut self, host: usize) -> &mut Engine {
        &mut self.engines[host]
    }

    /// Changes all planes alike.
    pub fn each_plane(&mut self, change: impl FnMut(&mut Plane)) {
        self.planes.iter_mut().for_each(change);
    }

    /// Empties [`log`](Self::log) and starts to fill it.
    pub fn record(&mut self) {
        self.log.clear();
        self.recording = true;
    }

    /// Lets `filter` decide the fate of each packet from now on.
    pub fn filter(&mut self, filter: impl FnMut(&Sent) -> Action + 'static) {
        self.filter = Some(Box::new(filter));
    }

    /// Stops the process on `host` for `span`. Packets wait in its socket.
    pub fn stop(&mut self, host: usize, span: Duration) {
        self.stopped_until[host] = self.now + span;
    }

    /// Hands `to` a packet of the test's own making at once, as if `from` had sent it on plane 0.
    pub fn inject(&mut self, from: usize, to: usize, header: &Header, payload: &[u8]) {
        self.inject_bytes(from, to, &wire::encode(header, payload));
    }

    /// The same with any bytes.
    pub fn inject_bytes(&mut self, from: usize, to: usize, datagram: &[u8]) {
        let from = SocketAddr::new(Self::addr(from, 0).ip(), FIRST_SOURCE_PORT);
        self.engines[to].handle_datagram(self.now, &Arrival::new(0, from, false), datagram);
    }

    /// Hands a packet that was held to the host that it was for, at once.
    pub fn release(&mut self, Held { sent, bytes }: &Held) {
        let (host, port) = Self::place(sent.route.to).expect("a host has that address");
        self.engines[host].handle_datagram(self.now, &Arrival::new(port, sent.from, false), bytes);
    }

    /// Puts a frame of another protocol in the queue towards `host` on plane 0. Returns when it
    /// arrives, unless the queue is full.
    pub(crate) fn cross(&mut self, host: usize, len: usize) -> Option<Time> {
        self.planes[0].downlink(&mut self.links[host][0], self.now, len).map(|(at, _)| at)
    }

    /// The host and the plane that `addr` stands for.
    fn place(addr: SocketAddr) -> Option<(usize, u8)> {
        let IpAddr::V4(addr) = addr.ip() else { return None };
        let [_, plane, _, host] = addr.octets();
        Some((usize::from(host).checked_sub(1)?, plane))
    }

    /// Lets `span` pass.
    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Runs until `done`, which is asked after each step, or for `limit`. Says whether it was done.
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let end = self.now + limit;
        loop {
            if done(self) {
                return true;
            }
            if !self.step(end) {
                let finished = done(self);
                self.now = if finished { self.now } else { end };
                return finished;
            }
        }
    }

    /// Whether no packet is under way and no engine has a deadline.
    pub fn is_idle(&self) -> bool {
        self.next_event().is_none() && !self.engines.iter().any(Engine::wants_transmit)
    }

    fn next_event(&self) -> Option<Time> {
        let deadlines =
            self.engines.iter().zip(&self.stopped_until).filter_map(|(engine, &stopped)| {
                let due =
                    if engine.wants_transmit() { Some(self.now) } else { engine.next_deadline() };
                due.map(|due| due.max(stopped))
            });
        deadlines.chain(self.transit.first_key_value().map(|((at, _), _)| *at)).min()
    }

    /// Sends what is ready, then moves to the next instant at which something happens, if that
    /// is not after `end`. As on a real device, packets are taken before timers.
    pub fn step(&mut self, end: Time) -> bool {
        self.transmit();
        let Some(at) = self.next_event().filter(|&at| at <= end) else { return false };
        self.steps_this_instant = if at > self.now { 0 } else { self.steps_this_instant + 1 };
        assert!(self.steps_this_instant < MAX_STEPS_AN_INSTANT, "time has stopped at {at:?}");
        self.now = self.now.max(at);
        while let Some(entry) = self.transit.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let packet = entry.remove();
            self.carry_on(packet);
        }
        for (engine, &stopped) in self.engines.iter_mut().zip(&self.stopped_until) {
            if stopped <= self.now {
                engine.handle_timeout(self.now);
            }
        }
        true
    }

    fn enter(&mut self, at: Time, packet: InTransit) {
        self.entries += 1;
        self.transit.insert((at, self.entries), packet);
    }

    /// Takes a packet through the switch, or into its host.
    fn carry_on(&mut self, mut packet: InTransit) {
        let plane = usize::from(packet.arrival.port);
        if let Some(extra) = packet.extra_delay.take() {
            if let Some((at, marked)) = self.planes[plane].downlink(
                &mut self.links[packet.to][plane],
                self.now,
                packet.bytes.len() + self.planes[plane].framing,
            ) {
                packet.arrival.ce |= marked && packet.ect;
                self.enter(at + extra, packet);
            }
        } else if self.stopped_until[packet.to] > self.now {
            self.enter(self.stopped_until[packet.to], packet);
        } else {
            self.engines[packet.to].handle_datagram(self.now, &packet.arrival, &packet.bytes);
        }
    }

    /// Sends all that the running hosts have ready, without letting time pass.
    pub fn transmit(&mut self) {
        for host in 0..self.engines.len() {
            let mut out = Collector::default();
            out.coalesces = self.setup.coalesces;
            while self.stopped_until[host] <= self.now
                && self.engines[host].poll_transmit(self.now, &mut out)
            {}
            for (route, train) in out.trains {
                self.trains += 1;
                let mut from = Self::addr(host, route.port.into());
                if route.entropy != Route::LISTENING {
                    from.set_port(FIRST_SOURCE_PORT + route.entropy);
                }
                for (header, payload_len, bytes) in train {
                    self.launch(
                        Sent {
                            at: self.now,
                            host,
                            train: self.trains,
                            from,
                            route,
                            header,
                            payload_len,
                        },
                        bytes,
                    );
                }
            }
        }
    }

    fn launch(&mut self, sent: Sent, mut bytes: Vec<u8>) {
        if let Some(checker) = &mut self.checker {
            let seen = Observed::new(sent.from, sent.route.to, &bytes).at(self.now - Time::ZERO);
            checker.observe(Observed { ecn: Some(sent.route.tos & 0b11), ..seen });
            assert_eq!(checker.violations(), 0, "{sent:?}\n{}", checker.report());
        }
        self.digest.add(&sent, &bytes);
        let action = self.filter.as_mut().map_or(Action::Pass, |filter| filter(&sent));
        let Sent { host, from, route, .. } = sent;
        if matches!(action, Action::Copy | Action::Hold) {
            self.held.push(Held { sent: sent.clone(), bytes: bytes.clone() });
        }
        if self.recording {
            self.log.push(sent);
        }
        // A packet travels on its sender's plane and arrives at the port that it is addressed to.
        let ends = match &mut self.nat {
            Some(nat) => nat.translate(self.now, from, route.to),
            None => Some((from, route.to)),
        };
        let Some((from, to)) = ends else { return };
        let Some((to, port)) = Self::place(to) else { return };
        let (plane, rng) = (&self.planes[usize::from(route.port)], &mut self.rng);
        let at = plane.uplink(
            &mut self.links[host][usize::from(route.port)],
            self.now,
            bytes.len(),
            rng,
        );
        if matches!(action, Action::Drop | Action::Hold)
            || rng.f64() < plane.loss
            || to >= self.setup.hosts
        {
            return;
        }
        if rng.f64() < plane.corrupt {
            let place = rng.usize(..bytes.len());
            bytes[place] ^= 1 << rng.u8(..8);
        }
        let ect = route.tos & 0b11 != 0;
        let arrival =
            Arrival::new(port, from, ect && (action == Action::Mark || rng.f64() < plane.mark));
        let mut by_chance = |chance: f64| (rng.f64() < chance).then(|| plane.some_jitter(rng));
        let delay =
            if let Action::Delay(delay) = action { Some(delay) } else { by_chance(plane.reorder) };
        let copy = if let Action::Duplicate(delay) = action {
            Some(delay)
        } else {
            by_chance(plane.duplicate)
        };
        let packet =
            InTransit { to, arrival, ect, extra_delay: Some(delay.unwrap_or_default()), bytes };
        let copy = copy.map(|delay| InTransit { extra_delay: Some(delay), ..packet.clone() });
        [packet].into_iter().chain(copy).for_each(|packet| self.enter(at, packet));
    }
}

impl fmt::Debug for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Net")
            .field("seed", &self.setup.seed)
            .field("now", &self.now)
            .finish_non_exhaustive()
    }
}
