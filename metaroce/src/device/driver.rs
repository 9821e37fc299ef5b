//! Who runs the engine when.
//!
//! Handing a packet from one thread to another costs more than a round trip, so callers run the
//! engine themselves. While they keep at it, the standby thread only naps. When a nap passes
//! without a poll, or a caller goes to sleep, it takes over and watches the sockets until the next
//! deadline.
//!
//! `tests/loom` compiles this file a second time, and explores its interleavings.

use std::fmt::Debug;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::deferred::Deferred;
use super::pace::Pace;
use super::sync::{AtomicBool, Mutex, MutexGuard, Ordering, unlock_fair};
use super::waiters::{Ticket, Waiters};
use crate::proto::{Engine, Notification, Time};

/// How long the standby thread leaves the engine to a caller that drives it.
const NAP: Duration = Duration::from_micros(500);
/// The bytes that a turn sends before it looks for acks again.
const TURN_BUDGET: usize = 256 << 10;
/// How many more turns a post takes if it has that much to send.
const POST_TURNS: usize = 3;
/// How many full batches in a row may put off the timers.
const MAX_TIMER_DEFERRALS: u32 = 64;

/// What one call to receive found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intake {
    Nothing,
    /// Everything that had arrived.
    All,
    /// A full batch; more may be waiting.
    Some,
}

/// The world outside the engine, used with the device locked.
pub(super) trait Network: Debug {
    type Bell: Bell;

    fn bell(&self) -> Self::Bell;
    fn now(&self) -> Time;
    /// Gives the engine one batch of packets, and any news of links.
    fn receive(&mut self, engine: &mut Engine, now: Time) -> Intake;
    /// Sends the engine's packets, about `budget` bytes at most, and says whether there were any.
    fn transmit(&mut self, engine: &mut Engine, budget: usize) -> bool;
    /// When it needs a turn for reasons of its own.
    fn deadline(&self) -> Option<Time> {
        None
    }
    /// Whether it has packets that must leave before the device closes.
    fn is_lingering(&self) -> bool {
        false
    }
}

/// How the standby thread sleeps, with the device unlocked.
pub(super) trait Bell: Debug {
    /// Ends the current sleep, or else the next.
    fn ring(&self);
    /// Sleeps until a ring or for `span`.
    fn nap(&self, span: Duration);
    /// Makes the current nap, if there is one, end after `span` from now.
    fn prolong_nap(&self, span: Duration);
    /// Sleeps until a ring or until the network needs attention, for `limit` at most.
    fn watch(&self, limit: Option<Duration>);
}

/// What the standby thread was last known to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standby {
    /// It is running or napping, and will look at the engine soon without being told.
    Alert,
    /// It sleeps until a packet comes, or until this deadline. No nap follows, since `driven` is
    /// false on entering this state and whoever sets it ends the state.
    Watching(Option<Time>),
}

#[derive(Debug)]
struct Core<N> {
    engine: Engine,
    network: N,
    waiters: Waiters,
    standby: Standby,
    pace: Pace,
    timer_deferrals: u32,
    closing: bool,
    /// Whether the standby thread has panicked.
    abandoned: bool,
}

impl<N: Network> Core<N> {
    /// One bounded turn. Says whether any packet moved.
    fn turn(&mut self, now: Time) -> bool {
        let intake = self.network.receive(&mut self.engine, now);
        // Timers come after all that has arrived, or each scheduler stall would look like loss.
        if intake == Intake::Some && self.timer_deferrals < MAX_TIMER_DEFERRALS {
            self.timer_deferrals += 1;
        } else {
            self.timer_deferrals = 0;
            self.engine.handle_timeout(now);
        }
        self.network.transmit(&mut self.engine, TURN_BUDGET) || intake != Intake::Nothing
    }

    fn next_deadline(&self) -> Option<Time> {
        self.engine.next_deadline().into_iter().chain(self.network.deadline()).min()
    }

    /// Whether the engine needs attention before the standby thread would wake by itself.
    fn would_oversleep(&self) -> bool {
        let Standby::Watching(until) = self.standby else { return false };
        self.engine.wants_transmit()
            || self.next_deadline().is_some_and(|due| until.is_none_or(|until| due < until))
    }
}

