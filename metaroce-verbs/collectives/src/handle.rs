//! Calls that are under way, and the keeping of their buffers.
#![allow(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::communicator::Started;
use crate::node::{Envelope, Underway};
use crate::{Communicator, Request, Result};

/// A call that goes on while its caller does something else. Wait for it, or await it under any
/// runtime, to get its buffers back.
///
/// Dropping it lets the call go on, since the other ranks need it. Only a receive that has no
/// message yet is withdrawn.
///
/// ```
/// # use metaroce_collectives::*;
/// # let ranks = Communicator::loopback(2, &Options::default())?;
/// # let run = |communicator: Communicator| -> Result<()> {
/// // On each of two ranks:
/// let first = communicator.start(Request::all_reduce(vec![1.0_f32; 1000], Op::Sum));
/// let second = communicator.start(Request::all_reduce(vec![3.0_f32; 10], Op::Average));
/// assert_eq!(second.wait()?, [3.0; 10]);
/// assert_eq!(first.wait()?, [2.0; 1000]);
/// # Ok(()) };
/// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
/// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a call's result and its errors are in its handle"]
pub struct Handle<B: Send + 'static> {
    /// Holds the one value `B` until the result is taken. It is on the heap, so that the call's
    /// pointers into it stay valid even if the handle is moved or forgotten.
    buffers: Vec<B>,
    deliver: fn(&mut B, Envelope),
    /// None once the result is taken.
    call: Option<Started>,
}

impl Communicator {
    /// Makes a call, and returns its buffers when this rank has its result.
    pub fn run<B>(&self, request: Request<B>) -> Result<B> {
        /// Ends the call if a panic is about to free its buffers.
        struct Guard<'a>(&'a Underway);

        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.abort();
            }
        }

        let Request { mut buffers, operands, deliver, arguments } = request;
        let operands = operands(&mut buffers);
        let task = self.task(arguments, &operands)?;
        // SAFETY: `buffers` is not touched until the call has ended, which drops the loan.
        let envelope = match self.begin(task, unsafe { operands.lend() }) {
            Started::Ended(outcome) => outcome,
            Started::Running(call) => {
                let guard = Guard(&call);
                let outcome = call.finish();
                std::mem::forget(guard);
                outcome
            }
        };
        deliver(&mut buffers, envelope?);
        Ok(buffers)
    }

    /// Begins a call and returns at once. Any error is in the handle.
    ///
    /// All ranks begin their collectives in the same order, but these may end in any.
    pub fn start<B: Send + 'static>(&self, request: Request<B>) -> Handle<B> {
        self.run_for(request, Duration::ZERO)
    }

    /// Like [`start`](Self::start), but returns only when the call has ended or `limit` has passed.
    ///
    /// For a caller that means to block but must do something else now and then, this saves waking
    /// the library's thread.
    pub fn run_for<B: Send + 'static>(&self, request: Request<B>, limit: Duration) -> Handle<B> {
        let Request { buffers, operands, deliver, arguments } = request;
        // If starting the call panics, it may already hold pointers to the buffers. Leaking them is
        // then safe, and dropping them is not.
        let mut buffers = std::mem::ManuallyDrop::new(vec![buffers]);
        let operands = operands(&mut buffers[0]);
        let call = match self.task(arguments, &operands) {
            // SAFETY: the handle does not touch `buffers` until the call has ended, which drops
            // the loan. If it is dropped before, the node keeps them until then.
            Ok(task) => self.begin(task, unsafe { operands.lend() }),
            Err(error) => Started::Ended(Err(error)),
        };
        let handle = Handle {
            buffers: std::mem::ManuallyDrop::into_inner(buffers),
            deliver,
            call: Some(call),
        };
        handle.wait_timeout(limit);
        handle
    }
}

impl<B: Send + 'static> Handle<B> {
    fn running(&self) -> Option<&Underway> {
        match &self.call {
            Some(Started::Running(call)) => Some(call),
            _ => None,
        }
    }

    /// Blocks until this rank has its result.
    pub fn wait(mut self) -> Result<B> {
        let outcome = self.running().map(Underway::finish);
        self.conclude(outcome)
    }

    /// Blocks until the call has ended, for `limit` at most, and says whether it has. If not, the
    /// call goes on.
    pub fn wait_timeout(&self, limit: Duration) -> bool {
        self.running().is_none_or(|call| call.ends_within(limit))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Ends the call at once, unless it has ended. It then fails with
    /// [`Cause::Aborted`](crate::Cause::Aborted) on every rank that has not finished it, and so do
    /// the communicator's later calls. A receive that has no message yet fails alone.
    pub fn abort(&self) {
        self.running().into_iter().for_each(Underway::abort);
    }

    /// `outcome` is that of a call that was running.
    fn conclude(&mut self, outcome: Option<Result<Envelope>>) -> Result<B> {
        let (envelope, mut buffers) = match (self.call.take(), outcome, self.buffers.pop()) {
            (Some(Started::Ended(outcome)), _, Some(buffers))
            | (_, Some(outcome), Some(buffers)) => (outcome?, buffers),
            _ => panic!("a handle was polled after it gave its result"),
        };
        (self.deliver)(&mut buffers, envelope);
        Ok(buffers)
    }
}

impl<B: Send + 'static> Unpin for Handle<B> {}

impl<B: Send + 'static> Future for Handle<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let outcome = match self.running() {
            Some(call) => Some(std::task::ready!(call.poll(context.waker()))),
            None => None,
        };
        Poll::Ready(self.conclude(outcome))
    }
}

impl<B: Send + 'static> Drop for Handle<B> {
    fn drop(&mut self) {
        if let Some(Started::Running(call)) = self.call.take() {
            call.forget(Box::new(std::mem::take(&mut self.buffers)));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Handle<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("is_finished", &self.is_finished()).finish_non_exhaustive()
    }
}
