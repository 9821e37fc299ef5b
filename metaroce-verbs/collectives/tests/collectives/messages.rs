//! Messages between two ranks.

use std::sync::Barrier;
use std::time::Duration;

use metaroce_collectives::{Cause, Error, MAX_CALLS, Options, Request};

use crate::{assert_blames, job};

#[test]
fn early_messages_wait_for_their_tag_and_keep_their_order() {
    job(2, &Options::default(), |mut communicator| {
        if communicator.rank() == 0 {
            for (value, tag) in [(1, 7), (2, u64::MAX), (3, 7)] {
                communicator.send(&[value], 1, tag).unwrap();
            }
            return communicator.barrier().unwrap();
        }
        communicator.barrier().unwrap();
        let take = |tag| communicator.run(Request::receive([0], Some(0), tag)).unwrap().buffer[0];
        assert_eq!([u64::MAX, 7, 7].map(take), [2, 1, 3]);
    });
}

#[test]
fn a_receive_from_any_rank_outlasts_the_senders_that_have_left() {
    job(4, &Options::default(), |communicator| {
        let message = |rank: usize| vec![rank as u8; 10_usize.pow(2 * rank as u32)];
        if communicator.rank() > 0 {
            return communicator.send(&message(communicator.rank()), 0, 5).unwrap();
        }
        let mut room = vec![0_u8; 1 << 20];
        let mut sources = [0; 3].map(|_| {
            let received = communicator.receive(&mut room, None, 5).unwrap();
            assert!(received.buffer[..received.len] == message(received.source));
            received.source
        });
        sources.sort_unstable();
        assert_eq!(sources, [1, 2, 3]);
        assert_blames(communicator.receive(&mut room, None, 5).map(drop), 3, |it| {
            *it == Cause::Left
        });
    });
}

#[test]
fn a_flood_of_early_messages_stays_with_its_sender_and_holds_up_nothing_else() {
    const COUNT: usize = 2000;
    job(2, &Options::default(), |mut communicator| {
        let message = |nth: usize| vec![nth as i32; 1000];
        if communicator.rank() == 0 {
            let sends = Vec::from_iter(
                (0..COUNT).map(|nth| communicator.start(Request::send(message(nth), 1, 0))),
            );
            communicator.barrier().unwrap();
            let taken = sends.iter().filter(|send| send.is_finished()).count();
            assert!((1..=(256 << 10) / 4000).contains(&taken), "{taken}");
            communicator.barrier().unwrap();
            return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        (0..2).for_each(|_| communicator.barrier().unwrap());
        for nth in 0..COUNT {
            assert!(
                communicator.receive(&mut [0; 1000], Some(0), 0).unwrap().buffer == message(nth)
            );
        }
    });
}

#[test]
fn a_message_that_does_not_fit_its_receive_is_an_error() {
    job(2, &Options::default(), |communicator| {
        let error = match communicator.rank() {
            0 => communicator.send(&vec![1_i32; 10_000], 1, 3).unwrap_err(),
            _ => communicator.receive(&mut [0_i32; 9], None, 3).unwrap_err(),
        };
        let expected = "rank 0 called send of 10000 i32 with tag 3, but rank 1 called receive of 9 i32 with tag 3";
        assert_eq!(error.to_string(), expected);
    });
}

#[test]
fn a_receive_that_is_given_up_fails_alone() {
    let gave_up = Barrier::new(2);
    job(2, &Options::default(), |mut communicator| {
        if communicator.rank() == 0 {
            let receive =
                |from| Request::receive([0], from, 1).with_timeout(Duration::from_millis(30));
            assert!(matches!(communicator.run(receive(None)), Err(Error::NoMessage(_))));
            assert_blames(communicator.run(receive(Some(1))).map(drop), 1, |it| {
                matches!(it, Cause::Late(_))
            });
            let aborted = communicator.start(Request::receive([0], None, 1));
            aborted.abort();
            assert_blames(aborted.wait().map(drop), 0, |it| *it == Cause::Aborted);
            drop(communicator.start(Request::receive([0], None, 1)));
            gave_up.wait();
            assert_eq!(communicator.receive(&mut [0], None, 1).unwrap().buffer, [8]);
        } else {
            gave_up.wait();
            communicator.send(&[8], 0, 1).unwrap();
        }
        communicator.barrier().unwrap();
    });
}

#[test]
fn the_calls_under_way_have_a_limit() {
    job(2, &Options::default(), |mut communicator| {
        let receive = || communicator.start(Request::receive([0], None, 0));
        let receives = Vec::from_iter((0..MAX_CALLS * communicator.rank()).map(|_| receive()));
        assert!(receives.is_empty() || matches!(receive().wait(), Err(Error::Usage(_))));
        drop(receives);
        communicator.barrier().unwrap();
    });
}
