//! A lock that is held from one C call to a later one.

use parking_lot::{Condvar, Mutex};

use crate::error::{Result, require};

/// What the calls between a "start" and an "end" work on. One batch is open at a time.
#[derive(Default)]
pub(crate) struct Batch<T> {
    /// Whether a batch is open, and what its calls work on.
    state: Mutex<(bool, T)>,
    ended: Condvar,
}

impl<T> Batch<T> {
    /// Waits for another thread's batch to end, and opens one if `first` succeeds.
    pub(crate) fn start(&self, first: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        self.ended.wait_while(&mut state, |(open, _)| *open);
        first(&mut state.1)?;
        state.0 = true;
        Ok(())
    }

    pub(crate) fn step<R>(&self, step: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let (open, value) = &mut *self.state.lock();
        require!(*open, "no batch was started");
        step(value)
    }

    /// Ends the batch, whether or not `last` succeeds.
    pub(crate) fn end(&self, last: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        let (open, value) = &mut *self.state.lock();
        require!(std::mem::take(open), "no batch was started");
        self.ended.notify_all();
        last(value)
    }
}
