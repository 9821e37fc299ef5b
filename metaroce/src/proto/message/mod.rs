//! Operations, tags, ordering and RNR (chapters 2, 3 and 5). Nothing here knows about paths.

mod cq;
mod frame;
mod inbound;
mod outbox;
mod overtakers;
mod placement;
mod receive_queue;
mod refusal;
mod request;
mod responder;
mod responses;
mod rnr_gate;
mod send_queue;
mod srq;
mod stores;
mod tag;
mod tags;
mod tail;

pub use cq::CqId;
pub(crate) use frame::{Description, Frame, Origin, Room, Run, Stream, Verdict};
pub(crate) use receive_queue::Receive;
pub use srq::SrqId;
pub(crate) use stores::{Owner, Stores, Terms};
pub(crate) use tag::TagQueues;
pub(crate) use tags::Tags;
