//! What becomes of work when a queue fails (5.3).

use super::support::*;

#[test]
fn a_flush_tells_delivered_requests_from_the_rest_and_returns_every_buffer() {
    let (mut net, a, b) = pair();
    let (local, remote) = (net.region(a, &[0; 8]), net.region(b, &[0; 2 * MTU]));
    net.receives(b, 0..3, 2 * MTU);
    net.withhold(|meth| meth.posn == Posn(1));
    net.sends(a, 0..1, 2 * MTU);
    net.sends(a, 1..2, 8);
    net.post_send(a, SendWr::write(2, vec![2; 2 * MTU], remote).unsignaled());
    net.post_send(a, SendWr::read(3, Sge::Region { lkey: local.rkey, addr: 0, length: 8 }, remote));
    net.run_for(MOMENT);
    let expected = [
        vec![(WrFlushErr, 2 * MTU), (CompleteFlushed, 8), (WrFlushErr, 2 * MTU), (WrFlushErr, 8)],
        vec![(WrFlushErr, 2 * MTU), (CompleteFlushed, 2 * MTU), (WrFlushErr, 2 * MTU)],
    ];
    for (end, expected) in [a, b].into_iter().zip(expected) {
        assert!(net.engine(end.host).stats().pinned_ranges > 0);
        net.modify(end, Transition::Error);
        let wcs = net.completions(end);
        assert!(wcs.iter().map(|wc| wc.wr_id).eq(0..expected.len() as u64));
        assert!(wcs.iter().map(|wc| (wc.status, wc.sg_list.byte_len())).eq(expected), "{wcs:?}");
        assert_eq!(net.engine(end.host).stats().pinned_ranges, 0);
    }
}

#[test]
fn requests_before_a_failure_succeed_and_it_is_reported_before_the_flushes() {
    for seed in 0..20 {
        let setup = setup();
        let mut net = rough(Setup { seed: setup.seed + seed, ..setup });
        let (a, b) = net.connect(0, 1);
        net.receives(b, 0..5, 3 * MTU);
        net.receives(b, 5..6, MTU);
        net.receives(b, 6..10, 3 * MTU);
        net.sends(a, 0..10, 3 * MTU);
        net.delivered(b, 0..5, 3 * MTU);
        assert_eq!(net.outcomes(a, 5), successes(0..5));
        for (end, cause) in [(a, RemInvReqErr), (b, LocLenErr)] {
            let rest = net.outcomes(end, 5);
            assert_eq!(rest[0], (5, cause));
            assert!(
                rest[1..].iter().all(|(_, status)| matches!(status, WrFlushErr | CompleteFlushed))
            );
        }
    }
}

#[test]
fn an_error_flushes_later_posts_and_lasts_until_reset() {
    let (mut net, a, b) = pair();
    net.modify(b, Transition::Error);
    net.sends(a, 0..1, 8);
    assert_eq!(net.soon(a), [(0, RemOpErr)]);
    net.run_for(2 * QP_TIMEOUT);
    net.record();
    net.sends(a, 1..2, 8);
    net.receives(a, 2..3, 8);
    assert_eq!((net.soon(a), net.log.len()), (vec![(1, WrFlushErr), (2, WrFlushErr)], 0));
    let (now, rtr) = (net.now(), net.rtr_attr(b));
    for onward in
        [Transition::Init(Access::all()), Transition::Rtr(rtr), Transition::Rts(RtsAttr::default())]
    {
        assert!(matches!(net.engine(0).modify_qp(now, a.qp, onward), Err(Error::State { .. })));
    }
}

#[test]
fn reset_is_the_way_back_for_every_tag() {
    let (mut net, tags @ [(a, b), (a1, b1)]) = tagged(setup());
    let at = net.region(b, &[0; 8]);
    net.post_recv(b, RecvWr::new(9, Sge::Region { lkey: at.rkey, addr: 0, length: 8 }));
    net.receives(b1, 0..1, 4);
    net.sends(a1, 0..1, 8);
    assert_eq!((net.soon(a1), net.soon(b1)), (vec![(0, RemInvReqErr)], vec![(0, LocLenErr)]));
    net.modify(a, Transition::Reset);
    net.modify(b, Transition::Reset);
    assert_eq!((net.soon(b), net.engine(1).stats().pinned_ranges), (vec![], 0));
    // The checker cannot know that the FSNs begin again.
    net.checker = None;
    net.join(a, b, |rtr, rts| (rtr.rq_psn, rts.sq_psn) = (Psn(77), Psn(77)));
    for (a, b) in tags {
        net.receives(b, 0..3, 5 * MTU);
        net.sends(a, 0..3, 5 * MTU);
        net.delivered(b, 0..3, 5 * MTU);
    }
}

