//! What a connection's intake and sender borrow for the length of one event.

use bytes::Bytes;

use super::queues::Queues;
use crate::profile::Profile;
use crate::proto::host::Host;
use crate::proto::peer::{Peer, PeerId};
use crate::proto::{Arrival, Controller, Counters, Route};
use crate::wire::{Body, FlowId, Header, QpNum};

/// How the packets of a connection are addressed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ends {
    pub ours: QpNum,
    pub theirs: QpNum,
    /// The UDP port that the peer listens on.
    pub their_port: u16,
    /// The peer's device.
    pub peer: PeerId,
}

impl Ends {
    pub(super) fn header(&self, flow: FlowId, body: Body) -> Header {
        Header { flow, dst_qp: self.theirs, src_qp: self.ours, body }
    }
}

pub(super) struct Context<'a> {
    pub host: &'a mut Host,
    pub queues: &'a mut Queues,
    pub counters: &'a mut Counters,
    pub profile: &'a Profile,
    /// The application's congestion controller.
    pub controller: &'a mut Option<Box<dyn Controller>>,
    pub ends: Ends,
    /// Whether the peer's path windows apply. The application's controller takes their place.
    pub adapts: bool,
}

impl Context<'_> {
    pub(super) fn peer(&self) -> &Peer {
        &self.host.peers[self.ends.peer]
    }

    pub(super) fn peer_mut(&mut self) -> &mut Peer {
        &mut self.host.peers[self.ends.peer]
    }

    pub(super) fn route_back(&self, arrival: &Arrival) -> Route {
        self.host.route_back(arrival, self.ends.their_port, self.profile.packets.ack_dscp)
    }

    /// Queues a packet without payload that is not to be merged with any other.
    pub(super) fn notify(&mut self, route: Route, flow: FlowId, body: Body) {
        self.host.notify(route, self.ends.header(flow, body), Bytes::new(), self.counters);
    }
}

/// What a packet shows of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    Nothing,
    Alive,
    /// It is alive, and our own work has advanced.
    Progress,
}
