//! A connection as a stream of bytes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Buf;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Room;
use super::{Connection, Result};
use crate::Bytes;

/// The most bytes of one write, which are copied.
const MAX_WRITE: usize = 1 << 20;

/// A call on the connection that is under way, if any.
struct Call<T>(Option<Pin<Box<dyn Future<Output = Result<T>> + Send + Sync>>>);

impl<T> Call<T> {
    /// Polls the call, which `start` makes if there is none.
    fn poll<F: Future<Output = Result<T>> + Send + Sync + 'static>(
        &mut self,
        context: &mut Context<'_>,
        start: impl FnOnce() -> F,
    ) -> Poll<io::Result<T>> {
        let outcome =
            ready!(self.0.get_or_insert_with(|| Box::pin(start())).as_mut().poll(context));
        self.0 = None;
        Poll::Ready(Ok(outcome?))
    }
}

/// The messages of a [`Connection`] as a stream of bytes, which behaves as a TCP stream does.
///
/// Each write is sent at once, as one message, so flushing does nothing. Shutting down ends our
/// direction, and awaits the arrival of all that was written. A lost peer is an error, and never
/// passes for the end of the stream.
pub struct Stream {
    connection: Connection,
    unread: Bytes,
    receiving: Call<Option<Bytes>>,
    reserving: Call<Room>,
    flushing: Call<()>,
}

impl Stream {
    pub(super) fn new(connection: Connection) -> Self {
        let (receiving, reserving, flushing) = (Call(None), Call(None), Call(None));
        Self { connection, unread: Bytes::new(), receiving, reserving, flushing }
    }

    /// Its connection, which can still read and write the peer's memory, and be closed.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl AsyncBufRead for Stream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { connection, unread, receiving, .. } = self.get_mut();
        while unread.is_empty() {
            let recv = || {
                let connection = connection.clone();
                async move { connection.recv().await }
            };
            let Some(message) = ready!(receiving.poll(context, recv))? else { break };
            *unread = message;
        }
        Poll::Ready(Ok(unread))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.unread.advance(len);
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let unread = ready!(self.as_mut().poll_fill_buf(context))?;
        let len = unread.len().min(buf.remaining());
        buf.put_slice(&unread[..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let Self { connection, reserving, .. } = self.get_mut();
        let reserve = || {
            let (connection, len) = (connection.clone(), bytes.len().min(MAX_WRITE));
            async move { connection.reserve(len).await }
        };
        // The room may have been asked for by an earlier call, with other bytes.
        let room = ready!(reserving.poll(context, reserve))?;
        let len = room.len.min(bytes.len());
        room.send(Bytes::copy_from_slice(&bytes[..len]))?;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { connection, flushing, .. } = self.get_mut();
        flushing.poll(context, || {
            connection.finish();
            let connection = connection.clone();
            async move { connection.flush().await }
        })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.connection).finish()
    }
}
