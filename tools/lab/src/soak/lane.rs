//! One end of one tag: it posts its own steps, and checks what the peer's have done.
//!
//! A side ends each round with a note, whose arrival means that its writes are in memory. Rounds
//! take turns between two banks, so a bank is checked before the peer may write to it again.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use metaroce_verbs::{
    Access, BytesMut, Key, Mr, Qp, RecvWr, RemoteAddr, SendWr, Wc, WcOpcode, WcStatus,
};
use serde::{Deserialize, Serialize};

use super::ledger::{Expected, Ledger, compare};
use super::plan::{LONGEST, MOST_STEPS, Op, Plan, Side, Step};

/// Bytes after each message that must stay zero. It is odd so that writes are not aligned.
const MARGIN: usize = 13;
/// A region has the word for atomics, then the source for reads, then the banks for writes.
const SOURCE: usize = 8;
const BANKS: usize = SOURCE + LONGEST;
const BANK: usize = MOST_STEPS * (LONGEST + MARGIN);
const NOTE_LEN: usize = 128;

/// What a side tells its peer at the end of a round.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Note {
    region: u32,
    /// A key for the peer to invalidate in the next round.
    throwaway: u32,
    pub datagram_qp: u32,
    /// Whether this side wants no more rounds.
    pub last: bool,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub qp: Qp,
    /// The peer's latest note.
    pub note: Note,
    plan: Plan,
    side: Side,
    region: Mr,
    /// The small regions whose keys the peer may invalidate: this round's and the one before.
    throwaways: VecDeque<Mr>,
    /// What the peer's word holds once our atomics are done.
    word: u64,
    their_source: Vec<u8>,
    sends: Ledger,
    receives: Ledger,
}

impl Lane {
    pub(super) fn new(qp: Qp, plan: Plan, side: Side) -> Result<Self> {
        let region = qp.pd().reg_mr(BytesMut::zeroed(BANKS + 2 * BANK), Access::all())?;
        region.write(SOURCE, &plan.source(side, qp.tag()))?;
        let their_source = plan.source(side.other(), qp.tag());
        let (note, throwaways, word, sends, receives) = Default::default();
        Ok(Self { qp, note, plan, side, region, throwaways, word, their_source, sends, receives })
    }

    /// Destroys the tag, and returns the regions that its peer may still be using.
    pub(super) fn close(self) -> impl Iterator<Item = Mr> {
        self.throwaways.into_iter().chain([self.region])
    }

    /// How many requests have not completed.
    pub(super) fn owed(&self) -> usize {
        self.sends.owed() + self.receives.owed()
    }

    /// Posts the receives for the peer's steps and our own steps, and returns those.
    pub(super) fn post_steps(&mut self, round: u64) -> Result<Vec<Step>> {
        for step in self.plan.steps(self.side.other(), self.qp.tag(), round) {
            self.prepare_for(step)?;
        }
        let steps = self.plan.steps(self.side, self.qp.tag(), round);
        places(&steps, round).try_for_each(|(step, place)| self.post(step, place))?;
        Ok(steps)
    }

    /// Posts the receive for the peer's note, and our own.
    pub(super) fn post_note(&mut self, datagram_qp: u32, last: bool) -> Result<()> {
        let id = self.receives.expect(Expected::new(WcOpcode::Recv, NOTE_LEN));
        self.qp.post_recv(RecvWr::new(id, vec![0; NOTE_LEN]))?;
        let throwaway = self.qp.pd().reg_mr(BytesMut::zeroed(8), Access::all())?;
        let (region, key) = (self.region.rkey().0, throwaway.rkey().0);
        self.throwaways.truncate(1);
        self.throwaways.push_front(throwaway);
        let mut note = serde_json::to_vec(&Note { region, throwaway: key, datagram_qp, last })?;
        note.resize(NOTE_LEN, b' ');
        let id = self.sends.expect(Expected::new(WcOpcode::Send, NOTE_LEN));
        Ok(self.qp.post_send(SendWr::send(id, note))?)
    }

