//! Completion channels.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Wake, Waker};

use parking_lot::Mutex;

use super::context::Context;
use super::events::Subject;
use super::handle::{Object, Visible};
use crate::abi::{ibv_comp_channel, ibv_cq};
use crate::error::Result;
use crate::mailbox::Mailbox;

#[repr(C)]
pub(crate) struct Channel {
    c: Visible<ibv_comp_channel>,
    mailbox: Arc<Mailbox<Arc<Subject>>>,
    context: Arc<Context>,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_comp_channel`.
unsafe impl Object for Channel {
    type C = ibv_comp_channel;

    fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }
}

impl Channel {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let mailbox = Arc::new(Mailbox::new()?);
        let c = ibv_comp_channel { context: context.as_c(), fd: mailbox.fd(), refcnt: 0 };
        Ok(Arc::new(Self { c: Visible::new(c), mailbox, context }))
    }

    /// The queue of the oldest event. It lives until the program acknowledges that.
    pub(crate) fn take(&self) -> Result<*mut ibv_cq> {
        let subject = self.mailbox.take(|subject| subject.unacknowledged.add())?;
        Ok(std::ptr::with_exposed_provenance_mut(subject.element))
    }
}

/// The waker of a completion queue. The thread that adds a completion wakes it, and if the queue is
/// armed that puts an event on the channel.
struct Bell {
    armed: Mutex<bool>,
    mailbox: Arc<Mailbox<Arc<Subject>>>,
    cq: Arc<Subject>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let mut armed = self.armed.lock();
        if std::mem::take(&mut *armed) {
            self.mailbox.push(Arc::clone(&self.cq));
        }
    }
}

/// A completion queue's tie to its channel.
pub(super) struct Notifier {
    bell: Arc<Bell>,
    /// Keeps the bell registered with the device.
    arrival: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    _channel: Arc<Channel>,
}

impl Notifier {
    pub(super) fn new(channel: Arc<Channel>, cq: &Arc<Subject>) -> Self {
        let (mailbox, cq) = (Arc::clone(&channel.mailbox), Arc::clone(cq));
        let bell = Arc::new(Bell { armed: Mutex::new(false), mailbox, cq });
        Self { bell, arrival: Mutex::default(), _channel: channel }
    }

    pub(super) fn arm(&self, cq: &metaroce_verbs::Cq) {
        let mut arrival = self.arrival.lock();
        if !std::mem::replace(&mut *self.bell.armed.lock(), true) {
            let waker = Waker::from(Arc::clone(&self.bell));
            let next = arrival.insert(Box::pin(cq.next_arrival()));
            // The first poll only registers the waker.
            let _pending = next.as_mut().poll(&mut task::Context::from_waker(&waker));
        }
    }

    /// Disarms the queue, and drops its unread events.
    pub(super) fn withdraw(&self) {
        *self.bell.armed.lock() = false;
        self.bell.mailbox.retain(|cq| !Arc::ptr_eq(cq, &self.bell.cq));
    }
}
