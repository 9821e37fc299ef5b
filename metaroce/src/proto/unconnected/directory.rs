//! Two control types of our own (8.7), by which a peer that knows one of our addresses learns all.
//!
//! Both carry eight bytes of nonce, then a slot of 16 bytes for each port. The query's are empty,
//! and are there so that the answer is no longer than it.

use std::net::{IpAddr, Ipv6Addr};

use super::Endpoint;
use crate::proto::host::Host;
use crate::proto::limits::MAX_PORTS;
use crate::proto::{Arrival, Route};
use crate::wire::{Body, Control, ControlKind, Packet, is_unicast};

const QUERY: ControlKind = ControlKind::Other(0x4d50);
const ANSWER: ControlKind = ControlKind::Other(0x4d51);
const SLOT: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Directory {
    /// Whether we answer queries.
    announced: bool,
    /// The nonce of our latest query.
    asked: Option<[u8; 8]>,
    /// The answer to that query, until it is read.
    theirs: Option<Vec<IpAddr>>,
}

impl Directory {
    pub(crate) fn announce(&mut self) {
        self.announced = true;
    }

    pub(crate) fn ask(&mut self, ours: &mut Endpoint, host: &mut Host, route: Route, nonce: u64) {
        let nonce = nonce.to_be_bytes();
        if self.asked.replace(nonce) != Some(nonce) {
            self.theirs = None;
        }
        let header = ours.request(host, 0, QUERY);
        ours.send(host, route, header, [&nonce[..], &[0; MAX_PORTS * SLOT]].concat());
    }

    pub(crate) fn take_answer(&mut self) -> Option<Vec<IpAddr>> {
        self.theirs.take()
    }

    /// Answers a query or takes an answer. Returns false if the packet is neither, or is unwanted.
    pub(crate) fn on_packet(
        &mut self,
        ours: &mut Endpoint,
        host: &mut Host,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) -> bool {
        let Some((nonce, slots)) = packet.payload.split_first_chunk() else { return false };
        let fits = (1..=slots.len() / SLOT).contains(&host.addresses.len());
        if control.kind == QUERY && self.announced && fits {
            let slots = host.addresses.iter().flat_map(|addr| match addr {
                IpAddr::V4(addr) => addr.to_ipv6_mapped().octets(),
                IpAddr::V6(addr) => addr.octets(),
            });
            let payload: Vec<u8> = nonce.iter().copied().chain(slots).collect();
            let body = Body::Control(Control { kind: ANSWER, ..*control });
            ours.answer(host, arrival, packet.header.reply(body), &payload);
        } else if control.kind == ANSWER && self.asked == Some(*nonce) {
            let slots = slots.as_chunks::<SLOT>().0.iter().take(MAX_PORTS);
            let addrs = slots.map(|&slot| Ipv6Addr::from(slot).to_canonical());
            self.theirs = Some(addrs.take_while(|&addr| is_unicast(addr)).collect());
            ours.note_answer();
        } else {
            return false;
        }
        true
    }
}
