//! A call with its buffers, before it is made.

use std::fmt;
use std::time::Duration;

use crate::memory::{Extents, Operands};
use crate::node::{Envelope, Task};
use crate::plan::{Counts, Spec};
use crate::schedule::{Collective, share};
use crate::{Call, DataType, Element, Op, Readable, Writable};

/// A call with its buffers `B`, which come back with the result.
///
/// [`Communicator::run`](crate::Communicator::run) blocks, and takes slices.
/// [`Communicator::start`](crate::Communicator::start) does not, and so takes buffers that own
/// their elements, such as a `Vec`. Any buffer may be in [`Parts`](crate::Parts).
///
/// ```
/// # use metaroce_collectives::*;
/// # let ranks = Communicator::loopback(2, &Options::default())?;
/// # let run = |communicator: Communicator| -> Result<()> {
/// // On each of two ranks, of which the first has one element and the second two:
/// let mine = vec![communicator.rank() as u8; 1 + communicator.rank()];
/// let request = Request::all_gather(mine, vec![0; 3]).with_counts([1, 2]);
/// let (_mine, all) = communicator.start(request).wait()?;
/// assert_eq!(all, [0, 1, 1]);
/// # Ok(()) };
/// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
/// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a request does nothing until a communicator runs or starts it"]
pub struct Request<B> {
    pub(crate) buffers: B,
    pub(crate) operands: fn(&mut B) -> Operands,
    /// Notes what was received.
    pub(crate) deliver: fn(&mut B, Envelope),
    pub(crate) arguments: Arguments,
}

/// The buffer of a receive, and what is in it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<B> {
    /// The buffer.
    pub buffer: B,
    /// The rank that sent the message.
    pub source: usize,
    /// The elements in the message, which are the first of the buffer.
    pub len: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Arguments {
    collective: Collective,
    data_type: DataType,
    op: Option<Op>,
    in_place: bool,
    counts: Counts,
    peer: Option<usize>,
    timeout: Option<Duration>,
}

impl<B> Request<B> {
    fn new<T: Element>(
        collective: Collective,
        buffers: B,
        operands: fn(&mut B) -> Operands,
    ) -> Self {
        let (data_type, counts) = (T::TYPE, Counts::Even);
        let arguments = Arguments {
            collective,
            data_type,
            op: None,
            in_place: false,
            counts,
            peer: None,
            timeout: None,
        };
        Self { buffers, operands, deliver: |_, _| {}, arguments }
    }

    fn in_place<T: Element>(collective: Collective, data: B) -> Self
    where
        B: Writable<T>,
    {
        let mut request = Self::new::<T>(collective, data, |data| {
            Operands::new(Extents::none(), data.to_write())
        });
        request.arguments.in_place = true;
        request
    }

    fn reducing(mut self, op: Op) -> Self {
        self.arguments.op = Some(op);
        self
    }

    /// Replaces `data` with the reduction of all ranks' `data`. All get the same bits.
    pub fn all_reduce<T: Element>(data: B, op: Op) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::AllReduce, data).reducing(op)
    }

    /// Replaces `data` of rank `root` with the reduction of all ranks' `data`. The others keep theirs.
    pub fn reduce<T: Element>(data: B, op: Op, root: usize) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::Reduce { root }, data).reducing(op)
    }

    /// Replaces `data` with that of rank `root`.
    pub fn broadcast<T: Element>(data: B, root: usize) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::Broadcast { root }, data)
    }

    /// Replaces this rank's share of `data` with the reduction of that range on all ranks. The rest
    /// of `data` is used for partial results.
    pub fn reduce_scatter_in_place<T: Element>(data: B, op: Op) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::ReduceScatter, data).reducing(op)
    }

    /// Replaces each other rank's share of `data` with what that rank has there.
    pub fn all_gather_in_place<T: Element>(data: B) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::AllGather, data)
    }

    /// Swaps block `j` of `data` with this rank's block on rank `j`.
    pub fn all_to_all_in_place<T: Element>(data: B) -> Self
    where
        B: Writable<T>,
    {
        Self::in_place(Collective::AllToAll, data)
    }

    /// Sends `data` to rank `to`, for a receive with this `tag`.
    ///
    /// Up to 16 KiB are copied, and are on their way at once if the receiver has room for them.
    /// Any other send ends only when it has been received.
    pub fn send<T: Element>(data: B, to: usize, tag: u64) -> Self
    where
        B: Readable<T>,
    {
        let mut request = Self::new::<T>(Collective::Send { tag }, data, |data| {
            Operands::new(B::to_read(data), Extents::none())
        });
        request.arguments.peer = Some(to);
        request
    }

    /// Gives the elements of each rank's share, for a reduce-scatter, an all-gather, a gather or a
    /// scatter whose shares are not even. All ranks give the same.
    pub fn with_counts(mut self, counts: impl Into<Vec<usize>>) -> Self {
        self.arguments.counts = Counts::Shares(counts.into());
        self
    }

    /// Gives the elements that go to each rank and that come from each, for an all-to-all whose
    /// blocks are not even.
    pub fn with_splits(
        mut self,
        sent: impl Into<Vec<usize>>,
        received: impl Into<Vec<usize>>,
    ) -> Self {
        self.arguments.counts = Counts::Pairs(sent.into(), received.into());
        self
    }

    /// Replaces [`Options::timeout`](crate::Options::timeout) for this call.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.arguments.timeout = Some(timeout);
        self
    }
}

