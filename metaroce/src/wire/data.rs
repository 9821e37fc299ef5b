//! The headers of reliably delivered packets: METH (8.2) and those that follow it.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cursor::{Reader, Writer};
use super::{Csn, DecodeError, Fsn, Key, Msn, Posn, Tag, Timestamp};

/// A packet that takes an FSN and is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data {
    /// Its place in its flow and in its message.
    pub meth: Meth,
    /// Its opcode, with the headers that the opcode calls for.
    pub op: DataOp,
}

/// The data packet header (8.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meth {
    /// This packet's number in its flow.
    pub fsn: Fsn,
    /// The oldest FSN that the sender still expects an answer for (4.9).
    pub una: Fsn,
    /// The stream that the message belongs to.
    pub tag: Tag,
    /// The A bit: acknowledge at once.
    pub ack_request: bool,
    /// The R bit: this FSN was sent before.
    pub retransmission: bool,
    /// The T bit: it is sent again because of a timeout.
    pub timeout: bool,
    /// How many bytes of padding follow the payload, at most 15.
    pub pad: u8,
    /// This packet's place in its message.
    pub posn: Posn,
    /// The receive that the message consumes, if its opcode consumes one.
    pub csn: Csn,
    /// The message's number in its tag.
    pub msn: Msn,
    /// The rate the sender wants, in Gbit/s; zero near the end of a transfer (8.2.1).
    pub desired_gbps: u32,
    /// When the packet was sent.
    pub timestamp: Timestamp,
}

impl Meth {
    /// The padding that brings a payload of `len` bytes to a multiple of four.
    pub const fn pad_for(len: usize) -> u8 {
        (len.wrapping_neg() % 4) as u8
    }

    /// The header at the start of `payload`, if `opcode` is reserved for an atomic (table 8.1).
    pub(crate) fn of_reserved(opcode: u8, payload: &[u8]) -> Option<Self> {
        let raw = Reader(payload).take::<RawMeth>().ok();
        raw.filter(|_| matches!(opcode, 0xd3 | 0xd6 | 0xd7)).map(Self::from)
    }
}

/// The remote memory of a whole read or write (8.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    /// Where the message starts.
    pub addr: u64,
    /// The region that holds it.
    pub rkey: Key,
    /// The length of the message, not of this packet.
    pub len: u32,
}

/// The target and operands of an atomic (8.8.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicEth {
    /// The address of the 64-bit target.
    pub addr: u64,
    /// The region that holds it.
    pub rkey: Key,
    /// The addend, or the value to swap in.
    pub swap_or_add: u64,
    /// The value to compare with; zero in a fetch-add.
    pub compare: u64,
}

/// The opcodes of table 8.1 that carry a METH.
///
/// An immediate is the number that its four wire bytes spell, most significant first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataOp {
    /// Any packet of a send that does not announce its end.
    Send,
    /// The last packet of a send with this immediate.
    SendImmPresent(u32),
    /// The last packet of a send that invalidates this key.
    SendInvalidate(Key),
    /// The last packet of a plain send.
    SendLast,
    /// Any packet of a plain write.
    Write(Reth),
    /// A packet of a write with immediate, other than the last.
    WriteImm(Reth),
    /// The last packet of a write with this immediate.
    WriteImmPresent(Reth, u32),
    /// A read request.
    Read(Reth),
    /// A read request with this immediate.
    ReadImmPresent(Reth, u32),
    /// Any packet of the answer to a read.
    ReadResponse,
    /// A fetch-and-add request.
    FetchAdd(AtomicEth),
    /// A compare-and-swap request.
    CmpSwap(AtomicEth),
    /// The answer to an atomic: the target's earlier value.
    AtomicAck(u64),
    /// Reliable control (8.7). Its control header is left at the start of the payload.
    ReliableControl,
}

