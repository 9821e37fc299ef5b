//! A call that has been made, as its caller holds it.

use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::dispatch::Dispatch;
use super::driver::Driver;
use super::outcomes::Waiter;
use super::task::{CallId, Envelope};
use crate::Result;

/// A call that has been started. It does not keep the node alive: when the last communicator goes,
/// all calls have ended.
#[derive(Debug)]
pub(crate) struct Underway {
    pub(super) driver: Arc<Driver>,
    pub(super) id: CallId,
}

impl Underway {
    /// Waits for the call, and takes its outcome.
    pub(crate) fn finish(&self) -> Result<Envelope> {
        self.driver.wait(None, |dispatch| dispatch.outcomes.take(self.id)).expect("it has no limit")
    }

    /// Says whether the call ends within `limit`. If not, the background thread takes it over.
    pub(crate) fn ends_within(&self, limit: Duration) -> bool {
        let has_ended = |dispatch: &mut Dispatch| dispatch.outcomes.has(self.id).then_some(());
        self.driver.wait(Some(limit), has_ended).is_some()
    }

    /// Takes the outcome of the call if it has one.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Result<Envelope>> {
        let mut waiter = Some(Waiter::Task(waker.clone()));
        self.driver.with(|Dispatch { outcomes, .. }| {
            outcomes.take(self.id).map(Poll::Ready).unwrap_or_else(|| {
                waiter = waiter.take().and_then(|waiter| outcomes.set_waiter(self.id, waiter));
                Poll::Pending
            })
        })
    }

    /// The call has an outcome when this returns.
    pub(crate) fn abort(&self) {
        self.driver.with(|dispatch| dispatch.abort(self.id));
    }

    /// Nobody will ask for the outcome. `buffers` are kept for as long as the call needs them.
    pub(crate) fn forget(self, buffers: Box<dyn Any + Send>) {
        let _unneeded = self.driver.with(|dispatch| {
            dispatch.withdraw(self.id);
            match dispatch.outcomes.take(self.id) {
                Some(_) => Some(Waiter::Buffers(buffers)),
                None => dispatch.outcomes.set_waiter(self.id, Waiter::Buffers(buffers)),
            }
        });
    }
}
