//! One rank's part in one call, as steps and the order that they need, and the executor of those.
//!
//! Nothing here does I/O or touches an element, so the simulator runs the same code as a
//! [`Communicator`](crate::Communicator). It is public for the simulator only.

mod builder;
mod choice;
mod execution;
mod intervals;
mod layout;
mod patterns;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use self::execution::Ledger;
pub use self::execution::{Exchange, Execution, Message};
pub use self::layout::{Layout, Network};
use crate::schedule::{Algorithm, Collective, share};
use crate::{Call, DataType, Op};

/// A message up to this size is copied and sent without an invitation, which saves a hop.
pub const EAGER_BYTES: usize = 16 << 10;

/// All that a plan needs to know of a call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub(crate) call: Call,
    /// Whether the output buffer holds the input too.
    pub(crate) in_place: bool,
    pub(crate) counts: Counts,
}

/// How the elements are divided among the ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Counts {
    Even,
    /// The elements of each rank's share, which all ranks know.
    Shares(Vec<usize>),
    /// The elements that this rank sends to each rank, and those that it receives from each.
    Pairs(Vec<usize>, Vec<usize>),
}

impl Spec {
    /// A call on `len` elements of `f32` in even shares, whose reduction is the sum.
    pub fn of_floats(collective: Collective, len: usize) -> Self {
        let op = collective.reduces().then_some(Op::Sum);
        let call = Call { collective, data_type: DataType::F32, op, len };
        let in_place = matches!(collective, Collective::AllReduce | Collective::Broadcast { .. });
        Self { call, in_place, counts: Counts::Even }
    }

    /// Each rank's range of the elements. In an all-to-all, those are the ranges of the input.
    pub(crate) fn shares(&self, ranks: usize) -> Vec<Range<usize>> {
        match &self.counts {
            Counts::Even => (0..ranks).map(|rank| share(self.call.len, ranks, rank)).collect(),
            Counts::Shares(counts) | Counts::Pairs(counts, _) => end_to_end(counts),
        }
    }
}

fn end_to_end(counts: &[usize]) -> Vec<Range<usize>> {
    let next = |at: &mut usize, count| Some(std::mem::replace(at, *at + count)..*at);
    counts.iter().scan(0, next).collect()
}

/// Where elements can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
    /// Partial results that have no place in the output, or that are kept in a wider type.
    Scratch,
    /// Has no bytes. Its one element orders the messages of a barrier.
    Token,
}

/// Consecutive elements of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub buffer: Buffer,
    pub at: usize,
    pub len: usize,
}

/// What a step does. A `peer` is a place in [`Plan::peers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Sends the peer its message number `index`.
    Send {
        peer: usize,
        index: usize,
        from: Span,
    },
    /// Stores a message, or with a `base` its reduction with that, which may be `to` itself.
    Receive {
        peer: usize,
        to: Span,
        base: Option<Span>,
    },
    Copy {
        from: Span,
        to: Span,
    },
    /// Turns a sum into an average.
    Divide(Span),
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub action: Action,
    /// How many earlier steps must be done first, because they touch the same elements.
    pub waits: u32,
    /// The later steps that wait for this one.
    pub followers: Vec<u32>,
}

/// A rank that the plan exchanges messages with.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// Its rank in the group.
    pub rank: usize,
    /// The step that takes each of its messages.
    pub receives: Vec<usize>,
    /// How many messages come from the peers before it.
    pub(crate) first_arrival: usize,
    /// How many messages go to it.
    pub(crate) sends: usize,
    /// The elements that go to it and that come from it, which it must agree with.
    pub(crate) volume: [usize; 2],
}

/// One rank's part in one call.
#[derive(Debug)]
pub struct Plan {
    pub(crate) call: Call,
    pub(crate) ranks: usize,
    pub(crate) algorithm: Algorithm,
    /// In the order in which they should go, when several can.
    pub(crate) steps: Vec<Step>,
    /// Sorted by rank.
    peers: Vec<Peer>,
    /// The type of partial results: `f32` where the call's own would round at each hop.
    pub(crate) scratch_type: DataType,
    pub(crate) scratch_len: usize,
    /// The bytes that may be sent and not yet acknowledged.
    window: usize,
}

impl Plan {
    /// The ranks that it exchanges messages with.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// The place of `rank` among the peers.
    pub fn peer_of(&self, rank: usize) -> Option<usize> {
        self.peers.binary_search_by_key(&rank, |peer| peer.rank).ok()
    }

    /// The step that takes the `nth` of all messages that come, counted peer by peer.
    pub(crate) fn arrival(&self, nth: usize) -> Option<usize> {
        let after = self.peers.partition_point(|peer| peer.first_arrival <= nth);
        let peer = &self.peers[after.checked_sub(1)?];
        peer.receives.get(nth - peer.first_arrival).copied()
    }

    pub(crate) fn type_of(&self, buffer: Buffer) -> DataType {
        if buffer == Buffer::Scratch { self.scratch_type } else { self.call.data_type }
    }

    pub(crate) fn bytes(&self, span: Span) -> usize {
        if span.buffer == Buffer::Token { 0 } else { span.len * self.type_of(span.buffer).size() }
    }

    /// Whether a message is small enough to go as a copy. It goes by the widest type, since both
    /// ends must decide alike and only the sender knows which type a message has.
    fn is_eager(&self, span: Span) -> bool {
        span.len * self.scratch_type.size() <= EAGER_BYTES
    }

    /// Whether each message that is stored, and not reduced, is the final result of its elements.
    /// Such a message cannot exist before every earlier step on them has had its effect, so it can
    /// go to its place at once.
    pub(crate) fn stores_results(&self) -> bool {
        self.call.collective == Collective::AllReduce
    }
}
