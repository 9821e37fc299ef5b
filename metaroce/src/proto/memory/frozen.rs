//! A region's bytes that never change.

use std::{fmt, io};

use bytes::Bytes;

use super::Memory;

/// Memory that can only be read. It shares its bytes, and so is made and sent without a copy.
pub struct FrozenMemory(pub Bytes);

impl Memory for FrozenMemory {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.0[offset..][..out.len()]);
    }

    fn slice(&self, offset: usize, len: usize) -> Option<&[u8]> {
        self.0.get(offset..)?.get(..len)
    }

    fn write(&mut self, _offset: usize, _bytes: &[u8]) {}

    fn try_write(&mut self, _offset: usize, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

impl fmt::Debug for FrozenMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FrozenMemory({} bytes)", self.0.len())
    }
}
