//! What [`Context::stats`](crate::Context::stats) and [`Qp::stats`](crate::Qp::stats) report.
//!
//! ```
//! let context = metaroce_verbs::Context::loopback()?;
//! for (name, count) in context.stats().counters.iter() {
//!     println!("{name}: {count}");
//! }
//! # Ok::<(), metaroce_verbs::Error>(())
//! ```

pub use metaroce::device::{PspCounters, SocketCounters};
pub use metaroce::proto::{
    Counters, EngineStats, FlowStats, PairState, PairStats, QpStats, RttHistogram,
};
