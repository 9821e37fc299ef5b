//! BRNR and HRNR (4.10, 5.2.3, 5.2.6, 8.5.6).

use super::support::*;

/// Sends the eight packets of figure 4.12, with no receives on tag 2 and no cancels.
fn figure() -> (Net, [(End, End); 3]) {
    let (mut net, tags) = tagged(one_quiet_flow());
    net.lose(|sent| cancel_in(sent).is_some());
    net.receives(tags[0].1, 0..3, 8);
    net.receives(tags[1].1, 0..2, 8);
    for (tag, id) in [(0, 0), (1, 0), (2, 0), (0, 1), (2, 1), (1, 1), (0, 2), (2, 2)] {
        net.sends(tags[tag].0, id..id + 1, 8);
        net.transmit();
    }
    net.run_for(MOMENT);
    (net, tags)
}

#[test]
fn figure_4_12_refusals_freeze_the_cumulative_fsn_and_hold_one_tag() {
    let (mut net, [(a0, _), (a1, _), (a2, _)]) = figure();
    let ack = net.acks_of(1).pop().unwrap();
    assert_eq!((ack.status, ack.cumulative, ack.max), (brnr(BACKOFF), Fsn(1), Fsn(7)));
    assert_eq!((ack.delivered, ack.refused), (bits(&[1, 3, 4]), bits(&[0, 2, 5])));
    net.sends(a2, 3..4, 8);
    assert_eq!([a0, a1, a2].map(|a| net.soon(a)), [successes(0..3), successes(0..2), vec![]]);
    assert_eq!((net.data_of(0).len(), net.counts(0).brnr_bits_received), (8, 3));
    let brnrs = net.acks_of(1).iter().filter(|ack| ack.status == brnr(BACKOFF)).count();
    assert_eq!(net.counts(1).brnr_sent, brnrs as u64);
}

#[test]
fn figure_4_13_one_probe_under_a_new_fsn_frees_the_old_ones() {
    let (mut net, [.., (_, b2)]) = figure();
    net.receives(b2, 0..3, 8);
    net.record();
    net.delivered(b2, 0..3, 8);
    let sent = net.data_of(0);
    let frames: Vec<_> =
        sent.iter().map(|Data { meth, .. }| (meth.fsn.0, meth.una.0, meth.msn.0)).collect();
    assert_eq!(frames, [(8, 8, 0), (9, 9, 1), (10, 9, 2)]);
    assert!(sent.iter().all(|data| !data.meth.retransmission && !data.meth.timeout));
    let first = net.acks_of(1)[0];
    assert_eq!((first.status, first.cumulative), (AckStatus::InOrder, Fsn(8)));
    assert_eq!(net.counts(0).brnr_probes_sent, 1);
}

#[test]
fn figure_4_13_a_probe_that_is_refused_still_moves_the_cumulative_fsn() {
    let (mut net, _) = figure();
    net.run_for(BACKOFF);
    let ack = net.acks_of(1).pop().unwrap();
    assert_eq!((ack.status, ack.cumulative, ack.refused), (brnr(BACKOFF), Fsn(7), bits(&[0])));
}

#[test]
fn whatever_needs_a_receive_and_finds_none_gets_a_brnr_and_is_not_executed() {
    let ops: [fn(Reth) -> DataOp; 7] = [
        |_| DataOp::Send,
        |_| DataOp::SendLast,
        |_| DataOp::SendImmPresent(1),
        |reth| DataOp::SendInvalidate(reth.rkey),
        |reth| DataOp::WriteImm(Reth { len: 2 * reth.len, ..reth }),
        |reth| DataOp::WriteImmPresent(reth, 1),
        |reth| DataOp::ReadImmPresent(reth, 1),
    ];
    for op in ops {
        let mut peer = Script::new();
        let at = peer.net.region(peer.end, &[0; 2 * MTU]);
        let op = op(reth(at, MTU));
        let len = if matches!(op, DataOp::ReadImmPresent(..)) { 0 } else { MTU };
        let ack = peer.deliver(place(0, 0, 0), op, &[1; MTU][..len]);
        assert_eq!((ack.status, ack.refused), (brnr(BACKOFF), bits(&[0])), "{op:?}");
        assert_eq!(peer.net.read(peer.end, at, MTU), [0; MTU]);
        assert_eq!(peer.frames_within(MOMENT), []);
    }
}

#[test]
fn each_backoff_code_is_waited_out_and_no_less() {
    for code in 0..=15 {
        for kind in [0x20, 0x40] {
            let (mut peer, wait) = (Script::new(), us(if code == 0 { 0 } else { 5 << code }));
            peer.net.sends(peer.end, 0..1, 8);
            let sent = peer.sent_within(MOMENT);
            let refused_at = peer.net.now();
            peer.answer(&sent[0], AckStatus::from(kind | code));
            assert!(peer.net.run_until(2 * wait, |net| !net.log.is_empty()));
            assert_eq!(peer.net.log[0].at - refused_at, wait);
        }
    }
}

