//! One `ibv_qp`: its making, and the posting of work to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use metaroce_verbs::limits::{MAX_QUEUE_DEPTH, MAX_SGE};
use metaroce_verbs::{QpCap, QpInitAttr, RecvWr, SendWr, SgList, UdTarget, WrOpcode};
use parking_lot::Mutex;

use super::pair::Pair;
use super::request::{Draft, Request};
use super::transport::Transport;
use crate::abi::*;
use crate::batch::Batch;
use crate::error::{Refusal, Result, at_most, only_bits, require};
use crate::objects::ah::Ah;
use crate::objects::codes::{split_number, tagged_number};
use crate::objects::cq::Cq;
use crate::objects::events::Subject;
use crate::objects::handle::{Object, Visible};
use crate::objects::ledger::{Ledger, Slot, Slots};
use crate::objects::limits::MAX_INLINE;
use crate::objects::pd::Pd;
use crate::objects::srq::Srq;

/// Inline data up to this size needs no allocation, so every queue pair may send that much.
const MIN_INLINE: u32 = 64;
/// The `IBV_QP_EX_WITH_*` bits from writes to sends with invalidate.
const SEND_OPS: u64 = (1 << (IBV_WR_SEND_WITH_INV + 1)) - 1;
/// Those that a datagram queue pair has.
const UD_SEND_OPS: u64 = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM;

/// What a program asks of a new queue pair or tag.
pub(crate) struct Plan {
    pub init: ibv_qp_init_attr,
    pub pd: Option<Arc<Pd>>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    /// The queue pair to add a tag to, with that tag.
    pub source_qpn: Option<u32>,
    /// The operations that it will build with `ibv_wr_*`.
    pub send_ops: Option<u64>,
}

#[repr(C)]
pub(crate) struct Qp {
    c: Visible<ibv_qp_ex>,
    inner: Transport,
    /// After `inner`, so that it is dropped once nothing more can complete.
    _purge: Purge,
    pub subject: Arc<Subject>,
    pub cap: ibv_qp_cap,
    pair: Arc<Pair>,
    ledger: Arc<Ledger>,
    staged: Mutex<Staged>,
    sq_sig_all: bool,
    /// The `ibv_wr_*` interface, if it was asked for.
    draft: Option<Batch<Draft>>,
    cqs: [Arc<Cq>; 2],
}

/// The requests that have a slot and are about to be posted together. It is empty between calls,
/// and kept so that posting allocates nothing.
#[derive(Default)]
struct Staged {
    batch: Vec<SendWr>,
    /// On a datagram queue pair, whom each of those is for.
    targets: Vec<UdTarget>,
}

/// Takes a tag's completions out of their queues as it is dropped.
struct Purge(Arc<Ledger>);

impl Drop for Purge {
    fn drop(&mut self) {
        self.0.clear();
    }
}

// SAFETY: it is `repr(C)` and starts with an `ibv_qp_ex`, which starts with an `ibv_qp`.
unsafe impl Object for Qp {
    type C = ibv_qp;

    fn is_inherited(&self) -> bool {
        self.pair.pd.is_inherited()
    }

    fn retire(&self) {
        let ((num, tag), events) = (self.ledger.name, &self.pair.pd.context.events);
        self.cqs.iter().for_each(|cq| cq.detach(&self.ledger));
        events.forget_qp(num, tag);
        events.withdraw(&self.subject);
    }
}

/// The capacities that a queue pair gets when it asks for `asked`.
fn grant(asked: ibv_qp_cap, has_srq: bool) -> Result<ibv_qp_cap> {
    let cap = if has_srq { ibv_qp_cap { max_recv_wr: 0, max_recv_sge: 0, ..asked } } else { asked };
    at_most("max_send_wr", cap.max_send_wr, MAX_QUEUE_DEPTH)?;
    at_most("max_recv_wr", cap.max_recv_wr, MAX_QUEUE_DEPTH)?;
    at_most("max_send_sge", cap.max_send_sge, MAX_SGE)?;
    at_most("max_recv_sge", cap.max_recv_sge, MAX_SGE)?;
    at_most("max_inline_data", cap.max_inline_data, MAX_INLINE)?;
    Ok(ibv_qp_cap {
        max_send_sge: cap.max_send_sge.max(1),
        max_recv_sge: cap.max_recv_sge.max((!has_srq).into()),
        max_inline_data: cap.max_inline_data.max(MIN_INLINE),
        ..cap
    })
}

