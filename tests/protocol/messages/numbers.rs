//! MSN, CSN and FSN (chapter 2, 10.3).

use std::collections::HashMap;

use metaroce::proto::limits::MESSAGE_WINDOW;

use super::support::*;

fn numbers(net: &Net, tag: u8) -> Vec<(u16, u16)> {
    let own = net.data_of(0).into_iter().filter(|data| data.meth.tag == Tag(tag));
    own.map(|data| (data.meth.msn.0, data.meth.csn.0)).collect()
}

#[test]
fn only_messages_that_take_a_receive_advance_the_csn() {
    let (mut net, a, b) = pair();
    let at = net.region(b, &[0; 8]);
    net.receives(b, 0..4, 8);
    net.post_send(a, SendWr::send(0, b"x"));
    net.post_send(a, SendWr::write(1, b"x", at));
    net.post_send(a, SendWr::write_with_imm(2, b"x", at, 0));
    net.post_send(a, SendWr::read(3, vec![0], at));
    net.post_send(a, SendWr::read_with_imm(4, vec![0], at, 0));
    net.post_send(a, SendWr::fetch_add(5, at, 1));
    net.post_send(a, SendWr::send(6, b"x"));
    assert_eq!((net.soon(a), net.soon(b)), (successes(0..7), successes(0..4)));
    assert_eq!(numbers(&net, 0), [(0, 0), (1, 0), (2, 1), (3, 0), (4, 2), (5, 0), (6, 3)]);
    let answered: Vec<_> = net.data_of(1).iter().map(|data| data.meth.msn.0).collect();
    assert_eq!(answered, [3, 4, 5]);
}

#[test]
fn the_psn_sets_the_first_msn_and_csn_for_the_queue_pair_or_for_one_tag() {
    let mut net = Net::new(setup());
    net.record();
    let tags @ [(a, b), _, (a2, b2)] = create_tags(&mut net, |_, _| {});
    let (out, back, own) = (Psn(0xabcd_1234), Psn(0x8765_9abc), Psn(0xffff_fffe));
    net.engine(0).set_tag_sq_psn(a2.qp, a2.tag, own).unwrap();
    net.engine(0).set_tag_rq_psn(a2.qp, a2.tag, Psn(1)).unwrap();
    net.engine(1).set_tag_sq_psn(b2.qp, b2.tag, Psn(1)).unwrap();
    net.engine(1).set_tag_rq_psn(b2.qp, b2.tag, own).unwrap();
    net.bring_up(a, b, |rtr, rts| (rts.sq_psn, rtr.rq_psn) = (out, back));
    net.bring_up(b, a, |rtr, rts| (rts.sq_psn, rtr.rq_psn) = (back, out));
    for (from, to) in tags.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
        net.receives(to, 0..2, 8);
        net.sends(from, 0..2, 8);
        net.delivered(to, 0..2, 8);
        assert_eq!(net.soon(from), successes(0..2));
    }
    assert_eq!(numbers(&net, 0), [(0x1234, 0xabcd), (0x1235, 0xabce)]);
    assert_eq!(numbers(&net, 1), numbers(&net, 0), "each tag counts for itself");
    assert_eq!(numbers(&net, 2), [(0xfffe, 0xffff), (0xffff, 0)]);
    let first_back = net.data_of(1)[0].meth;
    assert_eq!((first_back.msn, first_back.csn), (Msn(0x9abc), Csn(0x8765)));
}

#[test]
fn msn_and_csn_wrap_under_loss_and_refusal() {
    let mut net = rough(setup());
    let first = Psn(0xffe0_ffc0);
    let [(a, b)] =
        connect(&mut net, |_, _| {}, |rtr, rts| (rtr.rq_psn, rts.sq_psn) = (first, first));
    let counter = net.region(b, &[0; 8]);
    for id in 0..100 {
        net.sends(a, id..id + 1, MTU + 1);
        net.post_send(a, SendWr::fetch_add(id, counter, 1));
    }
    for ids in (0..100).step_by(5).map(|id| id..id + 5) {
        net.run_for(MOMENT);
        net.receives(b, ids.clone(), 2 * MTU);
        net.delivered(b, ids, MTU + 1);
    }
    for id in 0..100 {
        net.success(a, id);
        assert_eq!(net.success(a, id).atomic_value, Some(id));
    }
}

#[test]
fn more_messages_than_msns_can_wait_on_one_tag() {
    const COUNT: u64 = 70_000;
    let mut net = Net::new(setup());
    let (a, b) = net.connect(0, 1);
    net.sends(a, 0..COUNT, 8);
    assert_eq!(net.soon(a), []);
    net.receives(b, 0..COUNT, 8);
    net.delivered(b, 0..COUNT, 8);
    assert!(net.outcomes(a, COUNT as usize) == successes(0..COUNT));
}

