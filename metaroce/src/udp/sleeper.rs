//! Sleeping without the lock that guards the sockets.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::Epoll;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use smallvec::SmallVec;
use socket2::Socket;

use super::siblings::MAX_LISTENERS;

/// A longer timeout is cut to this, which fits any `time_t`.
const LONGEST_SLEEP: Duration = Duration::from_secs(i32::MAX as u64);

/// Where one thread sleeps, and others wake it. It keeps the listening port bound while it lives.
///
/// The listening sockets are polled only for the length of a sleep: in an epoll set, each arriving
/// packet would pay for a callback even while nobody sleeps. A signal may end a sleep early, and
/// the thread's timer slack (50 µs by default) may lengthen it.
#[derive(Debug)]
pub(crate) struct Sleeper {
    bell: EventFd,
    /// Ends a nap. Unlike a timeout, another thread can move it.
    alarm: TimerFd,
    listeners: Vec<Arc<Socket>>,
    /// Readable when a socket with a backlog has room, even one that joined during the sleep.
    blocked: Arc<Epoll>,
    netlink: Option<Arc<OwnedFd>>,
}

/// Why a sleep ended. All is false after a timeout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wake {
    /// The bell was rung.
    pub rung: bool,
    /// `Sockets::receive` has work.
    pub readable: bool,
    /// `Sockets::flush_backlog` has work.
    pub writable: bool,
    /// `Sockets::link_states` has news.
    pub link_changed: bool,
}

impl Sleeper {
    pub(super) fn new(
        listeners: Vec<Arc<Socket>>,
        blocked: Arc<Epoll>,
        netlink: Option<Arc<OwnedFd>>,
    ) -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { bell, alarm, listeners, blocked, netlink })
    }

    /// Ends the current sleep, or else the next one.
    pub(crate) fn ring(&self) {
        // This fails only if the count is full, and then the bell is ringing already.
        let _ = self.bell.write(1);
    }

    /// Sleeps until a ring or the timeout, and returns whether it was a ring.
    pub(crate) fn nap(&self, timeout: Duration) -> bool {
        let mut fds = [self.bell.as_fd(), self.alarm.as_fd()].map(readable);
        let timeout = (!self.set_alarm(timeout)).then_some(timeout);
        wait(&mut fds, timeout);
        self.take_ring(&fds[0])
    }

    /// Makes the current nap, if there is one, end after `span` from now.
    pub(crate) fn set_alarm(&self, span: Duration) -> bool {
        // A span of zero would turn the alarm off.
        let span = span.clamp(Duration::from_nanos(1), LONGEST_SLEEP);
        self.alarm.set(Expiration::OneShot(span.into()), TimerSetTimeFlags::empty()).is_ok()
    }

    /// Sleeps until a ring, the timeout, or work for the sockets.
    pub(crate) fn watch(&self, timeout: Option<Duration>) -> Wake {
        let mut fds = SmallVec::<[_; MAX_LISTENERS + 4]>::new();
        fds.extend([self.bell.as_fd(), self.blocked.0.as_fd()].map(readable));
        fds.extend(self.listeners.iter().map(|socket| readable(socket.as_fd())));
        fds.extend(self.netlink.iter().map(|netlink| readable(netlink.as_fd())));
        wait(&mut fds, timeout);
        let (listeners, netlink) = fds[2..].split_at(self.listeners.len());
        Wake {
            rung: self.take_ring(&fds[0]),
            writable: is_ready(&fds[1]),
            readable: listeners.iter().any(is_ready),
            link_changed: netlink.iter().any(is_ready),
        }
    }

    fn take_ring(&self, bell: &PollFd<'_>) -> bool {
        is_ready(bell) && self.bell.read().is_ok()
    }
}

fn readable(fd: BorrowedFd<'_>) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::POLLIN)
}

/// An error counts too, since reading clears it.
fn is_ready(fd: &PollFd<'_>) -> bool {
    fd.any().unwrap_or(true)
}

fn wait(fds: &mut [PollFd<'_>], timeout: Option<Duration>) {
    // An interrupted sleep is a short one: nothing is marked ready, and the caller looks again.
    let _ = ppoll(fds, timeout.map(|timeout| timeout.min(LONGEST_SLEEP).into()), None);
}
