//! `metaroce collective`: times a collective over a range of sizes, in the manner of nccl-tests.

mod report;
mod sweep;
mod value;
mod workload;

use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use metaroce_collectives::schedule::Collective;
use metaroce_collectives::{Communicator, Error, Launch, MAX_RANKS, Op, Options, bf16, f16};

use crate::device;
use crate::outcome::{Failure, Outcome};
use crate::units::{parse_duration, parse_size};

const DEFAULT_RANKS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure.
    #[arg(default_value = "all-reduce")]
    collective: Kind,
    /// The first size: that of the longer of a rank's input and output.
    #[arg(long, short = 'b', value_name = "N", default_value = "8", value_parser = parse_size)]
    min_size: usize,
    /// The size not to go beyond.
    #[arg(long, short = 'e', value_name = "N", default_value = "32MiB", value_parser = parse_size)]
    max_size: usize,
    /// The factor between sizes.
    #[arg(long, short, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u16).range(2..))]
    factor: u16,
    /// One size, instead of a sweep.
    #[arg(long, value_name = "N", value_parser = parse_size)]
    #[arg(conflicts_with_all = ["min_size", "max_size", "factor"])]
    size: Option<usize>,
    /// The timed calls at each size.
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    iters: u64,
    /// How long to keep calling at each size, instead of a number of calls.
    #[arg(long, value_name = "T", value_parser = parse_duration, conflicts_with = "iters")]
    duration: Option<Duration>,
    /// The type of the elements.
    #[arg(long = "type", value_name = "TYPE", default_value = "f32")]
    data_type: Type,
    /// The reduction, for all-reduce, reduce-scatter and reduce.
    #[arg(long, default_value = "sum")]
    op: Reduction,
    /// The root, for broadcast, reduce, gather and scatter.
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// Check every timed call too, and not only the calls before and after them.
    #[arg(long)]
    verify: bool,
    /// Run this many ranks in this process [default: a launcher's rank, or else 4].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    ranks: Option<u16>,
    /// Print one JSON object, on rank 0.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: device::Args,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    Barrier,
    Reduce,
    Gather,
    Scatter,
}

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    Bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Reduction {
    Sum,
    Product,
    Min,
    Max,
    #[value(alias = "avg")]
    Average,
    And,
    Or,
    Xor,
}

impl Args {
    fn collective(&self) -> Collective {
        match self.collective {
            Kind::AllReduce => Collective::AllReduce,
            Kind::ReduceScatter => Collective::ReduceScatter,
            Kind::AllGather => Collective::AllGather,
            Kind::Broadcast => Collective::Broadcast { root: self.root },
            Kind::AllToAll => Collective::AllToAll,
            Kind::Barrier => Collective::Barrier,
            Kind::Reduce => Collective::Reduce { root: self.root },
            Kind::Gather => Collective::Gather { root: self.root },
            Kind::Scatter => Collective::Scatter { root: self.root },
        }
    }

    /// The reduction, if the collective has one.
    fn op(&self) -> Option<Op> {
        let reduces =
            matches!(self.collective, Kind::AllReduce | Kind::ReduceScatter | Kind::Reduce);
        reduces.then_some(match self.op {
            Reduction::Sum => Op::Sum,
            Reduction::Product => Op::Product,
            Reduction::Min => Op::Min,
            Reduction::Max => Op::Max,
            Reduction::Average => Op::Average,
            Reduction::And => Op::And,
            Reduction::Or => Op::Or,
            Reduction::Xor => Op::Xor,
        })
    }

    fn sizes(&self) -> Vec<usize> {
        let next = |size: &usize| Some(size.checked_mul(self.factor.into())?.max(1));
        let sweep = std::iter::successors(Some(self.min_size), next);
        match (self.collective, self.size) {
            (Kind::Barrier, _) => vec![0],
            (_, Some(size)) => vec![size],
            (_, None) => sweep.take_while(|&size| size <= self.max_size).collect(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Usage(why) => Self::Usage(why),
            error => Self::run(error),
        }
    }
}

pub(crate) fn run(args: &Args) -> Outcome {
    let launch = if args.ranks.is_some() { None } else { Launch::from_env()? };
    let own_ranks = args.ranks.map_or(DEFAULT_RANKS, usize::from);
    let ranks = launch.as_ref().map_or(own_ranks, |launch| launch.size);
    if args.sizes().is_empty() {
        return Err(Failure::usage("--min-size is above --max-size"));
    }
    if args.root >= ranks {
        return Err(Failure::Usage(format!("--root must be below the number of ranks, {ranks}")));
    }
    let options = Options::with_device(args.device.config()?)?;
    if let Some(launch) = launch {
        return run_rank(Communicator::join(&launch, &options)?, args);
    }
    let communicators = Communicator::loopback(ranks, &options)?;
    thread::scope(|scope| {
        let spawn = |rank| thread::Builder::new().spawn_scoped(scope, || run_rank(rank, args));
        let threads: Result<Vec<_>, _> = communicators.into_iter().map(spawn).collect();
        let threads =
            threads.map_err(|error| Failure::Run(format!("cannot start a rank: {error}")));
        threads?.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

fn run_rank(mut communicator: Communicator, args: &Args) -> Outcome {
    let run = match args.data_type {
        Type::F16 => sweep::run::<f16>,
        Type::Bf16 => sweep::run::<bf16>,
        Type::F32 => sweep::run::<f32>,
        Type::F64 => sweep::run::<f64>,
        Type::I8 => sweep::run::<i8>,
        Type::I16 => sweep::run::<i16>,
        Type::I32 => sweep::run::<i32>,
        Type::I64 => sweep::run::<i64>,
        Type::U8 => sweep::run::<u8>,
        Type::Bool => sweep::run::<bool>,
    };
    run(&mut communicator, args)
}
