//! The attributes that give a queue pair InfiniBand's order, lengths and errors.

use std::time::Duration;

use super::support::*;

/// In how many rounds of overlapping writes the memory differed from what their order gives.
fn stale_rounds(ordered: bool, last_bytes_last: bool) -> usize {
    const ROOM: usize = 12 * MTU;
    let mut net = rough(setup());
    let [(a, b)] = connect(
        &mut net,
        |_, _| {},
        |rtr, _| {
            (rtr.ordered_writes, rtr.last_bytes_last) = (ordered, last_bytes_last);
        },
    );
    let at = net.region(b, &[0; ROOM]);
    let mut expected = vec![0; ROOM];
    let is_stale = |&round: &u64| {
        for id in 0..8 {
            let mixed = (round * 8 + id) as usize * 7919;
            let (start, len) = (mixed % (4 * MTU), 1 + mixed / 13 % (8 * MTU));
            let bytes = pattern(round * 8 + id, len);
            expected[start..][..len].copy_from_slice(&bytes);
            net.post_send(a, SendWr::write(id, bytes, at.offset(start)));
        }
        assert_eq!(net.outcomes(a, 8), successes(0..8));
        let found = net.read(b, at, ROOM);
        std::mem::replace(&mut expected, found) != expected
    };
    (0..60).filter(is_stale).count()
}

#[test]
fn where_ordered_writes_overlap_the_later_one_stays_despite_loss_and_reordering() {
    assert_eq!([stale_rounds(true, false), stale_rounds(true, true)], [0, 0]);
    assert!(stale_rounds(false, false) > 0, "the network is too kind to show anything");
}

#[test]
fn an_ordered_write_waits_for_none_before_it_and_spares_other_regions_at_its_address() {
    let mut net = Net::new(setup());
    let [(a, b)] = connect(&mut net, |_, _| {}, |rtr, _| rtr.ordered_writes = true);
    let (one, other) = (net.region(b, b"......"), net.region(b, b"......"));
    net.withhold(|meth| meth.msn.0 < 2);
    net.post_send(a, SendWr::write(0, b"first", one));
    net.post_send(a, SendWr::write(1, b"second", other));
    net.post_send(a, SendWr::write(2, b"33", one.offset(1)));
    assert_eq!((net.soon(a), net.read(b, one, 6)), (vec![], b".33...".to_vec()));
    net.heal();
    assert_eq!(net.outcomes(a, 3), successes(0..3));
    assert_eq!([net.read(b, one, 6), net.read(b, other, 6)], [b"f33st.", b"second"]);
}

#[test]
fn a_send_that_is_too_long_by_what_could_be_padding_fails_if_the_peer_declares_that() {
    for (len, excess) in [(4, 1), (64, 2), (MTU, 3), (3 * MTU, 1)] {
        let mut net = Net::new(setup());
        let [(a, b)] = connect(&mut net, |_, _| {}, |rtr, _| rtr.peer_declares_padding = true);
        net.receives(b, 0..1, len - excess);
        net.sends(a, 0..1, len);
        assert_eq!(
            [net.outcomes(a, 1), net.outcomes(b, 1)],
            [[(0, RemInvReqErr)], [(0, LocLenErr)]]
        );
    }
}

#[test]
fn a_send_from_our_own_kind_with_a_lesser_mtu_fails_and_is_not_cut_short() {
    let setup = Setup { mtu: Mtu::Mtu1024, ..one_quiet_flow() };
    let mut peer = Script::with(setup, |rtr, _| {
        (rtr.peer_declares_padding, rtr.peer_sends_last) = (true, true);
    });
    peer.net.receives(peer.end, 0..1, 4096);
    let nak = peer.deliver(place(0, 0, 0), DataOp::Send, &[7; 256]);
    assert_eq!(nak.status, AckStatus::Nak(NakCode::InvalidRequest));
}

