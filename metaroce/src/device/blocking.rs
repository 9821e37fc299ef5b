//! A blocking wait: drive the device while packets flow, then hand over and sleep.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::driver::{Driver, Network};
use super::sync::{Parker, Unparker};
use crate::proto::{Engine, Notification};

/// A yield that takes this long gave the core to a thread that keeps it. Each further one would
/// cost a time slice too, whereas a thread that sleeps is run soon after it is woken.
const LONG_YIELD: Duration = Duration::from_millis(1);
/// For how long a thread then sleeps instead of yielding.
const CROWDED_FOR: Duration = Duration::from_millis(50);

thread_local! {
    static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl<N: Network> Driver<N> {
    pub(super) fn wait<R>(
        &self,
        signal: Notification,
        deadline: Option<Instant>,
        spin: Duration,
        mut take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        if !spin.is_zero()
            && let Some(found) = self.spin(deadline, spin, &mut take)
        {
            return Some(found);
        }
        // A caller that will not sleep must not hand over, or a loop of such calls would wake the
        // standby thread each time.
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return self.with(|engine, _| take(engine));
        }
        let parker = Parker::new();
        let waker = Waker::from(Arc::new(Unpark(parker.unparker().clone())));
        let mut waiter = self.waiter(signal);
        loop {
            if let Poll::Ready(found) = waiter.poll(&waker, &mut take) {
                return Some(found);
            }
            match deadline {
                None => parker.park(),
                Some(deadline) if Instant::now() < deadline => parker.park_deadline(deadline),
                Some(_) => return None,
            }
        }
    }

    /// Polls until no packet has moved for `spin`.
    fn spin<R>(
        &self,
        deadline: Option<Instant>,
        spin: Duration,
        mut take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        let mut idle_since = None;
        loop {
            let (found, moved) = self.poll(&mut take);
            if found.is_some() {
                return found;
            }
            let now = Instant::now();
            idle_since = if moved { None } else { idle_since.or(Some(now)) };
            let idle = idle_since.map_or(Duration::ZERO, |since| now - since);
            if idle >= spin || deadline.is_some_and(|deadline| now >= deadline) {
                return None;
            }
            // The peer that we wait for may be waiting for this very core.
            if idle >= spin / 8 {
                if CROWDED_UNTIL.get().is_some_and(|until| now < until) {
                    return None;
                }
                std::thread::yield_now();
                if now.elapsed() > LONG_YIELD {
                    CROWDED_UNTIL.set(Some(Instant::now() + CROWDED_FOR));
                }
            }
        }
    }
}

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
