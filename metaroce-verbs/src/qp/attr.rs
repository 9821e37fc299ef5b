//! What a queue pair is created with.

use std::sync::Arc;

use metaroce::proto::TagAttr;

use crate::{Context, Cq, Result, Srq, VerbError};

/// How many requests may be outstanding. Queues take memory only as they fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpCap {
    /// On the send queue.
    pub max_send_wr: usize,
    /// On the receive queue.
    pub max_recv_wr: usize,
}

impl Default for QpCap {
    fn default() -> Self {
        Self { max_send_wr: 1024, max_recv_wr: 1024 }
    }
}

/// The queues of a new queue pair or tag.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// let mut attr = QpInitAttr::new(&cq, &cq);
/// attr.cap.max_recv_wr = 1;
/// let qp = pd.create_qp(&attr)?;
/// qp.modify_to_init(Access::empty())?;
///
/// qp.post_recv(RecvWr::empty(1))?;
/// let refused = qp.post_recv(RecvWr::empty(2)).unwrap_err();
/// assert_eq!((refused.error, refused.wr.wr_id), (VerbError::QueueFull, 2));
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QpInitAttr<'a> {
    /// Where send requests complete.
    pub send_cq: &'a Cq,
    /// Where receives complete. It may be the same queue.
    pub recv_cq: &'a Cq,
    /// The shared queue to take receives from, instead of a queue of its own.
    pub srq: Option<&'a Srq>,
    /// The depths of its own queues.
    pub cap: QpCap,
    /// Whether every send request is signalled, whatever its flags.
    pub sq_sig_all: bool,
    /// Whether send requests may complete out of order.
    pub unordered_send: bool,
    /// Whether inbound messages may execute and complete out of order.
    pub unordered_recv: bool,
    /// See [`TagAttr::refuse_alone`].
    pub(crate) refuse_alone: bool,
}

impl<'a> QpInitAttr<'a> {
    /// Ordered queues of the default depth.
    pub fn new(send_cq: &'a Cq, recv_cq: &'a Cq) -> Self {
        Self {
            send_cq,
            recv_cq,
            srq: None,
            cap: QpCap::default(),
            sq_sig_all: false,
            unordered_send: false,
            unordered_recv: false,
            refuse_alone: false,
        }
    }

    pub(crate) fn for_engine(&self, context: &Context) -> Result<TagAttr> {
        let mut owners = [self.send_cq.context(), self.recv_cq.context()]
            .into_iter()
            .chain(self.srq.map(Srq::context));
        if !owners.all(|owner| Arc::ptr_eq(&owner.device, &context.device)) {
            return Err(
                VerbError::Invalid("a queue pair's queues must belong to its own device").into()
            );
        }
        let mut attr = TagAttr::new(self.send_cq.id(), self.recv_cq.id());
        attr.srq = self.srq.map(Srq::id);
        (attr.max_send_wr, attr.max_recv_wr) = (self.cap.max_send_wr, self.cap.max_recv_wr);
        (attr.sq_sig_all, attr.refuse_alone) = (self.sq_sig_all, self.refuse_alone);
        (attr.unordered_send, attr.unordered_recv) = (self.unordered_send, self.unordered_recv);
        Ok(attr)
    }
}
