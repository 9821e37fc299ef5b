//! Runs set-up's futures wherever the caller is: under tokio, under another runtime, or blocking.
//!
//! Their sockets and timers belong to a private tokio runtime on one sleeping thread, never to
//! the caller's. So a blocking call inside a runtime needs nothing from the thread that it blocks.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::{io, thread};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::coop::unconstrained;

use super::ConnectError;
use crate::Result;

fn reactor() -> io::Result<Handle> {
    static REACTOR: Mutex<Option<Handle>> = Mutex::new(None);
    let mut reactor = REACTOR.lock();
    if let Some(handle) = &*reactor {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("metaroce-setup".into())
        .spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(reactor.insert(handle).clone())
}

/// Awaits `work` with the private runtime as the home of the sockets and timers that it makes.
pub(super) async fn run<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let reactor = reactor().map_err(ConnectError::System)?;
    let mut work = pin!(work);
    poll_fn(|context| {
        let _entered = reactor.enter();
        work.as_mut().poll(context)
    })
    .await
}

/// Sleeps until `work` is done.
pub(super) fn block_on<T>(work: impl Future<Output = T>) -> T {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // Inside a tokio task, a future whose cooperative budget is spent waits for the task to yield,
    // which a blocking call never does.
    let mut work = pin!(unconstrained(work));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
