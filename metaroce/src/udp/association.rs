//! Connecting a source socket to the peer that it keeps sending to.
//!
//! The kernel then remembers the route, which is a tenth of a small message's time. The socket
//! can still send anywhere else by naming the address.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::Socket;

/// How many trains in a row make a peer worth a `connect`.
const STREAK: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct Association {
    peer: Option<SocketAddr>,
    /// Where the latest trains went, and how many.
    latest: Option<(SocketAddr, u8)>,
    ever_connected: bool,
}

impl Association {
    /// Notes a train for `to`, and connects `socket` once enough in a row have gone there.
    pub(super) fn note(&mut self, socket: &Socket, to: SocketAddr) {
        let streak = self.latest.filter(|(addr, _)| *addr == to).map_or(0, |(_, streak)| streak);
        self.latest = Some((to, streak.saturating_add(1)));
        if streak == STREAK && !self.leads_to(to) {
            self.peer = socket.connect(&to.into()).ok().map(|()| to);
            self.ever_connected = true;
        }
    }

    /// Whether a send to `to` may leave the address out.
    pub(super) fn leads_to(&self, to: SocketAddr) -> bool {
        self.peer == Some(to)
    }

    /// Runs `send`, twice if need be. A connected socket reports an ICMP error by failing the next
    /// send, which may be for another peer and is not at fault.
    pub(super) fn past_old_errors<T>(
        &self,
        mut send: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        match send() {
            Err(error) if self.ever_connected && error.kind() != ErrorKind::WouldBlock => send(),
            result => result,
        }
    }
}
