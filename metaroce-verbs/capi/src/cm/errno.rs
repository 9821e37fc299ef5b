//! librdmacm tells of a failure by an errno alone.

use std::io;

use nix::errno::Errno;

use crate::error::Refusal;

pub(super) type Result<T = ()> = std::result::Result<T, Errno>;

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<Refusal> for Errno {
    fn from(refusal: Refusal) -> Self {
        Self::from_raw(refusal.errno)
    }
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::try_from(error).unwrap_or(Errno::EIO)
}

/// The object that a verbs call has just made, or its errno.
pub(super) fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Errno::last()) } else { Ok(object) }
}
