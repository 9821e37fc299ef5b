//! Packets from an earlier trip round the sequence numbers, or an earlier life of the queue pair.

use std::time::Duration;

use metaroce::wire::{ControlKind, EchoState, Timestamp};
use metaroce_tests::Held;

use super::support::*;

const LAP: u64 = 1 << 16;
/// The time in which a timestamp comes round.
const STAMP_LAP: Duration = Duration::from_nanos(1 << 32);

fn one_flow() -> (Net, End, End) {
    let mut setup = setup();
    setup.profile.flows.transmit = 1;
    let mut net = Net::new(setup);
    net.checker = None;
    let (a, b) = net.connect(0, 1);
    (net, a, b)
}

fn dropped(net: &mut Net, host: usize) -> u64 {
    let counts = net.counts(host).iter();
    counts.filter(|(name, _)| name.starts_with("dropped")).map(|(_, count)| count).sum()
}

/// Sends and checks the one-packet messages `ids`, with a pause after each few.
fn exchange(net: &mut Net, (a, b): (End, End), ids: std::ops::Range<u64>, pause: Duration) {
    for first in ids.clone().step_by(64) {
        let batch = first..ids.end.min(first + 64);
        net.receives(b, batch.clone(), 8);
        net.sends(a, batch.clone(), 8);
        net.delivered(b, batch.clone(), 8);
        assert_eq!(net.outcomes(a, batch.clone().count()), successes(batch));
        net.run_for(pause);
    }
}

/// Copies of the packets that `step` makes either host send.
fn copies(net: &mut Net, step: impl FnOnce(&mut Net)) -> Vec<Held> {
    net.filter(|_| Action::Copy);
    step(net);
    net.heal();
    std::mem::take(&mut net.held)
}

/// Releases `packet`, which must be counted as dropped.
#[track_caller]
fn assert_dropped(net: &mut Net, packet: &Held) {
    let to = 1 - packet.sent.host;
    let before = dropped(net, to);
    net.release(packet);
    assert_eq!(dropped(net, to), before + 1, "{:?}", packet.sent);
}

#[test]
fn a_packet_whose_numbers_have_come_round_is_dropped_at_any_age() {
    // The pauses make a lap take from 30 ms to 9 s. Then the flow may be idle as well.
    for (pause, idle) in [(0, 0), (2500, 0), (4000, 0), (0, 3000), (0, 5000), (8800, 700)] {
        let (mut net, a, b) = one_flow();
        let old = copies(&mut net, |net| exchange(net, (a, b), 0..1, us(0)));
        exchange(&mut net, (a, b), 1..LAP, us(pause));
        net.run_for(ms(idle));
        net.receives(b, LAP..LAP + 1, 8);
        assert_dropped(&mut net, &old[0]);
        assert_eq!(net.soon(b), []);
        net.sends(a, LAP..LAP + 1, 8);
        net.delivered(b, LAP..LAP + 1, 8);
        assert_eq!(net.counts(0).retransmits, 0);
    }
}

#[test]
fn a_stale_una_does_not_make_the_receiver_skip_packets() {
    let (mut net, a, b) = one_flow();
    exchange(&mut net, (a, b), 0..500, us(0));
    let old = copies(&mut net, |net| exchange(net, (a, b), 500..501, us(0)));
    exchange(&mut net, (a, b), 501..LAP, us(0));
    assert_dropped(&mut net, &old[0]);
    exchange(&mut net, (a, b), LAP..LAP + 1000, us(0));
}

#[test]
fn an_ack_whose_fsn_and_timestamp_have_both_come_round_settles_nothing() {
    let (mut net, a, b) = one_flow();
    let old = copies(&mut net, |net| exchange(net, (a, b), 0..1, us(0)));
    // By its timestamp it will seem to be five milliseconds old.
    net.run_for(STAMP_LAP - ms(100));
    exchange(&mut net, (a, b), 1..LAP, us(0));
    net.run_for(old[0].sent.at + STAMP_LAP + ms(5) - net.now());
    net.lose(|_| true);
    net.sends(a, LAP..LAP + 1, 8);
    net.transmit();
    assert_dropped(&mut net, &old[1]);
    assert_eq!(net.soon(a), []);
}

