//! Memory windows.

use std::ops::RangeBounds;

use crate::{
    Access, Context, Key, Mr, MwBind, MwType, Pd, RemoteAddr, Result, SendWr, SgList, WrOpcode,
};

/// A memory window: a key that grants peers part of a region, for a while.
///
/// Binding one is a work request, so it is ordered with the send that tells the peer, and costs
/// far less than registering a region. That is how a server grants a range for one request.
/// Dropping it ends its grant, as does dropping the region.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
/// // `qp` is connected to itself. The region itself gives peers no right.
/// let mr = pd.reg_mr(BytesMut::zeroed(4096), Access::LOCAL_WRITE)?;
/// let mut mw = pd.alloc_mw(MwType::Two)?;
/// let (bind, granted) = mw.bind(1, &mr, 100..105, Access::REMOTE_WRITE);
/// qp.post_send(bind.unsignaled())?;
///
/// qp.post_send(SendWr::write(2, b"hello", granted))?;
/// cq.wait().ok()?;
/// assert_eq!(*mr.try_lease(100..105)?, *b"hello");
///
/// // The peer could do the same with `SendWr::send_with_inv`.
/// qp.post_send(SendWr::local_inv(3, granted.rkey).unsignaled())?;
/// qp.post_send(SendWr::write(4, b"again", granted))?;
/// assert!(cq.wait().ok().is_err());
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Debug)]
pub struct Mw {
    context: Context,
    key: Key,
}

impl Pd {
    /// A memory window, which grants nothing until it is bound.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_mw(&self, kind: MwType) -> Result<Mw> {
        let key = self.context.device.with(|engine, _| engine.alloc_mw(self.id, kind))?;
        Ok(Mw { context: self.context.clone(), key })
    }
}

impl Mw {
    /// The key of its latest [`bind`](Self::bind).
    pub fn rkey(&self) -> Key {
        self.key
    }

    /// The request that grants `range` of `mr`, and what a peer needs to reach its first byte,
    /// whose address is zero. One that is not allowed completes with
    /// [`MwBindErr`](crate::WcStatus::MwBindErr).
    ///
    /// Each bind has the next of the window's 256 keys. So a former key stops working, but its
    /// holder can guess the new one: a window of [`MwType::Two`] keeps other peers out.
    #[doc(alias = "ibv_bind_mw")]
    #[must_use = "nothing is granted until the request is posted"]
    pub fn bind(
        &mut self,
        wr_id: u64,
        mr: &Mr,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> (SendWr, RemoteAddr) {
        self.key = Key(self.key.0 & !0xff | self.key.0.wrapping_add(1) & 0xff);
        let (addr, len) = mr.part(range);
        let mut grant = MwBind::new(self.key, mr.lkey(), addr, len, access);
        grant.zero_based = true;
        let wr = SendWr::new(wr_id, WrOpcode::BindMw(grant), SgList::new());
        (wr, RemoteAddr { addr: 0, rkey: self.key })
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        self.context.device.with(|engine, _| engine.dealloc_mw(self.key));
    }
}