impl Qp {
    /// `operations` has the functions of `ibv_wr_*`.
    pub(crate) fn new(plan: Plan, operations: &ibv_qp_ex) -> Result<Arc<Self>> {
        let Plan { init, pd, send_cq, recv_cq, srq, source_qpn, send_ops } = plan;
        let is_ud = init.qp_type == IBV_QPT_UD && source_qpn.is_none();
        if !is_ud && ![IBV_QPT_RC, IBV_QPT_DRIVER].contains(&init.qp_type) {
            return Err(Refusal::unsupported(format_args!("`qp_type` {}", init.qp_type)));
        }
        let (has_srq, sq_sig_all) = (srq.is_some(), init.sq_sig_all != 0);
        let cap = grant(init.cap, has_srq)?;
        let supported = if is_ud { UD_SEND_OPS } else { SEND_OPS };
        only_bits("send_ops_flags", send_ops.unwrap_or(0), supported)?;
        let mut attr = QpInitAttr::new(&send_cq.inner, &recv_cq.inner);
        attr.srq = srq.as_ref().map(|srq| &srq.inner);
        attr.cap = QpCap { max_send_wr: cap.max_send_wr as _, max_recv_wr: cap.max_recv_wr as _ };
        attr.sq_sig_all = sq_sig_all;
        let (pair, inner) = match (source_qpn, pd) {
            (Some(source), pd) => Pair::extend(&send_cq.context, pd, split_number(source), &attr)?,
            (None, Some(pd)) => Pair::new(pd, init.qp_type, &attr)?,
            (None, None) => return Err(Refusal::invalid("`comp_mask` lacks a PD")),
        };
        let ((num, tag), cqs) = (inner.name(), [send_cq, recv_cq]);
        let ledger = Ledger::new(&cap, srq, (num, tag), cqs.each_ref().map(|cq| cq.inner.clone()));
        let ledger = Arc::new(ledger);
        pair.enrol(&inner, &ledger);
        cqs.iter().for_each(|cq| cq.attach(&ledger));
        let qp_base = ibv_qp {
            context: pair.pd.context.as_c(),
            qp_context: init.qp_context,
            pd: pair.pd.as_c(),
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            qp_num: tagged_number(num, tag),
            qp_type: init.qp_type,
            ..Default::default()
        };
        let qp = Arc::new_cyclic(|this| Self {
            c: Visible::new(ibv_qp_ex { qp_base, ..*operations }),
            inner,
            _purge: Purge(Arc::clone(&ledger)),
            subject: Subject::new(this),
            cap,
            pair,
            ledger,
            staged: Mutex::default(),
            sq_sig_all,
            draft: send_ops.map(|_| Batch::default()),
            cqs,
        });
        qp.pair.pd.context.events.watch_qp(num, tag, &qp.subject, has_srq);
        Ok(qp)
    }

    pub(crate) fn is_ud(&self) -> bool {
        self.inner.is_ud()
    }

    pub(crate) fn draft(&self) -> Result<&Batch<Draft>> {
        let absent = || Refusal::unsupported("`ibv_qp_ex` without `send_ops_flags`");
        self.draft.as_ref().ok_or_else(absent)
    }

    /// The state, which this also notes in the C structure.
    fn note_state(&self) -> u32 {
        let state = self.inner.state();
        // SAFETY: the field is aligned, we store to it only here, and the program only reads it.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.as_c()).state) }
            .store(state, Ordering::Relaxed);
        state
    }