impl DataOp {
    /// The opcode byte.
    pub const fn opcode(&self) -> u8 {
        match self {
            Self::Send => 0xc0,
            Self::SendImmPresent(_) => 0xc1,
            Self::WriteImmPresent(..) => 0xc2,
            Self::SendInvalidate(_) => 0xc3,
            Self::SendLast => 0xc4,
            Self::Write(_) => 0xc6,
            Self::WriteImm(_) => 0xc7,
            Self::Read(_) => 0xcc,
            Self::ReadImmPresent(..) => 0xcd,
            Self::ReadResponse => 0xcf,
            Self::AtomicAck(_) => 0xd2,
            Self::FetchAdd(_) => 0xd4,
            Self::CmpSwap(_) => 0xd5,
            Self::ReliableControl => 0xde,
        }
    }

    /// Whether the packet answers a request, and so carries the requester's MSN.
    pub const fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse | Self::AtomicAck(_))
    }

    /// Whether more packets of the same message may follow one with this opcode.
    pub(super) const fn may_continue(&self) -> bool {
        matches!(self, Self::Send | Self::Write(_) | Self::WriteImm(_) | Self::ReadResponse)
    }

    /// The length of the METH and the headers after it.
    pub(super) const fn headers_len(&self) -> usize {
        size_of::<RawMeth>()
            + match self {
                Self::Send | Self::SendLast | Self::ReadResponse | Self::ReliableControl => 0,
                Self::SendImmPresent(_) | Self::SendInvalidate(_) => size_of::<U32>(),
                Self::Write(_) | Self::WriteImm(_) | Self::Read(_) => size_of::<RawReth>(),
                Self::WriteImmPresent(..) | Self::ReadImmPresent(..) => {
                    size_of::<RawReth>() + size_of::<U32>()
                }
                Self::FetchAdd(_) | Self::CmpSwap(_) => size_of::<RawAtomic>(),
                Self::AtomicAck(_) => size_of::<U64>(),
            }
    }
}

