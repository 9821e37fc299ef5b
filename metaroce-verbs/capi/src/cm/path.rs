//! Where a message goes, or came from.

use std::net::SocketAddr;

/// A way to a peer: one of our planes, and an address that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub(super) plane: usize,
    pub(super) peer: SocketAddr,
}
