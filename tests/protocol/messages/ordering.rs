//! What waits for what (chapter 3).

use super::support::*;

/// A connection on which the first message is kept from arriving.
fn first_withheld(queues: impl Fn((usize, u8), &mut TagAttr)) -> (Net, End, End) {
    let mut net = Net::new(setup());
    let [(a, b)] = connect(&mut net, queues, |_, _| {});
    net.record();
    net.withhold(|meth| meth.msn == Msn(0) && meth.posn == Posn(0));
    (net, a, b)
}

fn unordered(_: (usize, u8), attr: &mut TagAttr) {
    (attr.unordered_send, attr.unordered_recv) = (true, true);
}

#[test]
fn a_write_with_immediate_or_a_send_completes_after_earlier_writes() {
    let (mut net, a, b) = first_withheld(|_, _| {});
    let (data, at) = (pattern(0, 3 * MTU), net.region(b, &[0; 4 * MTU]));
    net.receives(b, 1..3, 8);
    net.post_send(a, SendWr::write(0, data.clone(), at));
    net.post_send(a, SendWr::write_with_imm(1, b"note", at.offset(3 * MTU), 0));
    net.sends(a, 2..3, 8);
    assert_eq!((net.soon(a), net.soon(b)), (vec![], vec![]));
    assert_eq!(net.read(b, at.offset(3 * MTU), 4), b"note", "data never waits");
    assert!(net.acks_of(1).iter().all(|ack| ack.cdmsn == Msn(0) - 1));
    net.heal();
    net.success(b, 1);
    assert_eq!(net.read(b, at, data.len()), data);
    assert_eq!((net.outcomes(a, 3), net.soon(b)), (successes(0..3), successes(2..3)));
}

#[test]
fn an_atomic_executes_after_earlier_messages_and_holds_no_later_write() {
    let (mut net, a, b) = first_withheld(|_, _| {});
    let at = net.region(b, &[0; 16]);
    net.post_send(a, SendWr::write(0, 40u64.to_ne_bytes().to_vec(), at));
    net.post_send(a, SendWr::fetch_add(1, at, 2));
    net.post_send(a, SendWr::write(2, &[1; 8], at.offset(8)));
    assert_eq!((net.soon(a), net.read(b, at, 16)), (vec![], [[0; 8], [1; 8]].concat()));
    net.heal();
    net.success(a, 0);
    assert_eq!(net.success(a, 1).atomic_value, Some(40));
}

#[test]
fn an_empty_read_confirms_earlier_writes_even_on_an_unordered_queue() {
    let (mut net, a, b) = first_withheld(unordered);
    let at = net.region(b, &[0; 4]);
    net.post_send(a, SendWr::write(0, b"data", at).unsignaled());
    net.post_send(a, SendWr::read(1, Vec::new(), at));
    assert_eq!(net.soon(a), []);
    net.heal();
    net.success(a, 1);
    assert_eq!(net.read(b, at, 4), b"data");
}

#[test]
fn sends_that_arrive_backwards_fill_their_own_receives_and_complete_in_order() {
    let mut peer = Script::new();
    peer.net.receives(peer.end, 0..3, 2 * MTU);
    for (msn, posn) in [(2, 1), (1, 1), (2, 0), (0, 1), (1, 0), (0, 0)] {
        assert_eq!(peer.net.soon(peer.end), []);
        let op = [DataOp::Send, DataOp::SendLast][usize::from(posn)];
        let data = pattern(msn.into(), MTU + 9);
        peer.deliver(place(msn, msn, posn), op, data.chunks(MTU).nth(posn.into()).unwrap());
    }
    peer.net.delivered(peer.end, 0..3, MTU + 9);
}

#[test]
fn a_write_is_in_memory_when_it_completes() {
    let mut net = rough(setup());
    let (a, b) = net.connect(0, 1);
    let at = net.region(b, &[0; 40 * 5 * MTU]);
    let slot = |id: u64| at.offset(id as usize * 5 * MTU);
    (0..40).for_each(|id| net.post_send(a, SendWr::write(id, pattern(id, 5 * MTU), slot(id))));
    for id in 0..40 {
        net.success(a, id);
        assert_eq!(net.read(b, slot(id), 5 * MTU), pattern(id, 5 * MTU));
    }
}