impl<I, O> Request<(I, O)> {
    fn between<T: Element>(collective: Collective, input: I, output: O) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::new::<T>(collective, (input, output), |(input, output)| {
            Operands::new(I::to_read(input), output.to_write())
        })
    }

    /// Fills `output` with this rank's share of the reduction of all inputs.
    pub fn reduce_scatter<T: Element>(input: I, output: O, op: Op) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::between(Collective::ReduceScatter, input, output).reducing(op)
    }

    /// Fills `output` with all inputs in rank order. `input` is this rank's share of it.
    pub fn all_gather<T: Element>(input: I, output: O) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::between(Collective::AllGather, input, output)
    }

    /// Sends block `j` of `input` to rank `j`, and fills block `j` of `output` from rank `j`.
    pub fn all_to_all<T: Element>(input: I, output: O) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::between(Collective::AllToAll, input, output)
    }

    /// Fills `output` of rank `root` with all inputs in rank order. Without counts, they have one
    /// length. The `output` of the other ranks is not used, and may be empty.
    pub fn gather<T: Element>(input: I, output: O, root: usize) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::between(Collective::Gather { root }, input, output)
    }

    /// Fills `output` with this rank's share of the `input` of rank `root`. Without counts, the
    /// shares have one length. The `input` of the other ranks is not used, and may be empty.
    pub fn scatter<T: Element>(input: I, output: O, root: usize) -> Self
    where
        I: Readable<T>,
        O: Writable<T>,
    {
        Self::between(Collective::Scatter { root }, input, output)
    }
}

impl<B> Request<Received<B>> {
    /// Takes the oldest message with this `tag` from rank `from`, or with `None` from any rank. It
    /// must have the buffer's type, and may be shorter.
    pub fn receive<T: Element>(buffer: B, from: Option<usize>, tag: u64) -> Self
    where
        B: Writable<T>,
    {
        let empty = Received { buffer, source: 0, len: 0 };
        let mut request = Self::new::<T>(Collective::Receive { tag }, empty, |it| {
            Operands::new(Extents::none(), it.buffer.to_write())
        });
        request.deliver = |it, Envelope { source, len }| (it.source, it.len) = (source, len);
        request.arguments.peer = from;
        request
    }
}

impl Request<()> {
    /// Ends once all ranks have made it.
    pub fn barrier() -> Self {
        Self::new::<i32>(Collective::Barrier, (), |()| {
            Operands::new(Extents::none(), Extents::none())
        })
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.arguments).finish()
    }
}

impl Arguments {
    /// The task of `rank`, one of `size`, with what is wrong with it if anything is.
    pub(crate) fn task(
        self,
        operands: &Operands,
        (rank, size): (usize, usize),
        timeout: Duration,
    ) -> (Task, Option<String>) {
        let Self { collective, data_type, op, in_place, counts, peer, .. } = self;
        let [input, output] = operands.sizes().map(|bytes| bytes / data_type.size());
        let len = match (collective, &counts) {
            (_, Counts::Shares(counts)) => total(counts),
            (Collective::Gather { .. }, _) => input.saturating_mul(size),
            (Collective::Scatter { .. }, _) => output.saturating_mul(size),
            _ => input.max(output),
        };
        let mut spec = Spec { call: Call { collective, data_type, op, len }, in_place, counts };
        let complaint = check_ranks(&spec.call, peer, rank, size)
            .and_then(|()| check_counts(&spec, rank, size))
            .and_then(|()| check_lengths(&spec, [input, output], rank, size))
            .err();
        // Ranks that spell out even shares agree with those that do not.
        let even = (0..size).map(|rank| share(len, size, rank).len());
        if matches!(&spec.counts, Counts::Shares(counts) if counts.iter().copied().eq(even)) {
            spec.counts = Counts::Even;
        }
        (Task { spec, peer, timeout: self.timeout.unwrap_or(timeout) }, complaint)
    }
}

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

