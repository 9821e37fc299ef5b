//! The queue pair, completion queues and shared receive queue of an id.

use std::ffi::c_int;
use std::mem::take;
use std::ptr;

use nix::errno::Errno;

use super::abi::rdma_cm_id;
use super::errno::{Result, made};
use super::key::IdKey;
use super::service;
use super::transition::move_qp;
use crate::abi::*;
use crate::entry::cq::{
    ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::entry::qp::{
    create_qp_ex, ibv_create_qp, ibv_create_srq, ibv_destroy_qp, ibv_destroy_srq, ibv_query_srq,
};

/// The id's C structure. Queues are made and destroyed without the manager's lock, since that may
/// wait for another thread to acknowledge events.
unsafe fn public<'a>(id: IdKey) -> Result<&'a mut rdma_cm_id> {
    service::with(|manager| manager.id(id).map(drop))?;
    // SAFETY: it is one of ours, and no other thread changes it.
    Ok(unsafe { &mut *id.as_ptr() })
}

impl rdma_cm_id {
    /// `pd`, or the id's own if that is null. It must be on the id's device.
    unsafe fn domain(&self, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
        let pd = if pd.is_null() { self.pd } else { pd };
        // SAFETY: it is null or alive.
        let is_ours = unsafe { pd.as_ref() }.is_some_and(|pd| pd.context == self.verbs);
        if is_ours { Ok(pd) } else { Err(Errno::EINVAL) }
    }

    /// Gives `attr` the queues that it lacks.
    unsafe fn supply(&mut self, attr: &mut ibv_qp_init_attr) -> Result {
        let (verbs, context) = (self.verbs, ptr::from_mut(self).cast());
        let mut receives = attr.cap.max_recv_wr;
        if attr.srq.is_null() {
            attr.srq = self.srq;
        }
        if !attr.srq.is_null() {
            let mut srq = ibv_srq_attr::default();
            // SAFETY: the queue is alive.
            unsafe { ibv_query_srq(attr.srq, &mut srq) }.into_result()?;
            receives = srq.max_wr;
        }
        for (wanted, depth, cq, channel) in [
            (&mut attr.send_cq, attr.cap.max_send_wr, &mut self.send_cq, &mut self.send_cq_channel),
            (&mut attr.recv_cq, receives, &mut self.recv_cq, &mut self.recv_cq_channel),
        ] {
            if wanted.is_null() {
                let depth = c_int::try_from(depth.max(1)).map_err(|_| Errno::EINVAL)?;
                // SAFETY: the device is open.
                unsafe {
                    *channel = made(ibv_create_comp_channel(verbs))?;
                    *cq = made(ibv_create_cq(verbs, depth, context, *channel, 0))?;
                }
                *wanted = *cq;
            }
        }
        Ok(())
    }

    /// Destroys the queue pair, and the completion queues that were made for it.
    unsafe fn destroy_qp(&mut self) {
        // SAFETY: each is alive, or null and so refused, and is forgotten here.
        unsafe {
            destroy(&mut self.qp, |qp| ibv_destroy_qp(qp));
            for cq in [&mut self.send_cq, &mut self.recv_cq] {
                destroy(cq, |cq| ibv_destroy_cq(cq));
            }
            for channel in [&mut self.send_cq_channel, &mut self.recv_cq_channel] {
                destroy(channel, |channel| ibv_destroy_comp_channel(channel));
            }
        }
    }
}

fn destroy<T, R>(object: &mut *mut T, call: impl FnOnce(*mut T) -> R) {
    if !object.is_null() {
        call(take(object));
    }
}

/// `make` is given the protection domain, once `attr` is complete.
unsafe fn attach_qp(
    key: IdKey,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    make: impl FnOnce(*mut ibv_pd) -> *mut ibv_qp,
) -> Result {
    // SAFETY: the pointers are the caller's.
    unsafe {
        let id = public(key)?;
        let (pd, asked) = (id.domain(pd)?, *attr.as_ref().ok_or(Errno::EINVAL)?);
        let datagram = id.qp_type == IBV_QPT_UD;
        if !id.qp.is_null() || datagram != (asked.qp_type == IBV_QPT_UD) {
            return Err(Errno::EINVAL);
        }
        let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
        let states = if datagram { &states[..] } else { &states[..1] };
        let outcome = id.supply(&mut *attr).and_then(|()| {
            id.qp = made(make(pd))?;
            service::with(|manager| move_qp(manager.id(key)?, states))
        });
        let id = public(key)?;
        if outcome.is_ok() {
            id.pd = pd;
        } else {
            id.destroy_qp();
            *attr = asked;
        }
        outcome
    }
}

pub(super) unsafe fn create_qp(id: IdKey, pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> Result {
    // SAFETY: the pointers are the caller's.
    unsafe { attach_qp(id, pd, attr, |pd| ibv_create_qp(pd, attr)) }
}

pub(super) unsafe fn create_extended_qp(id: IdKey, attr: *mut ibv_qp_init_attr_ex) -> Result {
    if attr.is_null() {
        return Err(Errno::EINVAL);
    }
    // SAFETY: the pointers are the caller's, and `attr` starts as an `ibv_qp_init_attr` does.
    unsafe {
        let has_pd = (*attr).comp_mask & IBV_QP_INIT_ATTR_PD != 0;
        attach_qp(id, if has_pd { (*attr).pd } else { ptr::null_mut() }, attr.cast(), |pd| {
            (*attr).comp_mask |= IBV_QP_INIT_ATTR_PD;
            (*attr).pd = pd;
            create_qp_ex((*pd).context, attr)
        })
    }
}

pub(super) unsafe fn destroy_qp(id: IdKey) -> Result {
    // SAFETY: the id is the caller's.
    unsafe {
        // Under the lock, since a thread that fetches an event may be changing its state.
        let mut qp = service::with(|manager| Ok(take(&mut manager.id(id)?.public().id.qp)))?;
        destroy(&mut qp, |qp| ibv_destroy_qp(qp));
        public(id)?.destroy_qp();
    }
    Ok(())
}

pub(super) unsafe fn create_srq(
    id: IdKey,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> Result {
    // SAFETY: the pointers are the caller's.
    unsafe {
        let id = public(id)?;
        let pd = id.domain(pd)?;
        if !id.srq.is_null() {
            return Err(Errno::EINVAL);
        }
        (id.srq, id.pd) = (made(ibv_create_srq(pd, attr))?, pd);
    }
    Ok(())
}

pub(super) unsafe fn create_extended_srq(
    id: IdKey,
    attr: *mut super::abi::ibv_srq_init_attr_ex,
) -> Result {
    use super::abi::{IBV_SRQ_INIT_ATTR_PD, IBV_SRQ_INIT_ATTR_TYPE, IBV_SRQT_BASIC};
    // SAFETY: the pointers are the caller's, and `attr` starts as an `ibv_srq_init_attr` does.
    unsafe {
        let asked = *attr.as_ref().ok_or(Errno::EINVAL)?;
        let has = |bit| asked.comp_mask & bit != 0;
        if has(!(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD))
            || has(IBV_SRQ_INIT_ATTR_TYPE) && asked.srq_type != IBV_SRQT_BASIC
        {
            return Err(Errno::EOPNOTSUPP);
        }
        create_srq(
            id,
            if has(IBV_SRQ_INIT_ATTR_PD) { asked.pd } else { ptr::null_mut() },
            attr.cast(),
        )
    }
}

pub(super) unsafe fn destroy_srq(id: IdKey) -> Result {
    // SAFETY: the id is the caller's, and its queue is alive.
    unsafe { destroy(&mut public(id)?.srq, |srq| ibv_destroy_srq(srq)) };
    Ok(())
}
