//! The two things that `ip` cannot do: set an offload, and open a TAP device.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

/// An offload, numbered as the ethtool command that sets it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Offload {
    Checksum = 0x17,
    TcpSegmentation = 0x1f,
    Coalescing = 0x2c,
}

/// Turns an offload on or off on an interface of the calling thread's namespace.
pub(super) fn set_offload(interface: &str, offload: Offload, on: bool) -> Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut value = [offload as u32, u32::from(on)];
    let mut request = request(interface);
    request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
    // SAFETY: each of these commands reads a `struct ethtool_value`, which `value` is laid out as.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })
        .with_context(|| format!("cannot set the offload {offload:?} on {interface}"))?;
    Ok(())
}

/// Creates a TAP interface in the calling thread's namespace.
pub(super) fn open_tap(interface: &str) -> Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun");
    let tap = tap.context("delay needs access to /dev/net/tun")?;
    let mut request = request(interface);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, and follows no pointer in it.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) })
        .with_context(|| format!("cannot create the TAP device {interface}"))?;
    Ok(tap)
}

fn request(interface: &str) -> libc::ifreq {
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as _;
    }
    request
}
