//! Flows: their entropy, their turns and their number (7.1 to 7.4, 5.2.1).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metaroce::profile::Profile;
use metaroce::proto::{RecvWr, SendWr};
use metaroce::wire::{Ack, AckStatus, DataOp, FlowId, Header, NakCode};
use metaroce_tests::{Action, Net, Sent, Setup, ms, pattern, us};

use crate::load::{assert_shares, fabric, sink, stream};
use crate::scripted::{RTT, Script, fsns, meth, start_with};

const FLOW_NAK: AckStatus = AckStatus::Nak(NakCode::FlowUnsupported);

fn data(net: &Net) -> impl Iterator<Item = &Sent> {
    net.log.iter().filter(|sent| sent.data().is_some())
}

#[test]
fn flows_take_consecutive_source_ports_and_keep_them() {
    let mut net = fabric(2, 1, |profile| start_with(profile, 4, 4));
    net.record();
    for _ in 0..2 {
        stream(&mut net, 0, 1);
        net.run_for(ms(2));
    }
    let seen: BTreeSet<_> =
        data(&net).map(|sent| (sent.from.port(), sent.header.src_qp, meth(sent).0)).collect();
    let ports: Vec<_> = seen.iter().map(|&(port, _, flow)| (port - 49152, flow)).collect();
    assert_eq!(ports, Vec::from_iter((0..8).map(|port| (port, port % 4))));
}

#[test]
fn a_resteered_flow_keeps_its_plane_and_its_acks_follow() {
    // First the data's path is broken, then only that of its acks.
    for broken_host in [0, 1] {
        let mut net = fabric(2, 4, |profile| {
            (profile.failover.retries_before_entropy_change, profile.recovery.eager) = (0, false);
            profile.failover.port_migration_limit = 1;
        });
        let (a, b) = net.connect(0, 1);
        let mut broken = None;
        net.filter(move |sent| {
            let hit = sent.host == broken_host && *broken.get_or_insert(sent.from) == sent.from;
            if hit { Action::Drop } else { Action::Pass }
        });
        net.record();
        net.post_recv(b, RecvWr::new(0, vec![0; 8]));
        net.post_send(a, SendWr::send(0, b"hello"));
        net.wait(a).ok().unwrap();
        assert_eq!(net.completions(b).len(), 1);
        let [first, again] = data(&net).collect::<Vec<_>>()[..] else { panic!("{:?}", net.log) };
        assert_eq!((meth(first).0, meth(first).1.fsn), (meth(again).0, meth(again).1.fsn));
        assert_ne!(first.from.port(), again.from.port());
        assert_eq!(net.log.last().unwrap().from.port(), again.from.port());
        for sent in &net.log {
            let plane = first.route.port.into();
            assert_eq!(sent.from.ip(), Net::addr(sent.host, plane).ip());
            assert_eq!(sent.route.to, Net::addr(1 - sent.host, plane));
        }
    }
}

#[test]
fn traffic_spreads_over_all_flows_at_a_short_rtt() {
    for planes in [1, 2, 8] {
        let mut net = Net::new(Setup { planes, ..Setup::default() });
        net.each_plane(|plane| (plane.delay, plane.gbps) = (us(1), 100.0 / planes as f64));
        net.setup.profile.flows.transmit = 8;
        stream(&mut net, 0, 1);
        net.run_for(ms(5));
        net.record();
        net.run_for(ms(5));
        let mut by_flow = [0.0; 8];
        data(&net).for_each(|sent| by_flow[usize::from(meth(sent).0)] += 1.0);
        assert_shares(&by_flow, 0.25);
    }
}

#[test]
fn one_ack_answers_several_trains_only_while_there_is_window_to_spare() {
    let mut net = Net::new(Setup::default());
    start_with(&mut net.setup.profile, 2, 60);
    let (a, b) = net.connect(0, 1);
    let sink = sink(&mut net, b);
    (0..8).for_each(|id| net.post_send(a, SendWr::write(id, vec![0; 1 << 20], sink)));
    net.run_for(ms(1));
    net.record();
    (0..8).for_each(|_| drop(net.wait(a).ok().unwrap()));
    let asks: Vec<_> = data(&net).map(|sent| meth(sent).1.ack_request).collect();
    assert_eq!(asks.split_inclusive(|&asks| asks).map(<[_]>::len).max(), Some(15));

    net.run_for(ms(1));
    net.record();
    net.post_send(a, SendWr::write(0, vec![0; 45 * 4096], sink));
    net.wait(a).ok().unwrap();
    assert_eq!(data(&net).filter(|sent| meth(sent).1.ack_request).count(), 1);
}

#[test]
fn queue_pairs_take_turns_whatever_their_flows() {
    let mut net = fabric(2, 1, |profile| profile.flows.train = 1);
    for (flows, fwnd) in [(1, 32), (16, 2)] {
        start_with(&mut net.setup.profile, flows, fwnd);
        stream(&mut net, 0, 1);
    }
    net.record();
    net.transmit();
    assert_eq!(net.log.len(), 64);
    assert!(net.log.windows(2).all(|two| two[0].header.src_qp != two[1].header.src_qp));
}

