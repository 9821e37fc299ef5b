//! What ranks say to each other in version 2 of the protocol. Postcard encodes it.

use metaroce_verbs::Inline;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::memory::Ticket;
use crate::plan::{Counts, Spec};
use crate::{Call, Fault};

/// Names a group on all its members.
pub(crate) type GroupId = u64;

/// Names a call on all the ranks that take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Key {
    pub group: GroupId,
    /// For a message between two ranks, its sender's rank in the job.
    pub sender: Option<usize>,
    /// Collectives count from zero in each group. A rank's sends count across all its groups.
    pub number: u64,
}

/// The arguments that the ranks of a call must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub call: Call,
    division: Division,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Division {
    Even,
    /// A digest of the counts.
    Shares(u64),
    /// Each rank has a length and counts of its own.
    Pairs,
}

impl Stamp {
    pub(super) fn of(spec: &Spec) -> Self {
        let division = match &spec.counts {
            Counts::Even => Division::Even,
            Counts::Shares(counts) => Division::Shares(digest(counts)),
            Counts::Pairs(..) => Division::Pairs,
        };
        Self { call: spec.call, division }
    }

    pub(super) fn agrees(self, other: Self) -> bool {
        let has_pairs = self.division == Division::Pairs || other.division == Division::Pairs;
        self == other || has_pairs && self.call == Call { len: self.call.len, ..other.call }
    }
}

/// FNV-1a of a value's encoding, and so the same in every release.
pub(crate) fn digest(value: &impl Serialize) -> u64 {
    let bytes = postcard::to_stdvec(value).expect("plain data can be encoded");
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// What every message of a call starts with, so that its receiver can check that both ranks made
/// the same call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Header {
    pub key: Key,
    pub stamp: Stamp,
    /// The elements that its sender sends to its receiver in this call, and receives from it.
    pub volume: [usize; 2],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Part {
    /// The elements of message `index` follow, as `f32` if they are `wide`.
    Data { index: usize, wide: bool },
    /// The sender is in the call, and wants an invitation.
    Ask,
    /// The sender takes writes, whose tickets count from this one.
    Invite(Ticket),
}

/// Whether a rank has yet to make a collective, is in it, or has finished it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Presence {
    Absent,
    In(Stamp),
    Past,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Call(Header, Part),
    /// The receiver may send this many more bytes as copies. Zero only tests the link.
    Credit(usize),
    /// Neither this collective of the group nor a later one can succeed.
    Stop(GroupId, u64, Fault),
    /// The sender has left the group. On a link, it comes after all that the sender had to send.
    Left(GroupId),
    /// The sender has left all groups, and is closing.
    Closed,
    /// Asks for a `Here`.
    Who(Key),
    Here(Key, Presence),
    /// The sender's end of a link.
    Offer {
        qp_num: u32,
        psn: u32,
        mtu: usize,
        is_answer: bool,
    },
    /// Asks a rank whose link has failed whether it lives, and which end gave up.
    Ping {
        gave_up: bool,
        is_answer: bool,
    },
}

/// Room for any message, not counting the elements after it or the text of a fault.
pub(super) const HEADER_BYTES: usize = 160;

/// A message's bytes. Those of a small one need no allocation, here or in the device.
pub(super) type Encoded = SmallVec<[u8; Inline::MAX]>;

impl Message {
    /// Leaves room for `more` bytes after it.
    pub(super) fn encode(&self, more: usize) -> Encoded {
        let room = Encoded::with_capacity(if more < Inline::MAX { 0 } else { HEADER_BYTES + more });
        postcard::to_extend(self, room).expect("plain data can be encoded")
    }
}
