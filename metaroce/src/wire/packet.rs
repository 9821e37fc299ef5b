//! Whole packets: the base header (8.1), padding and the mCRC (4.1).

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cursor::{Reader, Writer};
use super::{Ack, Control, Data, DataOp, Datagram, FlowId, QpNum, Reth, RnrCancel};

pub(crate) const MCRC_LEN: usize = 4;
pub(super) const BASE_LEN: usize = size_of::<RawBase>();
const FLOW_MASK: u16 = 0x0fff;
const TRANSPORT_TYPE: u8 = 0b110;

/// The most that headers and mCRC add to a full payload.
pub const MAX_DATA_OVERHEAD: usize = {
    let reth = Reth { addr: 0, rkey: super::Key(0), len: 0 };
    size_of::<RawBase>() + DataOp::WriteImmPresent(reth, 0).headers_len() + MCRC_LEN
};

/// A checked packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// All of its headers.
    pub header: Header,
    /// What follows them, less the padding that they declare and the mCRC.
    pub payload: &'a [u8],
}

/// All the headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The flow that the packet travels on or speaks of.
    pub flow: FlowId,
    /// The queue pair that it is for.
    pub dst_qp: QpNum,
    /// The queue pair that sent it.
    pub src_qp: QpNum,
    /// The headers after the base header.
    pub body: Body,
}

/// The headers that an opcode calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Part of a request or of a response.
    Data(Data),
    /// An acknowledgment, positive or negative.
    Ack(Ack),
    /// The end of an RNR.
    RnrCancel(RnrCancel),
    /// Echo, or other unreliable control.
    Control(Control),
    /// An unreliable datagram, which is our extension.
    Datagram(Datagram),
    /// A reserved opcode. Only the base header can be trusted (5.5.2).
    Undefined(u8),
}

/// Why a datagram is not a packet (8.1.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// It ends within the headers or the padding that it announces.
    #[error("the packet is too short for its opcode")]
    TooShort,
    /// It was damaged, or is not Meta-RoCE at all.
    #[error("the mCRC is wrong")]
    BadCrc,
    /// The top bits of this opcode belong to another transport.
    #[error("opcode {0:#04x} belongs to another transport")]
    ForeignTransport(u8),
    /// It follows another version of the specification.
    #[error("version {0} is not supported")]
    Version(u8),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawBase {
    opcode: u8,
    reserved: u8,
    version_and_flow: U16,
    dst_qp: U32,
    src_qp: U32,
}

impl Header {
    /// The headers of an answer: on the same flow, the other way.
    pub(crate) fn reply(&self, body: Body) -> Self {
        Self { flow: self.flow, dst_qp: self.src_qp, src_qp: self.dst_qp, body }
    }

    /// The opcode byte.
    pub const fn opcode(&self) -> u8 {
        match &self.body {
            Body::Data(data) => data.op.opcode(),
            Body::Ack(_) => Ack::OPCODE,
            Body::RnrCancel(_) => RnrCancel::OPCODE,
            Body::Control(_) => Control::OPCODE,
            Body::Datagram(datagram) => datagram.opcode(),
            Body::Undefined(opcode) => *opcode,
        }
    }

    /// The length of the UDP payload that holds these headers and `payload_len` bytes.
    #[inline]
    pub fn packet_len(&self, payload_len: usize) -> usize {
        let body = match &self.body {
            Body::Data(data) => return data.packet_len(payload_len),
            Body::Ack(ack) => ack.len(),
            Body::RnrCancel(_) => RnrCancel::LEN,
            Body::Control(control) => control.len(),
            Body::Datagram(datagram) => datagram.len() + datagram.pad(),
            Body::Undefined(_) => 0,
        };
        size_of::<RawBase>() + body + payload_len + MCRC_LEN
    }

    /// How many bytes of padding follow the payload.
    pub(crate) fn pad(&self) -> usize {
        match &self.body {
            Body::Data(data) => data.pad(),
            Body::Datagram(datagram) => datagram.pad(),
            _ => 0,
        }
    }
}

impl Data {
    /// The length of the UDP payload that holds this packet with `payload_len` bytes.
    #[inline]
    pub fn packet_len(&self, payload_len: usize) -> usize {
        size_of::<RawBase>() + self.op.headers_len() + payload_len + self.pad() + MCRC_LEN
    }

    fn pad(&self) -> usize {
        usize::from(self.meth.pad % 16)
    }
}

/// The mCRC of `covered`, as it is stored at the end of a packet.
#[inline]
pub fn mcrc(covered: &[u8]) -> [u8; MCRC_LEN] {
    crc32fast::hash(covered).to_le_bytes()
}

/// Whether `datagram` claims to be an acknowledgment. Nothing else is checked.
#[inline]
pub fn is_ack(datagram: &[u8]) -> bool {
    datagram.first() == Some(&Ack::OPCODE)
}

