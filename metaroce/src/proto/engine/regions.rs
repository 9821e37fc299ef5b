//! The calls on memory regions, and on what the engine has finished with.

use super::Engine;
use crate::proto::{Access, Discard, Error, Loan, LocalCopy, Memory, MwType, PdId, SharedLoan};
use crate::wire::{Key, QpNum, Tag};

impl Engine {
    /// Registers `memory`, whose first byte gets the address `addr`.
    pub fn reg_mr(
        &mut self,
        pd: PdId,
        addr: u64,
        memory: Box<dyn Memory>,
        access: Access,
    ) -> Result<Key, Error> {
        let stores = &mut self.host.stores;
        stores.regions.register(pd, addr, memory, access, &mut stores.discards)
    }

    /// Takes a region's memory back. Work and messages that still need it fail.
    pub fn dereg_mr(&mut self, key: Key) -> Option<Box<dyn Memory>> {
        self.wake_lease_waiters(key);
        self.host.stores.regions.deregister(key)
    }

    /// Turns peers' new messages for a region away, and says whether nothing uses it any more.
    /// If something does, its end is announced as [`RangeFree`](super::Notification::RangeFree).
    #[doc(hidden)] // For the verbs.
    pub fn retire_mr(&mut self, key: Key) -> bool {
        self.host.stores.regions.retire(key)
    }

    /// Deregisters the region `old`, and gives its key to the region `new` instead of that one's own.
    /// A peer's read that is under way fails. Other work goes on in `new` if that allows it.
    #[doc(hidden)] // For the C library.
    pub fn replace_mr(&mut self, old: Key, new: Key) -> Result<(), Error> {
        let stores = &mut self.host.stores;
        stores.regions.replace(old, new).map(|former| stores.discards.other(former))
    }

    /// Makes a memory window, and gives its key. It grants nothing until it is bound.
    pub fn alloc_mw(&mut self, pd: PdId, kind: MwType) -> Result<Key, Error> {
        self.host.stores.regions.add_window(pd, kind)
    }

    /// Destroys the window that has, or has had, the key `rkey`.
    pub fn dealloc_mw(&mut self, rkey: Key) {
        self.host.stores.regions.windows.remove(rkey);
    }

    /// Whether any window is bound to a region.
    #[doc(hidden)] // For the C library.
    pub fn has_windows(&self, key: Key) -> bool {
        self.host.stores.regions.windows.are_bound_to(key)
    }

    /// Copies bytes out of a region, starting `offset` bytes into it.
    pub fn read_mr(&mut self, key: Key, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.copy(LocalCopy::read(key, offset, out))
    }

    /// Copies bytes into a region, starting `offset` bytes into it.
    pub fn write_mr(&mut self, key: Key, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.copy(LocalCopy::write(key, offset, bytes))
    }

    fn copy(&mut self, mut copy: LocalCopy<'_>) -> Result<(), Error> {
        loop {
            if let Some(outcome) = self.copy_step(&mut copy) {
                return outcome;
            }
        }
    }

    /// Takes one short step of `copy`, and gives the outcome if it was the last.
    #[doc(hidden)] // For the verbs.
    pub fn copy_step(&mut self, copy: &mut LocalCopy<'_>) -> Option<Result<(), Error>> {
        copy.step(&mut self.host.stores.regions)
    }

    /// Takes part of a region of [`OwnedMemory`](crate::proto::OwnedMemory) out, without copying.
    ///
    /// New messages for the range are refused as RNR until it is back. A message that is under
    /// way cannot be refused (4.10.2), so it makes this fail with [`Error::Busy`].
    pub fn lease(&mut self, key: Key, offset: usize, len: usize) -> Result<Loan, Error> {
        self.host.stores.regions.lease(key, offset, len)
    }

    /// Puts a loan back, and tells the peers that were refused because of it.
    pub fn end_lease(&mut self, loan: Loan) {
        self.wake_lease_waiters(loan.key());
        self.host.stores.regions.end_lease(loan, &mut self.host.stores.discards);
    }

    /// Like [`lease`](Self::lease), for reading only: other readers and peers' reads go on.
    #[doc(hidden)] // For the verbs.
    pub fn share(&mut self, key: Key, offset: usize, len: usize) -> Result<SharedLoan, Error> {
        self.host.stores.regions.share(key, offset, len)
    }

    /// Like [`end_lease`](Self::end_lease), for a reader.
    #[doc(hidden)] // For the verbs.
    pub fn end_share(&mut self, loan: SharedLoan) {
        self.wake_lease_waiters(loan.key());
        self.host.stores.regions.end_share(loan, &mut self.host.stores.discards);
    }

    fn wake_lease_waiters(&mut self, key: Key) {
        let mut waiters = std::mem::take(&mut self.host.stores.lease_waiters);
        for (_, qp, tag) in waiters
            .extract_if((key, QpNum(0), Tag(0))..=(key, QpNum(u32::MAX), Tag(u8::MAX)), |_| true)
        {
            if let Ok((qp, host)) = self.qp(qp) {
                qp.on_tag_ready(host, tag);
            }
        }
        self.host.stores.lease_waiters = waiters;
    }

    /// From now on, keeps the buffers, memory and controllers that it would drop, for
    /// [`poll_discard`](Self::poll_discard). So their destructors can run outside a lock.
    #[doc(hidden)] // For the device.
    pub fn keep_discards(&mut self) {
        self.host.stores.discards.keep_from_now_on();
    }

    /// Something that the engine has finished with.
    #[doc(hidden)] // For the device.
    #[inline]
    pub fn poll_discard(&mut self) -> Option<Discard> {
        self.host.stores.discards.pop()
    }
}
