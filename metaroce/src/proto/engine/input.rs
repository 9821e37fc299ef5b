//! Packets and the passing of time.

use bytes::Bytes;

use super::Engine;
use crate::proto::qp::nak;
use crate::proto::time::earliest;
use crate::proto::{Arrival, QpState, Time};
use crate::wire::{
    self, AckStatus, Backoff, Body, DecodeError, Followers, Header, NakCode, Packet,
};

impl Engine {
    /// Takes one UDP payload. Whatever is wrong with it is counted and changes nothing else.
    pub fn handle_datagram(&mut self, now: Time, arrival: &Arrival, datagram: &[u8]) {
        self.handle_decoded(now, arrival, &wire::decode(datagram));
    }

    #[inline]
    fn handle_decoded(
        &mut self,
        now: Time,
        arrival: &Arrival,
        decoded: &Result<Packet<'_>, DecodeError>,
    ) {
        match decoded {
            Ok(packet) => self.handle_packet(now, arrival, packet),
            Err(error) => self.counters.count_undecodable(*error),
        }
    }

    /// Takes UDP payloads that arrived together and lie end to end, each `segment` bytes long but
    /// for the last, which may be shorter.
    ///
    /// The effect is that of [`handle_datagram`](Self::handle_datagram) for each, but a run of
    /// packets in the middle of a message is checked and accounted for as one.
    pub fn handle_train(&mut self, now: Time, arrival: &Arrival, segment: usize, train: &[u8]) {
        let (segment, mut rest) = (segment.max(1), train);
        while rest.len() > segment {
            let datagram;
            (datagram, rest) = rest.split_at(segment);
            let decoded = wire::decode(datagram);
            self.handle_decoded(now, arrival, &decoded);
            if let Ok(leader) = &decoded
                && let Some(run) = Followers::find(leader, datagram, rest)
            {
                let taken = self.handle_run(arrival, &leader.header, run);
                run.decode_from(taken).for_each(|it| self.handle_decoded(now, arrival, &it));
                rest = &rest[usize::from(run.count()) * segment..];
            }
        }
        if !rest.is_empty() || train.is_empty() {
            self.handle_datagram(now, arrival, rest);
        }
    }

    fn handle_run(&mut self, arrival: &Arrival, leader: &Header, run: Followers<'_>) -> u16 {
        let qp = self.qps.get_mut(&leader.dst_qp).filter(|qp| qp.peer() == Some(leader.src_qp));
        qp.map_or(0, |qp| qp.on_run(&mut self.host, arrival, leader, run))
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
