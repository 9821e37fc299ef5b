//! What a change to the engine leaves to do once the device is unlocked: all of it is the
//! application's code, which may be slow or may call the device again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use smallvec::SmallVec;

use super::waiters::{Waiters, Woken};
use crate::proto::{Discard, Engine};

#[derive(Default)]
pub(super) struct Deferred {
    woken: Woken,
    discards: SmallVec<[Discard; 8]>,
}

impl Deferred {
    /// Takes it from the locked device.
    #[inline]
    pub(super) fn collect(&mut self, engine: &mut Engine, waiters: &mut Waiters) {
        self.woken = waiters.take_woken(engine);
        while let Some(discard) = engine.poll_discard() {
            self.discards.push(discard);
        }
    }

    #[inline]
    pub(super) fn run(&mut self) {
        self.woken.drain(..).for_each(Waker::wake);
        while let Some(discard) = self.discards.pop() {
            // The thread that happens to be here is not the one that made the buffer.
            if catch_unwind(AssertUnwindSafe(|| drop(discard))).is_err() {
                tracing::error!("the destructor of a buffer has panicked");
            }
        }
    }
}
