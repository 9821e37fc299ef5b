//! Shared receive queues.

use std::sync::Arc;

use metaroce_verbs::limits::{MAX_QUEUE_DEPTH, MAX_SGE};
use metaroce_verbs::{self as verbs, RecvWr, SgList};
use parking_lot::Mutex;

use super::events::Subject;
use super::handle::{Object, Visible};
use super::limits::Quota;
use super::pd::Pd;
use crate::abi::*;
use crate::error::{Result, at_most, only_bits, require};

#[repr(C)]
pub(crate) struct Srq {
    c: Visible<ibv_srq>,
    pub inner: verbs::Srq,
    pub subject: Arc<Subject>,
    attr: Mutex<ibv_srq_attr>,
    pd: Arc<Pd>,
    _place: Quota,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_srq`.
unsafe impl Object for Srq {
    type C = ibv_srq;

    fn is_inherited(&self) -> bool {
        self.pd.is_inherited()
    }

    fn retire(&self) {
        self.pd.context.events.withdraw(&self.subject);
    }
}

impl Srq {
    pub(crate) fn new(pd: Arc<Pd>, init: &ibv_srq_init_attr) -> Result<Arc<Self>> {
        require!(init.attr.max_wr > 0, "`max_wr` is zero");
        at_most("max_sge", init.attr.max_sge, MAX_SGE)?;
        let inner = pd.inner.create_srq(at_most("max_wr", init.attr.max_wr, MAX_QUEUE_DEPTH)?)?;
        let c = Visible::new(ibv_srq {
            context: pd.context.as_c(),
            srq_context: init.srq_context,
            pd: pd.as_c(),
            ..Default::default()
        });
        let attr = Mutex::new(ibv_srq_attr { srq_limit: 0, ..init.attr });
        let _place = pd.context.quotas.srqs.take("shared receive queues")?;
        Ok(Arc::new_cyclic(|this| Self { c, inner, subject: Subject::new(this), attr, pd, _place }))
    }

    pub(crate) fn attr(&self) -> ibv_srq_attr {
        *self.attr.lock()
    }

    pub(crate) fn modify(&self, attr: &ibv_srq_attr, mask: u32) -> Result<()> {
        only_bits("srq_attr_mask", mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)?;
        let current = &mut *self.attr.lock();
        let max_wr = if mask & IBV_SRQ_MAX_WR == 0 { current.max_wr } else { attr.max_wr };
        let srq_limit = if mask & IBV_SRQ_LIMIT == 0 { current.srq_limit } else { attr.srq_limit };
        require!(max_wr > 0, "`max_wr` is zero");
        at_most("srq_limit", srq_limit, max_wr as usize)?;
        self.inner.resize(max_wr as usize)?;
        (current.max_wr, current.srq_limit) = (max_wr, srq_limit);
        Ok(())
    }

    pub(crate) fn post(&self, wr_id: u64, buffers: SgList) -> Result<()> {
        self.inner
            .post_srq_recv(RecvWr::new(wr_id, buffers))
            .map_err(|refused| refused.error.into())
    }

    /// Notes that the completion of one of its receives was polled.
    pub(crate) fn on_polled(&self) {
        let limit = &mut self.attr.lock().srq_limit;
        if *limit > 0 && self.inner.available() < *limit as usize {
            *limit = 0;
            self.pd.context.events.raise(IBV_EVENT_SRQ_LIMIT_REACHED, &self.subject);
        }
    }
}
