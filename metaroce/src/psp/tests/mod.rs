//! Guards that talk in virtual time, over a network that a test can watch and tamper with.

mod exchange;
mod forgeries;

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::packet::{Header, framed};
use super::*;
use crate::proto::Time;

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// One key for each of the hexadecimal `digits`.
pub(crate) fn keys(digits: &str) -> Keys {
    let lines = digits.chars().map(|digit| format!("{}\n", digit.to_string().repeat(64)));
    Keys::parse(lines.collect::<String>().as_bytes()).unwrap()
}

fn addr(host: usize, plane: u8) -> SocketAddr {
    ([10, plane, 0, host as u8], 2766).into()
}

fn guard(host: usize, keys: Keys) -> Guard {
    Guard::new(keys, Purpose::Packets, vec![addr(host, 0), addr(host, 1)])
}

#[derive(Clone, Debug)]
struct Datagram {
    plane: u8,
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
}

impl Datagram {
    fn is_handshake(&self) -> bool {
        self.bytes.starts_with(&MAGIC)
    }
}

struct Net {
    now: Time,
    guards: Vec<Guard>,
    /// One way, on each plane.
    delays: [Duration; 2],
    /// Says whether a datagram passes, and may change it.
    filter: Box<dyn FnMut(&mut Datagram) -> bool>,
    in_flight: VecDeque<(Time, Datagram)>,
    /// All that was ever sent.
    capture: Vec<Datagram>,
    /// What each host has been given, and by whom.
    delivered: Vec<Vec<(SocketAddr, u32)>>,
}

impl Net {
    fn new(keys: &Keys) -> Self {
        Self {
            now: Time::ZERO,
            guards: (0..3).map(|host| guard(host, keys.clone())).collect(),
            delays: [MS; 2],
            filter: Box::new(|_| true),
            in_flight: VecDeque::new(),
            capture: Vec::new(),
            delivered: vec![Vec::new(); 3],
        }
    }

    /// With keys between A and B on plane 0, which have carried one packet each way.
    fn connected(keys: &Keys) -> Self {
        let mut net = Self::new(keys);
        for (from, to) in [(A, B), (B, A)] {
            net.send(from, to, 0, 0);
            net.run(10 * MS);
            assert_eq!(net.take(to), [0]);
        }
        net
    }

    fn send(&mut self, from: usize, to: usize, plane: u8, number: u32) {
        self.send_expecting(Expects::Nothing, from, addr(to, plane), plane, number);
    }

    fn send_expecting(&mut self, expects: Expects, from: usize, to: SocketAddr, plane: u8, n: u32) {
        let way = Way { path: Path::new(plane, to), source: Source::Entropy(1), tos: 0 };
        let mut bytes = framed(&n.to_be_bytes());
        let segment = bytes.len();
        if self.guards[from].seal(self.now, way, expects, segment, &mut bytes) {
            self.launch(from, Transmit { way, segment, bytes });
        }
        self.drain(from);
    }

    fn drain(&mut self, host: usize) {
        while let Some(transmit) = self.guards[host].poll_transmit() {
            self.launch(host, transmit);
        }
    }

    fn launch(&mut self, host: usize, Transmit { way, bytes, .. }: Transmit) {
        let (plane, mut from) = (way.path.plane(), addr(host, way.path.plane()));
        if let Source::Entropy(entropy) = way.source {
            from.set_port(0xc000 | entropy);
        }
        let mut datagram = Datagram { plane, from, to: way.path.peer(), bytes };
        self.capture.push(datagram.clone());
        if (self.filter)(&mut datagram) {
            let at = self.now + self.delays[usize::from(plane)];
            let place = self.in_flight.partition_point(|(other, _)| *other <= at);
            self.in_flight.insert(place, (at, datagram));
        }
    }

    fn inject(&mut self, Datagram { plane, from, to, mut bytes }: Datagram) {
        let Some(host) = (0..3).find(|&host| addr(host, plane) == to) else { return };
        if let Opened::Packet(path, number) =
            self.guards[host].open(self.now, plane, from, &mut bytes)
        {
            self.delivered[host]
                .push((path.peer(), u32::from_be_bytes(number.try_into().unwrap())));
        }
        self.drain(host);
    }

    fn run(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            let deadlines = self.guards.iter().filter_map(Guard::next_deadline);
            let next = deadlines.chain(self.in_flight.front().map(|(at, _)| *at)).min();
            let Some(next) = next.filter(|&next| next <= end) else { return self.now = end };
            self.now = self.now.max(next);
            while let Some((_, datagram)) = self.in_flight.pop_front_if(|(at, _)| *at <= next) {
                self.inject(datagram);
            }
            for host in 0..3 {
                self.guards[host].handle_timeout(self.now);
                self.drain(host);
            }
        }
    }

    fn take(&mut self, host: usize) -> Vec<u32> {
        self.delivered[host].drain(..).map(|(_, number)| number).collect()
    }

    fn counters(&self, host: usize) -> PspCounters {
        self.guards[host].counters()
    }

    /// Sends again all that was sent so far, and asserts that it is given to nobody.
    fn assert_replay_delivers_nothing(&mut self) {
        self.capture.clone().into_iter().for_each(|datagram| self.inject(datagram));
        self.run(SECOND);
        assert!(self.delivered.iter().all(Vec::is_empty), "{:?}", self.delivered);
    }
}
