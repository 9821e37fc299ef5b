//! A region's bytes, parts of which can be lent out while the rest keeps receiving.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::BytesMut;

use super::Memory;

/// Memory that the region owns. It is the only kind that can be leased.
pub struct OwnedMemory {
    size: usize,
    /// The parts that are not lent, by offset. Neighbours are always joined, so a range that
    /// touches no loan lies within one of them.
    pieces: Vec<(usize, BytesMut)>,
    /// The parts that are lent to readers, by offset. They can still be read here.
    shared: BTreeMap<usize, Arc<BytesMut>>,
}

impl OwnedMemory {
    /// Wraps the bytes of `buffer`.
    pub fn new(buffer: BytesMut) -> Self {
        Self { size: buffer.len(), pieces: vec![(0, buffer)], shared: BTreeMap::new() }
    }

    /// Gives the bytes back, unless part of them is still lent.
    pub fn into_inner(mut self) -> Option<BytesMut> {
        let (_, buffer) = self.pieces.pop()?;
        (buffer.len() == self.size).then_some(buffer)
    }

    /// The piece that holds all of `range`, and where the range lies in it.
    fn locate(&self, range: Range<usize>) -> Option<(usize, Range<usize>)> {
        let index =
            self.pieces.partition_point(|(start, _)| *start <= range.start).checked_sub(1)?;
        let (start, piece) = &self.pieces[index];
        (range.end - start <= piece.len()).then(|| (index, range.start - start..range.end - start))
    }

    /// The bytes of `range`, unless part of it is lent.
    pub(super) fn slice_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        let (index, within) = self.locate(range)?;
        Some(&mut self.pieces[index].1[within])
    }

    /// Whether no part of `range` is lent.
    pub(super) fn holds(&self, range: Range<usize>) -> bool {
        range.is_empty() || self.locate(range).is_some()
    }

    /// The bytes from `offset` to the end of their piece, unless they are lent to a writer.
    fn run_at(&self, offset: usize) -> Option<&[u8]> {
        match self.locate(offset..offset.checked_add(1)?) {
            Some((index, within)) => Some(&self.pieces[index].1[within.start..]),
            None => self.shared_at(offset).map(|(piece, at)| &piece[at..]),
        }
    }

    fn shared_at(&self, offset: usize) -> Option<(&Arc<BytesMut>, usize)> {
        let (start, piece) = self.shared.range(..=offset).next_back()?;
        (offset - start < piece.len()).then_some((piece, offset - start))
    }

    /// Whether no part of `range` is lent to a writer.
    pub(super) fn can_read(&self, mut range: Range<usize>) -> bool {
        while let Some(run) = self.run_at(range.start).filter(|_| !range.is_empty()) {
            range.start += run.len();
        }
        range.is_empty()
    }

    /// The shared part that contains all of `range`, if there is one, and where the range lies in
    /// it.
    pub(super) fn join_readers(
        &self,
        range: Range<usize>,
    ) -> Option<(Arc<BytesMut>, Range<usize>)> {
        let (piece, at) = self.shared_at(range.start)?;
        (at + range.len() <= piece.len()).then(|| (Arc::clone(piece), at..at + range.len()))
    }

    /// Lends `range` to its first reader, unless part of it is lent already.
    pub(super) fn share(&mut self, range: Range<usize>) -> Option<Arc<BytesMut>> {
        let piece = Arc::new(self.lend(range.clone())?);
        self.shared.extend((!range.is_empty()).then(|| (range.start, Arc::clone(&piece))));
        Some(piece)
    }

    /// Takes back the shared parts that no reader holds any more.
    pub(super) fn reclaim(&mut self) {
        let unread = self.shared.extract_if(.., |_, piece| Arc::strong_count(piece) == 1);
        for (offset, piece) in Vec::from_iter(unread) {
            self.restore(offset, Arc::unwrap_or_clone(piece));
        }
    }

    /// Takes `range` out, without copying, unless part of it is lent already.
    pub(super) fn lend(&mut self, range: Range<usize>) -> Option<BytesMut> {
        if range.is_empty() {
            return Some(BytesMut::new());
        }
        let (index, within) = self.locate(range.clone())?;
        let (start, mut before) = self.pieces.remove(index);
        let after = before.split_off(within.end);
        let loan = before.split_off(within.start);
        let rest = [(start, before), (range.end, after)];
        self.pieces.splice(index..index, rest.into_iter().filter(|(_, piece)| !piece.is_empty()));
        Some(loan)
    }

    /// Takes back what [`lend`](Self::lend) gave out at `offset`.
    pub(super) fn restore(&mut self, offset: usize, loan: BytesMut) {
        if loan.is_empty() {
            return;
        }
        let index = self.pieces.partition_point(|(start, _)| *start < offset);
        self.pieces.insert(index, (offset, loan));
        self.join(index);
        if let Some(before) = index.checked_sub(1) {
            self.join(before);
        }
    }

    /// Joins piece `index` with the next if they touch, which for parts of one buffer copies nothing.
    fn join(&mut self, index: usize) {
        let end = self.pieces[index].0 + self.pieces[index].1.len();
        if self.pieces.get(index + 1).is_some_and(|(start, _)| *start == end) {
            let (_, next) = self.pieces.remove(index + 1);
            self.pieces[index].1.unsplit(next);
        }
    }
}

impl Memory for OwnedMemory {
    fn size(&self) -> usize {
        self.size
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        let mut done = 0;
        while let Some(run) = self.run_at(offset + done).filter(|_| done < out.len()) {
            let len = run.len().min(out.len() - done);
            out[done..][..len].copy_from_slice(&run[..len]);
            done += len;
        }
        debug_assert_eq!(done, out.len(), "a lent range is never read");
    }

    fn slice(&self, offset: usize, len: usize) -> Option<&[u8]> {
        match self.locate(offset..offset.checked_add(len)?) {
            Some((index, within)) => Some(&self.pieces[index].1[within]),
            None => self.run_at(offset)?.get(..len),
        }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self.slice_mut(offset..offset + bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => debug_assert!(bytes.is_empty(), "a lent range is never written"),
        }
    }
}

impl fmt::Debug for OwnedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnedMemory({} bytes in {} pieces)", self.size, self.pieces.len())
    }
}
