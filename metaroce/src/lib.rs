//! The Meta-RoCE 1.0 multipath RDMA transport over plain UDP.
//!
//! Most programs want the `metaroce-verbs` crate, which wraps this one in an ibverbs-like API.
//! The layers here, each of which uses only those before it:
//!
//! - [`wire`]: bytes to checked headers and back.
//! - [`profile`]: the settings.
//! - [`proto`]: the protocol, as a state machine with no I/O or clock of its own.
//! - [`device`]: that state machine on Linux UDP sockets, sealed with PSP if it has a key.
//!
//! All that is documented here follows semantic versioning. The types of [`wire`] mirror version
//! 1.0 of the specification and are exhaustive; others that may grow are `#[non_exhaustive]`.
//!
//! Section numbers such as (4.2.3) refer to *Meta-RoCE Protocol for AI Accelerators*, version 1.0.

pub mod device;
pub mod profile;
pub mod proto;
#[doc(hidden)] // For set-up, rdma_cm and the checker. `device` has what programs need.
pub mod psp;
mod udp;
pub mod wire;
