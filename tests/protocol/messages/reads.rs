//! Reads and atomics: requests that are answered (3.2.3, 3.4.3, 5.4, 8.8).

use super::support::*;

#[test]
fn atomics_return_the_old_value_and_wrap() {
    let (mut net, a, b) = pair();
    let at = net.region(b, &u64::MAX.to_ne_bytes());
    net.post_send(a, SendWr::fetch_add(0, at, 3));
    net.post_send(a, SendWr::compare_swap(1, at, 7, 100));
    net.post_send(a, SendWr::new(2, SendWr::compare_swap(2, at, 2, 200).opcode, vec![0; 8]));
    assert_eq!(net.success(a, 0).atomic_value, Some(u64::MAX));
    assert_eq!(net.success(a, 1).atomic_value, Some(2));
    assert_eq!(net.success(a, 2).data(), Some(&2u64.to_ne_bytes()[..]));
    assert_eq!(net.read(b, at, 8), 200u64.to_ne_bytes());
}

#[test]
fn four_clients_add_to_one_counter_exactly() {
    const EACH: u64 = 300;
    let mut net = rough(Setup { hosts: 5, ..setup() });
    net.each_plane(|plane| (plane.loss, plane.duplicate) = (0.1, 0.2));
    let owner = net.create_qp(0, |_| {});
    let counter = net.region(owner, &[0; 8]);
    let clients = [1, 2, 3, 4].map(|host| {
        let (client, server) = (net.create_qp(host, |_| {}), net.create_qp_in(0, owner.pd, |_| {}));
        net.join(client, server, |_, _| {});
        (0..EACH).for_each(|id| net.post_send(client, SendWr::fetch_add(id, counter, 1)));
        client
    });
    let mut seen = Vec::new();
    for client in clients {
        let own: Vec<_> =
            (0..EACH).map(|id| net.success(client, id).atomic_value.unwrap()).collect();
        assert!(own.is_sorted(), "one client's atomics execute in order");
        seen.extend(own);
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..4 * EACH));
    net.run_for(ms(500));
    assert_eq!(net.read(owner, counter, 8), (4 * EACH).to_ne_bytes());
    assert!(net.counts(0).dropped_duplicate > 0);
}

#[test]
fn a_response_that_overtakes_the_ack_completes_once() {
    let (mut net, a, b) = pair();
    let at = net.region(b, &[0; 8]);
    net.lose(|sent| sent.host == 1 && sent.ack().is_some());
    net.post_send(a, SendWr::read(0, vec![1; 8], at));
    net.post_send(a, SendWr::fetch_add(1, at, 1));
    assert!(net.run_until(QP_TIMEOUT, |net| net.counts(1).dropped_duplicate >= 2));
    net.heal();
    net.success(a, 0);
    assert_eq!(net.success(a, 1).atomic_value, Some(0));
    net.run_for(2 * QP_TIMEOUT);
    assert_eq!((net.soon(a), net.data_of(1).len()), (vec![], 2));
    assert_eq!(net.read(b, at, 8), 1u64.to_ne_bytes());
}

#[test]
fn max_rd_atomic_bounds_the_reads_and_atomics_of_all_tags_together() {
    let mut net = Net::new(setup());
    let [(a, b), (a1, _)] = connect(&mut net, |_, _| {}, |_, rts| rts.max_rd_atomic = 3);
    let at = net.region(b, &[0; 8]);
    net.lose(|sent| sent.host == 1 && sent.data().is_some());
    for id in 0..4 {
        net.post_send(a, SendWr::read(id, vec![0; 8], at));
        net.post_send(a1, SendWr::fetch_add(id, at, 1));
    }
    net.run_for(MOMENT);
    assert_eq!(net.counts(1).packets_received, 3);
    net.heal();
    assert_eq!((net.outcomes(a, 4), net.outcomes(a1, 4)), (successes(0..4), successes(0..4)));
}

#[test]
fn concurrent_reads_complete_in_order_though_answered_out_of_it() {
    let (mut net, a, b) = pair();
    let data = pattern(0, 3 * MTU);
    let at = net.region(b, &data);
    net.lose(|sent| sent.host == 1 && sent.data().is_some_and(|data| data.meth.msn == Msn(0)));
    (0..3).for_each(|id| {
        net.post_send(a, SendWr::read(id, vec![0; MTU], at.offset(id as usize * MTU)))
    });
    assert_eq!((net.soon(a), net.counts(0).packets_received), (vec![], 2));
    net.heal();
    for (id, part) in (0..).zip(data.chunks(MTU)) {
        assert_eq!(net.success(a, id).data(), Some(part));
    }
}

