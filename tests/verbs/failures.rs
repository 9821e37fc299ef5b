//! Peers that die or leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use metaroce::wire::is_ack;
use metaroce_verbs::{BytesMut, Event, Profile, QpState, SendWr, WcStatus};

use crate::relay::{Fate, relayed};
use crate::support::*;

#[test]
fn total_loss_fails_both_sides_and_returns_every_buffer() {
    let (a, b, _relay) = relayed(impatient(), |_| Fate::Lose);
    let remote = region(b.pd(), 1000).remote();
    b.post_recv(room(9, 1000)).unwrap();
    a.post_recv(room(0, 1000)).unwrap();
    a.post_send(SendWr::send(1, vec![0; 1000]).unsignaled()).unwrap();
    a.post_send(SendWr::write(2, vec![0; 1000], remote)).unwrap();
    a.post_send(SendWr::read(3, BytesMut::zeroed(1000), remote)).unwrap();

    let mut wcs = [(); 4].map(|()| next(a.send_cq()));
    wcs.sort_by_key(|wc| wc.wr_id);
    assert_eq!(wcs[1].status, WcStatus::RetryExcErr);
    for (wr_id, wc) in [0, 1, 2, 3, 9].into_iter().zip(wcs.into_iter().chain([next(b.recv_cq())])) {
        assert_ne!(wc.status, WcStatus::Success);
        assert_eq!((wc.wr_id, wc.sg_list.byte_len()), (wr_id, 1000));
    }
    let fatal = Event::QpFatal { qp_num: a.qp_num(), status: WcStatus::RetryExcErr };
    assert_eq!(a.pd().context().get_async_event(PATIENCE), Some(fatal));
}

#[test]
fn only_keepalive_tells_a_receiver_that_its_peer_closed() {
    let receiver = |keepalive| {
        let (a, b) =
            join(&options().profile(impatient()).keepalive(keepalive), listener(&options()));
        a.qp.post_recv(room(1, 8)).unwrap();
        // The device stays, and answers that it has no such queue pair.
        (a, b.context().clone())
    };
    let [(without, _), (with, _device)] = [false, true].map(receiver);
    assert_ne!(next(&with.cq).status, WcStatus::Success);
    assert_eq!((with.qp.state(), without.qp.state()), (QpState::Error, QpState::Rts));
}

#[test]
fn a_queue_pair_that_was_shut_down_is_empty_and_refuses_work() {
    let (a, b) = pair_with(&options());
    transfer(&a.qp, &b.qp, 8);
    a.context().shut_down();
    let stats = a.qp.stats();
    assert_eq!((stats.state, stats.flows.len(), stats.pairs.len()), (QpState::Error, 0, 0));
    assert!(a.qp.post_send(SendWr::send(1, b"late")).is_err());
    assert!(a.qp.post_recv(room(2, 8)).is_err());
    assert!(a.qp.handshake(&a.qp.endpoint(), stats.mtu).is_err());
}

#[test]
fn keepalive_leaves_an_idle_connection_alone() {
    let (a, b) = pair_with(&options().profile(impatient()));
    let echoes = || a.qp.stats().counters.echoes_sent + b.qp.stats().counters.echoes_sent;
    eventually("several timeouts' worth of echoes were sent", || echoes() >= 6);
    transfer(&a.qp, &b.qp, 8);
}

#[test]
fn a_side_that_closes_at_once_still_repeats_its_lost_ack() {
    let mut profile = Profile::local();
    // Long enough for the busiest machine to send the message again.
    profile.limits.linger = Duration::from_millis(700);
    let closed = Arc::new(AtomicBool::new(false));
    let acks_pass = Arc::clone(&closed);
    let (a, b, _relay) = relayed(profile, move |datagram| {
        if is_ack(datagram) && !acks_pass.load(Ordering::Relaxed) { Fate::Lose } else { Fate::Pass }
    });
    b.post_recv(room(1, 8)).unwrap();
    a.post_send(SendWr::send(2, b"farewell")).unwrap();
    success(b.recv_cq());
    let context = b.pd().context().clone();
    drop(b);
    let repeats = a.stats().counters.retransmits;
    let close_device = move || drop(context);
    both(close_device, || {
        eventually("the message was sent again", || a.stats().counters.retransmits > repeats);
        closed.store(true, Ordering::Relaxed);
        assert_eq!(success(a.send_cq()).wr_id, 2);
    });
}

#[test]
fn a_wait_reports_a_dead_peer_once_with_nothing_posted() {
    let (a, b) = pair_with(&options().profile(impatient()));
    drop(b);
    let wc = next(&a.cq);
    assert!(wc.wr_id == metaroce_verbs::Wc::NO_REQUEST && wc.status != WcStatus::Success);
    assert!(a.cq.wait_timeout(Duration::ZERO).is_none());
}

#[test]
fn a_dead_peer_that_flushes_work_gets_no_further_completion() {
    let (a, b) = pair_with(&options().profile(impatient()));
    a.qp.post_recv(room(1, 8)).unwrap();
    drop(b);
    assert_eq!(next(&a.cq).wr_id, 1);
    assert!(a.cq.wait_timeout(Duration::ZERO).is_none());
}

#[test]
fn a_client_that_exits_after_its_reads_fails_no_response() {
    // No ack gets through, as the last one of a client that exits never does.
    let gone = Arc::new(AtomicBool::new(false));
    let is_gone = Arc::clone(&gone);
    let (client, server, _relay) = relayed(impatient(), move |datagram| {
        if is_ack(datagram) || is_gone.load(Ordering::Relaxed) { Fate::Lose } else { Fate::Pass }
    });
    let (mr, landed) = (region(server.pd(), 8), region(client.pd(), 8));
    mr.write(0, b"answered").unwrap();
    client.post_send(SendWr::read(1, landed.sge(..), mr.remote())).unwrap();
    eventually("the client had its data", || contents(&landed) == b"answered");
    gone.store(true, Ordering::Relaxed);
    let lost = Event::QpFatal { qp_num: server.qp_num(), status: WcStatus::RetryExcErr };
    assert_eq!(server.pd().context().get_async_event(PATIENCE), Some(lost));
}
