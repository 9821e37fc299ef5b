//! Queue slots as verbs counts them: one is taken until its completion, or a later one, is polled.
//!
//! That is what lets a program size a completion queue so that it cannot overflow. The engine
//! knows a request by its serial number here, and the program's `wr_id` waits in its slot.

use std::collections::VecDeque;
use std::sync::Arc;

use metaroce_verbs::{Cq, QpNum, Tag, Wc, WcStatus};
use parking_lot::Mutex;

use super::completion;
use super::srq::Srq;
use crate::abi::*;
use crate::error::{Refusal, Result};

/// What the engine was given instead of the program's request.
#[derive(Clone, Copy)]
pub(crate) enum StandIn {
    /// A send from no region, for a request that must fail with this status.
    Failure(u32),
    /// A read of zero bytes, in place of a write of zero bytes, which the wire does not have.
    Read,
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub wr_id: u64,
    pub stand_in: Option<StandIn>,
}

pub(super) struct Slots {
    taken: VecDeque<Slot>,
    /// The serial number of the oldest.
    first: u64,
    depth: usize,
}

impl Slots {
    fn new(depth: u32) -> Self {
        Self { taken: VecDeque::new(), first: 0, depth: depth as usize }
    }

    /// Takes a slot, and gives its serial number.
    pub(super) fn take(&mut self, slot: Slot) -> Result<u64> {
        if self.taken.len() >= self.depth {
            let why = format_args!("all {} slots of the queue are taken", self.depth);
            return Err(Refusal::new(libc::ENOMEM, why));
        }
        self.taken.push_back(slot);
        Ok(self.first + self.taken.len() as u64 - 1)
    }

    /// Gives back the `count` slots that were taken last.
    pub(super) fn undo(&mut self, count: usize) {
        self.taken.truncate(self.taken.len() - count);
    }

    /// Frees the slots up to `serial`, and gives that one, unless a reset has freed it.
    fn free_through(&mut self, serial: u64) -> Option<Slot> {
        let index = usize::try_from(serial.checked_sub(self.first)?).ok()?;
        let slot = *self.taken.get(index)?;
        self.taken.drain(..=index);
        self.first = serial + 1;
        Some(slot)
    }

    fn clear(&mut self) {
        self.first += self.taken.len() as u64;
        self.taken.clear();
    }
}

/// The slots of one tag.
pub(crate) struct Ledger {
    pub(super) sends: Mutex<Slots>,
    pub(super) receives: Mutex<Slots>,
    pub(super) srq: Option<Arc<Srq>>,
    pub(super) name: (QpNum, Tag),
    cqs: [Cq; 2],
}

impl Ledger {
    pub(super) fn new(
        cap: &ibv_qp_cap,
        srq: Option<Arc<Srq>>,
        name: (QpNum, Tag),
        cqs: [Cq; 2],
    ) -> Self {
        let [sends, receives] = [cap.max_send_wr, cap.max_recv_wr].map(Slots::new).map(Mutex::new);
        Self { sends, receives, srq, name, cqs }
    }

    /// Frees what polling `wc` frees, and gives what the program sees of it, unless it is stale.
    pub(super) fn settle(&self, wc: &Wc) -> Option<ibv_wc> {
        let Slot { wr_id, stand_in } = match &self.srq {
            _ if !wc.opcode.is_recv() => self.sends.lock().free_through(wc.wr_id)?,
            None => self.receives.lock().free_through(wc.wr_id)?,
            Some(srq) => {
                srq.on_polled();
                Slot { wr_id: wc.wr_id, stand_in: None }
            }
        };
        let mut seen = ibv_wc { wr_id, ..completion::to_c(wc) };
        match stand_in {
            Some(StandIn::Failure(status)) if wc.status == WcStatus::LocProtErr => {
                seen.status = status
            }
            Some(StandIn::Read) => seen.opcode = IBV_WC_RDMA_WRITE,
            _ => {}
        }
        Some(seen)
    }

    /// Runs the device for a turn, and takes no completion.
    pub(super) fn catch_up(&self) {
        self.cqs[0].poll_cq(0, &mut Vec::new());
    }

    /// Frees every slot and drops the tag's completions. The program counts on having that room in
    /// its completion queues again.
    pub(super) fn clear(&self) {
        self.cqs.iter().for_each(|cq| cq.purge(self.name.0, self.name.1));
        self.sends.lock().clear();
        self.receives.lock().clear();
    }
}
