//! The names of the calls and of their patterns, and the schedules of version 1 of the protocol.
//!
//! A [`Schedule`] is one rank's part in one collective, as plain data. It is what a
//! [`Communicator`](crate::Communicator) follows in a job where some rank knows only version 1.
//!
//! ```
//! use metaroce_collectives::schedule::{Collective, Schedule, Shape, Tuning};
//!
//! let shape = Shape { collective: Collective::AllReduce, len: 1 << 20, element_size: 4 };
//! let schedule = Schedule::new(shape, 0, 4, Tuning::default());
//! let sent: usize = schedule.steps.iter().filter(|s| s.to.is_some()).map(|s| s.len).sum();
//! assert_eq!(sent, 2 * 3 * shape.len / 4);
//! ```
//!
//! A rank takes its steps in order, and messages between two ranks keep their order. Then:
//!
//! - No rank is stuck, if [`Tuning::depth`] messages can be under way from any rank to another.
//! - No rank finishes before it has heard, directly or not, from every other, even with no
//!   elements. That is how ranks that disagree on a call always find out.

mod logarithmic;
mod pipelined;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The bytes before the elements in each message of version 1.
pub(crate) const STAMP_BYTES: usize = 24;

/// An operation that all ranks carry out together, or one end of a message between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs. Input and output are one buffer.
    AllReduce,
    /// Each rank gets its [`share`] of the reduction of all inputs.
    ReduceScatter,
    /// Each rank's input is its [`share`] of every output.
    AllGather,
    /// Every rank gets the root's input. Input and output are one buffer.
    Broadcast {
        /// The rank that has the data.
        root: usize,
    },
    /// Block `j` of the input of rank `i` becomes block `i` of the output of rank `j`.
    AllToAll,
    /// No rank leaves before all have entered.
    Barrier,
    /// The root gets the reduction of all inputs. Input and output are one buffer.
    Reduce {
        /// The rank that gets the result.
        root: usize,
    },
    /// Each rank's input is its share of the root's output.
    Gather {
        /// The rank that gets the result.
        root: usize,
    },
    /// Each rank's output is its share of the root's input.
    Scatter {
        /// The rank that has the data.
        root: usize,
    },
    /// The input goes to one other rank.
    Send {
        /// What the receive must ask for.
        tag: u64,
    },
    /// The output comes from one other rank.
    Receive {
        /// What the send must have.
        tag: u64,
    },
}

impl Collective {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce { .. })
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them: the share of the data
    /// that must cross the link of a rank.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let foreign = (ranks as f64 - 1.0) / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * foreign,
            Self::ReduceScatter | Self::AllGather | Self::AllToAll => foreign,
            Self::Gather { .. } | Self::Scatter { .. } => foreign,
            Self::Broadcast { .. } | Self::Reduce { .. } => 1.0,
            Self::Send { .. } | Self::Receive { .. } => 1.0,
            Self::Barrier => 0.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast { .. } => "broadcast",
            Self::AllToAll => "all-to-all",
            Self::Barrier => "barrier",
            Self::Reduce { .. } => "reduce",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "receive",
        })
    }
}

/// All that a schedule needs to know of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The operation.
    pub collective: Collective,
    /// The elements in the longer of input and output.
    pub len: usize,
    /// The bytes in an element.
    pub element_size: usize,
}

/// How data is cut into messages. All ranks must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The most bytes of data in a message; at least one element is sent whatever this says.
    pub chunk_bytes: usize,
    /// How many full messages a call may have under way; at least one. A long path gets more.
    pub depth: usize,
    /// Only up to this size for every 16 ranks does an all-reduce send all its data in each hop.
    pub small_bytes: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        // With its header, a message is four trains of 56 KiB. A byte more would cost a packet and,
        // at an MTU of 8192, a system call of its own.
        Self { chunk_bytes: (224 << 10) - STAMP_BYTES, depth: 8, small_bytes: 64 << 10 }
    }
}

