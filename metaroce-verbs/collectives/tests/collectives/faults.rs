//! Ranks that disagree, leave or dawdle.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use metaroce_collectives::{Cause, Communicator, Error, Op, Options, Request, Result};
use metaroce_verbs::{Plane, Profiles};

use crate::relay::relayed_job;
use crate::{assert_blames, in_parallel, job};

type Call = fn(&mut Communicator) -> Result<()>;

fn sum(communicator: &mut Communicator, len: usize) -> Result<()> {
    communicator.all_reduce(&mut vec![1.0_f32; len], Op::Sum)
}

#[test]
fn a_different_call_is_blamed_on_the_odd_rank() {
    let cases: [(usize, Call, Call); 8] = [
        (2, |c| sum(c, 10), |c| sum(c, 11)),
        (0, |c| sum(c, 10), |c| sum(c, 0)),
        (4, |c| sum(c, 1 << 20), |c| sum(c, (1 << 20) + 1)),
        (1, |c| sum(c, 1 << 20), |c| sum(c, 1)),
        (3, |c| sum(c, 10), |c| c.all_reduce(&mut [1_i32; 10], Op::Sum)),
        (3, |c| sum(c, 10), |c| c.all_reduce(&mut [1.0_f32; 10], Op::Max)),
        (4, |c| c.broadcast(&mut [1_i32], 0), |c| c.broadcast(&mut [1_i32], 4)),
        (1, |c| c.all_to_all(&[1_i32; 5], &mut [0; 5]), Communicator::barrier),
    ];
    in_parallel(cases, |(odd, usual, different)| {
        job(5, &Options::default(), |mut communicator| {
            communicator.barrier().unwrap();
            let call = if communicator.rank() == odd { different } else { usual };
            let is_mismatch = |cause: &Cause| matches!(cause, Cause::Mismatch { .. });
            assert_blames(call(&mut communicator), odd, is_mismatch);
            assert_blames(communicator.barrier(), odd, is_mismatch);
        });
    });
}

#[test]
fn a_mismatch_says_what_each_side_called() {
    let errors = job(2, &Options::default(), |mut communicator| {
        let len = 7 + communicator.rank();
        sum(&mut communicator, len).unwrap_err().to_string()
    });
    let expected =
        "rank 1 called all-reduce (sum) of 8 f32, but rank 0 called all-reduce (sum) of 7 f32";
    assert_eq!(errors, [expected; 2]);
}

#[test]
fn an_invalid_call_fails_all_ranks() {
    job(3, &Options::default(), |mut communicator| {
        if communicator.rank() == 1 {
            let error = communicator.all_gather(&[1_i32; 3], &mut [0; 6]).unwrap_err();
            assert!(matches!(error, Error::Usage(_)), "{error}");
        } else {
            let outcome = communicator.all_gather(&[1_i32; 2], &mut [0; 6]);
            assert_blames(outcome, 1, |cause| matches!(cause, Cause::Invalid(_)));
        }
    });
}

#[test]
fn a_rank_that_leaves_fails_only_the_calls_that_it_skipped() {
    job(5, &Options::default(), |mut communicator| {
        communicator.broadcast(&mut vec![0_i64; 300_000], 3).unwrap();
        if communicator.rank() != 3 {
            assert_blames(sum(&mut communicator, 100_000), 3, |cause| *cause == Cause::Left);
        }
    });
}

#[test]
fn a_slow_rank_outlasts_the_transports_timeout() {
    let mut options = Options::default();
    let profile = "[profile.local.limits]\nqp_timeout = \"2500ms\"";
    options.device.profiles = Profiles::from_toml(profile).unwrap();
    job(4, &options, |mut communicator| {
        if communicator.rank() == 2 {
            sleep(Duration::from_secs(4));
        }
        sum(&mut communicator, 1 << 20).unwrap();
        sum(&mut communicator, 1).unwrap();
    });
}

