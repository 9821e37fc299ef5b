//! The device itself as one end of an exchange, in place of a queue pair.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;

use crate::profile::Profile;
use crate::proto::host::Host;
use crate::proto::{Arrival, Counters, Error, RateLimit, Route};
use crate::wire::{Body, Control, ControlKind, FlowId, Header, QpNum};

#[derive(Debug)]
pub(crate) struct Endpoint {
    /// The number that its requests come from, which no queue pair has.
    num: QpNum,
    profile: Arc<Profile>,
    /// Limits the rate of answers to senders that we have no connection with.
    strangers: RateLimit,
    /// Whether a request has been answered since this was last asked.
    answered: bool,
    /// What the device has counted apart from its connections.
    pub counters: Counters,
}

impl Endpoint {
    pub(crate) fn new(num: QpNum, profile: Arc<Profile>) -> Self {
        let (strangers, counters) = Default::default();
        Self { num, profile, strangers, answered: false, counters }
    }

    pub(crate) fn num(&self) -> QpNum {
        self.num
    }

    /// The settings for itself, and for queue pairs that are not connected yet.
    pub(crate) fn profile(&self) -> &Arc<Profile> {
        &self.profile
    }

    /// The headers of a request that is about no queue pair or flow.
    pub(super) fn request(&self, host: &Host, id: u16, kind: ControlKind) -> Header {
        let body = Body::Control(Control { id, timestamp: host.now.stamp(), kind });
        Header { flow: FlowId(0), dst_qp: QpNum(0), src_qp: self.num, body }
    }

    /// The way for a request to the device that listens at `to`.
    pub(crate) fn route(&self, host: &mut Host, port: u8, to: SocketAddr) -> Result<Route, Error> {
        if port >= host.ports.count() {
            return Err(Error::NotFound("port"));
        }
        Ok(host.route_to(port, to, self.profile.packets.ack_dscp))
    }

    pub(super) fn send(&mut self, host: &mut Host, route: Route, header: Header, payload: Vec<u8>) {
        host.notify(route, header, payload.into(), &mut self.counters);
    }

    /// Queues an answer to a stranger if the rate limit allows one, and says whether it did.
    pub(crate) fn answer(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        answer: Header,
        payload: &[u8],
    ) -> bool {
        if !self.strangers.allows(host.now, payload.len()) {
            self.counters.replies_suppressed += 1;
            return false;
        }
        let listening_port = host.addressing.port_of(answer.dst_qp);
        let route = host.route_back(arrival, listening_port, self.profile.packets.ack_dscp);
        host.notify(route, answer, Bytes::copy_from_slice(payload), &mut self.counters);
        true
    }

    /// Makes a `Notification::Echo` due, which wakes those who wait for an answer.
    pub(super) fn note_answer(&mut self) {
        self.answered = true;
    }

    /// Whether there has been an answer since this was last asked.
    pub(crate) fn take_answered(&mut self) -> bool {
        std::mem::take(&mut self.answered)
    }
}