#[test]
fn a_full_completion_queue_is_reported_once_and_once_for_each_tag() {
    for fails in [true, false] {
        let mut setup = setup();
        setup.profile.limits.fail_on_cq_overflow = fails;
        let mut net = Net::new(setup);
        let cq = net.engine(1).create_cq(2).unwrap();
        let small = |(host, tag), attr: &mut TagAttr| {
            if host == 1 && tag < 2 {
                attr.recv_cq = cq;
            }
        };
        let tags: [_; 3] = connect(&mut net, small, |_, _| {});
        for (a, b) in tags {
            net.receives(b, 0..5, 8);
            net.sends(a, 0..5, 8);
            net.run_for(MOMENT);
        }
        let [b0, b1, b2] = tags.map(|(_, b)| b);
        let lost = |b: End| Event::CompletionLost { qp_num: b.qp, tag: b.tag };
        let mut events = net.events(1);
        events.retain(|event| !matches!(event, Event::TagFatal { status: CqOverflow, .. }));
        assert_eq!(events, [Event::CqErr(cq), lost(b0), lost(b1)]);
        assert_eq!(net.stats(b0).failed_tags.len(), if fails { 2 } else { 0 });
        assert_eq!((net.soon(End { cq, ..b0 }), net.soon(b2)), (successes(0..2), successes(0..5)));
    }
}

#[test]
fn a_nak_is_not_lost_to_the_acks_that_fall_due_with_it() {
    let (mut net, [(a, b), (a1, b1)]) = tagged(one_quiet_flow());
    net.receives(b, 0..1, 4);
    net.receives(b1, 0..2, 8);
    for (end, id) in [(a1, 0), (a, 0), (a1, 1)] {
        net.sends(end, id..id + 1, 8);
        net.transmit();
    }
    // The receiver then takes all the packets as one batch.
    net.stop(1, MOMENT / 2);
    assert_eq!((net.soon(a), net.soon(a1)), (vec![(0, RemInvReqErr)], successes(0..2)));
}

#[test]
fn a_nak_that_is_lost_is_given_again_with_the_same_code() {
    type Case = (fn(RemoteAddr) -> SendWr, WcStatus);
    let cases: [Case; 3] = [
        (|at| SendWr::write(0, vec![0; 3 * MTU], at), RemAccessErr),
        (|at| SendWr::fetch_add(0, at.offset(1), 1), RemInvReqErr),
        (|_| SendWr::send(0, vec![0; 3 * MTU]), RemInvReqErr),
    ];
    for (request, status) in cases {
        let (mut net, a, b) = pair();
        let at = net.region(b, &[0; 16]);
        net.receives(b, 0..1, 16);
        net.lose(is_nak);
        net.post_send(a, request(at));
        assert_eq!((net.soon(a), net.state(b)), (vec![], QpState::Error));
        net.heal();
        assert_eq!(net.outcomes(a, 1), [(0, status)]);
    }
}

#[test]
fn wqe_timeout_fails_a_request_that_takes_too_long() {
    let mut setup = setup();
    setup.profile.limits.wqe_timeout = Some(ms(300));
    let (mut net, [(a, _), (a1, b1)]) = tagged(setup);
    net.receives(b1, 0..1, 8);
    net.sends(a1, 0..1, 8);
    net.sends(a, 0..2, 8);
    assert_eq!(net.outcomes(a, 2), [(0, RespTimeoutErr), (1, WrFlushErr)]);
    assert_eq!(net.now() - net.setup.start, ms(300));
    assert_eq!((net.soon(a1), net.state(a1)), (successes(0..1), QpState::Rts));
}

#[test]
fn a_response_that_cannot_be_delivered_is_reported_with_its_tag() {
    let (mut net, [(_, b), (a1, b1)]) = tagged(setup());
    let at = net.region(b, &[0; 8]);
    net.receives(b, 0..1, 8);
    net.lose(|sent| sent.host == 1);
    net.post_send(a1, SendWr::read(0, vec![0; 8], at));
    assert_eq!(net.outcomes(b, 1), [(0, RetryExcErr)]);
    let unanswered = Event::ResponseFailed { qp_num: b.qp, tag: b1.tag };
    assert_eq!(net.events(1), [unanswered, Event::QpFatal { qp_num: b.qp, status: RetryExcErr }]);
    assert_eq!(net.engine(1).stats().pinned_ranges, 0);
}
