//! The verbs objects. Each is a Rust value that starts with the C structure that the program sees,
//! and holds on to the objects that it was made from, never the other way round.

pub(crate) mod ah;
pub(crate) mod attributes;
pub(crate) mod channel;
pub(crate) mod codes;
mod completion;
pub(crate) mod context;
pub(crate) mod cq;
pub(crate) mod device;
pub(crate) mod events;
pub(crate) mod handle;
mod ledger;
pub(crate) mod limits;
mod memory;
pub(crate) mod mr;
pub(crate) mod mw;
pub(crate) mod pd;
pub(crate) mod qp;
mod relay;
pub(crate) mod srq;
