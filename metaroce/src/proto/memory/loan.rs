//! A range of a region that the application holds.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::BytesMut;

use crate::wire::Key;

/// Bytes taken out of a region by [`Engine::lease`](crate::proto::Engine::lease).
///
/// The range refuses messages until [`Engine::end_lease`](crate::proto::Engine::end_lease).
#[must_use = "the range stays leased until the loan is handed back"]
pub struct Loan {
    pub(super) key: Key,
    pub(super) offset: usize,
    pub(super) bytes: BytesMut,
}

impl Loan {
    pub(crate) fn key(&self) -> Key {
        self.key
    }
}

impl Deref for Loan {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({} bytes at {})", self.bytes.len(), self.offset)
    }
}

/// Bytes of a region that [`Engine::share`](crate::proto::Engine::share) has made read-only.
///
/// The range refuses writes until its last loan is handed to
/// [`Engine::end_share`](crate::proto::Engine::end_share).
#[must_use = "the range stays read-only until the loan is handed back"]
pub struct SharedLoan {
    pub(super) key: Key,
    pub(super) piece: Arc<BytesMut>,
    pub(super) within: Range<usize>,
}

impl SharedLoan {
    pub(crate) fn key(&self) -> Key {
        self.key
    }
}

impl Deref for SharedLoan {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.piece[self.within.clone()]
    }
}

impl fmt::Debug for SharedLoan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedLoan({} bytes)", self.within.len())
    }
}
