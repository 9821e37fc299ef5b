//! Making and changing keys between honest devices, on a network with faults.

use super::*;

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
