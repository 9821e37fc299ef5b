//! Binding ids, listening, and resolving addresses and routes.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nix::errno::Errno;

use super::channel::News;
use super::errno::{Result, errno};
use super::id::{Id, Phase};
use super::key::IdKey;
use super::manager::Manager;
use super::sockets::Sockets;
use super::{event, route, service};
use crate::log::tell_user;

/// The most requests that may wait to be fetched from one listener.
const MAX_BACKLOG: usize = 1024;

fn take_port(manager: &mut Manager, key: IdKey, mut addr: SocketAddr) -> Result {
    let v6_only = manager.id(key)?.require(Phase::Idle)?.options.v6_only;
    let planes = manager.device.planes();
    let covers = |plane: &_| route::covers(planes, addr.ip(), v6_only, plane);
    let first = planes.iter().position(covers);
    if first.is_none()
        && let Some(errno) = route::refusal_to_bind(addr.ip())
    {
        return Err(explain(manager, errno, "has the address", addr.ip()));
    }
    let sockets =
        Sockets::bind(manager.device.running.config(), covers, addr.port()).map_err(errno)?;
    manager.watch(&sockets, Some(key))?;
    // As with the kernel, an id gets a device only if it is bound to a plane's own address.
    // libfabric relies on that to learn that it must not offer 127.0.0.1 to peers.
    let plane = first.filter(|&first| planes[first].addr == addr.ip().to_canonical());
    addr.set_port(sockets.port);
    let id = manager.id(key)?;
    (id.phase, id.local, id.plane, id.sockets) = (Phase::Bound, Some(addr), plane, Some(sockets));
    manager.publish(key)
}

/// Tells the user why `addr` is refused, and returns `errno`. Programs print only the errno, which
/// does not point to the setting that would help.
fn explain(manager: &Manager, errno: Errno, relation: &str, addr: IpAddr) -> Errno {
    // Say nothing of link-local addresses. Each interface has one, and programs that try them all
    // expect some to fail.
    if matches!(addr, IpAddr::V6(addr) if addr.is_unicast_link_local())
        && errno != Errno::ENETUNREACH
    {
        return errno;
    }
    let planes = manager.device.addresses();
    tell_user(format_args!(
        "none of the planes {planes:?} {relation} {addr}; name one that does in METAROCE_PLANES"
    ));
    errno
}

fn resolve(
    manager: &mut Manager,
    key: IdKey,
    source: Option<SocketAddr>,
    to: SocketAddr,
) -> Result {
    match (manager.id(key)?.phase, source) {
        (Phase::Idle, Some(source)) => take_port(manager, key, source)?,
        (Phase::Idle | Phase::Bound, _) => {}
        _ => return Err(Errno::EINVAL),
    }
    let (planes, id) = (manager.device.planes(), &manager.ids[&key]);
    let remote = SocketAddr::new(route::destination(planes, to.ip()), to.port());
    let allowed = |plane: &_| {
        id.local.is_none_or(|bound| route::covers(planes, bound.ip(), id.options.v6_only, plane))
    };
    let Some(plane) = route::plane_towards(planes, allowed, remote) else {
        let errno = explain(manager, Errno::ENETUNREACH, "reaches", remote.ip());
        manager.post(key, News::AddrError(errno));
        return Ok(());
    };
    let port = id.local.map_or(manager.links.sockets.port, |bound| bound.port());
    let local = SocketAddr::new(planes[plane].addr, port);
    let mtu = manager.device.mtu_towards(plane, remote);
    let id = manager.id(key)?;
    (id.phase, id.plane, id.mtu) = (Phase::AddrResolved, Some(plane), mtu);
    (id.local, id.remote) = (Some(local), Some(remote));
    manager.post(key, News::AddrResolved);
    manager.publish(key)
}

pub(super) fn bind(id: IdKey, addr: Option<SocketAddr>) -> Result {
    service::with(|manager| take_port(manager, id, addr.ok_or(Errno::EINVAL)?))
}

pub(super) fn resolve_addr(id: IdKey, from: Option<SocketAddr>, to: Option<SocketAddr>) -> Result {
    service::with(|manager| resolve(manager, id, from, to.ok_or(Errno::EINVAL)?))?;
    // The outcome is known already.
    Ok(event::complete(id)?)
}

pub(super) fn resolve_route(id: IdKey) -> Result {
    service::with(|manager| {
        manager.id(id)?.require(Phase::AddrResolved)?.phase = Phase::RouteResolved;
        manager.post(id, News::RouteResolved);
        manager.publish(id)
    })?;
    // The outcome is known already.
    Ok(event::complete(id)?)
}

/// The port of one of an id's addresses in network order, or zero.
pub(super) fn port(id: IdKey, pick: fn(&Id) -> Option<SocketAddr>) -> u16 {
    let addr = service::with(|manager| Ok(pick(manager.id(id)?)));
    addr.ok().flatten().map_or(0, |addr| addr.port().to_be())
}

pub(super) fn listen(id: IdKey, backlog: c_int) -> Result {
    let asked = usize::try_from(backlog).ok().filter(|&backlog| backlog > 0);
    let backlog = asked.map_or(MAX_BACKLOG, |backlog| backlog.min(MAX_BACKLOG));
    service::with(|manager| {
        if manager.id(id)?.phase == Phase::Idle {
            take_port(manager, id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = manager.id(id)?;
        if !matches!(id.phase, Phase::Listening { .. }) {
            id.require(Phase::Bound)?;
        }
        id.phase = Phase::Listening { backlog };
        Ok(())
    })
}
