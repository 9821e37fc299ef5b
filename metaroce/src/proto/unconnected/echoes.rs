//! Echoes that belong to no connection (8.7.1): asking, and keeping the replies.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;

use super::Endpoint;
use crate::proto::host::Host;
use crate::proto::{Arrival, Error, Time, limits};
use crate::wire::{Control, ControlKind, Echo, EchoState, FlowId, Header, Packet, QpNum, Tag};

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

    pub(crate) fn send(self, ours: &mut Endpoint, host: &mut Host) -> Result<(), Error> {
        limits::check("bytes in an echo", self.payload.len(), limits::MAX_ECHO_PAYLOAD)?;
        let route = ours.route(host, self.port, self.to)?;
        let echo = Echo {
            tag: self.tag,
            state: EchoState::OK,
            flows: ours.profile().flows.transmit,
            active_ports: host.ports.advertised(),
        };
        let request = ours.request(host, self.id, ControlKind::EchoRequest(echo));
        let mut payload = Vec::from(self.payload);
        payload.resize(payload.len().next_multiple_of(4), 0);
        ours.counters.echoes_sent += 1;
        ours.send(host, route, Header { flow: self.flow, dst_qp: self.qp, ..request }, payload);
        Ok(())
    }
}

/// The answer to [`Engine::post_echo`](crate::proto::Engine::post_echo).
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

/// The replies that have not been read.
#[derive(Debug, Default)]
pub(crate) struct Echoes(VecDeque<EchoReply>);

impl Echoes {
    /// Keeps a reply, and says whether it was one for us and there was room.
    pub(crate) fn on_packet(
        &mut self,
        ours: &mut Endpoint,
        now: Time,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) -> bool {
        let ControlKind::EchoResponse(echo) = control.kind else { return false };
        if packet.header.dst_qp != ours.num() || self.0.len() == MAX_ECHO_REPLIES {
            return false;
        }
        self.0.push_back(EchoReply {
            id: control.id,
            port: arrival.port,
            from: arrival.from.ip(),
            rtt: now - now.when(control.timestamp).unwrap_or(Time::ZERO),
            echo,
            payload: Bytes::copy_from_slice(packet.payload),
        });
        ours.note_answer();
        true
    }

    pub(crate) fn pop(&mut self) -> Option<EchoReply> {
        self.0.pop_front()
    }
}
