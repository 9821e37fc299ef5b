//! The application's handle to a connection.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use tokio::sync::oneshot;

use super::buffers::Buffers;
use super::frame::{MAX_FRAME, cost};
use super::lanes::class_of;
use super::link::Link;
use super::outbox::Outgoing;
use super::transfer::{Fetched, Transfer};
use super::{Error, Result, Stream};
use crate::stats::QpStats;
use crate::{Bytes, BytesMut, Pd, Peer, RemoteAddr, WrOpcode};

const DEFAULT_MAX_MESSAGE: usize = u32::MAX as usize;

/// A connection. Clones refer to the same one, and any number of tasks may use it at once.
///
/// Messages arrive in the order that they were accepted. Reads, writes and atomics wait neither
/// for them nor for each other: await one before starting another that must follow it.
///
/// Any future may be dropped at any point. That loses no message and harms no other request.
///
/// Dropping the last handle closes the connection in the background, for as long as the process
/// lives. Await [`close`](Self::close) before exiting.
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle {
    link: Arc<Link>,
    max_message: AtomicUsize,
}

impl Connection {
    pub(super) fn new(queues: crate::Connection, buffers: Buffers) -> Self {
        let max_message = AtomicUsize::new(DEFAULT_MAX_MESSAGE);
        Self(Arc::new(Handle { link: Link::start(queues, buffers), max_message }))
    }

    fn link(&self) -> &Link {
        &self.0.link
    }

    /// Sends a message of any size, without copying it.
    ///
    /// It waits while 8 MiB have been sent that the peer's application has not received. Once it
    /// returns, the message will arrive unless the connection ends; [`flush`](Self::flush) awaits
    /// that. If the future is dropped first, nothing was sent.
    pub async fn send(&self, message: impl Into<Bytes>) -> Result<()> {
        let message = message.into();
        self.reserve(message.len()).await?.send(message)
    }

    /// Awaits room in the peer's window for a message of `len` bytes.
    pub(super) async fn reserve(&self, len: usize) -> Result<Room> {
        let link = self.link();
        let Ok(permit) = link.window.acquire_many(cost(len) as u32).await else {
            let why = link.with(|session| session.outbox().why_shut().cloned());
            return Err(why.unwrap_or(Error::Closed));
        };
        permit.forget();
        Ok(Room { link: Arc::clone(&self.0.link), len, unused: cost(len) })
    }

    /// The next message, or none once the peer has finished or closed. Each goes to one caller.
    ///
    /// The messages that arrived whole before the connection ended can still be received.
    pub async fn recv(&self) -> Result<Option<Bytes>> {
        tokio::task::coop::consume_budget().await;
        let (link, limit) = (self.link(), self.0.max_message.load(Ordering::Relaxed));
        link.until(&link.inbox_changed, |session| session.recv(limit)).await
    }

    /// Makes [`recv`](Self::recv) skip longer messages, with [`Error::TooLarge`]. The limit bounds
    /// what a peer can make us allocate, and starts just below 4 GiB.
    pub fn set_max_message(&self, len: usize) {
        self.0.max_message.store(len, Ordering::Relaxed);
    }

    /// Reads `len` bytes of the peer's memory. The peer's application takes no part.
    ///
    /// A key that is stale or wrong gives [`Error::Refused`], for this read alone.
    pub async fn read(&self, from: RemoteAddr, len: usize) -> Result<Bytes> {
        let buffers = &self.link().buffers;
        let fetched = self.run(len, || Ok(Transfer::read(from, len, buffers.take(len)?))).await?;
        Ok(buffers.lend(fetched.bytes))
    }

    /// Like [`read`](Self::read), but fills the length of `buffer` and hands that back.
    pub async fn read_into(&self, from: RemoteAddr, buffer: BytesMut) -> Result<BytesMut> {
        let len = buffer.len();
        Ok(self.run(len, || Ok(Transfer::read(from, len, buffer))).await?.bytes)
    }

    /// Writes to the peer's memory, and returns once all the bytes are there.
    ///
    /// If the future is dropped, the write happens whole or not at all, unless the connection ends
    /// first. One that is refused may have changed the part of its range that was valid.
    pub async fn write(&self, to: RemoteAddr, bytes: impl Into<Bytes>) -> Result<()> {
        let bytes = bytes.into();
        self.run(bytes.len(), || Ok(Transfer::write(to, bytes))).await.map(drop)
    }

    /// Adds to a `u64` in the peer's memory, wrapping, and returns what was there. If the future is
    /// dropped, it happens once or not at all.
    pub async fn fetch_add(&self, remote: RemoteAddr, add: u64) -> Result<u64> {
        self.atomic(remote, WrOpcode::AtomicFetchAndAdd { remote, add }).await
    }

