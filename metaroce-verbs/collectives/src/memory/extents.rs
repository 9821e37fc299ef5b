//! Where the bytes of one buffer are, which need not be in one place.

use std::ops::Range;
use std::ptr::NonNull;

use crate::Element;

/// Slices of elements, end to end. It is a borrow with no lifetime, and so grants no access.
#[derive(Debug)]
pub struct Extents {
    first: NonNull<[u8]>,
    /// The slices after the first, each with its offset in the whole. Most buffers have none, and
    /// so allocate nothing.
    rest: Vec<(usize, NonNull<[u8]>)>,
}

impl Extents {
    pub(crate) fn new<T: Element>(slices: impl IntoIterator<Item = NonNull<[T]>>) -> Self {
        let mut slices = (slices.into_iter().filter(|slice| !slice.is_empty()))
            .map(|slice| NonNull::slice_from_raw_parts(slice.cast(), slice.len() * size_of::<T>()));
        let first = slices.next().unwrap_or_else(|| NonNull::from(&mut [][..]));
        let place = |end: &mut usize, slice: NonNull<[u8]>| {
            Some((std::mem::replace(end, *end + slice.len()), slice))
        };
        Self { first, rest: slices.scan(first.len(), place).collect() }
    }

    pub(crate) fn none() -> Self {
        Self::new::<u8>([])
    }

    pub(super) fn len(&self) -> usize {
        self.rest.last().map_or(self.first.len(), |(start, slice)| start + slice.len())
    }

    /// All of it, if that is one slice.
    pub(super) fn whole(&self) -> Option<NonNull<[u8]>> {
        self.rest.is_empty().then_some(self.first)
    }

    /// As much of the start of `bytes` as lies in one slice.
    pub(super) fn run(&self, bytes: Range<usize>) -> NonNull<[u8]> {
        assert!(
            bytes.start <= bytes.end && bytes.end <= self.len(),
            "a plan stays within its buffers"
        );
        let after = self.rest.partition_point(|&(start, _)| start <= bytes.start);
        let (start, slice) = after.checked_sub(1).map_or((0, self.first), |at| self.rest[at]);
        let offset = bytes.start - start;
        // SAFETY: no later slice starts at or before `bytes`, so `offset` is within this one.
        let address = unsafe { slice.cast::<u8>().add(offset) };
        NonNull::slice_from_raw_parts(address, bytes.len().min(slice.len() - offset))
    }
}
