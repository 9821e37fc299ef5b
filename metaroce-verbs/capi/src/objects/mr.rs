//! Memory regions.

use std::ffi::c_void;
use std::sync::Arc;

use metaroce_verbs::{self as verbs, Access};
use parking_lot::Mutex;

use super::codes::rights;
use super::context::Context;
use super::handle::{Object, Visible};
use super::memory::ProgramMemory;
use super::pd::Pd;
use crate::abi::*;
use crate::error::{Refusal, Result, only_bits, require};

#[repr(C)]
pub(crate) struct Mr {
    c: Visible<ibv_mr>,
    region: Mutex<(verbs::Mr, Registration)>,
    context: Arc<Context>,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_mr`.
unsafe impl Object for Mr {
    type C = ibv_mr;

    fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }

    fn require_unused(self: &Arc<Self>) -> Result<()> {
        if self.region.lock().0.has_windows() {
            return Err(Refusal::new(libc::EBUSY, "a memory window is bound to it"));
        }
        Ok(())
    }
}

/// What a program asks of a region.
#[derive(Clone)]
pub(crate) struct Registration {
    pub pd: Arc<Pd>,
    pub addr: *mut c_void,
    pub length: usize,
    /// The address that work requests and peers give its first byte.
    pub iova: u64,
    pub access: u32,
}

// SAFETY: the memory belongs to the whole process, not to a thread.
unsafe impl Send for Registration {}

impl Registration {
    /// # Safety
    ///
    /// The range stays mapped while the result lives.
    unsafe fn carry_out(&self) -> Result<verbs::Mr> {
        let Self { addr, length, iova, access, .. } = *self;
        let all_rights = IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC
            | IBV_ACCESS_MW_BIND;
        let hints = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
        only_bits("access", access, all_rights | IBV_ACCESS_ZERO_BASED | hints)?;
        let iova = if access & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
        let rights = rights(access);
        let writable = rights.contains(Access::LOCAL_WRITE);
        require!(
            writable || !rights.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            "`access` lets peers write, but lacks IBV_ACCESS_LOCAL_WRITE"
        );
        require!(
            !rights.contains(Access::REMOTE_ATOMIC) || iova % 8 == addr.addr() as u64 % 8,
            "for atomics, `iova` must be aligned as `addr` is"
        );
        // SAFETY: the caller's promise; and the engine writes only with a right that implies `writable`.
        let memory = unsafe { ProgramMemory::new(addr, length, writable) }?;
        Ok(self.pd.inner.reg_memory(iova, Box::new(memory), rights)?)
    }

    fn to_c(&self, region: &verbs::Mr) -> ibv_mr {
        let (context, pd) = (self.pd.context.as_c(), self.pd.as_c());
        let (lkey, rkey) = (region.lkey().0, region.rkey().0);
        ibv_mr { context, pd, addr: self.addr, length: self.length, handle: 0, lkey, rkey }
    }
}

impl Mr {
    /// # Safety
    ///
    /// The range stays mapped while the region lives.
    pub(crate) unsafe fn new(asked: Registration) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { asked.carry_out() }?;
        let (c, context) = (Visible::new(asked.to_c(&inner)), Arc::clone(&asked.pd.context));
        Ok(Arc::new(Self { c, region: Mutex::new((inner, asked)), context }))
    }

    /// Its key, and the program's `access` flags.
    pub(super) fn key_and_access(&self) -> (verbs::Key, u32) {
        let (inner, registration) = &*self.region.lock();
        (inner.lkey(), registration.access)
    }

    pub(crate) fn registration(&self) -> Registration {
        self.region.lock().1.clone()
    }

    /// Registers it anew under the same keys. After a failure it is as it was.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), and the program leaves the `ibv_mr` alone meanwhile.
    pub(crate) unsafe fn replace(self: &Arc<Self>, asked: Registration) -> Result<()> {
        require!(Arc::ptr_eq(&asked.pd.context, &self.context), "`pd` is of another context");
        self.require_unused()?;
        let (inner, registration) = &mut *self.region.lock();
        // SAFETY: the caller's promises.
        unsafe {
            inner.replace(asked.carry_out()?)?;
            *self.c.get() = asked.to_c(inner);
        }
        *registration = asked;
        Ok(())
    }
}
