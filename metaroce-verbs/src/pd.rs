//! Protection domains.

use metaroce::proto::{FrozenMemory, OwnedMemory, PdId};

use crate::{Access, Bytes, BytesMut, Context, Memory, Mr, Qp, QpInitAttr, Result, Srq, VerbError};

/// A protection domain. The peer of a queue pair reaches only the regions of that pair's domain.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
/// // `qp` is connected to itself, and is not of this domain.
/// let foreign = context.alloc_pd().reg_mr(BytesMut::zeroed(8), Access::all())?;
/// qp.post_send(SendWr::write(1, b"hello", foreign.remote()))?;
/// assert!(cq.wait().ok().is_err());
/// assert_eq!(*foreign.try_lease(..)?, [0; 8]);
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pd {
    pub(crate) context: Context,
    pub(crate) id: PdId,
}

impl Pd {
    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes the bytes of `buffer` a memory region, whose addresses start at zero.
    #[doc(alias = "ibv_reg_mr")]
    pub fn reg_mr(&self, buffer: BytesMut, access: Access) -> Result<Mr> {
        self.reg_memory(0, Box::new(OwnedMemory::new(buffer)), access)
    }

    /// Lets peers read `bytes`, which are neither copied nor ever changed.
    ///
    /// The region's addresses start at a random one. So a key that outlives it reaches no later
    /// region that happens to get the same key, and a peer has to guess both.
    pub fn reg_bytes(&self, bytes: impl Into<Bytes>) -> Result<Mr> {
        Ok(self.register_bytes(bytes.into())?)
    }

    pub(crate) fn register_bytes(&self, bytes: Bytes) -> Result<Mr, VerbError> {
        let addr = getrandom::u64().unwrap_or_default() >> 1;
        Mr::new(self, addr, Box::new(FrozenMemory(bytes)), Access::REMOTE_READ)
    }

    /// Makes any other [`Memory`] a region, whose addresses start at `addr`. It cannot be leased.
    ///
    /// ```
    /// # use metaroce_verbs::*;
    /// # let context = Context::loopback()?;
    /// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
    /// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
    /// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
    /// // Reads as its own offsets, and ignores writes.
    /// #[derive(Debug)]
    /// struct Ruler;
    ///
    /// impl Memory for Ruler {
    ///     fn size(&self) -> usize {
    ///         256
    ///     }
    ///     fn read(&self, offset: usize, out: &mut [u8]) {
    ///         out.iter_mut().zip(offset..).for_each(|(byte, at)| *byte = at as u8);
    ///     }
    ///     fn write(&mut self, _offset: usize, _bytes: &[u8]) {}
    /// }
    ///
    /// let mr = pd.reg_memory(0x1000, Box::new(Ruler), Access::REMOTE_READ)?;
    /// qp.post_send(SendWr::read(1, BytesMut::zeroed(3), mr.remote().offset(7)))?;
    /// assert_eq!(cq.wait().ok()?.data(), Some(&[7, 8, 9][..]));
    /// # Ok::<(), metaroce_verbs::Error>(())
    /// ```
    pub fn reg_memory(&self, addr: u64, memory: Box<dyn Memory>, access: Access) -> Result<Mr> {
        Ok(Mr::new(self, addr, memory, access)?)
    }

    /// A queue pair in state RESET.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(&self, attr: &QpInitAttr<'_>) -> Result<Qp> {
        Qp::new(self, attr)
    }

    /// A shared receive queue with room for `max_wr` receives.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&self, max_wr: usize) -> Result<Srq> {
        Srq::new(self, max_wr)
    }
}
