//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::cq_ex::create;
use crate::abi::*;
use crate::cancel;
use crate::error::{at_most, require};
use crate::export::{MinusOne, Status, callback, export, guard};
use crate::objects::channel::Channel;
use crate::objects::context::Context;
use crate::objects::cq::Cq;
use crate::objects::handle::Object;
use crate::pointer::output;

pub(super) unsafe extern "C-unwind" fn poll_cq(
    cq: *mut ibv_cq,
    num_entries: c_int,
    wcs: *mut ibv_wc,
) -> MinusOne {
    let count: MinusOne = guard("poll_cq", || {
        // SAFETY: the verbs contract.
        let cq = unsafe { Cq::from_c(cq) }?;
        let most = at_most("num_entries", num_entries, usize::MAX)?;
        require!(most == 0 || !wcs.is_null(), "`wc` is null");
        // SAFETY: by the verbs contract there is room for `most`, and `index` is below that.
        Ok(cq.poll(most, |index, wc| unsafe { wcs.add(index).write(wc) }) as c_int)
    });
    if count.0 == 0 {
        cancel::after_empty_poll();
    }
    count
}

callback! {
    /// The protocol has no solicited bit, so every message counts as solicited.
    fn req_notify_cq(cq: *mut ibv_cq, _solicited_only: c_int) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Cq::from_c(cq) }?.arm();
        Ok(())
    }
}

export! {
    "IBVERBS_1.1" fn ibv_create_cq(
        context: *mut ibv_context,
        cqe: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: c_int,
    ) -> *mut ibv_cq {
        // SAFETY: the verbs contract.
        unsafe { create(context, cqe, cq_context, channel, comp_vector.into()) }
    }

    "IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> Status {
        // SAFETY: the verbs contract, by which nothing else uses `cqe` during the call.
        unsafe {
            Cq::from_c(cq)?.resize(cqe)?;
            (*cq).cqe = cqe;
        }
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Cq::release(cq) }
    }

    "IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        // SAFETY: the verbs contract.
        Ok(Channel::new(unsafe { Context::share(context) }?)?.publish())
    }

    "IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Channel::release(channel) }
    }

    "IBVERBS_1.1" fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        cq: *mut *mut ibv_cq,
        cq_context: *mut *mut c_void,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        let channel = unsafe { Channel::from_c(channel) }?;
        require!(!cq.is_null() && !cq_context.is_null(), "`cq` or `cq_context` is null");
        let ready = channel.take()?;
        // SAFETY: the verbs contract; and the queue lives until this event is acknowledged.
        unsafe { output(cq, ready).and(output(cq_context, (*ready).cq_context)) }?;
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_ack_cq_events(cq: *mut ibv_cq, nevents: u32) -> () {
        // SAFETY: the verbs contract. The queue may go once this is counted, hence the clone.
        let subject = Arc::clone(&unsafe { Cq::from_c(cq) }?.subject);
        subject.unacknowledged.acknowledge(nevents);
        Ok(())
    }
}
