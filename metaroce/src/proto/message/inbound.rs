//! One message that is arriving: checking it, and placing its packets.

use super::placement::{Placement, Unplaced};
use super::receive_queue::{Receive, ReceiveQueue};
use super::request::{ATOMIC_LEN, exact_part, middle, without_padding};
use super::tail::Tail;
use super::{Origin, Stores, Terms};
use crate::proto::memory::{Arrived, Extent, Regions};
use crate::proto::{Access, Wc, WcOpcode, WcStatus};
use crate::wire::{AtomicEth, Data, DataOp, Followers, Key, Mtu, NakCode, Reth};

/// Why a message fails: the NAK for the peer, and the status of our own completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    pub nak: NakCode,
    pub status: WcStatus,
}

impl Fault {
    pub(super) const ACCESS: Self =
        Self { nak: NakCode::AddressInvalid, status: WcStatus::LocAccessErr };
    pub(super) const LENGTH: Self =
        Self { nak: NakCode::InvalidRequest, status: WcStatus::LocLenErr };
    pub(super) const MALFORMED: Self =
        Self { nak: NakCode::InvalidRequest, status: WcStatus::RemInvReqErr };
    pub(super) const BUFFER: Self =
        Self { nak: NakCode::OperationalError, status: WcStatus::LocProtErr };
}

impl From<Unplaced> for Fault {
    fn from(unplaced: Unplaced) -> Self {
        match unplaced {
            Unplaced::Forbidden => Self::ACCESS,
            Unplaced::Failed => Self::BUFFER,
        }
    }
}

/// What every packet of a message agrees on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Write { target: Reth, with_imm: bool },
    Read { source: Reth, with_imm: bool },
    FetchAdd(AtomicEth),
    CmpSwap(AtomicEth),
}

impl Kind {
    /// The kind of request that `op` is part of, if it is one that we serve.
    pub(super) fn of(op: DataOp) -> Option<Self> {
        Some(match op {
            DataOp::Send
            | DataOp::SendLast
            | DataOp::SendImmPresent(_)
            | DataOp::SendInvalidate(_) => Self::Send,
            DataOp::Write(target) => Self::Write { target, with_imm: false },
            DataOp::WriteImm(target) | DataOp::WriteImmPresent(target, _) => {
                Self::Write { target, with_imm: true }
            }
            DataOp::Read(source) => Self::Read { source, with_imm: false },
            DataOp::ReadImmPresent(source, _) => Self::Read { source, with_imm: true },
            DataOp::FetchAdd(atomic) => Self::FetchAdd(atomic),
            DataOp::CmpSwap(atomic) => Self::CmpSwap(atomic),
            DataOp::ReadResponse | DataOp::AtomicAck(_) | DataOp::ReliableControl => return None,
        })
    }

    pub(super) fn consumes_receive(self) -> bool {
        matches!(
            self,
            Self::Send | Self::Write { with_imm: true, .. } | Self::Read { with_imm: true, .. }
        )
    }

    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd(_) | Self::CmpSwap(_))
    }

    pub(super) fn needs_response(self) -> bool {
        self.is_atomic() || matches!(self, Self::Read { .. })
    }

    /// The memory that the message names and the right that it needs. The key of an empty
    /// message is never looked at.
    pub(super) fn extent(self) -> Option<(Extent, Access)> {
        let (key, addr, len, right) = match self {
            Self::Send => return None,
            Self::Write { target, .. } => {
                (target.rkey, target.addr, target.len as usize, Access::REMOTE_WRITE)
            }
            Self::Read { source, .. } => {
                (source.rkey, source.addr, source.len as usize, Access::REMOTE_READ)
            }
            Self::FetchAdd(atomic) | Self::CmpSwap(atomic) => {
                (atomic.rkey, atomic.addr, ATOMIC_LEN, Access::REMOTE_ATOMIC)
            }
        };
        (len > 0).then_some((Extent { key, addr, len }, right))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Arriving,
    /// All packets are placed.
    Delivered,
    /// A read with immediate whose response is not yet acknowledged (table 3.1).
    Answering,
    /// Only its turn to complete is missing.
    Finished,
    Reported,
}