#[test]
fn a_read_with_immediate_completes_at_the_responder_once_its_response_is_acknowledged() {
    let (mut net, a, b) = pair();
    let at = net.region(b, b"source");
    net.receives(b, 0..2, 8);
    net.lose(|sent| sent.host == 0 && sent.ack().is_some());
    net.post_send(a, SendWr::read_with_imm(0, vec![0; 6], at, 1));
    net.sends(a, 1..2, 8);
    assert_eq!((net.soon(a), net.soon(b)), (successes(0..2), vec![]));
    net.heal();
    assert_eq!(net.outcomes(b, 2), successes(0..2));
}

#[test]
fn a_read_beyond_the_responders_limit_gets_an_hrnr_and_then_a_cancel() {
    for atomics in [false, true] {
        let mut setup = setup();
        setup.profile.limits.responses = 2;
        let (mut net, [(a, b)]) = tagged(setup);
        let at = net.region(b, &[0; 8]);
        for id in 0..12 {
            let read = SendWr::read(id, vec![0; 8], at);
            net.post_send(a, if atomics { SendWr::fetch_add(id, at, 1) } else { read });
        }
        for id in 0..12 {
            assert_eq!(net.success(a, id).atomic_value, atomics.then_some(id));
        }
        assert!(net.now() < net.setup.start + BACKOFF, "no backoff was waited out");
        let first = net.acks_of(1).into_iter().find(|ack| ack.status == hrnr(BACKOFF));
        assert_eq!(first.map(|ack| ack.cdmsn), Some(Msn(2)), "two are taken at once");
        assert_eq!((net.events(0), net.events(1)), (vec![], vec![]));
    }
}

#[test]
fn a_response_that_matches_no_request_is_dropped_unacknowledged() {
    let mut peer = Script::new();
    let somewhere = RemoteAddr { addr: 0, rkey: Key(1) };
    peer.net.sends(peer.end, 0..1, 4);
    peer.net.post_send(peer.end, SendWr::read(1, vec![0; 4], somewhere));
    let requests = peer.sent_within(MOMENT);
    // The MSN of a send, one never used, and the right one on another tag.
    for meth in [place(0, 0, 0), place(9, 0, 0), Meth { tag: Tag(1), ..place(1, 0, 0) }] {
        assert_eq!(peer.raw(meth, DataOp::ReadResponse, b"junk"), None);
        assert_eq!(peer.raw(meth, DataOp::AtomicAck(1), b""), None);
    }
    assert_eq!(peer.net.counts(0).dropped_unmatched_response, 6);
    peer.answer(&requests[1], AckStatus::InOrder);
    assert_eq!(peer.deliver(place(1, 0, 0), DataOp::ReadResponse, b"good").cumulative, Fsn(0));
    peer.net.success(peer.end, 0);
    assert_eq!(peer.net.success(peer.end, 1).data(), Some(&b"good"[..]));
}

#[test]
fn a_response_of_the_wrong_shape_fails_its_read_and_touches_nothing() {
    let cases: [(u16, DataOp, &[u8]); 4] = [
        (0, DataOp::ReadResponse, b"much too long"),
        (0, DataOp::ReadResponse, b"shrt"),
        (1, DataOp::ReadResponse, b"8 bytes!"),
        (0, DataOp::AtomicAck(1), b""),
    ];
    for (posn, op, payload) in cases {
        let mut peer = Script::new();
        peer.net
            .post_send(peer.end, SendWr::read(0, vec![0; 8], RemoteAddr { addr: 0, rkey: Key(1) }));
        peer.sent_within(MOMENT);
        peer.deliver(place(0, 0, posn), op, payload);
        let wc = peer.net.wait(peer.end);
        assert_eq!((wc.status, wc.sg_list[0].as_slice()), (BadRespErr, Some(&[0; 8][..])));
    }
}

#[test]
fn a_read_behind_a_refused_send_waits_any_time_and_starves_no_other_tag() {
    let mut net = Net::new(setup());
    let [(a, b), (a1, _)] = connect(&mut net, |_, _| {}, |_, rts| rts.max_rd_atomic = 1);
    let at = net.region(b, &[0; 8]);
    net.sends(a, 0..1, 8);
    net.post_send(a, SendWr::read(1, vec![0; 8], at));
    net.run_for(MOMENT);
    net.post_send(a1, SendWr::read(0, vec![0; 8], at));
    assert_eq!(net.soon(a1), successes(0..1));
    net.run_for(3 * QP_TIMEOUT);
    net.receives(b, 0..1, 8);
    assert_eq!(net.soon(a), successes(0..2));
}
