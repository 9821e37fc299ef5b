//! The end of a connection.

use super::support::*;

fn destroy(net: &mut Net, end: End) {
    let now = net.now();
    net.engine(end.host).destroy_qp(now, end.qp, end.tag);
}

#[test]
fn a_receiver_that_leaves_at_once_still_gets_its_ack_through() {
    for ack_is_lost in [false, true] {
        let (mut net, a, b) = pair();
        net.receives(b, 0..1, 8);
        net.sends(a, 0..1, 8);
        net.delivered(b, 0..1, 8);
        destroy(&mut net, b);
        net.lose(move |sent| ack_is_lost && sent.host == 1);
        net.transmit();
        net.heal();
        net.success(a, 0);
        assert_eq!(net.counts(0).retransmits > 0, ack_is_lost);
        assert!(net.run_until(QP_TIMEOUT, |net| !net.engine(1).is_lingering()));
        assert_eq!(net.events(0), []);
    }
}

#[test]
fn a_reader_that_leaves_at_once_still_acknowledges_the_response() {
    let (mut net, a, b) = pair();
    let at = net.region(b, &[0; 3 * MTU]);
    net.receives(b, 0..1, 0);
    net.lose(|sent| sent.host == 0 && sent.ack().is_some());
    net.post_send(a, SendWr::read_with_imm(0, vec![0; 3 * MTU], at, 0));
    net.success(a, 0);
    destroy(&mut net, a);
    net.transmit();
    net.heal();
    net.success(b, 0);
    net.run_for(2 * QP_TIMEOUT);
    assert!(net.events(1).is_empty() && net.is_idle());
}

#[test]
fn lingering_ends_however_long_the_peer_goes_on() {
    let (mut net, a, b) = pair();
    net.receives(b, 0..1, 8);
    net.lose(|sent| sent.host == 1);
    net.sends(a, 0..1, 8);
    net.delivered(b, 0..1, 8);
    destroy(&mut net, b);
    assert!(net.engine(1).is_lingering());
    assert!(net.run_until(QP_TIMEOUT / 2, |net| !net.engine(1).is_lingering()));
    assert_eq!(net.state(a), QpState::Rts, "the peer is still trying");
}

#[test]
fn a_destroyed_tag_finishes_a_read_unless_its_region_goes_too() {
    for (deregisters, status) in [(false, WcStatus::Success), (true, WcStatus::RemAccessErr)] {
        let (mut net, [(a, b), _]) = tagged(setup());
        let source = net.region(b, &[7; 1 << 20]);
        net.post_send(a, SendWr::read(0, vec![0; 1 << 20], source));
        assert!(net.run_until(ms(10), |net| net.stats(a).counters.packets_received > 0));
        destroy(&mut net, b);
        if deregisters {
            net.engine(b.host).dereg_mr(source.rkey).unwrap();
        }
        assert_eq!(net.wait(a).status, status);
    }
}