    pub(crate) fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        if mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_ERR {
            // This is how a connection is closed. A NIC would by now have sent the acks that are
            // due and taken those that have come, so that no send is flushed that the peer has seen.
            self.ledger.catch_up();
        }
        self.pair.modify(&self.inner, attr, mask)?;
        self.note_state();
        Ok(())
    }

    /// Its attributes, and those that it was made with.
    pub(crate) fn query(&self) -> (ibv_qp_attr, ibv_qp_init_attr) {
        let (state, cap, sq_sig_all) = (self.note_state(), self.cap, self.sq_sig_all.into());
        // SAFETY: of these the program may change only `qp_context`, and not during a call.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *self.as_c() };
        (
            ibv_qp_attr { qp_state: state, cur_qp_state: state, cap, ..self.pair.attr() },
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        )
    }

    /// Says whom a datagram is for.
    pub(crate) fn address(&self, request: &mut Request, ah: &Ah, to: (u32, u32)) -> Result<()> {
        require!(self.is_ud(), "only a UD queue pair takes an address handle");
        request.to = Some(ah.target(to.0, to.1));
        if !Arc::ptr_eq(&ah.pd, &self.pair.pd) {
            request.fail(IBV_WC_LOC_QP_OP_ERR, "`ah` is of another protection domain");
        }
        Ok(())
    }

    /// Has a request fail if it is one that this queue pair cannot carry out.
    fn screen(&self, request: &mut Request) {
        use WrOpcode::{AtomicCmpAndSwp, AtomicFetchAndAdd, Send, SendWithImm};
        let (opcode, len) = (request.wr.opcode, request.wr.sg_list.byte_len());
        if self.is_ud() && !matches!(opcode, Send | SendWithImm(_)) {
            request.fail(IBV_WC_LOC_QP_OP_ERR, "a UD queue pair can only send");
        } else if len > self.pair.max_message() {
            request.fail(IBV_WC_LOC_LEN_ERR, "it is longer than a message can be with this MTU");
        } else if matches!(opcode, AtomicFetchAndAdd { .. } | AtomicCmpAndSwp { .. })
            && ![0, size_of::<u64>()].contains(&len)
        {
            request.fail(IBV_WC_LOC_LEN_ERR, "an atomic takes a buffer of 8 bytes");
        }
    }

    fn stage(&self, staged: &mut Staged, slots: &mut Slots, mut request: Request) -> Result<()> {
        require!(request.to.is_some() == self.is_ud(), "`ibv_wr_set_ud_addr` was not called");
        self.screen(&mut request);
        request.confirm_if_empty();
        let Request { mut wr, to, stand_in } = request;
        wr.wr_id = slots.take(Slot { wr_id: wr.wr_id, stand_in })?;
        staged.batch.push(wr);
        staged.targets.extend(to);
        Ok(())
    }

    /// Posts `requests` together. A refusal comes with the number that were posted, which are those
    /// before the refused one. With `all_or_none`, a refusal by this library posts none, though one
    /// by the engine may still come part-way.
    pub(crate) fn post_sends(
        &self,
        mut requests: impl Iterator<Item = Result<Request>>,
        all_or_none: bool,
    ) -> std::result::Result<(), (usize, Refusal)> {
        let (staged, slots) = (&mut *self.staged.lock(), &mut *self.ledger.sends.lock());
        let mut outcome = requests.try_for_each(|request| self.stage(staged, slots, request?));
        let count = staged.batch.len();
        if (outcome.is_ok() || !all_or_none)
            && let Err(refused) = self.inner.post_sends(&mut staged.batch, &staged.targets)
        {
            staged.batch.push(*refused.wr);
            outcome = Err(refused.error.into());
        }
        let unposted = staged.batch.drain(..).len();
        staged.targets.clear();
        slots.undo(unposted);
        outcome.map_err(|refusal| (count - unposted, refusal))
    }

    pub(crate) fn post_recv(&self, wr_id: u64, buffers: SgList) -> Result<()> {
        require!(self.ledger.srq.is_none(), "the queue pair takes its receives from `srq`");
        let mut slots = self.ledger.receives.lock();
        let request = RecvWr::new(slots.take(Slot { wr_id, stand_in: None })?, buffers);
        self.inner.post_recv(request).map_err(|refused| {
            slots.undo(1);
            refused.error.into()
        })
    }
}