#[test]
fn a_rank_that_is_too_slow_is_named_and_told() {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(3);
    let others_gave_up = Barrier::new(5);
    job(5, &options, |mut communicator| {
        let is_slow = communicator.rank() == 2;
        is_slow.then(|| others_gave_up.wait());
        let outcome = sum(&mut communicator, 1 << 18);
        (!is_slow).then(|| others_gave_up.wait());
        assert_blames(outcome, 2, |cause| matches!(cause, Cause::Late(_)));
    });
}

#[test]
fn other_counts_are_blamed_on_the_odd_rank() {
    job(3, &Options::default(), |world| {
        let counts = if world.rank() == 1 { [3, 1, 2] } else { [2, 1, 3] };
        let gather = Request::all_gather_in_place([0; 6]).with_counts(counts);
        let outcome = world.subgroup(&[0, 1, 2]).unwrap().run(gather);
        assert_blames(outcome.map(drop), 1, |cause| *cause == Cause::Counts { witness: 0 });

        // Rank 2 expects little from rank 1, and so does not invite it to send much.
        if world.rank() > 0 {
            let sent = [0, [0, 100_000, 0][world.rank()]];
            let swap = Request::all_to_all(vec![0; sent[1]], vec![0; world.rank() - 1]);
            let outcome =
                world.subgroup(&[1, 2]).unwrap().run(swap.with_splits(sent, [world.rank() - 1, 0]));
            assert_blames(outcome.map(drop), 1, |cause| *cause == Cause::Counts { witness: 0 });
        }
    });
}

/// Five ranks reduce, while rank 2 gets only packets up to `longest`. With zero, it sends none either.
fn with_rank_2_cut_off(longest: usize, is_cause: impl Fn(&Cause) -> bool + Sync) {
    let mut options = Options::default();
    let profile = "[profile.local.limits]\nqp_timeout = \"2500ms\"";
    options.device.profiles = Profiles::from_toml(profile).unwrap();
    let (is_cut, together) = (AtomicBool::new(false), Barrier::new(5));
    let passes = |[from, to]: [u8; 2], len| {
        let is_hit = to == 2 && len > longest || from == 2 && longest == 0;
        !(is_hit && is_cut.load(Relaxed))
    };
    relayed_job(&[0, 1, 2, 3, 4], &options, passes, |mut communicator| {
        together.wait();
        is_cut.store(true, Relaxed);
        together.wait();
        // A rank that hears nothing at all cannot know that it is the one.
        if longest > 0 || communicator.rank() != 2 {
            let outcome = sum(&mut communicator, 1 << 20);
            together.wait();
            return assert_blames(outcome, 2, &is_cause);
        }
        together.wait();
    });
}

#[test]
fn a_rank_that_gets_no_large_packets_is_named_with_its_link() {
    with_rank_2_cut_off(1200, |cause| matches!(cause, Cause::Link { .. }));
}

#[test]
fn a_rank_that_cannot_be_reached_is_named_by_all_others() {
    with_rank_2_cut_off(0, |cause| *cause == Cause::Lost);
}

#[test]
fn a_rank_that_runs_out_of_queue_pairs_blames_itself() {
    // With the first 128 ports taken, each device has room for 62 links.
    let (address, mut options) =
        (Ipv4Addr::new(127, 68, std::process::id() as u8, 1), Options::default());
    let ports = options.device.addressing.ports().take(128);
    let _taken = Vec::from_iter(ports.map(|port| UdpSocket::bind((address, port)).unwrap()));
    options.device.planes = vec![Plane::from_addr(address.into()).unwrap()];
    let outcomes =
        in_parallel(Communicator::loopback(64, &options).unwrap(), |mut communicator| {
            communicator.gather(&[1_i32], &mut [0; 64], 5).and_then(|()| communicator.barrier())
        });
    let is_limit = |cause: &Cause| cause.to_string().contains("above the limit of 63");
    outcomes.into_iter().for_each(|outcome| assert_blames(outcome, 5, is_limit));
}
