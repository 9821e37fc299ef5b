//! Random programs of every call, on random groups and under loss, against a plain serial result.

use std::fmt::Debug;
use std::time::Duration;

use fastrand::Rng;
use metaroce_collectives::schedule::share;
use metaroce_collectives::{
    Communicator, DataType, Element, Op, Options, Parts, Request, bf16, f16,
};
use proptest::prelude::*;

use crate::relay::relayed_job;

/// An element that whole numbers convert to and from.
trait Value: Element + Debug + 'static {
    fn of(number: i64) -> Self;
    fn number(self) -> i64;
    fn average(sum: i64, ranks: usize) -> Self {
        Self::of(Self::of(sum).number() / ranks as i64)
    }
}

macro_rules! values {
    ($($type:ty: $of:expr, $number:expr $(, $average:expr)?;)*) => {$(
        impl Value for $type {
            fn of(number: i64) -> Self {
                $of(number)
            }
            fn number(self) -> i64 {
                $number(self)
            }
            $(fn average(sum: i64, ranks: usize) -> Self {
                $average(sum as f64 / ranks as f64)
            })?
        }
    )*};
}

values! {
    u8: |n| n as u8, i64::from;
    i8: |n| n as i8, i64::from;
    i16: |n| n as i16, i64::from;
    i32: |n| n as i32, i64::from;
    i64: |n| n, |n| n;
    bool: |n| n > 0, i64::from;
    f16: |n| f16::from_f32(n as f32), |x| f32::from(x) as i64, f16::from_f64;
    bf16: |n| bf16::from_f32(n as f32), |x| f32::from(x) as i64, bf16::from_f64;
    f32: |n| n as f32, |x| x as i64, |x| x as f32;
    f64: |n| n as f64, |x| x as i64, |x| x;
}

fn reduced<T: Value>(op: Op, values: impl ExactSizeIterator<Item = T>) -> T {
    let ranks = values.len();
    let total = values.map(T::number).reduce(|a, b| match op {
        Op::Product => a * b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        _ => a + b,
    });
    if op == Op::Average { T::average(total.unwrap(), ranks) } else { T::of(total.unwrap()) }
}

/// Waits for a call, and checks its result.
type Pending = Box<dyn FnOnce()>;

fn random_len(rng: &mut Rng) -> usize {
    let most = [1, 1, 40, 40, 40, 3000, 12_000][rng.usize(..7)];
    rng.usize(..=most)
}

/// Starts the call that `seed` stands for, which is the same on all ranks of `group`.
fn start<T: Value>(group: &Communicator, seed: u64) -> Pending {
    let (rank, size, mut rng) = (group.rank(), group.size(), Rng::with_seed(seed));
    let input = |rank: usize, len: usize| -> Vec<T> {
        let mut rng = Rng::with_seed(seed ^ (rank as u64 + 1));
        (0..len).map(|_| T::of(rng.i64(-3..=3))).collect()
    };
    // Each rank cuts its buffers in its own way.
    let mut knife = Rng::with_seed(seed ^ rank as u64);
    let mut cut = |whole: &[T]| {
        let cuts = [0, 0, 1, 5][knife.usize(..4)];
        let mut ends = Vec::from_iter((0..cuts).map(|_| knife.usize(..=whole.len())));
        ends.extend([0, whole.len()]);
        ends.sort_unstable();
        Parts::new(Vec::from_iter(ends.windows(2).map(|ends| whole[ends[0]..ends[1]].to_vec())))
    };
    let join = |parts: Parts<Vec<T>>| parts.into_inner().concat();
    let blank = |len| vec![T::of(1); len];
    let ops = match T::TYPE {
        DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64 => 0..5,
        DataType::Bool => 1..8,
        _ => 0..8,
    };
    let op = [Op::Average, Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor]
        [rng.usize(ops)];
    let (kind, root, is_even) = (rng.usize(..13), rng.usize(..size), rng.bool());
    let len = random_len(&mut rng) * [1, size][usize::from(kind >= 7 || rng.bool())];
    let count = |rank| if is_even { share(len, size, rank).len() } else { random_len(&mut rng) };
    let counts: Vec<_> = (0..size).map(count).collect();
    let (len, own) = (counts.iter().sum(), counts[..rank].iter().sum::<usize>());
    let own = own..own + counts[rank];
    let inputs: Vec<_> = (0..size).map(|rank| input(rank, len)).collect();
    let sums: Vec<_> = (0..len).map(|at| reduced(op, inputs.iter().map(|it| it[at]))).collect();
    let gathered: Vec<_> = (0..size).flat_map(|rank| input(rank, counts[rank])).collect();
    let mine = cut(&inputs[rank]);

    let what = format!("call {kind} ({op}) of {counts:?} {}, root {root}, on rank {rank}", T::TYPE);
    macro_rules! expect {
        ($request:expr, |$buffers:pat_param| $result:expr, $due:expr) => {{
            let due: Vec<T> = $due.to_vec();
            let handle = group.start($request);
            Box::new(move || {
                let $buffers = handle.wait().unwrap_or_else(|error| panic!("{what}: {error}"));
                assert!($result[..] == due, "{what}");
            })
        }};
    }
    macro_rules! shared {
        ($request:expr) => {
            if is_even { $request } else { $request.with_counts(&*counts) }
        };
    }
    match kind {
        0 => expect!(Request::all_reduce(mine, op), |data| join(data), sums),
        1 => expect!(
            Request::reduce(mine, op, root),
            |data| join(data),
            if rank == root { &sums } else { &inputs[rank] }
        ),
        2 => expect!(Request::broadcast(mine, root), |data| join(data), inputs[root]),
        3 => expect!(
            shared!(Request::reduce_scatter(mine, cut(&blank(own.len())), op)),
            |(_, out)| join(out),
            sums[own.clone()]
        ),
        4 => expect!(
            shared!(Request::reduce_scatter_in_place(mine, op)),
            |data| join(data)[own],
            sums[own.clone()]
        ),
        5 => expect!(
            shared!(Request::all_gather(cut(&input(rank, own.len())), cut(&blank(len)))),
            |(_, out)| join(out),
            gathered
        ),
        6 => {
            let mut data = blank(len);
            data[own.clone()].copy_from_slice(&gathered[own]);
            expect!(shared!(Request::all_gather_in_place(cut(&data))), |data| join(data), gathered)
        }
        7 => {
            let due = if rank == root { &gathered[..] } else { &[] };
            expect!(
                shared!(Request::gather(
                    cut(&input(rank, own.len())),
                    cut(&blank(due.len())),
                    root
                )),
                |(_, out)| join(out),
                due
            )
        }
        8 => {
            let whole = if rank == root { mine } else { cut(&[]) };
            expect!(
                shared!(Request::scatter(whole, cut(&blank(own.len())), root)),
                |(_, out)| join(out),
                inputs[root][own.clone()]
            )
        }
        9 | 10 => {
            // In place, two ranks send each other equally much.
            let count = |from: usize, to: usize| counts[(from * (kind - 8) + to) % size];
            let block = |from: usize, to: usize| input(from * size + to, count(from, to));
            let sent: Vec<_> = (0..size).flat_map(|to| block(rank, to)).collect();
            let due: Vec<_> = (0..size).flat_map(|from| block(from, rank)).collect();
            let (to, from): (Vec<_>, Vec<_>) =
                (0..size).map(|it| (count(rank, it), count(it, rank))).unzip();
            // With even blocks, a rank may spell them out or not.
            macro_rules! split {
                ($request:expr) => {
                    if is_even && rank != root { $request } else { $request.with_splits(to, from) }
                };
            }
            match kind {
                9 => expect!(
                    split!(Request::all_to_all_in_place(cut(&sent))),
                    |data| join(data),
                    due
                ),
                _ => expect!(
                    split!(Request::all_to_all(cut(&sent), cut(&blank(due.len())))),
                    |(_, out)| join(out),
                    due
                ),
            }
        }
        11 if size > 1 => {
            // Sends from a named rank share one tag, and so must keep their order.
            let (to, tag) =
                ((root + 1 + rng.usize(..size - 1)) % size, if is_even { 0 } else { seed });
            let receive = Request::receive(cut(&blank(len + 2)), is_even.then_some(root), tag);
            match rank {
                _ if rank == root => {
                    expect!(Request::send(mine, to, tag), |data| join(data), inputs[root])
                }
                _ if rank == to => expect!(
                    receive,
                    |it| {
                        assert_eq!(it.source, root);
                        join(it.buffer)[..it.len].to_vec()
                    },
                    inputs[root]
                ),
                _ => Box::new(|| {}),
            }
        }
        _ => {
            let handle = group.start(Request::barrier());
            Box::new(|| handle.wait().unwrap())
        }
    }
}