    fn prepare_for(&mut self, step: Step) -> Result<()> {
        let opcode = match step.op {
            Op::Send | Op::SendWithImm | Op::SendWithInv => WcOpcode::Recv,
            Op::WriteWithImm => WcOpcode::RecvRdmaWithImm,
            Op::ReadWithImm => WcOpcode::RecvReadWithImm,
            _ => return Ok(()),
        };
        let mut buffer = if opcode == WcOpcode::Recv { step.bytes() } else { Vec::new() };
        buffer.extend([0; MARGIN]);
        let room = vec![0; buffer.len()];
        let id = self.receives.expect(Expected {
            imm: (!matches!(step.op, Op::Send | Op::SendWithInv)).then_some(step.imm()),
            invalidated: self
                .throwaways
                .front()
                .map(Mr::rkey)
                .filter(|_| step.op == Op::SendWithInv),
            buffer: Some(buffer),
            ..Expected::new(opcode, step.len)
        });
        Ok(self.qp.post_recv(RecvWr::new(id, room))?)
    }

    fn post(&mut self, step: Step, place: usize) -> Result<()> {
        let at = |offset| RemoteAddr { addr: offset as u64, rkey: Key(self.note.region) };
        let (imm, source, before) = (step.imm(), at(SOURCE + step.offset()), self.word);
        let mut wr = match step.op {
            Op::Send => SendWr::send(0, step.bytes()),
            Op::SendWithImm => SendWr::send_with_imm(0, step.bytes(), imm),
            Op::SendWithInv => SendWr::send_with_inv(0, step.bytes(), Key(self.note.throwaway)),
            Op::Write => SendWr::write(0, step.bytes(), at(place)),
            Op::WriteWithImm => SendWr::write_with_imm(0, step.bytes(), at(place), imm),
            Op::Read => SendWr::read(0, vec![0; step.len], source),
            Op::ReadWithImm => SendWr::read_with_imm(0, vec![0; step.len], source, imm),
            Op::FetchAdd => {
                self.word = before.wrapping_add(step.seed);
                SendWr::fetch_add(0, at(0), step.seed)
            }
            Op::CompareSwap => {
                let miss = step.seed & 1;
                self.word = if miss == 0 { step.seed } else { before };
                SendWr::compare_swap(0, at(0), before ^ miss, step.seed)
            }
        };
        let opcode = WcOpcode::from(wr.opcode);
        let read = || self.their_source[step.offset()..][..step.len].to_vec();
        wr.wr_id = self.sends.expect(Expected {
            signaled: step.signaled,
            atomic: matches!(step.op, Op::FetchAdd | Op::CompareSwap).then_some(before),
            buffer: (opcode == WcOpcode::RdmaRead).then(read),
            ..Expected::new(opcode, step.len)
        });
        let wr = if step.fenced { wr.fenced() } else { wr };
        Ok(self.qp.post_send(if step.signaled { wr } else { wr.unsignaled() })?)
    }

    pub(super) fn settle(&mut self, wc: &Wc) -> Result<()> {
        if !wc.opcode.is_recv() {
            return self.sends.settle(wc).context("on the send queue");
        }
        self.receives.settle(wc).context("on the receive queue")?;
        if wc.status == WcStatus::Success && self.receives.owed() == 0 {
            let note = serde_json::from_slice(wc.data().unwrap_or_default());
            let before = std::mem::replace(&mut self.note, note.context("a note is corrupt")?);
            ensure!([0, self.note.region].contains(&before.region), "a note is corrupt");
        }
        Ok(())
    }

    /// Checks the peer's writes of a round whose note has come, and clears them.
    pub(super) fn check_writes(&self, round: u64) -> Result<()> {
        let steps = self.plan.steps(self.side.other(), self.qp.tag(), round);
        for (step, place) in places(&steps, round) {
            let written = matches!(step.op, Op::Write | Op::WriteWithImm);
            let mut wanted = if written { step.bytes() } else { vec![0; step.len] };
            wanted.extend([0; MARGIN]);
            let mut lease = self.region.try_lease(place..place + wanted.len())?;
            compare(&lease, &wanted).with_context(|| format!("in the memory of {step:?}"))?;
            lease.fill(0);
        }
        Ok(())
    }
}

/// Each step, with where it lands in the region if it is a write.
fn places(steps: &[Step], round: u64) -> impl Iterator<Item = (Step, usize)> {
    steps.iter().scan(BANKS + round as usize % 2 * BANK, |next, &step| {
        let place = *next;
        *next += step.len + MARGIN;
        Some((step, place))
    })
}