#[test]
fn the_receive_of_a_write_with_immediate_tells_of_its_bad_key() {
    let (mut net, a, b) = pair();
    net.receives(b, 0..2, 0);
    net.post_send(a, SendWr::write_with_imm(0, b"x", RemoteAddr { addr: 0, rkey: Key(1) }, 7));
    assert_eq!(net.outcomes(a, 1), [(0, RemAccessErr)]);
    assert_eq!(net.outcomes(b, 2), [(0, LocAccessErr), (1, WrFlushErr)]);
}

/// A connection that fails as a NIC's does, with eight attempts of `timeout` each.
fn like_a_nic(timeout: u8) -> (Net, End, End) {
    let mut net = Net::new(setup());
    let [(a, b)] = connect(
        &mut net,
        |_, _| {},
        |rtr, rts| {
            (rtr.infiniband_errors, rts.timeout) = (true, timeout);
        },
    );
    net.receives(b, 0..1, 8);
    net.sends(a, 0..1, 8);
    net.delivered(b, 0..1, 8);
    net.success(a, 0);
    (net, a, b)
}

#[test]
fn a_peer_in_init_or_reset_or_destroyed_is_given_up_after_the_queue_pairs_own_timeout() {
    const ALL_ATTEMPTS: Duration = Duration::from_nanos(8 * (4096 << 14));
    let absences: [fn(&mut Net, End); 3] = [
        |net, b| net.modify(b, Transition::Reset),
        |net, b| {
            net.modify(b, Transition::Reset);
            net.modify(b, Transition::Init(Access::all()));
        },
        |net, b| {
            let now = net.now();
            net.engine(b.host).destroy_qp(now, b.qp, b.tag);
        },
    ];
    for absence in absences {
        let (mut net, a, b) = like_a_nic(14);
        absence(&mut net, b);
        let start = net.now();
        net.sends(a, 1..2, 8);
        assert_eq!(net.outcomes(a, 1), [(1, RetryExcErr)]);
        assert!(
            (ALL_ATTEMPTS..ALL_ATTEMPTS + ms(50)).contains(&(net.now() - start)),
            "{:?}",
            net.now() - start
        );
    }
}

#[test]
fn with_a_timeout_of_zero_a_silent_peer_is_never_given_up() {
    let (mut net, a, b) = like_a_nic(0);
    let at = net.region(b, &pattern(1, 9 * MTU));
    net.post_send(a, SendWr::read(1, vec![0; 9 * MTU], at));
    net.post_send(a, SendWr::write(2, b"x", at));
    // The read is acknowledged and not answered, and the write not even acknowledged.
    net.lose(|sent| sent.data().is_some_and(|data| sent.host == 1 || data.meth.msn == Msn(2)));
    assert_eq!(net.soon(a), []);
    net.lose(|_| true);
    net.run_for(10 * QP_TIMEOUT);
    net.heal();
    assert_eq!(net.outcomes(a, 2), successes(1..3));
}

#[test]
fn an_atomic_with_a_bad_local_key_runs_and_then_fails() {
    let (mut net, a, b) = like_a_nic(14);
    let at = net.region(b, &[0; 8]);
    let mut wr = SendWr::fetch_add(1, at, 5);
    wr.sg_list = Sge::Region { lkey: Key(1), addr: 0, length: 8 }.into();
    net.post_send(a, wr);
    assert_eq!(net.outcomes(a, 1), [(1, LocProtErr)]);
    assert_eq!(net.read(b, at, 8), 5_u64.to_ne_bytes());
}

#[test]
fn a_shared_queue_can_be_resized_to_no_less_than_it_holds() {
    let (mut net, _, b) = pair();
    let engine = net.engine(b.host);
    let srq = engine.create_srq(b.pd, 1).unwrap();
    engine.post_srq_recv(srq, RecvWr::empty(0)).unwrap();
    assert!(engine.post_srq_recv(srq, RecvWr::empty(1)).is_err());
    engine.resize_srq(srq, 2).unwrap();
    engine.post_srq_recv(srq, RecvWr::empty(1)).unwrap();
    assert!(engine.resize_srq(srq, 1).is_err());
}
