//! What a caller asks of the node, and what it gets back.

use std::time::Duration;

use crate::plan::Spec;

/// The most calls that a rank can have under way, on all its communicators.
pub const MAX_CALLS: usize = 16_384;

/// Names a call on its own rank.
pub(super) type CallId = u64;

/// A call whose arguments fit each other.
#[derive(Debug)]
pub(crate) struct Task {
    pub spec: Spec,
    /// The other rank of a send or a receive.
    pub peer: Option<usize>,
    pub timeout: Duration,
}

/// What a receive got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Envelope {
    pub source: usize,
    pub len: usize,
}
