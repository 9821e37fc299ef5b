//! The messages as bytes. `docs/wire.md` lays them out.

use metaroce_verbs::{Endpoint, Mtu};

/// Room for the longest message.
pub(crate) const MAX_MESSAGE: usize = 640;
/// The protocol's name and version.
const MAGIC: [u8; 5] = *b"MRCM\x01";

const REQUEST: u8 = 1;
const WAIT: u8 = 2;
const REPLY: u8 = 3;
const READY: u8 = 4;
const REJECT: u8 = 5;
const CLOSE: u8 = 6;
const GONE: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Active,
    Passive,
}

/// One end of a connection. The active side picks the token at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) token: u64,
    pub(crate) side: Side,
}

impl Key {
    pub(crate) fn other_end(self) -> Self {
        let side = if self.side == Side::Active { Side::Passive } else { Side::Active };
        Self { side, ..self }
    }
}

/// Why a connection was rejected, in InfiniBand's numbers, which programs look for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reason(pub(crate) u8);

impl Reason {
    pub(crate) const TIMEOUT: Self = Self(4);
    pub(crate) const NO_LISTENER: Self = Self(8);
    pub(crate) const CONSUMER: Self = Self(28);
}

/// The numbers of an `rdma_conn_param`, as their sender gave them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Params {
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) flow_control: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) srq: u8,
}

impl Params {
    /// With the depths as they apply to the receiver.
    pub(crate) fn mirrored(self) -> Self {
        let (responder_resources, initiator_depth) =
            (self.initiator_depth, self.responder_resources);
        Self { responder_resources, initiator_depth, ..self }
    }
}

/// What each side says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The queue pair and the planes. The UDP port is the connection manager's.
    pub(crate) endpoint: Endpoint,
    /// The port of the sender's id.
    pub(crate) port: u16,
    /// Whether this only looks up a datagram queue pair.
    pub(crate) datagram: bool,
    pub(crate) mtu: Mtu,
    pub(crate) params: Params,
    /// At most 255 bytes.
    pub(crate) private_data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Request(Offer),
    /// The sender is alive, and the connection is not yet established.
    Wait,
    Reply(Offer),
    /// The sender is alive, and the connection is established.
    Ready,
    Reject(Reason, Vec<u8>),
    Close,
    /// The sender has no such connection, or no longer.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) from: Key,
    pub(crate) body: Body,
}

impl Message {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, body) = match &self.body {
            Body::Request(offer) => (REQUEST, offer.encode()),
            Body::Wait => (WAIT, Vec::new()),
            Body::Reply(offer) => (REPLY, offer.encode()),
            Body::Ready => (READY, Vec::new()),
            Body::Reject(reason, data) => (REJECT, [&[reason.0], &data[..]].concat()),
            Body::Close => (CLOSE, Vec::new()),
            Body::Gone => (GONE, Vec::new()),
        };
        let side = u8::from(self.from.side == Side::Passive);
        [&MAGIC[..], &[side], &self.from.token.to_be_bytes(), &[kind], &body].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (from, rest) = Self::sender(bytes)?;
        let body = match rest {
            [REQUEST, offer @ ..] if from.side == Side::Active => {
                Body::Request(Offer::decode(offer)?)
            }
            [WAIT] => Body::Wait,
            [REPLY, offer @ ..] if from.side == Side::Passive => Body::Reply(Offer::decode(offer)?),
            [READY] => Body::Ready,
            [REJECT, reason @ 1..=u8::MAX, data @ ..] if data.len() <= usize::from(u8::MAX) => {
                Body::Reject(Reason(*reason), data.to_vec())
            }
            [CLOSE] => Body::Close,
            [GONE] => Body::Gone,
            _ => return None,
        };
        Some(Self { from, body })
    }

    /// Who sent a message, and the rest of it. An ICMP error may quote little more.
    pub(crate) fn sender(bytes: &[u8]) -> Option<(Key, &[u8])> {
        let (side, rest) = bytes.strip_prefix(&MAGIC)?.split_first()?;
        let (token, rest) = rest.split_first_chunk()?;
        let side = *[Side::Active, Side::Passive].get(usize::from(*side))?;
        Some((Key { token: u64::from_be_bytes(*token), side }, rest))
    }
}

impl Offer {
    fn encode(&self) -> Vec<u8> {
        let params = self.params;
        [
            &self.port.to_be_bytes()[..],
            &(self.mtu.bytes() as u16).to_be_bytes(),
            &[params.responder_resources, params.initiator_depth, params.flow_control],
            &[params.retry_count, params.rnr_retry_count, params.srq],
            &[self.datagram.into(), self.private_data.len() as u8],
            &self.private_data,
            &self.endpoint.to_bytes(),
        ]
        .concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (port, rest) = bytes.split_first_chunk()?;
        let (mtu, rest) = rest.split_first_chunk()?;
        let (&[responder_resources, initiator_depth, flow_control], rest) =
            rest.split_first_chunk()?;
        let (&[retry_count, rnr_retry_count, srq, datagram, len], rest) =
            rest.split_first_chunk()?;
        let (private_data, endpoint) = rest.split_at_checked(len.into())?;
        Some(Self {
            endpoint: Endpoint::from_bytes(endpoint).ok()?,
            port: u16::from_be_bytes(*port),
            datagram: datagram != 0,
            mtu: Mtu::from_bytes(u16::from_be_bytes(*mtu).into())?,
            params: Params {
                responder_resources,
                initiator_depth,
                flow_control,
                retry_count,
                rnr_retry_count,
                srq,
            },
            private_data: private_data.to_vec(),
        })
    }
}
