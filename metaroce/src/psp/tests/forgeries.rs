//! Packets that are replayed, altered, reflected or sent in floods.

use super::*;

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
fn what_waits_for_a_key_is_bounded() {
    let mut guard = guard(A, keys("a"));
    let way = Way { path: Path::new(0, addr(B, 0)), source: Source::Listener, tos: 0 };
    for _ in 0..40 {
        assert!(!guard.seal(Time::ZERO, way, Expects::Answer, 1 << 16, &mut vec![0; 1 << 16]));
    }
    assert_eq!(guard.counters().psp_dropped_without_key, 40 - 32);
}
