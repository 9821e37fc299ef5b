//! A survey's packets. `docs/wire.md` lays them out.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::wire::Mtu;

/// Two control types of our own (8.7).
pub(crate) const KNOCK: u16 = 0x4d52;
pub(crate) const KNOCK_ANSWER: u16 = 0x4d53;

const MAGIC: [u8; 4] = *b"MRCS";
const SENDS_LAST: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Style {
    Echo,
    Knock,
}

/// One packet that a survey sends, or the answer to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    /// The index of the port pair under test, among the survey's ways.
    pub way: u16,
    pub port: u8,
    pub style: Style,
    pub to: SocketAddr,
    /// Picks an echo's source port, so that one dead link of several does not fail the way.
    pub round: u16,
    /// It is as long as the longest data packet of this MTU, or else as short as can be.
    pub size: Option<Mtu>,
}

/// How the payload of every probe starts. Zeros follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Label {
    magic: [u8; 4],
    /// The sender's listening port, and the number of its plane.
    pub udp_port: U16,
    pub port: u8,
    flags: u8,
    pub survey: U64,
    pub nonce: U64,
    /// What the sender calls itself and the receiver.
    pub names: [U64; 2],
    /// In the answer to a knock, where that came from.
    seen_ip: [u8; 16],
    seen_port: U16,
    pub way: U16,
}

impl Label {
    pub(crate) fn new(probe: &Probe, udp_port: u16, ids: [u64; 2], names: [u64; 2]) -> Self {
        Self {
            magic: MAGIC,
            udp_port: udp_port.into(),
            port: probe.port,
            flags: 0,
            survey: ids[0].into(),
            nonce: ids[1].into(),
            names: names.map(U64::new),
            seen_ip: [0; 16],
            seen_port: U16::ZERO,
            way: probe.way.into(),
        }
    }

    pub(crate) fn read(payload: &[u8]) -> Option<Self> {
        let (label, _) = Self::read_from_prefix(payload).ok()?;
        (label.magic == MAGIC).then_some(label)
    }

    /// `payload` with the label in place of its first bytes.
    pub(crate) fn over(&self, mut payload: Vec<u8>) -> Vec<u8> {
        payload.splice(..payload.len().min(size_of::<Self>()), self.as_bytes().iter().copied());
        payload
    }

    /// The label of the answer to a knock that came from `seen`.
    pub(crate) fn answered(self, seen: SocketAddr, sends_last: bool) -> Self {
        let seen_ip = match seen.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let flags = if sends_last { SENDS_LAST } else { 0 };
        Self { flags, seen_ip, seen_port: seen.port().into(), ..self }
    }

    pub(crate) fn seen(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.seen_ip).to_canonical(), self.seen_port.get())
    }

    pub(crate) fn sends_last(&self) -> bool {
        self.flags & SENDS_LAST != 0
    }
}
