//! One UDP port on several planes.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use metaroce_verbs::psp::packet::FRAMING;
use metaroce_verbs::{DeviceConfig, Plane};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;

use super::path::Path;
use super::protocol::{Key, MAX_MESSAGE, Message};
use super::sealing::Sealing;
use super::sockaddr;

/// How many free ports of the first plane to try on the others.
const PORT_TRIES: usize = 32;
/// How many datagrams to take from a socket at once, so that a flood starves nothing else.
const BATCH: usize = 64;
/// Room for the bursts of a program that opens or closes many connections at once.
const RECEIVE_BUFFER: usize = 2 << 20;

#[derive(Debug)]
pub(super) enum Arrival {
    Message(Message),
    /// A message that we sent as this key found no socket.
    Refusal(Key),
    /// A sealed message found no socket. The ICMP error is not authenticated, and does not show
    /// which session sent the message.
    UnprovenRefusal,
}

/// Clones share the sockets.
#[derive(Clone, Debug)]
pub(super) struct Sockets {
    pub(super) port: u16,
    bound: Arc<[(usize, Plane, UdpSocket)]>,
    sealing: Arc<Mutex<Sealing>>,
}

impl Sockets {
    /// Binds `port`, or any one port if it is zero, on the planes of `config` that are `wanted`.
    /// If none is, nothing is bound and nothing arrives.
    pub(super) fn bind(
        config: &DeviceConfig,
        wanted: impl Fn(&Plane) -> bool,
        port: u16,
    ) -> io::Result<Self> {
        let attempt = || {
            let (mut port, mut bound) = (port, Vec::new());
            for (index, plane) in config.planes.iter().enumerate().filter(|(_, it)| wanted(it)) {
                let socket = open(plane, port)?;
                port = socket.local_addr()?.port();
                bound.push((index, plane.clone(), socket));
            }
            let sealing = Arc::new(Sealing::new(config, port).into());
            io::Result::Ok(Self { port, bound: bound.into(), sealing })
        };
        let busy = |error: &io::Error| port == 0 && error.kind() == ErrorKind::AddrInUse;
        let settled = (0..PORT_TRIES).map(|_| attempt()).find(|got| !got.as_ref().is_err_and(busy));
        settled.unwrap_or(Err(Errno::EADDRINUSE.into()))
    }

    /// Whether it has a clone.
    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.bound) > 1
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &UdpSocket> {
        self.bound.iter().map(|(.., socket)| socket)
    }

    /// A failure counts as a loss, which sessions repair.
    pub(super) fn send(&self, paths: &[Path], message: &Message) {
        paths.iter().for_each(|&path| self.sealing.lock().send(path, message));
        self.flush();
    }

    /// Sends what is due, and forgets the keys that have expired.
    pub(super) fn flush(&self) {
        for (path, bytes) in self.sealing.lock().drain() {
            if let Some((_, plane, socket)) = self.bound.iter().find(|(at, ..)| *at == path.plane) {
                let send = || socket.send_to(&bytes, plane.scoped(path.peer));
                // The first try may only report an ICMP error about an earlier datagram.
                let _ = send().or_else(|_| send());
            }
        }
    }

    /// What has come, without junk. Refusals are last, since a peer speaks before it exits.
    pub(super) fn receive(&self) -> Vec<(Path, Arrival)> {
        self.flush();
        let mut arrivals = Vec::new();
        let mut bytes = [0; MAX_MESSAGE + FRAMING];
        for &(plane, _, ref socket) in self.bound.iter() {
            for _ in 0..BATCH {
                match socket.recv_from(&mut bytes) {
                    Ok((len, peer)) => arrivals.extend(
                        (self.sealing.lock().receive(path(plane, peer), &mut bytes[..len]))
                            .map(|(path, message)| (path, Arrival::Message(message))),
                    ),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(_) => {}
                }
            }
        }
        self.flush();
        let sealed = self.sealing.lock().has_key();
        for &(plane, _, ref socket) in self.bound.iter() {
            let errors = std::iter::from_fn(|| refusal(socket).ok()).take(BATCH).flatten();
            arrivals.extend(errors.filter_map(|(peer, key)| {
                let arrival =
                    if sealed { Arrival::UnprovenRefusal } else { Arrival::Refusal(key?) };
                Some((path(plane, peer), arrival))
            }));
        }
        arrivals
    }
}

/// Drops the scope, which the plane implies, so that paths compare equal.
fn path(plane: usize, peer: SocketAddr) -> Path {
    Path { plane, peer: SocketAddr::new(peer.ip(), peer.port()) }
}

fn open(plane: &Plane, port: u16) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(plane.scoped(SocketAddr::new(plane.addr, port)))?;
    socket.set_nonblocking(true)?;
    // Failure is harmless: without these options, timeouts and repetition do the same work more
    // slowly.
    let _ = setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER);
    let _ = if plane.addr.is_ipv4() {
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)
    } else {
        setsockopt(&socket, sockopt::Ipv6RecvErr, &true)
    };
    Ok(socket)
}

/// Takes one ICMP error. If it says "port unreachable", returns the address that we wrote to, and
/// the session that wrote if the quoted message shows it.
fn refusal(socket: &UdpSocket) -> nix::Result<Option<(SocketAddr, Option<Key>)>> {
    let mut quoted = [0; MAX_MESSAGE];
    let mut parts = [IoSliceMut::new(&mut quoted)];
    let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
    let (fd, flags) = (socket.as_raw_fd(), MsgFlags::MSG_ERRQUEUE);
    let error = recvmsg::<SockaddrStorage>(fd, &mut parts, Some(&mut control), flags)?;
    let refused = error.cmsgs()?.any(|message| {
        use ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
        matches!(message, Ipv4RecvErr(why, _) | Ipv6RecvErr(why, _)
            if why.ee_errno == libc::ECONNREFUSED as u32)
    });
    let (peer, len) = (error.address.as_ref().and_then(sockaddr::internet), error.bytes);
    Ok(peer
        .filter(|_| refused)
        .map(|peer| (peer, Message::sender(&quoted[..len]).map(|(key, _)| key))))
}
