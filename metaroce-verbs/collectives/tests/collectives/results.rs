//! What healthy jobs compute.

use metaroce_collectives::schedule::share;
use metaroce_collectives::{Communicator, Element, Launch, Op, Options, Request, bf16, f16};

use crate::{in_parallel, job, launch};

/// Tiny chunks, so that short vectors take every path.
pub(crate) fn finely_cut() -> Options {
    let mut options = Options::default();
    let tuning = &mut options.tuning;
    (tuning.chunk_bytes, tuning.depth, tuning.small_bytes) = (256, 2, 64);
    options
}

pub(crate) fn check_each_collective(communicator: &mut Communicator, len: usize) {
    let (rank, size) = (communicator.rank(), communicator.size());
    let value = |rank: usize, index: usize| (index * 1000 + rank) as i64;
    let vector = |rank, len| (0..len).map(|index| value(rank, index)).collect::<Vec<_>>();
    let sums: Vec<i64> = (0..len).map(|at| (0..size).map(|rank| value(rank, at)).sum()).collect();
    let own = communicator.share(len);

    let mut data = vector(rank, len);
    communicator.all_reduce(&mut data, Op::Sum).unwrap();
    assert!(data == sums, "all-reduce of {len} on {size}");

    let mut part = vec![-1; own.len()];
    communicator.reduce_scatter(&vector(rank, len), &mut part, Op::Sum).unwrap();
    assert!(part == sums[own.clone()], "reduce-scatter of {len} on {size}");

    communicator.all_gather(&vector(rank, own.len()), &mut data).unwrap();
    let gathered = (0..size).flat_map(|rank| vector(rank, share(len, size, rank).len()));
    assert!(gathered.eq(data), "all-gather of {len} on {size}");

    let mut data = vector(rank, len);
    communicator.broadcast(&mut data, len % size).unwrap();
    assert!(data == vector(len % size, len), "broadcast of {len} on {size}");

    let block = len / size;
    let mut data = vec![-1; block * size];
    communicator.all_to_all(&vector(rank, block * size), &mut data).unwrap();
    let blocks =
        (0..size).flat_map(|from| (0..block).map(move |at| value(from, rank * block + at)));
    assert!(blocks.eq(data), "all-to-all of {len} on {size}");

    communicator.barrier().unwrap();
}

#[test]
fn any_number_of_ranks_takes_any_length() {
    for ranks in [1, 2, 3, 6] {
        job(ranks, &finely_cut(), |mut communicator| {
            for len in [0, 1, 5, 8, 9, 100, 1001] {
                check_each_collective(&mut communicator, len);
            }
        });
    }
}

#[test]
fn megabytes_pass_with_the_default_tuning() {
    job(3, &Options::default(), |mut rank| check_each_collective(&mut rank, 500_003));
}

#[test]
fn forty_ranks_connect() {
    let ranks = Communicator::loopback(40, &Options::default()).unwrap();
    in_parallel(ranks, |mut rank| check_each_collective(&mut rank, 41));
}

fn check_each_op<T: Element>(communicator: &mut Communicator, from: impl Fn(i8) -> T) {
    let results = [(Op::Sum, 4), (Op::Product, -30), (Op::Min, -3), (Op::Max, 5)];
    for (op, result) in results {
        for len in [3, 301] {
            let mut data = vec![from([2, -3, 5][communicator.rank()]); len];
            communicator.all_reduce(&mut data, op).unwrap();
            assert!(data == vec![from(result); len], "{op} of {len} {}", T::TYPE);
        }
    }
}

#[test]
fn every_type_takes_every_op() {
    job(3, &finely_cut(), |mut communicator| {
        check_each_op(&mut communicator, f16::from);
        check_each_op(&mut communicator, bf16::from);
        check_each_op(&mut communicator, f32::from);
        check_each_op(&mut communicator, f64::from);
        check_each_op(&mut communicator, i32::from);
        check_each_op(&mut communicator, i64::from);
    });
}

#[test]
fn all_ranks_get_the_same_bits() {
    let results = job(7, &finely_cut(), |mut communicator| {
        let rank = communicator.rank() as u32;
        // Sums that depend on their order, NaNs with payloads, and both zeros.
        let value = |index: u32| match index % 4 {
            0 => (0.1 + index as f32) * 7.3_f32.powi(rank as i32) * [1.0, -1.0][rank as usize % 2],
            1 => f32::from_bits(0x7fc0_0001 + rank),
            2 => f32::from_bits(rank << 31),
            _ => 1.0 / (rank + index) as f32,
        };
        let mut bits = Vec::new();
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
            for len in [16, 500] {
                let mut data: Vec<_> = (0..len).map(value).collect();
                communicator.all_reduce(&mut data, op).unwrap();
                bits.extend(data.into_iter().map(f32::to_bits));
            }
        }
        bits
    });
    assert!(results.iter().all(|bits| *bits == results[0]));
}

#[test]
fn halves_are_rounded_once() {
    job(9, &finely_cut(), |mut communicator| {
        for len in [9, 900] {
            // Next to 256, bf16 has steps of two, so a one that is added alone is lost.
            let value = if communicator.rank() == 4 { 256.0 } else { 1.0 };
            let (mut data, mut part) =
                (vec![bf16::from_f32(value); len], vec![bf16::ZERO; len / 9]);
            communicator.reduce_scatter(&data, &mut part, Op::Sum).unwrap();
            communicator.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().chain(&part).all(|sum| sum.to_f32() == 264.0));

            let mut data = vec![f16::MAX; len];
            communicator.all_reduce(&mut data, Op::Average).unwrap();
            assert!(data == vec![f16::MAX; len]);
        }
    });
}

#[test]
fn queue_pairs_are_made_as_needed_and_shared_by_subgroups() {
    job(24, &Options::default(), |mut world| {
        world.all_reduce(&mut vec![0_u8; 1 << 20], Op::Sum).unwrap();
        world.subgroup(&Vec::from_iter(0..24)).unwrap().barrier().unwrap();
        let count = world.context().stats().qps.len();
        assert!(count <= 14, "{count} queue pairs");
        assert!((0..24).all(|peer| world.stats(peer).is_some() == (peer != world.rank())));
        world.barrier().unwrap();
    });
}

#[test]
fn communicators_do_not_wait_for_each_other() {
    let first = launch(1, 3);
    in_parallel(0..3, |rank| {
        let launch = Launch::new(rank, first.size, &first.host, first.port);
        let mut communicators = Communicator::join_many(&launch, &finely_cut(), 3).unwrap();
        // Rank 0 enters the last only after it has finished, and dropped, the other two.
        let last = if rank == 0 { communicators.pop() } else { None };
        let work = |(index, mut communicator): (usize, _)| {
            check_each_collective(&mut communicator, 700 + index);
        };
        in_parallel(communicators.into_iter().enumerate(), work);
        last.into_iter().for_each(|last| work((2, last)));
    });
}

#[test]
fn a_small_call_allocates_nothing() {
    let mut ranks = Communicator::loopback(2, &Options::default()).unwrap();
    let allocations = (0..100).map(|_| {
        let other = ranks[1].start(Request::all_reduce([1_i64], Op::Sum));
        let call = || ranks[0].all_reduce(&mut [1_i64], Op::Sum).unwrap();
        let allocations = allocation_counter::measure(call).count_total;
        other.wait().unwrap();
        allocations
    });
    // The first call does, and so does one that has to sleep.
    assert_eq!(allocations.min(), Some(0));
}
