//! Guards that talk in virtual time, over a network that a test can watch and tamper with.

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

#[test]
fn first_packets_wait_one_round_trip_and_keep_their_order() {
    let mut net = Net::new(&keys("a"));
    (0..3).for_each(|number| net.send(A, B, 0, number));
    net.run(3 * MS);
    assert_eq!(net.delivered[B], [0, 1, 2].map(|number| (addr(A, 0), number)));
    net.run(SECOND);
    assert_eq!([A, B].map(|host| net.counters(host).psp_handshakes), [1, 1]);
    assert_eq!(net.capture.iter().filter(|it| it.is_handshake()).count(), 2);
}

#[test]
fn both_sides_may_begin_at_once_and_a_device_may_talk_to_itself() {
    let mut net = Net::new(&keys("a"));
    for round in 0..3 {
        [(A, B), (B, A), (C, C)].into_iter().for_each(|(from, to)| net.send(from, to, 0, round));
        net.run(10 * MS);
        assert_eq!([A, B, C].map(|host| net.take(host)), [[round]; 3]);
    }
}

#[test]
fn a_handshake_survives_the_loss_of_any_of_its_messages() {
    for lost in 0..1 << 6 {
        let (mut net, mut seen) = (Net::new(&keys("a")), 0);
        net.filter = Box::new(move |_| {
            seen += 1;
            seen > 6 || lost >> (seen - 1) & 1 == 0
        });
        net.guards[A].prepare(net.now, Path::new(0, addr(B, 0)));
        net.drain(A);
        net.run(SECOND);
        net.filter = Box::new(|_| true);
        assert_eq!([A, B].map(|host| net.counters(host).psp_handshakes), [1, 1], "{lost:b}");
    }
}

#[test]
fn a_handshake_finds_its_way_round_a_dead_route() {
    let mut net = Net::new(&keys("a"));
    net.filter = Box::new(|datagram| datagram.from.port() != 2766);
    net.send(A, B, 0, 7);
    net.run(50 * MS);
    assert_eq!((net.take(B), net.counters(A).psp_handshakes), (vec![7], 1));
}

#[test]
fn a_peer_behind_nat_is_known_by_the_address_that_we_see() {
    let (mut net, outside) = (Net::new(&keys("a")), SocketAddr::from(([192, 0, 2, 1], 40_000)));
    net.filter = Box::new(move |datagram| {
        if datagram.from.ip() == addr(A, 0).ip() {
            datagram.from = outside;
            return true;
        }
        std::mem::replace(&mut datagram.to, addr(A, 0)) == outside
    });
    net.send(A, B, 0, 1);
    net.run(10 * MS);
    net.send_expecting(Expects::Nothing, B, outside, 0, 2);
    net.run(MS);
    assert_eq!(net.delivered[..2], [[(addr(B, 0), 2)], [(outside, 1)]]);
}

#[test]
fn keys_change_in_flight_on_unequal_planes_and_nothing_waits_or_repeats() {
    let mut net = Net::new(&keys("a").changing_after(300));
    net.delays = [MS, 40 * MS];
    for plane in 0..2 {
        net.send(A, B, plane, 0);
    }
    net.run(SECOND);
    net.take(B);
    for number in 0..2000 {
        let before = net.counters(A).psp_sealed;
        (0..2).for_each(|plane| net.send(A, B, plane, number));
        assert_eq!(net.counters(A).psp_sealed, before + 2, "packet {number} had to wait");
        net.run(MS);
    }
    net.run(SECOND);
    assert_eq!(net.take(B).len(), 4000);
    assert!(net.counters(A).psp_handshakes >= 10, "{:?}", net.counters(A));
    let mut nonces = HashSet::new();
    let mut headers = net.capture.iter().filter_map(|datagram| Header::of(&datagram.bytes));
    assert!(headers.all(|header| header.iv() < 600 && nonces.insert((header.spi(), header.iv()))));

    net.assert_replay_delivers_nothing();
    let counters = net.counters(B);
    assert!(counters.psp_refused_replayed > 0 && counters.psp_refused_unknown_spi > 0);
}