/// Sends one packet a message to a real receiver, stamped by a clock with `ticks` a microsecond.
fn foreign_lap(peer: &mut Script, ids: std::ops::Range<u64>, ticks: u64) -> Vec<Meth> {
    let send = |id: u64| {
        peer.net.run_for(us(10));
        let timestamp = Timestamp((peer.net.now().as_nanos() * ticks / 1000) as u32);
        let meth = Meth { una: peer.fsn, timestamp, ..place(id as u16, id as u16, 0) };
        peer.net.receives(peer.end, id..id + 1, 8);
        let fsn = peer.deliver(meth, DataOp::SendLast, &pattern(id, 8)).cumulative;
        peer.net.delivered(peer.end, id..id + 1, 8);
        Meth { fsn, ..meth }
    };
    ids.map(send).collect()
}

#[test]
fn stale_packets_are_told_from_fresh_ones_whatever_the_peers_clock_counts() {
    for ticks in [1, 800, 3000] {
        let mut peer = Script::new();
        let old = foreign_lap(&mut peer, 0..LAP, ticks);
        for (id, idle) in (LAP..).zip([0, 30, 1000, 3000]) {
            peer.net.run_for(ms(idle));
            let before = dropped(&mut peer.net, 0);
            peer.raw(old[(id - LAP) as usize], DataOp::SendLast, &[0; 8]);
            assert_eq!(dropped(&mut peer.net, 0), before + 1, "{ticks} ticks, {idle} ms");
            foreign_lap(&mut peer, id..id + 1, ticks);
        }
    }
}

#[test]
fn a_flow_goes_on_after_a_stall_or_a_change_of_route_that_makes_its_packets_look_stale() {
    let (mut net, a, b) = one_flow();
    exchange(&mut net, (a, b), 0..LAP, us(0));
    for (id, delay) in (LAP..).zip([ms(400), us(10), ms(30), us(10)]) {
        net.planes[0].delay = delay;
        net.stop(1, ms(600));
        exchange(&mut net, (a, b), id..id + 1, ms(1000));
    }
}

fn reconnect(net: &mut Net, a: End, b: End) {
    [a, b].into_iter().for_each(|end| net.modify(end, Transition::Reset));
    net.join(a, b, |_, _| {});
}

#[test]
fn data_from_an_earlier_life_is_dropped_whether_or_not_any_arrived_then() {
    let fates = [Action::Copy, Action::Hold].into_iter();
    for (fate, age) in fates.flat_map(|fate| [0, 10, 3000, 6000].map(|age| (fate, age))) {
        let (mut net, a, b) = one_flow();
        net.filter(move |sent| if sent.host == 0 { fate } else { Action::Drop });
        net.receives(b, 0..1, 8);
        net.sends(a, 0..1, 8);
        net.run_for(ms(300));
        net.completions(b);
        net.heal();
        reconnect(&mut net, a, b);
        net.receives(b, 1..2, 8);
        net.run_for(ms(age));
        // The first transmission, and all the retransmissions.
        std::mem::take(&mut net.held).iter().for_each(|old| assert_dropped(&mut net, old));
        assert_eq!(net.soon(b), []);
        net.sends(a, 1..2, 8);
        net.delivered(b, 1..2, 8);
    }
}

#[test]
fn a_queue_pair_remembers_its_last_8_peers() {
    for (others, is_remembered) in [(7, true), (8, false)] {
        let (mut net, a, b) = one_flow();
        let old = copies(&mut net, |net| exchange(net, (a, b), 0..1, us(0)));
        for _ in 0..others {
            let other = net.create_qp(0, |_| {});
            reconnect(&mut net, other, b);
        }
        net.run_for(ms(300));
        reconnect(&mut net, a, b);
        net.receives(b, 0..1, 8);
        net.release(&old[0]);
        assert_eq!(net.soon(b).is_empty(), is_remembered);
    }
}

