//! Acknowledgments (8.5) and RNR-Cancel (8.6).

use std::time::Duration;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cursor::{Reader, Writer};
use super::{Bits256, Csn, DecodeError, Fsn, Msn, PortSet, Tag, Timestamp};

const VECTOR_LEN: usize = Bits256::LEN / 8;

/// An acknowledgment of any status.
///
/// In an HRNR or an error NAK the tag, both FSNs and the MSN name the offending packet instead
/// of being cumulative (table 8.5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// How many CE-marked packets arrived since the last ack, at most 15.
    pub cnp: u8,
    /// The tag that `cdmsn` belongs to.
    pub tag: Tag,
    /// Everything up to and including this FSN is settled.
    pub cumulative: Fsn,
    /// The highest FSN that was delivered or refused.
    pub max: Fsn,
    /// What kind of acknowledgment this is.
    pub status: AckStatus,
    /// The last message delivered in order.
    pub cdmsn: Msn,
    /// The responder's working ports; empty if it does not say.
    pub active_ports: PortSet,
    /// The rate granted, in Gbit/s, or zero. In a flow NAK, the number of flows supported.
    pub rate_gbps: u16,
    /// The timestamp of the latest packet on the flow.
    pub echo: Timestamp,
    /// Bit `n` says that FSN `cumulative + 1 + n` was delivered. Sent only if `status` calls for it.
    pub delivered: Bits256,
    /// Bit `n` says that FSN `cumulative + 1 + n` was refused. Sent only in a BRNR.
    pub refused: Bits256,
}

/// The status of an acknowledgment (table 8.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AckStatus {
    /// Everything so far arrived in order.
    #[default]
    InOrder,
    /// There is a gap; see [`Ack::delivered`].
    OutOfOrder,
    /// The queue pair as a whole is not ready.
    Hrnr(Backoff),
    /// Some packets found no buffer; see [`Ack::refused`].
    Brnr(Backoff),
    /// A packet was rejected.
    Nak(NakCode),
}

/// Why a packet was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NakCode {
    /// The receiver has no such flow.
    FlowUnsupported,
    /// The request is malformed, unsupported or too long.
    InvalidRequest,
    /// The key, range or rights are wrong.
    AddressInvalid,
    /// The responder cannot carry it out.
    OperationalError,
    /// A status byte that this version does not define, which counts as a NAK (8.5.6).
    Unrecognized(u8),
}

/// How long an RNR asks the sender to wait (table 8.4).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backoff(u8);

impl Backoff {
    /// The longest wait that can be asked for: 163.84 ms.
    pub const MAX: Self = Self(15);

    /// The shortest backoff of at least `wait`, or the longest there is.
    pub fn at_least(wait: Duration) -> Self {
        (0..Self::MAX.0).map(Self).find(|backoff| backoff.duration() >= wait).unwrap_or(Self::MAX)
    }

    /// The five-bit code. Those above 15 are reserved.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The wait. A reserved code reads as the longest.
    pub fn duration(self) -> Duration {
        match self.0.min(Self::MAX.0) {
            0 => Duration::ZERO,
            shift => Duration::from_micros(5 << shift),
        }
    }
}

impl AckStatus {
    /// Whether the ack reports on its flow. An HRNR or a NAK names one packet instead (table 8.5).
    pub(crate) fn is_cumulative(self) -> bool {
        !matches!(self, Self::Hrnr(_) | Self::Nak(_))
    }
}

impl From<u8> for AckStatus {
    fn from(byte: u8) -> Self {
        match byte {
            0x00 => Self::InOrder,
            0x01 => Self::OutOfOrder,
            0x20..=0x3f => Self::Hrnr(Backoff(byte & 0x1f)),
            0x40..=0x5f => Self::Brnr(Backoff(byte & 0x1f)),
            0x60 => Self::Nak(NakCode::FlowUnsupported),
            0x61 => Self::Nak(NakCode::InvalidRequest),
            0x62 => Self::Nak(NakCode::AddressInvalid),
            0x63 => Self::Nak(NakCode::OperationalError),
            _ => Self::Nak(NakCode::Unrecognized(byte)),
        }
    }
}

