//! The handshake's messages as bytes. No input or output happens here.

use crate::limits::MAX_PORTS;
use crate::{Bytes, Endpoint, Mtu, Tag, Wiring};

/// The most private data that a request or a reply carries, in bytes.
pub const MAX_PRIVATE_DATA: usize = 16 << 10;

pub(super) const MAGIC: [u8; 4] = *b"MRCE";
pub(super) const HEADER_LEN: usize = 8;
const VERSION: u8 = 1;
const MAX_BODY: usize = 32 << 10;
const MAX_REASON: usize = 1024;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const READY: u8 = 3;
const REJECT: u8 = 4;
const FINDINGS: u8 = 5;

const ENDPOINT: u8 = 1;
const WIRING: u8 = 2;
const TAGS: u8 = 3;
const FLAGS: u8 = 4;
const PRIVATE_DATA: u8 = 5;
const MTU: u8 = 6;
const REASON: u8 = 7;
const DEVICE: u8 = 8;
const HEARD: u8 = 9;

const SENDS_LAST: u8 = 1;
/// A flag after the device's name.
const PLANES_ARE_APART: u8 = 1;

/// What each side says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) endpoint: Endpoint,
    pub(super) wiring: Wiring,
    /// In rising order.
    pub(super) tags: Vec<Tag>,
    pub(super) private_data: Bytes,
    /// The name of its device. Only a side that gives one exchanges findings.
    pub(super) device: Option<u64>,
    /// Whether its end of the TCP connection is none of its planes.
    pub(super) planes_are_apart: bool,
}

/// What a side's survey has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Proof {
    /// The MTU of the proven paths, or `None` if no path is proven.
    pub(super) mtu: Option<Mtu>,
    /// A bit for each of the other side's planes that a probe came from.
    pub(super) heard: u16,
}

/// What a side can say only once it knows the other's planes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub(super) mtu: Mtu,
    /// Whether it ends plain sends with Send Last.
    pub(super) sends_last: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Request(Offer),
    Reply(Offer, Terms),
    Findings(Proof),
    /// The sender is in RTS.
    Ready(Terms),
    Reject(String),
}

/// Why bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Foreign,
    Version(u8),
    Malformed(&'static str),
}

/// The start of a message, whose layout no version changes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    kind: u8,
    pub(super) body_len: usize,
}

impl Header {
    pub(super) fn decode(bytes: [u8; HEADER_LEN]) -> Result<Self, Fault> {
        let [magic @ .., version, kind, high, low] = bytes;
        let body_len = usize::from(u16::from_be_bytes([high, low]));
        if magic != MAGIC {
            Err(Fault::Foreign)
        } else if version != VERSION && kind != REJECT {
            Err(Fault::Version(version))
        } else if body_len > MAX_BODY {
            Err(Fault::Malformed("the message is too long"))
        } else {
            Ok(Self { kind, body_len })
        }
    }
}

impl Message {
    /// The caller has checked the length of any private data. A reason that is too long is cut
    /// short.
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut body = Writer::default();
        let (kind, _) = match self {
            Self::Request(offer) => (REQUEST, body.offer(offer)),
            Self::Reply(offer, terms) => (REPLY, body.offer(offer).terms(*terms)),
            Self::Findings(proof) => (FINDINGS, body.proof(*proof)),
            Self::Ready(terms) => (READY, body.terms(*terms)),
            Self::Reject(reason) => (REJECT, body.field(REASON, printable(reason).as_bytes())),
        };
        [&MAGIC[..], &[VERSION, kind], &(body.0.len() as u16).to_be_bytes(), &body.0].concat()
    }

    pub(super) fn decode(header: Header, body: &[u8]) -> Result<Self, Fault> {
        let message = || {
            let fields = Fields::split(body)?;
            Ok(match header.kind {
                REQUEST => Self::Request(fields.offer()?),
                REPLY => Self::Reply(fields.offer()?, fields.terms()?),
                FINDINGS => Self::Findings(fields.proof()),
                READY => Self::Ready(fields.terms()?),
                REJECT => Self::Reject(printable(&String::from_utf8_lossy(fields.get(REASON)))),
                _ => return Err("the kind of message is unknown"),
            })
        };
        message().map_err(Fault::Malformed)
    }
}