type Guard<'a, N> = MutexGuard<'a, Core<N>>;

#[derive(Debug)]
pub(super) struct Driver<N: Network> {
    core: Mutex<Core<N>>,
    bell: N::Bell,
    /// Whether a caller has driven since the standby thread last looked. It is set with the lock
    /// held, but lives outside it so that looking never holds up a caller.
    driven: AtomicBool,
}

impl<N: Network> Driver<N> {
    pub(super) fn new(mut engine: Engine, network: N) -> Self {
        engine.keep_discards();
        let bell = network.bell();
        let core = Core {
            engine,
            network,
            waiters: Waiters::default(),
            standby: Standby::Alert,
            pace: Pace::default(),
            timer_deferrals: 0,
            closing: false,
            abandoned: false,
        };
        Self { core: Mutex::new(core), bell, driven: AtomicBool::new(false) }
    }

    /// Unlocks, then wakes whoever should now run: waiters, and the standby thread if `ring`
    /// or if it would sleep too long. Every change to the engine ends here.
    fn unlock(&self, core: Guard<'_, N>, ring: bool) {
        self.unlock_by(drop, core, ring);
    }

    /// Like [`unlock`](Self::unlock), but a caller that waits for the lock gets it next. A busy
    /// standby thread would otherwise take it back before that caller has woken.
    fn give_way(&self, core: Guard<'_, N>) {
        self.unlock_by(unlock_fair, core, false);
    }

    fn unlock_by<'a>(
        &self,
        release: impl FnOnce(Guard<'a, N>),
        mut core: Guard<'a, N>,
        ring: bool,
    ) {
        let (mut deferred, Core { engine, waiters, .. }) = (Deferred::default(), &mut *core);
        deferred.collect(engine, waiters);
        let any_due = waiters.has_due_subscribers();
        if any_due {
            self.driven.store(false, Ordering::Relaxed);
        }
        let ring = ring || any_due || core.would_oversleep();
        if ring {
            core.standby = Standby::Alert;
        }
        release(core);
        if ring {
            self.bell.ring();
        }
        deferred.run();
    }

    /// Repeats `step` until it gives something. Whoever waits for the lock goes between two steps.
    pub(super) fn in_steps<R>(&self, mut step: impl FnMut(&mut Engine) -> Option<R>) -> R {
        loop {
            let mut core = self.core.lock();
            if let Some(result) = step(&mut core.engine) {
                self.unlock(core, false);
                return result;
            }
            self.give_way(core);
        }
    }

    pub(super) fn with_waiters<R>(&self, call: impl FnOnce(&mut Waiters) -> R) -> R {
        let mut core = self.core.lock();
        let result = call(&mut core.waiters);
        self.unlock(core, false);
        result
    }

    pub(super) fn with<R>(&self, call: impl FnOnce(&mut Engine, Time) -> R) -> R {
        let mut guard = self.core.lock();
        let core = &mut *guard;
        let result = call(&mut core.engine, core.network.now());
        if core.engine.wants_transmit() {
            core.network.transmit(&mut core.engine, TURN_BUDGET);
        }
        for _ in 0..POST_TURNS {
            if !core.engine.wants_transmit() {
                break;
            }
            core.turn(core.network.now());
        }
        self.unlock(guard, false);
        result
    }

    pub(super) fn with_network<R>(&self, call: impl FnOnce(&mut N) -> R) -> R {
        let mut core = self.core.lock();
        let result = call(&mut core.network);
        self.unlock(core, false);
        result
    }

    /// What `take` finds, at once or after a turn, and whether any packet moved.
    pub(super) fn poll<R>(
        &self,
        mut take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> (Option<R>, bool) {
        let mut core = self.core.lock();
        if let Some(found) = take(&mut core.engine) {
            self.unlock(core, false);
            return (Some(found), false);
        }
        let now = core.network.now();
        let moved = core.turn(now);
        let found = take(&mut core.engine);
        let Core { pace, network, .. } = &mut *core;
        let driving = pace.note_poll(now, || network.now());
        if driving {
            self.driven.store(true, Ordering::Relaxed);
        }
        // If it went on watching the sockets, each packet that we take would wake the standby
        // thread in vain.
        let watching = core.standby != Standby::Alert;
        // Prolong the standby thread's nap: even waking to look would take the caller's core for
        // longer than a round trip.
        let prolong = driving && found.is_none() && core.pace.is_due(now, NAP);
        self.unlock(core, driving && watching);
        if prolong {
            self.bell.prolong_nap(NAP + NAP / 2);
        }
        (found, moved)
    }

    pub(super) fn waiter(&self, signal: Notification) -> Waiter<'_, N> {
        self.resume(signal, None)
    }

