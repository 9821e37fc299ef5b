//! Where rank 0 listens, and how the others reach it.

use std::io::{self, ErrorKind};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};

use super::Launch;
use super::channel::until;
use crate::{Fault, Result};

const CONNECT_PAUSE: Duration = Duration::from_millis(50);
const CONNECT_ATTEMPT: Duration = Duration::from_secs(3);

/// Where rank 0 waits for the others.
///
/// A name may not resolve yet, and may give each host another of our addresses, of either family.
/// So for a name it listens on all of them, unless another program has the port on some.
pub(super) fn listen(launch: &Launch) -> Result<TcpListener> {
    let Launch { host, port, .. } = launch;
    let exactly = || TcpListener::bind(&resolve(launch)?[..]);
    let listener = match bare(host).parse::<IpAddr>().is_err() && !host.contains("localhost") {
        true => listen_everywhere(*port).or_else(|error| exactly().map_err(|_| error)),
        false => exactly(),
    };
    listener.map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => "name a free port in METAROCE_MASTER_PORT",
            _ => "MASTER_ADDR must name the host of rank 0",
        };
        Fault::setup(0, format!("it cannot listen at {host} port {port}: {error}; {advice}")).into()
    })
}

fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(1)?;
    Ok(socket.into())
}

/// Tries until `deadline`, since rank 0 may start last, and even its name may not exist yet.
pub(super) fn connect(launch: &Launch, deadline: Instant) -> io::Result<TcpStream> {
    let attempt = |address: &SocketAddr| {
        let stream = TcpStream::connect_timeout(address, until(deadline).min(CONNECT_ATTEMPT))?;
        // With nobody listening on a local port, a socket can be given that port and meet itself.
        if stream.local_addr()? == *address {
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true).map(|()| stream)
    };
    let first_of = |addresses: &[SocketAddr]| {
        let none = Err(ErrorKind::NotFound.into());
        addresses.iter().fold(none, |outcome, address| outcome.or_else(|_| attempt(address)))
    };
    loop {
        let outcome = resolve(launch).and_then(|addresses| {
            let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(SocketAddr::is_ipv4);
            // All ranks need one family, so IPv4 is tried again in case rank 0 has just started.
            first_of(&v4).or_else(|error| match first_of(&v6) {
                Ok(stream) if error.kind() == ErrorKind::ConnectionRefused => {
                    first_of(&v4).or(Ok(stream))
                }
                Err(_) if !v4.is_empty() => Err(error),
                outcome => outcome,
            })
        });
        if outcome.is_ok() || Instant::now() + CONNECT_PAUSE >= deadline {
            return outcome;
        }
        sleep(CONNECT_PAUSE);
    }
}

/// Whether rank 0 is said to be at an address that other hosts can use too.
pub(super) fn is_public(launch: &Launch) -> bool {
    resolve(launch).is_ok_and(|addresses| addresses.iter().any(|it| !it.ip().is_loopback()))
}

fn resolve(launch: &Launch) -> io::Result<Vec<SocketAddr>> {
    Ok((bare(&launch.host), launch.port).to_socket_addrs()?.collect())
}

/// Without the brackets that an IPv6 address may have.
pub(super) fn bare(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

pub(super) fn local_address(stream: &TcpStream) -> io::Result<IpAddr> {
    Ok(stream.local_addr()?.ip().to_canonical())
}

/// Our address on the way to `remote`. Nothing is sent.
pub(super) fn route_to(remote: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect((remote, 9))?;
    Ok(socket.local_addr()?.ip())
}
