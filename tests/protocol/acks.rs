//! When acks are asked for and sent, what they hold, and which are believed (4.2, 8.5).

use metaroce::profile::Profile;
use metaroce::proto::SendWr;
use metaroce::wire::{
    Ack, AckStatus, AtomicEth, Backoff, Body, DataOp, Fsn, Msn, PortSet, Reth, Timestamp, encode,
    mcrc,
};
use metaroce_tests::{Net, Sent, Setup, ms, us};

use crate::scripted::{MTU, NONE, RTT, Script, meth, start_with};

/// The places in `sent` of the packets that ask for an ack.
fn asking(sent: &[Sent]) -> Vec<usize> {
    (0..sent.len()).filter(|&place| meth(&sent[place]).1.ack_request).collect()
}

#[test]
fn the_request_bit_marks_first_last_and_short_packets() {
    let script = || {
        Script::new(|profile| {
            start_with(profile, 2, 12);
            profile.flows.train = 8;
        })
    };
    // Each flow's first packet, the end of its first train, and the end of its window.
    assert_eq!(asking(&script().post(100)), [0, 7, 11, 12, 19, 23]);
    assert_eq!(asking(&script().post(5)), [0, 4]);

    let mut s = script();
    for _ in 0..5 {
        s.net.post_send(s.end, SendWr::send(0, vec![0; MTU - 4]));
    }
    assert_eq!(asking(&s.sent()), [0, 1, 2, 3, 4]);
}

#[test]
fn a_small_window_asks_on_every_packet() {
    for (small_window, expected) in [(7, &[0, 1, 2, 3, 4, 5][..]), (6, &[5])] {
        let mut s = Script::new(|profile| {
            start_with(profile, 1, 6);
            (profile.flows.train, profile.recovery.small_window) = (8, small_window);
        });
        s.post(100);
        s.wait(RTT);
        assert_eq!(asking(&s.ack(0, 5, &[])), expected);
    }
}

#[test]
fn a_request_or_the_end_of_a_message_is_answered_at_once() {
    let mut s = Script::receiving(|_| {});
    assert_eq!(s.data(0, |_| {}), None);
    let ack = s.data(1, |data| data.meth.ack_request = true).unwrap();
    assert_eq!((ack.status, ack.cumulative, ack.max), (AckStatus::InOrder, Fsn(1), Fsn(1)));
    assert_eq!(ack.cdmsn, Msn(u16::MAX));
    let ack = s.data(2, |data| data.op = DataOp::SendLast).unwrap();
    assert_eq!((ack.cumulative, ack.cdmsn), (Fsn(2), Msn(0)));
}

