//! Socket addresses between C and Rust.

use std::net::SocketAddr;

use nix::errno::Errno;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

pub(super) fn internet(addr: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = addr.as_sockaddr_in().map(|&addr| addr.into());
    v4.or_else(|| addr.as_sockaddr_in6().map(|&addr| addr.into()))
}

/// `None` if `addr` is null or has no family.
///
/// # Safety
/// `addr` is null, or a whole address of the family that it names.
pub(super) unsafe fn read(addr: *const libc::sockaddr) -> Result<Option<SocketAddr>, Errno> {
    if addr.is_null() {
        return Ok(None);
    }
    // SAFETY: every address starts with its family, which tells how long the caller's is.
    unsafe {
        match (*addr).sa_family.into() {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET | libc::AF_INET6 => {
                Ok(SockaddrStorage::from_raw(addr, None).as_ref().and_then(internet))
            }
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }
}

/// `addr` for C, and its length.
pub(super) fn store(addr: SocketAddr) -> (libc::sockaddr_storage, libc::socklen_t) {
    let addr = SockaddrStorage::from(addr);
    // SAFETY: zeros are a valid `sockaddr_storage`, which has room for any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        addr.as_ptr().cast::<u8>().copy_to((&raw mut storage).cast(), addr.len() as usize);
        (storage, addr.len())
    }
}