#[derive(Debug)]
pub(super) struct Inbound {
    pub kind: Kind,
    pub stage: Stage,
    pub origin: Origin,
    /// The serial of the receive that it consumes.
    pub receive: Option<u64>,
    /// The range of a region that it has pinned, so that no lease is given on it meanwhile.
    pub pin: Option<Extent>,
    /// Whether it is a send that was taken to end only because its buffer is full.
    pub end_assumed: bool,
    /// The end of a write, which is stored only when the write is executed.
    pub tail: Option<Tail>,
    /// Whether its key was bad on a tag that refuses single requests. It then touches no memory,
    /// and ends in a [`refusal`](super::refusal).
    pub refused: bool,
    arrived: u32,
    /// One more than the highest POSN seen.
    reach: u32,
    /// Its length, which for a send only the last packet tells.
    len: Option<usize>,
    imm: Option<u32>,
    invalidates: Option<Key>,
}

impl Inbound {
    pub(super) fn new(kind: Kind, origin: Origin, receive: Option<u64>) -> Self {
        let len = match kind {
            Kind::Send => None,
            _ => Some(kind.extent().map_or(0, |(extent, _)| extent.len)),
        };
        Self {
            kind,
            stage: Stage::Arriving,
            origin,
            receive,
            pin: None,
            end_assumed: false,
            tail: None,
            refused: false,
            arrived: 0,
            reach: 0,
            len,
            imm: None,
            invalidates: None,
        }
    }

    /// Puts one packet in its final place. A packet that fails touches no memory.
    pub(super) fn place(
        &mut self,
        data: &Data,
        payload: &[u8],
        terms: &Terms,
        rq: &mut ReceiveQueue,
        placement: Placement<'_>,
        stores: &mut Stores,
    ) -> Result<(), Fault> {
        if self.stage != Stage::Arriving {
            return Err(if self.end_assumed { Fault::LENGTH } else { Fault::MALFORMED });
        }
        if Kind::of(data.op) != Some(self.kind) {
            return Err(Fault::MALFORMED);
        }
        match self.kind {
            Kind::Send => {
                if let DataOp::SendInvalidate(key) = data.op {
                    let allowed = stores.regions.may_invalidate(placement.party, key);
                    self.invalidates = Some(allowed.then_some(key).ok_or(Fault::ACCESS)?);
                }
                let receive =
                    self.receive.and_then(|serial| rq.get_mut(serial)).ok_or(Fault::BUFFER)?;
                self.place_send(data, payload, terms, receive, &mut stores.regions)?;
            }
            Kind::Write { target, with_imm } => {
                let len = target.len as usize;
                let (offset, mut bytes) =
                    exact_part(&data.meth, payload, len, terms.mtu).ok_or(Fault::MALFORMED)?;
                let last = offset + bytes.len() == len;
                if with_imm && matches!(data.op, DataOp::WriteImmPresent(..)) != last {
                    return Err(Fault::MALFORMED);
                }
                if !bytes.is_empty() && !self.refused {
                    if terms.last_bytes_last && last {
                        self.tail = Tail::split_off(&mut bytes, target);
                    }
                    let addr = target.addr + offset as u64;
                    let part = Extent { key: target.rkey, addr, len: bytes.len() };
                    match placement.store(&mut stores.regions, part, bytes) {
                        Err(_) if rq.owner.refuses_alone && !with_imm => {
                            (self.refused, self.tail) = (true, None)
                        }
                        stored => stored?,
                    }
                }
            }
            _ if data.meth.posn.0 != 0 => return Err(Fault::MALFORMED),
            _ => {}
        }
        if let DataOp::SendImmPresent(imm)
        | DataOp::WriteImmPresent(_, imm)
        | DataOp::ReadImmPresent(_, imm) = data.op
        {
            self.imm = Some(imm);
        }
        self.arrived += 1;
        if self.kind.needs_response()
            || self.len.is_some_and(|len| self.arrived >= self.reach.max(terms.mtu.packets(len)))
        {
            self.stage = Stage::Delivered;
        }
        Ok(())
    }

