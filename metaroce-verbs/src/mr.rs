//! Memory regions.

use std::any::Any;
use std::ops::{Bound, Range, RangeBounds};
use std::time::Duration;

use metaroce::proto::{Engine, LocalCopy, Notification, OwnedMemory};

use crate::context::deadline;
use crate::{
    Access, BytesMut, Context, Key, Lease, Memory, Pd, RemoteAddr, Result, Sge, SharedLease,
    VerbError,
};

/// A memory region: bytes that peers may reach with its key.
///
/// Since a peer may write at any time, the bytes cannot simply be borrowed. Copy them with
/// [`read`](Self::read) and [`write`](Self::write), take a [`lease`](Self::lease), or name them
/// in a work request with [`sge`](Self::sge). Offsets count from the region's first byte.
///
/// Dropping it deregisters it. From then on nothing touches the memory, and work that still
/// needs it fails. [`retire`](Self::retire) lets that work end first.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
/// // `qp` is connected to itself, and completes on `cq`.
/// let mr = pd.reg_mr(BytesMut::zeroed(4096), Access::all())?;
/// mr.write(8, &40_u64.to_ne_bytes())?;
/// qp.post_send(SendWr::fetch_add(1, mr.remote().offset(8), 2))?;
/// assert_eq!(cq.wait().ok()?.atomic_value, Some(40));
/// assert_eq!(*mr.try_lease(8..16)?, 42_u64.to_ne_bytes());
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Debug)]
pub struct Mr {
    pub(crate) context: Context,
    key: Key,
    addr: u64,
    len: usize,
}

impl Mr {
    pub(crate) fn new(
        pd: &Pd,
        addr: u64,
        memory: Box<dyn Memory>,
        access: Access,
    ) -> Result<Self, VerbError> {
        let len = memory.size();
        let key = pd.context.device.with(|engine, _| engine.reg_mr(pd.id, addr, memory, access))?;
        Ok(Self { context: pd.context.clone(), key, addr, len })
    }

    /// Takes over the memory and the rights of `new` but keeps its own keys, as with
    /// `ibv_rereg_mr`. Its former memory is dropped.
    #[doc(hidden)] // For the C library.
    pub fn replace(&mut self, new: Self) -> Result<()> {
        if !std::sync::Arc::ptr_eq(&self.context.device, &new.context.device) {
            return Err(VerbError::Invalid("the two regions belong to different devices").into());
        }
        self.context.device.with(|engine, _| engine.replace_mr(self.key, new.key))?;
        (self.addr, self.len) = (new.addr, new.len);
        Ok(())
    }

    /// The key for local scatter/gather entries.
    pub fn lkey(&self) -> Key {
        self.key
    }

    /// The key for peers. Keys are random, so that a peer cannot guess another region's.
    pub fn rkey(&self) -> Key {
        self.key
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr { addr: self.addr, rkey: self.key }
    }

