//! Who is asleep, and waiting for what.

use std::task::Waker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::proto::{Engine, Notification};

/// Wakers to call once the device is unlocked.
pub(super) type Woken = SmallVec<[Waker; 2]>;

/// Names one registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

#[derive(Debug, Default)]
pub(super) struct Waiters {
    table: FxHashMap<Notification, SmallVec<[(Ticket, Waker); 1]>>,
    issued: u64,
    /// Wakers that only the standby thread calls, each time that their signal comes.
    subscribers: FxHashMap<Notification, Waker>,
    /// The subscribers whose signal has come.
    due: Vec<Waker>,
    /// The other wakers whose signal has come.
    woken: Woken,
}

impl Waiters {
    pub(super) fn add(&mut self, signal: Notification, waker: Waker) -> Ticket {
        self.issued += 1;
        self.table.entry(signal).or_default().push((Ticket(self.issued), waker));
        Ticket(self.issued)
    }

    /// Takes a registration back, unless it was woken already.
    pub(super) fn remove(&mut self, signal: Notification, ticket: Ticket) -> Option<Waker> {
        let waiting = self.table.get_mut(&signal)?;
        let (_, waker) = waiting.swap_remove(waiting.iter().position(|(held, _)| *held == ticket)?);
        if waiting.is_empty() {
            self.table.remove(&signal);
        }
        Some(waker)
    }

    /// Takes every registration.
    pub(super) fn take_all(&mut self) -> Woken {
        self.table.drain().flat_map(|(_, waiting)| waiting).map(|(_, waker)| waker).collect()
    }

    /// Sets or clears the subscriber of `signal`, and returns the former one.
    pub(super) fn subscribe(
        &mut self,
        signal: Notification,
        waker: Option<Waker>,
    ) -> Option<Waker> {
        match waker {
            Some(waker) => self.subscribers.insert(signal, waker),
            None => self.subscribers.remove(&signal),
        }
    }

    /// Has the standby thread call the subscriber of `signal`, if there is one.
    pub(super) fn call_subscriber(&mut self, signal: Notification) {
        self.due.extend(self.subscribers.get(&signal).cloned());
    }

    pub(super) fn has_due_subscribers(&self) -> bool {
        !self.due.is_empty()
    }

    /// Appends the subscribers that are due to `out`, in the order of their signals.
    pub(super) fn take_due_subscribers(&mut self, engine: &mut Engine, out: &mut Vec<Waker>) {
        self.listen(engine);
        out.append(&mut self.due);
    }

    /// Takes the wakers whose signal has come.
    #[inline]
    pub(super) fn take_woken(&mut self, engine: &mut Engine) -> Woken {
        self.listen(engine);
        std::mem::take(&mut self.woken)
    }

    #[inline]
    fn listen(&mut self, engine: &mut Engine) {
        while let Some(signal) = engine.poll_notification() {
            self.call_subscriber(signal);
            let waiting = self.table.remove(&signal).into_iter().flatten();
            self.woken.extend(waiting.map(|(_, waker)| waker));
        }
    }
}
