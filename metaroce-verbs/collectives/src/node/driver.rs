//! Decides which thread takes the completions.
//!
//! Handing a message from one thread to another costs more than a round trip, so a caller that
//! waits takes them itself. A background thread covers for callers that compute. It also answers
//! the ranks that want a link, or want to know where we are.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use metaroce_verbs::{Cq, Wc};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::dispatch::Dispatch;
use super::outcomes::Waiter;

/// How often calls and links are told that time has passed.
const TICK: Duration = Duration::from_millis(20);
/// The most that one tick counts for, however late it comes, so that a pause of our own process
/// does not time a peer out.
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// How long the background thread sleeps while a caller takes the completions, or has just done so
/// and may soon make its next call.
const NAP: Duration = Duration::from_millis(10);

#[derive(Debug)]
struct State {
    dispatch: Dispatch,
    last_tick: Instant,
    /// Whether a caller is taking completions now.
    is_driven: bool,
    /// Whether one has done so since the background thread last looked.
    was_driven: bool,
    background: Option<Thread>,
    closing: bool,
}

#[derive(Debug)]
pub(super) struct Driver {
    /// Locked from taking a completion until it is dealt with, which keeps them in order.
    cq: Mutex<Cq>,
    state: Mutex<State>,
    /// For callers that wait while another drives.
    progress: Condvar,
}

impl Driver {
    pub(super) fn new(cq: Cq, dispatch: Dispatch) -> Self {
        let (last_tick, background) = (Instant::now(), None);
        let state = State {
            dispatch,
            last_tick,
            is_driven: false,
            was_driven: false,
            background,
            closing: false,
        };
        Self { cq: Mutex::new(cq), state: Mutex::new(state), progress: Condvar::new() }
    }

    pub(super) fn with<R>(&self, act: impl FnOnce(&mut Dispatch) -> R) -> R {
        let mut state = self.state.lock();
        let result = act(&mut state.dispatch);
        self.unlock(state);
        result
    }

    /// Unlocks, and then tells those whose calls have ended.
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let Some(waiters) = state.dispatch.outcomes.take_news() else { return };
        drop(state);
        self.progress.notify_all();
        for waiter in waiters {
            if let Waiter::Task(waker) = waiter {
                waker.wake();
            }
        }
    }

    /// Deals with a completion that was taken from `cq`, and with the time. Says whether anything
    /// still needs ticks.
    fn turn(&self, cq: MutexGuard<'_, Cq>, wc: Option<Wc>) -> bool {
        let mut state = self.state.lock();
        drop(cq);
        wc.into_iter().for_each(|wc| state.dispatch.complete(wc));
        let passed = state.last_tick.elapsed();
        if passed >= TICK {
            state.last_tick += passed;
            state.dispatch.tick(passed.min(LONGEST_TICK));
        }
        let is_busy = state.dispatch.is_busy();
        self.unlock(state);
        is_busy
    }

    /// Blocks until `find` finds something, for `limit` at most.
    pub(super) fn wait<R>(
        &self,
        limit: Option<Duration>,
        mut find: impl FnMut(&mut Dispatch) -> Option<R>,
    ) -> Option<R> {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let (mut state, mut drives) = (self.state.lock(), false);
        loop {
            let found = find(&mut state.dispatch);
            let left = deadline
                .map_or(TICK, |end| end.saturating_duration_since(Instant::now()).min(TICK));
            if found.is_some() || left.is_zero() {
                if drives {
                    (state.is_driven, state.was_driven) = (false, true);
                }
                state.hand_over();
                return found;
            }
            if state.is_driven && !drives {
                self.progress.wait_for(&mut state, left);
                continue;
            }
            (state.is_driven, drives) = (true, true);
            MutexGuard::unlocked(&mut state, || {
                let cq = self.cq.lock();
                let wc = cq.wait_timeout(left);
                self.turn(cq, wc);
            });
        }
    }

    /// The background thread.
    pub(super) fn stand_by(&self) {
        self.state.lock().background = Some(thread::current());
        let (queue, waker) =
            (self.cq.lock().clone(), Waker::from(Arc::new(Unpark(thread::current()))));
        loop {
            let mut state = self.state.lock();
            if state.closing {
                return;
            }
            let may_be_back = std::mem::take(&mut state.was_driven) && !state.dispatch.is_busy();
            let cq = if state.is_driven || may_be_back { None } else { self.cq.try_lock() };
            drop(state);
            let Some(cq) = cq else {
                thread::park_timeout(NAP);
                continue;
            };
            // The future stays alive while we park, so that the next completion wakes us.
            let next = pin!(queue.next());
            match next.poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(wc) => _ = self.turn(cq, Some(wc)),
                Poll::Pending if self.turn(cq, None) => thread::park_timeout(TICK),
                Poll::Pending => thread::park(),
            }
        }
    }

    /// Tells the background thread to finish.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.closing = true;
        state.background.iter().for_each(Thread::unpark);
    }
}

impl State {
    fn hand_over(&self) {
        if !self.is_driven && self.dispatch.is_busy() {
            self.background.iter().for_each(Thread::unpark);
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