/// The pattern that a schedule follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Pieces go round a ring, several at a time.
    Ring,
    /// Ranks swap all that they have with partners 1, 2, 4, ... ranks away.
    Doubling,
    /// The ranks that have the data double with each hop.
    Tree,
    /// Pieces pass from the root along a line of ranks.
    Chain,
    /// Data goes straight to the rank that needs it.
    Pairwise,
    /// A rank hands on half of what it has left in each hop, and gathers by doubling.
    Halving,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ring => "ring",
            Self::Doubling => "doubling",
            Self::Tree => "tree",
            Self::Chain => "chain",
            Self::Pairwise => "pairwise",
            Self::Halving => "halving",
        })
    }
}

/// Takes `len` elements from a peer, from the input, or from both, which reduces them; then
/// writes them to the output, sends them to a peer, or both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The number of elements. A message with none is still sent.
    pub len: usize,
    /// The rank whose next message to wait for.
    pub from: Option<usize>,
    /// Where in the input to read.
    pub read: Option<usize>,
    /// Where in the output to write.
    pub write: Option<usize>,
    /// The rank to send to, without waiting for it to receive.
    pub to: Option<usize>,
}

/// One rank's part in one collective.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The pattern that was chosen.
    pub algorithm: Algorithm,
    /// What to do, in order.
    pub steps: Vec<Step>,
}

impl Schedule {
    /// The part of `rank`, one of `ranks`.
    ///
    /// # Panics
    ///
    /// If `rank` or a root is not below `ranks`, or `ranks` does not divide an all-to-all, or if
    /// version 1 lacks the collective: it has those up to [`Collective::Barrier`].
    pub fn new(shape: Shape, rank: usize, ranks: usize, tuning: Tuning) -> Self {
        let Shape { collective, len, element_size } = shape;
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        let elements = |bytes: usize| bytes / element_size.max(1);
        let chunk = elements(tuning.chunk_bytes).max(1);
        let small = len <= elements(tuning.small_bytes.saturating_mul(ranks.div_ceil(16)));
        let seat = Seat { rank, ranks, chunk, depth: tuning.depth.max(1) };
        let (algorithm, steps) = match collective {
            Collective::Barrier => (Algorithm::Doubling, seat.doubling(0, 0)),
            Collective::AllReduce if small => {
                (Algorithm::Doubling, seat.piecewise(len, |at, len| seat.doubling(at, len)))
            }
            Collective::AllReduce => (Algorithm::Ring, seat.ring_all_reduce(len)),
            Collective::ReduceScatter => (Algorithm::Ring, seat.ring_reduce_scatter(len)),
            Collective::AllGather => (Algorithm::Ring, seat.ring_all_gather(len)),
            Collective::AllToAll => {
                assert!(len.is_multiple_of(ranks), "{ranks} ranks do not divide {len} elements");
                (Algorithm::Pairwise, seat.pairwise(len / ranks))
            }
            Collective::Broadcast { root } => {
                assert!(root < ranks, "there is no root {root} among {ranks}");
                let (algorithm, data) = if small {
                    (Algorithm::Tree, seat.piecewise(len, |at, len| seat.tree(root, at, len)))
                } else {
                    (Algorithm::Chain, seat.chain(root, len))
                };
                // Data flows one way only, so it takes a barrier for all to hear from all.
                (algorithm, [seat.doubling(0, 0), data].concat())
            }
            _ => panic!("version 1 has no {collective}"),
        };
        Self { algorithm, steps }
    }
}

/// Part `index` of `len` elements cut into `parts`. The first parts get any odd elements.
///
/// # Panics
///
/// If `parts` is zero.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Like [`share`], for a range that need not start at zero.
pub(crate) fn part(whole: &Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let part = share(whole.len(), parts, index);
    whole.start + part.start..whole.start + part.end
}

/// A rank's place among the others, and the tuning in elements.
#[derive(Clone, Copy)]
struct Seat {
    rank: usize,
    ranks: usize,
    chunk: usize,
    depth: usize,
}

impl Seat {
    /// The messages that `len` elements take: at least one.
    fn pieces(self, len: usize) -> usize {
        len.div_ceil(self.chunk).max(1)
    }

    fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.ranks
    }

    fn behind(self, distance: usize) -> usize {
        self.ahead(self.ranks - distance % self.ranks)
    }
}
