//! The side that listens.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Mutex;
use tokio::time::{Sleep, sleep};

use super::devices::Devices;
use super::link::{Deadline, Link, resolve};
use super::reactor::{block_on, run};
use super::request::Host;
use super::{ConnectError, ConnectOptions, Connection, Request};
use crate::{Error, Result};

/// How many handshakes a listener has under way at once. Further clients wait in the kernel's
/// queue, and push out handshakes that stall.
pub const MAX_PENDING: usize = 128;
/// How long a handshake may stall before a newcomer takes its place.
const GRACE: Duration = Duration::from_secs(1);
/// Replaces [`GRACE`] from when a handshake is pushed out until the kernel's queue is empty. A full
/// queue of stalling clients then clears in about a second, well within a good client's timeout.
const SHORT_GRACE: Duration = Duration::from_millis(100);
/// The length of the kernel's queue.
const BACKLOG: u32 = 1024;

/// Listens for [`connect`](crate::connect) on the TCP address `addr`, which is a [`SocketAddr`]
/// or text such as `0.0.0.0:7471`. Port zero picks a free one.
pub fn listen(addr: impl Display, options: &ConnectOptions) -> Result<Listener> {
    block_on(listen_async(addr, options))
}

/// Like [`listen`], but does not block while a host name is looked up.
pub async fn listen_async(addr: impl Display, options: &ConnectOptions) -> Result<Listener> {
    let name = addr.to_string();
    run(async {
        let addrs = resolve(name, Deadline::after(options.timeout)).await?;
        // A name may have addresses of a family that this host lacks.
        let mut attempts = addrs.iter().map(|&addr| bind(addr));
        let usable = attempts.find(|outcome| !matches!(outcome, Err(ConnectError::NotLocal(_))));
        let (socket, addr) = usable.unwrap_or(Err(ConnectError::NotLocal(addrs[0])))?;
        let host = Arc::new(Host { devices: Devices::new(options)?, options: options.clone() });
        let spare = socket.as_fd().try_clone_to_owned().ok();
        let lobby = Lobby { socket, addr, host, pending: VecDeque::new(), grace: GRACE, spare };
        Ok(Listener { addr, lobby: Mutex::new(lobby) })
    })
    .await
}

/// What [`listen_async`] would try to bind for `name`: at least one address.
pub(crate) async fn addresses(name: String, options: &ConnectOptions) -> Result<Vec<SocketAddr>> {
    run(async { Ok(resolve(name, Deadline::after(options.timeout)).await?) }).await
}

fn bind(addr: SocketAddr) -> Result<(TcpListener, SocketAddr), ConnectError> {
    let attempt = || {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(addr)?;
        let bound = socket.local_addr()?;
        Ok((socket.listen(BACKLOG)?, bound))
    };
    attempt().map_err(|error: std::io::Error| match error.kind() {
        ErrorKind::AddrInUse => ConnectError::PortBusy(addr),
        ErrorKind::AddrNotAvailable => ConnectError::NotLocal(addr),
        _ if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => ConnectError::NotLocal(addr),
        _ => ConnectError::Listen { addr, error },
    })
}

/// A TCP port that clients connect to. Dropping it leaves its connections alone.
///
/// Handshakes advance side by side while a call waits. A client that stalls, sends junk or does
/// not match is logged and dropped, and the call goes on waiting; only a fault on our own side
/// makes it fail. Calls from several threads take turns.
///
/// [`accept`](Self::accept) takes any client. [`request`](Self::request) lets you look first:
///
/// ```
/// use metaroce_verbs::{ConnectOptions, connect, listen};
///
/// let listener = listen("127.0.0.1:0", &ConnectOptions::new())?;
/// let addr = listener.local_addr();
/// let clients = std::thread::spawn(move || {
///     ["rank 9", "rank 1"].map(|name| connect(addr, &ConnectOptions::new().private_data(name)))
/// });
/// let _server = loop {
///     let request = listener.request()?;
///     match request.private_data() {
///         b"rank 1" => break request.accept(b"welcome")?,
///         _ => request.reject("no such rank"),
///     }
/// };
///
/// let [refused, accepted] = clients.join().unwrap();
/// assert!(refused.is_err_and(|error| error.to_string().ends_with("no such rank")));
/// assert_eq!(accepted?.peer.private_data, "welcome");
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
pub struct Listener {
    addr: SocketAddr,
    lobby: Mutex<Lobby>,
}

impl Listener {
    /// The address that it listens on, with the port that it got.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Waits for a client and connects a new queue pair to it. Both are then in RTS.
    pub fn accept(&self) -> Result<Connection> {
        block_on(self.accept_async())
    }

    /// Like [`accept`](Self::accept), under any runtime. Dropping the future loses no client.
    pub async fn accept_async(&self) -> Result<Connection> {
        self.wait(Lobby::poll_connection).await
    }

    /// Waits for a client, and leaves it to the caller whether and how to accept it.
    pub fn request(&self) -> Result<Request> {
        block_on(self.request_async())
    }

