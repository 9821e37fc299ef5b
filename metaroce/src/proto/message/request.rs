//! One posted send work request, and the packets that it becomes.

use super::{Owner, Stores, Terms};
use crate::proto::memory::{Party, Regions};
use crate::proto::{SendFlags, SendWr, Time, WcStatus, WrOpcode};
use crate::wire::{AtomicEth, Data, DataOp, Followers, Meth, Mtu, Posn, Reth};

pub(super) const ATOMIC_LEN: usize = size_of::<u64>();

#[derive(Debug)]
pub(super) struct Request {
    pub wr: SendWr,
    pub len: usize,
    /// How many messages came before it; the MSN is this plus the first MSN. A write of no bytes
    /// is never sent, and shares its number with the next message.
    pub number: u64,
    /// If it consumes a receive, how many such messages came before it; the CSN is this plus the
    /// first CSN.
    pub receive: Option<u64>,
    /// Response packets that have yet to arrive.
    pub awaited: u32,
    pub atomic_value: Option<u64>,
    /// When its first packet was sent.
    pub started: Option<Time>,
    /// How often a BRNR's backoff has run out for it.
    pub rnr_retries: u32,
    /// Whether its regions were found valid, and so are pinned.
    pub pinned: bool,
    /// Whether it is a bind or an invalidation that has yet to be carried out.
    pub pending: bool,
    /// Whether it has completed ahead of its turn.
    pub reported: bool,
    /// Whether its response was a [`refusal`](super::refusal).
    pub refused: bool,
}

impl Request {
    /// The packets of the request itself. The wire has no plain write of no bytes (table 8.2).
    pub(super) fn packets(&self, mtu: Mtu) -> u32 {
        match self.wr.opcode {
            WrOpcode::RdmaWrite(_) if self.len == 0 => 0,
            opcode if opcode.is_local() => 0,
            opcode if opcode.fetches() => 1,
            _ => mtu.packets(self.len),
        }
    }

    pub(super) fn has(&self, flag: SendFlags) -> bool {
        self.wr.send_flags.contains(flag)
    }

    /// The opcode and payload length of packet `posn`.
    #[inline]
    pub(super) fn packet(&self, posn: Posn, terms: &Terms) -> (DataOp, usize) {
        let span = terms.mtu.span(posn, self.len);
        let last = span.end == self.len;
        let reth = |remote: crate::proto::RemoteAddr| Reth {
            addr: remote.addr,
            rkey: remote.rkey,
            len: self.len as u32,
        };
        let op = match self.wr.opcode {
            WrOpcode::Send if last && terms.send_last => DataOp::SendLast,
            WrOpcode::SendWithImm(imm) if last => DataOp::SendImmPresent(imm),
            WrOpcode::SendWithInv(rkey) if last => DataOp::SendInvalidate(rkey),
            WrOpcode::Send | WrOpcode::SendWithImm(_) | WrOpcode::SendWithInv(_) => DataOp::Send,
            WrOpcode::RdmaWrite(remote) => DataOp::Write(reth(remote)),
            WrOpcode::RdmaWriteWithImm(remote, imm) if last => {
                DataOp::WriteImmPresent(reth(remote), imm)
            }
            WrOpcode::RdmaWriteWithImm(remote, _) => DataOp::WriteImm(reth(remote)),
            WrOpcode::RdmaRead(remote) => DataOp::Read(reth(remote)),
            WrOpcode::RdmaReadWithImm(remote, imm) => DataOp::ReadImmPresent(reth(remote), imm),
            WrOpcode::AtomicFetchAndAdd { remote, add } => DataOp::FetchAdd(AtomicEth {
                addr: remote.addr,
                rkey: remote.rkey,
                swap_or_add: add,
                compare: 0,
            }),
            WrOpcode::AtomicCmpAndSwp { remote, compare, swap } => DataOp::CmpSwap(AtomicEth {
                addr: remote.addr,
                rkey: remote.rkey,
                swap_or_add: swap,
                compare,
            }),
            WrOpcode::BindMw(_) | WrOpcode::LocalInv(_) => unreachable!("it has no packets"),
        };
        (op, if self.wr.opcode.fetches() { 0 } else { span.len() })
    }

