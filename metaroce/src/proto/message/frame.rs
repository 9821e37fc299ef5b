//! What passes between the message layer and the flows that carry its packets.

use crate::wire::{Csn, DataOp, FlowId, Fsn, Msn, NakCode, Posn, Tag};

/// Which of a tag's two queues a packet comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Request,
    Response,
}

/// Names one packet of one message. This, never payload, is what a flow remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub tag: Tag,
    pub stream: Stream,
    /// The message's place in its queue. Unlike an MSN it never wraps.
    pub serial: u64,
    pub posn: Posn,
    pub room: Room,
}

/// What we knew, when a packet was sent, of whether the peer can take its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Room {
    Unknown,
    /// An RNR-Cancel said that its receive is posted.
    Promised,
    /// Part of it was acknowledged, or it is a response. It must not be refused (4.10.2).
    Taken,
}

impl Frame {
    pub(crate) fn is_request(&self) -> bool {
        self.stream == Stream::Request
    }

    pub(crate) fn is_speculative(&self) -> bool {
        self.room == Room::Unknown
    }

    /// The frame that comes `packets` later in the same message.
    pub(crate) fn later(self, packets: u16) -> Self {
        Self { posn: Posn(self.posn.0 + packets), ..self }
    }
}

/// The message-level contents of a frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Description {
    pub op: DataOp,
    pub msn: Msn,
    pub csn: Csn,
    pub len: usize,
}

/// The next packets of a message, which differ only in their POSN.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub first: Frame,
    pub what: Description,
    pub packets: u16,
}

/// The packet that carried a request, kept in case the request must be NAKed later.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub flow: FlowId,
    pub fsn: Fsn,
    pub tag: Tag,
    pub msn: Msn,
}

/// What the message layer made of a packet with a new FSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Delivered {
        /// Whether it was the last missing packet of its message.
        whole: bool,
        /// Whether that message is one that the peer is likely to get an answer to.
        expects_reply: bool,
    },
    /// Answer with a BRNR. The FSN counts as used, and the data comes again under a new one.
    Refused,
    /// Answer with an HRNR. The packet comes again under the same FSN.
    NotReady,
    /// A NAK that ends the tag.
    Rejected {
        code: NakCode,
        /// Whether this packet is the one at fault, and not one that follows it.
        first: bool,
    },
    /// An Invalid Request NAK that ends the queue pair (5.5).
    Fatal,
    /// A response that nobody waits for. It is not acknowledged (5.4).
    Unmatched,
}

impl Verdict {
    /// Acknowledged, with nothing more to say.
    pub(crate) const TAKEN: Self = Self::Delivered { whole: false, expects_reply: false };

    pub(crate) fn ends_message(self) -> bool {
        matches!(self, Self::Delivered { whole: true, .. })
    }
}