#[test]
fn the_backoff_that_is_asked_for_comes_from_the_profile_or_the_queue_pair() {
    let mut setup = one_quiet_flow();
    setup.profile.rnr.brnr_backoff = us(80);
    for (own, asked) in [(None, us(80)), (Some(us(600)), us(640))] {
        let mut peer = Script::with(setup.clone(), |rtr, _| rtr.min_rnr_timer = own);
        assert_eq!(peer.deliver(place(0, 0, 0), DataOp::SendLast, b"").status, brnr(asked));
    }
}

#[test]
fn a_newer_backoff_replaces_an_older_one() {
    for (first, second) in [(BACKOFF, us(640)), (us(640), BACKOFF)] {
        // After a BRNR one packet probes under a new FSN. After an HRNR all keep theirs.
        for (statuses, again) in [
            ([first, second].map(brnr), &[(2, 0, 0)][..]),
            ([first, second].map(hrnr), &[(0, 0, 0), (1, 0, 1)]),
        ] {
            let mut peer = Script::new();
            peer.net.sends(peer.end, 0..2, 8);
            let sent = peer.sent_within(MOMENT);
            sent.iter().zip(statuses).for_each(|(packet, status)| peer.answer(packet, status));
            assert_eq!(peer.frames_within(second - us(100)), []);
            assert_eq!(peer.frames_within(us(100)), again);
        }
    }
}

#[test]
fn an_ack_within_a_refused_message_restarts_the_sender() {
    let mut peer = Script::new();
    peer.net.sends(peer.end, 0..1, 2 * MTU);
    let sent = peer.sent_within(MOMENT);
    peer.answer(&sent[0], brnr(BACKOFF));
    assert_eq!(peer.frames_within(MOMENT), []);
    let ack = Ack {
        status: brnr(BACKOFF),
        cumulative: Fsn(0) - 1,
        max: Fsn(1),
        cdmsn: Msn(0) - 1,
        refused: bits(&[0]),
        delivered: bits(&[1]),
        echo: sent[1].meth.timestamp,
        ..Ack::default()
    };
    peer.inject(Body::Ack(ack), &[]);
    let again: Vec<_> =
        peer.sent_within(MOMENT).iter().map(|data| (data.meth.fsn, data.meth.posn)).collect();
    assert_eq!(again, [(Fsn(2), Posn(0))]);
}

#[test]
fn a_message_is_never_refused_once_part_of_it_is_taken() {
    let mut peer = Script::new();
    let data = pattern(0, 2 * MTU);
    let (first, last) = data.split_at(MTU);
    assert_eq!(peer.deliver(place(0, 0, 0), DataOp::Send, first).refused, bits(&[0]));
    peer.net.receives(peer.end, 0..1, 2 * MTU);
    // A refusal stands, though there is now a receive (4.10.2).
    assert_eq!(peer.raw(place(0, 0, 0), DataOp::Send, first).unwrap().delivered, bits(&[]));
    peer.deliver(place(0, 0, 1), DataOp::SendLast, last);
    peer.deliver(place(1, 1, 0), DataOp::SendLast, b"no receive");
    let ack = peer.deliver(place(0, 0, 0), DataOp::Send, first);
    assert_eq!((ack.delivered, ack.refused), (bits(&[1, 3]), bits(&[0, 2])));
    peer.net.delivered(peer.end, 0..1, 2 * MTU);
}

#[test]
fn an_hrnr_holds_every_tag_and_a_brnr_one_but_neither_holds_acks_or_responses() {
    for (status, other_tag_goes) in [(hrnr(BACKOFF), false), (brnr(BACKOFF), true)] {
        let mut peer = Script::new();
        let at = peer.net.region(peer.end, &[0; 8]);
        peer.net.sends(peer.end, 0..1, 8);
        let sent = peer.sent_within(MOMENT);
        peer.answer(&sent[0], status);
        peer.net.sends(peer.end, 1..2, 8);
        peer.net.sends(peer.other, 0..1, 8);
        assert_eq!(peer.frames_within(MOMENT), other_tag_goes.then_some((1, 1, 0)).as_slice());
        let add = AtomicEth { addr: 0, rkey: at.rkey, swap_or_add: 1, compare: 0 };
        let served = [
            (DataOp::Read(reth(at, 8)), DataOp::ReadResponse),
            (DataOp::FetchAdd(add), DataOp::AtomicAck(0)),
        ];
        for (msn, (request, response)) in (0..).zip(served) {
            assert_eq!(peer.deliver(place(msn, 0, 0), request, b"").cumulative, Fsn(msn));
            assert!(peer.sent_within(MOMENT).iter().map(|data| data.op).eq([response]));
        }
    }
}

