//! Finding, opening and closing the device.

use std::ffi::{c_char, c_int};

use super::{cq, cq_ex, memory, post, qp, query};
use crate::abi::*;
use crate::export::{MinusOne, Plain, Status, export};
use crate::objects::context::Context;
use crate::objects::device::Device;
use crate::objects::handle::Object;
use crate::objects::pd::Pd;
use crate::pointer::input;

type List = [*mut ibv_device; 2];

fn operations() -> verbs_context {
    let ops = ibv_context_ops {
        alloc_mw: memory::alloc_mw as Op,
        bind_mw: post::bind_mw as Op,
        dealloc_mw: memory::dealloc_mw as Op,
        poll_cq: cq::poll_cq as Op,
        req_notify_cq: cq::req_notify_cq as Op,
        post_srq_recv: post::post_srq_recv as Op,
        post_send: post::post_send as Op,
        post_recv: post::post_recv as Op,
        ..Default::default()
    };
    verbs_context {
        query_port: query::query_port as Op,
        query_device_ex: query::query_device_ex as Op,
        create_cq_ex: cq_ex::create_cq_ex as Op,
        create_qp_ex: qp::create_qp_ex as Op,
        context: ibv_context { ops, ..Default::default() },
        ..Default::default()
    }
}

export! {
    "IBVERBS_1.1" fn ibv_get_device_list(num_devices: *mut c_int) -> *mut List {
        let device = Device::get();
        // SAFETY: by the verbs contract it is null, which is allowed, or writable.
        if let Some(count) = unsafe { num_devices.as_mut() } {
            *count = device.is_ok().into();
        }
        Ok(Box::into_raw(Box::new([device?.as_c(), std::ptr::null_mut()])))
    }

    "IBVERBS_1.1" fn ibv_free_device_list(list: *mut List) -> () {
        if !list.is_null() {
            // SAFETY: by the verbs contract it is the box that the function above made.
            drop(unsafe { Box::from_raw(list) });
        }
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
        // SAFETY: by the verbs contract it is the device, which lives for ever.
        Ok(unsafe { input(device) }?.name.as_ptr().cast())
    }

    "IBVERBS_1.1" fn ibv_get_device_guid(device: *mut ibv_device) -> Plain<u64> {
        Ok(Device::from_c(device)?.guid())
    }

    /// The kernel has no index for it, which is what -1 means.
    "IBVERBS_1.9" fn ibv_get_device_index() -> MinusOne { Ok(-1) }

    "IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        Ok(Context::open(Device::from_c(device)?, &operations())?.publish())
    }

    /// Objects that are still open stop working, and keep their memory.
    "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { Context::release(context) }?;
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        // SAFETY: the verbs contract.
        Ok(Pd::new(unsafe { Context::share(context) }?)?.publish())
    }

    "IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Pd::release(pd) }
    }
}

// No memory is pinned, so a fork needs no preparation.
export! {
    "IBVERBS_1.1" fn ibv_fork_init() -> Status { Ok(()) }
    "IBVERBS_1.1" fn ibv_dontfork_range() -> Status { Ok(()) }
    "IBVERBS_1.1" fn ibv_dofork_range() -> Status { Ok(()) }
    "IBVERBS_1.13" fn ibv_is_fork_initialized() -> Plain<u32> { Ok(IBV_FORK_UNNEEDED) }
}