/// Checks a UDP payload and parses it. Reserved fields are ignored.
#[inline]
pub fn decode(datagram: &[u8]) -> Result<Packet<'_>, DecodeError> {
    let (covered, crc) = datagram.split_last_chunk().ok_or(DecodeError::TooShort)?;
    if covered.len() >= size_of::<RawBase>() && mcrc(covered) != *crc {
        return Err(DecodeError::BadCrc);
    }
    decode_covered(covered)
}

/// Parses a packet that has no mCRC, because PSP has checked it (4.1).
#[doc(hidden)] // For the checker.
#[inline(always)]
pub fn decode_covered(covered: &[u8]) -> Result<Packet<'_>, DecodeError> {
    let mut from = Reader(covered);
    let base: RawBase = from.take()?;
    if base.opcode >> 5 != TRANSPORT_TYPE
        && !matches!(base.opcode, Datagram::SEND | Datagram::SEND_WITH_IMM)
    {
        return Err(DecodeError::ForeignTransport(base.opcode));
    }
    let version = (base.version_and_flow.get() >> 12) as u8;
    if version != 0 {
        return Err(DecodeError::Version(version));
    }
    let body = match base.opcode {
        Ack::OPCODE => Body::Ack(Ack::read(&mut from)?),
        RnrCancel::OPCODE => Body::RnrCancel(RnrCancel::read(&mut from)?),
        Control::OPCODE => Body::Control(Control::read(&mut from)?),
        Datagram::SEND | Datagram::SEND_WITH_IMM => {
            Body::Datagram(Datagram::read(base.opcode, &mut from)?)
        }
        opcode => Data::read(opcode, &mut from)?.map_or(Body::Undefined(opcode), Body::Data),
    };
    let header = Header {
        flow: FlowId(base.version_and_flow.get() & FLOW_MASK),
        dst_qp: QpNum(base.dst_qp.get()),
        src_qp: QpNum(base.src_qp.get()),
        body,
    };
    let payload_len = from.0.len().checked_sub(header.pad()).ok_or(DecodeError::TooShort)?;
    Ok(Packet { header, payload: &from.0[..payload_len] })
}

/// Writes a packet at the start of `out` and returns its length.
///
/// `fill` writes the payload in place, so the mCRC covers the very bytes that are sent.
/// The only padding is what the headers declare (see [`Meth::pad_for`](super::Meth::pad_for)); a
/// control packet's payload should be whole words already.
///
/// # Panics
///
/// If `out` is shorter than [`Header::packet_len`].
#[inline]
pub fn encode_into(
    out: &mut [u8],
    header: &Header,
    payload_len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> usize {
    let len = lay_out(out, header, payload_len, fill);
    seal(&mut out[..len]);
    len
}

/// Like [`encode_into`], but leaves the mCRC to [`seal_all`].
#[inline]
pub(crate) fn lay_out(
    out: &mut [u8],
    header: &Header,
    payload_len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> usize {
    let len = header.packet_len(payload_len);
    let mut to = Writer(&mut out[..len - MCRC_LEN]);
    to.put(RawBase {
        opcode: header.opcode(),
        reserved: 0,
        version_and_flow: (header.flow.0 & FLOW_MASK).into(),
        dst_qp: header.dst_qp.0.into(),
        src_qp: header.src_qp.0.into(),
    });
    match &header.body {
        Body::Data(data) => data.write(&mut to),
        Body::Ack(ack) => ack.write(&mut to),
        Body::RnrCancel(cancel) => cancel.write(&mut to),
        Body::Control(control) => control.write(&mut to),
        Body::Datagram(datagram) => datagram.write(&mut to),
        Body::Undefined(_) => {}
    }
    fill(to.next(payload_len));
    if !to.0.is_empty() {
        to.0.fill(0);
    }
    len
}

/// Computes the mCRCs of many packets, and asks only once which instructions the CPU has for that.
pub(crate) struct Mcrc(crc32fast::Hasher);

impl Mcrc {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(crc32fast::Hasher::new())
    }

    /// The mCRC of a packet that is made of `parts`.
    #[inline(always)]
    pub(crate) fn of<const N: usize>(&self, parts: [&[u8]; N]) -> [u8; MCRC_LEN] {
        let mut crc = self.0.clone();
        for part in &parts {
            if !part.is_empty() {
                crc.update(part);
            }
        }
        crc.finalize().to_le_bytes()
    }
}

/// Ends a packet with its mCRC.
#[inline]
fn seal(packet: &mut [u8]) {
    seal_all(packet, packet.len());
}

/// Ends each of `packets`, which are `len` bytes long, with its mCRC.
#[inline]
pub(crate) fn seal_all(packets: &mut [u8], len: usize) {
    let fresh = Mcrc::new();
    for (covered, crc) in packets.chunks_exact_mut(len).filter_map(<[u8]>::split_last_chunk_mut) {
        *crc = fresh.of([covered]);
    }
}

/// Builds a packet in a new buffer.
pub fn encode(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut out = vec![0; header.packet_len(payload.len())];
    encode_into(&mut out, header, payload.len(), |to| to.copy_from_slice(payload));
    out
}
