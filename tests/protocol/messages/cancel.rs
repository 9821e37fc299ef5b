//! RNR-Cancel (4.10.1, 8.6).

use super::support::*;

fn cancels(net: &Net) -> Vec<(u8, u16)> {
    net.log.iter().filter_map(cancel_in).map(|cancel| (cancel.tag.0, cancel.posted_csn.0)).collect()
}

#[test]
fn posting_a_receive_cancels_the_brnr_of_its_tag_and_no_other() {
    let (mut net, [(_, b0), (a1, b1), (a2, b2)]) = tagged(setup());
    net.sends(a1, 0..2, 8);
    net.sends(a2, 0..1, 8);
    net.receives(b0, 0..1, 8);
    net.run_for(MOMENT);
    assert_eq!(cancels(&net), [], "nobody waits on tag 0");
    net.receives(b1, 0..2, 8);
    assert_eq!((net.soon(b1), net.soon(b2)), (successes(0..2), vec![]));
    assert_eq!(cancels(&net).last(), Some(&(1, 1)));
    net.record();
    net.receives(b2, 0..1, 8);
    assert_eq!((net.soon(b2), cancels(&net)), (successes(0..1), vec![(2, 0)]));
    assert_eq!(net.counts(0).brnr_probes_sent, 0);
}

#[test]
fn one_cancel_at_rtr_ends_an_hrnr_for_every_tag() {
    let mut net = Net::new(setup());
    let tags @ [(a, b), ..] = create_tags::<3>(&mut net, |_, _| {});
    net.bring_up(a, b, |_, _| {});
    net.modify(b, Transition::Init(Access::all()));
    net.record();
    for (a, b) in tags {
        net.receives(b, 0..2, 8);
        net.sends(a, 0..2, 8);
    }
    assert_eq!((net.soon(b), net.acks_of(1)[0].status), (vec![], hrnr(BACKOFF)));
    net.modify(b, Transition::Rtr(net.rtr_attr(a)));
    net.run_for(MOMENT);
    assert_eq!(tags.map(|(a, _)| net.completions(a).len()), [2; 3]);
    assert_eq!(cancels(&net), [(0, 1)]);
}

#[test]
fn a_cancel_that_finds_nothing_held_is_dropped() {
    let mut peer = Script::new();
    peer.net.sends(peer.end, 0..1, 8);
    peer.sent_within(MOMENT);
    for tag in [0, 1, 200] {
        peer.cancel(tag, 5);
        peer.net.run_for(MOMENT);
        assert!(peer.net.log.is_empty());
    }
    let counts = peer.net.counts(0);
    assert_eq!((counts.rnr_cancels_dropped, counts.rnr_cancels_applied), (3, 0));
}

#[test]
fn a_cancel_that_overtakes_its_brnr_spares_the_backoff() {
    let mut peer = Script::new();
    peer.net.sends(peer.end, 0..1, 8);
    let sent = peer.sent_within(MOMENT);
    peer.cancel(0, 0);
    peer.answer(&sent[0], brnr(BACKOFF));
    let again = peer.sent_within(MOMENT);
    assert_eq!(again.len(), 1);
    // The cancel was good for that one refusal, or a stray one would make the sender spin.
    peer.answer(&again[0], brnr(BACKOFF));
    assert_eq!(peer.frames_within(MOMENT), []);
}

#[test]
fn an_older_cancel_leaves_a_hold_and_an_equal_one_lifts_it() {
    // The held message has CSN 0, just past the wrap.
    let mut peer = Script::with(one_quiet_flow(), |_, rts| rts.sq_psn = Psn(0xffff_0000));
    peer.net.sends(peer.end, 0..2, 8);
    let sent = peer.sent_within(MOMENT);
    peer.answer(&sent[1], brnr(BACKOFF));
    for (tag, posted) in [(0, 0xffff), (0, 0xff00), (1, 0)] {
        peer.cancel(tag, posted);
        assert_eq!(peer.frames_within(MOMENT), []);
    }
    peer.cancel(0, 0);
    assert_eq!(peer.frames_within(MOMENT), [(2, 0, 1)]);
}
