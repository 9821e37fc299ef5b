//! Jobs with a rank that knows only version 1 of the protocol.

use metaroce_collectives::{Cause, Communicator, Error, Launch, Op, Parts, Request};

use crate::results::{check_each_collective, finely_cut};
use crate::{assert_blames, in_parallel, launch};

fn mixed_job(host: u8, old_rank: usize, work: impl Fn(Communicator) + Sync) {
    let place = launch(host, 3);
    in_parallel(0..3, |rank| {
        let (mut launch, mut options) =
            (Launch::new(rank, 3, &place.host, place.port), finely_cut());
        launch.job = Some("a name that is too long for a hello ".repeat(9));
        options.protocol = if rank == old_rank { 1 } else { 2 };
        work(Communicator::join(&launch, &options).unwrap());
    });
}

#[test]
fn one_old_rank_in_any_place_makes_all_speak_version_1() {
    for old_rank in [0, 2] {
        mixed_job(20, old_rank, |mut communicator| {
            [0, 5, 1001].into_iter().for_each(|len| check_each_collective(&mut communicator, len));
            assert_eq!(communicator.start(Request::all_reduce([1], Op::Sum)).wait().unwrap(), [3]);
        });
    }
}

#[test]
fn a_call_that_version_1_lacks_is_refused_and_does_no_harm() {
    mixed_job(21, 1, |mut communicator| {
        for outcome in [
            communicator.all_reduce(&mut [1_u8], Op::Sum),
            communicator.all_reduce(&mut [1], Op::Average),
            communicator.reduce(&mut [1], Op::Sum, 0),
            communicator.run(Request::all_gather_in_place([1; 3])).map(drop),
            communicator.run(Request::broadcast(Parts::new([[1], [2]]), 0)).map(drop),
            communicator.subgroup(&[0, 1, 2]).map(drop),
        ] {
            assert!(
                matches!(&outcome, Err(Error::Usage(why)) if why.contains("older release")),
                "{outcome:?}"
            );
        }
        communicator.barrier().unwrap();
    });
}

#[test]
fn version_1_blames_a_rank_that_differs_or_leaves() {
    mixed_job(22, 1, |mut communicator| {
        let mut data = vec![1; 1 + communicator.rank() / 2];
        assert_blames(communicator.all_reduce(&mut data, Op::Sum), 2, |it| {
            matches!(it, Cause::Mismatch { .. })
        });
    });
    mixed_job(23, 1, |mut communicator| {
        if communicator.rank() != 1 {
            assert_blames(communicator.barrier(), 1, |cause| *cause == Cause::Left);
        }
    });
}