fn check_ranks(call: &Call, peer: Option<usize>, rank: usize, size: usize) -> Result<(), String> {
    let Call { collective, data_type, op, .. } = *call;
    match (collective.root(), peer, op) {
        (Some(root), ..) if root >= size => {
            Err(format!("the root of a {collective} must be below {size}, not {root}"))
        }
        (_, Some(peer), _) if peer >= size || peer == rank => Err(format!(
            "a {collective} on rank {rank} needs another rank below {size}, not {peer}"
        )),
        (_, None, _) if matches!(collective, Collective::Receive { .. }) && size == 1 => {
            Err("a receive needs another rank, but there is none".to_owned())
        }
        (.., Some(op)) if !op.suits(data_type) => {
            Err(format!("{data_type} has no reduction \"{op}\""))
        }
        _ => Ok(()),
    }
}

fn check_counts(spec: &Spec, rank: usize, size: usize) -> Result<(), String> {
    use Collective::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
    let collective = spec.call.collective;
    let one_each = |counts: &[usize]| match counts.len() {
        len if len == size => Ok(()),
        len => {
            Err(format!("{collective} needs a count for each of {size} ranks, not {len} counts"))
        }
    };
    match (&spec.counts, collective) {
        (Counts::Even, _) => Ok(()),
        (Counts::Shares(counts), ReduceScatter | AllGather | Gather { .. } | Scatter { .. }) => {
            one_each(counts)
        }
        (Counts::Pairs(sent, received), AllToAll) => {
            one_each(sent).and(one_each(received))?;
            if sent[rank] != received[rank] {
                let (sent, received) = (sent[rank], received[rank]);
                return Err(format!(
                    "rank {rank} sends itself {sent} elements, but expects {received}"
                ));
            }
            match spec.in_place && sent != received {
                true => {
                    Err("an all-to-all in place must get from each rank as much as it sends it"
                        .to_owned())
                }
                false => Ok(()),
            }
        }
        (Counts::Shares(_), _) => Err(format!("{collective} takes no counts")),
        (Counts::Pairs(..), _) => Err(format!("{collective} takes no splits")),
    }
}

fn check_lengths(
    spec: &Spec,
    [input, output]: [usize; 2],
    rank: usize,
    size: usize,
) -> Result<(), String> {
    let Call { collective, len, .. } = spec.call;
    let own = || match &spec.counts {
        Counts::Shares(counts) => counts[rank],
        _ => share(len, size, rank).len(),
    };
    let at_root = |unused| if collective.root() == Some(rank) { len } else { unused };
    let needed = match (collective, &spec.counts) {
        (_, Counts::Pairs(sent, _)) if spec.in_place => [0, total(sent)],
        (_, Counts::Pairs(sent, received)) => [total(sent), total(received)],
        (Collective::AllToAll, _)
            if !len.is_multiple_of(size) || !spec.in_place && input != output =>
        {
            let input = if spec.in_place { output } else { input };
            return Err(format!(
                "all-to-all needs an input and an output of one length that {size} ranks divide, not {input} and {output}"
            ));
        }
        _ if spec.in_place => [0, len],
        (Collective::ReduceScatter, _) => [len, own()],
        (Collective::AllGather, _) => [own(), len],
        (Collective::Gather { .. }, _) => [own(), at_root(output)],
        (Collective::Scatter { .. }, _) => [at_root(input), own()],
        _ => [input, output],
    };
    let found = [("input", input), ("output", output)].into_iter().zip(needed);
    match found.into_iter().find(|&((_, found), needed)| found != needed) {
        Some(((name, found), needed)) => Err(format!(
            "this {collective} of {len} elements needs an {name} of {needed} on rank {rank}, not {found}"
        )),
        None => Ok(()),
    }
}
