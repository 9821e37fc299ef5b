//! The local operands of a work request.

use std::iter::Chain;
use std::ops::{Deref, Range};
use std::{fmt, option, slice, vec};

use bytes::{Bytes, BytesMut};

use super::{Arrived, Extent, Regions};
use crate::wire::Key;

/// One scatter/gather entry. Its `Debug` gives its length, and never its bytes.
#[non_exhaustive]
pub enum Sge {
    /// Bytes to send. Needs no registration.
    Shared(Bytes),
    /// Bytes to send, or room to fill. Needs no registration.
    Owned(BytesMut),
    /// A few bytes to send, copied into the request.
    Inline(Inline),
    /// Part of a memory region, as in `ibv_sge`.
    Region {
        /// The region's key.
        lkey: Key,
        /// Where the part starts.
        addr: u64,
        /// Its length.
        length: usize,
    },
}

/// Up to [`Inline::MAX`] bytes, held without an allocation.
#[derive(Clone, Copy)]
pub struct Inline {
    len: u8,
    bytes: [u8; Self::MAX],
}

impl Inline {
    /// The most bytes that fit.
    pub const MAX: usize = 64;
}

impl Deref for Inline {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Debug for Inline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Inline({} bytes)", self.len)
    }
}

impl fmt::Debug for Sge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shared(bytes) => write!(f, "Shared({} bytes)", bytes.len()),
            Self::Owned(bytes) => write!(f, "Owned({} bytes)", bytes.len()),
            Self::Inline(bytes) => bytes.fmt(f),
            Self::Region { lkey, addr, length } => {
                write!(f, "Region({length} bytes at {addr:#x} of {lkey:?})")
            }
        }
    }
}

impl Sge {
    /// A copy of `data`, as with `IBV_SEND_INLINE`. Above [`Inline::MAX`] bytes it is on the heap.
    pub fn inline(data: &[u8]) -> Self {
        let mut bytes = [0; Inline::MAX];
        match bytes.get_mut(..data.len()) {
            Some(room) => room.copy_from_slice(data),
            None => return Self::Shared(Bytes::copy_from_slice(data)),
        }
        Self::Inline(Inline { len: data.len() as u8, bytes })
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        match self {
            Self::Region { length, .. } => *length,
            _ => self.as_slice().map_or(0, <[u8]>::len),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, unless they are part of a region.
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Shared(bytes) => Some(bytes),
            Self::Owned(bytes) => Some(bytes),
            Self::Inline(bytes) => Some(bytes),
            Self::Region { .. } => None,
        }
    }

    /// The part of a region that it names. The key of an empty one is never looked at.
    fn extent(&self) -> Option<Extent> {
        match *self {
            Self::Region { lkey, addr, length } if length > 0 => {
                Some(Extent { key: lkey, addr, len: length })
            }
            _ => None,
        }
    }
}

/// The entries of a work request, which together form one message.
///
/// Made with `into` from one buffer, an array of them, or a byte slice, which is copied.
#[derive(Debug, Default)]
pub struct SgList(Entries);

/// No larger than one entry, since each request and completion is moved several times.
#[derive(Debug)]
enum Entries {
    One(Sge),
    Any(Vec<Sge>),
}

impl Default for Entries {
    fn default() -> Self {
        Self::Any(Vec::new())
    }
}

impl SgList {
    /// A list with no entries: a message of no bytes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an entry.
    pub fn push(&mut self, sge: impl Into<Sge>) {
        self.0 = match std::mem::take(&mut self.0) {
            Entries::Any(none) if none.is_empty() => Entries::One(sge.into()),
            Entries::One(first) => Entries::Any(vec![first, sge.into()]),
            Entries::Any(mut entries) => {
                entries.push(sge.into());
                Entries::Any(entries)
            }
        };
    }

    /// The length of all entries together.
    pub fn byte_len(&self) -> usize {
        self.iter().fold(0, |sum, sge| sum.saturating_add(sge.len()))
    }

    /// The first entry as a buffer to post again, if it is [`Sge::Owned`].
    pub fn into_buffer(self) -> Option<BytesMut> {
        match self.into_iter().next()? {
            Sge::Owned(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// Whether every entry that has a length is of a kind that can be written.
    pub(crate) fn is_writable(&self) -> bool {
        self.iter().all(|sge| matches!(sge, Sge::Owned(_) | Sge::Region { .. }) || sge.is_empty())
    }

    /// The parts of regions that the list names.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.iter().filter_map(Sge::extent)
    }

    /// The `len` message bytes at `offset`, if one entry has them all and can lend them.
    #[inline]
    pub(crate) fn slice<'a>(
        &'a self,
        regions: &'a Regions,
        offset: usize,
        len: usize,
    ) -> Option<&'a [u8]> {
        let mut walk = Walk::new(offset, len);
        let (sge, (within, _)) = self.iter().find_map(|sge| Some((sge, walk.step(sge.len())?)))?;
        let bytes = match sge.as_slice() {
            Some(bytes) => &bytes[within],
            None => {
                let (memory, start) = regions.resolve(sge.extent()?)?;
                memory.slice(start + within.start, within.len())?
            }
        };
        (bytes.len() == len).then_some(bytes)
    }

