//! IP addresses as peers name them.

use std::net::{IpAddr, Ipv4Addr};

/// Whether `addr` names one interface, and so can be a plane.
#[doc(hidden)] // For the other crates of this project.
pub fn is_unicast(addr: IpAddr) -> bool {
    let addr = addr.to_canonical();
    !addr.is_unspecified() && !addr.is_multicast() && addr != Ipv4Addr::BROADCAST
}

/// Whether `addr` reaches nothing beyond a router, and means another host on another link.
pub(crate) fn is_link_local(addr: IpAddr) -> bool {
    match addr {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
