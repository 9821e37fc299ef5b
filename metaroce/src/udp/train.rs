//! The unit of sending.

use std::net::SocketAddr;

/// Datagrams of one size that take one path, and leave in one system call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Train<'a> {
    /// The plane to send on.
    pub port: u8,
    /// Picks the UDP source port, modulo `Sockets::entropy_values`.
    pub entropy: u16,
    /// The peer's listening socket. A link-local address takes the plane's scope.
    pub to: SocketAddr,
    /// `DSCP << 2 | ECN`.
    pub tos: u8,
    /// The length of each datagram but the last, which may be shorter.
    pub segment: usize,
    /// The datagrams, end to end.
    pub bytes: &'a [u8],
}

impl Train<'_> {
    /// The `entropy` that picks the listening socket.
    pub(crate) const LISTENING: u16 = u16::MAX;
    /// The most datagrams in a train: what every kernel with GSO accepts.
    pub(crate) const MAX_SEGMENTS: usize = 64;
    /// The most bytes in a train, which must fit one IP packet before it is segmented.
    pub(crate) const MAX_BYTES: usize = 65_000;

    pub(super) fn is_single(&self) -> bool {
        self.bytes.len() <= self.segment
    }

    pub(super) fn is_within_limits(&self) -> bool {
        self.bytes.len() <= self.segment.saturating_mul(Self::MAX_SEGMENTS).min(Self::MAX_BYTES)
    }
}