pub(super) const ACK_REQUEST: u8 = 0x80;
const RETRANSMISSION: u8 = 0x40;
const TIMEOUT: u8 = 0x20;
const PAD_MASK: u8 = 0x0f;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawMeth {
    fsn: U16,
    una: U16,
    tag: u8,
    flags: u8,
    posn: U16,
    csn: U16,
    msn: U16,
    desired_gbps: U32,
    timestamp: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawReth {
    addr: U64,
    rkey: U32,
    len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAtomic {
    addr: U64,
    rkey: U32,
    swap_or_add: U64,
    compare: U64,
}

impl Data {
    /// Reads the headers of `opcode`, or returns `None` if no data packet has that opcode.
    #[inline(always)] // Or the fields are stored one by one and loaded together, which stalls.
    pub(super) fn read(opcode: u8, from: &mut Reader<'_>) -> Result<Option<Self>, DecodeError> {
        if !matches!(
            opcode,
            0xc0..=0xc4 | 0xc6 | 0xc7 | 0xcc | 0xcd | 0xcf | 0xd2 | 0xd4 | 0xd5 | 0xde
        ) {
            return Ok(None);
        }
        let meth = from.take::<RawMeth>()?.into();
        let word = |from: &mut Reader<'_>| from.take::<U32>().map(U32::get);
        let reth = |from: &mut Reader<'_>| from.take::<RawReth>().map(Reth::from);
        let op = match opcode {
            0xc0 => DataOp::Send,
            0xc1 => DataOp::SendImmPresent(word(from)?),
            0xc2 => DataOp::WriteImmPresent(reth(from)?, word(from)?),
            0xc3 => DataOp::SendInvalidate(Key(word(from)?)),
            0xc4 => DataOp::SendLast,
            0xc6 => DataOp::Write(reth(from)?),
            0xc7 => DataOp::WriteImm(reth(from)?),
            0xcc => DataOp::Read(reth(from)?),
            0xcd => DataOp::ReadImmPresent(reth(from)?, word(from)?),
            0xcf => DataOp::ReadResponse,
            0xd2 => DataOp::AtomicAck(from.take::<U64>()?.get()),
            0xd4 => DataOp::FetchAdd(from.take::<RawAtomic>()?.into()),
            0xd5 => DataOp::CmpSwap(from.take::<RawAtomic>()?.into()),
            _ => DataOp::ReliableControl,
        };
        Ok(Some(Self { meth, op }))
    }

    #[inline]
    pub(super) fn write(&self, to: &mut Writer<'_>) {
        to.put(RawMeth::from(self.meth));
        match self.op {
            DataOp::Send | DataOp::SendLast | DataOp::ReadResponse | DataOp::ReliableControl => {}
            DataOp::SendImmPresent(word) | DataOp::SendInvalidate(Key(word)) => {
                to.put(U32::new(word));
            }
            DataOp::Write(reth) | DataOp::WriteImm(reth) | DataOp::Read(reth) => {
                to.put(RawReth::from(reth));
            }
            DataOp::WriteImmPresent(reth, imm) | DataOp::ReadImmPresent(reth, imm) => {
                to.put(RawReth::from(reth));
                to.put(U32::new(imm));
            }
            DataOp::FetchAdd(atomic) | DataOp::CmpSwap(atomic) => to.put(RawAtomic::from(atomic)),
            DataOp::AtomicAck(original) => to.put(U64::new(original)),
        }
    }
}

impl From<RawMeth> for Meth {
    fn from(raw: RawMeth) -> Self {
        Self {
            fsn: Fsn(raw.fsn.get()),
            una: Fsn(raw.una.get()),
            tag: Tag(raw.tag),
            ack_request: raw.flags & ACK_REQUEST != 0,
            retransmission: raw.flags & RETRANSMISSION != 0,
            timeout: raw.flags & TIMEOUT != 0,
            pad: raw.flags & PAD_MASK,
            posn: Posn(raw.posn.get()),
            csn: Csn(raw.csn.get()),
            msn: Msn(raw.msn.get()),
            desired_gbps: raw.desired_gbps.get(),
            timestamp: Timestamp(raw.timestamp.get()),
        }
    }
}

impl From<Meth> for RawMeth {
    fn from(meth: Meth) -> Self {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        Self {
            fsn: meth.fsn.0.into(),
            una: meth.una.0.into(),
            tag: meth.tag.0,
            flags: flag(meth.ack_request, ACK_REQUEST)
                | flag(meth.retransmission, RETRANSMISSION)
                | flag(meth.timeout, TIMEOUT)
                | meth.pad & PAD_MASK,
            posn: meth.posn.0.into(),
            csn: meth.csn.0.into(),
            msn: meth.msn.0.into(),
            desired_gbps: meth.desired_gbps.into(),
            timestamp: meth.timestamp.0.into(),
        }
    }
}

impl From<RawReth> for Reth {
    fn from(raw: RawReth) -> Self {
        Self { addr: raw.addr.get(), rkey: Key(raw.rkey.get()), len: raw.len.get() }
    }
}

impl From<Reth> for RawReth {
    fn from(reth: Reth) -> Self {
        Self { addr: reth.addr.into(), rkey: reth.rkey.0.into(), len: reth.len.into() }
    }
}

impl From<RawAtomic> for AtomicEth {
    fn from(raw: RawAtomic) -> Self {
        Self {
            addr: raw.addr.get(),
            rkey: Key(raw.rkey.get()),
            swap_or_add: raw.swap_or_add.get(),
            compare: raw.compare.get(),
        }
    }
}

impl From<AtomicEth> for RawAtomic {
    fn from(atomic: AtomicEth) -> Self {
        Self {
            addr: atomic.addr.into(),
            rkey: atomic.rkey.0.into(),
            swap_or_add: atomic.swap_or_add.into(),
            compare: atomic.compare.into(),
        }
    }
}