#[test]
fn keys_in_use_are_replaced_as_they_age_and_idle_ones_are_forgotten() {
    let mut net = Net::connected(&keys("a"));
    for number in 0..60 {
        net.run(10 * SECOND);
        net.send(A, B, 0, number);
        net.run(MS);
        assert_eq!(net.take(B), [number]);
    }
    net.run(201 * SECOND);
    assert_eq!(net.counters(A).psp_handshakes, 1 + 600 / 120);
    assert!(net.guards.iter().all(|guard| guard.next_deadline().is_none()));
    net.send(B, A, 0, 1);
    net.run(3 * MS);
    assert_eq!(net.take(A), [1]);
}

#[test]
fn a_restarted_peer_takes_no_recording_and_is_reached_again() {
    let mut net = Net::connected(&keys("a"));
    net.guards[B] = guard(B, keys("a"));
    net.assert_replay_delivers_nothing();
    assert_eq!(net.counters(B).psp_handshakes, 0);
    for number in 0..10 {
        net.send_expecting(Expects::Answer, A, addr(B, 0), 0, number);
        net.run(10 * MS);
    }
    assert_eq!(net.take(B), [6, 7, 8, 9]);
}

#[test]
fn a_packet_that_is_reflected_or_altered_only_counts() {
    let mut net = Net::connected(&keys("a"));
    net.filter = Box::new(|_| false);
    net.send(A, B, 0, 9);
    let (good, sent) = (net.capture.last().unwrap().clone(), net.capture.len());
    net.inject(Datagram { from: good.to, to: addr(A, 0), ..good.clone() });
    for bit in 0..8 * good.bytes.len() {
        let mut bad = good.clone();
        bad.bytes[bit / 8] ^= 1 << (bit % 8);
        net.inject(bad);
    }
    assert!(net.delivered.iter().all(Vec::is_empty) && net.capture.len() == sent);
    // The path is the key's, whatever the datagram says.
    net.inject(Datagram { plane: 1, from: addr(C, 1), to: addr(B, 1), ..good });
    assert_eq!(net.delivered[B], [(addr(A, 0), 9)]);
}

#[test]
fn no_altered_handshake_message_is_believed_or_spoils_the_real_one() {
    for altered in 0..2 {
        let mut net = Net::new(&keys("ab"));
        net.send(A, B, 0, 5);
        net.run(altered * MS);
        let good = net.capture.last().unwrap().clone();
        // Either MAC proves a hello, so they are changed together.
        let signed = good.bytes.len() - if altered == 0 { 64 } else { 0 };
        for at in 0..signed {
            let mut bad = good.clone();
            bad.bytes[at] ^= 1 << (at % 8);
            net.inject(bad);
            net.inject(Datagram { bytes: good.bytes[..at].into(), ..good.clone() });
        }
        let sent = net.capture.split_off(altered as usize + 1);
        assert!(sent.iter().all(|it| it.is_handshake() && it.bytes.len() < good.bytes.len() / 2));
        net.run(3 * MS);
        assert_eq!(net.take(B), [5]);
    }
}

#[test]
fn a_device_that_is_shown_a_mirror_makes_no_keys_with_itself() {
    let mut net = Net::new(&keys("a"));
    net.filter = Box::new(|datagram| {
        (datagram.from, datagram.to) = (datagram.to, addr(A, 0));
        true
    });
    net.send(A, B, 0, 1);
    net.run(10 * SECOND);
    let counters = net.counters(A);
    assert_eq!((counters.psp_handshakes, counters.psp_dropped_without_key), (0, 1));
    assert!(net.take(A).is_empty() && net.guards[A].next_deadline().is_none());
}

