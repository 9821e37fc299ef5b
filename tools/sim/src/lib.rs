//! A deterministic packet-level simulator of AI fabrics, whose hosts run the real protocol engine.
//!
//! A scenario builds a graph of hosts and switches, puts a transport on it, sends messages, and
//! returns a [`Report`]. The same seed always gives the same report.
#![forbid(unsafe_code)]

mod cluster;
mod collective;
mod domain;
mod error;
mod file;
mod graph;
mod net;
mod nic;
mod plot;
mod report;
mod roce;
mod run;
mod scenario;
mod topology;
mod traffic;
mod transport;
mod world;

pub use error::Error;
pub use plot::{Axis, Plot, Series};
pub use report::{Report, Table, Target};
pub use run::Run;
pub use scenario::Scenario;
pub use topology::{Design, Fabric, Sizing};
