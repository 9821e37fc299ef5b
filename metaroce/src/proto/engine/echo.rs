//! Echoes that belong to no connection (8.7.1): asking, answering, and keeping the replies.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;

use super::Engine;
use crate::proto::qp::echo_response;
use crate::proto::{Arrival, Error, Time, limits};
use crate::wire::{
    Body, Control, ControlKind, Echo, EchoState, FlowId, Header, Packet, QpNum, Tag,
};

/// How many echo replies are kept until they are read.
const MAX_ECHO_REPLIES: usize = 1024;

/// An echo request that belongs to no connection (8.7.1).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EchoRequest {
    /// The local port to send from.
    pub port: u8,
    /// The address and listening port of the device to ask.
    pub to: SocketAddr,
    /// Any number; the reply repeats it.
    pub id: u16,
    /// The queue pair to ask about. No device has number zero.
    pub qp: QpNum,
    /// The tag to ask about.
    pub tag: Tag,
    /// The flow to ask about.
    pub flow: FlowId,
    /// Bytes to be sent back, which are padded to a multiple of four.
    pub payload: Bytes,
}

impl EchoRequest {
    /// An empty request about no queue pair.
    pub fn new(port: u8, to: SocketAddr, id: u16) -> Self {
        Self { port, to, id, qp: QpNum(0), tag: Tag(0), flow: FlowId(0), payload: Bytes::new() }
    }
}

/// The answer to [`Engine::post_echo`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EchoReply {
    /// The identifier that the request was given.
    pub id: u16,
    /// The local port that the answer arrived on.
    pub port: u8,
    /// Who answered.
    pub from: IpAddr,
    /// The time since the request was sent.
    pub rtt: Duration,
    /// What the responder reported.
    pub echo: Echo,
    /// The payload, as it came back.
    pub payload: Bytes,
}

impl Engine {
    /// Sends an echo request once. The answer, if any, comes from [`poll_echo`](Self::poll_echo).
    pub fn post_echo(&mut self, now: Time, request: EchoRequest) -> Result<(), Error> {
        self.advance(now);
        limits::check("bytes in an echo", request.payload.len(), limits::MAX_ECHO_PAYLOAD)?;
        let host = &mut self.host;
        if request.port >= host.ports.count() {
            return Err(Error::NotFound("port"));
        }
        let echo = Echo {
            tag: request.tag,
            state: EchoState::OK,
            flows: self.profile.flows.transmit,
            active_ports: host.ports.advertised(),
        };
        let body = Body::Control(Control {
            id: request.id,
            timestamp: host.now.stamp(),
            kind: ControlKind::EchoRequest(echo),
        });
        let header = Header {
            flow: request.flow,
            dst_qp: request.qp,
            src_qp: self.qp_numbers.reserved(),
            body,
        };
        let route = host.route_to(request.port, request.to, self.profile.packets.ack_dscp);
        let mut payload = Vec::from(request.payload);
        payload.resize(payload.len().next_multiple_of(4), 0);
        self.counters.echoes_sent += 1;
        host.notify(route, header, payload.into(), &mut self.counters);
        Ok(())
    }

    /// The oldest answer to [`post_echo`](Self::post_echo).
    pub fn poll_echo(&mut self) -> Option<EchoReply> {
        self.echo_replies.pop_front()
    }

    /// A control packet that belongs to no connection.
    pub(super) fn handle_loose_control(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) {
        let (header, now) = (&packet.header, self.host.now);
        let fits = packet.payload.len() <= limits::MAX_ECHO_PAYLOAD;
        if fits && self.handle_probe(arrival, packet, control) {
            return;
        }
        match control.kind {
            ControlKind::EchoRequest(Echo { tag, .. }) if fits => {
                let qp = self.qps.get(&header.dst_qp).map(|qp| &**qp);
                let flows = qp.map_or(&*self.profile, |qp| qp.profile()).flows.receive;
                let state = qp.map_or(EchoState::UNKNOWN_QP, |qp| {
                    qp.echo_state(&self.host, arrival, header, tag)
                });
                let response = header.reply(echo_response(&self.host, control, tag, state, flows));
                self.counters.echoes_answered +=
                    u64::from(self.answer_stranger(arrival, response, packet.payload));
            }
            ControlKind::EchoResponse(echo)
                if fits
                    && header.dst_qp == self.qp_numbers.reserved()
                    && self.echo_replies.len() < MAX_ECHO_REPLIES =>
            {
                self.echo_replies.push_back(EchoReply {
                    id: control.id,
                    port: arrival.port,
                    from: arrival.from.ip(),
                    rtt: now - now.when(control.timestamp).unwrap_or(Time::ZERO),
                    echo,
                    payload: Bytes::copy_from_slice(packet.payload),
                });
                self.fresh_echo = true;
            }
            ControlKind::Other(kind) if self.handle_planes(arrival, packet, control, kind) => {}
            _ => self.counters.dropped_control += 1,
        }
    }
}