#[test]
fn the_handshake_of_a_third_device_cannot_be_passed_off_as_a_peers() {
    let mut net = Net::connected(&keys("a"));
    net.filter = Box::new(|datagram| {
        if datagram.from.ip() == addr(C, 0).ip() {
            datagram.from.set_ip(addr(B, 0).ip());
        } else if datagram.is_handshake() {
            datagram.to = addr(C, 0);
        }
        true
    });
    net.send(C, A, 0, 1);
    net.run(100 * MS);
    net.send(A, B, 0, 2);
    net.run(MS);
    assert_eq!([A, B].map(|host| net.take(host)), [vec![], vec![2]]);
    assert!(net.counters(A).psp_refused_handshakes > 0);
}

#[test]
fn both_sides_say_that_their_keys_differ_and_one_in_common_is_enough() {
    let mut net = Net::new(&keys("ab"));
    net.guards[B] = guard(B, keys("c"));
    net.guards[C] = guard(C, keys("cb"));
    [B, C].into_iter().for_each(|to| net.send(A, to, 0, 1));
    net.run(5 * MS);
    assert_eq!([B, C].map(|host| net.take(host)), [vec![], vec![1]]);
    for (host, peer) in [(A, B), (B, A)] {
        let latest = net.guards[host].mismatches().latest();
        assert_eq!(latest, Some((addr(peer, 0), Mismatch::OtherKey)));
    }
}

#[test]
fn floods_of_hellos_draw_little_and_keep_no_peer_out() {
    let mut net = Net::new(&keys("a"));
    net.filter = Box::new(|datagram| datagram.from.ip() != addr(C, 0).ip());
    for peer in 1..=400 {
        net.guards[C].prepare(net.now, Path::new(0, SocketAddr::new(addr(B, 0).ip(), peer)));
    }
    net.drain(C);
    let recorded = std::mem::take(&mut net.capture);
    let mut replay = |hello: &Datagram, port, flip| {
        let mut bytes = hello.bytes.clone();
        bytes[20] ^= flip;
        let from = SocketAddr::from(([192, 0, 2, 1], port));
        net.inject(Datagram { plane: 0, from, to: addr(B, 0), bytes });
        net.capture.len()
    };
    let one_from_many_ports = (1..1000).map(|port| replay(&recorded[0], port, 0)).last();
    assert_eq!(one_from_many_ports, Some(4));
    assert_eq!(recorded.iter().map(|hello| replay(hello, 9999, 0)).last(), Some(256));
    assert_eq!(recorded.iter().map(|hello| replay(hello, 9999, 1)).last(), Some(512));
    assert!(net.capture.iter().all(|answer| answer.bytes.len() <= recorded[0].bytes.len()));

    net.send(A, B, 0, 1);
    net.run(3 * MS);
    assert_eq!(net.take(B), [1]);
}

#[test]
fn copies_of_a_hello_that_come_first_do_not_crowd_the_real_one_out() {
    let mut net = Net::new(&keys("a"));
    net.send(A, B, 0, 1);
    let hello = net.capture[0].clone();
    (1..10).for_each(|port| {
        net.inject(Datagram { from: ([192, 0, 2, 1], port).into(), ..hello.clone() })
    });
    net.run(3 * MS);
    assert_eq!(net.take(B), [1]);
}

#[test]
fn a_change_of_keys_that_fails_half_way_is_begun_again() {
    let mut net = Net::connected(&keys("a").changing_after(20));
    net.filter = Box::new(|datagram| datagram.bytes.len() != super::packet::FRAMING);
    (0..20).for_each(|number| net.send(A, B, 0, number));
    net.run(10 * SECOND);
    net.filter = Box::new(|_| true);
    for number in 20..60 {
        net.send(A, B, 0, number);
        net.run(MS);
    }
    assert_eq!(net.take(B), Vec::from_iter(0..60));
}

