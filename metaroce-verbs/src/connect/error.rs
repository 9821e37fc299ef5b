//! Why a connection could not be set up.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::MAX_PRIVATE_DATA;
use crate::{Mismatch, Tag};

/// Why a connection could not be set up. Each displays as one sentence.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The text has no port, or its host has no address.
    #[error("cannot resolve {name:?} ({error}); give HOST:PORT, such as 127.0.0.1:7471")]
    Resolve {
        /// The text, as it was given.
        name: String,
        /// The system's reason.
        error: io::Error,
    },
    /// Something else listens there.
    #[error("{0} is in use; stop the program that `ss -tlpn` shows there, or choose another port")]
    PortBusy(SocketAddr),
    /// No interface has the address to listen on.
    #[error("{} is not an address of this host; listen on one that `ip address` lists", .0.ip())]
    NotLocal(SocketAddr),
    /// The system refused to listen or to accept for another reason.
    #[error("cannot listen on {addr}: {error}")]
    Listen {
        /// The address to listen on.
        addr: SocketAddr,
        /// The system's reason.
        error: io::Error,
    },
    /// A client was turned away, because the listener's process may open no more files.
    #[error("the server is out of file descriptors; raise its limit with `ulimit -n`")]
    NoDescriptors,
    /// Nothing listens there.
    #[error("nothing listens on {0}; start the other side first, or check the address")]
    Refused(SocketAddr),
    /// The peer did not finish in time.
    #[error(
        "{peer} did not answer within {timeout:?}; check that a metaroce program accepts connections there"
    )]
    TimedOut {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// How long it had.
        timeout: Duration,
    },
    /// The peer hung up half-way.
    #[error("{0} hung up during set-up; check that a metaroce program is running there")]
    Closed(SocketAddr),
    /// The TCP connection failed in another way.
    #[error("cannot talk to {peer}: {error}")]
    Io {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// The system's reason.
        error: io::Error,
    },
    /// The peer speaks another protocol.
    #[error("{0} is not a metaroce program; check the address and the port")]
    NotMetaroce(SocketAddr),
    /// The peer speaks a version of the handshake that we do not.
    #[error("{peer} speaks version {version} of the handshake; use the same release on both sides")]
    Version {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// The peer's version.
        version: u8,
    },
    /// The peer broke the rules of the handshake.
    #[error("{peer} sent a malformed handshake: {what}")]
    Malformed {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// The rule that it broke.
        what: &'static str,
    },
    /// The peer's application said no, or its library found a fault.
    #[error("{peer} rejected the connection: {reason}")]
    Rejected {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// The peer's own words, made safe to print.
        reason: String,
    },
    /// The two sides have no key in common, or only one has a key.
    #[error("{peer} {mismatch}")]
    Key {
        /// The other end of the TCP connection.
        peer: SocketAddr,
        /// Which it is.
        mismatch: Mismatch,
    },
    /// The two queue pairs have different tags.
    #[error(
        "one side has tags {:?} and the other {:?}; give both the same tags, or use `net` at both ends",
        numbers(.local), numbers(.remote)
    )]
    Tags {
        /// Our tags.
        local: Vec<Tag>,
        /// The peer's.
        remote: Vec<Tag>,
    },
    /// There is more private data than a handshake carries.
    #[error("{0} bytes of private data is above the limit of {MAX_PRIVATE_DATA}")]
    PrivateData(usize),
    /// The system gave no thread or no descriptor.
    #[error("cannot start connection set-up: {0}")]
    System(io::Error),
}

fn numbers(tags: &[Tag]) -> Vec<u8> {
    tags.iter().map(|tag| tag.0).collect()
}