/// `reason` made short and safe to print, since it ends up on the other side's terminal.
fn printable(reason: &str) -> String {
    reason[..reason.floor_char_boundary(MAX_REASON)].replace(char::is_control, " ")
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn field(&mut self, id: u8, value: &[u8]) -> &mut Self {
        self.0.push(id);
        self.0.extend((value.len() as u16).to_be_bytes());
        self.0.extend(value);
        self
    }

    fn offer(&mut self, offer: &Offer) -> &mut Self {
        let ports = 0..MAX_PORTS as u8;
        let row = |local| {
            let reached = ports.clone().filter(|&remote| offer.wiring.reaches(local, remote));
            reached.fold(0u16, |row, remote| row | 1 << remote).to_be_bytes()
        };
        if let Some(name) = offer.device {
            let flags = if offer.planes_are_apart { PLANES_ARE_APART } else { 0 };
            self.field(DEVICE, &[&name.to_be_bytes()[..], &[flags]].concat());
        }
        self.field(ENDPOINT, &offer.endpoint.to_bytes())
            .field(WIRING, &ports.clone().flat_map(row).collect::<Vec<_>>())
            .field(TAGS, &offer.tags.iter().map(|tag| tag.0).collect::<Vec<_>>())
            .field(PRIVATE_DATA, &offer.private_data)
    }

    fn proof(&mut self, proof: Proof) -> &mut Self {
        self.field(MTU, &(proof.mtu.map_or(0, Mtu::bytes) as u16).to_be_bytes())
            .field(HEARD, &proof.heard.to_be_bytes())
    }

    fn terms(&mut self, terms: Terms) -> &mut Self {
        self.field(MTU, &(terms.mtu.bytes() as u16).to_be_bytes())
            .field(FLAGS, &[if terms.sends_last { SENDS_LAST } else { 0 }])
    }
}

/// The known fields of a body, by number.
struct Fields<'a>([Option<&'a [u8]>; HEARD as usize + 1]);

impl<'a> Fields<'a> {
    fn split(mut body: &'a [u8]) -> Result<Self, &'static str> {
        const CUT: &str = "a field is cut short";
        let mut fields = Self(Default::default());
        while !body.is_empty() {
            let (&[id, high, low], rest) = body.split_first_chunk().ok_or(CUT)?;
            let value;
            (value, body) =
                rest.split_at_checked(u16::from_be_bytes([high, low]).into()).ok_or(CUT)?;
            // A field of a later release has no slot, and is skipped.
            if let Some(slot) = fields.0.get_mut(usize::from(id))
                && slot.replace(value).is_some()
            {
                return Err("a field comes twice");
            }
        }
        Ok(fields)
    }

    /// A field's value, which is empty if it is absent.
    fn get(&self, id: u8) -> &'a [u8] {
        self.0[usize::from(id)].unwrap_or_default()
    }

    fn offer(&self) -> Result<Offer, &'static str> {
        let (rows, tags, data) = (self.get(WIRING), self.get(TAGS), self.get(PRIVATE_DATA));
        if rows.len() != 2 * MAX_PORTS {
            return Err("the wiring table has the wrong size");
        }
        if !tags.is_sorted_by(|a, b| a < b) {
            return Err("the tags are out of order");
        }
        if data.len() > MAX_PRIVATE_DATA {
            return Err("there is too much private data");
        }
        let row = |local: u8| u16::from_be_bytes(rows.as_chunks().0[usize::from(local)]);
        let (device, flags) = self.get(DEVICE).split_first_chunk().unzip();
        Ok(Offer {
            device: device.copied().map(u64::from_be_bytes),
            planes_are_apart: flags.is_some_and(|flags| has_flag(flags, PLANES_ARE_APART)),
            endpoint: Endpoint::from_bytes(self.get(ENDPOINT))
                .map_err(|_| "the endpoint is not valid")?,
            wiring: Wiring::from_fn(|local, remote| row(local) >> remote & 1 == 1),
            tags: tags.iter().copied().map(Tag).collect(),
            private_data: Bytes::copy_from_slice(data),
        })
    }

    fn number(&self, id: u8) -> u16 {
        self.get(id).try_into().map(u16::from_be_bytes).unwrap_or_default()
    }

    fn proof(&self) -> Proof {
        Proof { mtu: Mtu::from_bytes(self.number(MTU).into()), heard: self.number(HEARD) }
    }

    fn terms(&self) -> Result<Terms, &'static str> {
        Ok(Terms {
            mtu: Mtu::from_bytes(self.number(MTU).into()).ok_or("the MTU is not valid")?,
            sends_last: has_flag(self.get(FLAGS), SENDS_LAST),
        })
    }
}

fn has_flag(flags: &[u8], flag: u8) -> bool {
    flags.first().is_some_and(|flags| flags & flag != 0)
}
