//! Jobs with a key.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use metaroce_collectives::{Communicator, Launch, Op, Options};
use metaroce_verbs::Keys;

use crate::relay::InMemory;

/// With the key that is this hexadecimal `digit` throughout, or with none.
fn options(digit: &str) -> Options {
    let mut options = Options::default();
    options.device.keys = Keys::parse(digit.repeat(64).as_bytes()).ok();
    options
}

fn sum(mut communicator: Communicator) {
    let mut values = vec![1i32; 10_000];
    communicator.all_reduce(&mut values, Op::Sum).unwrap();
    assert!(values.iter().all(|&value| value == 2));
}

fn launch(rank: usize, port: u16) -> Launch {
    Launch::new(rank, 2, "127.0.0.1", port)
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// The keys of rank 0 and of another, and what each must say of the other.
const MISMATCHES: [[&str; 4]; 3] = [
    ["a", "b", "has another key", "has another key"],
    ["a", "", "has no key", "has a key"],
    ["", "b", "has a key", "has no key"],
];

#[test]
fn a_caller_with_the_wrong_key_is_told_and_the_job_goes_on() {
    for [ours, theirs, _, they_say] in MISMATCHES {
        let port = free_port();
        let join = |rank, digit| Communicator::join(&launch(rank, port), &options(digit));
        thread::scope(|scope| {
            scope.spawn(|| sum(join(0, ours).unwrap()));
            let error = join(1, theirs).unwrap_err().to_string();
            sum(join(1, ours).unwrap());
            assert!(error.contains(they_say), "{error}");
        });
    }
}

#[test]
fn rank_0_names_the_wrong_key_when_a_rank_is_missing() {
    let (port, mut impatient) = (free_port(), options("a"));
    impatient.setup_timeout = Duration::from_secs(3);
    thread::scope(|scope| {
        scope.spawn(|| Communicator::join(&launch(1, port), &options("b")).unwrap_err());
        let error = Communicator::join(&launch(0, port), &impatient).unwrap_err().to_string();
        assert!(error.contains("has another key"), "{error}");
    });
}

#[test]
fn through_a_store_both_name_a_mismatch_and_what_it_leaves_does_no_harm() {
    let store = InMemory::default();
    let join = |rank, digit| Communicator::join_through(&store, rank, 2, &options(digit));
    for [ours, theirs, we_say, they_say] in MISMATCHES {
        let (host, guest) = thread::scope(|scope| {
            let guest = scope.spawn(|| join(1, theirs));
            (join(0, ours), guest.join().unwrap())
        });
        for (error, words) in [(host.unwrap_err(), we_say), (guest.unwrap_err(), they_say)] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
    let earlier = store.0.lock().unwrap().clone();
    thread::scope(|scope| {
        scope.spawn(|| sum(join(1, "c").unwrap()));
        sum(join(0, "c").unwrap());
    });
    let mut values = store.0.into_inner().unwrap();
    values.retain(|key, _| !earlier.contains_key(key));
    assert!(values.len() == 4 && values.values().all(|value| value.starts_with(b"MRKX")));
}