#[test]
fn the_end_of_any_message_is_answered_unasked_within_2_us_in_every_preset() {
    type LastPacket = (fn(Reth) -> DataOp, &'static [u8]);
    let ends: [LastPacket; 5] = [
        (|_| DataOp::SendLast, b"8 bytes!"),
        (DataOp::Write, b"8 bytes!"),
        (|reth| DataOp::WriteImmPresent(reth, 0), b"8 bytes!"),
        (DataOp::Read, b""),
        (|reth| DataOp::FetchAdd(AtomicEth { rkey: reth.rkey, ..AtomicEth::default() }), b""),
    ];
    let presets = [
        Profile::local,
        Profile::long_distance,
        Profile::hardware,
        Profile::hardware_long_distance,
    ];
    // The ack of a small message may wait for a reply, but only so long.
    for ack_delay in presets.map(|preset| preset().recovery.ack_delay) {
        for (end, payload) in ends {
            let mut s = Script::receiving(|profile| profile.recovery.ack_delay = ack_delay);
            let op = end(Reth { addr: 0, rkey: s.net.region(s.end, &[0; 8]).rkey, len: 8 });
            s.arrive(&s.packet(0, |data| data.op = op), payload, false);
            let acked = s.wait(us(2)).iter().find_map(Sent::ack).map(|ack| ack.cumulative);
            assert_eq!(acked, Some(Fsn(0)), "{op:?} with {ack_delay:?}");
        }
    }
}

#[test]
fn a_gap_is_reported_at_once_with_the_latest_timestamp() {
    let mut s = Script::receiving(|_| {});
    let mut arrive = |fsn| {
        let ack = s.data(fsn, |_| {}).unwrap();
        assert_eq!(ack.echo, Timestamp(fsn.into()));
        (u8::from(ack.status), ack.cumulative.0, ack.max.0, ack.delivered.iter().collect())
    };
    assert_eq!(arrive(1), (1, NONE, 1, vec![1]));
    assert_eq!(arrive(255), (1, NONE, 255, vec![1, 255]));
    assert_eq!(arrive(0), (1, 1, 255, vec![253]));
    assert_eq!((s.counters().acks_sent, s.counters().sacks_sent), (3, 3));
}

#[test]
fn a_packet_outside_the_window_gets_the_state_restated() {
    let mut s = Script::receiving(|_| {});
    (0..3).for_each(|fsn| assert_eq!(s.data(fsn, |_| {}), None));
    for fsn in [1, 259, 400, 40_000] {
        let ack = s.data(fsn, |data| data.meth.una = Fsn(fsn.min(3))).unwrap();
        assert_eq!((ack.status, ack.cumulative, ack.max), (AckStatus::InOrder, Fsn(2), Fsn(2)));
    }
    let counters = s.counters();
    assert_eq!((counters.dropped_duplicate, counters.dropped_out_of_window), (2, 2));
    assert_eq!(counters.packets_received, 3);
}

#[test]
fn marks_are_reported_by_the_fifteenth_and_only_once() {
    let mut s = Script::receiving(|_| {});
    for fsn in 0..40 {
        s.arrive(&s.packet(fsn, |data| data.meth.ack_request = fsn == 39), &[0; MTU], true);
    }
    let counts: Vec<_> = s.sent().iter().map(|sent| sent.ack().unwrap().cnp).collect();
    assert_eq!(counts, [15, 15, 10]);
    assert_eq!(s.data(40, |data| data.meth.ack_request = true).unwrap().cnp, 0);
    assert_eq!((s.counters().acks_sent, s.counters().acks_sent_with_cnp), (4, 3));
}

#[test]
fn acks_have_their_own_class_and_go_to_the_listening_port() {
    let mut setup = Setup::default();
    (setup.profile.packets.data_dscp, setup.profile.packets.ack_dscp) = (24, 46);
    let mut net = Net::new(setup);
    net.record();
    crate::load::stream(&mut net, 0, 1);
    net.run_for(ms(1));
    assert!(net.log.iter().any(|sent| sent.ack().is_some()));
    for sent in &net.log {
        let tos = if sent.data().is_some() { 24 << 2 | 0b10 } else { 46 << 2 };
        assert_eq!((sent.route.tos, sent.route.to), (tos, Net::addr(1 - sent.host, 0)));
    }
}

#[test]
fn the_cumulative_fsn_applies_whatever_vectors_follow() {
    const STATUS: usize = 18;
    let brnr = AckStatus::Brnr(Backoff::MAX);
    for (status, vectors, in_flight) in [
        (AckStatus::InOrder, vec![0xff; 64], 12),
        (AckStatus::OutOfOrder, vec![], 12),
        (AckStatus::OutOfOrder, vec![0, 0, 0, 0b11], 10),
        (brnr, vec![], 12),
        (brnr, vec![0xff; 8], 12),
        (brnr, [&[0, 0, 0, 0b11][..], &[0; 28]].concat(), 10),
    ] {
        let mut s = Script::new(|_| {});
        s.post(16);
        let max = Fsn(if in_flight == 10 { 5 } else { 3 });
        let mut bytes = encode(&s.header(0, Body::Ack(Ack { max, ..s.sack(0, 3, &[]) })), &[]);
        bytes.truncate(bytes.len() - 4);
        bytes[STATUS] = status.into();
        bytes.extend(vectors);
        bytes.extend(mcrc(&bytes));
        s.net.inject_bytes(1, 0, &bytes);
        assert_eq!(s.stats().flows[0].in_flight, in_flight, "{status:?}");
        assert_eq!(s.counters().brnr_bits_received, 0);
    }
}

#[test]
fn no_field_of_a_discarded_ack_is_applied() {
    let mut s = Script::on_planes(2, |profile| {
        start_with(profile, 2, 8);
        (profile.recovery.max_ack_age, profile.recovery.ack_age_floor) = (10, us(0));
    });
    s.post(16);
    s.wait(us(20));
    s.ack(0, 2, &[]);
    // Ten times the RTT and its deviation.
    let oldest = s.net.now().as_nanos() as u32 - 10 * (20_000 + 10_000);
    for (counter, cumulative, max, echo) in [
        ("dropped_ack_stale", 1, 2, oldest),
        ("dropped_ack_cumulative_unsent", 8, 8, oldest),
        ("dropped_ack_max_unsent", 4, 8, oldest),
        ("dropped_ack_inverted", 6, 5, oldest),
        ("dropped_ack_too_old", 7, 7, oldest - 1),
    ] {
        let (cumulative, max, echo) = (Fsn(cumulative), Fsn(max), Timestamp(echo));
        let loud = Ack { cnp: 15, rate_gbps: 1, active_ports: PortSet(1), ..Ack::default() };
        let header = s.header(0, Body::Ack(Ack { cumulative, max, echo, ..loud }));
        s.expect_drop(counter, |s| s.arrive(&header, &[], false));
    }
    s.reply(0, Ack { echo: Timestamp(oldest), ..s.sack(0, 7, &[]) });
    assert_eq!(s.stats().flows[0].in_flight, 0);
}

#[test]
fn an_ack_is_too_old_after_twice_the_longest_timeout_but_never_within_the_floor() {
    // MaxAckAge alone would allow 64 times the RTT and its deviation, which is 9.6 ms.
    for (floor, oldest) in [(us(0), ms(2)), (ms(30), ms(30))] {
        let mut s = Script::new(|profile| {
            (profile.recovery.max_rto, profile.recovery.ack_age_floor) = (ms(1), floor);
        });
        s.post(2);
        s.wait(us(100));
        s.ack(0, 0, &[]);
        let late = s.sack(0, 1, &[]);
        s.wait(oldest - us(100));
        let older = s.header(0, Body::Ack(Ack { echo: Timestamp(late.echo.0 - 1), ..late }));
        s.expect_drop("dropped_ack_too_old", |s| s.arrive(&older, &[], false));
        s.reply(0, late);
        assert!(s.net.poll(s.end).unwrap().ok().is_ok());
    }
}

#[test]
fn the_cdmsn_completes_nothing() {
    let mut s = Script::new(|_| {});
    s.post(2);
    s.reply(0, Ack { cdmsn: Msn(9), ..s.sack(0, 0, &[]) });
    assert!(s.net.poll(s.end).is_none());
    s.reply(0, Ack { cdmsn: Msn(u16::MAX), ..s.sack(0, 1, &[]) });
    assert!(s.net.poll(s.end).unwrap().ok().is_ok());
}

#[test]
fn the_acks_of_queue_pairs_share_a_train_if_they_go_to_one_peer() {
    for coalesces in [true, false] {
        let mut net = Net::new(Setup { hosts: 3, coalesces, ..Setup::default() });
        let ends = [1, 2, 1, 2, 1].map(|host| net.connect(host, 0));
        // All the writes wait in the socket, and are taken as one batch.
        net.stop(0, ms(1) / 4);
        for (a, b) in ends {
            let sink = crate::load::sink(&mut net, b);
            net.post_send(a, SendWr::write(0, b"hello", sink));
        }
        net.record();
        ends.iter().for_each(|&(a, _)| assert!(net.wait(a).ok().is_ok()));
        let acks = Vec::from_iter(net.log.iter().filter(|sent| sent.ack().is_some()));
        let mut trains = Vec::from_iter(acks.chunk_by(|a, b| a.train == b.train).map(<[_]>::len));
        trains.sort_unstable();
        assert_eq!(trains, if coalesces { &[2, 3][..] } else { &[1; 5] });
    }
}
