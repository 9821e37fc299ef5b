//! The watcher's end: finding devices, and asking them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::{fs, process};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{DRAIN, OK, Quiet, SNAPSHOT, TIMEOUT, UNDRAIN, may_use, our_uid, peer_of};

/// Starts a socket's name. The digit is the version of the exchange.
const PREFIX: &str = "metaroce1/";
/// Above the snapshot of a device that has all the queue pairs it can, each with 64 flows.
const MAX_ANSWER: u64 = 1 << 30;

/// A device that some process has open, as the name of its socket describes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// The process, by its number in its own PID namespace.
    pub pid: u32,
    /// The device's first plane and its UDP port.
    pub addr: SocketAddr,
    /// The user that the process runs as.
    pub uid: u32,
    /// Random, so that nobody can take the name first.
    nonce: u64,
}

/// The devices in this network namespace that this user may watch. It connects to none of them.
pub fn targets() -> io::Result<Vec<Target>> {
    // Other sockets' names may be any bytes.
    let table = fs::read("/proc/thread-self/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    let mut targets = Vec::from_iter(names.filter_map(Target::from_name));
    targets.retain(|target| may_use(our_uid(), target.uid));
    // An accepted connection is listed under its listener's name.
    targets.sort_unstable();
    targets.dedup();
    Ok(targets)
}

impl Target {
    pub(super) fn ours(addr: SocketAddr) -> io::Result<Self> {
        let nonce = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self { pid: process::id(), addr, uid: our_uid(), nonce })
    }

    fn name(&self) -> String {
        format!("{PREFIX}{}/{}/{}/{:x}", self.uid, self.pid, self.addr, self.nonce)
    }

    fn from_name(name: &str) -> Option<Self> {
        let mut parts = name.strip_prefix(PREFIX)?.splitn(4, '/');
        Some(Self {
            uid: parts.next()?.parse().ok()?,
            pid: parts.next()?.parse().ok()?,
            addr: parts.next()?.parse().ok()?,
            nonce: u64::from_str_radix(parts.next()?, 16).ok()?,
        })
    }

    pub(super) fn bind(&self) -> io::Result<UnixListener> {
        UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(self.name())?)
    }

    /// The device's counters, planes, queue pairs and flows, as the JSON object that
    /// `docs/operations.md` describes. It is cut short if the device closes meanwhile.
    pub fn snapshot(&self) -> io::Result<String> {
        self.ask(SNAPSHOT)
    }

    /// Calls [`Context::set_drained`](crate::Context::set_drained) in the other process.
    pub fn set_drained(&self, port: u8, drained: bool) -> io::Result<()> {
        self.ask(&format!("{} {port}", if drained { DRAIN } else { UNDRAIN })).map(drop)
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        // This also limits the wait for a stopped process whose queue of connections is full.
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.connect(&SockAddr::unix(format!("\0{}", self.name()))?)?;
        let stream = UnixStream::from(OwnedFd::from(socket));
        // Anyone can make a socket of any name.
        if peer_of(&stream)?.uid() != self.uid {
            let why = "the socket belongs to another user than its name says";
            return Err(io::Error::new(ErrorKind::PermissionDenied, why));
        }
        Ok(stream)
    }

    fn ask(&self, request: &str) -> io::Result<String> {
        let mut answer = String::new();
        let exchanged = self.connect().and_then(|stream| {
            Quiet(&stream).write_all(format!("{request}\n").as_bytes())?;
            stream.take(MAX_ANSWER).read_to_string(&mut answer)
        });
        let (kind, why) = match exchanged.as_ref().map_err(io::Error::kind) {
            Ok(_) if answer.starts_with(OK) => return Ok(answer.split_off(OK.len())),
            Ok(1..) => {
                let printable = answer.chars().filter(|c| !c.is_control()).take(200);
                return Err(io::Error::other(String::from_iter(printable)));
            }
            Err(ErrorKind::WouldBlock) => (ErrorKind::TimedOut, "the process does not answer"),
            Ok(0)
            | Err(
                ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe,
            ) => (ErrorKind::NotFound, "the device has closed"),
            Err(_) => return exchanged.map(|_| answer),
        };
        Err(io::Error::new(kind, why))
    }
}
