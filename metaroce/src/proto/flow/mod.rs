//! Reliability, one flow at a time (chapter 4). Nothing here knows what a packet carries.

mod freshness;
mod reorder;
mod rtt;
mod rx;
mod timer;
mod tx;

pub(crate) use freshness::Freshness;
pub(crate) use reorder::Reordering;
pub(crate) use rtt::Rtt;
pub(crate) use rx::{RxWindow, Screening};
pub(crate) use timer::{Expiry, FlowTimer};
pub(crate) use tx::{Cause, DropReason, Fate, Repair, TxWindow};
