//! The listening sockets: one or [more](super::siblings) on each plane, all with the same UDP port.

use std::io::{self, ErrorKind};

use socket2::Socket;

use super::{OpenError, Plane, SocketOptions, sys};

/// Binds the first port of the range that is free on every plane.
pub(super) fn bind_all(
    planes: &[Plane],
    options: &SocketOptions,
) -> Result<(u16, Vec<Socket>), OpenError> {
    let (first, last) = options.udp_ports.clone().into_inner();
    let mut failure = OpenError::PortRange { first, last };
    if first == 0 {
        return Err(failure);
    }
    for udp_port in first..=last {
        let sockets = planes.iter().map(|plane| {
            let bound = plane.socket().and_then(|socket| bind(socket, plane, udp_port, options));
            bound.map_err(|error| match error.kind() {
                ErrorKind::AddrInUse => OpenError::PortsBusy { addr: plane.addr, first, last },
                _ => OpenError::bind(plane.addr, udp_port, error),
            })
        });
        match sockets.collect() {
            Err(busy @ OpenError::PortsBusy { .. }) => failure = busy,
            result => return Ok((udp_port, result?)),
        }
    }
    Err(failure)
}

pub(super) fn bind(
    socket: Socket,
    plane: &Plane,
    udp_port: u16,
    options: &SocketOptions,
) -> io::Result<Socket> {
    socket.bind(&plane.local(udp_port))?;
    // The kernel takes an `int`, and doubles it.
    let size = options.receive_buffer.min(i32::MAX as usize / 2);
    // A process with CAP_NET_ADMIN is not held to `rmem_max`.
    let forced = sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, size as _);
    optional("SO_RCVBUF", forced.or_else(|_| socket.set_recv_buffer_size(size)));
    let ecn = if plane.addr.is_ipv4() {
        socket.set_recv_tos_v4(true)
    } else {
        socket.set_recv_tclass_v6(true)
    };
    optional("reading ECN", ecn);
    if plane.addr.is_ipv6() {
        // A NIC may leave the checksum at zero (4.1), which Linux otherwise drops over IPv6.
        let unchecked = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1);
        optional("zero checksums", unchecked);
    }
    Ok(socket)
}

/// Whether a tuning option took effect. Sandboxes refuse some, which is never fatal.
pub(super) fn optional(feature: &str, result: io::Result<()>) -> bool {
    result.inspect_err(|error| tracing::debug!(%error, "doing without {feature}")).is_ok()
}

/// Asks the kernel to deliver runs of datagrams as one buffer, and returns whether it will.
pub(super) fn enable_gro(socket: &Socket) -> bool {
    optional("GRO", sys::set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1))
}

/// The payload bytes that the socket's receive buffer holds, in datagrams of 1 KiB or more.
///
/// The kernel charges a datagram a little over twice its length at worst, and takes its time to
/// credit up to a quarter of the buffer after it has been read.
pub(super) fn capacity(socket: &Socket) -> usize {
    const USUAL_DEFAULT: usize = 208 * 1024;
    socket.recv_buffer_size().unwrap_or(USUAL_DEFAULT) / 3
}

/// How many buffers the kernel has dropped at this socket. It counts in 32 bits.
pub(super) fn drops(socket: &Socket) -> u64 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    sys::option::<[u32; DROPS + 1]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)
        .map_or(0, |info| info[DROPS].into())
}
