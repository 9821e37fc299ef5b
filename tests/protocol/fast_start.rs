//! The first round trip (6.1.3).

use metaroce::proto::{RemoteAddr, SendWr};
use metaroce::wire::{DataOp, Key, Reth};
use metaroce_tests::{Sent, ms, us};

use crate::scripted::{MTU, RTT, Script, meth, start_with};

/// The POSNs that each of eight flows carries, in the order of its FSNs.
fn columns(sent: &[Sent]) -> Vec<Vec<u16>> {
    let column = |id| sent.iter().map(meth).filter(move |(flow, _)| *flow == id);
    (0..8).map(|id| column(id).map(|(_, meth)| meth.posn.0).collect()).collect()
}

fn message_of_42_packets(planes: usize) -> Vec<Sent> {
    let mut s = Script::on_planes(planes, |profile| {
        start_with(profile, 8, 4);
        profile.congestion.initial_window = 100;
    });
    s.post(42)
}

#[test]
fn figure_6_2() {
    let expected: [&[u16]; 8] = [
        &[0, 1, 2, 3, 32, 40],
        &[4, 5, 6, 7, 33, 41],
        &[8, 9, 10, 11, 34],
        &[12, 13, 14, 15, 35],
        &[16, 17, 18, 19, 36],
        &[20, 21, 22, 23, 37],
        &[24, 25, 26, 27, 38],
        &[28, 29, 30, 31, 39],
    ];
    assert_eq!(columns(&message_of_42_packets(1)), expected);
}

#[test]
fn figure_6_3() {
    let expected: [&[u16]; 8] = [
        &[0, 2, 4, 6, 32, 40],
        &[1, 3, 5, 7, 33, 41],
        &[8, 10, 12, 14, 34],
        &[9, 11, 13, 15, 35],
        &[16, 18, 20, 22, 36],
        &[17, 19, 21, 23, 37],
        &[24, 26, 28, 30, 38],
        &[25, 27, 29, 31, 39],
    ];
    let sent = message_of_42_packets(2);
    assert_eq!(columns(&sent), expected);
    let base = u16::from(sent[0].route.port);
    assert!(sent.iter().all(|sent| u16::from(sent.route.port) == (base + meth(sent).0) % 2));
}

#[test]
fn sends_writes_and_responses_begin_with_a_burst_on_flow_0() {
    const LEN: usize = 110 * MTU;
    let starts: [fn(&mut Script); 3] = [
        |s| s.net.post_send(s.end, SendWr::send(0, vec![0; LEN])),
        |s| {
            let target = RemoteAddr { addr: 0, rkey: Key(1) };
            s.net.post_send(s.end, SendWr::write(0, vec![0; LEN], target));
        },
        |s| {
            let RemoteAddr { addr, rkey } = s.net.region(s.end, &vec![0; LEN]);
            let op = DataOp::Read(Reth { addr, rkey, len: LEN as u32 });
            s.arrive(&s.packet(0, |data| data.op = op), &[], false);
        },
    ];
    for start in starts {
        let mut s = Script::new(|profile| start_with(profile, 2, 100));
        start(&mut s);
        s.sent();
        assert_eq!((s.stats().fast_start, s.fwnds()), (true, vec![100, 10]));
        assert_eq!(s.unanswered.front(), Some(&(0, 0)));
    }
}

#[test]
fn it_ends_at_the_initial_window_and_each_flow_waits_for_its_ack() {
    let mut s = Script::new(|profile| {
        start_with(profile, 8, 4);
        profile.congestion.initial_window = 10;
    });
    assert_eq!(s.post(100).len(), 10);
    assert_eq!((s.stats().fast_start, s.fwnds()), (false, vec![4, 4, 2]));
    s.wait(RTT);
    let flows: Vec<_> = s.ack(1, 3, &[]).iter().map(|sent| meth(sent).0).collect();
    assert_eq!(flows, [1; 4]);
}

#[test]
fn an_ack_ends_it_if_data_waits_or_it_reports_a_mark() {
    for (pending, cnp, goes_on) in [(false, 0, true), (true, 0, false), (false, 1, false)] {
        let mut s = Script::new(|_| {});
        s.post(4);
        s.wait(RTT);
        let large = || SendWr::send(0, vec![0; 8 * MTU]);
        if pending {
            s.net.post_send(s.end, large());
        }
        s.ack_marked(0, 3, cnp);
        assert_eq!(s.stats().fast_start, goes_on);
        s.post(8);
        assert_eq!(s.stats().qwnd == 12, goes_on);
    }
}

#[test]
fn it_ends_after_a_round_trip_without_an_answer() {
    for (default_rtt, sent) in [(us(50), 0), (us(200), 4)] {
        let mut s = Script::new(|profile| profile.recovery.default_rtt = default_rtt);
        s.post(4);
        s.wait(us(100));
        assert_eq!(s.post(4).len(), sent);
    }
}

#[test]
fn a_measured_round_trip_replaces_the_default_as_its_limit() {
    for (silence, goes_on) in [(us(40), true), (us(60), false)] {
        let mut s = Script::new(|profile| profile.recovery.default_rtt = us(200));
        s.post(4);
        s.wait(us(50));
        s.ack(0, 3, &[]);
        s.post(4);
        s.wait(silence);
        s.post(4);
        assert_eq!(s.stats().fast_start, goes_on);
    }
}

#[test]
fn it_begins_again_after_idleness_with_the_rtt_kept() {
    for (setting, idle, again) in [(None, 90, false), (Some(10), 9, false), (Some(10), 11, true)] {
        let mut s = Script::new(|profile| {
            profile.congestion.fast_start_idle = setting.map(ms);
            profile.recovery.min_rto = us(10);
        });
        s.post(8);
        s.wait(RTT);
        s.ack_marked(0, 7, 8);
        s.wait(ms(idle));
        assert_eq!(s.post(10).len(), if again { 10 } else { 4 });
        let stats = s.stats();
        assert_eq!((stats.fast_start, stats.qwnd == 10, stats.srtt), (again, again, Some(RTT)));
        assert_eq!(s.wait_for_timer().0, 3 * RTT);
    }
}
