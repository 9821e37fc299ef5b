//! Which planes an address means.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use metaroce_verbs::Plane;
use nix::errno::Errno;

/// The address that stands for `addr`. Where no plane is a loopback address, the first plane of
/// the same family stands for all of those.
fn stand_in(planes: &[Plane], addr: IpAddr) -> IpAddr {
    let addr = addr.to_canonical();
    let mut alike =
        planes.iter().map(|plane| plane.addr).filter(|ours| ours.is_ipv4() == addr.is_ipv4());
    let is_absent = addr.is_loopback() && !alike.clone().any(|ours| ours.is_loopback());
    alike.next().filter(|_| is_absent).unwrap_or(addr)
}

/// Whether an id that is bound to `bound` is bound on `plane`, which is one of `planes`.
pub(super) fn covers(planes: &[Plane], bound: IpAddr, v6_only: bool, plane: &Plane) -> bool {
    match stand_in(planes, bound) {
        addr if !addr.is_unspecified() => addr == plane.addr,
        IpAddr::V4(_) => plane.addr.is_ipv4(),
        IpAddr::V6(_) => plane.addr.is_ipv6() || !v6_only,
    }
}

/// The error for binding `addr`, which no plane has, if there is one. Wildcards, 127.0.0.1 and ::1
/// can always be bound, as with the kernel: programs bind them to probe, or for each family in
/// turn.
pub(super) fn refusal_to_bind(addr: IpAddr) -> Option<Errno> {
    let addr = addr.to_canonical();
    let errno =
        || if Plane::from_addr(addr).is_ok() { Errno::ENODEV } else { Errno::EADDRNOTAVAIL };
    let is_localhost = addr == Ipv4Addr::LOCALHOST || addr == Ipv6Addr::LOCALHOST;
    (!addr.is_unspecified() && !is_localhost).then(errno)
}

/// The address to send to for `addr`. A wildcard means this host, and so does a loopback address
/// where we have no such plane; both stand for our first plane.
pub(super) fn destination(planes: &[Plane], addr: IpAddr) -> IpAddr {
    let addr = stand_in(planes, addr);
    let alike = |plane: &Plane| plane.addr.is_loopback() && plane.addr.is_ipv4() == addr.is_ipv4();
    let is_this_host = addr.is_unspecified() || addr.is_loopback() && !planes.iter().any(alike);
    if is_this_host { planes[0].addr } else { addr }
}

/// The plane, among those `allowed`, that leads to `peer`: the one whose address the routing table
/// picks, or else the first with any route. Nothing is sent.
pub(super) fn plane_towards(
    planes: &[Plane],
    allowed: impl Fn(&Plane) -> bool,
    peer: SocketAddr,
) -> Option<usize> {
    let source = |plane: &Plane, from: IpAddr| {
        let socket = UdpSocket::bind(plane.scoped(SocketAddr::new(from, 0))).ok()?;
        socket.connect(plane.scoped(peer)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    let any = if peer.is_ipv4() { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    let usable = |plane: &Plane| {
        allowed(plane)
            && plane.addr.is_ipv4() == peer.is_ipv4()
            && plane.addr.is_loopback() == peer.ip().is_loopback()
    };
    let find = |test: &dyn Fn(&Plane) -> bool| planes.iter().position(|p| usable(p) && test(p));
    find(&|plane| plane.addr == peer.ip())
        .or_else(|| find(&|plane| source(plane, any) == Some(plane.addr)))
        .or_else(|| find(&|plane| source(plane, plane.addr).is_some()))
}
