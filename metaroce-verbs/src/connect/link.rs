//! The TCP connection that one handshake runs over.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use metaroce::psp::Failure;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::ConnectError;
use super::message::{Fault, HEADER_LEN, Header, MAGIC, Message};
use super::secure::SecureStream;
use crate::{Error, Keys, Mismatch};

/// Longer timeouts are cut to this, so that no sum overflows.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// When to give up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline {
    pub(super) at: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(super) fn after(timeout: Duration) -> Self {
        Self { at: Instant::now() + timeout.min(LONGEST_TIMEOUT), timeout }
    }

    /// Awaits input or output with `peer`, and explains its failure.
    pub(super) async fn limit<T>(
        self,
        peer: SocketAddr,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, ConnectError> {
        let late = |_| ConnectError::TimedOut { peer, timeout: self.timeout };
        let outcome = tokio::time::timeout_at(self.at, work).await.map_err(late)?;
        outcome.map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => ConnectError::Refused(peer),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                ConnectError::Closed(peer)
            }
            _ => ConnectError::Io { peer, error },
        })
    }
}

/// The addresses of `name`, of which there is at least one.
pub(super) async fn resolve(
    name: String,
    deadline: Deadline,
) -> Result<Vec<SocketAddr>, ConnectError> {
    let lookup = async {
        let host = tokio::net::lookup_host(metaroce::device::with_numeric_scope(&name));
        let found = tokio::time::timeout_at(deadline.at, host).await??;
        let addrs: Vec<_> = found.collect();
        if addrs.is_empty() { Err(io::Error::other("it has no address")) } else { Ok(addrs) }
    };
    lookup.await.map_err(|error| ConnectError::Resolve { name, error })
}

#[derive(Debug)]
pub(super) struct Link {
    stream: SecureStream,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) deadline: Deadline,
}

impl Link {
    pub(super) fn new(stream: TcpStream, deadline: Deadline) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let (local, peer) = (unmapped(stream.local_addr()?), unmapped(stream.peer_addr()?));
        Ok(Self { stream: SecureStream::new(stream), local, peer, deadline })
    }

    /// With `keys`, proves them to the listener and seals all that follows.
    pub(super) async fn secure_as_client(
        &mut self,
        keys: Option<&Keys>,
    ) -> Result<(), ConnectError> {
        let Some(keys) = keys else { return Ok(()) };
        let outcome = self.deadline.limit(self.peer, self.stream.initiate(keys)).await?;
        if self.stream.has_unread() {
            // A listener that is short of resources says so before any handshake. That message is
            // not authenticated, which is safe because reading it can only give an error.
            return self.receive(|_| None).await;
        }
        outcome.map_err(|failure| self.explain(failure))
    }

    /// Takes the client only if it has one of `keys`, or if neither side has any.
    pub(super) async fn secure_as_listener(
        &mut self,
        keys: Option<&Keys>,
    ) -> Result<(), ConnectError> {
        let outcome = self.deadline.limit(self.peer, self.stream.respond(keys)).await?;
        if let Err(Failure::Mismatch(mismatch)) = outcome {
            if mismatch == Mismatch::TheyHaveNone {
                // Its request is read first, since closing on unread bytes would lose the rejection.
                self.receive(Some).await?;
                self.reject(&format!("it {}", mismatch.as_seen_by_peer()));
            }
            mismatch.report(self.peer.ip());
        }
        outcome.map_err(|failure| self.explain(failure))
    }

    fn explain(&self, failure: Failure) -> ConnectError {
        let peer = self.peer;
        match failure {
            Failure::Mismatch(mismatch) => ConnectError::Key { peer, mismatch },
            Failure::Unproven => {
                ConnectError::Malformed { peer, what: "it does not prove the key" }
            }
        }
    }

    /// Whether both ends are on this host, and so mean the same by a loopback address.
    pub(super) fn is_within_host(&self) -> bool {
        self.peer.ip().is_loopback() || self.peer.ip() == self.local.ip()
    }

    pub(super) async fn send(&mut self, message: &Message) -> Result<(), ConnectError> {
        self.deadline.limit(self.peer, self.stream.write_all(message.encode())).await
    }

    /// The next message, if `expect` takes it. A rejection is an error.
    pub(super) async fn receive<T>(
        &mut self,
        expect: impl FnOnce(Message) -> Option<T>,
    ) -> Result<T, ConnectError> {
        let peer = self.peer;
        let explain = |fault| match fault {
            Fault::Foreign => ConnectError::NotMetaroce(peer),
            Fault::Version(version) => ConnectError::Version { peer, version },
            Fault::Malformed(what) => ConnectError::Malformed { peer, what },
        };
        // The magic comes first and alone, since another protocol's greeting may be short.
        let mut header = [0; HEADER_LEN];
        self.fill(&mut header[..MAGIC.len()]).await?;
        if header.starts_with(&MAGIC) {
            self.fill(&mut header[MAGIC.len()..]).await?;
        }
        let header = Header::decode(header).map_err(explain)?;
        let mut body = vec![0; header.body_len];
        self.fill(&mut body).await?;
        match Message::decode(header, &body).map_err(explain)? {
            Message::Reject(reason) => Err(ConnectError::Rejected { peer, reason }),
            message => expect(message).ok_or(explain(Fault::Malformed("a message is out of turn"))),
        }
    }

    async fn fill(&mut self, bytes: &mut [u8]) -> Result<(), ConnectError> {
        self.deadline.limit(self.peer, self.stream.read_exact(bytes)).await
    }

    /// Tells the peer why there will be no connection. The message is small enough for the
    /// socket to take at once, and a peer that is gone needs no reason.
    pub(super) fn reject(&self, reason: &str) {
        let _ = self.stream.write_now(Message::Reject(reason.to_owned()).encode());
    }

    /// Returns `outcome`. If that is a failure that the peer cannot know of, this first tells the
    /// peer why.
    pub(super) fn report<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        use ConnectError::{Closed, Key, NotMetaroce, Rejected};
        match &outcome {
            Ok(_)
            | Err(Error::Connect(Closed(_) | Key { .. } | NotMetaroce(_) | Rejected { .. })) => {}
            Err(Error::Connect(ConnectError::TimedOut { .. })) => self.reject("set-up timed out"),
            Err(error) => self.reject(&error.to_string()),
        }
        outcome
    }
}

fn unmapped(mut addr: SocketAddr) -> SocketAddr {
    addr.set_ip(addr.ip().to_canonical());
    addr
}
