//! Shared receive queues.

use std::sync::Arc;

use metaroce::proto::SrqId;

use crate::{Context, Pd, PostError, RecvWr, Result};

/// A pool of receives for many queue pairs or tags of one protection domain.
///
/// A message takes the oldest receive when it arrives, and completes in its own tag's order on
/// that tag's completion queue. Clones refer to the same queue.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// let srq = pd.create_srq(64)?;
/// let mut attr = QpInitAttr::new(&cq, &cq);
/// attr.srq = Some(&srq);
/// let (a, b) = (pd.create_qp(&attr)?, pd.create_qp(&attr)?);
/// a.handshake(&b.endpoint(), Mtu::Mtu4096)?;
/// b.handshake(&a.endpoint(), Mtu::Mtu4096)?;
///
/// srq.post_srq_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
/// a.post_send(SendWr::send(2, b"hello").unsignaled())?;
/// assert_eq!(cq.wait().ok()?.qp_num, b.qp_num());
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Srq(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    context: Context,
    id: SrqId,
}

impl Srq {
    pub(crate) fn new(pd: &Pd, max_wr: usize) -> Result<Self> {
        let id = pd.context.device.with(|engine, _| engine.create_srq(pd.id, max_wr))?;
        Ok(Self(Arc::new(Handle { context: pd.context.clone(), id })))
    }

    pub(crate) fn id(&self) -> SrqId {
        self.0.id
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Gives it room for `max_wr` receives, if it holds no more than that.
    #[doc(alias = "ibv_modify_srq")]
    pub fn resize(&self, max_wr: usize) -> Result<()> {
        Ok(self.0.context.device.with(|engine, _| engine.resize_srq(self.0.id, max_wr))?)
    }

    /// How many receives are in the pool.
    #[doc(hidden)]
    pub fn available(&self) -> usize {
        self.0.context.device.with(|engine, _| engine.srq_len(self.0.id))
    }

    /// Adds a receive to the pool.
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_srq_recv(&self, wr: RecvWr) -> Result<(), PostError<RecvWr>> {
        self.0.context.device.with(|engine, _| engine.post_srq_recv(self.0.id, wr))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.context.device.with(|engine, _| engine.destroy_srq(self.id));
    }
}