    /// Whether packets can be made of the `len` message bytes at `offset`.
    #[inline]
    pub(crate) fn is_readable(&self, regions: &Regions, offset: usize, len: usize) -> bool {
        let mut walk = Walk::new(offset, len);
        self.iter().all(|sge| {
            let within = walk.step(sge.len()).map_or(0..0, |(within, _)| within);
            sge.extent().is_none_or(|extent| {
                regions.resolve(extent).is_some_and(|(memory, start)| {
                    memory.is_readable(start + within.start, within.len())
                })
            })
        })
    }

    /// Copies message bytes out, starting at `offset`, and says whether their memory allowed it.
    #[must_use]
    pub(crate) fn gather(&self, regions: &Regions, offset: usize, out: &mut [u8]) -> bool {
        let mut walk = Walk::new(offset, out.len());
        for sge in self.iter() {
            let Some((within, part)) = walk.step(sge.len()) else { continue };
            if let Some(bytes) = sge.as_slice() {
                out[part].copy_from_slice(&bytes[within]);
            } else if let Some((memory, start)) =
                sge.extent().and_then(|extent| regions.resolve(extent))
                && memory.read(start + within.start, &mut out[part]).is_err()
            {
                return false;
            }
        }
        true
    }

    /// Copies message bytes in, starting at `offset`. Fails if a region has gone or fails.
    #[must_use]
    pub(crate) fn scatter(
        &mut self,
        regions: &mut Regions,
        offset: usize,
        bytes: &(impl Arrived + ?Sized),
    ) -> bool {
        if !regions.takes(self) {
            return false;
        }
        let mut walk = Walk::new(offset, bytes.len());
        let entries = match &mut self.0 {
            Entries::One(sge) => slice::from_mut(sge),
            Entries::Any(entries) => entries,
        };
        for sge in entries {
            let Some((within, part)) = walk.step(sge.len()) else { continue };
            if let Sge::Owned(buffer) = sge {
                bytes.copy_to(part, &mut buffer[within]);
            } else if let Some((memory, start)) =
                sge.extent().and_then(|extent| regions.resolve_mut(extent))
                && bytes.write_to(part, memory, start + within.start).is_err()
            {
                return false;
            }
        }
        true
    }
}

/// Lays one packet's bytes over the entries of a list, an entry at a time.
struct Walk {
    /// Bytes of the message that still lie before the packet.
    skip: usize,
    /// The packet's bytes that no entry has taken yet.
    left: Range<usize>,
}

impl Walk {
    fn new(offset: usize, len: usize) -> Self {
        Self { skip: offset, left: 0..len }
    }

    /// Where the next entry and the packet overlap: within the entry, and within the packet.
    fn step(&mut self, entry_len: usize) -> Option<(Range<usize>, Range<usize>)> {
        let start = self.skip.min(entry_len);
        self.skip -= start;
        let len = (entry_len - start).min(self.left.len());
        self.left.start += len;
        (len > 0).then(|| (start..start + len, self.left.start - len..self.left.start))
    }
}

impl Deref for SgList {
    type Target = [Sge];
    #[inline]
    fn deref(&self) -> &[Sge] {
        match &self.0 {
            Entries::One(sge) => slice::from_ref(sge),
            Entries::Any(entries) => entries,
        }
    }
}

impl IntoIterator for SgList {
    type Item = Sge;
    type IntoIter = SgIter;
    fn into_iter(self) -> SgIter {
        let (first, rest) = match self.0 {
            Entries::One(sge) => (Some(sge), Vec::new()),
            Entries::Any(entries) => (None, entries),
        };
        SgIter(first.into_iter().chain(rest))
    }
}

/// The entries of an [`SgList`], by value.
#[derive(Debug)]
pub struct SgIter(Chain<option::IntoIter<Sge>, vec::IntoIter<Sge>>);

impl Iterator for SgIter {
    type Item = Sge;
    fn next(&mut self) -> Option<Sge> {
        self.0.next()
    }
}

impl<T: Into<Sge>> FromIterator<T> for SgList {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let mut list = Self::new();
        entries.into_iter().for_each(|entry| list.push(entry));
        list
    }
}

impl<T: Into<Sge>> From<T> for SgList {
    fn from(entry: T) -> Self {
        Self(Entries::One(entry.into()))
    }
}

impl<T: Into<Sge>, const N: usize> From<[T; N]> for SgList {
    fn from(entries: [T; N]) -> Self {
        entries.into_iter().collect()
    }
}

impl From<Bytes> for Sge {
    fn from(bytes: Bytes) -> Self {
        Self::Shared(bytes)
    }
}

impl From<BytesMut> for Sge {
    fn from(buffer: BytesMut) -> Self {
        Self::Owned(buffer)
    }
}

impl From<Vec<u8>> for Sge {
    fn from(buffer: Vec<u8>) -> Self {
        // The only reference to the allocation, so neither step copies.
        Self::Owned(Bytes::from(buffer).into())
    }
}

impl From<&[u8]> for Sge {
    fn from(data: &[u8]) -> Self {
        Self::inline(data)
    }
}

impl<const N: usize> From<&[u8; N]> for Sge {
    fn from(data: &[u8; N]) -> Self {
        Self::inline(data)
    }
}
