//! The baseline algorithm (6.1.2) and the activation of flows (7.4).

use metaroce::profile::SackMode;
use metaroce::wire::{Ack, AckStatus, Backoff, Bits256, DataOp, Reth};
use metaroce_tests::{ms, us};

use crate::load::{fabric, stream};
use crate::scripted::{MTU, NONE, RTT, Script, fsns, meth, resent, start_with};

#[test]
fn a_clean_window_adds_epsilon() {
    for epsilon in [1, 4] {
        let mut s = Script::new(|profile| profile.congestion.epsilon = epsilon.into());
        s.post(1000);
        s.rounds(10, 0);
        let gained = s.stats().qwnd - 16;
        assert!((9 * epsilon..=10 * epsilon).contains(&gained), "{gained} with ε = {epsilon}");
    }
}

#[test]
fn an_unfilled_window_does_not_grow() {
    let mut s = Script::new(|_| {});
    s.post(17);
    s.rounds(2, 0);
    let qwnd = s.stats().qwnd;
    for _ in 0..20 {
        s.post(8);
        s.rounds(1, 0);
    }
    assert_eq!(s.stats().qwnd, qwnd);
}

#[test]
fn a_window_catches_up_with_fast_start_unless_it_was_cut() {
    for (catch_up, marks, expected) in [(true, 0, 64..=68), (true, 1, 8..=16), (false, 0, 8..=16)] {
        let mut s = Script::new(|profile| {
            (profile.congestion.initial_window, profile.congestion.catch_up) = (64, catch_up);
        });
        // Fast start ends for want of an ack, with eight packets sent.
        s.post(8);
        s.wait(2 * RTT);
        s.post(1000);
        s.ack_next(|ack| ack.cnp = marks);
        s.rounds(5, 0);
        assert!(expected.contains(&s.stats().qwnd), "{catch_up} {marks}: {}", s.stats().qwnd);
    }
}

#[test]
fn a_window_below_epsilon_doubles() {
    let mut s = Script::new(|profile| {
        start_with(profile, 1, 4);
        profile.congestion.epsilon = 100.0;
    });
    s.post(1000);
    s.rounds(1, 0);
    let qwnd = s.stats().qwnd;
    s.rounds(3, 0);
    assert_eq!(s.stats().qwnd, 8 * qwnd);
}

#[test]
fn a_flow_grows_to_fwnd_max_and_no_further() {
    for fwnd_max in [64, 128, 256] {
        let mut s = Script::new(|profile| {
            (profile.congestion.epsilon, profile.congestion.fwnd_max) = (100.0, fwnd_max);
        });
        s.post(4000);
        s.rounds(10, 0);
        assert_eq!((s.fwnds(), s.unanswered.len()), (vec![fwnd_max], fwnd_max.into()));
    }
}

#[test]
fn marks_and_losses_shrink_the_flow_that_met_them() {
    for (beta, lambda, after_marks, after_losses) in [(0.5, 1.0, 12, 12), (0.25, 0.5, 14, 14)] {
        let mut s = Script::new(|profile| {
            start_with(profile, 2, 16);
            (profile.congestion.beta, profile.congestion.lambda) = (beta, lambda);
        });
        s.post(100);
        s.wait(RTT);
        s.ack_marked(1, 7, 8);
        assert_eq!(s.fwnds(), [16, after_marks]);
        assert_eq!(resent(&s.ack(0, NONE, &Vec::from_iter(4..12))), [0, 1, 2, 3]);
        assert_eq!(s.fwnds(), [after_losses, after_marks]);
        assert_eq!(s.stats().qwnd, u32::from(after_losses + after_marks));
    }
}

#[test]
fn a_loss_that_a_timeout_finds_costs_lambda_too() {
    for (lambda, fwnd) in [(1.0, 8), (0.25, 14)] {
        let mut s = Script::new(|profile| profile.congestion.lambda = lambda);
        s.post(100);
        assert_eq!(resent(&s.wait_for_timer().1).len(), 8);
        assert_eq!(s.fwnds(), [fwnd]);
    }
}

