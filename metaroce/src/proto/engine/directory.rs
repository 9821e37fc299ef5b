//! Two control types of our own (8.7), by which a peer that knows one of our addresses learns all.
//!
//! Both carry eight bytes of nonce, then a slot of 16 bytes for each port. The query's are empty,
//! and are there so that the answer is no longer than it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::Engine;
use crate::proto::limits::MAX_PORTS;
use crate::proto::{Arrival, Error};
use crate::wire::{Body, Control, ControlKind, FlowId, Header, Packet, QpNum, is_unicast};

const QUERY: u16 = 0x4d50;
const ANSWER: u16 = 0x4d51;
const SLOT: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Directory {
    /// Whether we answer queries.
    announced: bool,
    /// The nonce of our latest query.
    asked: Option<[u8; 8]>,
    /// The answer to that query, until it is read.
    theirs: Option<Vec<IpAddr>>,
}

impl Engine {
    /// From now on, answers [`ask_planes`](Self::ask_planes) with the addresses of its ports.
    #[doc(hidden)] // For the C library.
    pub fn announce_planes(&mut self) {
        self.directory.announced = true;
    }

    /// Asks the device at `to` once for the addresses of its ports. `nonce` should be random; a new
    /// one forgets the query before. An answer raises
    /// [`Notification::Echo`](super::Notification::Echo).
    #[doc(hidden)] // For the C library.
    pub fn ask_planes(&mut self, port: u8, to: SocketAddr, nonce: u64) -> Result<(), Error> {
        let (host, nonce) = (&mut self.host, nonce.to_be_bytes());
        if port >= host.ports.count() {
            return Err(Error::NotFound("port"));
        }
        if self.directory.asked.replace(nonce) != Some(nonce) {
            self.directory.theirs = None;
        }
        let control =
            Control { id: 0, timestamp: host.now.stamp(), kind: ControlKind::Other(QUERY) };
        let body = Body::Control(control);
        let header =
            Header { flow: FlowId(0), dst_qp: QpNum(0), src_qp: self.qp_numbers.reserved(), body };
        let route = host.route_to(port, to, self.profile.packets.ack_dscp);
        let payload = [&nonce[..], &[0; MAX_PORTS * SLOT]].concat();
        host.notify(route, header, payload.into(), &mut self.counters);
        Ok(())
    }

    /// The answer to the latest [`ask_planes`](Self::ask_planes), once.
    #[doc(hidden)] // For the C library.
    pub fn poll_planes(&mut self) -> Option<Vec<IpAddr>> {
        self.directory.theirs.take()
    }

    /// Answers a query or takes an answer. Returns false if the packet is neither, or is unwanted.
    pub(super) fn handle_planes(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
        kind: u16,
    ) -> bool {
        let Some((nonce, slots)) = packet.payload.split_first_chunk() else { return false };
        let ours = &self.addresses;
        if kind == QUERY
            && self.directory.announced
            && (1..=slots.len() / SLOT).contains(&ours.len())
        {
            let slots = ours.iter().flat_map(|addr| match addr {
                IpAddr::V4(addr) => addr.to_ipv6_mapped().octets(),
                IpAddr::V6(addr) => addr.octets(),
            });
            let payload: Vec<u8> = nonce.iter().copied().chain(slots).collect();
            let body = Body::Control(Control { kind: ControlKind::Other(ANSWER), ..*control });
            self.answer_stranger(arrival, packet.header.reply(body), &payload);
        } else if kind == ANSWER && self.directory.asked == Some(*nonce) {
            let slots = slots.as_chunks::<SLOT>().0.iter().take(MAX_PORTS);
            let addrs = slots.map(|&slot| Ipv6Addr::from(slot).to_canonical());
            self.directory.theirs = Some(addrs.take_while(|&addr| is_unicast(addr)).collect());
            self.fresh_echo = true;
        } else {
            return false;
        }
        true
    }
}
