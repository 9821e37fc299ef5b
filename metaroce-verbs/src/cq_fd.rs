//! A completion queue as a descriptor, for `poll`, `epoll` or mio.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Cq, Wc};

/// A descriptor that is readable when its [`Cq`] may have completions.
///
/// Each time that it is, call [`poll`](Self::poll) until that has none, as one would read a
/// non-blocking socket.
#[derive(Debug)]
pub struct CqFd {
    cq: Cq,
    bell: Arc<Bell>,
}

#[derive(Debug)]
struct Bell(EventFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // It fails only if the counter is full, and then the descriptor is readable already.
        let _ = self.0.write(1);
    }
}

impl CqFd {
    /// A descriptor for `cq`. It starts out readable.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn new(cq: &Cq) -> io::Result<Self> {
        let fd = EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { cq: cq.clone(), bell: Arc::new(Bell(fd)) })
    }

    /// The oldest completion. If there is none, the descriptor is not readable until one comes.
    pub fn poll(&mut self) -> Option<Wc> {
        let waker = Waker::from(Arc::clone(&self.bell));
        if let Poll::Ready(wc) = self.cq.poll_or_register(&waker) {
            return Some(wc);
        }
        self.bell.0.read().ok()?;
        // That read may have cleared the signal of a completion that came just after we looked.
        let Poll::Ready(wc) = self.cq.poll_or_register(&waker) else { return None };
        waker.wake();
        Some(wc)
    }
}

impl AsFd for CqFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

impl AsRawFd for CqFd {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