#[test]
fn a_refused_packet_beyond_a_gap_frees_its_window_too() {
    let mut s = Script::new(|profile| {
        start_with(profile, 1, 4);
        profile.recovery.sack = SackMode::Off;
    });
    // The peer refuses a send, while the response to its read has more to send.
    let rkey = s.net.region(s.end, &[0; 8 * MTU]).rkey;
    s.post(1);
    s.post(1);
    let op = DataOp::Read(Reth { addr: 0, rkey, len: 8 * MTU as u32 });
    s.arrive(&s.packet(0, |data| data.op = op), &[], false);
    s.wait(RTT);
    assert_eq!(s.stats().flows[0].in_flight, 4);
    let second = s.sack(0, NONE, &[1]);
    let (status, refused) = (AckStatus::Brnr(Backoff::MAX), second.delivered);
    let sent = s.reply(0, Ack { status, refused, delivered: Bits256::EMPTY, ..second });
    assert_eq!((fsns(&sent), s.fwnds()), (vec![4], vec![4]));
}

#[test]
fn a_flow_is_deactivated_unless_qwnd_min_needs_it() {
    let mut s = Script::new(|profile| {
        start_with(profile, 2, 4);
        (profile.congestion.beta, profile.congestion.qwnd_min) = (1.0, 2);
    });
    s.post(100);
    s.wait(RTT);
    assert!(s.ack_marked(1, 3, 4).is_empty());
    assert_eq!((s.fwnds(), s.counters().qwnd_min_hits), (vec![4, 0], 0));
    let flows: Vec<_> = s.ack_marked(0, 3, 4).iter().map(|sent| meth(sent).0).collect();
    assert_eq!((s.fwnds(), flows), (vec![2, 0], vec![0, 0]));
    assert!(s.counters().qwnd_min_hits > 0);
}

#[test]
fn a_flow_keeps_its_last_packet_of_window_if_qwnd_is_at_its_minimum() {
    for by_marks in [true, false] {
        let mut s = Script::new(|profile| {
            start_with(profile, 2, 4);
            (profile.congestion.beta, profile.congestion.qwnd_min) = (1.0, 5);
        });
        s.post(100);
        s.wait(RTT);
        if by_marks {
            s.ack_marked(1, 3, 4);
        } else {
            s.ack(0, 3, &[]);
            assert_eq!(resent(&s.wait_for_timer().1), [0, 1, 2, 3]);
        }
        assert_eq!(s.fwnds(), [4, 1]);
    }
}

#[test]
fn a_slow_flow_leaves_growth_to_the_others() {
    for skip in [true, false] {
        let mut net = fabric(2, 2, |profile| {
            start_with(profile, 2, 8);
            (profile.congestion.skip_slow_flows, profile.congestion.epsilon) = (skip, 2.0);
            profile.rate.obey_hints = false;
        });
        net.each_plane(|plane| (plane.gbps, plane.delay) = (400.0, us(50)));
        net.planes[1].delay = us(100);
        let (a, _) = stream(&mut net, 0, 1);
        net.run_for(ms(4));
        let flows = net.stats(a).flows;
        let fwnd = |plane| flows.iter().find(|flow| flow.pair == plane).unwrap().fwnd;
        assert!(fwnd(0) > 8 && (fwnd(1) <= 8) == skip, "{flows:?}");
    }
}

#[test]
fn the_lowest_idle_flow_gets_all_growth_up_to_the_burst() {
    let mut s = Script::new(|profile| {
        start_with(profile, 1, 4);
        (profile.flows.transmit, profile.flows.average_window) = (4, 4);
    });
    s.post(1000);
    let mut history = Vec::new();
    while s.stats().qwnd < 21 {
        s.ack_next(|_| {});
        history.push(s.fwnds());
    }
    history.dedup();
    // A second flow is due above twice the average window, and each later one at once.
    let alone = (4..=9).map(|fwnd| vec![fwnd]);
    let joined = (0..12).map(|n| [vec![9], vec![4; n / 4], vec![n as u16 % 4 + 1]].concat());
    assert_eq!(history, Vec::from_iter(alone.chain(joined)));
}
