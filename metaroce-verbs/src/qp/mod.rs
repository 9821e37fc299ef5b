//! Queue pairs and their tags.

mod attr;
mod post;
mod state;

use std::collections::BTreeSet;
use std::sync::Arc;

use metaroce::proto::{Engine, Time};
use parking_lot::Mutex;

pub use self::attr::{QpCap, QpInitAttr};
pub(crate) use self::post::post_all;
use crate::congestion::Controller;
use crate::stats::QpStats;
use crate::{Cq, Pd, Psn, QpNum, QpState, Result, Srq, Tag};

/// A reliable, connected queue pair, or one more tag of one.
///
/// Dropping it destroys it, and drops its outstanding work without completions. To get those
/// buffers back, call [`modify_to_err`](Self::modify_to_err) first.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// qp.modify_to_init(Access::REMOTE_WRITE)?;
/// qp.post_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
///
/// qp.modify_to_err()?;
/// let wc = cq.wait();
/// assert_eq!((wc.status, wc.sg_list.byte_len()), (WcStatus::WrFlushErr, 64));
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Debug)]
pub struct Qp {
    pd: Pd,
    num: QpNum,
    tag: Tag,
    shared: Arc<Mutex<Shared>>,
    send_cq: Cq,
    recv_cq: Cq,
    srq: Option<Srq>,
}

/// What the tags of one queue pair have in common.
#[derive(Debug)]
struct Shared {
    psn: Psn,
    tags: BTreeSet<Tag>,
}

/// Random, so that the packets of an earlier connection match no message of this one. Verbs has
/// room for 24 bits, and any number works.
fn fresh_psn() -> Psn {
    Psn(getrandom::u32().unwrap_or_default() & 0x00ff_ffff)
}

impl Qp {
    pub(crate) fn new(pd: &Pd, attr: &QpInitAttr<'_>) -> Result<Self> {
        let queues = attr.for_engine(&pd.context)?;
        let num = pd.context.device.with(|engine, _| engine.create_qp(pd.id, queues))?;
        let shared = Shared { psn: fresh_psn(), tags: BTreeSet::new() };
        Ok(Self::handle(pd, num, Tag(0), Arc::new(Mutex::new(shared)), attr))
    }

    fn handle(
        pd: &Pd,
        num: QpNum,
        tag: Tag,
        shared: Arc<Mutex<Shared>>,
        attr: &QpInitAttr<'_>,
    ) -> Self {
        let qp = Self {
            pd: pd.clone(),
            num,
            tag,
            shared,
            send_cq: attr.send_cq.clone(),
            recv_cq: attr.recv_cq.clone(),
            srq: attr.srq.cloned(),
        };
        qp.shared.lock().tags.insert(tag);
        qp
    }

    fn with<R>(&self, call: impl FnOnce(&mut Engine, Time) -> R) -> R {
        self.pd.context.device.with(call)
    }

    /// Adds a tag: queues of its own, ordered and failing apart from the others, on the same
    /// flows. Both ends add the same tags, while in RESET. The queue pair lasts as long as any
    /// of its tags, and a change of state through one moves them all.
    ///
    /// ```
    /// # use metaroce_verbs::*;
    /// # let context = Context::loopback()?;
    /// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
    /// let attr = QpInitAttr::new(&cq, &cq);
    /// let bulk = pd.create_qp(&attr)?;
    /// let urgent = bulk.create_tag(Tag(1), &attr)?;
    /// bulk.handshake(&bulk.endpoint(), Mtu::Mtu4096)?;
    ///
    /// // The first has no receive, which holds up only its own tag.
    /// bulk.post_send(SendWr::send(1, b"later"))?;
    /// urgent.post_recv(RecvWr::new(2, BytesMut::zeroed(64)))?;
    /// urgent.post_send(SendWr::send(3, b"now").unsignaled())?;
    /// assert_eq!(cq.wait().ok()?.tag, Tag(1));
    /// # Ok::<(), metaroce_verbs::Error>(())
    /// ```
    pub fn create_tag(&self, tag: Tag, attr: &QpInitAttr<'_>) -> Result<Self> {
        let queues = attr.for_engine(&self.pd.context)?;
        self.with(|engine, _| engine.create_tag(self.num, tag, queues))?;
        Ok(Self::handle(&self.pd, self.num, tag, Arc::clone(&self.shared), attr))
    }

    /// Its number, which all its tags share.
    pub fn qp_num(&self) -> QpNum {
        self.num
    }

    /// Its tag: zero unless it came from [`create_tag`](Self::create_tag).
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// All the tags of its queue pair, lowest first.
    pub(crate) fn tags(&self) -> Vec<Tag> {
        self.shared.lock().tags.iter().copied().collect()
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// Where its send requests complete.
    pub fn send_cq(&self) -> &Cq {
        &self.send_cq
    }

    /// Where its receives complete.
    pub fn recv_cq(&self) -> &Cq {
        &self.recv_cq
    }

    /// The shared queue that it takes receives from, if any.
    pub fn srq(&self) -> Option<&Srq> {
        self.srq.as_ref()
    }

    /// Its state, or ERROR if this tag alone has failed.
    #[doc(alias = "ibv_query_qp")]
    pub fn state(&self) -> QpState {
        self.with(|engine, _| engine.qp_state(self.num, self.tag)).unwrap_or(QpState::Error)
    }

    /// Its counters, windows, flows and port pairs. After
    /// [`Context::shut_down`](crate::Context::shut_down) they are empty, and the state is ERROR.
    pub fn stats(&self) -> QpStats {
        self.with(|engine, _| engine.qp_stats(self.num)).unwrap_or_else(QpStats::destroyed)
    }

    /// Puts `controller` in charge of the windows, instead of the profile's algorithm.
    pub fn set_controller(&self, controller: impl Controller + 'static) -> Result<()> {
        Ok(self.with(|engine, _| engine.set_controller(self.num, Box::new(controller)))?)
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.shared.lock().tags.remove(&self.tag);
        self.with(|engine, now| engine.destroy_qp(now, self.num, self.tag));
    }
}
