//! The parts of a device that all its queue pairs use.

use std::net::SocketAddr;

use bytes::Bytes;

use super::agenda::Agenda;
use super::cc::RateSharing;
use super::message::Stores;
use super::notices::{Notice, Notices};
use super::peer::Peers;
use super::port::LocalPorts;
use super::{Addressing, Arrival, Counters, Route, Telemetry, Time};
use crate::wire::{Body, Header};

#[derive(Debug)]
pub(crate) struct Host {
    /// The time of the call that is being served.
    pub now: Time,
    pub stores: Stores,
    pub ports: LocalPorts,
    pub addressing: Addressing,
    pub sharing: RateSharing,
    /// The most that this device can take in, in Gbit/s, whatever its links can carry.
    pub receive_gbps: u32,
    pub telemetry: Telemetry,
    /// Spreads the first flows of different devices over the ports (7.5.3).
    pub salt: u64,
    pub peers: Peers,
    pub notices: Notices,
    pub agenda: Agenda,
}

impl Host {
    /// The rate hint for any one sender (6.3.1).
    pub(crate) fn rate_hint(&mut self) -> u16 {
        self.sharing.share(self.now, self.ports.total_gbps().min(self.receive_gbps))
    }

    /// A way to `to` for a packet that belongs to no flow, from the next source port in turn.
    pub(crate) fn route_to(&mut self, port: u8, to: SocketAddr, dscp: u8) -> Route {
        Route { port, entropy: self.ports.draw_entropy(|_| false), to, tos: dscp << 2 }
    }

    /// The way back for an answer: to the listening port, never to the source port (7.1.1).
    pub(crate) fn route_back(&self, arrival: &Arrival, listening_port: u16, dscp: u8) -> Route {
        Route {
            port: arrival.port,
            entropy: self.ports.mirror_entropy(arrival.from.port()),
            to: SocketAddr::new(arrival.from.ip(), listening_port),
            tos: dscp << 2,
        }
    }

    /// Queues a notice and counts it in `counters`.
    pub(crate) fn notify(
        &mut self,
        route: Route,
        header: Header,
        payload: Bytes,
        counters: &mut Counters,
    ) {
        if !self.notices.push(Notice { route, header, payload }) {
            counters.replies_suppressed += 1;
            return;
        }
        match &header.body {
            Body::Ack(ack) => counters.count_ack_sent(ack),
            Body::RnrCancel(_) => counters.rnr_cancels_sent += 1,
            _ => {}
        }
    }
}
