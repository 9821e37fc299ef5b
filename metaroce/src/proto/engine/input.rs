//! Packets and the passing of time.

use std::net::SocketAddr;

use super::Engine;
use crate::proto::time::earliest;
use crate::proto::{Arrival, PortPair, Time};
use crate::wire::{self, Body, DecodeError, Followers, Header, Packet, is_link_local};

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
            Err(error) => self.count_undecodable(*error),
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
        self.qps.receiver_of(leader).map_or(0, |qp| qp.on_run(&mut self.host, arrival, leader, run))
    }

    /// Takes a packet that is decoded already, or that never was encoded.
    pub fn handle_packet(&mut self, now: Time, arrival: &Arrival, packet: &Packet<'_>) {
        self.advance(now);
        let header = &packet.header;
        match (self.qps.receiver_of(header), &header.body) {
            (_, Body::Datagram(datagram)) => self.handle_ud(arrival, packet, datagram),
            (Some(qp), _) => {
                qp.on_packet(&mut self.host, arrival, packet);
                self.settle();
            }
            (_, Body::Control(control)) => self.handle_loose_control(arrival, packet, control),
            _ => self.handle_stranger(arrival, header),
        }
    }

    /// Whether the authenticated device at `peer`, on our `port`, may send a packet with `header`. A
    /// connection takes packets only from the device that it is connected to. Anybody may send one
    /// that belongs to no connection.
    pub(crate) fn admits(&self, header: &Header, port: u8, peer: SocketAddr) -> bool {
        let qp = self.qps.get(header.dst_qp).filter(|qp| qp.peer() == Some(header.src_qp));
        let is_peer = |PortPair { local, addr, .. }| {
            (addr.ip(), addr.port()) == (peer.ip(), peer.port())
                // On another link, the same link-local address is another device's.
                && (local == port || !is_link_local(peer.ip()))
        };
        qp.is_none_or(|qp| self.host.peers[qp.peer_id()].pairs.iter().any(is_peer))
    }

    pub(crate) fn count_undecodable(&mut self, error: DecodeError) {
        self.endpoint.counters.count_undecodable(error);
    }

    /// Acts on every deadline that has come.
    pub fn handle_timeout(&mut self, now: Time) {
        self.advance(now);
        let now = self.host.now;
        while let Some(num) = self.host.agenda.next_held_ack(now) {
            if let Some(qp) = self.qps.get_mut(num) {
                qp.on_ack_delay(&mut self.host);
            }
        }
        if self.host.surveys.deadline().is_some_and(|due| due <= now) {
            self.prober.on_timer(&mut self.endpoint, &mut self.host);
        }
        // Bounded, in case a queue pair asks to be called again at once.
        for _ in 0..self.host.agenda.timer_count() {
            let Some(num) = self.host.agenda.next_timer(now) else { break };
            if let Some(qp) = self.qps.get_mut(num) {
                qp.on_timer(&mut self.host);
            }
            self.qps.retire_if_quiet(&mut self.host, num);
        }
        self.settle();
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed. An idle engine has no deadline.
    pub fn next_deadline(&self) -> Option<Time> {
        earliest(self.host.agenda.next_deadline(), self.host.surveys.deadline())
    }
}
