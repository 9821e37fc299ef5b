//! What the command, the simulator, the benchmark and the lab have in common. No library uses it.
#![forbid(unsafe_code)]

pub mod figures;
pub mod output;
pub mod parse;
#[cfg(feature = "process")]
pub mod process;
pub mod target;
