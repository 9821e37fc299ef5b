//! Values over a TCP connection, each sent and awaited by a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Enough for an endpoint of every rank, with every plane.
const MAX_FRAME: usize = 4 << 20;
const PREFIX: usize = size_of::<u32>();

/// When `span` will have passed. One that is too long to count is as good as a year.
pub(super) fn after(span: Duration) -> Instant {
    Instant::now() + span.min(Duration::from_secs(365 * 24 * 3600))
}

/// The time left for a socket call: never zero, which sockets take for no limit.
pub(super) fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

pub(super) fn send(mut stream: &TcpStream, value: &impl Serialize, by: Instant) -> io::Result<()> {
    let mut frame = postcard::to_extend(value, vec![0; PREFIX]).map_err(io::Error::other)?;
    let len = (frame.len() - PREFIX) as u32;
    frame[..PREFIX].copy_from_slice(&len.to_le_bytes());
    stream.set_write_timeout(Some(until(by)))?;
    stream.write_all(&frame)
}

pub(super) fn receive<T: DeserializeOwned>(stream: &TcpStream, by: Instant) -> io::Result<T> {
    receive_extended(stream, by).map(|(value, _): (T, Option<()>)| value)
}

/// A value, and the one that a later version puts after it. An earlier one ignores that.
pub(super) fn receive_extended<T: DeserializeOwned, E: DeserializeOwned>(
    stream: &TcpStream,
    by: Instant,
) -> io::Result<(T, Option<E>)> {
    let mut reader = Timed(stream, by);
    let mut prefix = [0; PREFIX];
    reader.read_exact(&mut prefix)?;
    let len = u32::from_le_bytes(prefix) as usize;
    if len > MAX_FRAME {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; len];
    reader.read_exact(&mut frame)?;
    let (value, rest) = postcard::take_from_bytes(&frame).map_err(|_| ErrorKind::InvalidData)?;
    Ok((value, postcard::from_bytes(rest).ok()))
}

/// Whether a whole short frame waits on a non-blocking stream. It is an error if none ever will.
pub(super) fn has_short_frame(stream: &TcpStream) -> io::Result<bool> {
    let mut bytes = [0; 128];
    let seen = match stream.peek(&mut bytes) {
        Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        seen => seen?,
    };
    match bytes[..seen].first_chunk().map(|&prefix| u32::from_le_bytes(prefix) as usize) {
        Some(len) if len > bytes.len() - PREFIX => Err(ErrorKind::InvalidData.into()),
        len => Ok(len.is_some_and(|len| seen >= PREFIX + len)),
    }
}

struct Timed<'a>(&'a TcpStream, Instant);

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(until(self.1)))?;
        self.0.read(buffer)
    }
}