    /// Like [`request`](Self::request), under any runtime. Dropping the future loses no client.
    pub async fn request_async(&self) -> Result<Request> {
        self.wait(Lobby::poll_request).await
    }

    async fn wait<T>(
        &self,
        poll: impl Fn(&mut Lobby, &mut Context<'_>) -> Poll<Result<T>>,
    ) -> Result<T> {
        let mut lobby = self.lobby.lock().await;
        run(poll_fn(|context| poll(&mut lobby, context))).await
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("addr", &self.addr).finish_non_exhaustive()
    }
}

type Step<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

enum Stage {
    Reading(Step<Request>),
    Accepting(Step<Connection>),
}

struct Handshake {
    stage: Stage,
    /// Until this ends, no newcomer pushes it out.
    grace: Pin<Box<Sleep>>,
}

/// The socket and the handshakes under way, which outlast any one call.
struct Lobby {
    socket: TcpListener,
    addr: SocketAddr,
    host: Arc<Host>,
    /// Oldest first.
    pending: VecDeque<Handshake>,
    grace: Duration,
    /// A descriptor in reserve. It is closed when there are no others left, so that a client can
    /// still be accepted and told why it is refused.
    spare: Option<OwnedFd>,
}

impl Lobby {
    fn poll_connection(&mut self, context: &mut Context<'_>) -> Poll<Result<Connection>> {
        loop {
            let finished = self.poll_pending(|stage| match stage {
                Stage::Accepting(step) => step.as_mut().poll(context),
                Stage::Reading(_) => Poll::Pending,
            });
            if finished.is_ready() {
                return finished;
            }
            let request = ready!(self.poll_request(context))?;
            let reply = self.host.options.private_data.clone();
            let step = Box::pin(async move { request.accept_async(&reply).await });
            self.pending.push_back(Handshake::new(Stage::Accepting(step), self.grace));
        }
    }

    fn poll_request(&mut self, context: &mut Context<'_>) -> Poll<Result<Request>> {
        loop {
            let read = self.poll_pending(|stage| match stage {
                Stage::Reading(step) => step.as_mut().poll(context),
                Stage::Accepting(_) => Poll::Pending,
            });
            if read.is_ready() {
                return read;
            }
            ready!(self.poll_newcomer(context))?;
        }
    }

    /// Removes and returns the first handshake that `poll` finishes. Those that fail by their
    /// peer's fault are logged and dropped.
    fn poll_pending<T>(
        &mut self,
        mut poll: impl FnMut(&mut Stage) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        let mut place = 0;
        while let Some(handshake) = self.pending.get_mut(place) {
            let Poll::Ready(outcome) = poll(&mut handshake.stage) else {
                place += 1;
                continue;
            };
            self.pending.remove(place);
            match outcome {
                Err(error @ (Error::Connect(_) | Error::Unreachable { .. } | Error::NoPath(_))) => {
                    tracing::warn!(listener = %self.addr, "a client failed to connect: {error}");
                }
                outcome => return Poll::Ready(outcome),
            }
        }
        Poll::Pending
    }

    fn poll_newcomer(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.pending.len() == MAX_PENDING {
            ready!(self.pending[0].grace.as_mut().poll(context));
        }
        let deadline = Deadline::after(self.host.options.timeout);
        let Poll::Ready(accepted) = self.socket.poll_accept(context) else {
            self.grace = GRACE;
            return Poll::Pending;
        };
        let link = match accepted {
            Ok((stream, _)) => Link::new(stream, deadline).ok(),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => None,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return self
                    .turn_away(context, deadline)
                    .map(|()| Err(ConnectError::NoDescriptors.into()));
            }
            Err(error) => Err(ConnectError::Listen { addr: self.addr, error })?,
        };
        // There is no link if the client has hung up already.
        if let Some(link) = link {
            if self.pending.len() == MAX_PENDING {
                tracing::warn!(listener = %self.addr, "too many handshakes; dropped the oldest");
                self.pending.pop_front();
                self.grace = SHORT_GRACE;
            }
            let step = Box::pin(Request::read(link, Arc::clone(&self.host)));
            self.pending.push_back(Handshake::new(Stage::Reading(step), self.grace));
        }
        Poll::Ready(Ok(()))
    }

    /// Tells the next client that there is no descriptor for it. The kernel reports that lack
    /// before it looks for a client, so there may be none.
    fn turn_away(&mut self, context: &mut Context<'_>, deadline: Deadline) -> Poll<()> {
        self.spare = None;
        let turned_away = self.socket.poll_accept(context).map(|accepted| {
            if let Ok(link) = accepted.and_then(|(stream, _)| Link::new(stream, deadline)) {
                link.reject(&ConnectError::NoDescriptors.to_string());
            }
        });
        self.spare = self.socket.as_fd().try_clone_to_owned().ok();
        turned_away
    }
}

impl Handshake {
    fn new(stage: Stage, grace: Duration) -> Self {
        Self { stage, grace: Box::pin(sleep(grace)) }
    }
}
