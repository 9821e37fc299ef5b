//! `ibv_cq_ex`: completions one at a time, a field at a time.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::cancel;
use crate::error::{Refusal, Result, at_most, only_bits, require};
use crate::export::{Plain, Status, callback, guard};
use crate::objects::channel::Channel;
use crate::objects::context::Context;
use crate::objects::cq::Cq;
use crate::objects::handle::Object;
use crate::pointer::input;

/// Defines a reader for each field, and the table of all operations.
macro_rules! readers {
    ($($name:ident: $field:ident -> $type:ty,)*) => {
        callback! {$(
            fn $name(cq: *mut ibv_cq) -> Plain<$type> {
                // SAFETY: the verbs contract.
                unsafe { Cq::from_c(cq) }?.current.step(|wc| Ok(wc.$field.into()))
            }
        )*}

        fn with_operations(base: ibv_cq) -> ibv_cq_ex {
            ibv_cq_ex {
                base,
                start_poll: start_poll as Op,
                next_poll: next_poll as Op,
                end_poll: end_poll as Op,
                $($name: $name as Op,)*
                ..Default::default()
            }
        }
    };
}

readers! {
    read_opcode: opcode -> u32,
    read_vendor_err: vendor_err -> u32,
    read_byte_len: byte_len -> u32,
    read_imm_data: imm_data -> u32,
    read_qp_num: qp_num -> u32,
    read_src_qp: src_qp -> u32,
    read_wc_flags: wc_flags -> u32,
    read_slid: slid -> u32,
    read_sl: sl -> u8,
    read_dlid_path_bits: dlid_path_bits -> u8,
}

/// Moves to the next completion. `current` is that of the queue's batch.
fn advance(cq: &Cq, current: &mut ibv_wc) -> Result<()> {
    if cq.poll(1, |_, wc| *current = wc) == 0 {
        return Err(Refusal::quiet(libc::ENOENT));
    }
    let c = cq.as_c().cast::<ibv_cq_ex>();
    // SAFETY: only the thread whose batch it is touches these two fields.
    unsafe { ((*c).wr_id, (*c).status) = (current.wr_id, current.status) };
    Ok(())
}

/// Makes a queue, which has the extended interface whether or not the program asked for that.
///
/// # Safety
///
/// The verbs contract.
pub(super) unsafe fn create(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: i64,
) -> Result<*mut ibv_cq> {
    at_most("comp_vector", comp_vector, 0)?;
    let c = with_operations(ibv_cq { context, channel, cq_context, cqe, ..Default::default() });
    // SAFETY: the caller's promise.
    unsafe { Cq::new(Context::share(context)?, Channel::share_optional(channel)?, &c) }
        .map(Cq::publish)
}

unsafe extern "C-unwind" fn start_poll(cq: *mut ibv_cq, comp_mask: *const u32) -> Status {
    let status: Status = guard("start_poll", || {
        // SAFETY: the verbs contract.
        let (cq, comp_mask) = unsafe { (Cq::from_c(cq)?, comp_mask.as_ref()) };
        require!(comp_mask.is_none_or(|&mask| mask == 0), "`comp_mask` is not zero");
        cq.current.start(|current| advance(&cq, current))
    });
    if status.0 == libc::ENOENT {
        cancel::after_empty_poll();
    }
    status
}

callback! {
    fn create_cq_ex(context: *mut ibv_context, attr: *const ibv_cq_init_attr_ex) -> *mut ibv_cq {
        // SAFETY: the verbs contract.
        let attr = unsafe { input(attr) }?;
        only_bits("wc_flags", attr.wc_flags, IBV_WC_STANDARD_FLAGS)?;
        only_bits("comp_mask", attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS)?;
        if attr.comp_mask != 0 {
            only_bits("flags", attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
        }
        let (cqe, comp_vector) = (attr.cqe.try_into().unwrap_or(c_int::MAX), attr.comp_vector.into());
        // SAFETY: the verbs contract.
        unsafe { create(context, cqe, attr.cq_context, attr.channel, comp_vector) }
    }

    fn next_poll(cq: *mut ibv_cq) -> Status {
        // SAFETY: the verbs contract.
        let cq = unsafe { Cq::from_c(cq) }?;
        cq.current.step(|current| advance(&cq, current))
    }

    fn end_poll(cq: *mut ibv_cq) -> () {
        // SAFETY: the verbs contract.
        unsafe { Cq::from_c(cq) }?.current.end(|_| Ok(()))
    }
}
