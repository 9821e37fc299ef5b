//! Values over a TCP connection, each sent and awaited by a deadline.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use metaroce_verbs::Keys;
use metaroce_verbs::psp::{self, Failure, Purpose, Stream, StreamHello};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Enough for an endpoint of every rank, with every plane.
const MAX_FRAME: usize = 4 << 20;
/// Enough for what a rank says first.
const SHORT_FRAME: usize = 124;
/// Enough for such a frame when it is sealed, and for a handshake's hello.
const LOOK_AHEAD: usize = 256;
const PREFIX: usize = size_of::<u32>();

/// When `span` will have passed. One that is too long to count is as good as a year.
pub(super) fn after(span: Duration) -> Instant {
    Instant::now() + span.min(Duration::from_secs(365 * 24 * 3600))
}

/// The time left for a socket call: never zero, which sockets take for no limit.
pub(super) fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

/// A TCP connection, which is sealed once both ends have shown that they share a key.
pub(super) struct Channel {
    pub stream: TcpStream,
    sealing: Option<RefCell<Stream>>,
}

impl Channel {
    /// A channel that is in the clear until a handshake.
    pub(super) fn new(stream: TcpStream) -> Self {
        Self { stream, sealing: None }
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.sealing.is_some()
    }

    /// The handshake of the side that has connected.
    pub(super) fn initiate(&mut self, keys: &Keys, by: Instant) -> io::Result<Result<(), Failure>> {
        let (waiting, hello) = StreamHello::new(keys, Purpose::Meeting).ok_or(ErrorKind::Other)?;
        self.write(&hello, by)?;
        let mut answer = self.read(Stream::PREFIX_LEN, by)?;
        let len = Stream::message_len(&answer).ok_or(ErrorKind::InvalidData)?;
        answer.extend(self.read(len - answer.len(), by)?);
        Ok(waiting.finish(&answer).map(|stream| self.sealing = Some(stream.into())))
    }

    /// For a non-blocking stream that has been accepted: answers its handshake, if one has come,
    /// and says whether a whole short frame waits. Fails if no frame can ever come; if the keys are
    /// the reason, the error holds the [`Mismatch`](metaroce_verbs::Mismatch).
    pub(super) fn has_short_frame(&mut self, keys: Option<&Keys>) -> io::Result<bool> {
        let mut bytes = [0; LOOK_AHEAD];
        let seen = match self.stream.peek(&mut bytes) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            seen => seen?,
        };
        let Some(&prefix) = bytes[..seen].first_chunk() else { return Ok(false) };
        if prefix != psp::MAGIC || self.is_sealed() {
            return Ok(seen >= PREFIX + self.frame_len(prefix, SHORT_FRAME)?);
        }
        if seen >= Stream::PREFIX_LEN {
            let len = Stream::message_len(&bytes).ok_or(ErrorKind::InvalidData)?;
            if seen >= len {
                self.respond(keys, &mut bytes[..len])?;
            }
        }
        Ok(false)
    }

    fn respond(&mut self, keys: Option<&Keys>, hello: &mut [u8]) -> io::Result<()> {
        self.stream.read_exact(hello)?;
        let (stream, answer) = Stream::accept(keys, Purpose::Meeting, hello);
        self.stream.write_all(&answer)?;
        let stream = stream.map_err(|failure| match failure {
            Failure::Mismatch(mismatch) => io::Error::other(mismatch),
            Failure::Unproven => ErrorKind::InvalidData.into(),
        });
        self.sealing = Some(stream?.into());
        Ok(())
    }

    pub(super) fn send(&self, value: &impl Serialize, by: Instant) -> io::Result<()> {
        let contents = postcard::to_stdvec(value).map_err(io::Error::other)?;
        let frame = match &self.sealing {
            Some(sealing) => sealing.borrow_mut().seal(&contents).ok_or(ErrorKind::Other)?,
            None => [&(contents.len() as u32).to_le_bytes(), &contents[..]].concat(),
        };
        self.write(&frame, by)
    }

    pub(super) fn receive<T: DeserializeOwned>(&self, by: Instant) -> io::Result<T> {
        self.receive_extended(by).map(|(value, _): (T, Option<()>)| value)
    }

    /// A value, and the extension that a later version may put after it. An earlier version ignores
    /// the extension.
    pub(super) fn receive_extended<T: DeserializeOwned, E: DeserializeOwned>(
        &self,
        by: Instant,
    ) -> io::Result<(T, Option<E>)> {
        let mut prefix = [0; PREFIX];
        Timed(&self.stream, by).read_exact(&mut prefix)?;
        let mut frame = self.read(self.frame_len(prefix, MAX_FRAME)?, by)?;
        let contents = match &self.sealing {
            Some(sealing) => sealing.borrow_mut().open(&mut frame).ok_or(ErrorKind::InvalidData)?,
            None => &frame,
        };
        let (value, rest) =
            postcard::take_from_bytes(contents).map_err(|_| ErrorKind::InvalidData)?;
        Ok((value, postcard::from_bytes(rest).ok()))
    }

    /// How many bytes follow `prefix`, if they hold no more than `limit`.
    fn frame_len(&self, prefix: [u8; PREFIX], limit: usize) -> io::Result<usize> {
        let len = match self.sealing {
            Some(_) => Stream::record_len(prefix, limit),
            None => Some(u32::from_le_bytes(prefix) as usize).filter(|&len| len <= limit),
        };
        Ok(len.ok_or(ErrorKind::InvalidData)?)
    }

    fn read(&self, len: usize, by: Instant) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        Timed(&self.stream, by).read_exact(&mut bytes).map(|()| bytes)
    }

    fn write(&self, bytes: &[u8], by: Instant) -> io::Result<()> {
        self.stream.set_write_timeout(Some(until(by)))?;
        (&self.stream).write_all(bytes)
    }
}

struct Timed<'a>(&'a TcpStream, Instant);

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(until(self.1)))?;
        self.0.read(buffer)
    }
}
