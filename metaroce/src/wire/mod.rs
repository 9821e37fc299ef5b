//! Bytes to checked values and back: every header of chapter 8, and the mCRC (4.1).
//!
//! ```
//! use metaroce::wire::{self, Body, Csn, FlowId, Header, QpNum, RnrCancel, Tag};
//!
//! let header = Header {
//!     flow: FlowId(0),
//!     dst_qp: QpNum(7),
//!     src_qp: QpNum(9),
//!     body: Body::RnrCancel(RnrCancel {
//!         flows_available: 64,
//!         tag: Tag(0),
//!         posted_csn: Csn(3),
//!         rate_gbps: 100,
//!     }),
//! };
//! let datagram = wire::encode(&header, &[]);
//! assert_eq!(wire::decode(&datagram)?.header, header);
//! # Ok::<(), wire::DecodeError>(())
//! ```
#![forbid(unsafe_code)]

mod ack;
mod address;
mod bits;
mod control;
mod cursor;
mod data;
mod datagram;
mod number;
mod packet;
mod run;
#[cfg(test)]
mod tests;

pub use ack::{Ack, AckStatus, Backoff, NakCode, RnrCancel};
pub(crate) use address::is_link_local;
pub use address::is_unicast;
pub use bits::Bits256;
pub use control::{Control, ControlKind, Echo, EchoState};
pub use data::{AtomicEth, Data, DataOp, Meth, Reth};
pub use datagram::{Datagram, QKey};
pub use number::{Csn, FlowId, Fsn, Key, Msn, Mtu, PortSet, Posn, QpNum, Tag, Timestamp};
#[doc(hidden)]
pub use packet::decode_covered;
pub use packet::{
    Body, DecodeError, Header, MAX_DATA_OVERHEAD, Packet, decode, encode, encode_into, is_ack, mcrc,
};
pub(crate) use packet::{MCRC_LEN, Mcrc, lay_out, seal_all};
pub(crate) use run::{Followers, Template};

/// The UDP port that Meta-RoCE packets are sent to unless configured otherwise (4.1).
pub const DEFAULT_UDP_PORT: u16 = 2766;
