//! Handing a train to the kernel: whole, with generic segmentation offload, or else in pieces.

use std::io::{self, ErrorKind, IoSlice};

use socket2::Socket;

use super::listener::optional;
use super::source::SendSocket;
use super::{SocketCounters, Train, sys};

/// Whether the kernel knows GSO. One that does not would send a train as one huge datagram.
pub(super) fn probe(socket: &Socket) -> bool {
    optional("GSO", sys::set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0))
}

/// What one plane has learnt about sending.
#[derive(Debug)]
pub(super) struct Segmenter {
    pub gso: bool,
    warned_of_mtu: bool,
}

impl Segmenter {
    pub(super) fn new(gso: bool) -> Self {
        Self { gso, warned_of_mtu: false }
    }

    /// Sends `train` from `source`.
    ///
    /// Returns the datagrams for which the send buffer had no room. Any other failure is loss.
    pub(super) fn send<'a>(
        &mut self,
        source: &SendSocket,
        train: &Train<'a>,
        counters: &mut SocketCounters,
    ) -> Option<&'a [u8]> {
        let mut attempt = Attempt { source, rest: *train, counters };
        let error = self.run(&mut attempt).err()?;
        if error.kind() == ErrorKind::WouldBlock {
            return Some(attempt.rest.bytes);
        }
        counters.count_send_error(&error);
        // Only data is ECN-capable. A probe is meant to find out what is too long.
        let is_data = train.tos & 0b11 != 0;
        if error.raw_os_error() == Some(libc::EMSGSIZE) && is_data && !self.warned_of_mtu {
            self.warned_of_mtu = true;
            let len = train.segment.min(train.bytes.len());
            tracing::warn!(
                port = train.port,
                "datagrams of {len} bytes do not fit the route to {}; choose a smaller MTU, or raise the link's",
                train.to.ip(),
            );
        }
        None
    }

    fn run(&mut self, attempt: &mut Attempt<'_, '_>) -> io::Result<()> {
        let Train { port, bytes, .. } = attempt.rest;
        if attempt.rest.is_single() {
            return attempt.send_whole(false);
        }
        if !self.gso {
            return attempt.send_pieces();
        }
        let refusal = match attempt.send_whole(true) {
            Err(error) if may_be_refusal(&error) => error,
            result => return result,
        };
        // EINVAL also means a bad destination or, before Linux 6.14, a segment above the MTU. GSO
        // is at fault only if the same datagrams go out without it.
        let result = attempt.send_pieces();
        if attempt.rest.bytes.len() < bytes.len() {
            self.gso = false;
            attempt.counters.gso_fallbacks += 1;
            tracing::info!(port, %refusal, "the kernel refused GSO; sending without it");
        }
        result
    }
}

fn may_be_refusal(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP | libc::ENOPROTOOPT)
    )
}

/// A train on its way into a socket.
struct Attempt<'s, 'a> {
    source: &'s SendSocket,
    /// What is still to be sent.
    rest: Train<'a>,
    counters: &'s mut SocketCounters,
}

impl Attempt<'_, '_> {
    fn send_whole(&mut self, segmented: bool) -> io::Result<()> {
        self.counters.send_calls += 1;
        self.source.send(&self.rest, &[IoSlice::new(self.rest.bytes)], segmented)
    }

    fn send_pieces(&mut self) -> io::Result<()> {
        let (SendSocket { socket, association, .. }, to) = (self.source, self.rest.to.into());
        let control = self.source.control(&self.rest, false);
        // `sendmmsg` hides the error that stops it part of the way; the next call meets it again.
        while let Train { segment, bytes: bytes @ [_, ..], .. } = self.rest {
            self.counters.send_calls += 1;
            let sent = association.past_old_errors(|| {
                sys::send_many(socket, &to, control.bytes(), bytes.chunks(segment))
            })?;
            self.rest.bytes = bytes.get(sent * segment..).unwrap_or_default();
        }
        Ok(())
    }
}
