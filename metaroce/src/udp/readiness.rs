//! Finding the listening sockets that have something to read, without a system call for each.

use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use super::siblings::MAX_LISTENERS;
use crate::wire::Bits256;

/// An epoll set of the listening sockets, if there are several.
///
/// Asking epoll is cheaper than one empty read, and unlike `poll` costs no more with more sockets.
/// But it slows each arrival and puts a call ahead of each read, so a lone socket does without.
#[derive(Debug)]
pub(super) struct Readiness(Option<Epoll>);

impl Readiness {
    pub(super) fn new(listeners: &[Arc<Socket>]) -> nix::Result<Self> {
        if listeners.len() == 1 {
            return Ok(Self(None));
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (place, socket) in (0..).zip(listeners) {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, place))?;
        }
        Ok(Self(Some(epoll)))
    }

    /// The places of those that are worth reading now.
    pub(super) fn sockets(&self) -> Bits256 {
        let Some(epoll) = &self.0 else { return Bits256::from_iter([0]) };
        let mut events = [EpollEvent::empty(); MAX_LISTENERS];
        let count = epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events[..count].iter().map(|event| event.data() as usize).collect()
    }
}
