//! Several ports: wiring, failover, recovery and draining (7.5).

use std::collections::BTreeSet;

use metaroce::proto::{PairState, SendWr, Wiring};
use metaroce::wire::PortSet;
use metaroce_tests::{End, Net, ms, us};

use crate::load::{GBPS, assert_spread, fabric, flood, goodputs, plane_shares, stream};
use crate::scripted::{NONE, RTT, Script, resent, start_with};

/// A flooded connection from host 0 to host 1 over `wiring`.
fn wired(net: &mut Net, wiring: Wiring) -> (End, End) {
    let (a, b, planes) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}), net.planes.len());
    for (end, peer, wiring) in [(a, b, wiring), (b, a, wiring.reversed())] {
        let addrs: Vec<_> = (0..planes).map(|plane| Net::addr(peer.host, plane)).collect();
        net.bring_up(end, peer, |rtr, _| rtr.pairs = wiring.pairs(planes, &addrs));
    }
    flood(net, (a, b))
}

/// The local and remote ports of host 0's data packets in the log.
fn pairs_used(net: &Net) -> BTreeSet<(u8, u8)> {
    let remote = |to| (0..16).find(|&plane| Net::addr(1, plane.into()) == to).unwrap();
    let data = net.log.iter().filter(|sent| sent.host == 0 && sent.data().is_some());
    data.map(|sent| (sent.route.port, remote(sent.route.to))).collect()
}

#[test]
fn sixteen_planes_all_carry_their_share() {
    let mut net = fabric(2, 16, |_| {});
    let (_, b) = stream(&mut net, 0, 1);
    assert_spread(&plane_shares(&mut net, us(1)));
    net.run_for(ms(5));
    assert_spread(&plane_shares(&mut net, ms(2)));
    let gbps = goodputs(&mut net, &[b], ms(2))[0];
    assert!(gbps > 0.75 * f64::from(16 * GBPS), "{gbps}");
}

#[test]
fn only_wired_pairs_are_used_and_all_of_them() {
    let in_twos = Wiring::from_fn(|local, remote| local / 2 == remote / 2);
    let one_disabled = Wiring::from_fn(|local, remote| remote == (local + 1) % 4 && remote != 2);
    for wiring in [Wiring::planes(), Wiring::full(), in_twos, one_disabled] {
        let mut net = fabric(2, 4, |_| {});
        let (a, _) = wired(&mut net, wiring);
        net.record();
        net.wait(a).ok().unwrap();
        let all = (0..4).flat_map(|local| (0..4).map(move |remote| (local, remote)));
        assert_eq!(pairs_used(&net), all.filter(|&(l, r)| wiring.reaches(l, r)).collect());
    }
}

#[test]
fn a_link_that_goes_down_is_left_at_once_keeping_the_other_end() {
    for host in [0, 1] {
        let mut net = fabric(2, 3, |_| {});
        let (a, _) = wired(&mut net, Wiring::full());
        net.run_for(ms(1));
        let before = net.stats(a);
        net.engine(host).set_link(1, false);
        // The sender learns of a remote port from the next ack.
        net.run_for(us(200 * host as u64));
        net.record();
        net.run_for(ms(2));
        let failed = |(local, remote)| [local, remote][host] == 1;
        assert!(!pairs_used(&net).into_iter().any(failed));
        let after = net.stats(a);
        let ends = |pair: usize| (before.pairs[pair].pair.local, before.pairs[pair].pair.remote);
        let moves =
            before.flows.iter().zip(&after.flows).map(|(x, y)| (ends(x.pair), ends(y.pair)));
        let moves: Vec<_> = moves.filter(|(from, to)| from != to).collect();
        assert!(!moves.is_empty());
        for (from, to) in moves {
            assert!(failed(from) && [from.1 == to.1, from.0 == to.0][host], "{from:?} to {to:?}");
        }
    }
}

#[test]
fn not_even_a_retransmission_leaves_by_a_link_that_went_down() {
    for by_timeout in [false, true] {
        let mut s = Script::on_planes(2, |profile| {
            (profile.flows.train, profile.failover.port_migration_limit) = (4, 9);
        });
        let port = s.post(4)[0].route.port;
        s.wait(RTT);
        s.net.engine(0).set_link(port, false);
        let again = if by_timeout { s.wait_for_timer().1 } else { s.ack(0, NONE, &[2, 3]) };
        assert_eq!(resent(&again)[..2], [0, 1]);
        assert!(again.iter().all(|sent| sent.route.port != port), "{again:?}");
    }
}

#[test]
fn draining_at_either_end_costs_no_retransmission() {
    for host in [0, 1] {
        let mut net = fabric(2, 4, |profile| profile.failover.debounce = ms(2));
        let (a, b) = stream(&mut net, 0, 1);
        net.run_for(ms(2));
        net.engine(host).set_drained(2, true).unwrap();
        net.run_for(ms(1));
        assert_eq!(plane_shares(&mut net, ms(3))[2], 0.0);
        let reported = PortSet([0b1111, 0b1011][host]);
        assert!(
            net.log.iter().filter_map(|sent| sent.ack()).all(|ack| ack.active_ports == reported)
        );
        assert!(goodputs(&mut net, &[b], ms(2))[0] > 2.5 * f64::from(GBPS));
        net.engine(host).set_drained(2, false).unwrap();
        net.run_for(ms(10));
        assert_spread(&plane_shares(&mut net, ms(3)));
        assert_eq!(net.stats(a).counters.retransmits, 0);
    }
}

