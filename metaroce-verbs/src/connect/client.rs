//! The side that connects.

use std::fmt::Display;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::Instant;

use super::connection::Unconnected;
use super::devices::Devices;
use super::exchange::initiate;
use super::link::{Deadline, Link, resolve};
use super::reactor::{block_on, run};
use super::{ConnectError, ConnectOptions, Connection, Peer};
use crate::{Qp, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Connects a new queue pair to the [`Listener`](crate::Listener) at `addr`, which is a
/// [`SocketAddr`] or text such as `host:7471`. When it returns, both sides are in RTS.
///
/// ```
/// use metaroce_verbs::{BytesMut, ConnectOptions, RecvWr, SendWr, connect, listen};
///
/// let listener = listen("127.0.0.1:0", &ConnectOptions::new())?;
/// let addr = listener.local_addr();
/// let accepting = std::thread::spawn(move || listener.accept());
/// let client = connect(addr, &ConnectOptions::new())?;
/// let server = accepting.join().unwrap()?;
///
/// server.qp.post_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
/// client.qp.post_send(SendWr::send(2, b"hello"))?;
/// assert_eq!(server.cq.wait().ok()?.data(), Some(&b"hello"[..]));
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
pub fn connect(addr: impl Display, options: &ConnectOptions) -> Result<Connection> {
    block_on(connect_async(addr, options))
}

/// Like [`connect`], under tokio or any other runtime.
pub async fn connect_async(addr: impl Display, options: &ConnectOptions) -> Result<Connection> {
    let name = addr.to_string();
    run(async {
        let devices = Devices::new(options)?;
        let mut link = dial(name, options).await?;
        link.secure_as_client(devices.config().keys.as_ref()).await?;
        let queues = Unconnected::new(&devices.pd(link.local)?, options)?;
        let outcome = initiate(&mut link, &queues.qp, options).await;
        Ok(queues.connected_to(link.report(outcome)?))
    })
    .await
}

impl Qp {
    /// Connects this queue pair, with all its tags, to the listener at `addr`.
    ///
    /// It must be in RESET, or in INIT if receives are to be posted first. A failure leaves it as
    /// it was, unless it comes in the last step; then it is in ERROR.
    pub fn connect(&self, addr: impl Display, options: &ConnectOptions) -> Result<Peer> {
        block_on(self.connect_async(addr, options))
    }

    /// Like [`connect`](Self::connect), under tokio or any other runtime.
    pub async fn connect_async(
        &self,
        addr: impl Display,
        options: &ConnectOptions,
    ) -> Result<Peer> {
        let name = addr.to_string();
        run(async {
            let mut link = dial(name, options).await?;
            link.secure_as_client(self.pd().context().config().keys.as_ref()).await?;
            let outcome = initiate(&mut link, self, options).await;
            link.report(outcome)
        })
        .await
    }
}

/// Tries each address of `name` in turn. With `options.retry`, it tries again for as long as one of
/// them refuses the connection.
async fn dial(name: String, options: &ConnectOptions) -> Result<Link, ConnectError> {
    let deadline = Deadline::after(options.timeout);
    let addrs = resolve(name, deadline).await?;
    loop {
        let mut failure = None;
        for &addr in &addrs {
            match deadline.limit(addr, open(addr, deadline)).await {
                Ok(link) => return Ok(link),
                Err(_) if matches!(failure, Some(ConnectError::Refused(_))) => {}
                Err(error) => failure = Some(error),
            }
        }
        let failure = failure.expect("a name that resolves has an address");
        // The last try must have time to be refused, or it would be reported as a timeout.
        let has_time = Instant::now() + 2 * RETRY_INTERVAL < deadline.at;
        if !(options.retry && has_time && matches!(failure, ConnectError::Refused(_))) {
            return Err(failure);
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn open(addr: SocketAddr, deadline: Deadline) -> std::io::Result<Link> {
    let link = Link::new(TcpStream::connect(addr).await?, deadline)?;
    // TCP connects a socket to itself if it is given the very port that nothing listens on.
    if link.local == link.peer { Err(ErrorKind::ConnectionRefused.into()) } else { Ok(link) }
}
