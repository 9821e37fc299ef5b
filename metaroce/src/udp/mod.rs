//! Linux UDP sockets: segmentation offload, ECN, source-port entropy, sleeping and link state.
//!
//! Nothing here knows the protocol. [`Sockets`] moves bytes and never blocks; a [`Sleeper`] does
//! the waiting.

mod association;
mod backlog;
mod batch;
mod control;
mod counters;
mod error;
mod gso;
mod interface;
mod link;
mod listener;
mod mtu;
mod netlink;
mod plane;
mod readiness;
mod selection;
mod sender;
mod siblings;
mod sleeper;
mod sockets;
mod source;
#[allow(unsafe_code)]
mod sys;
#[cfg(test)]
mod tests;
mod train;

pub(crate) use batch::Batch;
pub use counters::SocketCounters;
pub(crate) use counters::counters;
pub use error::OpenError;
pub use interface::Interface;
pub use mtu::route_payload;
pub use plane::{Plane, with_numeric_scope};
pub use selection::parse_planes;
pub(crate) use sleeper::Sleeper;
pub(crate) use sockets::{SocketOptions, Sockets};
pub(crate) use train::Train;
#[cfg(test)]
use {batch::Received, sleeper::Wake};
