//! Why a call was refused. What goes wrong later is reported by a completion or an event.

use std::fmt;

use super::QpState;
use crate::profile::ProfileError;
use crate::wire::Tag;

/// Why a call was refused. A refused call changes nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The handle names nothing on this device.
    #[error("this device has no such {0}")]
    NotFound(&'static str),
    /// The queue pair's state does not allow the call.
    #[error("cannot {action} while the queue pair is in state {state}")]
    State {
        /// What was attempted.
        action: &'static str,
        /// The state that the queue pair is in.
        state: QpState,
    },
    /// The work queue holds as many requests as it was created for.
    #[error("the work queue is full; wait for a completion or create it deeper")]
    QueueFull,
    /// A size or a count is too large.
    #[error("{asked} {what} is above the limit of {limit}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// How many were asked for.
        asked: usize,
        /// How many are allowed.
        limit: usize,
    },
    /// An argument makes no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// The queue pair already has this tag.
    #[error("the queue pair already has tag {}", .0.0)]
    TagExists(Tag),
    /// The range does not lie within the memory region.
    #[error("the range does not lie within the memory region")]
    OutOfRange,
    /// Part of the range is leased.
    #[error("part of the range is leased; drop the lease first")]
    Leased,
    /// A message or a posted work request is using part of the range.
    #[error("a message or a posted work request is using part of the range")]
    Busy,
    /// A setting is out of range.
    #[error(transparent)]
    Profile(#[from] ProfileError),
    /// The [`Memory`](super::Memory) behind a region returned an error of this kind, or panicked.
    /// Part of a copy may have been made.
    #[error("the memory of the region has failed: {0}")]
    Memory(std::io::ErrorKind),
}

impl Error {
    pub(crate) const SHARED_RECEIVES: Self =
        Self::Invalid("this queue pair takes its receives from a shared queue");
}

/// A refused work request, handed back with its buffers.
#[derive(Debug)]
#[non_exhaustive]
pub struct PostError<W> {
    /// Why it was refused.
    pub error: Error,
    /// The request, as it was posted.
    pub wr: Box<W>,
}

impl<W> PostError<W> {
    /// Hands `wr` back because of `error`.
    pub fn new(error: Error, wr: W) -> Self {
        Self { error, wr: Box::new(wr) }
    }
}

impl<W> fmt::Display for PostError<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<W: fmt::Debug> std::error::Error for PostError<W> {}
