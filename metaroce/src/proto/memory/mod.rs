//! Payload memory: who may touch it, and how the engine reaches it.

mod arrived;
mod discards;
mod frozen;
mod guarded;
mod loan;
mod local_copy;
mod owned;
mod regions;
mod sge;
mod windows;

use std::any::Any;
use std::fmt::Debug;
use std::io;

pub(crate) use arrived::Arrived;
pub use discards::Discard;
pub(crate) use discards::Discards;
pub use frozen::FrozenMemory;
pub(crate) use guarded::Guarded;
pub use loan::{Loan, SharedLoan};
pub use local_copy::LocalCopy;
pub use owned::OwnedMemory;
pub(crate) use regions::{Denied, Extent, Regions};
pub use sge::{Inline, SgIter, SgList, Sge};
pub(crate) use windows::Party;
pub use windows::{MwBind, MwType};

use crate::wire::Key;

/// The bytes behind a memory region.
///
/// The engine needs only to copy in and out, and checks every range first. So the bytes may be
/// owned ([`OwnedMemory`]), belong to a C program, or not exist at all ([`LengthOnly`]).
///
/// The calls are made with the device locked, and each copies one packet's worth at most. Memory
/// that can fail, such as a file, overrides the three `try_` methods, which are those that the
/// engine calls. An error or a panic fails the request that needed the bytes, not the device.
pub trait Memory: Any + Debug + Send {
    /// How many bytes there are. It must not change.
    fn size(&self) -> usize;

    /// Copies bytes out, starting at `offset`.
    fn read(&self, offset: usize, out: &mut [u8]);

    /// The `len` bytes at `offset`, if they can be lent and so sent without a copy. Memory that
    /// something else may change meanwhile must not be.
    fn slice(&self, _offset: usize, _len: usize) -> Option<&[u8]> {
        None
    }

    /// Where its first byte is in this process, if other regions may cover the same bytes.
    #[doc(hidden)] // For the C library.
    fn location(&self) -> Option<usize> {
        None
    }

    /// Copies bytes in, starting at `offset`.
    fn write(&mut self, offset: usize, bytes: &[u8]);

    /// Replaces the native-endian `u64` at `offset` and returns what it was.
    ///
    /// One engine never runs two of these at once. Memory that others update too overrides this.
    fn update(&mut self, offset: usize, change: &dyn Fn(u64) -> u64) -> u64 {
        let mut bytes = [0; 8];
        self.read(offset, &mut bytes);
        let before = u64::from_ne_bytes(bytes);
        self.write(offset, &change(before).to_ne_bytes());
        before
    }

    /// Like [`read`](Self::read), which it calls unless it is overridden.
    fn try_read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.read(offset, out);
        Ok(())
    }

    /// Like [`write`](Self::write), which it calls unless it is overridden.
    fn try_write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.write(offset, bytes);
        Ok(())
    }

    /// Like [`update`](Self::update), which it calls unless it is overridden.
    fn try_update(&mut self, offset: usize, change: &dyn Fn(u64) -> u64) -> io::Result<u64> {
        Ok(self.update(offset, change))
    }
}

/// Memory with a size and no contents, for simulations too large to move real bytes.
#[derive(Clone, Copy, Debug)]
pub struct LengthOnly(pub usize);

impl Memory for LengthOnly {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, _offset: usize, out: &mut [u8]) {
        out.fill(0);
    }

    fn write(&mut self, _offset: usize, _bytes: &[u8]) {}
}

/// Names a protection domain. A queue pair reaches only the regions of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PdId(pub(crate) u64);

bitflags::bitflags! {
    /// What may be done to a region, or through a queue pair. Local reading is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Receives, reads and atomics of our own may land in it.
        const LOCAL_WRITE = 1;
        /// A peer may write it.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may read it.
        const REMOTE_READ = 1 << 2;
        /// A peer may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// A peer may end all remote access with a send with invalidate.
        const REMOTE_INVALIDATE = 1 << 4;
    }
}

impl Access {
    /// Whether any of these rights changes bytes.
    const fn writes(self) -> bool {
        self.intersects(Self::LOCAL_WRITE.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC))
    }

    /// What a region must allow for a window to give peers these rights.
    const fn behind_window(self) -> Self {
        if self.writes() { Self::LOCAL_WRITE } else { Self::empty() }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddr {
    /// The address.
    pub addr: u64,
    /// The key of the region that holds it.
    pub rkey: Key,
}

impl RemoteAddr {
    /// The place `bytes` further on.
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self { addr: self.addr.wrapping_add(bytes as u64), rkey: self.rkey }
    }

    /// Twelve bytes for telling a peer about it.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..].copy_from_slice(&self.rkey.0.to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, if `bytes` has that length.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (addr, rkey) = bytes.split_first_chunk()?;
        let rkey = Key(u32::from_be_bytes(rkey.try_into().ok()?));
        Some(Self { addr: u64::from_be_bytes(*addr), rkey })
    }
}
