//! Tells Python's threads of calls that have ended, so that ours never need the interpreter.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::handle::Handle;

#[derive(Default)]
struct Queue {
    tokens: Mutex<VecDeque<u64>>,
    news: Condvar,
}

impl Queue {
    fn push(&self, token: u64) {
        self.tokens.lock().push_back(token);
        self.news.notify_one();
    }
}

struct Watch(Arc<Queue>, u64);

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.0.push(self.1);
    }
}

/// A queue of numbers that stand for calls that have ended.
#[pyclass(frozen, module = "metaroce._native")]
#[derive(Default)]
pub(crate) struct Completions(Arc<Queue>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Puts `token` when the call has ended. A call can have one watch.
    fn watch(&self, handle: &Handle, token: u64) -> PyResult<()> {
        let waker = Waker::from(Arc::new(Watch(Arc::clone(&self.0), token)));
        if handle.poll(&waker)? {
            waker.wake();
        }
        Ok(())
    }

    /// Puts `token` now.
    fn put(&self, token: u64) {
        self.0.push(token);
    }

    /// Blocks for the oldest token. It is not for the main thread, since no signal ends it.
    fn get(&self, py: Python<'_>) -> u64 {
        py.detach(|| {
            let mut tokens = self.0.tokens.lock();
            self.0.news.wait_while(&mut tokens, |tokens| tokens.is_empty());
            tokens.pop_front().expect("it is not empty")
        })
    }
}
