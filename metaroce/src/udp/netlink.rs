//! Questions that only netlink answers. None needs a privilege or sends a packet.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

/// The lengths of `nlmsghdr`, `rtmsg` and `ifinfomsg`.
const HEADER_LEN: usize = 16;
const ROUTE_LEN: usize = 12;
const LINK_LEN: usize = 16;
/// Room for the start of an answer, which is all that is read.
const ANSWER_LEN: usize = 4096;

/// The index of the interface by which packets from `from` leave for `to`.
pub(super) fn interface_towards(from: IpAddr, to: IpAddr) -> io::Result<u32> {
    let octets = |addr| match addr {
        IpAddr::V4(addr) => addr.octets().to_vec(),
        IpAddr::V6(addr) => addr.octets().to_vec(),
    };
    let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut route = [0; ROUTE_LEN];
    route[..3].copy_from_slice(&[family as u8, bits, bits]);
    let ends = [attribute(libc::RTA_DST, &octets(to)), attribute(libc::RTA_SRC, &octets(from))];
    let answer = ask(libc::RTM_GETROUTE, &[&route[..], &ends.concat()].concat())?;
    number(find(answer.get(ROUTE_LEN..), libc::RTA_OIF).unwrap_or_default())
}

/// The index of the interface that has `name` as an alternative, which may be a long one.
pub(super) fn interface_also_called(name: &str) -> io::Result<u32> {
    let name = attribute(libc::IFLA_ALT_IFNAME, &[name.as_bytes(), &[0]].concat());
    let answer = ask(libc::RTM_GETLINK, &[&[0; LINK_LEN][..], &name].concat())?;
    number(answer.get(4..).unwrap_or_default())
}

/// Whether the interface with this `index` is a bridge.
pub(super) fn is_bridge(index: u32) -> bool {
    let mut link = [0; LINK_LEN];
    link[4..8].copy_from_slice(&index.to_ne_bytes());
    let answer = ask(libc::RTM_GETLINK, &link).unwrap_or_default();
    find(find(answer.get(LINK_LEN..), libc::IFLA_LINKINFO), libc::IFLA_INFO_KIND)
        == Some(b"bridge\0")
}

/// The value of the attribute of this `kind`, among `attributes`.
fn find(attributes: Option<&[u8]>, kind: u16) -> Option<&[u8]> {
    let mut rest = attributes?;
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..len)?;
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == kind {
            return Some(value);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8]) -> io::Result<u32> {
    Ok(u32::from_ne_bytes(*bytes.first_chunk().ok_or(io::ErrorKind::InvalidData)?))
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Sends one request, and returns the body of its answer.
fn ask(kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    // The kernel answers within the call that asks.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let netlink =
        socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
    let (len, request) = ((HEADER_LEN + body.len()) as u32, libc::NLM_F_REQUEST as u16);
    let header = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &request.to_ne_bytes(), &[0; 8]];
    socket::send(netlink.as_raw_fd(), &[&header.concat(), body].concat(), MsgFlags::empty())?;
    let mut answer = [0; ANSWER_LEN];
    let len = socket::recv(netlink.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    let body = answer.get(HEADER_LEN..len).ok_or(io::ErrorKind::InvalidData)?;
    if i32::from(u16::from_ne_bytes([answer[4], answer[5]])) == libc::NLMSG_ERROR {
        return Err(io::Error::from_raw_os_error((number(body)? as i32).wrapping_neg()));
    }
    Ok(body.to_vec())
}
