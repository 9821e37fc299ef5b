//! The protocol: one state machine for a whole device, with no I/O, clock, lock or `unsafe`.
//!
//! Time and randomness come in as arguments. The `post_*` and `handle_*` methods of [`Engine`]
//! feed it, and its `poll_*` methods and [`Engine::next_deadline`] drain it. A
//! [`Device`](crate::device::Device) connects an engine to sockets; a test or a simulator can
//! connect it to anything else.
#![forbid(unsafe_code)]
#![deny(clippy::disallowed_methods)]

mod agenda;
mod cc;
mod completion;
mod counters;
mod engine;
mod error;
mod event;
mod flow;
mod host;
mod io;
pub mod limits;
mod memory;
mod message;
mod notices;
mod peer;
mod port;
mod qp;
mod qp_table;
mod rate_limit;
mod stats;
mod survey;
mod time;
mod timers;
mod ud;
mod unconnected;
mod work;

pub use cc::{
    Controller, Controls, DelayController, FlowSignals, Gains, Signals, Tally, Telemetry,
};
pub use completion::{Wc, WcOpcode, WcStatus};
pub use counters::{Counters, RttHistogram};
pub use engine::{Engine, EngineConfig, Notification};
pub use error::{Error, PostError};
pub use event::Event;
pub use io::{Arrival, Outlet, PacketRun, Payload, Route};
pub use memory::{
    Access, Inline, LengthOnly, Loan, Memory, MwBind, MwType, OwnedMemory, PdId, RemoteAddr,
    SgIter, SgList, Sge,
};
#[doc(hidden)] // For the device and the verbs.
pub use memory::{Discard, FrozenMemory, LocalCopy, SharedLoan};
pub use message::{CqId, SrqId};
pub use peer::PairState;
pub use port::{Addressing, PortPair, Wiring};
pub use qp::{Psn, QpState, RtrAttr, RtsAttr, TagAttr, Transition};
pub(crate) use rate_limit::RateLimit;
pub use stats::{EngineStats, FlowStats, PairStats, QpStats};
pub use survey::PathReport;
#[doc(hidden)] // For the verbs.
pub use survey::{Findings, Names, SurveyId, SurveyPlan};
pub use time::Time;
pub use ud::{Ah, Grh, UdTarget};
pub use unconnected::{EchoReply, EchoRequest};
pub use work::{RecvWr, SendFlags, SendWr, WrOpcode};
