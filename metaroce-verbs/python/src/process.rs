//! Living in a Python process: forks, signals, and the interpreter's lock.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// The longest that a wait goes without looking for Ctrl-C.
pub(crate) const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// A value that only the process that made it may touch. A forked child has none of the library's
/// threads and may have copied a held lock, and to drop a communicator there would tell the other
/// ranks that its parent has left.
pub(crate) struct ProcessBound<T> {
    /// None only while it is dropped.
    value: Option<T>,
    pid: u32,
}

impl<T> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), pid: std::process::id() }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.pid == std::process::id()).ok_or_else(|| {
            PyRuntimeError::new_err(format!(
                "this rank belongs to process {}, and cannot be used after a fork",
                self.pid
            ))
        })
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Calls `wait` with short times, and with the interpreter free for other threads, until it finds
/// something or `limit` has passed. In between, signal handlers run and may raise.
pub(crate) fn interruptibly<R: Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    mut wait: impl FnMut(Duration) -> Option<R> + Send,
) -> PyResult<Option<R>> {
    let start = Instant::now();
    loop {
        let left = limit.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
        let found = py.detach(|| wait(left.min(SIGNAL_PERIOD)));
        if found.is_some() || left <= SIGNAL_PERIOD {
            return Ok(found);
        }
        py.check_signals()?;
    }
}
