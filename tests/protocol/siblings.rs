//! Many queue pairs between the same two devices.

use std::time::Duration;

use metaroce::proto::{Counters, Event, PairState, QpState, SendWr, Transition};
use metaroce_tests::{Action, End, Net, ms};

use crate::load::{GBPS, assert_shares, fabric, goodputs, sink};

const SECOND: Duration = Duration::from_secs(1);

/// `count` connections from host 0 to host 1 that each have `messages` MiB to write.
fn busy(net: &mut Net, count: usize, messages: u64) -> (Vec<End>, Vec<End>) {
    let data = bytes::Bytes::from(vec![0; 1 << 20]);
    let connect = |_| {
        let (a, b) = net.connect(0, 1);
        let sink = sink(net, b);
        (0..messages).for_each(|id| net.post_send(a, SendWr::write(id, data.clone(), sink)));
        (a, b)
    };
    (0..count).map(connect).unzip()
}

fn idle(net: &mut Net, count: usize) -> (Vec<End>, Vec<End>) {
    let connect = |_| {
        let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
        net.join(a, b, |rtr, _| rtr.keepalive = true);
        (a, b)
    };
    (0..count).map(connect).unzip()
}

fn counters(net: &mut Net) -> Counters {
    net.engine(0).stats().counters
}

fn failed(net: &Net, ends: &[End]) -> Vec<usize> {
    (0..ends.len()).filter(|&i| net.stats(ends[i]).state == QpState::Error).collect()
}

#[test]
fn a_hundred_busy_queue_pairs_keep_the_queue_short_and_fill_their_trains() {
    let mut net = fabric(2, 1, |_| {});
    let (_, receivers) = busy(&mut net, 100, 8);
    net.run_for(ms(200));
    let before = counters(&mut net);
    let rates = goodputs(&mut net, &receivers, ms(160));
    assert!(rates.iter().sum::<f64>() > 0.95 * f64::from(GBPS), "{rates:?}");
    // The first queue pair began with narrow flows, which gain only ε packets in each of these few
    // rounds. It still has half the rate of the others, which is a hair under half of the mean.
    assert_shares(&rates, 0.45);
    assert_shares(&rates[1..], 0.5);
    let after = counters(&mut net);
    let train =
        (after.packets_sent - before.packets_sent) / (after.trains_sent - before.trains_sent);
    assert!(train >= 8, "{train} packets a train");
    assert_eq!(after.retransmits, 0);
    // Without the shared window, even the windows of the lowest hint would queue for over 5 ms.
    let slowest = net
        .engine(0)
        .stats()
        .qps
        .into_iter()
        .filter_map(|qp| net.engine(0).qp_stats(qp)?.srtt)
        .max();
    assert!(slowest < Some(ms(2)), "{slowest:?}");
}

#[test]
fn queue_pairs_whose_packets_vanish_do_not_hold_up_their_siblings() {
    let mut net = fabric(2, 1, |_| {});
    let (senders, receivers) = busy(&mut net, 200, 256);
    let spared = senders[0].qp;
    net.filter(move |sent| match sent.host == 0 && sent.header.src_qp != spared {
        true => Action::Drop,
        false => Action::Pass,
    });
    // One timeout after another would take two seconds. Their retransmissions still cost a fifth.
    net.run_for(ms(400));
    let rate = goodputs(&mut net, &receivers[..1], ms(100))[0];
    assert!(rate > 0.7 * f64::from(GBPS), "{rate}");
}

#[test]
fn the_shared_window_follows_a_route_that_gets_longer() {
    let mut net = fabric(2, 1, |_| {});
    let (earlier, _) = busy(&mut net, 2, 1024);
    net.run_for(ms(10));
    net.each_plane(|plane| plane.delay = ms(1));
    let (_, receivers) = busy(&mut net, 30, 64);
    earlier.iter().for_each(|&end| net.modify(end, Transition::Error));
    net.run_for(ms(100));
    let rate: f64 = goodputs(&mut net, &receivers, ms(40)).iter().sum();
    assert!(rate > 0.8 * f64::from(GBPS), "{rate}");
}

#[test]
fn the_line_moves_on_when_those_in_it_fail_are_reset_or_are_destroyed() {
    let mut net = fabric(2, 1, |_| {});
    let (senders, _) = busy(&mut net, 60, 1);
    net.run_for(ms(3));
    let (last, others) = senders.split_last().unwrap();
    for (index, &end) in others.iter().enumerate() {
        let now = net.now();
        match index % 3 {
            0 => net.modify(end, Transition::Error),
            1 => net.modify(end, Transition::Reset),
            _ => net.engine(0).destroy_qp(now, end.qp, end.tag),
        }
    }
    let start = net.now();
    net.wait(*last).ok().unwrap();
    assert!(net.now() - start < ms(4));
}

