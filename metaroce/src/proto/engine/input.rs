//! Packets and the passing of time.

use bytes::Bytes;

use super::Engine;
use crate::proto::limits::MAX_ECHO_PAYLOAD;
use crate::proto::qp::nak;
use crate::proto::{Arrival, QpState, Time};
use crate::wire::{self, AckStatus, Backoff, Body, ControlKind, Header, Meth, NakCode, Packet};

impl Engine {
    /// Takes one UDP payload. Whatever is wrong with it is counted and changes nothing else.
    pub fn handle_datagram(&mut self, now: Time, arrival: &Arrival, datagram: &[u8]) {
        match wire::decode(datagram) {
            Ok(packet) => self.handle_packet(now, arrival, &packet),
            Err(error) => self.counters.count_undecodable(error),
        }
    }

    /// Takes a packet that is decoded already, or that never was encoded.
    pub fn handle_packet(&mut self, now: Time, arrival: &Arrival, packet: &Packet<'_>) {
        self.advance(now);
        let (header, host) = (&packet.header, &mut self.host);
        let Some(qp) =
            self.qps.get_mut(&header.dst_qp).filter(|qp| qp.peer() == Some(header.src_qp))
        else {
            return self.handle_stranger(arrival, packet);
        };
        match &header.body {
            Body::Data(data) => qp.on_data(host, arrival, header.flow, data, packet.payload),
            Body::Ack(ack) => qp.on_ack(host, arrival, header.flow, ack),
            Body::RnrCancel(cancel) => qp.on_cancel(host, cancel),
            Body::Control(control) => match &control.kind {
                ControlKind::EchoRequest(_) if packet.payload.len() <= MAX_ECHO_PAYLOAD => {
                    qp.on_echo_request(host, arrival, header, packet.payload)
                }
                ControlKind::EchoResponse(echo) => {
                    qp.on_echo_response(host, arrival, echo, control)
                }
                _ => qp.counters.dropped_control += 1,
            },
            Body::Datagram(datagram) => self.handle_ud(arrival, packet, datagram),
            Body::Undefined(opcode) => {
                let meth = Meth::of_reserved(*opcode, packet.payload);
                qp.on_undefined(host, arrival, header.flow, meth)
            }
        }
        self.settle();
    }

    /// A packet that belongs to no connection (5.2.3, 5.2.4, 5.2.6).
    fn handle_stranger(&mut self, arrival: &Arrival, packet: &Packet<'_>) {
        let header = &packet.header;
        match &header.body {
            Body::Control(control) => return self.handle_loose_control(arrival, packet, control),
            Body::Datagram(datagram) => return self.handle_ud(arrival, packet, datagram),
            _ => {}
        }
        let mut status = AckStatus::Hrnr(Backoff::at_least(self.profile.rnr.hrnr_backoff));
        match self.qps.get_mut(&header.dst_qp) {
            None => self.counters.dropped_unknown_qp += 1,
            Some(qp) if qp.peer().is_some() => return qp.counters.dropped_source_qp_mismatch += 1,
            Some(qp) => {
                qp.counters.dropped_qp_not_ready += 1;
                qp.owes_cancel |= matches!(header.body, Body::Data(_));
                if qp.state() == QpState::Error {
                    status = AckStatus::Nak(NakCode::OperationalError);
                }
            }
        }
        if let Body::Data(data) = &header.body
            && data.meth.ack_request
        {
            self.answer_stranger(arrival, header.reply(Body::Ack(nak(&data.meth, status))), &[]);
        }
    }

    /// Queues an answer if the rate limit allows one, and says whether it did.
    pub(super) fn answer_stranger(
        &mut self,
        arrival: &Arrival,
        answer: Header,
        payload: &[u8],
    ) -> bool {
        let host = &mut self.host;
        if !self.strangers.allows(host.now, payload.len()) {
            self.counters.replies_suppressed += 1;
            return false;
        }
        let route = host.route_back(
            arrival,
            host.addressing.port_of(answer.dst_qp),
            self.profile.packets.ack_dscp,
        );
        host.notify(route, answer, Bytes::copy_from_slice(payload), &mut self.counters);
        true
    }

    /// Acts on every deadline that has come.
    pub fn handle_timeout(&mut self, now: Time) {
        self.advance(now);
        let now = self.host.now;
        while let Some((_, num)) = self.host.holding.pop_front_if(|(until, _)| *until <= now) {
            if let Some(qp) = self.qps.get_mut(&num) {
                qp.on_ack_delay(&mut self.host);
            }
        }
        // Bounded, in case a queue pair asks to be called again at once.
        for _ in 0..self.host.timers.len() {
            let Some(&(_, num)) = self.host.timers.first().filter(|(at, _)| *at <= now) else {
                break;
            };
            self.host.timers.pop_first();
            if let Some(qp) = self.qps.get_mut(&num) {
                qp.on_timer(&mut self.host);
            }
            self.retire_if_quiet(num);
        }
        self.settle();
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed. An idle engine has no deadline.
    pub fn next_deadline(&self) -> Option<Time> {
        self.host
            .holding
            .front()
            .into_iter()
            .chain(self.host.timers.first())
            .map(|(at, _)| *at)
            .min()
    }
}
