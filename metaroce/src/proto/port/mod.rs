//! Where packets go: addresses, source ports and wiring (chapter 7).

mod addressing;
mod local;
mod pins;
mod wiring;

pub use addressing::Addressing;
pub(crate) use local::LocalPorts;
pub(crate) use pins::Pins;
pub use wiring::{PortPair, Wiring};
