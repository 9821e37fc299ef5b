//! Reusable receive buffers.

use std::net::{IpAddr, SocketAddr};
use std::slice::ChunksMut;
use std::{fmt, io};

use socket2::Socket;
use zerocopy::FromZeros;

use super::SocketCounters;
use super::control::Incoming;
use super::sys::{self, Envelope};
use crate::proto::Arrival;

/// Holds the largest run of datagrams that GRO builds. The extra cache lines keep the buffers'
/// first bytes from competing for one cache set.
const BUFFER_LEN: usize = 64 * 1024 + 128;
const BUFFERS: usize = 32;
/// How many bytes a batch aims at, so that they are still in L2 when they are read.
const TARGET_BYTES: usize = 4 * BUFFER_LEN;

/// The buffers of one receive.
///
/// A batch takes 4 buffers at a time while they arrive full, and up to 32 while they are short, as
/// they are without GRO.
pub(crate) struct Batch {
    data: Box<[u8]>,
    buffer_len: usize,
    envelopes: Box<[Envelope; BUFFERS]>,
    /// The plane of each filled buffer, and what its control messages say.
    notes: [(u8, Incoming); BUFFERS],
    filled: usize,
    /// How many buffers this receive may fill.
    depth: usize,
    /// Whether the receive before this one found nothing.
    after_silence: bool,
    /// Whether this receive stopped after one train.
    cut_short: bool,
}

/// One or more datagrams from one sender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Received<'a> {
    /// The plane that they arrived on.
    pub port: u8,
    /// The sender's address and source port. It has no scope: `port` tells the link.
    pub from: SocketAddr,
    /// Whether the network marked them Congestion Experienced.
    pub ce: bool,
    /// `DSCP << 2 | ECN`.
    pub tos: u8,
    /// The length of each datagram but the last, which may be shorter.
    pub segment: usize,
    /// The datagrams, end to end.
    pub bytes: &'a [u8],
}

impl<'a> Received<'a> {
    /// Each datagram, even an empty one.
    pub(crate) fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        let empty = self.bytes.is_empty().then_some(self.bytes);
        self.bytes.chunks(self.segment.max(1)).chain(empty)
    }
}

impl Batch {
    /// Reserves 2 MiB, of which only the pages that receive data become resident.
    pub(crate) fn new() -> Self {
        Self::with_buffer_len(BUFFER_LEN)
    }

    pub(super) fn with_buffer_len(buffer_len: usize) -> Self {
        Self {
            data: vec![0; BUFFERS * buffer_len].into(),
            buffer_len,
            envelopes: Box::new(FromZeros::new_zeroed()),
            notes: Default::default(),
            filled: 0,
            depth: TARGET_BYTES / BUFFER_LEN,
            after_silence: false,
            cut_short: false,
        }
    }

    /// What the last receive brought, but for truncated buffers. Each flow's order is kept.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Received<'_>> + Clone {
        (0..self.filled).filter(|&index| !is_truncated(&self.envelopes[index])).map(|index| {
            let (envelope, (port, control)) = (&self.envelopes[index], self.notes[index]);
            Received {
                port,
                from: sender(envelope),
                ce: control.ce(),
                tos: control.tos,
                segment: control.segment.unwrap_or(envelope.len),
                bytes: &self.data[index * self.buffer_len..][..envelope.len],
            }
        })
    }

    /// Like [`iter`](Self::iter), for datagrams that are to be changed in place.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Arrival, ChunksMut<'_, u8>)> {
        let buffers = self.data.chunks_mut(self.buffer_len).take(self.filled);
        let filled = buffers.zip(self.envelopes.iter().zip(self.notes));
        filled.filter(|(_, (envelope, _))| !is_truncated(envelope)).map(|(bytes, notes)| {
            let (envelope, (port, control)) = notes;
            let unclassed = Arrival::new(port, sender(envelope), control.ce());
            let segment = control.segment.unwrap_or(envelope.len).max(1);
            let arrival = Arrival { dscp: control.tos >> 2, ..unclassed };
            (arrival, bytes[..envelope.len].chunks_mut(segment))
        })
    }

    /// Whether the last receive stopped early, so that more may be waiting.
    pub(crate) fn is_full(&self) -> bool {
        self.filled == self.depth || self.cut_short
    }

    pub(super) fn filled(&self) -> usize {
        self.filled
    }

    /// Empties the batch, and sizes the next receive by the last.
    pub(super) fn clear(&mut self) {
        if let Some(longest) =
            self.envelopes[..self.filled].iter().map(|envelope| envelope.len).max()
        {
            self.depth = (TARGET_BYTES / longest.max(1)).min(BUFFERS);
        }
        self.cut_short = false;
        self.after_silence = std::mem::take(&mut self.filled) == 0;
    }

    /// Adds what `socket` holds, as far as there is room.
    ///
    /// After silence it tries one buffer first, which is the cheapest way to find nothing. If that
    /// is a whole train it stops there, so as not to keep a lone message waiting. A single datagram
    /// may be the front of a train that arrives in pieces, whose ack must not be left behind.
    pub(super) fn fill(&mut self, socket: &Socket, port: u8, counters: &mut SocketCounters) {
        if self.after_silence && self.filled == 0 {
            let (buffer, envelope) = (&mut self.data[..self.buffer_len], &mut self.envelopes[0]);
            let result = sys::receive_one(socket, buffer, envelope);
            self.record(result.map(|()| 1), port, counters);
            if self.iter().all(|received| received.segment < received.bytes.len()) {
                self.cut_short = self.filled > 0;
                return;
            }
        }
        let buffers = self.data[self.filled * self.buffer_len..].chunks_mut(self.buffer_len);
        let result =
            sys::receive_many(socket, buffers, &mut self.envelopes[self.filled..self.depth]);
        self.record(result, port, counters);
    }

    fn record(&mut self, filled: io::Result<usize>, port: u8, counters: &mut SocketCounters) {
        let envelopes = &self.envelopes[self.filled..];
        match filled {
            Ok(count) => {
                counters.receive_calls += 1;
                counters.truncated +=
                    envelopes[..count].iter().filter(|e| is_truncated(e)).count() as u64;
                for (note, envelope) in self.notes[self.filled..][..count].iter_mut().zip(envelopes)
                {
                    *note = (port, Incoming::parse(&envelope.control[..envelope.control_len]));
                }
                self.filled += count;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => counters.receive_errors += 1,
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("filled", &self.filled).finish_non_exhaustive()
    }
}

/// Whether data or control messages were cut off. Without the latter, a buffer's datagrams cannot
/// be told apart.
fn is_truncated(envelope: &Envelope) -> bool {
    envelope.flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) != 0
}

fn sender(envelope: &Envelope) -> SocketAddr {
    // Family, port, IPv4 address or flow label, IPv6 address, scope.
    let [f0, f1, p0, p1, a, b, c, d, ipv6 @ .., _, _, _, _] = envelope.name;
    let ip = match u16::from_ne_bytes([f0, f1]).into() {
        libc::AF_INET => IpAddr::from([a, b, c, d]),
        _ => IpAddr::from(ipv6),
    };
    SocketAddr::new(ip, u16::from_be_bytes([p0, p1]))
}
