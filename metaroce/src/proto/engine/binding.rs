//! What an engine needs to know when a key proves which device a packet is from.

use std::net::SocketAddr;

use super::Engine;
use crate::wire::{DecodeError, Header};

impl Engine {
    /// Whether the device that listens at `peer` may send a packet with
    /// `header`. A connection is only for the device that it leads to; the rest is for anybody.
    pub(crate) fn admits(&self, header: &Header, peer: SocketAddr) -> bool {
        let qp = self.qps.get(&header.dst_qp).filter(|qp| qp.peer() == Some(header.src_qp));
        let is_peer = |addr: SocketAddr| (addr.ip(), addr.port()) == (peer.ip(), peer.port());
        qp.is_none_or(|qp| self.host.peers[qp.peer_id()].pairs.iter().any(|it| is_peer(it.addr)))
    }

    /// Counts a packet that was proven, but is not one of ours.
    pub(crate) fn count_undecodable(&mut self, error: DecodeError) {
        self.counters.count_undecodable(error);
    }
}