#[test]
fn data_that_is_on_its_way_during_a_reset_is_dropped() {
    let (mut net, a, b) = one_flow();
    exchange(&mut net, (a, b), 0..1, us(0));
    reconnect(&mut net, a, b);
    net.run_for(ms(50));
    exchange(&mut net, (a, b), 0..1, us(0));
    assert_eq!(net.counts(0).retransmits, 0, "a new life costs nothing");
    reconnect(&mut net, a, b);
    net.run_for(ms(50));
    net.sends(a, 7..8, 8);
    net.transmit();
    reconnect(&mut net, a, b);
    exchange(&mut net, (a, b), 0..1, us(0));
}

#[test]
fn acks_and_naks_from_an_earlier_life_are_dropped() {
    for room in [8, 1] {
        let (mut net, a, b) = one_flow();
        net.receives(b, 0..1, room);
        net.sends(a, 0..1, 8);
        let old = copies(&mut net, |net| drop(net.wait(a)));
        reconnect(&mut net, a, b);
        net.lose(|_| true);
        net.sends(a, 1..2, 8);
        net.transmit();
        assert_dropped(&mut net, &old[1]);
        assert_eq!((net.soon(a), net.state(a)), (vec![], QpState::Rts));
    }
}

#[test]
fn a_late_nak_from_before_a_read_was_sent_does_not_fail_it() {
    let mut peer = Script::new();
    peer.net.run_for(ms(10));
    peer.net.post_send(peer.end, SendWr::read(0, vec![0; 8], RemoteAddr { addr: 0, rkey: Key(1) }));
    let read = peer.sent_within(MOMENT)[0];
    peer.answer(&read, AckStatus::InOrder);
    let earlier = Data { meth: Meth { timestamp: Timestamp(5), ..read.meth }, ..read };
    peer.answer(&earlier, AckStatus::Nak(NakCode::AddressInvalid));
    assert_eq!(peer.net.soon(peer.end), []);
    peer.answer(&read, AckStatus::Nak(NakCode::AddressInvalid));
    assert_eq!(peer.net.soon(peer.end), [(0, RemAccessErr)]);
}

#[test]
fn an_old_echo_that_says_the_peer_is_gone_ends_nothing() {
    let mut net = Net::new(setup());
    let [(a, b)] = connect(&mut net, |_, _| {}, |rtr, _| rtr.keepalive = true);
    net.modify(b, Transition::Error);
    let old = copies(&mut net, |net| net.run_for(QP_TIMEOUT));
    let is_farewell = |held: &&Held| {
        matches!(held.sent.header.body, Body::Control(control) if matches!(control.kind,
            ControlKind::EchoResponse(echo) if echo.state == EchoState::UNKNOWN_QP))
    };
    let farewell = old.iter().find(is_farewell).unwrap();
    [a, b].into_iter().for_each(|end| net.modify(end, Transition::Reset));
    net.join(a, b, |rtr, _| rtr.keepalive = true);
    // After this long a silence it is asking after its peer.
    net.lose(|_| true);
    net.run_for(QP_TIMEOUT * 3 / 4);
    assert_dropped(&mut net, farewell);
    assert_eq!(net.state(a), QpState::Rts);
}

#[test]
fn a_queue_pair_that_was_reset_is_gone_for_its_former_peer() {
    for afterwards in 0..3 {
        let mut net = Net::new(setup());
        let [(a, b)] = connect(&mut net, |_, _| {}, |rtr, _| rtr.keepalive = true);
        net.modify(b, Transition::Reset);
        if afterwards == 1 {
            net.modify(b, Transition::Init(Access::all()));
        } else if afterwards == 2 {
            let another = net.create_qp(0, |_| {});
            net.join(another, b, |_, _| {});
        }
        net.run_for(QP_TIMEOUT);
        assert_eq!(net.events(0), [Event::QpFatal { qp_num: a.qp, status: RemOpErr }]);
    }
}
