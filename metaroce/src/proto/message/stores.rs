//! What all the tags of a device share, and what each knows about its queue pair.

use std::collections::{BTreeSet, VecDeque};

use super::cq::{CompletionQueues, CqId};
use super::srq::SharedQueues;
use crate::proto::event::Events;
use crate::proto::memory::{Discards, Party, Regions};
use crate::proto::{Access, Error, PdId, SgList, TagAttr, Wc, WcOpcode, WcStatus, limits};
use crate::wire::{Key, Mtu, QpNum, Tag};

/// Whose a work queue is, and where it reports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub qp: QpNum,
    pub tag: Tag,
    pub pd: PdId,
    /// `None` while the queue's work is being dropped, which reports no completions.
    pub cq: Option<CqId>,
    pub depth: usize,
    pub ordered: bool,
    /// See [`TagAttr::refuse_alone`].
    pub refuses_alone: bool,
}

impl Owner {
    pub(crate) fn party(&self) -> Party {
        Party { pd: self.pd, qp: self.qp }
    }

    #[inline]
    pub(crate) fn completion(
        &self,
        wr_id: u64,
        status: WcStatus,
        opcode: WcOpcode,
        sg_list: SgList,
    ) -> Wc {
        Wc {
            wr_id,
            status,
            opcode,
            byte_len: 0,
            imm_data: None,
            invalidated_rkey: None,
            atomic_value: None,
            qp_num: self.qp,
            src_qp: None,
            over_ipv6: false,
            tag: self.tag,
            sg_list,
        }
    }
}

/// The queue-pair-wide settings that messages depend on (table 10.1).
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub mtu: Mtu,
    pub access: Access,
    /// Whether our plain sends end with Send Last.
    pub send_last: bool,
    /// Whether the peer's do, so that a full buffer does not mean that a send has ended.
    pub peer_sends_last: bool,
    /// See [`RtrAttr`](crate::proto::RtrAttr) for these four.
    pub peer_declares_padding: bool,
    pub ordered_writes: bool,
    pub infiniband_errors: bool,
    pub last_bytes_last: bool,
    pub max_rd_atomic: u16,
    pub max_responses: u16,
    /// How often a refused message is retried, if that is limited.
    pub rnr_retry: Option<u8>,
    pub exponential_rnr: bool,
}

#[derive(Debug)]
pub(crate) struct Stores {
    pub regions: Regions,
    pub cqs: CompletionQueues,
    pub srqs: SharedQueues,
    pub events: Events,
    pub discards: Discards,
    /// The tags that refused a message because of a lease on this region.
    pub lease_waiters: BTreeSet<(Key, QpNum, Tag)>,
    /// The tags that lost a completion and have not been dealt with.
    pub overflowed: VecDeque<(QpNum, Tag)>,
}

impl Stores {
    pub(crate) fn new(secret: u128) -> Self {
        Self {
            regions: Regions::new(secret),
            cqs: CompletionQueues::default(),
            srqs: SharedQueues::default(),
            events: Events::default(),
            discards: Discards::default(),
            lease_waiters: BTreeSet::new(),
            overflowed: VecDeque::new(),
        }
    }

    /// Checks the depths of new work queues, and that the queues that they name exist.
    pub(crate) fn check_queues(&mut self, attr: &TagAttr) -> Result<(), Error> {
        limits::check("send requests in a queue", attr.max_send_wr, limits::MAX_QUEUE_DEPTH)?;
        limits::check("receives in a queue", attr.max_recv_wr, limits::MAX_QUEUE_DEPTH)?;
        if !self.cqs.contains(attr.send_cq) || !self.cqs.contains(attr.recv_cq) {
            return Err(Error::NotFound("completion queue"));
        }
        if let Some(srq) = attr.srq {
            self.srqs.get_mut(srq).ok_or(Error::NotFound("shared receive queue"))?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn complete(&mut self, owner: &Owner, wc: Wc) {
        let Some(cq) = owner.cq else { return self.discards.buffers(wc.sg_list) };
        if self.cqs.push(cq, wc, &mut self.events, &mut self.discards).is_err()
            && self.overflowed.back() != Some(&(owner.qp, owner.tag))
        {
            self.overflowed.push_back((owner.qp, owner.tag));
        }
    }

    /// Gives `cq` a completion that belongs to no queue pair.
    pub(crate) fn announce(&mut self, cq: CqId, wr_id: u64) {
        let (qp, tag, pd, cq) = (QpNum(0), Tag(0), PdId(0), Some(cq));
        let nobody = Owner { qp, tag, pd, cq, depth: 0, ordered: false, refuses_alone: false };
        let wc = nobody.completion(wr_id, WcStatus::Success, WcOpcode::Send, SgList::default());
        self.complete(&nobody, wc);
    }

    pub(crate) fn wait_for_lease(&mut self, key: Key, owner: &Owner) {
        self.lease_waiters.insert((key, owner.qp, owner.tag));
    }
}
