//! The thread that fetches a device's asynchronous events.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use metaroce_verbs as verbs;

use super::events::Events;
use crate::error::Result;

/// Dropping this ends the thread.
pub(crate) struct Relay {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Relay {
    pub(crate) fn start(device: verbs::Context, events: Arc<Events>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new().name("metaroce-events".into()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            while !stopped.load(Ordering::Acquire) {
                let mut next = pin!(device.next_async_event());
                match next.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                    Poll::Ready(event) => events.translate(event, &device),
                    Poll::Pending => thread::park(),
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}