#[test]
fn a_packet_is_in_memory_before_its_ack_leaves_even_out_of_order() {
    let data = pattern(0, 3 * MTU);
    for sending in [true, false] {
        let mut peer = Script::new();
        let at = peer.net.region(peer.end, &[0; 3 * MTU]);
        let room = Sge::Region { lkey: at.rkey, addr: 0, length: data.len() };
        peer.net.post_recv(peer.end, RecvWr::new(0, room));
        let op = if sending { DataOp::Send } else { DataOp::Write(reth(at, data.len())) };
        for (posn, part) in (0..3).zip(data.chunks(MTU)).rev() {
            let meth = Meth { fsn: Fsn(posn), ..place(0, 0, posn) };
            peer.net.record();
            peer.net.inject(1, 0, &peer.header(Body::Data(Data { meth, op })), part);
            assert_eq!(peer.net.read(peer.end, at.offset(usize::from(posn) * MTU), MTU), part);
            assert!(peer.net.log.is_empty());
            peer.net.run_for(MOMENT);
            assert_eq!(peer.net.acks_of(0).len(), 1);
        }
    }
}

#[test]
fn a_fence_holds_its_request_and_later_ones_until_earlier_ones_complete() {
    let (mut net, a, b) = pair();
    let at = net.region(b, b"old.");
    net.lose(|sent| sent.host == 1 && sent.data().is_some());
    net.post_send(a, SendWr::read(0, vec![0; 3], at));
    net.post_send(a, SendWr::write(1, b"new", at).fenced());
    net.post_send(a, SendWr::write(2, b"!", at.offset(3)));
    assert_eq!((net.soon(a), net.counts(1).packets_received), (vec![], 1));
    net.heal();
    assert_eq!(net.success(a, 0).data(), Some(&b"old"[..]));
    assert_eq!((net.outcomes(a, 2), net.read(b, at, 4)), (successes(1..3), b"new!".into()));
}

#[test]
fn a_fence_on_an_empty_write_holds_later_requests_too() {
    let (mut net, a, b) = first_withheld(|_, _| {});
    let at = net.region(b, b"..");
    net.post_send(a, SendWr::write(0, b"a", at));
    net.post_send(a, SendWr::write(1, b"", at).fenced());
    net.post_send(a, SendWr::write(2, b"b", at.offset(1)));
    assert_eq!((net.soon(a), net.read(b, at, 2)), (vec![], b"..".into()));
    net.heal();
    assert_eq!(net.outcomes(a, 3), successes(0..3));
}

#[test]
fn unordered_completion_is_chosen_for_each_tag_and_each_queue() {
    let mut net = Net::new(setup());
    let choose = |(_, tag): (usize, u8), attr: &mut TagAttr| {
        (attr.unordered_send, attr.unordered_recv) = (tag & 1 != 0, tag & 2 != 0);
    };
    let tags: [_; 4] = connect(&mut net, choose, |_, _| {});
    net.withhold(|meth| meth.msn == Msn(0));
    for (a, b) in tags {
        net.receives(b, 0..2, 8);
        net.sends(a, 0..2, 8);
    }
    net.run_for(ms(100));
    let early = tags.map(|(a, b)| (net.soon(a), net.soon(b)));
    let (none, second) = (Vec::new, || successes(1..2));
    assert_eq!(
        early,
        [(none(), none()), (second(), none()), (none(), second()), (second(), second())]
    );
    net.heal();
    tags.into_iter().for_each(|(_, b)| net.delivered(b, 0..1, 8));
}

#[test]
fn a_completion_fence_holds_only_its_own_request() {
    let (mut net, a, b) = first_withheld(unordered);
    net.receives(b, 0..1, 8);
    net.post_recv(b, RecvWr::new(1, vec![0; 8]).completion_fenced());
    net.receives(b, 2..4, 8);
    net.sends(a, 0..2, 8);
    net.post_send(a, SendWr::send(2, b"fenced").completion_fenced());
    net.sends(a, 3..4, 8);
    assert_eq!(net.soon(a), [(1, Success), (3, Success)]);
    assert_eq!(net.soon(b), successes(2..4));
    net.heal();
    assert_eq!(net.outcomes(a, 2), [(0, Success), (2, Success)]);
    net.delivered(b, 0..2, 8);
}
