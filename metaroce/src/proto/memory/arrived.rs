//! Consecutive bytes of a message that have arrived, in one packet or in several.

use std::ops::Range;

use super::Guarded;
use super::guarded::Failed;
use crate::wire::Followers;

pub(crate) trait Arrived {
    fn len(&self) -> usize;

    /// The parts that hold `range` of the bytes, each within one packet.
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]>;

    /// Copies `range` of the bytes to `out`, which is as long.
    #[inline]
    fn copy_to(&self, range: Range<usize>, out: &mut [u8]) {
        self.parts(range).fold(0, |at, part| {
            out[at..][..part.len()].copy_from_slice(part);
            at + part.len()
        });
    }

    /// Writes `range` of the bytes to `memory` at `start`, in rising order.
    #[inline]
    fn write_to(
        &self,
        range: Range<usize>,
        memory: &mut Guarded,
        start: usize,
    ) -> Result<(), Failed> {
        write_parts(self.parts(range), memory, start)
    }
}

#[inline]
fn write_parts<'a>(
    mut parts: impl Iterator<Item = &'a [u8]>,
    memory: &mut Guarded,
    start: usize,
) -> Result<(), Failed> {
    parts.try_fold(start, |at, part| memory.write(at, part).map(|()| at + part.len())).map(drop)
}

impl Arrived for [u8] {
    fn len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&self[range])
    }
}

impl Arrived for Followers<'_> {
    fn len(&self) -> usize {
        usize::from(self.count()) * self.payload_len()
    }

    #[inline]
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        Followers::parts(self, range).map(|part| part as &[u8])
    }

    /// Memory of our own needs no call, and no guard, for each packet.
    #[inline]
    fn write_to(
        &self,
        range: Range<usize>,
        memory: &mut Guarded,
        start: usize,
    ) -> Result<(), Failed> {
        match memory.owned_mut().and_then(|owned| owned.slice_mut(start..start + range.len())) {
            Some(out) => self.copy_to(range, out),
            None => write_parts(self.parts(range), memory, start)?,
        }
        Ok(())
    }
}