    /// Stores `swap` in the peer's memory if `compare` is there, and returns what was there.
    pub async fn compare_swap(&self, remote: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        self.atomic(remote, WrOpcode::AtomicCmpAndSwp { remote, compare, swap }).await
    }

    async fn atomic(&self, remote: RemoteAddr, opcode: WrOpcode) -> Result<u64> {
        // On the wire it would end the queue pair (5.5).
        if !remote.addr.is_multiple_of(size_of::<u64>() as u64) {
            return Err(Error::Misaligned);
        }
        Ok(self.run(size_of::<u64>(), || Ok(Transfer::atomic(opcode))).await?.value)
    }

    /// Awaits room in the lane for `len` bytes, and only then makes the transfer and its buffer.
    async fn run(&self, len: usize, make: impl FnOnce() -> Result<Transfer>) -> Result<Fetched> {
        let link = self.link();
        let permit = Arc::clone(&link.lanes[class_of(len)]).acquire_owned().await;
        let (permit, transfer) = (permit.map_err(|_| Error::Closed)?, make()?);
        let (task, outcome) = oneshot::channel();
        if link.with(|session| session.start(transfer, task, permit))? && len <= MAX_FRAME {
            let_others_join(link).await;
        }
        link.update(|_| ());
        outcome.await.unwrap_or(Err(Error::Closed))
    }

    /// Awaits the arrival at the peer of all messages that were accepted before the call. One
    /// above 4 MiB leaves only when the peer's application asks for it.
    pub async fn flush(&self) -> Result<()> {
        let link = self.link();
        let count = link.with(|session| session.outbox().accepted());
        link.until(&link.outbox_changed, |session| ready(session.outbox().fate(count))).await
    }

    /// Sends no more messages. The peer's [`recv`](Self::recv) gives none after the last, and all
    /// else goes on.
    pub fn finish(&self) {
        self.link().update(|session| session.finish());
    }

    /// Closes the connection in good order, for all its handles.
    ///
    /// It takes no more of the peer's messages, waits for our own messages and requests to finish,
    /// and tells the peer. It succeeds only if every message that was accepted has reached the peer,
    /// whose application may still close without receiving it. If the future is dropped, the
    /// closing goes on.
    pub async fn close(&self) -> Result<()> {
        self.link().update(|session| session.close());
        self.closed().await?;
        self.link().update(|session| session.leave());
        self.flush().await
    }

    /// Awaits the end of the connection: `Ok` if either side closed it, and an error if it was lost.
    /// A peer that dies is noticed within seconds, even while nothing is under way.
    pub async fn closed(&self) -> Result<()> {
        let link = self.link();
        link.until(&link.ended, |session| ready(session.end())).await
    }

    /// Its messages as a stream of bytes, for whatever takes a TCP stream.
    pub fn into_stream(self) -> Stream {
        Stream::new(self)
    }

    /// The other side.
    pub fn peer(&self) -> &Peer {
        &self.link().peer
    }

    /// Where to register the memory that the peer may reach. It is that of the endpoint, if any.
    pub fn pd(&self) -> &Pd {
        &self.link().pd
    }

    /// Its counters, windows and paths, unless it has ended.
    pub fn stats(&self) -> Option<QpStats> {
        self.link().stats()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer().addr).finish_non_exhaustive()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.link.release();
    }
}

fn ready<T>(found: Option<T>) -> Poll<T> {
    found.map_or(Poll::Pending, Poll::Ready)
}

/// Yields once, so that the other tasks that are ready add their requests to the same system call.
async fn let_others_join(link: &Link) {
    /// Makes sure that the request is posted even if its task is cancelled meanwhile.
    struct Unposted<'a>(&'a Link);
    impl Drop for Unposted<'_> {
        fn drop(&mut self) {
            self.0.update_later();
        }
    }

    let (unposted, mut yielded) = (Unposted(link), false);
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
    std::mem::forget(unposted);
}

/// Room in the peer's window for one message. What is not used goes back.
pub(super) struct Room {
    link: Arc<Link>,
    /// The longest message that fits.
    pub(super) len: usize,
    unused: usize,
}

impl Room {
    pub(super) fn send(mut self, message: Bytes) -> Result<()> {
        let used = cost(message.len());
        let message = match message.len() {
            ..=MAX_FRAME => Outgoing::Whole(message),
            _ => Outgoing::Offered(self.link.pd.register_bytes(message).map_err(Error::Device)?),
        };
        self.link.update(|session| session.send(message))?;
        self.unused -= used;
        Ok(())
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.link.window.add_permits(self.unused);
    }
}
