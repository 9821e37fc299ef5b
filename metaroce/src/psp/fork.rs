//! Tells a forked child from the process whose keys it has copied. It counts forks, because process
//! ids can repeat.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Higher in a child than in each process that it descends from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Generation(u64);

impl Generation {
    /// `None` if the C library has no memory for a fork handler.
    pub(super) fn current() -> Option<Self> {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // Not a `Once`, which a child could find half run. A second handler does no harm.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only changes an atomic, which is safe after `fork`.
            (unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0).then_some(())?;
            WATCHING.store(true, Ordering::Release);
        }
        Some(Self(FORKS.load(Ordering::Relaxed)))
    }

    #[inline]
    pub(super) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// What `call` says in a forked child. It must neither allocate nor lock.
#[cfg(test)]
pub(super) fn in_a_child(call: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only `call` before it exits, and `status` outlives the wait.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(call().into()),
            child => assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child),
        }
    }
    assert!(libc::WIFEXITED(status));
    libc::WEXITSTATUS(status) == 1
}
