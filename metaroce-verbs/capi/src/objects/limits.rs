//! The limits that this library adds to the engine's.

use std::sync::Arc;

use crate::error::{Refusal, Result};

/// The most reads and atomics that may be outstanding.
pub(crate) const MAX_RD_ATOMIC: usize = 128;
/// The most bytes in a request that is copied as it is posted.
pub(crate) const MAX_INLINE: usize = 1024;
/// The most protection domains, completion queues, shared receive queues or address handles.
pub(crate) const MAX_OBJECTS: usize = 1 << 20;

/// Counts a context's objects of one kind, each of which holds a clone.
#[derive(Default)]
pub(crate) struct Quota(Arc<()>);

impl Quota {
    /// A place for one more of `what`.
    pub(crate) fn take(&self, what: &str) -> Result<Self> {
        if Arc::strong_count(&self.0) > MAX_OBJECTS {
            return Err(Refusal::new(libc::ENOMEM, format_args!("there are {MAX_OBJECTS} {what}")));
        }
        Ok(Self(Arc::clone(&self.0)))
    }
}