#[test]
fn a_queue_pair_keeps_its_place_for_a_number_of_turns() {
    let mut net = fabric(2, 1, |profile| {
        start_with(profile, 1, 12);
        (profile.flows.train, profile.flows.turns) = (1, 5);
    });
    (0..2).for_each(|_| _ = stream(&mut net, 0, 1));
    net.record();
    net.transmit();
    let streaks = net.log.chunk_by(|a, b| a.header.src_qp == b.header.src_qp).map(<[_]>::len);
    assert_eq!(Vec::from_iter(streaks), [5, 5, 5, 5, 2, 2]);
}

#[test]
fn a_reactivated_flow_continues_its_sequence() {
    let mut net = fabric(2, 1, |profile| {
        start_with(profile, 2, 4);
        (profile.flows.average_window, profile.congestion.beta) = (4, 1.0);
    });
    let (a, _) = stream(&mut net, 0, 1);
    net.record();
    net.filter(|sent| if sent.header.flow.0 == 1 { Action::Mark } else { Action::Pass });
    let idle = |net: &mut Net| net.stats(a).flows.get(1).is_some_and(|f| f.fwnd + f.in_flight == 0);
    assert!(net.run_until(ms(10), idle));
    net.filter(|_| Action::Pass);
    net.run_for(ms(5));
    let on_flow_1: Vec<_> = data(&net).filter(|sent| meth(sent).0 == 1).cloned().collect();
    assert_eq!(fsns(&on_flow_1), Vec::from_iter(0..on_flow_1.len() as u16));
    assert_ne!(on_flow_1[0].from, on_flow_1.last().unwrap().from, "it has a new entropy value");
    let stats = net.stats(a);
    assert!(stats.flows[1].tally.delivered > 8 && stats.counters.retransmits == 0, "{stats:?}");
}

#[test]
fn frames_on_unsupported_flows_move_to_lower_ones() {
    let mut net = fabric(2, 1, |profile| {
        start_with(profile, 8, 8);
        profile.flows.train = 8;
    });
    let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
    net.bring_up(a, b, |_, _| {});
    net.bring_up(b, a, |rtr, _| Arc::make_mut(&mut rtr.profile).flows.receive = 3);
    let message = pattern(1, 1 << 20);
    net.record();
    net.post_recv(b, RecvWr::new(0, vec![0; 1 << 20]));
    net.post_send(a, SendWr::send(0, message.clone()));
    assert_eq!(net.wait(b).data(), Some(&message[..]));
    net.wait(a).ok().unwrap();

    let naks = net.log.iter().filter(|sent| sent.ack().is_some_and(|ack| ack.status == FLOW_NAK));
    let count = naks.clone().count() as u64;
    let naks: BTreeMap<_, _> =
        naks.map(|sent| (sent.header.flow.0, sent.ack().unwrap().rate_gbps)).collect();
    assert_eq!(naks, BTreeMap::from_iter((3..8).map(|flow| (flow, 3))));
    assert_eq!(data(&net).filter(|sent| meth(sent).0 >= 3).count(), 40, "only the first flight");
    let (ours, theirs) = (net.stats(a).counters, net.stats(b).counters);
    assert_eq!((ours.retransmits, theirs.packets_received), (0, 256));
    assert_eq!((theirs.flow_naks_sent, theirs.dropped_unknown_flow), (count, 40));
    assert!(count < 40 && (1..=count).contains(&ours.flow_naks_received), "{count} NAKs");
}

#[test]
fn a_flow_nak_withdraws_only_what_it_names() {
    // A count of zero says nothing, and flow 0 cannot be refused.
    for (flow, count, moved) in [(3, 2, 4..8), (3, 0, 6..8), (3, 9, 6..8), (0, 0, 0..0)] {
        let mut s = Script::new(|profile| start_with(profile, 4, 2));
        s.post(8);
        s.wait(RTT);
        let sent =
            s.reply(flow, Ack { status: FLOW_NAK, rate_gbps: count, ..s.sack(flow, 0, &[]) });
        let posns: BTreeSet<_> = sent.iter().map(|sent| meth(sent).1.posn.0).collect();
        assert_eq!(posns, moved.clone().collect(), "flow {flow}, count {count}");
        assert!(sent.iter().all(|sent| meth(sent).0 < moved.start / 2));
    }
}

#[test]
fn neither_direction_can_be_set_to_no_flows() {
    for (transmit, receive, refused) in
        [(0, 1, Some("flows.transmit")), (1, 0, Some("flows.receive")), (1, 1, None)]
    {
        let mut profile = Profile::local();
        (profile.flows.transmit, profile.flows.receive) = (transmit, receive);
        assert_eq!(
            profile.validate().err().map(|error| error.setting.to_string()).as_deref(),
            refused
        );
    }
}

#[test]
fn a_receive_flow_takes_no_memory_until_its_first_packet_which_is_accepted() {
    let mut scripts = Vec::with_capacity(3);
    let mut bytes_with = |flows| {
        let script = || scripts.push(Script::receiving(|profile| profile.flows.receive = flows));
        allocation_counter::measure(script).bytes_current
    };
    // The first also pays for whatever the process allocates only once.
    let [_, with_one, with_all] = [1, 1, 256].map(&mut bytes_with);
    assert_eq!(with_one, with_all);
    let s = &mut scripts[2];
    let last = Header { flow: FlowId(255), ..s.packet(0, |data| data.op = DataOp::SendLast) };
    s.arrive(&last, b"data", false);
    assert_eq!(s.net.poll(s.end).unwrap().data(), Some(&b"data"[..]));
    assert_eq!(s.sent()[0].header.flow, last.flow);
}
