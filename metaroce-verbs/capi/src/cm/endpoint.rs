//! Endpoints: synchronous ids that come with their addresses and queue pairs.

use std::ptr;

use nix::errno::Errno;

use super::abi::{EventType, RAI_PASSIVE, rdma_addrinfo, rdma_cm_id};
use super::errno::Result;
use super::id::{Phase, Template};
use super::key::IdKey;
use super::{address, event, lifecycle, queues, service, sockaddr};
use crate::abi::{ibv_pd, ibv_qp_init_attr};
use crate::error;

/// Passes `id` on if `prepare` succeeds, and otherwise destroys it.
fn finish(id: IdKey, prepare: impl FnOnce() -> Result) -> Result<*mut rdma_cm_id> {
    prepare().map(|()| id.as_ptr()).inspect_err(|_| _ = lifecycle::destroy(id))
}

pub(super) unsafe fn create(
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut attr: Option<&mut ibv_qp_init_attr>,
) -> Result<*mut rdma_cm_id> {
    // SAFETY: the addresses are the caller's.
    let (source, destination) =
        unsafe { (sockaddr::read(info.ai_src_addr)?, sockaddr::read(info.ai_dst_addr)?) };
    if let Some(attr) = &mut attr {
        attr.qp_type = info.ai_qp_type;
    }
    let id = IdKey::of(lifecycle::create(ptr::null_mut(), ptr::null_mut(), info.ai_port_space)?);
    finish(id, || {
        if info.ai_flags & RAI_PASSIVE != 0 {
            address::bind(id, source)?;
            let template = attr.map(|attr| Template(pd, *attr));
            return service::with(|manager| manager.id(id).map(|id| id.template = template));
        }
        address::resolve_addr(id, source, destination)?;
        address::resolve_route(id)?;
        // SAFETY: the domain and the attributes are the caller's.
        attr.map_or(Ok(()), |attr| unsafe { queues::create_qp(id, pd, attr) })
    })
}

pub(super) unsafe fn destroy(id: IdKey) -> Result {
    // SAFETY: the id is the caller's.
    unsafe { queues::destroy_qp(id).and(queues::destroy_srq(id)) }?;
    lifecycle::destroy(id)
}

/// `rdma_get_request`, which waits as [`event::next`] does.
pub(super) unsafe fn get_request(listener: IdKey) -> error::Result<*mut rdma_cm_id> {
    let (channel, template) = service::with(|manager| match manager.id(listener)? {
        id if id.synchronous && matches!(id.phase, Phase::Listening { .. }) => {
            Ok((id.channel, id.template))
        }
        _ => Err(Errno::EINVAL),
    })?;
    let (request, id) = loop {
        let event = event::next(channel)?;
        // SAFETY: the event is ours until it is acknowledged.
        match unsafe { ((*event).event, (*event).id) } {
            (kind, id) if kind == EventType::ConnectRequest as i32 => break (event, IdKey::of(id)),
            _ => event::acknowledge(event)?,
        }
    };
    finish(id, || {
        service::with(|manager| {
            // The event is now the new id's, so the listener may be destroyed first.
            manager.id(id)?.public().id.event = request;
            manager.lent.entry(request.addr()).and_modify(|lent| lent.owner = id);
            lifecycle::move_to(manager, id, ptr::null_mut())
        })?;
        // SAFETY: the program must keep what the template points to alive for as long as the
        // listener.
        template.map_or(Ok(()), |Template(pd, mut attr)| unsafe {
            queues::create_qp(id, pd, &mut attr)
        })
    })
    .map_err(Into::into)
}
