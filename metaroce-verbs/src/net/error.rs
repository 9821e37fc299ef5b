//! Why a call on a connection failed.

use std::io::{self, ErrorKind};

use crate::{VerbError, WcStatus};

/// A result with this module's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on a [`Connection`](super::Connection) failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer turned one request down. The connection goes on.
    #[error("the peer refused the key, the range or the right, or its memory failed")]
    Refused,
    /// The target of an atomic is not a multiple of eight. The connection goes on.
    #[error("an atomic needs an address that is a multiple of 8")]
    Misaligned,
    /// A message was skipped, or a read was not started. The connection goes on.
    #[error("{0} bytes is more than this connection takes at once, or than memory holds")]
    TooLarge(usize),
    /// The device is at one of its limits. The connection goes on.
    #[error(transparent)]
    Device(VerbError),
    /// This end has closed the connection, or its sending half.
    #[error("the connection was closed at this end")]
    Closed,
    /// The peer has closed the connection in good order.
    #[error("the peer has closed the connection")]
    PeerClosed,
    /// The connection has ended without being closed.
    #[error("the connection is lost: {0}")]
    Lost(WcStatus),
    /// The connection has ended because the peer broke the rules.
    #[error("the peer has broken the protocol: {0}")]
    Protocol(&'static str),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Refused => ErrorKind::PermissionDenied,
            Error::Misaligned => ErrorKind::InvalidInput,
            Error::TooLarge(_) | Error::Device(_) => ErrorKind::OutOfMemory,
            Error::Closed | Error::PeerClosed => ErrorKind::BrokenPipe,
            Error::Lost(_) => ErrorKind::ConnectionReset,
            Error::Protocol(_) => ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}
