//! The one error type of this crate.

use std::net::IpAddr;

use crate::profile::{LoadError, UnknownProfile};
use crate::{
    ConnectError, DeviceError, KeyError, NoPath, OpenError, PostError, VerbError, WcStatus,
};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Each displays as one sentence.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device could not be opened.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A file of profiles could not be loaded.
    #[error(transparent)]
    Profiles(#[from] LoadError),
    /// No profile has the name that was asked for.
    #[error(transparent)]
    UnknownProfile(#[from] UnknownProfile),
    /// A connection could not be set up.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// Bytes are not what [`Endpoint::to_bytes`](crate::Endpoint::to_bytes) makes.
    #[error("these bytes are not a metaroce endpoint")]
    BadEndpoint,
    /// A call was refused, and changed nothing.
    #[error(transparent)]
    Verb(#[from] VerbError),
    /// A work request completed in error.
    #[error(transparent)]
    Completion(#[from] WcStatus),
    /// No plane of ours leads to a plane of the peer's.
    #[error(
        "none of the planes {local:?} reaches the peer's planes {remote:?}; name matching ones in METAROCE_PLANES"
    )]
    Unreachable {
        /// Our addresses.
        local: Vec<IpAddr>,
        /// The peer's.
        remote: Vec<IpAddr>,
    },
    /// No probe was answered on any path to the peer.
    #[error(transparent)]
    NoPath(#[from] Box<NoPath>),
    /// A call on a [`net::Connection`](crate::net::Connection) failed.
    #[error(transparent)]
    Net(#[from] crate::net::Error),
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        Self::Device(error.into())
    }
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        Self::Device(error.into())
    }
}

impl<W> From<PostError<W>> for Error {
    /// Keeps the reason and drops the work request.
    fn from(refused: PostError<W>) -> Self {
        Self::Verb(refused.error)
    }
}
