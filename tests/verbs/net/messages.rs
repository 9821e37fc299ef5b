//! Sending and receiving.

use std::pin::pin;

use metaroce_verbs::net::{self, Endpoint, Error};
use metaroce_verbs::{Bytes, Mtu};
use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;

use super::*;

#[test]
fn messages_of_every_size_arrive_whole_and_in_order() {
    // The last is more than one work request carries at this MTU.
    let sizes = [0, 1, 16 << 10, (16 << 10) + 1, 5, 1 << 20, (4 << 20) + 1, 7, (16 << 20) + 3];
    run(async {
        let (a, b) = connected_with(&options().max_mtu(Mtu::Mtu256)).await;
        let sending = async {
            for len in sizes {
                a.send(pattern(len, 1)).await.unwrap();
            }
            a.finish();
        };
        let receiving = async {
            for len in sizes {
                assert!(b.recv().await.unwrap() == Some(pattern(len, 1)), "{len} bytes");
            }
            assert_eq!(b.recv().await, Ok(None));
        };
        tokio::join!(sending, receiving);
    });
}

#[test]
fn many_threads_share_one_connection_and_each_message_goes_to_one_receiver() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let (a, b) = run(connected());
    let (mut senders, mut receivers) = (JoinSet::new(), JoinSet::new());
    for task in 0..8_u32 {
        let (a, b) = (a.clone(), b.clone());
        let sending = async move {
            for number in task * 500..(task + 1) * 500 {
                let copies = if number % 50 == 0 { 10_000 } else { 1 };
                a.send(number.to_be_bytes().repeat(copies)).await.unwrap();
            }
        };
        let receiving = async move {
            let mut numbers = Vec::new();
            while let Some(message) = b.recv().await.unwrap() {
                numbers.push(u32::from_be_bytes(*message.last_chunk().unwrap()));
            }
            numbers
        };
        senders.spawn_on(sending, runtime.handle());
        receivers.spawn_on(receiving, runtime.handle());
    }
    let mut numbers = run(async {
        senders.join_all().await;
        a.close().await.unwrap();
        receivers.join_all().await.concat()
    });
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..4000));
}

#[test]
fn a_receiver_that_takes_nothing_holds_the_sender_to_its_window_and_stops_nothing_else() {
    for len in [10_000, 300_000] {
        run(async {
            let ((a, b), message) = (connected().await, pattern(len, 1));
            let is_held = || is_pending(pin!(unconstrained(a.send(message.clone()))));
            let accepted = (0..).take_while(|_| !is_held()).count();
            assert!((7 << 20..=8 << 20).contains(&(accepted * len)), "{accepted} of {len} bytes");
            a.flush().await.unwrap();
            assert!(is_held());

            let mr = b.pd().reg_bytes("still there").unwrap();
            assert_eq!(a.read(mr.remote(), 11).await.unwrap(), "still there");
            b.send("the other way").await.unwrap();
            assert_eq!(a.recv().await.unwrap().unwrap(), "the other way");

            for _ in 0..accepted {
                assert!(b.recv().await.unwrap().unwrap() == message);
            }
            a.send("and on").await.unwrap();
            assert_eq!(b.recv().await.unwrap().unwrap(), "and on");
        });
    }
}

#[test]
fn a_message_above_the_limit_is_skipped_unread() {
    run(async {
        let (a, b) = connected().await;
        b.set_max_message(100);
        for len in [101, 100 << 20, 100] {
            a.send(vec![0; len]).await.unwrap();
        }
        assert_eq!(b.recv().await, Err(Error::TooLarge(101)));
        assert_eq!(b.recv().await, Err(Error::TooLarge(100 << 20)));
        assert_eq!(b.recv().await.unwrap().unwrap().len(), 100);
        assert!(b.stats().unwrap().counters.bytes_received < 1000);
    });
}

#[test]
fn one_endpoint_serves_a_thousand_clients_while_one_of_them_floods_it() {
    run(async {
        let (client, server) = (Endpoint::client(&device(), &options()), server(&options()).await);
        let mut clients = Vec::new();
        for _ in 0..1001 {
            let (ours, theirs) = join_up(&client, &server).await;
            clients.push(ours);
            tokio::spawn(async move {
                while let Ok(Some(message)) = theirs.recv().await {
                    theirs.send(message.slice(..8)).await.unwrap();
                }
            });
        }
        let flooder = clients.pop().unwrap();
        let flood = async {
            let message = pattern(100_000, 0);
            while flooder.send(message.clone()).await.is_ok() {}
        };
        let talk = |(number, client): (u64, net::Connection)| async move {
            for round in 0..3 {
                let message = Bytes::from((number << 8 | round).to_be_bytes().to_vec());
                client.send(message.clone()).await.unwrap();
                assert_eq!(client.recv().await, Ok(Some(message)));
            }
            client.close().await.unwrap();
        };
        assert_eq!(server.pd().context().stats().qps.len(), 1001);
        tokio::select! {
            () = flood => panic!("the flood ended"),
            _ = JoinSet::from_iter((0..).zip(clients).map(talk)).join_all() => {}
        }
    });
}

#[test]
fn listen_resolves_as_connect_does_and_so_takes_an_interface_by_name() {
    let endpoint = run(metaroce_verbs::net::listen("[::1%lo]:0")).unwrap();
    assert_eq!(endpoint.pd().context().config().planes[0].addr.to_string(), "::1");
}

#[test]
fn a_verbs_client_is_turned_away_and_a_client_endpoint_does_not_listen() {
    run(async {
        let (options, server) = (options(), server(&options()).await);
        tokio::select! {
            accepted = server.accept() => panic!("{accepted:?}"),
            refused = metaroce_verbs::connect_async(server.local_addr().unwrap(), &options) => {
                says(refused.unwrap_err(), "tags");
            }
        }
        says(Endpoint::client(&device(), &options).accept().await.unwrap_err(), "does not listen");
    });
}