    /// Part of the region as a local operand. A request whose part lies outside the region
    /// completes with [`LocProtErr`](crate::WcStatus::LocProtErr).
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        let (addr, length) = self.part(range);
        Sge::Region { lkey: self.key, addr, length }
    }

    /// The address and the length of `range`.
    pub(crate) fn part(&self, range: impl RangeBounds<usize>) -> (u64, usize) {
        let range = self.resolve(range);
        (self.addr.saturating_add(range.start as u64), span(&range))
    }

    /// Whether any window is bound to it.
    #[doc(hidden)] // For the C library.
    pub fn has_windows(&self) -> bool {
        self.context.device.with(|engine, _| engine.has_windows(self.key))
    }

    /// Copies bytes out, from `offset` on. A write that is under way may show in part.
    ///
    /// A long copy is made in steps, between which the device goes on with its other work.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.copy(LocalCopy::read(self.key, offset, out))
    }

    /// Copies bytes in, from `offset` on, in the manner of [`read`](Self::read).
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy(LocalCopy::write(self.key, offset, bytes))
    }

    fn copy(&self, mut copy: LocalCopy<'_>) -> Result<()> {
        Ok(self.context.device.in_steps(|engine| engine.copy_step(&mut copy))?)
    }

    /// Borrows a range without copying it, unless a message or a posted request is using it.
    ///
    /// While the lease lasts, messages for the range wait as they would for a receive, and the
    /// rest of the region goes on receiving.
    pub fn try_lease(&self, range: impl RangeBounds<usize>) -> Result<Lease<'_>> {
        let range = self.resolve(range);
        let loan = self
            .context
            .device
            .with(|engine, _| engine.lease(self.key, range.start, span(&range)))?;
        Ok(Lease::new(self, loan))
    }

    /// Like [`try_lease`](Self::try_lease), but waits up to `timeout` for the messages and requests
    /// that are using the range. It does not wait for another lease.
    pub fn lease(&self, range: impl RangeBounds<usize>, timeout: Duration) -> Result<Lease<'_>> {
        let range = self.resolve(range);
        let outcome =
            self.context.device.wait(Notification::RangeFree, deadline(timeout), |engine| {
                Some(engine.lease(self.key, range.start, span(&range)))
                    .filter(|outcome| !matches!(outcome, Err(VerbError::Busy)))
            });
        Ok(Lease::new(self, outcome.unwrap_or(Err(VerbError::Busy))?))
    }

    /// Like [`try_lease`](Self::try_lease), but awaits the end of the messages, requests and other
    /// leases that are using the range. Dropping the future leaves nothing behind.
    pub async fn lease_async(&self, range: impl RangeBounds<usize>) -> Result<Lease<'_>> {
        Ok(Lease::new(self, self.await_loan(self.resolve(range), Engine::lease).await?))
    }

    /// Borrows a range for reading, without copying it, once nothing else is using it.
    ///
    /// Any number of readers may hold it or parts of it, and peers go on reading it. Writes to it
    /// wait as they do for a [`Lease`].
    ///
    /// ```
    /// # use metaroce_verbs::*;
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// let mr = Context::loopback()?.alloc_pd().reg_mr(BytesMut::from("hello"), Access::all())?;
    /// let (all, part) = (mr.share(..).await?, mr.share(1..3).await?);
    /// assert_eq!((&*all, &*part), (&b"hello"[..], &b"el"[..]));
    /// assert!(mr.write(0, b"j").is_err());
    /// # Ok::<(), metaroce_verbs::Error>(()) }).unwrap();
    /// ```
    pub async fn share(&self, range: impl RangeBounds<usize>) -> Result<SharedLease<'_>> {
        Ok(SharedLease::new(self, self.await_loan(self.resolve(range), Engine::share).await?))
    }

    async fn await_loan<L>(
        &self,
        range: Range<usize>,
        lend: fn(&mut Engine, Key, usize, usize) -> Result<L, VerbError>,
    ) -> Result<L, VerbError> {
        let attempt = |engine: &mut Engine| {
            Some(lend(engine, self.key, range.start, span(&range)))
                .filter(|outcome| !matches!(outcome, Err(VerbError::Busy | VerbError::Leased)))
        };
        self.context.device.wait_async(Notification::RangeFree, attempt).await
    }

    /// Refuses peers' new requests, awaits the end of those under way and of our own that name the
    /// region, and then does as [`dereg_mr`](Self::dereg_mr). Dropping the future drops the region.
    pub async fn retire(self) -> Option<BytesMut> {
        let is_unused = |engine: &mut Engine| engine.retire_mr(self.key).then_some(());
        self.context.device.wait_async(Notification::RangeFree, is_unused).await;
        self.dereg_mr()
    }

    /// Deregisters the region, and gives back the buffer if [`Pd::reg_mr`] made it.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn dereg_mr(self) -> Option<BytesMut> {
        let memory: Box<dyn Any> = self.take_memory()?;
        memory.downcast::<OwnedMemory>().ok()?.into_inner()
    }

    fn take_memory(&self) -> Option<Box<dyn Memory>> {
        self.context.device.with(|engine, _| engine.dereg_mr(self.key))
    }

    fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        start..end
    }
}

/// The length of `range`. One that runs backwards is made too long for any region.
fn span(range: &Range<usize>) -> usize {
    range.end.checked_sub(range.start).unwrap_or(usize::MAX)
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.take_memory();
    }
}
