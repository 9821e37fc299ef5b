//! Where datagrams go.

use std::net::SocketAddr;

/// One of our planes and the address of a peer's listening socket, as we see it.
///
/// Keys belong to a path. A handshake is answered only to that address, so whoever completes one
/// has shown that it receives there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    plane: u8,
    peer: SocketAddr,
}

impl Path {
    /// Drops any scope, which the plane implies.
    pub fn new(plane: u8, peer: SocketAddr) -> Self {
        Self { plane, peer: SocketAddr::new(peer.ip(), peer.port()) }
    }

    /// Our plane.
    pub fn plane(&self) -> u8 {
        self.plane
    }

    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }
}

/// The socket to send from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The one that listens, whose answers pass NAT and firewalls.
    Listener,
    /// The source port for this entropy value.
    Entropy(u16),
}

/// How to send a train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Way {
    /// Where to.
    pub path: Path,
    /// From which socket.
    pub source: Source,
    /// The traffic class byte.
    pub tos: u8,
}

/// Datagrams that are to be sent.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// Where they go, and from which socket.
    pub way: Way,
    /// The length of each but the last, which may be shorter.
    pub segment: usize,
    /// All of them, end to end.
    pub bytes: Vec<u8>,
}

impl Transmit {
    pub(super) fn single(path: Path, source: Source, bytes: Vec<u8>) -> Self {
        Self { way: Way { path, source, tos: 0 }, segment: bytes.len(), bytes }
    }

    pub(super) fn packets(&self) -> u64 {
        self.bytes.len().div_ceil(self.segment) as u64
    }
}

/// Where to answer a hello that came from `from` and named `reply_port`, and from which socket.
pub(super) fn way_back(plane: u8, from: SocketAddr, reply_port: Option<u16>) -> (Path, Source) {
    let path = Path::new(plane, SocketAddr::new(from.ip(), reply_port.unwrap_or(from.port())));
    (path, reply_port.map_or(Source::Listener, |_| Source::Entropy(from.port())))
}