#[test]
fn a_queue_pair_that_is_absent_or_not_ready_answers_with_an_hrnr_until_the_limit() {
    for exists in [true, false] {
        let mut setup = setup();
        setup.profile.rnr.hrnr_backoff = us(20_480);
        let mut net = Net::new(setup);
        let [(a, b)] = create_tags(&mut net, |_, _| {});
        if !exists {
            let now = net.now();
            net.engine(1).destroy_qp(now, b.qp, b.tag);
        }
        net.bring_up(a, b, |_, _| {});
        net.record();
        net.sends(a, 0..2, 8);
        assert_eq!(net.outcomes(a, 2), [(0, RnrRetryExcErr), (1, WrFlushErr)]);
        let (waited, limit) = (net.now() - net.setup.start, net.setup.profile.rnr.hrnr_limit);
        assert!(limit <= waited && waited < limit + ms(100), "{waited:?}");
        let acks = net.acks_of(1);
        assert!(acks.iter().all(|ack| ack.status == hrnr(us(20_480))));
        assert_eq!(net.counts(1).hrnr_sent, acks.len() as u64);
        assert!(net.counts(0).hrnr_received > 0);
    }
}

#[test]
fn answers_for_a_queue_pair_that_is_not_ready_are_rate_limited() {
    let mut peer = Script::new();
    peer.net.modify(peer.end, Transition::Reset);
    let header = peer.header(Body::Data(Data { meth: place(0, 0, 0), op: DataOp::SendLast }));
    (0..2000).for_each(|_| peer.net.inject(1, 0, &header, &[]));
    let counts = peer.net.counts(0);
    assert!((1..1000).contains(&counts.hrnr_sent), "{}", counts.hrnr_sent);
    assert_eq!(counts.hrnr_sent + counts.replies_suppressed, 2000);
}

#[test]
fn rnr_retry_counts_the_probes_before_a_send_fails() {
    for retries in [0, 1, 6] {
        let mut net = Net::new(setup());
        let [(a, _)] = connect(&mut net, |_, _| {}, |_, rts| rts.rnr_retry = retries);
        net.sends(a, 0..2, 3 * MTU);
        assert_eq!(net.outcomes(a, 2), [(0, RnrRetryExcErr), (1, WrFlushErr)]);
        assert_eq!(net.counts(0).brnr_probes_sent, retries.into());
    }
}

#[test]
fn a_receiver_that_posts_nothing_for_long_costs_one_packet_a_backoff() {
    let (mut net, a, b) = pair();
    net.sends(a, 0..3, 100 * MTU);
    net.run_for(MOMENT);
    net.record();
    net.run_for(300 * BACKOFF);
    assert!((290..=300).contains(&net.data_of(0).len()), "{}", net.data_of(0).len());
    net.receives(b, 0..2, 100 * MTU);
    net.delivered(b, 0..2, 100 * MTU);
    assert_eq!((net.soon(a), net.counts(1).packets_received), (successes(0..2), 200));

    let now = net.now();
    net.engine(0).destroy_qp(now, a.qp, a.tag);
    net.run_for(QP_TIMEOUT);
    assert!(net.is_idle() && !net.engine(0).is_lingering());
}

#[test]
fn a_slow_receiver_sets_the_pace_without_a_storm() {
    let (mut net, a, b) = pair();
    net.sends(a, 0..200, 20 * MTU);
    for id in 0..200 {
        net.run_for(MOMENT);
        net.receives(b, id..id + 1, 20 * MTU);
        net.delivered(b, id..id + 1, 20 * MTU);
    }
    assert!(net.now() - net.setup.start < 400 * MOMENT, "no backoff is waited out");
    let sent = net.counts(0).packets_sent;
    assert!(sent < 2 * 200 * 20, "{sent} packets carried 4000");
}

#[test]
fn an_exponential_backoff_doubles_up_to_the_longest_there_is() {
    let mut setup = setup();
    setup.profile.rnr.exponential = true;
    let (mut net, [(a, _)]) = tagged(setup);
    net.sends(a, 0..1, 8);
    net.run_for(12 * BACKOFF);
    let times: Vec<_> =
        net.log.iter().filter(|sent| sent.data().is_some()).map(|sent| sent.at).collect();
    let waits = times.windows(2).map(|pair| (pair[1] - pair[0]).as_micros() / BACKOFF.as_micros());
    assert_eq!(waits.collect::<Vec<_>>(), [1, 2, 4, 4]);
}
