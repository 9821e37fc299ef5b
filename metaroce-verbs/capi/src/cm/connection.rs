//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::c_void;
use std::time::Instant;

use metaroce_verbs::{Endpoint, Psn, QpNum};
use nix::errno::Errno;

use super::abi::rdma_conn_param;
use super::errno::Result;
use super::id::Phase;
use super::key::IdKey;
use super::manager::Manager;
use super::path::Path;
use super::protocol::{Key, Offer, Params, Session, Side};
use super::service;
use super::transition::{flush_qp, start_qp};
use crate::objects::limits::MAX_RD_ATOMIC;

/// InfiniBand's limits on private data, for connections and for datagram look-ups.
const REQUEST_ROOM: (usize, usize) = (56, 180);
const REPLY_ROOM: (usize, usize) = (196, 136);
const REJECT_ROOM: (usize, usize) = (148, 136);

/// As a depth, this asks for the most there is.
const MOST: u8 = u8::MAX;
/// Retry counts have three bits.
const MAX_RETRIES: u8 = 7;

/// An `rdma_conn_param`, copied.
#[derive(Debug)]
pub(super) struct ConnParam {
    params: Params,
    qp_num: u32,
    private_data: Vec<u8>,
}

impl ConnParam {
    pub(super) unsafe fn read(param: *const rdma_conn_param) -> Option<Self> {
        // SAFETY: the caller's pointer is null or valid.
        let param = unsafe { param.as_ref() }?;
        Some(Self {
            params: Params {
                responder_resources: param.responder_resources,
                initiator_depth: param.initiator_depth,
                flow_control: param.flow_control,
                retry_count: param.retry_count.min(MAX_RETRIES),
                rnr_retry_count: param.rnr_retry_count.min(MAX_RETRIES),
                srq: param.srq,
            },
            qp_num: param.qp_num,
            // SAFETY: the caller's private data is null or has this length.
            private_data: unsafe { bytes(param.private_data, param.private_data_len.into()) }
                .into(),
        })
    }
}

/// `len` bytes at `data`, or none if that is null.
pub(super) unsafe fn bytes<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the caller vouches for the length.
    if data.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(data.cast(), len) } }
}

fn check_room(data: &[u8], (connected, lookup): (usize, usize), datagram: bool) -> Result {
    if data.len() <= if datagram { lookup } else { connected } {
        Ok(())
    } else {
        Err(Errno::EINVAL)
    }
}

/// Settles an id's parameters, and says what its peer must know.
fn offer(
    manager: &mut Manager,
    key: IdKey,
    given: Option<ConnParam>,
    room: (usize, usize),
) -> Result<Offer> {
    let planes = manager.device.addresses();
    let (udp_port, max_depth) = (manager.links.sockets.port, MAX_RD_ATOMIC.min(MOST.into()) as u8);
    let id = manager.id(key)?;
    // SAFETY: an id's queue pair is null or alive.
    let qp = unsafe { id.public().id.qp.as_ref() }.map(|qp| (qp.qp_num, !qp.srq.is_null()));
    let ConnParam { mut params, mut qp_num, private_data } = given.unwrap_or(ConnParam {
        params: Params {
            responder_resources: MOST,
            initiator_depth: MOST,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            ..Params::default()
        },
        qp_num: 0,
        private_data: Vec::new(),
    });
    check_room(&private_data, room, id.datagram)?;
    let theirs = id.peer.as_ref().map(|peer| peer.params);
    for (depth, asked) in [
        (&mut params.responder_resources, theirs.map(|peer| peer.initiator_depth)),
        (&mut params.initiator_depth, theirs.map(|peer| peer.responder_resources)),
    ] {
        if *depth == MOST {
            *depth = asked.unwrap_or(MOST).min(max_depth);
        } else if *depth > max_depth && !id.datagram {
            return Err(Errno::EINVAL);
        }
    }
    if let Some((number, has_srq)) = qp {
        (qp_num, params.srq) = (number, has_srq.into());
    }
    // The active side's count holds for both.
    params.retry_count = theirs.map_or(params.retry_count, |peer| peer.retry_count);
    id.params = params;
    let endpoint = Endpoint::new(QpNum(qp_num), Psn(id.psn), udp_port, planes);
    let port = id.local.map_or(0, |local| local.port());
    Ok(Offer { endpoint, port, datagram: id.datagram, mtu: id.mtu, params, private_data })
}

/// Sends the request. Like [`accept`] and [`disconnect`], it says whether an event will tell the
/// outcome.
pub(super) fn connect(key: IdKey, given: Option<ConnParam>) -> Result<bool> {
    let token = getrandom::u64().map_err(|_| Errno::EIO)?;
    let session = Key { token, side: Side::Active };
    service::with(|manager| {
        let id = manager.id(key)?.require(Phase::RouteResolved)?;
        let (plane, peer) = id.plane.zip(id.remote).ok_or(Errno::EINVAL)?;
        let request = Session::active(Instant::now(), offer(manager, key, given, REQUEST_ROOM)?);
        manager.links.start(session, key, request, Path { plane, peer }, None);
        let id = manager.id(key)?;
        (id.phase, id.session) = (Phase::Connecting, Some(session));
        Ok(true)
    })
}

pub(super) fn accept(key: IdKey, given: Option<ConnParam>) -> Result<bool> {
    service::with(|manager| {
        let datagram = manager.id(key)?.require(Phase::Requested)?.datagram;
        let reply = offer(manager, key, given, REPLY_ROOM)?;
        if !datagram {
            start_qp(manager.id(key)?)?;
        }
        let phase = if datagram { Phase::Finished } else { Phase::Connected };
        manager.tell(key, phase, |session, now| session.accept(now, Some(reply)))?;
        manager.release(key)?;
        // The answer to a look-up is not confirmed.
        Ok(!datagram)
    })
}

pub(super) fn reject(key: IdKey, private_data: &[u8]) -> Result {
    service::with(|manager| {
        check_room(private_data, REJECT_ROOM, manager.id(key)?.datagram)?;
        manager.reject(key, private_data)?;
        manager.release(key)
    })
}

pub(super) fn establish(key: IdKey) -> Result {
    service::with(|manager| {
        let has_qp = !manager.id(key)?.public().id.qp.is_null();
        if has_qp { Err(Errno::EINVAL) } else { manager.establish(key) }
    })
}

pub(super) fn disconnect(key: IdKey) -> Result<bool> {
    service::with(|manager| {
        let id = manager.id(key)?;
        let was = id.phase;
        flush_qp(id)?;
        match was {
            Phase::Connected => manager.tell(key, was, |session, now| session.close(now, &[]))?,
            Phase::Disconnected => {}
            _ => return Err(Errno::EINVAL),
        }
        Ok(was == Phase::Connected)
    })
}

/// `rdma_notify` tells of data that came before the connection was established. Set-up repeats its
/// messages until they arrive, so there is nothing to do but return the right error.
pub(super) fn notify(key: IdKey) -> Result {
    let phase = service::with(|manager| Ok(manager.id(key)?.phase))?;
    Err(if phase == Phase::Connected { Errno::EISCONN } else { Errno::EINVAL })
}
