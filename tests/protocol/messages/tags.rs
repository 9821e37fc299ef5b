//! Tags: queues that share flows and nothing else (10.6).

use super::support::*;

#[test]
fn of_256_tags_those_that_stall_or_fail_hold_up_no_other() {
    let mut net = rough(setup());
    let tags: [_; 256] = connect(&mut net, |_, _| {}, |_, _| {});
    let (stalls, fails) = (|end: End| end.tag.0 % 8 == 1, |end: End| end.tag.0 % 8 == 2);
    let ids = |end: End| 4 * u64::from(end.tag.0)..4 * u64::from(end.tag.0) + 4;
    for (a, b) in tags {
        if !stalls(b) {
            net.receives(b, ids(b), if fails(b) { MTU } else { 3 * MTU });
        }
        net.sends(a, ids(a), 2 * MTU + 1);
    }
    for (a, b) in tags.into_iter().filter(|&(a, _)| !stalls(a)) {
        let sent = net.outcomes(a, 4);
        if fails(a) {
            assert_eq!((sent[0].1, net.outcomes(b, 4)[0].1), (RemInvReqErr, LocLenErr));
        } else {
            assert_eq!(sent, successes(ids(a)));
            net.delivered(b, ids(b), 2 * MTU + 1);
        }
    }
    net.run_for(2 * QP_TIMEOUT);
    for (a, b) in tags.into_iter().filter(|&(a, _)| stalls(a)) {
        net.receives(b, ids(b), 3 * MTU);
        net.delivered(b, ids(b), 2 * MTU + 1);
        assert_eq!(net.outcomes(a, 4), successes(ids(a)));
    }
    let failed: Vec<_> = tags.iter().filter(|(a, _)| fails(*a)).map(|(a, _)| a.tag).collect();
    for end in [tags[0].0, tags[0].1] {
        let stats = net.stats(end);
        assert_eq!((stats.state, &stats.failed_tags), (QpState::Rts, &failed));
    }
}

#[test]
fn a_missing_message_holds_only_its_own_tag() {
    let (mut net, [(a, b), (a1, b1)]) = tagged(setup());
    net.withhold(|meth| meth.tag == Tag(0) && meth.msn == Msn(0));
    for (a, b) in [(a, b), (a1, b1)] {
        net.receives(b, 0..3, 8);
        net.sends(a, 0..3, 8);
    }
    net.delivered(b1, 0..3, 8);
    assert_eq!((net.soon(a1), net.soon(b)), (successes(0..3), vec![]));
    net.heal();
    net.delivered(b, 0..3, 8);
}

#[test]
fn every_tag_gets_its_cdmsn() {
    let mut setup = one_quiet_flow();
    setup.profile.flows.train = 64;
    let (mut net, tags) = tagged::<4>(setup);
    for (a, b) in tags {
        net.receives(b, 0..2, 8);
        net.sends(a, 0..2, 8);
    }
    // The receiver then takes all the packets as one batch.
    net.stop(1, MOMENT);
    net.run_for(2 * MOMENT);
    for (a, _) in tags {
        assert!(net.acks_of(1).iter().any(|ack| (ack.tag, ack.cdmsn) == (a.tag, Msn(1))), "{a:?}");
    }
}

#[test]
fn an_ack_names_the_tag_of_the_latest_packet_even_of_a_duplicate() {
    let mut peer = Script::new();
    let write = DataOp::Write(reth(peer.net.region(peer.end, &[0; 4]), 4));
    // The last is the first again.
    for (fsn, tag, msn, cdmsn) in [(0, 0, 0, 0), (1, 0, 1, 1), (2, 1, 0, 0), (0, 0, 0, 1)] {
        let meth = Meth { fsn: Fsn(fsn), tag: Tag(tag), ..place(msn, 0, 0) };
        let ack = peer.raw(meth, write, b"data").unwrap();
        assert_eq!((ack.tag, ack.cdmsn), (Tag(tag), Msn(cdmsn)));
    }
}

#[test]
fn a_tag_that_fails_while_its_sender_waits_leaves_the_flows() {
    let (mut net, [(a, b), (a1, b1)]) = tagged(one_quiet_flow());
    net.receives(b, 0..3, MTU);
    net.sends(a, 0..3, 20 * MTU);
    assert_eq!(net.soon(a), [(0, RemInvReqErr), (1, WrFlushErr), (2, WrFlushErr)]);
    assert!(net.stats(a).flows.iter().all(|flow| flow.in_flight == 0));
    assert_eq!(net.events(0), [Event::TagFatal { qp_num: a.qp, tag: a.tag, status: RemInvReqErr }]);
    net.record();
    net.run_for(2 * QP_TIMEOUT);
    assert!(net.data_of(0).is_empty() && net.is_idle());
    // More FSNs than a receiver can track, so the abandoned ones must have been skipped.
    net.receives(b1, 0..1, 600 * MTU);
    net.sends(a1, 0..1, 600 * MTU);
    net.delivered(b1, 0..1, 600 * MTU);
    assert_eq!((net.state(a), net.state(a1)), (QpState::Error, QpState::Rts));
}

#[test]
fn a_tag_that_the_peer_lacks_gets_a_brnr_until_its_retries_run_out() {
    let mut net = Net::new(setup());
    let [(a, b)] = create_tags(&mut net, |_, _| {});
    let lonely = net.create_tag(a, 9, |_| {});
    net.join(a, b, |_, rts| rts.rnr_retry = 1);
    net.record();
    net.sends(lonely, 0..1, 8);
    assert_eq!(net.outcomes(lonely, 1), [(0, RnrRetryExcErr)]);
    assert!(net.acks_of(1).iter().all(|ack| ack.status == brnr(BACKOFF)));
    net.receives(b, 0..1, 8);
    net.sends(a, 0..1, 8);
    net.delivered(b, 0..1, 8);
}

#[test]
fn a_tag_is_added_once_in_reset_and_has_the_domain_of_its_queue_pair() {
    let (mut net, [(a, b), (a1, _)]) = tagged(setup());
    let attr = TagAttr::new(a.cq, a.cq);
    assert!(matches!(net.engine(0).create_tag(a.qp, Tag(2), attr), Err(Error::State { .. })));
    let fresh = net.create_qp(0, |_| {});
    assert_eq!(net.engine(0).create_tag(fresh.qp, Tag(0), attr), Err(Error::TagExists(Tag(0))));

    let target = net.region(b, &[0; 4]);
    for (id, owner, status) in [(0, a, Success), (1, fresh, LocProtErr)] {
        let source = Sge::Region { lkey: net.region(owner, b"data").rkey, addr: 0, length: 4 };
        net.post_send(a1, SendWr::write(id, source, target));
        assert_eq!(net.soon(a1), [(id, status)]);
    }
}

#[test]
fn a_queue_pair_lasts_as_long_as_any_of_its_tags() {
    let (mut net, [(a, b), (a1, b1)]) = tagged(setup());
    let now = net.now();
    net.engine(1).destroy_qp(now, b.qp, b.tag);
    net.sends(a, 0..1, 8);
    net.receives(b1, 0..1, 8);
    net.sends(a1, 0..1, 8);
    assert_eq!((net.soon(a), net.soon(a1)), (vec![(0, RemOpErr)], successes(0..1)));
    net.engine(1).destroy_qp(now, b1.qp, b1.tag);
    assert_eq!(net.engine(1).stats().qps, []);
}
