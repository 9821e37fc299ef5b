//! Making, changing and destroying queue pairs and shared receive queues.

use super::builder;
use crate::abi::*;
use crate::error::{Result, only_bits, require};
use crate::export::{Plain, Status, callback, export};
use crate::objects::cq::Cq;
use crate::objects::handle::Object;
use crate::objects::pd::Pd;
use crate::objects::qp::{Plan, Qp};
use crate::objects::srq::Srq;
use crate::pointer::{input, output};

/// Makes the queue pair that `init` describes, after `complete` has filled in the rest of its plan.
/// Stores the capacities that it got in `init`.
///
/// # Safety
///
/// The verbs contract.
unsafe fn create(
    init: *mut ibv_qp_init_attr,
    complete: impl FnOnce(&mut Plan) -> Result<()>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    unsafe {
        let asked = *input(init)?;
        let mut plan = Plan {
            init: asked,
            pd: None,
            send_cq: Cq::share(asked.send_cq)?,
            recv_cq: Cq::share(asked.recv_cq)?,
            srq: Srq::share_optional(asked.srq)?,
            source_qpn: None,
            send_ops: None,
        };
        complete(&mut plan)?;
        let qp = Qp::new(plan, &builder::operations())?;
        (*init).cap = qp.cap;
        Ok(qp.publish())
    }
}

callback! {
    fn create_qp_ex(_context: *mut ibv_context, init: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        require!(!init.is_null(), "`qp_init_attr_ex` is null");
        // SAFETY: the verbs contract. An older program's structure is shorter, so a field is read
        // only if `comp_mask` names it. It starts as an `ibv_qp_init_attr` does.
        unsafe {
            let mask = (*init).comp_mask;
            let known =
                IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            only_bits("comp_mask", mask, known)?;
            let has = |bit| mask & bit != 0;
            let flags = if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) { (*init).create_flags } else { 0 };
            only_bits("create_flags", flags, IBV_QP_CREATE_SOURCE_QPN)?;
            create(init.cast(), |plan| {
                plan.pd = has(IBV_QP_INIT_ATTR_PD).then(|| Pd::share((*init).pd)).transpose()?;
                plan.source_qpn = (flags != 0).then(|| (*init).source_qpn);
                plan.send_ops = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags);
                Ok(())
            })
        }
    }
}

export! {
    "IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the verbs contract.
        unsafe { create(init, |plan| Pd::share(pd).map(|pd| plan.pd = Some(pd))) }
    }

    "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *const ibv_qp_attr, mask: u32) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Qp::from_c(qp)?.modify(input(attr)?, mask) }
    }

    /// Gives every attribute, whatever the mask.
    "IBVERBS_1.1" fn ibv_query_qp(
        qp: *mut ibv_qp,
        attr: *mut ibv_qp_attr,
        _attr_mask: u32,
        init_attr: *mut ibv_qp_init_attr,
    ) -> Status {
        // SAFETY: the verbs contract.
        unsafe {
            let (current, init) = Qp::from_c(qp)?.query();
            output(attr, current).and_then(|()| output(init_attr, init))
        }
    }

    /// The packets of a message land in any order (3.2).
    "IBVERBS_1.14" fn ibv_query_qp_data_in_order() -> Plain<u32> { Ok(0) }

    "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Qp::release(qp) }
    }

    "IBVERBS_1.1" fn ibv_create_srq(pd: *mut ibv_pd, init: *const ibv_srq_init_attr) -> *mut ibv_srq {
        // SAFETY: the verbs contract.
        unsafe { Srq::new(Pd::share(pd)?, input(init)?) }.map(Srq::publish)
    }

    "IBVERBS_1.1" fn ibv_modify_srq(srq: *mut ibv_srq, attr: *const ibv_srq_attr, mask: u32) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Srq::from_c(srq)?.modify(input(attr)?, mask) }
    }

    "IBVERBS_1.1" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> Status {
        // SAFETY: the verbs contract.
        unsafe { output(attr, Srq::from_c(srq)?.attr()) }
    }

    "IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut ibv_srq) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Srq::release(srq) }
    }
}
