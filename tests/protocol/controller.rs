//! Programmable congestion control (6.2).

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metaroce::proto::{Controller, Controls, FlowSignals, Signals, Tally};
use metaroce::wire::{Ack, FlowId};
use metaroce_tests::us;

use crate::scripted::{NONE, RTT, Script, start_with};

struct Closure<F>(F);

impl<F> fmt::Debug for Closure<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Closure")
    }
}

impl<F: FnMut(&Signals<'_>, &mut Controls<'_>) + Send> Controller for Closure<F> {
    fn evaluate(&mut self, signals: &Signals<'_>, controls: &mut Controls<'_>) {
        self.0(signals, controls);
    }
}

fn control(s: &mut Script, f: impl FnMut(&Signals<'_>, &mut Controls<'_>) + Send + 'static) {
    s.net.engine(0).set_controller(s.end.qp, Box::new(Closure(f))).unwrap();
}

/// The signals of a queue pair that outlive an evaluation.
#[derive(Debug)]
pub(crate) struct Seen {
    pub srtt: Duration,
    pub mdev: Duration,
    min_rtt: Duration,
    elapsed: Duration,
    /// QWND with its fraction, its cap, and the packets in flight.
    window: (f64, u32, u32),
    target_gbps: u16,
    unsent: u64,
    tally: Tally,
}

type Evaluation = (Seen, Vec<FlowSignals>);

pub(crate) fn record_signals(s: &mut Script) -> Arc<Mutex<Vec<Evaluation>>> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let shared = log.clone();
    control(s, move |signals, _| {
        let &Signals { srtt, mdev, min_rtt, elapsed, target_gbps, unsent, tally, .. } = signals;
        let qwnd = f64::from(signals.qwnd) + signals.qwnd_fraction;
        let window = (qwnd, signals.qwnd_max, signals.in_flight);
        let seen = Seen { srtt, mdev, min_rtt, elapsed, window, target_gbps, unsent, tally };
        shared.lock().unwrap().push((seen, signals.flows.to_vec()));
    });
    log
}

#[test]
fn signals_describe_the_time_since_the_last_evaluation() {
    let counts =
        |tally: Tally| [tally.delivered, tally.marked, tally.retransmitted, tally.timed_out];
    let mut s = Script::new(|profile| {
        start_with(profile, 2, 8);
        profile.recovery.rto_burst = 1;
    });
    let log = record_signals(&mut s);
    s.post(100);
    s.wait(RTT);
    s.reply(0, Ack { cnp: 3, rate_gbps: 5, ..s.sack(0, 2, &[]) });
    let (first, flows) = log.lock().unwrap().pop().unwrap();
    assert_eq!((first.srtt, first.mdev, first.min_rtt), (RTT, RTT / 2, RTT));
    assert_eq!((first.window, first.target_gbps, first.unsent), ((14.5, 50, 13), 5, 84));
    assert_eq!((first.elapsed, counts(first.tally)), (us(0), [3, 3, 0, 0]));
    let windows: Vec<_> = flows.iter().map(|flow| (flow.fwnd, flow.in_flight)).collect();
    assert_eq!(windows, [(6, 5), (8, 8)]);
    assert_eq!([counts(flows[0].tally), counts(flows[1].tally)], [[3, 3, 0, 0], [0; 4]]);

    // Within the same round trip flow 1 repairs a gap. Then both flows time out.
    s.ack(1, NONE, &[1, 2]);
    assert!(log.lock().unwrap().is_empty());
    s.wait(us(1050));
    s.ack(0, 3, &[]);
    let (second, flows) = log.lock().unwrap().pop().unwrap();
    assert_eq!((second.elapsed, counts(second.tally)), (us(1050), [3, 0, 3, 2]));
    // That ack answered a retransmission of 50 µs ago.
    assert_eq!((second.min_rtt, second.srtt), (us(50), RTT - (RTT - us(50)) / 8));
    assert_eq!([counts(flows[0].tally), counts(flows[1].tally)], [[1, 0, 1, 1], [2, 0, 2, 1]]);
}

#[test]
fn a_controller_keeps_its_own_state_for_one_queue_pair_and_exports_counters() {
    let mut s = Script::new(|_| {});
    let mut times = Vec::new();
    control(&mut s, move |signals, controls| {
        times.push(signals.now.as_nanos());
        let telemetry = controls.telemetry();
        (telemetry[0], telemetry[63]) = (times.len() as u64, times[0]);
    });
    let other = s.net.create_qp(0, |_| {});
    let idle = Closure(|_: &Signals<'_>, _: &mut Controls<'_>| panic!("another queue pair's acks"));
    s.net.engine(0).set_controller(other.qp, Box::new(idle)).unwrap();
    let first = s.net.now() + RTT;
    s.post(1000);
    s.rounds(5, 0);
    let telemetry = s.net.engine(0).stats().telemetry;
    assert_eq!((telemetry[0], telemetry[63]), (5, first.as_nanos()));
}

#[test]
fn gains_are_read_and_set_and_zero_disables_the_baseline() {
    let mut s = Script::new(|_| {});
    let mut first = true;
    control(&mut s, move |_, controls| {
        let gains = controls.gains();
        if std::mem::take(&mut first) {
            let read = (gains.epsilon, gains.beta, gains.lambda, gains.gamma, gains.omega);
            assert_eq!(read, (1.0, 0.5, 1.0, 1.0, us(0)));
        }
        (gains.epsilon, gains.beta, gains.lambda) = (0.0, 0.0, f64::NAN);
        (gains.gamma, gains.omega) = (1.5, RTT);
    });
    s.post(1000);
    s.rounds(10, 2);
    assert_eq!((s.stats().qwnd, s.stats().qwnd_max), (16, 60));
    s.wait(RTT);
    s.ack_next(|ack| ack.cnp = 15);
    s.wait_for_timer();
    assert_eq!(s.stats().qwnd, 16);
}

#[test]
fn windows_are_set_directly_within_their_bounds() {
    type Change = fn(&mut Controls<'_>);
    let cases: [(Change, &[u16]); 5] = [
        (|controls| controls.set_qwnd(40), &[20, 20]),
        (|controls| controls.set_qwnd(u32::MAX), &[128, 128]),
        (|controls| controls.set_qwnd(0), &[1, 0]),
        (|controls| controls.set_fwnd(FlowId(1), 3), &[8, 3]),
        (|controls| controls.set_fwnd(FlowId(2), 3), &[8, 8]),
    ];
    for (change, expected) in cases {
        let mut s = Script::new(|profile| start_with(profile, 2, 8));
        control(&mut s, move |_, controls| change(controls));
        s.post(1000);
        s.wait(RTT);
        s.ack(0, 0, &[]);
        assert_eq!(s.fwnds(), expected);
        let stats = s.stats();
        assert_eq!(stats.qwnd, expected.iter().map(|&fwnd| u32::from(fwnd)).sum());
        assert!(stats.flows.iter().all(|flow| flow.in_flight >= flow.fwnd), "new window is used");
    }
}
