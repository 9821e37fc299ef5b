//! The peers: kernel TCP and MPTCP, set up to do their best.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use socket2::{Domain, Protocol, Socket, Type};

use super::{INTERVAL, Load, MESSAGE, SERVER, Transfer, Trial};
use crate::fabric::Fabric;
use crate::process::PATIENCE;

/// The most subflows that Linux adds to a connection.
const MAX_SUBFLOWS: usize = 8;
/// The period of the bytes sent: a prime, so that no displaced segment or message fits.
const PERIOD: usize = 65_521;

pub(super) struct Streams {
    senders: Vec<JoinHandle<io::Result<()>>>,
    receivers: Vec<JoinHandle<io::Result<Transfer>>>,
}

/// TCP's congestion control.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Tcp {
    /// It bears loss best.
    #[default]
    Bbr,
    /// What most hosts run.
    Cubic,
}

/// A Cubic flow from each client, which competes with metaroce.
pub(crate) struct Rival(Streams);

impl Rival {
    pub(crate) fn start(fabric: &Fabric, plane: usize, duration: Duration) -> Result<Self> {
        let trial = Trial { tcp: Tcp::Cubic, tcp_plane: plane, ..Trial::steady(duration) };
        start(fabric, &trial, false).map(Self)
    }

    /// Waits for its end, and says what each client achieved.
    pub(crate) fn finish(self) -> Result<Vec<Transfer>> {
        Box::new(self.0).finish()
    }
}

pub(crate) fn has_mptcp() -> bool {
    open(Domain::IPV4, true, Tcp::Bbr).is_ok()
}

/// The name of the algorithm that the peers get.
pub(crate) fn congestion_control() -> Result<String> {
    let name = open(Domain::IPV4, false, Tcp::Bbr)?.tcp_congestion()?;
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
}

fn open(domain: Domain, multipath: bool, tcp: Tcp) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM, multipath.then_some(Protocol::MPTCP))?;
    match tcp {
        // Without BBR the default stays, and the report names it.
        Tcp::Bbr => _ = socket.set_tcp_congestion(b"bbr"),
        Tcp::Cubic => socket.set_tcp_congestion(b"cubic")?,
    }
    Ok(socket)
}

pub(super) fn start(fabric: &Fabric, trial: &Trial, multipath: bool) -> Result<Streams> {
    if multipath {
        offer_paths(fabric)?;
    }
    // Subflows arrive at the other planes' addresses too.
    let any: IpAddr =
        if fabric.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let any_port = SocketAddr::new(any, 0);
    let socket = |host| {
        fabric.host(host).enter(|| Ok(open(Domain::for_address(any_port), multipath, trial.tcp)?))
    };
    let listener = socket(SERVER)?;
    listener.bind(&any_port.into())?;
    listener.listen(MAX_SUBFLOWS as i32)?;
    let port = listener.local_addr()?.as_socket().map_or(0, |address| address.port());
    let address = SocketAddr::new(fabric.address(SERVER, trial.tcp_plane), port).into();
    let mut pairs = Vec::new();
    for host in SERVER + 1..fabric.hosts {
        let client = socket(host)?;
        client.connect_timeout(&address, PATIENCE)?;
        let server = listener.accept()?.0;
        pairs.push(if trial.pull { (server, client) } else { (client, server) });
    }
    let (start, duration) = (Instant::now(), trial.duration);
    let mut streams = Streams { senders: Vec::new(), receivers: Vec::new() };
    for (sender, receiver) in pairs {
        // Subflows can join only while the port is listening.
        let listener = listener.try_clone()?;
        streams.senders.push(thread::spawn(move || send(sender, start + duration)));
        streams.receivers.push(thread::spawn(move || {
            let _listener = listener;
            receive(receiver, start, duration)
        }));
    }
    Ok(streams)
}

/// Has the server announce a path on each plane, or as many ports as it may where ECMP hashes them.
fn offer_paths(fabric: &Fabric) -> Result<()> {
    let limits =
        format!("mptcp limits set subflows {MAX_SUBFLOWS} add_addr_accepted {MAX_SUBFLOWS}");
    for host in 0..fabric.hosts {
        fabric.host(host).ip(&limits)?;
        // Give up on a silent subflow after one timeout instead of four.
        fabric.host(host).sysctl(&[("mptcp/stale_loss_cnt", "1")])?;
    }
    let paths = if fabric.spines.is_empty() { fabric.planes } else { MAX_SUBFLOWS };
    let mut endpoints = String::from("mptcp endpoint flush\n");
    for path in 1..paths.min(MAX_SUBFLOWS) {
        let address = fabric.address(SERVER, path % fabric.planes);
        let port =
            if path < fabric.planes { String::new() } else { format!("port {}", 9000 + path) };
        endpoints += &format!("mptcp endpoint add {address} {port} signal\n");
    }
    fabric.host(SERVER).ip(&endpoints).map(drop)
}

/// One period of the stream and a message more, so that a message can start anywhere in it.
fn pattern() -> Vec<u8> {
    let byte = |index: usize| (((index % PERIOD) as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..PERIOD + MESSAGE).map(byte).collect()
}

/// Turns "nothing yet" into no bytes.
fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}

fn send(mut socket: Socket, end: Instant) -> io::Result<()> {
    socket.set_write_timeout(Some(INTERVAL * 10))?;
    // Reset on closing, so that what is still queued does not disturb the next trial.
    socket.set_linger(Some(Duration::ZERO))?;
    let (pattern, mut sent) = (pattern(), 0);
    while Instant::now() < end {
        match progress(socket.write(&pattern[sent % PERIOD..][..MESSAGE])) {
            Err(error) if Instant::now() < end => return Err(error),
            written => sent += written.unwrap_or(0),
        }
    }
    Ok(())
}

fn receive(mut socket: Socket, start: Instant, duration: Duration) -> io::Result<Transfer> {
    socket.set_read_timeout(Some(INTERVAL * 10))?;
    let (pattern, mut buffer) = (pattern(), vec![0; MESSAGE]);
    let mut transfer = Transfer { verified: true, ..Transfer::default() };
    let (mut received, mut completed_at) = (0, Duration::ZERO);
    loop {
        let result = progress(socket.read(&mut buffer[received % MESSAGE..]));
        let now = start.elapsed().min(duration);
        transfer.max_stall = transfer.max_stall.max(now - completed_at);
        if now == duration {
            return Ok(transfer);
        }
        let len = result?;
        received += len;
        if len > 0 && received % MESSAGE == 0 {
            transfer.verified &= buffer == pattern[(received - MESSAGE) % PERIOD..][..MESSAGE];
            completed_at = now;
            let index = (now.as_nanos() / INTERVAL.as_nanos()) as usize;
            transfer.timeline.resize(index + 1, 0.0);
            transfer.timeline[index] += MESSAGE as f64 * 8.0 / INTERVAL.as_nanos() as f64;
        }
    }
}

impl Load for Streams {
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    fn drain(&self, _: usize, _: usize, _: bool) -> Result<()> {
        bail!("only metaroce's planes can be drained")
    }

    fn finish(self: Box<Self>) -> Result<Vec<Transfer>> {
        fn join<T>(thread: JoinHandle<io::Result<T>>) -> Result<T> {
            Ok(thread.join().expect("a stream does not panic")?)
        }
        self.senders.into_iter().try_for_each(join)?;
        self.receivers.into_iter().map(join).collect()
    }
}
