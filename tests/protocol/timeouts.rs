//! Round-trip times and the retransmission timer (4.5, 4.8).

use std::time::Duration;

use metaroce_tests::{ms, us};

use crate::controller::record_signals;
use crate::scripted::{Script, fsns, meth, start_with};

#[test]
fn the_timeout_follows_its_formula_within_its_bounds() {
    // One sample of 20 µs gives a deviation of 10 µs, and so 60 µs.
    for (min_rto, max_rto, offset, expected) in [
        (us(10), ms(100), us(0), us(60)),
        (us(10), ms(100), us(7), us(67)),
        (ms(5), ms(100), us(7), ms(5)),
        (us(10), ms(1), ms(9), ms(1)),
        (us(10), ms(100), ms(900), ms(100)),
    ] {
        let mut s = Script::new(|profile| {
            let rules = &mut profile.recovery;
            (rules.min_rto, rules.max_rto, rules.rto_offset) = (min_rto, max_rto, offset);
        });
        s.post(1);
        s.wait(us(20));
        s.ack(0, 0, &[]);
        s.post(1);
        assert_eq!(s.wait_for_timer().0, expected);
    }
}

#[test]
fn the_timeout_can_be_as_short_as_10_us() {
    let mut s = Script::new(|profile| profile.recovery.min_rto = us(10));
    s.post(1);
    s.wait(us(1));
    s.ack(0, 0, &[]);
    s.post(1);
    assert_eq!(s.wait_for_timer().0, us(10));
}

#[test]
fn a_timeout_resends_its_burst_whatever_the_window() {
    for (burst, expected) in [(1, 1), (6, 6), (256, 12)] {
        let mut s = Script::new(|profile| {
            (profile.recovery.rto_burst, profile.congestion.beta) = (burst, 1.0);
        });
        let port = s.post(16)[0].from.port();
        s.ack_marked(0, 3, 15);
        assert_eq!(s.fwnds(), [1]);
        let (_, again) = s.wait_for_timer();
        assert_eq!(fsns(&again), Vec::from_iter(4..4 + expected));
        assert!(again.iter().all(|sent| sent.from.port() != port && meth(sent).1.una.0 == 4));
    }
}

#[test]
fn timeouts_change_the_entropy_and_then_back_off() {
    let mut s = Script::new(|profile| {
        (profile.recovery.linear_timeouts, profile.recovery.max_rto) = (2, ms(6));
        profile.failover.retries_before_entropy_change = 1;
    });
    let mut port = s.post(1)[0].from.port();
    for (gap, changes) in [(1, false), (1, true), (1, false), (2, true), (4, false), (6, true)] {
        let (waited, sent) = s.wait_for_timer();
        let before = std::mem::replace(&mut port, sent[0].from.port());
        assert_eq!((waited, port != before), (ms(gap), changes));
    }
    assert_eq!((s.counters().timeouts, s.counters().entropy_changes), (6, 3));
}

#[test]
fn each_flow_has_one_timer_which_sending_restarts() {
    let mut s = Script::new(|profile| {
        start_with(profile, 2, 2);
        profile.recovery.default_rtt = us(300);
    });
    s.post(1);
    s.wait(us(100));
    s.post(2);
    s.wait(us(100));
    s.post(1);
    for (flow, gap) in [(0, us(900)), (1, us(100))] {
        let (waited, sent) = s.wait_for_timer();
        assert_eq!((waited, fsns(&sent)), (gap, vec![0, 1]));
        assert!(sent.iter().all(|sent| meth(sent).0 == flow));
    }
}

#[test]
fn an_ack_only_brings_the_timeout_forward() {
    // The guess of 1 ms gives a timeout of 3 ms, and a first sample gives three times itself.
    for (sample, expected) in [(us(500), us(1500)), (us(2000), us(3000))] {
        let mut s = Script::new(|profile| profile.recovery.default_rtt = ms(1));
        s.post(2);
        s.wait(sample);
        s.ack(0, 0, &[]);
        assert_eq!(sample + s.wait_for_timer().0, expected);
    }
}

#[test]
fn each_flow_and_the_queue_pair_smooth_their_own_rtt() {
    let mut s = Script::new(|profile| {
        start_with(profile, 2, 2);
        (profile.recovery.alpha_qp, profile.recovery.alpha_flow) = (0.25, 0.5);
    });
    let seen = record_signals(&mut s);
    s.post(100);
    for (gap, flow, fsn) in [(16, 0, 0), (32, 1, 0), (48, 0, 1)] {
        s.wait(us(gap));
        s.ack(flow, fsn, &[]);
    }
    // The samples were 16 and 96 µs on flow 0, and 48 µs between them on flow 1.
    let (signals, flows) = seen.lock().unwrap().pop().unwrap();
    assert_eq!((signals.srtt, signals.mdev), (us(42), Duration::from_nanos(28_500)));
    assert_eq!((flows[0].srtt, flows[0].mdev), (Some(us(56)), Some(us(26))));
    assert_eq!((flows[1].srtt, flows[1].mdev), (Some(us(48)), Some(us(24))));
    let buckets: Vec<_> = s.counters().rtt.buckets().filter(|(_, count)| *count > 0).collect();
    assert_eq!(buckets, [(us(32), 1), (us(64), 1), (us(128), 1)]);
}
