//! Where a send ends (5.2.5, 8.8.3).

use super::support::*;

#[test]
fn send_last_is_chosen_by_the_device_or_by_the_queue_pair() {
    for (device, own) in [(true, None), (false, None), (true, Some(false)), (false, Some(true))] {
        let mut setup = one_quiet_flow();
        setup.profile.packets.send_last = device;
        let mut peer = Script::with(setup, |rtr, _| {
            std::sync::Arc::make_mut(&mut rtr.profile).packets.send_last = own.unwrap_or(device);
        });
        let data = || vec![0; 2 * MTU];
        peer.net.post_send(peer.end, SendWr::send(0, data()));
        peer.net.post_send(peer.end, SendWr::send_with_imm(1, data(), 7));
        peer.net.post_send(peer.end, SendWr::send_with_inv(2, data(), Key(8)));
        let plain = if own.unwrap_or(device) { DataOp::SendLast } else { DataOp::Send };
        let ends = [plain, DataOp::SendImmPresent(7), DataOp::SendInvalidate(Key(8))];
        let sent: Vec<_> = peer.sent_within(MOMENT).iter().map(|data| data.op).collect();
        assert_eq!(sent, ends.map(|end| [DataOp::Send, end]).concat());
    }
}

fn without_send_last() -> Setup {
    let mut setup = setup();
    setup.profile.packets.send_last = false;
    setup
}

#[test]
fn without_send_last_a_send_ends_on_a_short_packet_or_a_full_receive() {
    let mut net = rough(without_send_last());
    let (a, b) = net.connect(0, 1);
    for (len, room) in
        [(0, MTU), (5, 4 * MTU), (3 * MTU + 1, 8 * MTU), (MTU, MTU), (4 * MTU, 4 * MTU)]
    {
        net.receives(b, 0..10, room);
        net.sends(a, 0..10, len);
        net.delivered(b, 0..10, len);
    }
}

#[test]
fn without_send_last_a_send_that_runs_past_a_full_receive_still_fails_both_ends() {
    let (mut net, [(a, b)]) = tagged(without_send_last());
    net.receives(b, 0..2, MTU);
    net.sends(a, 0..1, 2 * MTU);
    assert_eq!((net.soon(a), net.state(b)), (vec![(0, RemInvReqErr)], QpState::Error));
}

#[test]
fn a_send_longer_than_its_receive_fails_unless_the_excess_could_be_padding() {
    let fits = [(8, 7), (8, 5), (2 * MTU, 2 * MTU - 3)];
    let too_long =
        [(8, 4), (7, 6), (1, 0), (MTU + 1, MTU), (2 * MTU, MTU), (2 * MTU, MTU - 1), (9 * MTU, 4)];
    for (len, room) in fits.into_iter().chain(too_long) {
        let (mut net, a, b) = pair();
        let guarded = net.region(b, &vec![0xee; room + 8]);
        net.post_recv(b, RecvWr::new(0, Sge::Region { lkey: guarded.rkey, addr: 0, length: room }));
        net.sends(a, 0..1, len);
        let (received, sent) = (net.wait(b), net.wait(a));
        if fits.contains(&(len, room)) {
            assert_eq!((received.status, received.byte_len, sent.status), (Success, room, Success));
            assert_eq!(net.read(b, guarded, room), pattern(0, len)[..room]);
        } else {
            assert_eq!(
                (received.status, sent.status),
                (LocLenErr, RemInvReqErr),
                "{len} in {room}"
            );
            assert!(net.counts(1).invalid_request_naks_sent > 0);
        }
        assert_eq!(net.read(b, guarded.offset(room), 8), [0xee; 8]);
    }
}

#[test]
fn undisclosed_padding_is_cut_from_a_write_and_from_a_read_response() {
    let mut peer = Script::new();
    let at = peer.net.region(peer.end, b"........");
    peer.raw(place(0, 0, 0), DataOp::Write(reth(at, 5)), b"hello???");
    assert_eq!(peer.net.read(peer.end, at, 8), b"hello...");
    peer.net.post_send(peer.end, SendWr::read(0, vec![0; 1], at));
    let sent = peer.sent_within(MOMENT);
    peer.answer(&sent[0], AckStatus::InOrder);
    peer.raw(Meth { fsn: Fsn(1), ..place(0, 0, 0) }, DataOp::ReadResponse, b"x???");
    assert_eq!(peer.net.success(peer.end, 0).data(), Some(&b"x"[..]));
}

#[test]
fn any_excess_of_up_to_three_bytes_is_forgiven_unless_padding_is_declared() {
    let mut peer = Script::new();
    peer.net.receives(peer.end, 0..2, 4);
    peer.raw(place(0, 0, 0), DataOp::SendLast, b"five!");
    assert_eq!(peer.net.success(peer.end, 0).data(), Some(&b"five"[..]));
    let padded = Meth { fsn: Fsn(1), pad: 3, ..place(1, 1, 0) };
    let nak = peer.raw(padded, DataOp::SendLast, b"five!").unwrap();
    assert_eq!(nak.status, AckStatus::Nak(NakCode::InvalidRequest));
    assert_eq!(peer.net.soon(peer.end), [(1, LocLenErr)]);
}