#[test]
fn a_long_wait_in_a_line_that_moves_is_not_a_timeout() {
    let mut net = fabric(2, 1, |profile| {
        (profile.limits.qp_timeout, profile.limits.min_qp_timeout) = (ms(8), ms(8));
    });
    let (senders, _) = busy(&mut net, 200, 1);
    net.run_for(ms(60));
    assert_eq!(failed(&net, &senders), []);
}

#[test]
fn the_echoes_of_idle_queue_pairs_do_not_grow_with_their_number() {
    let echoes = [500, 2000].map(|count| {
        let mut net = fabric(2, 1, |_| {});
        let (ours, _) = idle(&mut net, count);
        net.run_for(10 * SECOND);
        assert_eq!(failed(&net, &ours), []);
        counters(&mut net).echoes_sent
    });
    assert!(echoes[0] > 0 && echoes[1] <= echoes[0] * 11 / 10, "{echoes:?}");
}

#[test]
fn all_resting_queue_pairs_fail_with_their_peer_device() {
    let mut net = fabric(2, 1, |_| {});
    let (ours, _) = idle(&mut net, 1000);
    net.run_for(3 * SECOND);
    net.each_plane(|plane| plane.loss = 1.0);
    net.run_for(4 * SECOND);
    assert_eq!(failed(&net, &ours), []);
    net.run_for(4 * SECOND);
    assert_eq!(failed(&net, &ours).len(), ours.len());
    let fatal = net.events(0).into_iter().filter(|event| matches!(event, Event::QpFatal { .. }));
    assert_eq!(fatal.count(), ours.len());
}

#[test]
fn a_resting_queue_pair_learns_in_its_turn_that_its_counterpart_is_gone() {
    let mut net = fabric(2, 1, |_| {});
    let (ours, theirs) = idle(&mut net, 300);
    net.run_for(SECOND);
    let now = net.now();
    net.engine(1).destroy_qp(now, theirs[7].qp, theirs[7].tag);
    // This one's echoes go unanswered, which must not be held against the others.
    let deaf = theirs[200].qp;
    net.filter(move |sent| match sent.host == 1 && sent.header.src_qp == deaf {
        true => Action::Drop,
        false => Action::Pass,
    });
    net.run_for(20 * SECOND);
    assert_eq!(failed(&net, &ours), [7, 200]);
}

#[test]
fn every_resting_queue_pair_gets_its_turn_to_ask() {
    // An order that passes some over can come round to the same ones for ever, at a count like this.
    let mut net = fabric(2, 1, |_| {});
    let (ours, _) = idle(&mut net, 254);
    net.run_for(10 * SECOND);
    assert_eq!(ours.iter().filter(|&&end| net.stats(end).counters.echoes_sent == 0).count(), 0);
}

#[test]
fn a_read_does_not_time_out_while_its_response_waits_in_line() {
    let mut net = fabric(2, 1, |profile| {
        (profile.limits.qp_timeout, profile.limits.min_qp_timeout) = (ms(16), ms(16));
    });
    busy(&mut net, 200, 1);
    let (responder, reader) = net.connect(0, 1);
    let source = sink(&mut net, responder);
    net.post_send(reader, SendWr::read(0, bytes::BytesMut::zeroed(128 << 10), source));
    net.wait(reader).ok().unwrap();
}

#[test]
fn one_finding_that_a_plane_is_dead_moves_every_queue_pair() {
    let mut net = fabric(2, 2, |_| {});
    let (waiting, _) = idle(&mut net, 50);
    let (first, _) = busy(&mut net, 2, 64);
    net.planes[1].loss = 1.0;
    net.run_for(ms(60));
    let before = counters(&mut net).echoes_sent;
    net.record();
    let (later, _) = busy(&mut net, 50, 1);
    net.run_for(ms(200));
    assert!(net.log.iter().all(|sent| sent.data().is_none() || sent.route.port == 0));
    assert!(counters(&mut net).echoes_sent - before <= 11, "one of them probes for all");
    for end in [first, waiting, later].concat() {
        assert_eq!(net.stats(end).pairs[1].state, PairState::Silent);
    }
}
