//! Planes: the local addresses that a device sends and receives on.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, UdpSocket};

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{if_indextoname, if_nametoindex};
use nix::sys::socket::SockaddrStorage;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{OpenError, netlink};
use crate::wire::{PortSet, is_link_local, is_unicast};

/// One port of a device: an address of this host, and the interface that has it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Plane {
    /// The address, which is never IPv4-mapped.
    pub addr: IpAddr,
    /// The interface's name, unless a sandbox hides it.
    pub interface: Option<String>,
    /// The interface's index, which is the scope of link-local addresses. Zero if unknown.
    pub index: u32,
    /// The addresses that the interface reaches without a router, if they are known.
    pub subnet: Option<IpNet>,
}

impl Plane {
    /// The plane of a unicast address of this host, which includes all of 127.0.0.0/8.
    pub fn from_addr(addr: IpAddr) -> Result<Self, OpenError> {
        let addr = addr.to_canonical();
        if !is_unicast(addr) {
            return Err(OpenError::NotUnicast(addr));
        }
        let Ok(local) = local_planes() else {
            // Listing interfaces needs netlink. Without it, an address is local if it can be bound.
            UdpSocket::bind((addr, 0)).map_err(|error| OpenError::bind(addr, 0, error))?;
            return Ok(Self { addr, interface: None, index: 0, subnet: None });
        };
        let owning = |addr: IpAddr| local.iter().find(|plane| plane.addr == addr);
        let owner = match owning(addr) {
            None if addr.is_ipv4() && addr.is_loopback() => owning(Ipv4Addr::LOCALHOST.into()),
            owner => owner,
        };
        Ok(Self { addr, ..owner.ok_or(OpenError::NotLocal(addr))?.clone() })
    }

    /// The plane of a socket's own address, whose scope picks among link-local ones.
    pub fn from_socket_addr(addr: SocketAddr) -> Result<Self, OpenError> {
        match addr {
            SocketAddr::V6(addr) if addr.scope_id() != 0 => {
                let is_it =
                    |it: &Self| (it.addr, it.index) == ((*addr.ip()).into(), addr.scope_id());
                local_planes()?
                    .into_iter()
                    .find(is_it)
                    .ok_or(OpenError::NotLocal((*addr.ip()).into()))
            }
            _ => Self::from_addr(addr.ip()),
        }
    }

    /// Whether its address is link-local, and so reaches nothing beyond a router.
    pub fn is_link_local(&self) -> bool {
        is_link_local(self.addr)
    }

    /// Whether its interface is a bridge, such as Docker's.
    pub fn is_bridge(&self) -> bool {
        netlink::is_bridge(self.index)
    }

    /// The interface by which its packets for `to` leave this host, if that is not its own. Linux
    /// routes by destination alone unless it is given rules.
    pub fn detour_to(&self, to: IpAddr) -> Option<String> {
        /// Loopback has this index in every namespace. An address on it has no link of its own.
        const LOOPBACK: u32 = 1;
        let index = netlink::interface_towards(self.addr, to).ok()?;
        let is_detour =
            index != self.index && index.min(self.index) > LOOPBACK && !self.is_link_local();
        if_indextoname(index).ok().filter(|_| is_detour)?.into_string().ok()
    }

    /// Reads an address, an interface's name, or `address%interface`.
    pub(super) fn parse(text: &str) -> Result<Self, OpenError> {
        if let Ok(addr) = text.parse() {
            return Self::from_addr(addr);
        }
        if let Some((addr, name)) = text.split_once('%')
            && let Ok(addr) = addr.parse::<IpAddr>()
        {
            return planes_of(name)?
                .find(|plane| plane.addr == addr)
                .ok_or(OpenError::NotLocal(addr));
        }
        planes_of(text)?
            .min_by_key(|plane| (plane.addr.is_ipv6(), plane.is_link_local()))
            .ok_or_else(|| OpenError::NoAddress(text.to_owned()))
    }

