//! Work requests.

use super::{MwBind, RemoteAddr, SgList};
use crate::wire::Key;

/// What a [`SendWr`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WrOpcode {
    /// Fills the peer's next receive.
    Send,
    /// Fills the peer's next receive, whose completion carries this immediate.
    SendWithImm(u32),
    /// Fills the peer's next receive, and invalidates this key of the peer's.
    SendWithInv(Key),
    /// Writes to the peer's memory.
    RdmaWrite(RemoteAddr),
    /// Writes to the peer's memory, then completes its next receive with this immediate.
    RdmaWriteWithImm(RemoteAddr, u32),
    /// Reads the peer's memory.
    RdmaRead(RemoteAddr),
    /// Reads the peer's memory, then completes its next receive with this immediate (10.7).
    RdmaReadWithImm(RemoteAddr, u32),
    /// Adds to an aligned `u64` in the peer's memory, wrapping.
    AtomicFetchAndAdd {
        /// The target.
        remote: RemoteAddr,
        /// The addend.
        add: u64,
    },
    /// Replaces an aligned `u64` in the peer's memory if it has the expected value.
    AtomicCmpAndSwp {
        /// The target.
        remote: RemoteAddr,
        /// The expected value.
        compare: u64,
        /// The new value.
        swap: u64,
    },
    /// Binds a memory window of ours. It sends nothing, and takes effect before later requests start.
    BindMw(MwBind),
    /// Ends the access that this key of ours gives, as the peer's send with invalidate would.
    LocalInv(Key),
}

impl WrOpcode {
    /// Whether the peer needs a receive for it, so that it takes a CSN.
    pub(crate) const fn consumes_receive(self) -> bool {
        !matches!(self, Self::RdmaWrite(_) | Self::RdmaRead(_))
            && !self.is_atomic()
            && !self.is_local()
    }

    /// Whether it concerns only our own device.
    pub(crate) const fn is_local(self) -> bool {
        matches!(self, Self::BindMw(_) | Self::LocalInv(_))
    }

    pub(crate) const fn is_atomic(self) -> bool {
        matches!(self, Self::AtomicFetchAndAdd { .. } | Self::AtomicCmpAndSwp { .. })
    }

    /// Whether it is answered by a response, which lands in its own buffers.
    pub(crate) const fn fetches(self) -> bool {
        matches!(self, Self::RdmaRead(_) | Self::RdmaReadWithImm(..)) || self.is_atomic()
    }
}

bitflags::bitflags! {
    /// How a [`SendWr`] is ordered and reported.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// Report success with a completion. Failure is always reported.
        const SIGNALED = 1;
        /// Start neither this request nor later ones until all earlier ones are complete (3.1).
        const FENCE = 1 << 1;
        /// On an unordered queue, complete only after all earlier requests (3.3.3).
        const COMPLETION_FENCE = 1 << 2;
    }
}

/// A request for the send queue. It owns its buffers until its completion hands them back.
///
/// The constructors make signalled requests.
///
/// ```
/// use metaroce::proto::{SendFlags, SendWr};
///
/// let wr = SendWr::send_with_imm(1, b"hello", 7).fenced().unsignaled();
/// assert_eq!((wr.send_flags, wr.sg_list.byte_len()), (SendFlags::FENCE, 5));
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct SendWr {
    /// Any number; the completion repeats it.
    pub wr_id: u64,
    /// What to do.
    pub opcode: WrOpcode,
    /// The bytes to send or write, or the room to read into.
    pub sg_list: SgList,
    /// Ordering and reporting.
    pub send_flags: SendFlags,
}

impl SendWr {
    /// A signalled request with any opcode.
    pub fn new(wr_id: u64, opcode: WrOpcode, sg_list: impl Into<SgList>) -> Self {
        Self { wr_id, opcode, sg_list: sg_list.into(), send_flags: SendFlags::SIGNALED }
    }

    /// Sends `data` to the peer's next receive.
    pub fn send(wr_id: u64, data: impl Into<SgList>) -> Self {
        Self::new(wr_id, WrOpcode::Send, data)
    }

    /// Sends `data` and an immediate to the peer's next receive.
    pub fn send_with_imm(wr_id: u64, data: impl Into<SgList>, imm: u32) -> Self {
        Self::new(wr_id, WrOpcode::SendWithImm(imm), data)
    }

