//! The ways in which a connection ends.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use metaroce_verbs::net::Error;

use super::relayed::relayed;
use super::*;
use crate::relay::{Fate, Relay};

#[test]
fn a_close_delivers_what_was_sent_and_is_no_error_at_either_end() {
    run(async {
        let (a, b) = connected().await;
        let messages = [pattern(10, 1), pattern(2 << 20, 1), pattern(10, 2)];
        for message in &messages {
            a.send(message.clone()).await.unwrap();
        }
        assert_eq!(tokio::join!(a.close(), b.closed()), (Ok(()), Ok(())));
        for message in messages {
            assert!(b.recv().await == Ok(Some(message)));
        }
        assert_eq!((b.recv().await, a.recv().await), (Ok(None), Err(Error::Closed)));
        assert_eq!(
            (a.send("").await, b.send("").await),
            (Err(Error::Closed), Err(Error::PeerClosed))
        );
        let remote = region(a.pd(), 8).remote();
        assert_eq!(b.read(remote, 8).await, Err(Error::PeerClosed));
        assert_eq!((b.close().await, a.close().await), (Ok(()), Ok(())));
        for end in [a, b] {
            let stats = || end.pd().context().stats();
            eventually("all was freed", || stats().qps.is_empty() && stats().regions == 0);
        }
    });
}

#[test]
fn dropping_the_last_handle_closes_in_good_order_without_any_runtime() {
    let (a, b) = run(connected());
    let message = pattern(6 << 20, 1);
    run(a.send(message.clone())).unwrap();
    let address = (a.pd().context().config().planes[0].addr, a.pd().context().udp_port());
    drop(a);
    assert!(run(b.recv()) == Ok(Some(message)));
    assert_eq!((run(b.recv()), run(b.closed())), (Ok(None), Ok(())));
    eventually("the device closed", || std::net::UdpSocket::bind(address).is_ok());
}

#[test]
fn two_ends_that_close_with_messages_unread_both_hear_of_it() {
    run(async {
        let (a, b) = connected().await;
        for end in [&a, &b] {
            end.send(vec![0; 5 << 20]).await.unwrap();
        }
        let unread = Err(Error::PeerClosed);
        assert_eq!(tokio::join!(a.close(), b.close()), (unread.clone(), unread));
        assert_eq!((a.closed().await, b.closed().await), (Ok(()), Ok(())));
    });
}

#[test]
fn a_lost_peer_is_an_error_with_nothing_under_way_and_for_all_that_waits() {
    for busy in [false, true] {
        run(async {
            let (a, b) = connected_with(&options().profile(impatient())).await;
            b.send("last words").await.unwrap();
            b.flush().await.unwrap();
            let mr = region(b.pd(), 8);
            let _lease = mr.try_lease(..).unwrap();
            let mut read = pin!(a.read(mr.remote(), 8));
            if busy {
                assert!(is_pending(read.as_mut()));
                a.send(vec![0; 5 << 20]).await.unwrap();
            }
            b.pd().context().shut_down();

            let lost = a.closed().await.unwrap_err();
            assert!(matches!(lost, Error::Lost(_)), "{lost}");
            assert_eq!(a.recv().await.unwrap().unwrap(), "last words");
            assert_eq!(a.flush().await.is_err(), busy);
            let errors = [read.await.err(), a.recv().await.err(), a.send("").await.err()];
            assert_eq!(errors, [(); 3].map(|()| Some(lost.clone())));
            assert_eq!(a.close().await, Err(lost));
        });
    }
}

/// A connection that has carried a message, and from then on loses the packets that `loses` picks.
async fn failing(loses: fn(&[u8]) -> bool) -> (Connection, Connection, Relay) {
    let has_failed = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&has_failed);
    let judge = move |packet: &[u8]| {
        if seen.load(Ordering::Relaxed) && loses(packet) { Fate::Lose } else { Fate::Pass }
    };
    let (a, b, relay) = relayed(judge).await;
    a.send("all").await.unwrap();
    a.flush().await.unwrap();
    has_failed.store(true, Ordering::Relaxed);
    (a, b, relay)
}

#[test]
fn a_close_succeeds_if_the_peer_has_every_message_and_then_vanishes() {
    run(async {
        let (a, _b, _relay) = failing(|_| true).await;
        assert_eq!(a.close().await, Ok(()));
    });
}

#[test]
fn an_end_that_has_closed_lingers_with_its_device_and_not_in_the_background() {
    run(async {
        let (a, b, _relay) = failing(metaroce::wire::is_ack).await;
        let answer = async { b.closed().await.and(b.close().await) };
        assert_eq!(tokio::join!(a.close(), answer), (Ok(()), Ok(())));
        assert!(a.stats().is_none() && b.stats().is_none());
    });
}
