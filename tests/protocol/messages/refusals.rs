//! Refusals and NAKs that must not lead to a storm, a standstill or the wrong message's end.

use metaroce::proto::{Arrival, LengthOnly};
use metaroce::wire;

use super::support::*;

/// Refuses all that the engine sends, for at most `span`. Returns how many packets that was.
fn refuse_everything(peer: &mut Script, mut sent: Vec<Data>, span: std::time::Duration) -> usize {
    let (end, mut count) = (peer.net.now() + span, 0);
    while peer.net.now() < end && peer.net.state(peer.end) == QpState::Rts && count < 5000 {
        match sent.pop() {
            Some(packet) => {
                count += 1;
                peer.answer(&packet, brnr(ms(10)));
                sent = peer.sent_within(us(0));
            }
            None => sent = peer.sent_within(MOMENT),
        }
    }
    count
}

#[test]
fn a_message_that_is_refused_after_part_was_taken_backs_off_and_fails_in_the_end() {
    let mut peer = Script::new();
    peer.net.sends(peer.end, 0..1, 2 * MTU);
    let sent = peer.sent_within(MOMENT);
    peer.answer(&sent[0], AckStatus::InOrder);
    let refused = refuse_everything(&mut peer, vec![sent[1]], QP_TIMEOUT);
    assert!((2..100).contains(&refused), "{refused} packets");
    assert_eq!(peer.net.soon(peer.end), [(0, RnrRetryExcErr)]);
}

#[test]
fn a_response_that_is_always_refused_backs_off_and_fails_in_the_end() {
    let mut peer = Script::new();
    let at = peer.net.region(peer.end, b"data");
    peer.deliver(place(0, 0, 0), DataOp::Read(reth(at, 4)), &[]);
    let sent = peer.sent_within(MOMENT);
    let refused = refuse_everything(&mut peer, sent, 2 * QP_TIMEOUT);
    assert!((2..1000).contains(&refused), "{refused} packets");
    assert_eq!(peer.net.state(peer.end), QpState::Error);
}

#[test]
fn two_ends_that_read_from_each_other_do_not_wait_for_each_other() {
    for (responses, flows, packets) in [(1, 1, 300), (2, 1, 1000), (1, 4, 2000), (3, 16, 4000)] {
        let mut setup = setup();
        (setup.profile.limits.responses, setup.profile.flows.transmit) = (responses, flows);
        setup.profile.rnr.hrnr_limit = ms(10_000);
        let (mut net, [(a, b)]) = tagged(setup);
        let len = packets * MTU;
        for (reader, holder) in [(a, b), (b, a)] {
            let memory = Box::new(LengthOnly(len));
            let rkey = net.engine(holder.host).reg_mr(holder.pd, 0, memory, Access::all()).unwrap();
            for id in 0..12 {
                net.post_send(reader, SendWr::read(id, vec![0; len], RemoteAddr { addr: 0, rkey }));
            }
        }
        for end in [a, b] {
            assert_eq!(net.outcomes(end, 12), successes(0..12), "{responses} {flows} {packets}");
        }
    }
}

#[test]
fn a_nak_counts_only_if_its_fsn_tag_and_msn_name_one_packet() {
    let mut peer = Script::new();
    peer.net.sends(peer.end, 0..1, 4);
    let packet = peer.sent_within(MOMENT)[0];
    let nak = AckStatus::Nak(NakCode::OperationalError);
    for meth in [Meth { msn: Msn(9), ..packet.meth }, Meth { tag: Tag(1), ..packet.meth }] {
        peer.answer(&Data { meth, ..packet }, nak);
        assert_eq!(peer.net.soon(peer.end), []);
    }
    peer.answer(&packet, nak);
    assert_eq!(peer.net.soon(peer.end), [(0, RemOpErr)]);
}

#[test]
fn the_nak_for_a_reserved_atomic_names_its_packet() {
    for opcode in [0xd3, 0xd6, 0xd7] {
        let mut peer = Script::new();
        let meth = Meth { fsn: Fsn(5), tag: Tag(1), ..place(3, 0, 0) };
        let atomic =
            peer.header(Body::Data(Data { meth, op: DataOp::FetchAdd(AtomicEth::default()) }));
        let encoded = wire::encode(&atomic, &[]);
        // All that lies between the base header and the mCRC.
        peer.inject(Body::Undefined(opcode), &encoded[12..encoded.len() - 4]);
        let nak = peer.net.acks_of(0)[0];
        assert_eq!(nak.status, AckStatus::Nak(NakCode::InvalidRequest));
        assert_eq!((nak.cumulative, nak.max, nak.tag, nak.cdmsn), (Fsn(5), Fsn(5), Tag(1), Msn(3)));
        assert_eq!(peer.net.state(peer.end), QpState::Error);
    }
}

#[test]
fn a_mark_counts_on_a_duplicate_and_on_a_packet_beyond_the_window() {
    let mut peer = Script::new();
    peer.net.receives(peer.end, 0..1, 4);
    peer.deliver(place(0, 0, 0), DataOp::SendLast, b"once");
    for (fsn, marks) in [(0, 1), (5000, 2)] {
        let data = Data { meth: Meth { fsn: Fsn(fsn), ..place(0, 0, 0) }, op: DataOp::SendLast };
        let datagram = wire::encode(&peer.header(Body::Data(data)), b"once");
        let (now, arrival) = (peer.net.now(), Arrival::new(0, Net::addr(1, 0), true));
        peer.net.record();
        peer.net.engine(0).handle_datagram(now, &arrival, &datagram);
        peer.net.transmit();
        assert_eq!((peer.net.acks_of(0)[0].cnp, peer.net.counts(0).ce_received), (1, marks));
    }
}