#[test]
fn a_retransmission_keeps_its_flow_and_fsn_and_is_delivered_once() {
    let mut net = rough(setup());
    let (a, b) = net.connect(0, 1);
    net.record();
    net.receives(b, 0..50, 10 * MTU);
    net.sends(a, 0..50, 10 * MTU);
    net.delivered(b, 0..50, 10 * MTU);
    assert_eq!(net.outcomes(a, 50), successes(0..50));
    let mut bound = HashMap::new();
    for sent in &net.log {
        let Some(Data { meth, .. }) = sent.data() else { continue };
        let binding = (sent.header.flow, meth.fsn);
        assert_eq!(*bound.entry((meth.msn, meth.posn)).or_insert(binding), binding);
    }
    let received = net.counts(1);
    assert_eq!((bound.len(), received.packets_received), (500, 500));
    assert!(received.dropped_duplicate > 0 && net.counts(0).retransmits > 0);
}

#[test]
fn no_packet_is_sent_that_could_not_be_sent_again() {
    let mut setup = setup();
    setup.profile.flows.transmit = 1;
    let (mut net, [(a, b)]) = tagged(setup);
    net.receives(b, 0..1, 1000 * MTU);
    net.withhold(|meth| meth.posn == Posn(0));
    net.sends(a, 0..1, 1000 * MTU);
    net.run_for(ms(100));
    let reach = net.data_of(0).iter().map(|data| data.meth.fsn.0).max();
    assert!(reach.is_some_and(|fsn| usize::from(fsn) < Bits256::LEN), "{reach:?}");
    net.heal();
    net.delivered(b, 0..1, 1000 * MTU);
}

#[test]
fn junk_in_unused_fields_changes_nothing() {
    let mut peer = Script::new();
    let at = peer.net.region(peer.end, &[0; 16]);
    peer.net.receives(peer.end, 0..1, 8);
    let add = AtomicEth { addr: 8, rkey: at.rkey, swap_or_add: 5, compare: 0xdead };
    let requests: [(u16, DataOp, &[u8]); 4] = [
        (0xbeef, DataOp::Write(reth(at, 1)), b"w"),
        (0x7777, DataOp::FetchAdd(add), b""),
        (0x0001, DataOp::Read(reth(at, 1)), b""),
        (0, DataOp::SendLast, b"s"),
    ];
    for (msn, (csn, op, payload)) in (0..).zip(requests) {
        let meth = Meth { fsn: Fsn(msn), pad: Meth::pad_for(payload.len()), ..place(msn, csn, 0) };
        let header = peer.header(Body::Data(Data { meth, op }));
        let mut bytes = metaroce::wire::encode(&header, payload);
        let end = bytes.len() - 4;
        // The reserved byte, the reserved flag, and the padding.
        (bytes[1], bytes[17]) = (0xff, bytes[17] | 0x10);
        bytes[end - usize::from(meth.pad)..end].fill(0xa5);
        let crc = metaroce::wire::mcrc(&bytes[..end]);
        bytes[end..].copy_from_slice(&crc);
        peer.net.inject_bytes(1, 0, &bytes);
    }
    assert_eq!(peer.net.success(peer.end, 0).sg_list[0].as_slice(), Some(&b"s\0\0\0\0\0\0\0"[..]));
    assert_eq!(peer.net.read(peer.end, at, 16), [*b"w\0\0\0\0\0\0\0", 5u64.to_ne_bytes()].concat());
    let answers: Vec<_> = peer.sent_within(MOMENT).iter().map(|data| data.op).collect();
    assert_eq!(answers, [DataOp::AtomicAck(0), DataOp::ReadResponse]);
}

#[test]
fn an_msn_outside_the_tracked_range_is_refused_and_does_no_harm() {
    for stray in [u16::MAX, MESSAGE_WINDOW, 0x8000] {
        let mut peer = Script::new();
        let at = peer.net.region(peer.end, b"....");
        let write = DataOp::Write(reth(at, 4));
        let ack = peer.deliver(place(stray, 0, 0), write, b"lost");
        assert_eq!((ack.status, ack.cumulative), (brnr(BACKOFF), Fsn(0) - 1));
        assert_eq!((ack.delivered, ack.refused), (bits(&[]), bits(&[0])));
        assert_eq!(peer.net.read(peer.end, at, 4), b"....");
        let ack = peer.deliver(place(0, 0, 0), write, b"good");
        assert_eq!((ack.cumulative, ack.delivered, ack.cdmsn), (Fsn(0) - 1, bits(&[1]), Msn(0)));
        assert_eq!((peer.net.read(peer.end, at, 4), peer.net.events(0)), (b"good".into(), vec![]));
    }
}
