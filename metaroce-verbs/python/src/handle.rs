//! A call that was made, whatever its buffers.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use metaroce_collectives::{self as collectives, Parts, Received};
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::error::{Failure, Seconds};
use crate::memory::{Source, Target};
use crate::owner::postponing_finalizers;
use crate::process::{ProcessBound, interruptibly};

/// The sender of a message that was received, and its elements.
type Envelope = Option<(usize, usize)>;
type Outcome = Result<Envelope, Failure>;

/// The buffers of some call.
pub(crate) trait Buffers: Send + Sync + 'static {
    fn envelope(&self) -> Envelope {
        None
    }
}

impl Buffers for () {}
impl Buffers for Parts<Source> {}
impl Buffers for Parts<Target> {}
impl Buffers for (Parts<Source>, Parts<Target>) {}

impl Buffers for Received<Parts<Target>> {
    fn envelope(&self) -> Envelope {
        Some((self.source, self.len))
    }
}

trait Call: Send + Sync {
    fn ends_within(&self, limit: Duration) -> bool;
    fn abort(&self);
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
}

impl<B: Buffers> Call for collectives::Handle<B> {
    fn ends_within(&self, limit: Duration) -> bool {
        self.wait_timeout(limit)
    }

    fn abort(&self) {
        self.abort();
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        let outcome = Future::poll(Pin::new(self), &mut Context::from_waker(waker));
        outcome.map_ok(|buffers| buffers.envelope()).map_err(Failure::from)
    }
}

enum State {
    Running(Box<dyn Call>),
    /// The buffers have been let go.
    Ended(Outcome),
}

/// A call that was made. Dropping it lets the call go on, but withdraws a receive that has no message.
#[pyclass(frozen, module = "metaroce")]
pub(crate) struct Handle {
    /// Threads that wait share it. No Python code may run while it is held, so a thread that
    /// calls the library under it either frees the interpreter or postpones finalizers.
    state: ProcessBound<RwLock<State>>,
    elements_per_item: usize,
}

impl Handle {
    pub(crate) fn new<B: Buffers>(call: collectives::Handle<B>, elements_per_item: usize) -> Self {
        let state = RwLock::new(State::Running(Box::new(call)));
        Self { state: ProcessBound::new(state), elements_per_item }
    }

    /// Says whether the call has ended. If not, `waker` is woken when it has.
    pub(crate) fn poll(&self, waker: &Waker) -> PyResult<bool> {
        let state = self.state.get()?;
        Ok(postponing_finalizers(|| {
            let mut state = state.write();
            if let State::Running(call) = &mut *state
                && let Poll::Ready(outcome) = call.poll(waker)
            {
                *state = State::Ended(outcome);
            }
            matches!(*state, State::Ended(_))
        }))
    }

    /// Raises if the library has refused to begin the call, of which no other rank then knows.
    pub(crate) fn require_begun(&self) -> PyResult<()> {
        self.poll(Waker::noop())?;
        let refusal = match &*self.state.get()?.read() {
            State::Ended(Err(refusal @ Failure::Usage(_))) => refusal.clone(),
            _ => return Ok(()),
        };
        Err(refusal.into())
    }

    fn outcome(&self) -> PyResult<Envelope> {
        let outcome = match &*self.state.get()?.read() {
            State::Running(_) => Ok(None),
            State::Ended(outcome) => outcome.clone(),
        };
        Ok(outcome?)
    }

    /// Waits for the call. One that is interrupted is given up, since the caller will have no handle.
    pub(crate) fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, None).map(drop).inspect_err(|_| _ = self.abort(py))
    }
}

fn ends_within(state: &RwLock<State>, limit: Duration) -> bool {
    match &*state.read() {
        State::Running(call) => call.ends_within(limit),
        State::Ended(_) => true,
    }
}

#[pymethods]
impl Handle {
    /// Blocks until the call has ended, and raises if it has failed. If `timeout` seconds pass
    /// first, it returns False and the call goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<bool> {
        let state = self.state.get()?;
        let wait = |limit| ends_within(state, limit).then_some(());
        // Beside a busy thread, it takes milliseconds to get the interpreter back.
        if !self.is_finished()? && interruptibly(py, timeout.map(|it| it.0), wait)?.is_none() {
            return Ok(false);
        }
        self.poll(Waker::noop())?;
        self.outcome().map(|_| true)
    }

    /// Whether `wait` would return or raise at once.
    fn is_finished(&self) -> PyResult<bool> {
        let state = self.state.get()?;
        Ok(postponing_finalizers(|| ends_within(state, Duration::ZERO)))
    }

    /// Ends the call, unless it has ended. That fails the communicator on all its ranks, but a
    /// receive that has no message yet fails alone.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state.get()?;
        py.detach(|| {
            if let State::Running(call) = &*state.read() {
                call.abort();
            }
        });
        Ok(())
    }

    /// The rank that sent the message, once a receive has been waited for.
    #[getter]
    fn source(&self) -> PyResult<Option<usize>> {
        Ok(self.outcome()?.map(|(source, _)| source))
    }

    /// The items in the message, once a receive has been waited for.
    #[getter]
    fn count(&self) -> PyResult<Option<usize>> {
        Ok(self.outcome()?.map(|(_, len)| len / self.elements_per_item))
    }
}
