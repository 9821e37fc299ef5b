//! Dead peers, wrapping numbers, and round trips that change.

use std::time::Duration;

use metaroce::profile::Algorithm;
use metaroce::proto::{QpState, RecvWr, SendWr, Time, WcStatus};
use metaroce::wire::{Body, Mtu};
use metaroce_tests::{Net, Setup, ms, pattern, us};

use crate::load::{GBPS, fabric, goodputs, stream};
use crate::scripted::{RTT, Script, start_with};

#[test]
fn work_fails_when_the_peer_is_gone() {
    let unit = Duration::from_nanos(4096);
    for (timeout, retry_cnt, expected) in [
        (0, 7, ms(700)),
        (20, 0, unit * (1 << 20)),
        (22, 0, unit * (1 << 22)),
        (15, 3, unit * (4 << 15)),
        (1, 0, ms(300)),
    ] {
        let mut net = fabric(2, 2, |profile| {
            (profile.limits.qp_timeout, profile.limits.min_qp_timeout) = (ms(700), ms(300));
        });
        let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
        net.join(a, b, |_, rts| (rts.timeout, rts.retry_cnt) = (timeout, retry_cnt));
        net.each_plane(|plane| plane.loss = 1.0);
        let mut posted = 0;
        while net.stats(a).state == QpState::Rts {
            assert!(net.now() - Time::ZERO <= expected, "it outlived {expected:?}");
            net.post_send(a, SendWr::send(posted, b"anyone?"));
            posted += 1;
            net.run_for(expected / 64);
        }
        assert!(net.now() - Time::ZERO >= expected);
        let statuses: Vec<_> = net.completions(a).iter().map(|wc| wc.status).collect();
        assert_eq!((statuses[0], statuses.len()), (WcStatus::RetryExcErr, posted as usize));
        assert!(statuses[1..].iter().all(|&status| status == WcStatus::WrFlushErr));
        let counters = net.stats(a).counters;
        assert!(counters.entropy_changes > 0 && counters.port_changes > 0);
        net.run_for(expected);
        assert!(net.is_idle());
    }
}

#[test]
fn a_peer_that_is_gone_puts_every_queue_of_every_tag_in_error() {
    let mut net = fabric(2, 1, |_| {});
    let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
    let idle = net.create_tag(a, 1, |_| {});
    net.join(a, b, |_, _| {});
    net.each_plane(|plane| plane.loss = 1.0);
    net.post_recv(idle, RecvWr::new(0, vec![0; 8]));
    net.post_send(a, SendWr::send(1, b"anyone?"));
    assert_eq!((net.wait(a).status, net.stats(a).state), (WcStatus::RetryExcErr, QpState::Error));
    assert!(net.poll(idle).unwrap().ok().is_err());
    net.post_send(idle, SendWr::send(2, b"anyone?"));
    assert_eq!(net.wait(idle).status, WcStatus::WrFlushErr);
}

/// Sends `messages` of 1 MiB through some loss, and checks them and the RTT that was measured.
fn transfer(setup: Setup, messages: u64) -> Net {
    let mut net = Net::new(setup);
    net.planes[0].loss = 0.01;
    let (a, b) = net.connect(0, 1);
    for id in 0..messages {
        let message = pattern(id, 1 << 20);
        net.post_recv(b, RecvWr::new(id, vec![0; 1 << 20]));
        net.post_send(a, SendWr::send(id, message.clone()));
        assert!(net.wait(b).data() == Some(&message[..]));
        net.wait(a).ok().unwrap();
    }
    let stats = net.stats(a);
    assert!(stats.min_rtt.unwrap() >= us(20) && stats.srtt.unwrap() < ms(1), "{stats:?}");
    assert_eq!(stats.counters.dropped_ack_too_old, 0);
    net
}

#[test]
fn a_transfer_goes_on_when_the_timestamp_wraps_or_reads_zero() {
    for nanos in [0, (1 << 32) - 100_000, (1 << 32) - 1, 1 << 32, 7 << 32] {
        transfer(Setup { start: Time::from_nanos(nanos), ..Setup::default() }, 2);
    }
}

#[test]
fn a_transfer_goes_on_when_the_fsn_wraps() {
    let mut setup = Setup { mtu: Mtu::Mtu256, ..Setup::default() };
    setup.profile.flows.transmit = 1;
    assert!(transfer(setup, 17).engine(1).stats().counters.packets_received > 1 << 16);
}

#[test]
fn packets_from_before_an_fsn_wrap_change_nothing() {
    let mut s = Script::new(|profile| {
        start_with(profile, 1, 64);
        profile.flows.train = 64;
    });
    s.post(64);
    let old = s.header(0, Body::Ack(s.sack(0, 63, &[])));
    for last in (63..=u16::MAX).step_by(64) {
        s.wait(RTT);
        s.ack(0, last, &[]);
        s.net.poll(s.end).unwrap();
        s.post(64);
    }
    // It is well within the floor on ack age, and names exactly what is in flight.
    s.expect_drop("dropped_ack_too_old", |s| s.arrive(&old, &[], false));
}

#[test]
fn throughput_recovers_after_the_rtt_jumps_a_hundredfold() {
    for algorithm in [Algorithm::Baseline, Algorithm::Delay] {
        let mut net = fabric(2, 1, |profile| {
            (profile.congestion.algorithm, profile.congestion.target_delay) = (algorithm, ms(5));
        });
        net.planes[0].gbps = 0.25;
        net.planes[0].delay = us(100);
        let (_, b) = stream(&mut net, 0, 1);
        net.run_for(ms(50));
        net.planes[0].delay = ms(10);
        assert!(goodputs(&mut net, &[b], ms(200))[0] > 0.0);
        net.run_for(ms(5000));
        let gbps = goodputs(&mut net, &[b], ms(500))[0];
        assert!(gbps > 0.15, "{algorithm:?} is left with {gbps} Gbit/s");
    }
}

#[test]
fn throughput_recovers_after_a_process_stops_for_a_second() {
    for host in [0, 1] {
        let mut net = fabric(2, 2, |_| {});
        let (a, b) = stream(&mut net, 0, 1);
        net.run_for(ms(5));
        net.stop(host, ms(1000));
        net.run_for(ms(1050));
        let gbps = goodputs(&mut net, &[b], ms(10))[0];
        assert!(gbps > 1.5 * f64::from(GBPS), "{gbps} Gbit/s after host {host} stopped");
        assert_eq!(net.stats(a).state, QpState::Rts);
    }
}

#[test]
fn a_stalled_peer_costs_no_retransmission() {
    for (grace, expect_any) in [(ms(100), false), (ms(0), true)] {
        let mut net = fabric(2, 4, |profile| profile.recovery.stall_grace = grace);
        let (a, b) = stream(&mut net, 0, 1);
        net.run_for(ms(10));
        net.stop(1, ms(60));
        net.run_for(ms(70));
        assert!(goodputs(&mut net, &[b], ms(10))[0] > f64::from(GBPS));
        assert_eq!(net.stats(a).counters.retransmits > 0, expect_any, "with {grace:?}");
    }
}
