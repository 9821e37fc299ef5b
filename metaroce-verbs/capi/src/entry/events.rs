//! Asynchronous events.

use std::sync::Arc;

use crate::abi::*;
use crate::error::require;
use crate::export::{MinusOne, export};
use crate::objects::context::Context;
use crate::objects::cq::Cq;
use crate::objects::handle::Object;
use crate::objects::qp::Qp;
use crate::objects::srq::Srq;
use crate::pointer::{input, output};

export! {
    "IBVERBS_1.1" fn ibv_get_async_event(
        context: *mut ibv_context,
        event: *mut ibv_async_event,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        let events = Arc::clone(&unsafe { Context::from_c(context) }?.events);
        require!(!event.is_null(), "`event` is null");
        let taken = events.take()?;
        // SAFETY: the verbs contract.
        unsafe { output(event, taken) }?;
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_ack_async_event(event: *const ibv_async_event) -> () {
        // SAFETY: by the verbs contract the event is one that we gave out. So its element has the
        // type that goes with it, and its destruction is waiting for this call at most.
        let subject = unsafe {
            let event = input(event)?;
            let element = std::ptr::with_exposed_provenance_mut::<()>(event.element);
            match event.event_type {
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => return Ok(()),
                IBV_EVENT_CQ_ERR => Arc::clone(&Cq::from_c(element.cast())?.subject),
                IBV_EVENT_SRQ_LIMIT_REACHED => Arc::clone(&Srq::from_c(element.cast())?.subject),
                _ => Arc::clone(&Qp::from_c(element.cast())?.subject),
            }
        };
        subject.unacknowledged.acknowledge(1);
        Ok(())
    }
}