/// All ranks draw the same program from `seed`, but each waits for its calls when it likes.
fn run_program(world: Communicator, seed: u64) {
    const STARTS: [fn(&Communicator, u64) -> Pending; 10] = [
        start::<u8>,
        start::<i8>,
        start::<i16>,
        start::<i32>,
        start::<i64>,
        start::<bool>,
        start::<f16>,
        start::<bf16>,
        start::<f32>,
        start::<f64>,
    ];
    let (mut program, mut whim) = (Rng::with_seed(seed), Rng::with_seed(world.rank() as u64));
    // Each with its size, since a rank that is not in a group must still draw for it.
    let mut groups = vec![(world.size(), Some(world))];
    let mut pending = Vec::new();
    for _ in 0..80 {
        let (size, group) = &groups[program.usize(..groups.len()) * usize::from(program.bool())];
        if program.usize(..12) == 0 {
            let mut ranks = Vec::from_iter(0..*size);
            program.shuffle(&mut ranks);
            ranks.truncate(program.usize(1..=*size));
            let member = group.as_ref().filter(|group| ranks.contains(&group.rank()));
            groups.push((ranks.len(), member.map(|group| group.subgroup(&ranks).unwrap())));
            continue;
        }
        let (start, seed) = (STARTS[program.usize(..STARTS.len())], program.u64(1..));
        pending.extend(group.as_ref().map(|group| start(group, seed)));
        while !pending.is_empty() && whim.usize(..3) == 0 {
            pending.swap_remove(whim.usize(..pending.len()))();
        }
    }
    pending.into_iter().for_each(|finish| finish());
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, failure_persistence: None, ..ProptestConfig::with_cases(ProptestConfig::default().cases / 32) })]

    #[test]
    fn every_call_gives_the_serial_result_under_loss(
        other_hosts in prop::collection::vec(1..5u8, 1..6),
        (chunk_bytes, depth) in (prop_oneof![500..3000usize, 20_000..40_000usize], 1..9usize),
        small_bytes in prop_oneof![Just(0), Just(64usize << 10)],
        rtt_us in prop_oneof![Just(0), 1..10u64, Just(100)],
        seed: u64,
    ) {
        let mut options = Options::default();
        let tuning = &mut options.tuning;
        (tuning.chunk_bytes, tuning.depth, tuning.small_bytes) = (chunk_bytes, depth, small_bytes);
        (options.rtt, options.timeout) = (Some(Duration::from_micros(rtt_us)), Duration::from_secs(60));
        let hosts = [&[0], &other_hosts[..]].concat();
        relayed_job(&hosts, &options, |_, _| fastrand::u8(..50) > 0, |world| run_program(world, seed));
    }
}
