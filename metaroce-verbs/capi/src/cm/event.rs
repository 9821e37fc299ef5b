//! Handing events to the application. Queue pairs change state as it fetches them.

use std::ffi::{CStr, c_int};

use nix::errno::Errno;

use super::abi::{EventType, RDMA_UDP_QKEY, rdma_cm_event, rdma_ud_param};
use super::channel::News;
use super::errno::Result;
use super::id::Phase;
use super::key::{ChannelKey, IdKey};
use super::lent::Lent;
use super::manager::Manager;
use super::protocol::{Notice, Offer, Reason};
use super::service;
use super::transition::{ah_attr, flush_qp, start_qp};
use crate::error::{self, Refusal};

/// InfiniBand's answers to a datagram look-up that fails.
const LOOKUP_UNSUPPORTED: c_int = 1;
const LOOKUP_REJECTED: c_int = 2;

fn failure(errno: Errno) -> c_int {
    -(errno as c_int)
}

fn lend(manager: &mut Manager, key: IdKey, news: News) -> Result<*mut rdma_cm_event> {
    let mut lent = Lent::new(key);
    let (kind, status) = match news {
        News::AddrResolved => (EventType::AddrResolved, 0),
        News::AddrError(errno) => (EventType::AddrError, failure(errno)),
        News::RouteResolved => (EventType::RouteResolved, 0),
        News::Request { listener } => {
            manager.id(key)?.public().id.context = manager.id(listener)?.public().id.context;
            manager.publish(key)?;
            lent.describe(manager.id(key)?.peer.as_ref().ok_or(Errno::EINVAL)?);
            (lent.owner, lent.public().listen_id) = (listener, listener.as_ptr());
            (EventType::ConnectRequest, 0)
        }
        News::Notice(notice) => apply(manager, key, notice, &mut lent)?,
    };
    (lent.public().event, lent.public().status) = (kind as c_int, status);
    let event = lent.as_ptr();
    manager.lent.insert(event.addr(), lent);
    Ok(event)
}

fn apply(
    manager: &mut Manager,
    key: IdKey,
    notice: Notice,
    lent: &mut Lent,
) -> Result<(EventType, c_int)> {
    let id = manager.id(key)?;
    Ok(match notice {
        Notice::Replied(reply) => return replied(manager, key, reply, lent),
        Notice::Established => (EventType::Established, 0),
        Notice::Disconnected => {
            id.phase = Phase::Disconnected;
            (EventType::Disconnected, 0)
        }
        Notice::Unreachable => {
            id.phase = Phase::Finished;
            (EventType::Unreachable, failure(Errno::ETIMEDOUT))
        }
        Notice::Rejected(reason, private_data) => {
            id.phase = Phase::Finished;
            lent.attach(&private_data);
            match (id.datagram, reason) {
                (true, Reason::CONSUMER) => (EventType::Unreachable, LOOKUP_REJECTED),
                (true, _) => (EventType::Unreachable, LOOKUP_UNSUPPORTED),
                (false, _) => {
                    // The rejection matters more than a queue pair that will not flush.
                    let _ = flush_qp(id);
                    (EventType::Rejected, reason.0.into())
                }
            }
        }
    })
}

fn replied(
    manager: &mut Manager,
    key: IdKey,
    reply: Offer,
    lent: &mut Lent,
) -> Result<(EventType, c_int)> {
    lent.describe(&reply);
    let id = manager.id(key)?;
    let qp_num = reply.endpoint.qp_num.0;
    (id.phase, id.mtu, id.peer) = (Phase::Responded, id.mtu.min(reply.mtu), Some(reply));
    if id.datagram {
        id.phase = Phase::Finished;
        let param = &mut lent.public().param;
        // SAFETY: both forms start with the private data, and hold only numbers and pointers.
        let ud = unsafe { param.ud };
        param.ud = rdma_ud_param { ah_attr: ah_attr(id)?, qp_num, qkey: RDMA_UDP_QKEY, ..ud };
        return Ok((EventType::Established, 0));
    }
    if id.public().id.qp.is_null() {
        return Ok((EventType::ConnectResponse, 0));
    }
    manager.publish(key)?;
    match start_qp(manager.id(key)?) {
        Ok(()) => manager.establish(key).map(|()| (EventType::Established, 0)),
        Err(errno) => manager.reject(key, &[]).map(|()| (EventType::ConnectError, failure(errno))),
    }
}

/// The next event of a channel. If there is none, it returns [`Refusal::wait_on`], so that the
/// entry point waits and tries again.
pub(super) fn next(channel: ChannelKey) -> error::Result<*mut rdma_cm_event> {
    service::with(|manager| {
        let mailbox = &manager.channels.get(&channel).ok_or(Errno::EINVAL)?.mailbox;
        match mailbox.take(|_| ()) {
            Ok((id, news)) => lend(manager, id, news).map(Ok),
            Err(wait) => Ok(Err(wait)),
        }
    })?
}

pub(super) fn acknowledge(event: *mut rdma_cm_event) -> Result {
    service::with(|manager| manager.acknowledge(event.addr()))
}

/// If `id` is synchronous, leaves the outcome of its call in `id->event`, waiting as [`next`] does.
pub(super) fn complete(id: IdKey) -> error::Result<()> {
    let own = service::with(|manager| {
        manager.release(id)?;
        manager.id(id).map(|id| id.synchronous.then_some(id.channel))
    })?;
    let Some(channel) = own else { return Ok(()) };
    let event = next(channel)?;
    // SAFETY: the event is ours until it is released, and the id is the caller's.
    let status = unsafe {
        (*id.as_ptr()).event = event;
        (*event).status
    };
    match status {
        0 => Ok(()),
        1.. => Err(Refusal::quiet(libc::ECONNREFUSED)),
        _ => Err(Refusal::quiet(-status)),
    }
}

pub(super) fn name(event: c_int) -> &'static CStr {
    const NAMES: [&CStr; 16] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    usize::try_from(event).ok().and_then(|event| NAMES.get(event)).unwrap_or(&c"UNKNOWN EVENT")
}
