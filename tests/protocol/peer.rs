//! A peer device that stalls, restarts or closes, and what that does to all its queue pairs.

use bytes::{Bytes, BytesMut};
use metaroce::proto::{QpState, RecvWr, SendWr, Transition, WcStatus};
use metaroce_tests::{Action, End, Net, ms, us};

use crate::load::{fabric, goodputs, sink};

/// Connections as `connect` makes them, from host 0 to host 1.
fn connections(net: &mut Net, count: usize) -> (Vec<End>, Vec<End>) {
    let connect = |_| {
        let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
        net.join(a, b, |rtr, _| rtr.keepalive = true);
        (a, b)
    };
    (0..count).map(connect).unzip()
}

fn slow_fabric(gbps: f64) -> Net {
    let mut net = fabric(2, 2, |_| {});
    net.each_plane(|plane| {
        (plane.gbps, plane.host_gbps, plane.buffer) = (gbps, Some(10.0), 1 << 20);
    });
    net.checker = None;
    net
}

fn all_work(net: &Net, ends: &[End]) -> bool {
    ends.iter().all(|&end| net.stats(end).state == QpState::Rts)
}

fn destroy(net: &mut Net, end: End) {
    let now = net.now();
    net.engine(end.host).destroy_qp(now, end.qp, end.tag);
}

#[test]
fn a_stopped_peer_is_sent_little_however_many_wait_and_all_resume_with_it() {
    let data = Bytes::from(vec![0; 64 << 10]);
    for (count, stop) in [(1, 1500), (400, 1500), (800, 3500)] {
        let mut net = slow_fabric(0.2);
        let (senders, receivers) = connections(&mut net, count);
        for (&a, &b) in senders.iter().zip(&receivers) {
            let sink = sink(&mut net, b);
            (0..4000 / count).for_each(|_| net.post_send(a, SendWr::write(0, data.clone(), sink)));
        }
        net.run_for(ms(300));
        net.stop(1, ms(stop));
        net.record();
        net.run_for(ms(stop - 1));
        let sent = net.log.iter().filter(|sent| sent.host == 0).count() as u64;
        assert!(sent <= stop / 2, "{sent} packets from {count} in {stop} ms");
        net.run_for(ms(400));
        let rate: f64 = goodputs(&mut net, &receivers, ms(100)).iter().sum();
        assert!(rate > 0.9 * 0.4 && all_work(&net, &senders), "{rate} from {count}");
    }
}

#[test]
fn small_reads_on_many_connections_fill_slow_planes() {
    for (len, depth) in [(4096, 1), (4096, 16), (1024, 1)] {
        let mut net = slow_fabric(0.1);
        let (readers, holders) = connections(&mut net, 200);
        let sources = Vec::from_iter(holders.iter().map(|&end| sink(&mut net, end)));
        let mut bytes = 0;
        for millisecond in 0..800 {
            for (&end, &source) in readers.iter().zip(&sources) {
                let done = if millisecond == 0 { depth } else { net.completions(end).len() };
                (0..done).for_each(|_| {
                    net.post_send(end, SendWr::read(0, BytesMut::zeroed(len), source))
                });
                bytes += if millisecond >= 400 { done * len } else { 0 };
            }
            net.run_for(ms(1));
        }
        let share = 8.0 * bytes as f64 / 0.4 / 200e6;
        assert!(share > 0.9, "{share} with {depth} of {len} bytes");
    }
}

#[test]
fn a_restart_is_noticed_with_the_next_packet() {
    for has_talked in [false, true] {
        let mut net = fabric(2, 2, |_| {});
        let (ours, theirs) = connections(&mut net, 400);
        let sinks = Vec::from_iter(theirs.iter().map(|&end| sink(&mut net, end)));
        let write = |net: &mut Net, span| {
            for (&end, &sink) in ours.iter().zip(&sinks) {
                net.post_send(end, SendWr::write(0, b"anybody?", sink));
            }
            net.run_for(span);
            let mut outcomes = Vec::from_iter(ours.iter().map(|&end| Some(net.poll(end)?.status)));
            outcomes.dedup();
            outcomes
        };
        if has_talked {
            assert_eq!(write(&mut net, ms(100)), [Some(WcStatus::Success)]);
        }
        net.restart(1);
        assert_eq!(write(&mut net, ms(900)), [Some(WcStatus::RemOpErr)]);
        assert!(!net.stats(ours[0]).peer_closed);
    }
}

#[test]
fn a_peer_that_is_only_not_ready_yet_is_waited_for() {
    let mut net = fabric(2, 1, |_| {});
    let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
    // The second time, both have been reset.
    for _ in 0..2 {
        net.bring_up(a, b, |_, _| {});
        net.post_send(a, SendWr::send(0, b"early"));
        net.run_for(ms(500));
        net.bring_up(b, a, |_, _| {});
        net.post_recv(b, RecvWr::new(0, vec![0; 8]));
        net.wait(a).ok().unwrap();
        [a, b].into_iter().for_each(|end| net.modify(end, Transition::Reset));
        net.run_for(ms(100));
    }
}

#[test]
fn an_orderly_close_is_told_at_once_and_differs_from_a_crash() {
    for closes in [true, false] {
        let mut net = fabric(2, 2, |_| {});
        let (ours, theirs) = connections(&mut net, 1);
        net.post_recv(ours[0], RecvWr::new(0, vec![0; 8]));
        net.planes[0].loss = 1.0;
        net.planes[1].loss = if closes { 0.0 } else { 1.0 };
        destroy(&mut net, theirs[0]);
        let (began, wc) = (net.now(), net.wait(ours[0]));
        let status = if closes { WcStatus::RemOpErr } else { WcStatus::RetryExcErr };
        assert_eq!((wc.status, net.stats(ours[0]).peer_closed), (status, closes));
        assert_eq!(net.now() - began < us(100), closes);
    }
}

#[test]
fn a_goodbye_that_overtakes_the_last_ack_fails_no_delivered_message() {
    let mut net = fabric(2, 1, |_| {});
    let (ours, theirs) = connections(&mut net, 1);
    net.post_recv(theirs[0], RecvWr::new(0, vec![0; 8]));
    net.post_send(ours[0], SendWr::send(0, b"last"));
    net.filter(|sent| if sent.ack().is_some() { Action::Drop } else { Action::Pass });
    net.wait(theirs[0]).ok().unwrap();
    destroy(&mut net, theirs[0]);
    net.run_for(us(100));
    net.filter(|_| Action::Pass);
    net.wait(ours[0]).ok().unwrap();
    let stats = net.stats(ours[0]);
    assert_eq!((stats.state, stats.peer_closed), (QpState::Error, true));
}

#[test]
fn a_link_whose_mtu_was_lowered_is_named_as_the_cause() {
    let mut net = fabric(2, 1, |_| {});
    let (ours, theirs) = connections(&mut net, 1);
    net.engine(0).set_link_mtu(0, Some(metaroce::wire::Mtu::Mtu1024));
    net.filter(|sent| if sent.payload_len > 1024 { Action::Drop } else { Action::Pass });
    let sink = sink(&mut net, theirs[0]);
    net.post_send(ours[0], SendWr::write(0, vec![0; 8192], sink));
    assert_eq!(net.wait(ours[0]).status, WcStatus::LocMtuErr);
}
