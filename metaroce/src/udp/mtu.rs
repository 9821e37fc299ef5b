//! The path MTU.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;

use super::{Plane, sys};

const UDP_HEADER: usize = 8;
const ETHERNET_MTU: usize = 1500;
/// Any port will do to look a route up.
const DISCARD_PORT: u16 = 9;

/// The largest UDP payload that the route from `from` to `to` carries whole. Sends nothing.
pub fn route_payload(from: &Plane, to: IpAddr) -> io::Result<usize> {
    let socket = from.socket()?;
    socket.bind(&from.local(0))?;
    socket.connect(&from.scoped(SocketAddr::new(to, DISCARD_PORT)).into())?;
    // IPv4's 16-bit length counts its header; IPv6's does not.
    let (level, name, ip_header, largest) = match from.addr {
        IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MTU, 20, 65_535),
        IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MTU, 40, 65_535 + 40),
    };
    // gVisor lacks the option. A guess is safe, since set-up probes the MTU in any case.
    let mtu = match sys::option::<u32>(&socket, level, name) {
        Ok(mtu) => mtu as usize,
        Err(_) => from.query_interface().map_or(ETHERNET_MTU, |interface| interface.link_mtu),
    };
    Ok(mtu.min(largest).saturating_sub(ip_header + UDP_HEADER))
}

/// Makes a datagram above the MTU fail with `EMSGSIZE` rather than leave in fragments.
pub(super) fn forbid_fragments(socket: &Socket, plane: &Plane) -> io::Result<()> {
    let (level, name, value) = match plane.addr {
        IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
        IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
    };
    sys::set_option(socket, level, name, value)
}