impl From<AckStatus> for u8 {
    fn from(status: AckStatus) -> Self {
        match status {
            AckStatus::InOrder => 0x00,
            AckStatus::OutOfOrder => 0x01,
            AckStatus::Hrnr(backoff) => 0x20 | backoff.0,
            AckStatus::Brnr(backoff) => 0x40 | backoff.0,
            AckStatus::Nak(NakCode::FlowUnsupported) => 0x60,
            AckStatus::Nak(NakCode::InvalidRequest) => 0x61,
            AckStatus::Nak(NakCode::AddressInvalid) => 0x62,
            AckStatus::Nak(NakCode::OperationalError) => 0x63,
            AckStatus::Nak(NakCode::Unrecognized(byte)) => byte,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAck {
    cnp: u8,
    tag: u8,
    cumulative: U16,
    max: U16,
    status: u8,
    reserved: u8,
    cdmsn: U16,
    active_ports: U16,
    reserved_rate: U16,
    rate_gbps: U16,
    echo: U32,
}

impl Ack {
    /// The largest count that the CNP field holds.
    pub const MAX_CNP: u8 = 15;
    pub(super) const OPCODE: u8 = 0xd1;

    /// The bytes that each vector takes. A SACK stops at the word that holds Max FSN.
    #[inline]
    fn vector_lens(&self) -> (usize, usize) {
        match self.status {
            AckStatus::OutOfOrder => {
                let bits =
                    usize::from(self.max.since(self.cumulative)).max(self.delivered.extent());
                (bits.clamp(1, Bits256::LEN).div_ceil(32) * 4, 0)
            }
            AckStatus::Brnr(_) => (VECTOR_LEN, VECTOR_LEN),
            _ => (0, 0),
        }
    }

    pub(super) fn len(&self) -> usize {
        let (delivered, refused) = self.vector_lens();
        size_of::<RawAck>() + delivered + refused
    }

    pub(super) fn read(from: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let raw: RawAck = from.take()?;
        let status = AckStatus::from(raw.status);
        let vectors = std::mem::take(&mut from.0);
        // Vectors that the status does not call for are ignored, and no length is an error (8.5).
        let (delivered, refused) = match status {
            AckStatus::OutOfOrder => (vectors, &[][..]),
            AckStatus::Brnr(_) => vectors.split_at_checked(VECTOR_LEN).unwrap_or_default(),
            _ => Default::default(),
        };
        Ok(Self {
            cnp: raw.cnp & Self::MAX_CNP,
            tag: Tag(raw.tag),
            cumulative: Fsn(raw.cumulative.get()),
            max: Fsn(raw.max.get()),
            status,
            cdmsn: Msn(raw.cdmsn.get()),
            active_ports: PortSet(raw.active_ports.get()),
            rate_gbps: raw.rate_gbps.get(),
            echo: Timestamp(raw.echo.get()),
            delivered: Bits256::read(delivered),
            refused: Bits256::read(refused),
        })
    }

    pub(super) fn write(&self, to: &mut Writer<'_>) {
        to.put(RawAck {
            cnp: self.cnp.min(Self::MAX_CNP),
            tag: self.tag.0,
            cumulative: self.cumulative.0.into(),
            max: self.max.0.into(),
            status: self.status.into(),
            reserved: 0,
            cdmsn: self.cdmsn.0.into(),
            active_ports: self.active_ports.0.into(),
            reserved_rate: U16::ZERO,
            rate_gbps: self.rate_gbps.into(),
            echo: self.echo.0.into(),
        });
        if let (delivered @ 1.., refused) = self.vector_lens() {
            self.delivered.write(to.next(delivered));
            self.refused.write(to.next(refused));
        }
    }
}

/// Tells a sender that what an RNR found missing is there now (8.6).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RnrCancel {
    /// How many flows the responder accepts.
    pub flows_available: u8,
    /// The tag that is ready.
    pub tag: Tag,
    /// The highest CSN that has a receive.
    pub posted_csn: Csn,
    /// The rate granted, in Gbit/s, or zero.
    pub rate_gbps: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawCancel {
    flows_available: u8,
    tag: u8,
    posted_csn: U16,
    reserved: U16,
    rate_gbps: U16,
}

impl RnrCancel {
    pub(super) const OPCODE: u8 = 0xd0;
    pub(super) const LEN: usize = size_of::<RawCancel>();

    pub(super) fn read(from: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let raw: RawCancel = from.take()?;
        Ok(Self {
            flows_available: raw.flows_available,
            tag: Tag(raw.tag),
            posted_csn: Csn(raw.posted_csn.get()),
            rate_gbps: raw.rate_gbps.get(),
        })
    }

    pub(super) fn write(&self, to: &mut Writer<'_>) {
        to.put(RawCancel {
            flows_available: self.flows_available,
            tag: self.tag.0,
            posted_csn: self.posted_csn.0.into(),
            reserved: U16::ZERO,
            rate_gbps: self.rate_gbps.into(),
        });
    }
}
