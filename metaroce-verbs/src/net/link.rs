//! Joins a session to its queue pair, and to the tasks that wait on it.
//!
//! A task posts its own requests, under the connection's lock. Completions are taken by the
//! device's standby thread, which calls [`Wake::wake`] between two of its turns. That thread is
//! never inside a task's call, so the order of the locks is always the connection's and then the
//! device's, and what a cancelled task left behind goes on without any runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};

use metaroce::proto::{Engine, Notification, Time};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::Error;
use super::buffers::Buffers;
use super::frame::WINDOW;
use super::lanes::{CLASSES, Recipient};
use super::session::{News, Posts, Session};
use crate::stats::QpStats;
use crate::{Pd, Peer, QpNum, Tag, VerbError, Wc, WcStatus};

#[derive(Debug)]
pub(super) struct Link {
    state: Mutex<State>,
    pub(super) pd: Pd,
    pub(super) peer: Peer,
    pub(super) buffers: Buffers,
    signal: Notification,
    /// Whether the last handle is gone.
    released: AtomicBool,
    /// The free part of the peer's window. It is closed when the outbox is.
    pub(super) window: Semaphore,
    /// The room for further transfers in each lane.
    pub(super) lanes: [Arc<Semaphore>; CLASSES.len()],
    pub(super) inbox_changed: Notify,
    pub(super) outbox_changed: Notify,
    pub(super) ended: Notify,
}

#[derive(Debug)]
struct State {
    session: Session,
    /// `None` once the session has ended and no longer needs the queue pair.
    queues: Option<crate::Connection>,
    // Kept so that they need no allocation.
    posts: Posts,
    completions: Vec<Wc>,
}

impl Link {
    /// The device keeps the result alive until the connection is gone.
    pub(super) fn start(queues: crate::Connection, buffers: Buffers) -> Arc<Self> {
        let link = Arc::new(Self {
            pd: queues.pd.clone(),
            peer: queues.peer.clone(),
            signal: queues.cq.signal(),
            state: Mutex::new(State {
                session: Session::new(buffers.clone()),
                queues: Some(queues),
                posts: Posts::default(),
                completions: Vec::new(),
            }),
            buffers,
            released: AtomicBool::new(false),
            window: Semaphore::new(WINDOW),
            lanes: CLASSES.map(|class| Arc::new(Semaphore::new(class.depth))),
            inbox_changed: Notify::new(),
            outbox_changed: Notify::new(),
            ended: Notify::new(),
        });
        link.pd.context.device.subscribe(link.signal, Some(Waker::from(Arc::clone(&link))));
        link.wake_by_ref();
        link
    }

    /// Uses the session, and posts nothing yet.
    pub(super) fn with<R>(&self, call: impl FnOnce(&mut Session) -> R) -> R {
        call(&mut self.state.lock().session)
    }

    /// Changes the session, posts what that makes ready, and wakes whom it concerns.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Session) -> R) -> R {
        self.update_state(|state| change(&mut state.session))
    }

    /// Calls `look` each time that `changed` is notified, until it is ready. Dropping the future
    /// loses nothing.
    pub(super) async fn until<R>(
        &self,
        changed: &Notify,
        mut look: impl FnMut(&mut Session) -> Poll<R>,
    ) -> R {
        loop {
            // Made before the look, so that no change falls between the two.
            let notified = changed.notified();
            if let Poll::Ready(found) = self.update(&mut look) {
                return found;
            }
            notified.await;
        }
    }

    /// Has the standby thread post what is ready. It takes no lock of the connection's, so a
    /// destructor may call it wherever that runs.
    pub(super) fn update_later(&self) {
        self.pd.context.device.call_subscriber(self.signal);
    }

    /// The last handle is gone, so the connection is to close by itself.
    pub(super) fn release(&self) {
        self.released.store(true, Ordering::Relaxed);
        self.update_later();
    }

    pub(super) fn stats(&self) -> Option<QpStats> {
        self.state.lock().queues.as_ref().map(|queues| queues.qp.stats())
    }

    fn update_state<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.post();
        let gone = state.session.is_gone().then(|| state.queues.take()).flatten();
        let (news, is_shut) =
            (state.session.take_news(), state.session.outbox().why_shut().is_some());
        drop(state);
        if gone.is_some() {
            drop(gone);
            self.pd.context.device.subscribe(self.signal, None);
        }
        self.announce(news, is_shut);
        result
    }

    fn announce(&self, news: News, is_shut: bool) {
        for (recipient, outcome) in news.outcomes {
            if let Recipient::Task(task, _permit) = recipient {
                // The task may have been cancelled.
                let _ = task.send(outcome);
            }
        }
        self.window.add_permits(news.credit);
        if news.outbox && is_shut {
            self.window.close();
        }
        for (changed, waiters) in [
            (news.inbox, &self.inbox_changed),
            (news.outbox, &self.outbox_changed),
            (news.ended, &self.ended),
        ] {
            if changed {
                waiters.notify_waiters();
            }
        }
    }
}

impl Wake for Link {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.update_state(|state| {
            state.take_completions();
            if self.released.load(Ordering::Relaxed) {
                state.session.close();
            }
        });
    }
}

impl State {
    fn take_completions(&mut self) {
        let Some(cq) = self.queues.as_ref().map(|queues| &queues.cq) else { return };
        cq.context().device.with(|engine, _| {
            self.completions.extend(std::iter::from_fn(|| engine.poll_completion(cq.id())));
            engine.arm_cq(cq.id());
        });
        // When a queue pair fails, the completion with the cause may follow others' flushes.
        let is_flush =
            |wc: &Wc| matches!(wc.status, WcStatus::WrFlushErr | WcStatus::CompleteFlushed);
        if self.completions.iter().any(is_flush) {
            self.completions.sort_by_key(is_flush);
        }
        self.completions.drain(..).for_each(|wc| self.session.on_completion(wc));
    }

    fn post(&mut self) {
        let Some(queues) = self.queues.as_ref().filter(|_| !self.session.is_gone()) else { return };
        let posts = &mut self.posts;
        self.session.plan(posts);
        if posts.receives.is_empty()
            && posts.frames.is_empty()
            && posts.lanes.iter().all(Vec::is_empty)
        {
            return;
        }
        let (device, qp) = (&queues.context().device, queues.qp.qp_num());
        // Only a device that was shut down refuses these.
        if let Err(error) = device.with(|engine, now| post_all(engine, now, qp, posts)) {
            self.session.fail(Error::Device(error));
        }
    }
}

/// All in one call, so that small requests share packets' trains and system calls.
fn post_all(engine: &mut Engine, now: Time, qp: QpNum, posts: &mut Posts) -> Result<(), VerbError> {
    for wr in posts.receives.drain(..) {
        engine.post_recv(qp, Tag(0), wr).map_err(|refused| refused.error)?;
    }
    let lanes = CLASSES.iter().map(|class| class.tag).zip(&mut posts.lanes);
    for (tag, wrs) in [(Tag(0), &mut posts.frames)].into_iter().chain(lanes) {
        for wr in wrs.drain(..) {
            engine.post_send(now, qp, tag, wr).map_err(|refused| refused.error)?;
        }
    }
    Ok(())
}
