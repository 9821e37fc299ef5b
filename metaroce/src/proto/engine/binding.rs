//! What a device with a key asks of its engine, once it has authenticated a packet's sender.

use std::net::SocketAddr;

use super::Engine;
use crate::proto::PortPair;
use crate::wire::{DecodeError, Header, is_link_local};

impl Engine {
    /// Whether the device that listens at `peer` on our `port` may send a packet with `header`. A
    /// connection takes packets only from the device that it is connected to. Anybody may send one
    /// that belongs to no connection.
    pub(crate) fn admits(&self, header: &Header, port: u8, peer: SocketAddr) -> bool {
        let qp = self.qps.get(&header.dst_qp).filter(|qp| qp.peer() == Some(header.src_qp));
        let is_peer = |PortPair { local, addr, .. }| {
            (addr.ip(), addr.port()) == (peer.ip(), peer.port())
                // On another link, the same link-local address is another device's.
                && (local == port || !is_link_local(peer.ip()))
        };
        qp.is_none_or(|qp| self.host.peers[qp.peer_id()].pairs.iter().any(is_peer))
    }

    /// Counts a packet that was authentic but could not be decoded.
    pub(crate) fn count_undecodable(&mut self, error: DecodeError) {
        self.counters.count_undecodable(error);
    }
}