    /// Sends `data` to the peer's next receive and invalidates the peer's `rkey`.
    pub fn send_with_inv(wr_id: u64, data: impl Into<SgList>, rkey: Key) -> Self {
        Self::new(wr_id, WrOpcode::SendWithInv(rkey), data)
    }

    /// Writes `data` at `remote`.
    pub fn write(wr_id: u64, data: impl Into<SgList>, remote: RemoteAddr) -> Self {
        Self::new(wr_id, WrOpcode::RdmaWrite(remote), data)
    }

    /// Writes `data` at `remote`, then completes the peer's next receive with `imm`.
    pub fn write_with_imm(
        wr_id: u64,
        data: impl Into<SgList>,
        remote: RemoteAddr,
        imm: u32,
    ) -> Self {
        Self::new(wr_id, WrOpcode::RdmaWriteWithImm(remote, imm), data)
    }

    /// Fills `buffers` from `remote`.
    pub fn read(wr_id: u64, buffers: impl Into<SgList>, remote: RemoteAddr) -> Self {
        Self::new(wr_id, WrOpcode::RdmaRead(remote), buffers)
    }

    /// Fills `buffers` from `remote`, then completes the peer's next receive with `imm`.
    pub fn read_with_imm(
        wr_id: u64,
        buffers: impl Into<SgList>,
        remote: RemoteAddr,
        imm: u32,
    ) -> Self {
        Self::new(wr_id, WrOpcode::RdmaReadWithImm(remote, imm), buffers)
    }

    /// Adds `add` at `remote`. The completion's `atomic_value` is the value before.
    pub fn fetch_add(wr_id: u64, remote: RemoteAddr, add: u64) -> Self {
        Self::new(wr_id, WrOpcode::AtomicFetchAndAdd { remote, add }, SgList::new())
    }

    /// Stores `swap` at `remote` if `compare` is there. `atomic_value` is the value before.
    pub fn compare_swap(wr_id: u64, remote: RemoteAddr, compare: u64, swap: u64) -> Self {
        Self::new(wr_id, WrOpcode::AtomicCmpAndSwp { remote, compare, swap }, SgList::new())
    }

    /// Ends the access that our own `rkey` gives: that of a window of type two, or of a region
    /// with [`REMOTE_INVALIDATE`](super::Access::REMOTE_INVALIDATE).
    pub fn local_inv(wr_id: u64, rkey: Key) -> Self {
        Self::new(wr_id, WrOpcode::LocalInv(rkey), SgList::new())
    }

    /// Replaces its flags, [`SendFlags::SIGNALED`] included.
    #[must_use]
    pub fn with_flags(self, send_flags: SendFlags) -> Self {
        Self { send_flags, ..self }
    }

    /// Succeeds without a completion; the buffers are then dropped.
    #[must_use]
    pub fn unsignaled(mut self) -> Self {
        self.send_flags -= SendFlags::SIGNALED;
        self
    }

    /// Sets [`SendFlags::FENCE`].
    #[must_use]
    pub fn fenced(mut self) -> Self {
        self.send_flags |= SendFlags::FENCE;
        self
    }

    /// Sets [`SendFlags::COMPLETION_FENCE`].
    #[must_use]
    pub fn completion_fenced(mut self) -> Self {
        self.send_flags |= SendFlags::COMPLETION_FENCE;
        self
    }
}

/// A request for the receive queue. It owns its buffers until its completion hands them back.
#[derive(Debug)]
#[non_exhaustive]
pub struct RecvWr {
    /// Any number; the completion repeats it.
    pub wr_id: u64,
    /// The room for a message: the buffers' lengths count, not their capacities.
    ///
    /// A longer send fails. Only from a peer that may not declare its padding is one that is up to
    /// three bytes too long, and a multiple of four, cut to fit (5.2.5).
    pub sg_list: SgList,
    /// On an unordered queue, complete only after all earlier messages (3.3.3).
    pub completion_fence: bool,
}

impl RecvWr {
    /// A receive into `buffers`.
    pub fn new(wr_id: u64, buffers: impl Into<SgList>) -> Self {
        Self { wr_id, sg_list: buffers.into(), completion_fence: false }
    }

    /// A receive with no room, for a write or a read with immediate.
    pub fn empty(wr_id: u64) -> Self {
        Self::new(wr_id, SgList::new())
    }

    /// Sets [`completion_fence`](Self::completion_fence).
    #[must_use]
    pub fn completion_fenced(mut self) -> Self {
        self.completion_fence = true;
        self
    }
}
