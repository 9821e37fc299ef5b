//! The application's own copy into or out of a region, made a step at a time.

use std::ops::Range;

use super::guarded::{Failed, Guarded, MAX_COPY};
use super::{Access, Extent, Regions};
use crate::proto::Error;
use crate::wire::Key;

/// The bytes of owned memory in one step, which take a few microseconds.
const OWNED_STEP: usize = 64 << 10;

/// A copy that [`Engine::copy_step`](crate::proto::Engine::copy_step) carries out. Between its
/// steps the engine is free for other work, and no lease is given on its range.
#[derive(Debug)]
#[must_use = "once begun, it keeps leases away until its last step"]
pub struct LocalCopy<'a> {
    key: Key,
    offset: usize,
    direction: Direction<'a>,
    done: usize,
    pin: Option<Extent>,
}

#[derive(Debug)]
enum Direction<'a> {
    Out(&'a mut [u8]),
    In(&'a [u8]),
}

impl<'a> LocalCopy<'a> {
    /// Fills `out` from `offset` bytes into the region `key`.
    pub fn read(key: Key, offset: usize, out: &'a mut [u8]) -> Self {
        Self { key, offset, direction: Direction::Out(out), done: 0, pin: None }
    }

    /// Stores `bytes` at `offset` bytes into the region `key`.
    pub fn write(key: Key, offset: usize, bytes: &'a [u8]) -> Self {
        Self { key, offset, direction: Direction::In(bytes), done: 0, pin: None }
    }

    /// Takes one step, and gives the outcome if it was the last.
    pub(crate) fn step(&mut self, regions: &mut Regions) -> Option<Result<(), Error>> {
        let outcome = self.try_step(regions).transpose()?;
        self.pin.take().into_iter().for_each(|extent| regions.unpin(extent));
        Some(outcome)
    }

    fn try_step(&mut self, regions: &mut Regions) -> Result<Option<()>, Error> {
        let (len, needs) = match &self.direction {
            Direction::Out(out) => (out.len(), Access::empty()),
            Direction::In(bytes) => (bytes.len(), Access::LOCAL_WRITE),
        };
        let (memory, whole) = regions.for_copy(self.key, self.offset, len, needs)?;
        // Steps end on multiples of their size, so that none splits the word of an atomic.
        let step = if memory.owned().is_some() { OWNED_STEP } else { MAX_COPY };
        let room = if len <= step { len } else { step - (self.offset + self.done) % step };
        self.copy(memory, self.done..len.min(self.done + room))?;
        if self.done < len && self.pin.is_none() {
            regions.pin(*self.pin.insert(whole));
        }
        Ok((self.done == len).then_some(()))
    }

    fn copy(&mut self, memory: &mut Guarded, part: Range<usize>) -> Result<(), Failed> {
        let at = self.offset + part.start;
        self.done = part.end;
        match &mut self.direction {
            Direction::Out(out) => memory.read(at, &mut out[part]),
            Direction::In(bytes) => memory.write(at, &bytes[part]),
        }
    }
}
