//! More listening sockets on a plane's one UDP port.
//!
//! Most hosts grant a socket 208 KiB, which holds a few trains and so keeps a sender's window small.
//! The limit is for each socket, so a plane that gets little listens on several.

use std::io;

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_H, BPF_K, BPF_LD, BPF_MOD, BPF_RET, SKF_NET_OFF};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use super::listener::{self, optional};
use super::{Plane, SocketOptions};

/// The capacity beyond which more sockets gain nothing.
const PLENTY: usize = 1 << 20;
const MAX_FOR_A_PLANE: usize = 8;
/// The most listening sockets of a device.
pub(super) const MAX_LISTENERS: usize = 32;

/// `listeners` comes with one socket for each plane. This adds the same number for each, in the
/// planes' order, so that a socket's index modulo the number of planes is its plane.
pub(super) fn add(
    listeners: &mut Vec<Socket>,
    planes: &[Plane],
    udp_port: u16,
    options: &SocketOptions,
) {
    let each = listeners.iter().map(listener::capacity).min().unwrap_or(PLENTY);
    let wanted =
        PLENTY.div_ceil(each.max(1)).min(MAX_FOR_A_PLANE).min(MAX_LISTENERS / planes.len());
    // The first socket was bound without `SO_REUSEPORT`, to be sure that no other device has the
    // port.
    if wanted < 2
        || !listeners.iter().all(|first| optional("SO_REUSEPORT", first.set_reuse_port(true)))
    {
        return;
    }
    let sibling = |plane: &Plane| {
        let socket = plane.socket()?;
        socket.set_reuse_port(true)?;
        listener::bind(socket, plane, udp_port, options)
    };
    for _ in 1..wanted {
        let round: io::Result<Vec<_>> = planes.iter().map(sibling).collect();
        if !optional("more listening sockets", round.map(|round| listeners.extend(round))) {
            break;
        }
    }
    let count = listeners.len() / planes.len();
    for (first, plane) in listeners.iter().zip(planes) {
        optional("an even spread", spread_by_source_port(first, plane, count));
    }
}

/// Has the kernel pick the socket by source port modulo `count`. A sender's ports are consecutive,
/// so this spreads its flows evenly, which the kernel's own hash would not. A flow still keeps to
/// one socket, and so keeps its order.
fn spread_by_source_port(first: &Socket, plane: &Plane, count: usize) -> io::Result<()> {
    let ip_header = if plane.addr.is_ipv4() { 20 } else { 40 };
    let mut program = [
        (BPF_LD | BPF_H | BPF_ABS, (SKF_NET_OFF + ip_header) as u32),
        (BPF_ALU | BPF_MOD | BPF_K, count as u32),
        (BPF_RET | BPF_A, 0),
    ]
    .map(|(code, k)| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k });
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    Ok(setsockopt(first, sockopt::AttachReusePortCbpf, &program)?)
}
