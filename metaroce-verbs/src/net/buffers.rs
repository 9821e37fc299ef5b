//! The buffers that reads and large messages land in.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::{Error, Result};
use crate::{Bytes, BytesMut};

/// The sizes that are used again. A new buffer must be zeroed, which at these sizes costs a tenth
/// of the transfer. Smaller ones are cheap, and larger ones too much to keep.
const REUSED: RangeInclusive<usize> = 64 << 10..=4 << 20;
const MAX_SPARE: usize = 16;

/// An endpoint's spare buffers. Any thread may drop a message, and hands its buffer back without
/// a lock, so it never holds up the device's thread, which takes them.
#[derive(Clone, Debug)]
pub(super) struct Buffers(Arc<ArrayQueue<BytesMut>>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(ArrayQueue::new(MAX_SPARE)))
    }
}

impl Buffers {
    /// A buffer with the capacity for `len` bytes, and any length and contents.
    pub(super) fn take(&self, len: usize) -> Result<BytesMut> {
        if len < *REUSED.start() {
            return Ok(BytesMut::with_capacity(len));
        }
        let spare = REUSED.contains(&len).then(|| self.0.pop()).flatten();
        if let Some(spare) = spare.filter(|spare| (len..=2 * len).contains(&spare.capacity())) {
            return Ok(spare);
        }
        // The peer may have chosen the length, so a failure to allocate must not abort the process.
        let mut fresh = Vec::new();
        fresh.try_reserve_exact(len).map_err(|_| Error::TooLarge(len))?;
        Ok(Bytes::from(fresh).into())
    }

    /// Hands a filled buffer to the application. It comes back when that drops it.
    pub(super) fn lend(&self, buffer: BytesMut) -> Bytes {
        match REUSED.contains(&buffer.len()) {
            true => Bytes::from_owner(Lent { buffer, home: self.clone() }),
            false => buffer.freeze(),
        }
    }
}

struct Lent {
    buffer: BytesMut,
    home: Buffers,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.home.0.force_push(std::mem::take(&mut self.buffer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_once_its_last_reader_has_let_go() {
        let buffers = Buffers::default();
        let message = buffers.lend(BytesMut::zeroed(1 << 20));
        let (place, part) = (message.as_ptr(), message.slice(5..));
        drop(message);
        let fresh = buffers.take(1 << 20).unwrap();
        assert!(fresh.as_ptr() != place && fresh.capacity() == 1 << 20);
        drop(part);
        assert_eq!(buffers.take(600_000).unwrap().as_ptr(), place);
    }

    #[test]
    fn a_length_that_no_memory_holds_is_an_error() {
        assert_eq!(Buffers::default().take(1 << 62), Err(Error::TooLarge(1 << 62)));
    }
}
