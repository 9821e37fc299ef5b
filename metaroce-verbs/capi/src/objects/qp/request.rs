//! Send requests, between the program and the engine.

use metaroce_verbs::{Key, SendFlags, SendWr, SgList, Sge, UdTarget, WrOpcode};

use crate::abi::*;
use crate::error::Refusal;
use crate::objects::ledger::StandIn;

pub(crate) struct Request {
    pub wr: SendWr,
    /// On a datagram queue pair, whom it is for.
    pub to: Option<UdTarget>,
    pub stand_in: Option<StandIn>,
}

impl Request {
    /// One with no data yet. `flags` are the program's.
    pub(crate) fn new(wr_id: u64, opcode: WrOpcode, flags: u32) -> Self {
        let mut ours = SendFlags::empty();
        ours.set(SendFlags::SIGNALED, flags & IBV_SEND_SIGNALED != 0);
        ours.set(SendFlags::FENCE, flags & IBV_SEND_FENCE != 0);
        let wr = SendWr::new(wr_id, opcode, SgList::new()).with_flags(ours);
        Self { wr, to: None, stand_in: None }
    }

    /// Makes it fail in its turn with `status`. A NIC finds such faults only after the post, so
    /// programs look for them in completions. The engine gets a send from no region instead.
    #[cold]
    pub(crate) fn fail(&mut self, status: u32, why: &str) {
        tracing::warn!("request {} will fail: {why}", self.wr.wr_id);
        self.wr.opcode = WrOpcode::Send;
        self.wr.sg_list = Sge::Region { lkey: Key(0), addr: 0, length: 1 }.into();
        self.stand_in.get_or_insert(StandIn::Failure(status));
    }

    /// Makes a write of zero bytes reach the peer, as programs use one to see that it is there. The
    /// wire has no such write, but it has a read of zero bytes (table 8.2).
    pub(super) fn confirm_if_empty(&mut self) {
        if let WrOpcode::RdmaWrite(target) = self.wr.opcode
            && self.wr.sg_list.byte_len() == 0
        {
            (self.wr.opcode, self.stand_in) = (WrOpcode::RdmaRead(target), Some(StandIn::Read));
        }
    }
}

/// The requests that `ibv_wr_*` calls have built since `ibv_wr_start`.
#[derive(Default)]
pub(crate) struct Draft {
    pub requests: Vec<Request>,
    /// The first thing that went wrong, which `ibv_wr_complete` reports.
    pub refusal: Option<Refusal>,
}
