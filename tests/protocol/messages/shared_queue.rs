//! Shared receive queues (3.4.1, 5.3.4).

use metaroce::proto::SrqId;

use super::support::*;

/// Tags `0..N`, of which those that `shares` picks draw on one queue at host 1.
fn sharing<const N: usize>(net: &mut Net, shares: fn(u8) -> bool) -> (SrqId, [(End, End); N]) {
    let pd = net.engine(1).alloc_pd();
    let srq = net.engine(1).create_srq(pd, 64).unwrap();
    let queues =
        |(host, tag), attr: &mut TagAttr| attr.srq = (host == 1 && shares(tag)).then_some(srq);
    (srq, connect(net, queues, |_, _| {}))
}

fn fill(net: &mut Net, srq: SrqId, ids: std::ops::Range<u64>) {
    for id in ids {
        net.engine(1).post_srq_recv(srq, RecvWr::new(id, vec![0; 4 * MTU])).unwrap();
    }
}

#[test]
fn shared_receives_go_in_arrival_order_and_complete_in_message_order() {
    let mut net = Net::new(setup());
    let (srq, [(a, b)]) = sharing(&mut net, |_| true);
    fill(&mut net, srq, 0..2);
    net.withhold(|meth| meth.msn == Msn(0));
    net.sends(a, 0..2, 2 * MTU);
    assert_eq!(net.soon(b), []);
    net.heal();
    assert_eq!(net.success(b, 1).data(), Some(&pattern(0, 2 * MTU)[..]));
    assert_eq!(net.success(b, 0).data(), Some(&pattern(1, 2 * MTU)[..]));
}

#[test]
fn a_bounded_pool_never_deadlocks_under_reordering() {
    const EACH: u64 = 60;
    for pool in [1, 2, 5] {
        let mut net = rough(setup());
        net.each_plane(|plane| plane.reorder = 0.6);
        let (srq, tags) = sharing::<3>(&mut net, |_| true);
        fill(&mut net, srq, 0..pool);
        tags.iter().for_each(|&(a, _)| net.sends(a, 0..EACH, 2 * MTU + 1));
        let mut next = [0; 3];
        let finished = net.run_until(ms(60_000), |net| {
            for ((_, b), next) in tags.into_iter().zip(&mut next) {
                for wc in net.completions(b) {
                    assert_eq!(
                        wc.data(),
                        Some(&pattern(*next, 2 * MTU + 1)[..]),
                        "{:?}",
                        wc.status
                    );
                    *next += 1;
                    net.engine(1).post_srq_recv(srq, RecvWr::new(0, wc.sg_list)).unwrap();
                }
            }
            next == [EACH; 3]
        });
        assert!(finished, "a pool of {pool} stopped at {next:?}");
        assert_eq!(net.engine(1).destroy_srq(srq).len() as u64, pool);
    }
}

#[test]
fn an_overtaken_message_has_a_receive_kept_for_it() {
    let mut net = Net::new(setup());
    let (srq, [(a, b), (a1, b1)]) = sharing(&mut net, |_| true);
    fill(&mut net, srq, 0..2);
    net.withhold(|meth| meth.tag == Tag(0) && meth.msn == Msn(0));
    net.sends(a, 0..2, 8);
    assert_eq!(net.soon(b), []);
    net.sends(a1, 0..1, 8);
    assert_eq!((net.soon(b1), net.counts(0).brnr_bits_received), (vec![], 1));
    net.heal();
    assert_eq!(net.outcomes(b, 2), [(1, Success), (0, Success)]);
}

#[test]
fn private_and_shared_tags_mix_and_writes_draw_nothing() {
    let mut net = Net::new(setup());
    let (srq, [(a, b), (a1, b1)]) = sharing(&mut net, |tag| tag == 1);
    let at = net.region(b, &[0; 8]);
    fill(&mut net, srq, 7..9);
    assert!(net.engine(1).post_recv(b1.qp, b1.tag, RecvWr::empty(0)).is_err());
    net.sends(a, 0..1, 8);
    net.post_send(a1, SendWr::write(6, b"plain", at));
    net.sends(a1, 7..8, 8);
    assert_eq!((net.soon(b), net.soon(b1)), (vec![], successes(7..8)));
    net.receives(b, 0..1, 8);
    net.delivered(b, 0..1, 8);
    assert_eq!(net.engine(1).destroy_srq(srq).len(), 1);
}

#[test]
fn a_drawn_receive_is_flushed_and_the_shared_queue_goes_on() {
    let mut net = Net::new(setup());
    let (srq, [(a, b)]) = sharing(&mut net, |_| true);
    let (c, d) = (net.create_qp(0, |_| {}), net.create_qp(1, |attr| attr.srq = Some(srq)));
    net.join(c, d, |_, _| {});
    fill(&mut net, srq, 0..2);
    net.withhold(|meth| meth.posn == Posn(1));
    net.sends(a, 0..1, 2 * MTU);
    net.run_for(MOMENT);
    net.modify(b, Transition::Error);
    assert_eq!(net.soon(b), [(0, WrFlushErr)]);
    net.sends(c, 1..2, 8);
    net.delivered(d, 1..2, 8);
    assert!(net.engine(1).destroy_srq(srq).is_empty());
}

#[test]
fn a_cancel_from_a_shared_queue_promises_only_the_next_csn() {
    let mut net = Net::new(setup());
    let (srq, [(a, b)]) = sharing(&mut net, |_| true);
    fill(&mut net, srq, 0..2);
    net.sends(a, 0..6, 8);
    assert_eq!(net.soon(b), successes(0..2));
    net.record();
    fill(&mut net, srq, 2..10);
    assert_eq!(net.soon(b), successes(2..6));
    assert_eq!(net.log.iter().find_map(cancel_in).map(|cancel| cancel.posted_csn), Some(Csn(2)));
}

#[test]
fn a_message_that_overtook_others_resumes_without_a_backoff() {
    let mut net = Net::new(setup());
    let (srq, [(a, b)]) = sharing(&mut net, |_| true);
    net.filter(|sent| match sent.data() {
        Some(data) if data.meth.msn != Msn(2) => Action::Delay(us(200)),
        _ => Action::Pass,
    });
    net.sends(a, 0..3, 8);
    net.run_for(us(25));
    assert_eq!(net.counts(0).brnr_bits_received, 1);
    fill(&mut net, srq, 0..3);
    assert_eq!(net.soon(b).len(), 3);
}