#[test]
fn a_remote_port_goes_down_at_once_and_up_after_the_debounce() {
    let mut s = Script::on_planes(2, |profile| {
        start_with(profile, 2, 8);
        (profile.failover.debounce, profile.recovery.min_rto) = (ms(3), ms(50));
    });
    s.post(16);
    // An empty set says nothing, and ports that we do not know are ignored.
    for (gap, ports, state) in [
        (RTT, 0, PairState::Up),
        (RTT, 0b01, PairState::RemoteDown),
        (us(2999), 0b11, PairState::RemoteDown),
        (us(1), 0, PairState::RemoteDown),
        (us(0), 0xff, PairState::Up),
    ] {
        s.wait(gap);
        s.ack_next(|ack| ack.active_ports = PortSet(ports));
        let states: Vec<_> = s.stats().pairs.iter().map(|pair| pair.state).collect();
        assert_eq!(states, [PairState::Up, state]);
    }
}

#[test]
fn a_flow_changes_port_after_the_migration_limit() {
    for limit in [0, 1, 3] {
        let mut s = Script::on_planes(4, |profile| profile.failover.port_migration_limit = limit);
        let first = s.post(1).remove(0);
        for timeouts in 0..=limit {
            let again = s.wait_for_timer().1.remove(0);
            assert_eq!(again.route.port != first.route.port, timeouts == limit);
            assert_eq!(again.route.to, Net::addr(1, again.route.port.into()));
        }
    }
}

#[test]
fn first_ports_and_failover_targets_spread_over_queue_pairs() {
    let mut net = fabric(2, 8, |profile| start_with(profile, 8, 1));
    // All of them are to send before any ack.
    net.setup.profile.rate.per_peer = false;
    let ends: Vec<_> = (0..256).map(|_| net.connect(0, 1).0).collect();
    let flows_on = |net: &mut Net, packets: usize, wanted: &dyn Fn(usize, usize) -> bool| {
        let mut counts = [0.0; 8];
        for &end in &ends {
            net.post_send(end, SendWr::send(0, vec![0; packets * 4096]));
            net.transmit();
            let flows = net.stats(end).flows;
            let base = flows[0].pair;
            for flow in flows.iter().filter(|flow| wanted(base, flow.id.index())) {
                counts[flow.pair] += 1.0;
            }
        }
        counts
    };
    let firsts = flows_on(&mut net, 1, &|_, flow| flow == 0);
    assert_spread(&firsts);
    // Flow 0 is in flight and stays put, so the others are the ones to move.
    net.engine(0).set_link(3, false);
    let targets = flows_on(&mut net, 7, &|base, flow| flow > 0 && (base + flow) % 8 == 3);
    assert_eq!(targets[3], 0.0);
    let even = targets.iter().sum::<f64>() / 7.0;
    assert!(targets.iter().all(|&count| count < 2.5 * even), "{targets:?}");
    assert_spread(&[&targets[..3], &targets[4..]].concat());
}

#[test]
fn each_plane_dies_in_turn_and_heals() {
    let mut net = fabric(2, 3, |profile| {
        (profile.recovery.min_rto, profile.failover.probe_interval) = (ms(2), ms(5));
    });
    let (a, b) = stream(&mut net, 0, 1);
    for plane in 0..3 {
        net.planes[plane].loss = 1.0;
        net.run_for(ms(20));
        assert_eq!(plane_shares(&mut net, ms(5))[plane], 0.0);
        assert_eq!(net.stats(a).pairs[plane].state, PairState::Silent);
        assert!(goodputs(&mut net, &[b], ms(5))[0] > 1.5 * f64::from(GBPS));
        net.planes[plane].loss = 0.0;
        net.run_for(ms(25));
        assert_spread(&plane_shares(&mut net, ms(5)));
    }
    assert!(net.completions(a).into_iter().all(|wc| wc.ok().is_ok()));
}

#[test]
fn a_lossy_plane_is_avoided_until_it_heals() {
    let mut net = fabric(2, 4, |_| {});
    let (a, b) = stream(&mut net, 0, 1);
    net.run_for(ms(5));
    net.planes[1].loss = 0.3;
    net.run_for(ms(10));
    let share = plane_shares(&mut net, ms(10))[1];
    let gbps = goodputs(&mut net, &[b], ms(10))[0];
    assert!(share < 0.1 && gbps > 2.5 * f64::from(GBPS), "share {share}, {gbps} Gbit/s");
    // Completions are in order, so a packet that is stuck on the bad plane holds up them all.
    net.completions(a);
    let mut stall = ms(0);
    for _ in 0..100 {
        let began = net.now();
        net.wait(a).ok().unwrap();
        stall = stall.max(net.now() - began);
    }
    assert!(stall < ms(30), "{stall:?}");
    net.planes[1].loss = 0.0;
    net.run_for(ms(50));
    assert_spread(&plane_shares(&mut net, ms(10)));
}

#[test]
fn frequent_probes_of_a_lossy_plane_do_not_use_up_the_answers_that_would_clear_it() {
    let mut net = fabric(2, 4, |profile| profile.failover.probe_interval = us(200));
    stream(&mut net, 0, 1);
    net.planes[1].loss = 0.3;
    net.run_for(ms(150));
    net.planes[1].loss = 0.0;
    net.run_for(ms(50));
    assert_spread(&plane_shares(&mut net, ms(10)));
}

#[test]
fn planes_of_unequal_delay_or_rate_are_all_filled() {
    for (delay, gbps) in [(us(100), 5.0), (us(10), 1.0)] {
        let mut net = fabric(2, 2, |_| {});
        (net.planes[1].delay, net.planes[1].gbps) = (delay, gbps);
        let (_, b) = stream(&mut net, 0, 1);
        net.run_for(ms(30));
        let total = goodputs(&mut net, &[b], ms(10))[0];
        assert!(total > 0.85 * (f64::from(GBPS) + gbps), "{total} Gbit/s with {delay:?}, {gbps}");
    }
}
