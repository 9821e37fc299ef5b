//! Memory regions and windows, and buffers to register.

use std::alloc::Layout;
use std::ffi::c_void;

use crate::abi::*;
use crate::error::{Refusal, Result, only_bits, require};
use crate::export::{MinusOne, Status, callback, export, report};
use crate::objects::handle::Object;
use crate::objects::mr::{Mr, Registration};
use crate::objects::mw::Mw;
use crate::objects::pd::Pd;
use crate::pointer::input;

/// What `ibv_alloc_buf` aligns to: the largest page of any common processor.
const PAGE: usize = 64 << 10;

/// `struct ibv_buf`, which is opaque.
struct Buffer {
    start: *mut u8,
    layout: Layout,
}

/// # Safety
///
/// The verbs contract.
unsafe fn create(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller's promise.
    unsafe { Mr::new(Registration { pd: Pd::share(pd)?, addr, length, iova, access }) }
        .map(Mr::publish)
}

callback! {
    fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
        // SAFETY: the verbs contract.
        Ok(Mw::new(unsafe { Pd::share(pd) }?, kind)?.publish())
    }

    fn dealloc_mw(mw: *mut ibv_mw) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Mw::release(mw) }
    }
}

export! {
    "IBVERBS_1.1" fn ibv_reg_mr(
        pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32,
    ) -> *mut ibv_mr {
        // SAFETY: the verbs contract.
        unsafe { create(pd, addr, length, addr.addr() as u64, access) }
    }

    "IBVERBS_1.7" fn ibv_reg_mr_iova(
        pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: u32,
    ) -> *mut ibv_mr {
        // SAFETY: the verbs contract.
        unsafe { create(pd, addr, length, iova, access) }
    }

    "IBVERBS_1.8" fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: u32,
    ) -> *mut ibv_mr {
        // SAFETY: the verbs contract.
        unsafe { create(pd, addr, length, iova, access) }
    }

    "IBVERBS_1.15" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *const ibv_mr_init_attr) -> *mut ibv_mr {
        // SAFETY: the verbs contract.
        let &ibv_mr_init_attr { length, access, comp_mask, iova, addr } = unsafe { input(attr) }?;
        let known = IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF;
        only_bits("comp_mask", comp_mask, known)?;
        require!(comp_mask & IBV_REG_MR_MASK_ADDR != 0, "`comp_mask` lacks IBV_REG_MR_MASK_ADDR");
        let iova = if comp_mask & IBV_REG_MR_MASK_IOVA == 0 { addr.addr() as u64 } else { iova };
        // SAFETY: the verbs contract.
        unsafe { create(pd, addr, length, iova, access) }
    }

    /// The region keeps its keys, and after any failure it is as it was. -1 is
    /// `IBV_REREG_MR_ERR_INPUT`, for the faults that libibverbs finds before it asks the kernel.
    "IBVERBS_1.1" fn ibv_rereg_mr(
        mr: *mut ibv_mr, flags: u32, pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32,
    ) -> MinusOne {
        require!(flags & !IBV_REREG_MR_FLAGS_SUPPORTED == 0, "`flags` has unknown bits");
        // SAFETY: the verbs contract.
        let mr = unsafe { Mr::from_c(mr) }?;
        let mut asked = mr.registration();
        if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            require!(!addr.is_null() && length > 0, "`addr` is null or `length` is zero");
            (asked.addr, asked.length, asked.iova) = (addr, length, addr.addr() as u64);
        }
        if flags & IBV_REREG_MR_CHANGE_PD != 0 {
            // SAFETY: the verbs contract.
            asked.pd = unsafe { Pd::share(pd) }?;
        }
        if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            asked.access = access;
        }
        // SAFETY: the verbs contract.
        let Err(refusal) = (unsafe { mr.replace(asked) }) else { return Ok(0) };
        report("ibv_rereg_mr", refusal);
        Ok(IBV_REREG_MR_ERR_CMD)
    }

    "IBVERBS_1.1" fn ibv_dereg_mr(mr: *mut ibv_mr) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Mr::release(mr) }
    }

    "IBVERBS_1.17" fn ibv_alloc_buf(_pd: *mut ibv_pd, size: usize, buf: *mut *mut c_void) -> *mut u8 {
        require!(size > 0 && !buf.is_null(), "`size` is zero or `buf` is null");
        let layout = Layout::from_size_align(size, PAGE).map_err(Refusal::invalid)?;
        // SAFETY: the size is not zero.
        let start = unsafe { std::alloc::alloc_zeroed(layout) };
        if start.is_null() {
            return Err(Refusal::quiet(libc::ENOMEM));
        }
        // SAFETY: the verbs contract.
        unsafe { buf.write(Box::into_raw(Box::new(Buffer { start, layout })).cast()) };
        Ok(start)
    }

    "IBVERBS_1.17" fn ibv_reg_buf_mr(
        pd: *mut ibv_pd, buf: *const c_void, addr: *mut c_void, length: usize, access: u32,
    ) -> *mut ibv_mr {
        // SAFETY: by the verbs contract it is from `ibv_alloc_buf`.
        let Buffer { start, layout } = unsafe { input(buf.cast()) }?;
        let end = addr.addr().checked_sub(start.addr()).and_then(|at| at.checked_add(length));
        require!(end.is_some_and(|end| end <= layout.size()), "the range is not within `buf`");
        // SAFETY: the verbs contract.
        unsafe { create(pd, addr, length, addr.addr() as u64, access) }
    }

    "IBVERBS_1.17" fn ibv_free_buf(buf: *mut c_void) -> () {
        require!(!buf.is_null(), "`buf` is null");
        // SAFETY: by the verbs contract it is from `ibv_alloc_buf`, and is not used again.
        unsafe {
            let buffer = Box::<Buffer>::from_raw(buf.cast());
            std::alloc::dealloc(buffer.start, buffer.layout);
        }
        Ok(())
    }
}