    /// Places those of `run` that lie in the middle of the message, and returns them. With none,
    /// whatever is wrong is left for [`place`](Self::place) to find.
    pub(super) fn place_run<'a>(
        &mut self,
        first: &Data,
        run: Followers<'a>,
        terms: &Terms,
        rq: &mut ReceiveQueue,
        placement: Placement<'_>,
        regions: &mut Regions,
    ) -> Option<Followers<'a>> {
        if self.stage != Stage::Arriving || self.refused || Kind::of(first.op) != Some(self.kind) {
            return None;
        }
        let (posn, mtu) = (first.meth.posn, terms.mtu);
        let offset = usize::from(posn.0) * mtu.bytes();
        let run = match self.len.map(|len| mtu.packets(len)) {
            Some(packets) => middle(run, posn, packets, packets.saturating_sub(self.arrived))?,
            None => run,
        };
        let run = if let Kind::Write { target, .. } = self.kind {
            let part =
                Extent { key: target.rkey, addr: target.addr + offset as u64, len: run.len() };
            placement.store(regions, part, &run).ok().map(|()| run)?
        } else {
            let receive = rq.get_mut(self.receive?)?;
            // The packet that fills the buffer may end the send.
            let run =
                middle(run, posn, mtu.packets(receive.capacity.min(mtu.max_message())), u32::MAX)?;
            receive.scatter(regions, offset, &run).then_some(())?;
            self.reach = self.reach.max(u32::from(posn.0) + u32::from(run.count()));
            run
        };
        self.arrived += u32::from(run.count());
        Some(run)
    }

    fn place_send(
        &mut self,
        data: &Data,
        payload: &[u8],
        terms: &Terms,
        receive: &mut Receive,
        regions: &mut Regions,
    ) -> Result<(), Fault> {
        let (mtu, place) = (terms.mtu.bytes(), u32::from(data.meth.posn.0) + 1);
        let offset = usize::from(data.meth.posn.0) * mtu;
        // This library ends each send with Send Last. So from such a peer, a Send packet of the
        // size of a smaller MTU means that the two ends disagree on the MTU.
        let is_misfit = data.op == DataOp::Send
            && terms.peer_sends_last
            && terms.peer_declares_padding
            && (Mtu::Mtu256.bytes()..mtu).contains(&payload.len())
            && payload.len().is_power_of_two();
        if payload.len() > mtu || is_misfit {
            return Err(Fault::MALFORMED);
        }
        let room = receive.capacity.checked_sub(offset).ok_or(Fault::LENGTH)?;
        let may_fit = payload.len() <= room || !terms.peer_declares_padding;
        let bytes =
            without_padding(&data.meth, payload, room).filter(|_| may_fit).ok_or(Fault::LENGTH)?;
        // Without a last-packet opcode, a send ends on a short packet or a full buffer (8.8.3).
        let announced = data.op != DataOp::Send || payload.len() < mtu;
        let assumed = !announced && bytes.len() == room && !terms.peer_sends_last;
        if announced || assumed {
            if self.len.is_some() && !self.end_assumed || place < self.reach {
                return Err(Fault::MALFORMED);
            }
            self.len = Some(offset + bytes.len());
            self.end_assumed = assumed;
        } else if self.len.is_some() && place >= self.reach {
            return Err(Fault::MALFORMED);
        }
        self.reach = self.reach.max(place);
        if receive.scatter(regions, offset, bytes) { Ok(()) } else { Err(Fault::BUFFER) }
    }

    pub(super) fn unpin(&mut self, regions: &mut Regions) {
        if let Some(extent) = self.pin.take() {
            regions.unpin(extent);
        }
    }

    /// Completes its receive, if it has one and has not done so yet.
    pub(super) fn report(&mut self, rq: &mut ReceiveQueue, stores: &mut Stores) {
        self.stage = Stage::Reported;
        if let Some(key) = self.invalidates {
            stores.regions.invalidate(rq.owner.party(), key);
        }
        if let Some(serial) = self.receive.take() {
            rq.complete(serial, WcStatus::Success, stores, |wc| self.describe(wc));
        }
    }

    fn describe(&self, wc: &mut Wc) {
        wc.opcode = match self.kind {
            Kind::Write { .. } => WcOpcode::RecvRdmaWithImm,
            Kind::Read { .. } => WcOpcode::RecvReadWithImm,
            _ => WcOpcode::Recv,
        };
        wc.byte_len = self.len.unwrap_or(0);
        wc.imm_data = self.imm;
        wc.invalidated_rkey = self.invalidates;
    }
}
