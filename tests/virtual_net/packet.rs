//! Packets as a test sees them.

use std::net::SocketAddr;
use std::time::Duration;

use metaroce::proto::limits::MAX_TRAIN_BYTES;
use metaroce::proto::{Outlet, Payload, Route, Time};
use metaroce::wire::{self, Ack, Body, Data, Header};

/// A packet that an engine sent.
#[derive(Clone, Debug)]
pub struct Sent {
    /// When.
    pub at: Time,
    /// The host that sent it.
    pub host: usize,
    /// The number of its train, counted over the whole network.
    pub train: u64,
    /// Its source address and UDP port.
    pub from: SocketAddr,
    /// Its plane, destination and traffic class.
    pub route: Route,
    /// Its headers.
    pub header: Header,
    /// The length of its payload.
    pub payload_len: usize,
}

impl Sent {
    /// Its headers, if it is a data packet.
    pub fn data(&self) -> Option<&Data> {
        match &self.header.body {
            Body::Data(data) => Some(data),
            _ => None,
        }
    }

    /// Its header, if it is an acknowledgment.
    pub fn ack(&self) -> Option<&Ack> {
        match &self.header.body {
            Body::Ack(ack) => Some(ack),
            _ => None,
        }
    }
}

/// What a test's filter does to one packet, before its plane has its say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Nothing.
    Pass,
    /// Loses it.
    Drop,
    /// Marks it Congestion Experienced.
    Mark,
    /// Delays it, so that others overtake it.
    Delay(Duration),
    /// Delivers it, and a copy this much later.
    Duplicate(Duration),
    /// Delivers it, and puts a copy in [`Net::held`](crate::Net::held).
    Copy,
    /// Puts it in [`Net::held`](crate::Net::held) instead of delivering it.
    Hold,
}

/// A packet that stays in the network until the test [releases](crate::Net::release) it.
#[derive(Clone, Debug)]
pub struct Held {
    /// How it was sent.
    pub sent: Sent,
    pub(crate) bytes: Vec<u8>,
}

/// An encoded packet, with its header and payload length.
pub(crate) type Encoded = (Header, usize, Vec<u8>);

/// Collects an engine's trains.
#[derive(Debug, Default)]
pub(crate) struct Collector {
    pub coalesces: bool,
    pub trains: Vec<(Route, Vec<Encoded>)>,
    open: Vec<Encoded>,
}

impl Outlet for Collector {
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        let mut bytes = vec![0; header.packet_len(payload.len())];
        wire::encode_into(&mut bytes, header, payload.len(), |room| payload.copy_to(room));
        self.open.push((*header, payload.len(), bytes));
    }

    fn send(&mut self, route: &Route) {
        let lens: Vec<_> = self.open.iter().map(|(.., bytes)| bytes.len()).collect();
        let (last, rest) = lens.split_last().expect("a train is never empty");
        let even = rest.iter().all(|len| *len == lens[0]) && *last <= lens[0];
        assert!(
            even && lens.len() <= 64 && lens.iter().sum::<usize>() <= MAX_TRAIN_BYTES,
            "GSO cannot send {lens:?}"
        );
        self.trains.push((*route, std::mem::take(&mut self.open)));
    }

    fn coalesces(&self, _port: u8) -> bool {
        self.coalesces
    }
}
