//! The engine's only way into a [`Memory`], which is the application's code and may fail or panic.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Memory, OwnedMemory};
use crate::proto::Error;
use crate::wire::Key;

/// Longer copies are cut into calls of this size, since the device is locked during each.
pub(super) const MAX_COPY: usize = 4096;

/// A call into a `Memory` returned an error or panicked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failed(io::ErrorKind);

impl From<Failed> for Error {
    fn from(Failed(kind): Failed) -> Self {
        Self::Memory(kind)
    }
}

#[derive(Debug)]
pub(crate) struct Guarded {
    memory: Box<dyn Memory>,
    size: usize,
    location: Option<usize>,
    /// Whether a read has ever failed; see [`is_readable`](Self::is_readable).
    suspect: Cell<bool>,
}

impl Guarded {
    pub(super) fn new(memory: Box<dyn Memory>) -> Self {
        Self { size: memory.size(), location: memory.location(), memory, suspect: Cell::new(false) }
    }

    pub(super) fn into_inner(self) -> Box<dyn Memory> {
        self.memory
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// A number that identifies the byte at `offset` of the region `key`. Regions that overlap give
    /// the same byte the same number, so that writes through them can be ordered.
    pub(crate) fn identify(&self, key: Key, offset: usize) -> u128 {
        self.location.map_or(u128::from(key.0) << u64::BITS, |start| start as u128) + offset as u128
    }

    pub(super) fn owned(&self) -> Option<&OwnedMemory> {
        (&*self.memory as &dyn Any).downcast_ref()
    }

    pub(super) fn owned_mut(&mut self) -> Option<&mut OwnedMemory> {
        (&mut *self.memory as &mut dyn Any).downcast_mut()
    }

    #[inline]
    pub(crate) fn slice(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let bytes = guard(|| Ok(self.memory.slice(offset, len))).ok()??;
        (bytes.len() == len).then_some(bytes)
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Failed> {
        guard(|| self.memory.try_read(offset, out)).inspect_err(|_| self.suspect.set(true))
    }

    #[inline]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Failed> {
        guard(|| self.memory.try_write(offset, bytes))
    }

    pub(crate) fn update(
        &mut self,
        offset: usize,
        change: &dyn Fn(u64) -> u64,
    ) -> Result<u64, Failed> {
        guard(|| self.memory.try_update(offset, change))
    }

    /// Whether packets can be made of these bytes.
    ///
    /// Payload is read only as a packet is laid out, when it is too late to fail the message: the
    /// packet is left out, as if lost. So memory that has failed once is tried before each use,
    /// which fails the message at its retransmission and costs sound memory nothing.
    #[inline]
    pub(crate) fn is_readable(&self, offset: usize, len: usize) -> bool {
        !self.suspect.get() || self.try_out(offset, offset + len)
    }

    #[cold]
    fn try_out(&self, start: usize, end: usize) -> bool {
        let mut room = [0; MAX_COPY];
        (start..end)
            .step_by(MAX_COPY)
            .all(|at| self.read(at, &mut room[..MAX_COPY.min(end - at)]).is_ok())
    }
}

/// After a panic the memory may hold any bytes, as it may after a failed write. That is no harm
/// to the engine, whose own state the call cannot reach.
#[inline]
fn guard<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T, Failed> {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome.unwrap_or_else(|_| Err(io::Error::other("it panicked"))).map_err(|error| {
        tracing::warn!("the memory of a region has failed: {error}");
        Failed(error.kind())
    })
}
