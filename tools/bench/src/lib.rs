//! What the benchmark shares with the lab.
#![forbid(unsafe_code)]

pub mod store;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/performance.md")]
struct Manual;