#[test]
fn a_change_of_keys_cannot_be_led_through_another_address_or_device() {
    let outside = SocketAddr::from(([192, 0, 2, 1], 9));
    for (from, to) in [(outside, addr(B, 0)), (addr(A, 0), addr(C, 0))] {
        let mut net = Net::connected(&keys("a").changing_after(10));
        while !net.capture.last().unwrap().is_handshake() {
            net.send(A, B, 0, 1);
        }
        // A copy of the hello is answered, and the answer passed on, before the real one arrives.
        let hello = net.capture.last().unwrap().clone();
        net.inject(Datagram { from, to, ..hello });
        let response = net.capture.last().unwrap().clone();
        net.inject(Datagram { to: addr(A, 0), ..response });
        net.run(10 * MS);
        net.take(B);
        net.send(A, B, 0, 2);
        net.run(MS);
        assert_eq!(
            (net.counters(A).psp_handshakes, &net.delivered[B][..]),
            (2, &[(addr(A, 0), 2)][..])
        );
    }
}

#[test]
fn a_hello_that_meant_another_device_takes_no_path_from_its_sender() {
    let mut net = Net::connected(&keys("a"));
    net.filter = Box::new(|datagram| {
        if datagram.to == addr(C, 0) {
            datagram.to = addr(A, 0);
        }
        true
    });
    net.send(B, C, 0, 1);
    net.run(100 * MS);
    net.send(A, B, 0, 2);
    net.run(MS);
    assert_eq!(net.delivered[..2], [vec![], vec![(addr(A, 0), 2)]]);
}

#[test]
fn keys_that_were_passed_off_as_a_peers_go_when_the_peer_is_asked() {
    let mut net = Net::new(&keys("a"));
    net.filter = Box::new(|datagram| {
        if datagram.from.ip() == addr(C, 0).ip() {
            datagram.from.set_ip(addr(B, 0).ip());
        } else {
            datagram.to = addr(C, 0);
        }
        true
    });
    net.send(C, A, 0, 1);
    net.run(10 * MS);
    assert_eq!(net.take(A), [1]);
    net.filter = Box::new(|_| true);
    net.guards[A].prepare(net.now, Path::new(0, addr(B, 0)));
    net.drain(A);
    net.run(10 * MS);
    net.send(C, A, 0, 2);
    net.send(A, B, 0, 3);
    net.run(MS);
    assert_eq!([A, B].map(|host| net.take(host)), [vec![], vec![3]]);
}

#[test]
fn peers_that_prove_their_keys_are_not_held_to_the_limit_on_hellos() {
    let mut server = guard(A, keys("a"));
    for port in 1..=300 {
        let from = SocketAddr::new(addr(B, 0).ip(), port);
        let mut client = Guard::new(keys("a"), Purpose::Packets, vec![from]);
        client.prepare(Time::ZERO, Path::new(0, addr(A, 0)));
        while let Some(mut transmit) = client.poll_transmit() {
            server.open(Time::ZERO, 0, from, &mut transmit.bytes);
            client.open(Time::ZERO, 0, addr(A, 0), &mut server.poll_transmit().unwrap().bytes);
        }
    }
    assert_eq!(server.counters().psp_handshakes, 300);
}

#[test]
fn a_peer_that_restarts_in_the_middle_of_a_handshake_is_soon_reached() {
    let mut net = Net::new(&keys("a"));
    net.send(A, B, 0, 0);
    net.run(MS);
    net.guards[B] = guard(B, keys("a"));
    for number in 1..=60 {
        net.send_expecting(Expects::Answer, A, addr(B, 0), 0, number);
        net.run(10 * MS);
    }
    assert_eq!(net.take(B).last(), Some(&60));
}

#[test]
fn what_waits_for_a_key_is_bounded() {
    let mut guard = guard(A, keys("a"));
    let way = Way { path: Path::new(0, addr(B, 0)), source: Source::Listener, tos: 0 };
    for _ in 0..40 {
        assert!(!guard.seal(Time::ZERO, way, Expects::Answer, 1 << 16, &mut vec![0; 1 << 16]));
    }
    assert_eq!(guard.counters().psp_dropped_without_key, 40 - 32);
}
