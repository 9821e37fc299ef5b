//! `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::ptr;

use nix::errno::Errno;

use super::abi::*;
use super::errno::Result;
use super::{service, sockaddr};
use crate::abi::{IBV_QPT_RC, IBV_QPT_UD};

/// An `rdma_addrinfo` with the addresses that it points to.
#[repr(C)]
struct Entry {
    public: rdma_addrinfo,
    source: libc::sockaddr_storage,
    destination: libc::sockaddr_storage,
}

/// Why there is no answer.
pub(super) enum Failure {
    /// One of the `EAI_` codes.
    Lookup(c_int),
    System(Errno),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

pub(super) unsafe fn get(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> std::result::Result<*mut rdma_addrinfo, Failure> {
    let none = rdma_addrinfo::default();
    let hints = hints.unwrap_or(&none);
    if hints.ai_flags & !(RAI_PASSIVE | RAI_NUMERICHOST | RAI_NOROUTE | RAI_FAMILY) != 0 {
        return Err(Failure::Lookup(libc::EAI_BADFLAGS));
    }
    let (ai_port_space, ai_qp_type) = match (hints.ai_port_space, hints.ai_qp_type) {
        (0 | RDMA_PS_TCP, 0 | IBV_QPT_RC) => (RDMA_PS_TCP, IBV_QPT_RC),
        (0 | RDMA_PS_UDP, 0 | IBV_QPT_UD) => (RDMA_PS_UDP, IBV_QPT_UD),
        _ => return Err(Failure::Lookup(libc::EAI_SOCKTYPE)),
    };
    let read = |addr: *mut libc::sockaddr, len| {
        // SAFETY: the hints' addresses are the caller's.
        if len == 0 { Ok(None) } else { unsafe { sockaddr::read(addr) } }
    };
    let mut source = read(hints.ai_src_addr, hints.ai_src_len)?;
    let mut destination = read(hints.ai_dst_addr, hints.ai_dst_len)?;
    if !node.is_null() || !service.is_null() {
        let is_passive = hints.ai_flags & RAI_PASSIVE != 0;
        // SAFETY: the names are the caller's.
        let found = unsafe { look_up(node, service, hints) }?;
        *if is_passive { &mut source } else { &mut destination } = Some(best(&found)?);
    }
    let named = source.or(destination).ok_or(Failure::Lookup(libc::EAI_NONAME))?;
    let ai_family = if named.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let ((source_bytes, ai_src_len), (destination_bytes, ai_dst_len)) =
        (sockaddr::store(source.unwrap_or(named)), sockaddr::store(destination.unwrap_or(named)));
    let public =
        rdma_addrinfo { ai_flags: hints.ai_flags, ai_family, ai_qp_type, ai_port_space, ..none };
    let entry = Entry { public, source: source_bytes, destination: destination_bytes };
    let entry = Box::into_raw(Box::new(entry));
    // SAFETY: the box was just made.
    let Entry { public, source: from, destination: to } = unsafe { &mut *entry };
    if source.is_some() {
        (public.ai_src_addr, public.ai_src_len) = (ptr::from_mut(from).cast(), ai_src_len);
    }
    if destination.is_some() {
        (public.ai_dst_addr, public.ai_dst_len) = (ptr::from_mut(to).cast(), ai_dst_len);
    }
    Ok(entry.cast())
}

/// Programs try only the first answer, so it must be of a family that some plane has.
fn best(found: &[SocketAddr]) -> Result<SocketAddr> {
    let usable = service::with(|manager| {
        let planes = manager.device.planes();
        let has_plane =
            |addr: &&SocketAddr| planes.iter().any(|p| p.addr.is_ipv4() == addr.is_ipv4());
        Ok(found.iter().find(has_plane))
    })?;
    usable.or(found.first()).copied().ok_or(Errno::EAFNOSUPPORT)
}

unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> std::result::Result<Vec<SocketAddr>, Failure> {
    let flag = |ours, theirs| if hints.ai_flags & ours == 0 { 0 } else { theirs };
    // SAFETY: zeros are valid hints, and the list is read before it is freed.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut list = ptr::null_mut();
        match libc::getaddrinfo(node, service, &wanted, &mut list) {
            0 => {}
            code => return Err(Failure::Lookup(code)),
        }
        let entries = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref());
        let found = entries.filter_map(|entry| sockaddr::read(entry.ai_addr).ok()?).collect();
        libc::freeaddrinfo(list);
        Ok(found)
    }
}

pub(super) unsafe fn free(list: *mut rdma_addrinfo) {
    if !list.is_null() {
        // SAFETY: `get` made it, with one entry.
        drop(unsafe { Box::<Entry>::from_raw(list.cast()) });
    }
}