    /// `addr` as seen from this plane: unmapped, and in the plane's scope if link-local.
    pub fn scoped(&self, addr: SocketAddr) -> SocketAddr {
        match addr.ip().to_canonical() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, addr.port(), 0, self.index).into()
            }
            ip => SocketAddr::new(ip, addr.port()),
        }
    }

    /// The plane's own address with `udp_port`.
    pub(super) fn local(&self, udp_port: u16) -> SockAddr {
        self.scoped(SocketAddr::new(self.addr, udp_port)).into()
    }

    /// An unbound, non-blocking socket of the plane's family alone: a dual-stack socket would
    /// ignore the traffic class for IPv4 peers.
    pub(super) fn socket(&self) -> std::io::Result<Socket> {
        let domain = if self.addr.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
        let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
        if self.addr.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        Ok(socket)
    }
}

impl fmt::Display for Plane {
    /// Writes what [`parse_planes`](super::parse_planes) reads.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.interface {
            Some(name) if self.addr.is_ipv6() && self.is_link_local() => {
                f.pad(&format!("{}%{name}", self.addr))
            }
            _ => self.addr.fmt(f),
        }
    }
}

/// `[fe80::1%eth0]:7471` with the interface's index for its name, which is the only form that the
/// standard library reads. Any other text stays as it is.
pub fn with_numeric_scope(text: &str) -> String {
    let rewritten = || {
        let (addr, rest) = text.strip_prefix('[')?.split_once('%')?;
        let (name, port) = rest.rsplit_once(']')?;
        Some(format!("[{addr}%{}]{port}", interface_index(name)?))
    };
    rewritten().unwrap_or_else(|| text.to_owned())
}

/// Checks that `planes` can be the ports of one device.
pub(super) fn check_planes(planes: &[Plane]) -> Result<(), OpenError> {
    check_count(planes.len())?;
    for (i, plane) in planes.iter().enumerate() {
        if planes[..i].iter().any(|earlier| earlier.local(0) == plane.local(0)) {
            return Err(OpenError::DuplicatePlane(plane.addr));
        }
    }
    Ok(())
}

pub(super) fn check_count(count: usize) -> Result<(), OpenError> {
    match count {
        1..=PortSet::CAPACITY => Ok(()),
        _ => Err(OpenError::PlaneCount(count)),
    }
}

/// The index of the interface that has `name`, also as an alternative.
pub(super) fn interface_index(name: &str) -> Option<u32> {
    if_nametoindex(name).ok().or_else(|| netlink::interface_also_called(name).ok())
}

/// Every address of the interface that has this `name`.
fn planes_of(name: &str) -> Result<impl Iterator<Item = Plane>, OpenError> {
    let local = local_planes()?;
    let unknown = || OpenError::UnknownInterface(name.to_owned());
    let index = interface_index(name).ok_or_else(unknown)?;
    // A label such as `eth0:1` has its interface's index, and addresses of its own.
    let is_called = move |plane: &Plane| plane.interface.as_deref() == Some(name);
    let is_listed = local.iter().any(is_called) || name.contains(':');
    Ok(local
        .into_iter()
        .filter(move |it| if is_listed { is_called(it) } else { it.index == index }))
}

/// Every address of every interface.
pub(super) fn local_planes() -> Result<Vec<Plane>, OpenError> {
    fn ip(addr: SockaddrStorage) -> Option<IpAddr> {
        let ipv4 = addr.as_sockaddr_in().map(|addr| addr.ip().into());
        ipv4.or_else(|| Some(addr.as_sockaddr_in6()?.ip().into()))
    }
    let entries =
        getifaddrs().map_err(|error| OpenError::system("list the network interfaces", error))?;
    let planes = entries.filter_map(|entry| {
        let (addr, mask) = (ip(entry.address?)?, entry.netmask.and_then(ip));
        Some(Plane {
            addr,
            subnet: mask.and_then(|mask| IpNet::with_netmask(addr, mask).ok()).map(|it| it.trunc()),
            index: if_nametoindex(entry.interface_name.as_str()).unwrap_or(0),
            interface: Some(entry.interface_name),
        })
    });
    Ok(planes.collect())
}
