//! Packets and the passing of time.

use bytes::Bytes;

use super::Engine;
use crate::proto::qp::nak;
use crate::proto::time::earliest;
use crate::proto::{Arrival, QpState, Time};
use crate::wire::{self, AckStatus, Backoff, Body, Header, NakCode, Packet};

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
        let header = &packet.header;
        match (self.qps.get_mut(&header.dst_qp), &header.body) {
            (_, Body::Datagram(datagram)) => self.handle_ud(arrival, packet, datagram),
            (Some(qp), _) if qp.peer() == Some(header.src_qp) => {
                qp.on_packet(&mut self.host, arrival, packet);
                self.settle();
            }
            (_, Body::Control(control)) => self.handle_loose_control(arrival, packet, control),
            _ => self.handle_stranger(arrival, header),
        }
    }

    /// A packet that belongs to no connection (5.2.3, 5.2.4, 5.2.6).
    fn handle_stranger(&mut self, arrival: &Arrival, header: &Header) {
        let mut status = AckStatus::Hrnr(Backoff::at_least(self.profile.rnr.hrnr_backoff));
        match self.qps.get_mut(&header.dst_qp).map(|qp| qp.on_stranger(header)) {
            None => self.counters.dropped_unknown_qp += 1,
            Some(None) => return,
            Some(Some(QpState::Error)) => status = AckStatus::Nak(NakCode::OperationalError),
            Some(Some(_)) => {}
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
        while let Some(num) = self.host.agenda.next_held_ack(now) {
            if let Some(qp) = self.qps.get_mut(&num) {
                qp.on_ack_delay(&mut self.host);
            }
        }
        if self.host.surveys.deadline().is_some_and(|due| due <= now) {
            self.run_surveys(now);
        }
        // Bounded, in case a queue pair asks to be called again at once.
        for _ in 0..self.host.agenda.timer_count() {
            let Some(num) = self.host.agenda.next_timer(now) else { break };
            if let Some(qp) = self.qps.get_mut(&num) {
                qp.on_timer(&mut self.host);
            }
            self.retire_if_quiet(num);
        }
        self.settle();
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed. An idle engine has no deadline.
    pub fn next_deadline(&self) -> Option<Time> {
        earliest(self.host.agenda.next_deadline(), self.host.surveys.deadline())
    }
}
