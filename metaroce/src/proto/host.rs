//! The parts of a device that all its queue pairs use.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;

use super::agenda::Agenda;
use super::cc::RateSharing;
use super::message::Stores;
use super::notices::{Notice, Notices};
use super::peer::{PeerId, Peers};
use super::port::{LocalPorts, Pins};
use super::survey::Surveys;
use super::{Addressing, Arrival, Counters, Route, RtrAttr, SurveyId, Telemetry, Time};
use crate::wire::{Body, Header};

#[derive(Debug)]
pub(crate) struct Host {
    /// The time of the call that is being served.
    pub now: Time,
    pub stores: Stores,
    pub ports: LocalPorts,
    /// The address of each port, if known.
    pub addresses: Vec<IpAddr>,
    pub addressing: Addressing,
    pub sharing: RateSharing,
    /// The most that this device can take in, in Gbit/s, whatever its links can carry.
    pub receive_gbps: u32,
    pub telemetry: Telemetry,
    /// Spreads the first flows of different devices over the ports (7.5.3).
    pub salt: u64,
    pub peers: Peers,
    pub surveys: Surveys,
    pub pins: Pins,
    pub notices: Notices,
    pub agenda: Agenda,
}

impl Host {
    /// The rate hint for any one sender (6.3.1).
    pub(crate) fn rate_hint(&mut self) -> u16 {
        self.sharing.share(self.now, self.ports.total_gbps().min(self.receive_gbps))
    }

    /// A route to `to` for a packet that belongs to no flow, from the next source port in turn.
    pub(crate) fn route_to(&mut self, port: u8, to: SocketAddr, dscp: u8) -> Route {
        let entropy = self.ports.draw_entropy(|_| false);
        self.pins.apply(Route { port, entropy, to, tos: dscp << 2 })
    }

    /// The way back for an answer: to the listening port, not to the source port (7.1.1),
    /// unless the path is pinned.
    pub(crate) fn route_back(&self, arrival: &Arrival, listening_port: u16, dscp: u8) -> Route {
        self.pins.apply(Route {
            port: arrival.port,
            entropy: self.ports.mirror_entropy(arrival.from.port()),
            to: self.pins.answer_to(arrival, listening_port),
            tos: dscp << 2,
        })
    }

    /// Adds a connection to the state of its peer device, and keeps its survey alive.
    pub(crate) fn join_peer(&mut self, attr: &RtrAttr) -> PeerId {
        let survey = attr.survey.and_then(|id| Some((id, self.surveys.get(id)?)));
        let survey = survey.filter(|(_, survey)| survey.plan().pairs == attr.pairs);
        let peer =
            self.peers.join(&attr.pairs, survey.map(|(id, _)| id), attr.path_mtu, &attr.profile);
        if let Some((id, survey)) = survey {
            self.peers.follow(id, survey.in_use());
            self.surveys.hold(id);
        }
        peer
    }

    pub(crate) fn leave_peer(&mut self, peer: PeerId) {
        if let Some(survey) = self.peers.leave(peer) {
            self.release_survey(survey);
        }
    }

    pub(crate) fn release_survey(&mut self, id: SurveyId) {
        if let Some(survey) = self.surveys.release(id) {
            self.pins.replace(survey.in_use(), &[]);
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
