//! Work completions.

use super::{SgList, WrOpcode};
use crate::wire::{Key, NakCode, QpNum, Tag};

/// The end of a work request, with its buffers.
#[derive(Debug)]
#[non_exhaustive]
pub struct Wc {
    /// The request's `wr_id`.
    pub wr_id: u64,
    /// Whether it succeeded.
    pub status: WcStatus,
    /// What kind of request it was. Unlike in libibverbs, this also holds for a failed one.
    pub opcode: WcOpcode,
    /// The length of the message, or zero after a failure.
    pub byte_len: usize,
    /// The immediate that came with a received message.
    pub imm_data: Option<u32>,
    /// The key that a received message invalidated.
    pub invalidated_rkey: Option<Key>,
    /// What an atomic found at its target.
    pub atomic_value: Option<u64>,
    /// The local queue pair.
    pub qp_num: QpNum,
    /// The queue pair that sent a received datagram.
    pub src_qp: Option<QpNum>,
    /// Whether that datagram came over IPv6.
    #[doc(hidden)] // For the C library.
    pub over_ipv6: bool,
    /// The tag.
    pub tag: Tag,
    /// The request's buffers, at their full length.
    pub sg_list: SgList,
}

impl Wc {
    /// The `wr_id` of a completion that reports the end of a connection that had nothing posted.
    pub const NO_REQUEST: u64 = u64::MAX;

    /// This completion if it succeeded, otherwise its status. A failure drops the buffers.
    pub fn ok(self) -> Result<Self, WcStatus> {
        match self.status {
            WcStatus::Success => Ok(self),
            status => Err(status),
        }
    }

    /// The message, if it lies wholly in the first buffer and that is not part of a region.
    ///
    /// There is no message if a write or a read with immediate consumed the receive, because those
    /// leave its buffers untouched.
    pub fn data(&self) -> Option<&[u8]> {
        let untouched =
            matches!(self.opcode, WcOpcode::RecvRdmaWithImm | WcOpcode::RecvReadWithImm);
        if untouched {
            return None;
        }
        match self.sg_list.first() {
            Some(sge) => sge.as_slice()?.get(..self.byte_len),
            None => (self.byte_len == 0).then_some(&[]),
        }
    }
}

/// What kind of request completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WcOpcode {
    /// A send of any kind.
    Send,
    /// A write, with or without immediate.
    RdmaWrite,
    /// A read, with or without immediate.
    RdmaRead,
    /// A compare-and-swap.
    CompSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A receive, which a send filled.
    Recv,
    /// A receive, which a write with immediate consumed.
    RecvRdmaWithImm,
    /// A receive, which a read with immediate consumed (10.7).
    RecvReadWithImm,
    /// The bind of a memory window.
    BindMw,
    /// A local invalidation.
    LocalInv,
}

impl WcOpcode {
    /// Whether the request came from a receive queue.
    pub const fn is_recv(self) -> bool {
        matches!(self, Self::Recv | Self::RecvRdmaWithImm | Self::RecvReadWithImm)
    }
}

impl From<WrOpcode> for WcOpcode {
    fn from(opcode: WrOpcode) -> Self {
        match opcode {
            WrOpcode::Send | WrOpcode::SendWithImm(_) | WrOpcode::SendWithInv(_) => Self::Send,
            WrOpcode::RdmaWrite(_) | WrOpcode::RdmaWriteWithImm(..) => Self::RdmaWrite,
            WrOpcode::RdmaRead(_) | WrOpcode::RdmaReadWithImm(..) => Self::RdmaRead,
            WrOpcode::AtomicFetchAndAdd { .. } => Self::FetchAdd,
            WrOpcode::AtomicCmpAndSwp { .. } => Self::CompSwap,
            WrOpcode::BindMw(_) => Self::BindMw,
            WrOpcode::LocalInv(_) => Self::LocalInv,
        }
    }
}

/// How a work request ended, under the names of `ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum WcStatus {
    /// It succeeded.
    #[error("success")]
    Success,
    /// The message was longer than the receive.
    #[error("the message is longer than the receive buffer")]
    LocLenErr,
    /// A scatter/gather entry had a bad key, range or rights, or its region went away.
    #[error("a local buffer has a bad key, range or rights")]
    LocProtErr,
    /// The peer named a key, range or right that we did not grant.
    #[error("the peer used a key, range or right that it was not granted")]
    LocAccessErr,
    /// A completion was lost to a full completion queue.
    #[error("the completion queue overflowed")]
    CqOverflow,
    /// The queue went into error before this request was carried out in full.
    #[error("flushed because the queue is in error")]
    WrFlushErr,
    /// All of its data was delivered, but the queue went into error before it could complete
    /// (5.3.3).
    #[error("delivered, but flushed because the queue is in error")]
    CompleteFlushed,
    /// The response did not match the request.
    #[error("the peer's response does not match the request")]
    BadRespErr,
    /// The request was malformed or unsupported, or a send was longer than its receive.
    #[error("the request was rejected as invalid, or as longer than the receive buffer")]
    RemInvReqErr,
    /// The peer refused the key, range or right.
    #[error("the peer refused the remote key, address range or access right")]
    RemAccessErr,
    /// The peer's queue is in error, or it could not carry the request out.
    #[error("the peer's queue pair is closed or in error")]
    RemOpErr,
    /// The peer stopped answering.
    #[error("the peer is gone or unreachable")]
    RetryExcErr,
    /// The peer stayed not ready for too long.
    #[error("the peer had no receive or no queue pair ready in time")]
    RnrRetryExcErr,
    /// The request took longer than the profile's `wqe_timeout`.
    #[error("the work request timed out")]
    RespTimeoutErr,
    /// A bind or a local invalidation named a window, region, range or right that it may not.
    #[error("the memory window cannot be bound or invalidated like that")]
    MwBindErr,
    /// Nothing got through, and a local interface no longer carries packets of the agreed MTU.
    #[error(
        "the MTU of a local interface fell below the connection's; restore it, or connect again"
    )]
    LocMtuErr,
}

impl From<NakCode> for WcStatus {
    fn from(code: NakCode) -> Self {
        match code {
            NakCode::InvalidRequest => Self::RemInvReqErr,
            NakCode::AddressInvalid => Self::RemAccessErr,
            _ => Self::RemOpErr,
        }
    }
}
