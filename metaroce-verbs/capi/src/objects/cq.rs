//! Completion queues.

use std::ffi::c_int;
use std::sync::Arc;

use metaroce_verbs::limits::MAX_CQ_DEPTH;
use metaroce_verbs::{self as verbs, QpNum, Tag};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::channel::{Channel, Notifier};
use super::context::Context;
use super::events::Subject;
use super::handle::{Object, Visible};
use super::ledger::Ledger;
use super::limits::Quota;
use crate::abi::*;
use crate::batch::Batch;
use crate::error::{Result, at_most};

#[repr(C)]
pub(crate) struct Cq {
    c: Visible<ibv_cq_ex>,
    pub inner: verbs::Cq,
    pub subject: Arc<Subject>,
    notifier: Option<Notifier>,
    poller: Mutex<Poller>,
    /// The completion that the extended interface is at.
    pub current: Batch<ibv_wc>,
    pub context: Arc<Context>,
    _place: Quota,
}

#[derive(Default)]
struct Poller {
    /// The tags that complete here.
    ledgers: FxHashMap<(QpNum, Tag), Arc<Ledger>>,
    /// Kept so that polling allocates nothing.
    batch: Vec<verbs::Wc>,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_cq_ex`, which starts with an `ibv_cq`.
unsafe impl Object for Cq {
    type C = ibv_cq;

    fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }

    fn retire(&self) {
        self.notifier.iter().for_each(Notifier::withdraw);
        self.context.events.forget_cq(self.inner.id());
        self.context.events.withdraw(&self.subject);
    }
}

impl Cq {
    /// `c` is what the program will see, with the depth that it asks for.
    pub(crate) fn new(
        context: Arc<Context>,
        channel: Option<Arc<Channel>>,
        c: &ibv_cq_ex,
    ) -> Result<Arc<Self>> {
        let depth = at_most("cqe", c.base.cqe, MAX_CQ_DEPTH)?;
        let _place = context.quotas.cqs.take("completion queues")?;
        let inner = context.start()?.create_cq(depth)?;
        let cq = Arc::new_cyclic(|this| {
            let subject = Subject::new(this);
            Self {
                c: Visible::new(*c),
                notifier: channel.map(|channel| Notifier::new(channel, &subject)),
                inner,
                subject,
                poller: Mutex::default(),
                current: Default::default(),
                context,
                _place,
            }
        });
        cq.context.events.watch_cq(cq.inner.id(), &cq.subject);
        Ok(cq)
    }

    pub(crate) fn resize(&self, cqe: c_int) -> Result<()> {
        Ok(self.inner.resize_cq(at_most("cqe", cqe, MAX_CQ_DEPTH)?)?)
    }

    /// Asks for an event on its channel, if it has one, when the next completion comes.
    pub(crate) fn arm(&self) {
        self.notifier.iter().for_each(|notifier| notifier.arm(&self.inner));
    }

    pub(super) fn attach(&self, ledger: &Arc<Ledger>) {
        self.poller.lock().ledgers.insert(ledger.name, Arc::clone(ledger));
    }

    /// From now on the completions of this tag are dropped.
    pub(super) fn detach(&self, ledger: &Ledger) {
        self.poller.lock().ledgers.remove(&ledger.name);
    }

    /// Gives `emit` up to `most` completions, each with its index, and says how many.
    pub(crate) fn poll(&self, most: usize, mut emit: impl FnMut(usize, ibv_wc)) -> usize {
        let Poller { ledgers, batch } = &mut *self.poller.lock();
        let mut count = 0;
        // A whole batch may be of queue pairs that were since destroyed or reset.
        while count == 0 && self.inner.poll_cq(most, batch) > 0 {
            for wc in batch.drain(..) {
                let ledger = ledgers.get(&(wc.qp_num, wc.tag));
                if let Some(settled) = ledger.and_then(|ledger| ledger.settle(&wc)) {
                    emit(count, settled);
                    count += 1;
                }
            }
        }
        count
    }
}
