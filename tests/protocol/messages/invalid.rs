//! Packets that a peer should not have sent (5.5).

use super::support::*;

const INVALID: AckStatus = AckStatus::Nak(NakCode::InvalidRequest);

/// Hands over what `body` makes of a region, and expects a NAK and the end of both tags.
fn ends_the_queue_pair(body: impl Fn(RemoteAddr) -> Body) -> Counters {
    let mut peer = Script::new();
    let at = peer.net.region(peer.end, &[0; 16]);
    peer.net.receives(peer.other, 0..1, 8);
    peer.inject(body(at), &[]);
    assert_eq!(peer.net.acks_of(0).pop().map(|ack| ack.status), Some(INVALID));
    assert_eq!(peer.net.events(0), [Event::QpFatal { qp_num: peer.end.qp, status: RemInvReqErr }]);
    assert_ne!(peer.net.wait(peer.other).status, Success);
    assert_eq!(peer.net.read(peer.end, at, 16), [0; 16]);
    peer.net.counts(0)
}

fn first(op: DataOp) -> Body {
    Body::Data(Data { meth: place(0, 0, 0), op })
}

#[test]
fn a_misaligned_atomic_ends_the_queue_pair() {
    for op in [DataOp::FetchAdd, DataOp::CmpSwap] {
        ends_the_queue_pair(|at| {
            first(op(AtomicEth { addr: 4, rkey: at.rkey, swap_or_add: 1, compare: 0 }))
        });
    }
}

#[test]
fn a_reserved_or_unsupported_opcode_ends_the_queue_pair() {
    // Among them are the three that are reserved for other atomics.
    let reserved = [0xc5, 0xce, 0xd3].into_iter().chain(0xc8..=0xcb).chain(0xd6..=0xdd);
    for body in reserved.map(Body::Undefined).chain([first(DataOp::ReliableControl)]) {
        assert_eq!(ends_the_queue_pair(|_| body).dropped_bad_opcode, 1);
    }
}

#[test]
fn a_forbidden_empty_write_ends_the_queue_pair() {
    for op in [DataOp::Write, DataOp::WriteImm] {
        assert_eq!(ends_the_queue_pair(|at| first(op(reth(at, 0)))).dropped_zero_length, 1);
    }
}

#[test]
fn a_packet_of_another_transport_is_dropped_in_silence() {
    let mut peer = Script::new();
    for opcode in [0x04, 0x24, 0x44, 0x64, 0x84, 0xa4, 0xe0] {
        peer.inject(Body::Undefined(opcode), &[0; 32]);
        assert!(peer.net.log.is_empty());
    }
    assert_eq!((peer.net.counts(0).dropped_foreign_transport, peer.net.events(0)), (7, vec![]));
}

#[test]
fn a_packet_that_contradicts_its_write_fails_the_tag_and_is_not_placed() {
    type Second = fn(RemoteAddr) -> (u16, DataOp, usize);
    let seconds: [Second; 7] = [
        |at| (1, DataOp::Write(reth(at.offset(1), 2 * MTU)), MTU),
        |at| (1, DataOp::Write(reth(at, 3 * MTU)), MTU),
        |at| (1, DataOp::Write(Reth { rkey: Key(!at.rkey.0), ..reth(at, 2 * MTU) }), MTU),
        |at| (2, DataOp::Write(reth(at, 2 * MTU)), MTU),
        |at| (1, DataOp::Write(reth(at, 2 * MTU)), MTU + 4),
        |at| (1, DataOp::Write(reth(at, 2 * MTU)), MTU - 4),
        |_| (1, DataOp::SendLast, MTU),
    ];
    for second in seconds {
        let mut peer = Script::new();
        let at = peer.net.region(peer.end, &[0; 4 * MTU]);
        peer.deliver(place(0, 0, 0), DataOp::Write(reth(at, 2 * MTU)), &[0; MTU]);
        let (posn, op, len) = second(at);
        let nak = peer.deliver(place(0, 0, posn), op, &vec![1; len]);
        assert_eq!((nak.status, nak.cumulative, nak.cdmsn), (INVALID, Fsn(1), Msn(0)), "{op:?}");
        assert_eq!(peer.net.read(peer.end, at, 4 * MTU), [0; 4 * MTU]);
        assert_eq!(
            [peer.end, peer.other].map(|end| peer.net.state(end)),
            [QpState::Error, QpState::Rts]
        );
        assert_eq!(peer.net.engine(0).stats().pinned_ranges, 0);
    }
}

#[test]
fn a_packet_outside_the_window_has_no_effect_not_even_its_una() {
    let mut peer = Script::new();
    let at = peer.net.region(peer.end, b"....");
    let write = DataOp::Write(reth(at, 4));
    peer.deliver(place(0, 0, 0), write, b"good");
    for (fsn, una) in [(0, 0), (300, 2), (20_000, 20_000), (40_000, 5)] {
        let meth = Meth { fsn: Fsn(fsn), una: Fsn(una), ..place(1, 0, 0) };
        let ack = peer.raw(meth, write, b"late").unwrap();
        assert_eq!((ack.status, ack.cumulative, ack.max), (AckStatus::InOrder, Fsn(0), Fsn(0)));
    }
    assert_eq!(peer.net.read(peer.end, at, 4), b"good");
}

#[test]
fn the_flow_is_checked_first_then_the_message_then_the_contents() {
    let mut peer = Script::new();
    let bad_key = DataOp::Write(Reth { addr: 0, rkey: Key(1), len: 4 });
    let empty = DataOp::Write(Reth::default());
    for op in [bad_key, empty] {
        let outside = Meth { fsn: Fsn(5000), ..place(0, 0, 0) };
        assert_eq!(peer.raw(outside, op, b"").unwrap().status, AckStatus::InOrder);
    }
    for op in [bad_key, empty] {
        assert_eq!(peer.deliver(place(0x8000, 0, 0), op, b"").status, brnr(BACKOFF));
    }
    assert_eq!(peer.deliver(place(0, 0, 9), DataOp::Send, &[0; 2 * MTU]).status, brnr(BACKOFF));
    assert_eq!(peer.net.events(0), []);
    let nak = peer.deliver(place(0, 0, 9), bad_key, b"beyond its end");
    assert_eq!(nak.status, AckStatus::Nak(NakCode::AddressInvalid));
}

#[test]
fn each_kind_of_nak_fails_its_request_and_is_counted() {
    let naks = [(0x61, RemInvReqErr), (0x62, RemAccessErr), (0x63, RemOpErr), (0x65, RemOpErr)];
    for (index, (code, status)) in naks.into_iter().enumerate() {
        let mut peer = Script::new();
        peer.net.sends(peer.end, 0..2, 8);
        let sent = peer.sent_within(MOMENT);
        peer.answer(&sent[1], AckStatus::from(code));
        assert_eq!(peer.net.soon(peer.end), [], "the earlier request is seen through first");
        peer.answer(&sent[0], AckStatus::InOrder);
        assert_eq!(peer.net.soon(peer.end), [(0, Success), (1, status)]);
        let counts = peer.net.counts(0);
        let by_code = [
            counts.invalid_request_naks_received,
            counts.address_naks_received,
            counts.operational_naks_received,
            counts.unrecognized_naks_received,
        ];
        assert_eq!(by_code, std::array::from_fn(|at| u64::from(at == index)));
    }
}
