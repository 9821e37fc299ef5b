//! A TCP connection whose bytes are sealed once both ends have shown that they share a key.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use metaroce::psp::{self, Failure, Mismatch, Purpose, Stream, StreamHello};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Keys;

/// Longer than any message of set-up.
const MAX_RECORD: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct SecureStream {
    tcp: TcpStream,
    /// In a lock so that a rejection can be sent through a shared reference.
    sealing: Option<Mutex<Stream>>,
    /// What has been read or opened, and not yet asked for.
    unread: VecDeque<u8>,
}

impl SecureStream {
    /// A stream that is in the clear until a handshake.
    pub(super) fn new(tcp: TcpStream) -> Self {
        Self { tcp, sealing: None, unread: VecDeque::new() }
    }

    /// The client's handshake.
    pub(super) async fn initiate(&mut self, keys: &Keys) -> io::Result<Result<(), Failure>> {
        let (waiting, hello) = StreamHello::new(keys, Purpose::SetUp)
            .ok_or_else(|| io::Error::other("the system gave no random numbers"))?;
        self.tcp.write_all(&hello).await?;
        let answer = self.read_handshake().await?.unwrap_or_default();
        Ok(waiting.finish(&answer).map(|stream| self.sealing = Some(stream.into())))
    }

    /// The listener's handshake, if the client begins one. If it does not, its bytes are left to
    /// be read, and the caller must not believe them if it has keys.
    pub(super) async fn respond(&mut self, keys: Option<&Keys>) -> io::Result<Result<(), Failure>> {
        let Some(hello) = self.read_handshake().await? else {
            return Ok(keys.map_or(Ok(()), |_| Err(Failure::Mismatch(Mismatch::TheyHaveNone))));
        };
        let (stream, answer) = Stream::accept(keys, Purpose::SetUp, &hello);
        self.tcp.write_all(&answer).await?;
        Ok(stream.map(|stream| self.sealing = Some(stream.into())))
    }

    /// Whether the peer has sent something other than a handshake, which is left to be read.
    pub(super) fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// The next handshake message, if that is what comes.
    async fn read_handshake(&mut self) -> io::Result<Option<Vec<u8>>> {
        // The magic comes first and alone, since another protocol's greeting may be short.
        let mut message = Vec::new();
        self.read_up_to(&mut message, psp::MAGIC.len()).await?;
        if message != psp::MAGIC {
            self.unread.extend(message);
            return Ok(None);
        }
        self.read_up_to(&mut message, Stream::PREFIX_LEN).await?;
        if let Some(len) = Stream::message_len(&message) {
            self.read_up_to(&mut message, len).await?;
        }
        Ok(Some(message))
    }

    async fn read_up_to(&mut self, bytes: &mut Vec<u8>, len: usize) -> io::Result<()> {
        let start = bytes.len();
        bytes.resize(len, 0);
        self.tcp.read_exact(&mut bytes[start..]).await.map(drop)
    }

    pub(super) async fn read_exact(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        while self.sealing.is_some() && self.unread.len() < bytes.len() {
            self.open_record().await?;
        }
        let (early, rest) = bytes.split_at_mut(self.unread.len().min(bytes.len()));
        io::Read::read_exact(&mut self.unread, early)?;
        self.tcp.read_exact(rest).await.map(drop)
    }

    async fn open_record(&mut self) -> io::Result<()> {
        let altered = || io::Error::new(ErrorKind::InvalidData, "a sealed message was altered");
        let (mut length, mut record) = ([0; Stream::LENGTH_LEN], Vec::new());
        self.tcp.read_exact(&mut length).await?;
        let len = Stream::record_len(length, MAX_RECORD).ok_or_else(altered)?;
        self.read_up_to(&mut record, len).await?;
        let contents = self.sealing.as_mut().and_then(|it| it.get_mut().open(&mut record));
        self.unread.extend(contents.ok_or_else(altered)?);
        Ok(())
    }

    fn outgoing(&self, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let Some(sealing) = &self.sealing else { return Ok(bytes) };
        let sealed = sealing.lock().seal(&bytes);
        sealed
            .ok_or_else(|| io::Error::other("its keys belong to the process that forked this one"))
    }

    pub(super) async fn write_all(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        let bytes = self.outgoing(bytes)?;
        self.tcp.write_all(&bytes).await
    }

    /// Sends as much of `bytes` as the socket takes at once.
    pub(super) fn write_now(&self, bytes: Vec<u8>) -> io::Result<usize> {
        socket2::SockRef::from(&self.tcp)
            .send_with_flags(&self.outgoing(bytes)?, libc::MSG_NOSIGNAL)
    }
}