    /// Goes on with the wait that [`Waiter::suspend`] gave `ticket` for.
    pub(super) fn resume(&self, signal: Notification, ticket: Option<Ticket>) -> Waiter<'_, N> {
        Waiter { driver: self, signal, ticket }
    }

    /// The standby thread. It returns once the device is closed and has nothing left to answer.
    pub(super) fn stand_by(&self) {
        let mut subscribers = Vec::new();
        loop {
            if self.driven.swap(false, Ordering::Relaxed) {
                self.bell.nap(NAP);
                continue;
            }
            let mut core = self.core.lock();
            core.standby = Standby::Alert;
            // The lock may have come from a caller that has started to drive.
            if self.driven.load(Ordering::Relaxed) {
                continue;
            }
            core.pace.note_take_over();
            let now = core.network.now();
            let moved = core.turn(now);
            let Core { engine, waiters, .. } = &mut *core;
            waiters.take_due_subscribers(engine, &mut subscribers);
            if !subscribers.is_empty() {
                self.give_way(core);
                subscribers.drain(..).for_each(Waker::wake);
                continue;
            }
            if core.closing
                && !core.network.is_lingering()
                && !core.engine.is_lingering()
                && !core.engine.wants_transmit()
            {
                return self.unlock(core, false);
            }
            if moved || core.engine.wants_transmit() {
                self.give_way(core);
                continue;
            }
            let deadline = core.next_deadline();
            let limit = deadline.map(|deadline| deadline - core.network.now());
            core.standby = Standby::Watching(deadline);
            self.unlock(core, false);
            self.bell.watch(limit);
        }
    }

    /// Tells the standby thread to finish.
    pub(super) fn close(&self) {
        let mut core = self.core.lock();
        core.closing = true;
        self.driven.store(false, Ordering::Relaxed);
        self.unlock(core, true);
    }

    /// Notes that the standby thread has panicked. Nobody would wake those who wait, so they panic.
    pub(super) fn abandon(&self) {
        let mut core = self.core.lock();
        core.abandoned = true;
        let woken = core.waiters.take_all();
        drop(core);
        woken.into_iter().for_each(Waker::wake);
    }
}

/// One caller's wait for a [`Notification`]. Dropping it takes the registration back.
pub(super) struct Waiter<'a, N: Network> {
    driver: &'a Driver<N>,
    signal: Notification,
    ticket: Option<Ticket>,
}

impl<N: Network> Waiter<'_, N> {
    /// Leaves the registration in place, for a caller that cannot keep a borrow of the driver.
    pub(super) fn suspend(mut self) -> Option<Ticket> {
        self.ticket.take()
    }

    /// Looks and, finding nothing, registers `waker`: in one step, so that no signal falls between.
    pub(super) fn poll<R>(
        &mut self,
        waker: &Waker,
        mut take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Poll<R> {
        let mut core = self.driver.core.lock();
        // Dropped after the lock, as any waker must be.
        let _replaced =
            self.ticket.take().and_then(|ticket| core.waiters.remove(self.signal, ticket));
        let found = take(&mut core.engine);
        if found.is_none() {
            if core.abandoned {
                drop(core);
                panic!("the device's standby thread has panicked");
            }
            if let Notification::Completion(cq) = self.signal {
                core.engine.arm_cq(cq);
            }
            self.ticket = Some(core.waiters.add(self.signal, waker.clone()));
            self.driver.driven.store(false, Ordering::Relaxed);
        }
        let hand_over = found.is_none() && core.standby == Standby::Alert;
        self.driver.unlock(core, hand_over);
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<N: Network> Drop for Waiter<'_, N> {
    fn drop(&mut self) {
        let _waker = self
            .ticket
            .and_then(|ticket| self.driver.core.lock().waiters.remove(self.signal, ticket));
    }
}