    /// Carries it out if it is [`pending`](Self::pending), and says whether that was allowed.
    pub(super) fn carry_out(&mut self, party: Party, regions: &mut Regions) -> bool {
        match self.wr.opcode {
            _ if !std::mem::take(&mut self.pending) => true,
            WrOpcode::BindMw(grant) => regions.bind(party, grant),
            WrOpcode::LocalInv(key) if regions.may_invalidate(party, key) => {
                regions.invalidate(party, key);
                true
            }
            _ => false,
        }
    }

    /// Places one packet of the response.
    pub(super) fn place_response(
        &mut self,
        data: &Data,
        payload: &[u8],
        mtu: Mtu,
        stores: &mut Stores,
    ) -> Result<(), WcStatus> {
        if !self.pinned {
            return Err(WcStatus::LocProtErr);
        }
        let list = &mut self.wr.sg_list;
        let placed = match (data.op, self.wr.opcode.is_atomic()) {
            (DataOp::AtomicAck(value), true) => {
                self.atomic_value = Some(value);
                list.scatter(&mut stores.regions, 0, &value.to_ne_bytes()[..])
            }
            (DataOp::ReadResponse, false) => {
                let (offset, bytes) =
                    exact_part(&data.meth, payload, self.len, mtu).ok_or(WcStatus::BadRespErr)?;
                list.scatter(&mut stores.regions, offset, bytes)
            }
            _ => return Err(WcStatus::BadRespErr),
        };
        if !placed {
            return Err(WcStatus::LocProtErr);
        }
        self.awaited -= 1;
        Ok(())
    }

    /// Places those of `run` that lie in the middle of the response, and returns them.
    pub(super) fn place_run<'a>(
        &mut self,
        first: Posn,
        run: Followers<'a>,
        mtu: Mtu,
        regions: &mut Regions,
    ) -> Option<Followers<'a>> {
        let run = middle(run, first, mtu.packets(self.len), self.awaited)?;
        let (offset, reads) = (mtu.span(first, self.len).start, !self.wr.opcode.is_atomic());
        (self.pinned && reads && self.wr.sg_list.scatter(regions, offset, &run)).then(|| {
            self.awaited -= u32::from(run.count());
            run
        })
    }

    /// Hands the buffers back, with a completion if one is due. Does nothing the second time.
    #[inline]
    pub(super) fn report(&mut self, status: WcStatus, owner: &Owner, stores: &mut Stores) {
        if std::mem::replace(&mut self.reported, true) {
            return;
        }
        let list = std::mem::take(&mut self.wr.sg_list);
        if self.pinned {
            stores.regions.unpin_list(&list);
        }
        let status = if self.refused { WcStatus::RemAccessErr } else { status };
        let succeeded = status == WcStatus::Success;
        if succeeded && !self.has(SendFlags::SIGNALED) {
            return stores.discards.buffers(list);
        }
        let mut wc = owner.completion(self.wr.wr_id, status, self.wr.opcode.into(), list);
        if succeeded {
            wc.byte_len = self.len;
            wc.atomic_value = self.atomic_value;
        }
        stores.complete(owner, wc);
    }
}

/// The start of a `run` from POSN `first` that includes neither the last of a message's `packets`
/// nor the last of those still `missing`. Such packets cannot complete the message, so they change
/// nothing but memory and a count.
pub(super) fn middle(
    run: Followers<'_>,
    first: Posn,
    packets: u32,
    missing: u32,
) -> Option<Followers<'_>> {
    run.at_most(packets.saturating_sub(first.0.into()).min(missing).checked_sub(1)?)
}

/// At most the first `room` bytes of `payload`. `None` if the rest is too long to be padding that
/// the sender did not declare (5.2.5).
pub(super) fn without_padding<'a>(meth: &Meth, payload: &'a [u8], room: usize) -> Option<&'a [u8]> {
    let slack = if meth.pad == 0 { 3 } else { 0 };
    (payload.len() <= room.saturating_add(slack)).then(|| &payload[..room.min(payload.len())])
}

/// The offset and bytes of a packet of a `len`-byte message, if it has just the length that it should.
pub(super) fn exact_part<'a>(
    meth: &Meth,
    payload: &'a [u8],
    len: usize,
    mtu: Mtu,
) -> Option<(usize, &'a [u8])> {
    let span = mtu.span(meth.posn, len);
    let bytes = without_padding(meth, payload, span.len())?;
    (u32::from(meth.posn.0) < mtu.packets(len) && bytes.len() == span.len())
        .then_some((span.start, bytes))
}
