//! Asynchronous events, on their way from the device to the program's descriptor.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use metaroce_verbs::{self as verbs, CqId, Event, QpNum, Tag, WcStatus};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::device::PORT;
use crate::abi::*;
use crate::error::Result;
use crate::mailbox::{Mailbox, Unacknowledged};

/// An object that events can be about.
pub(crate) struct Subject {
    /// The program's pointer to it.
    pub element: usize,
    pub unacknowledged: Unacknowledged,
    /// A bit for each type of asynchronous event about it that is in the mailbox.
    unread: AtomicU32,
}

impl Subject {
    /// For the object that `Arc::new_cyclic` is making.
    pub(crate) fn new<T>(object: &std::sync::Weak<T>) -> Arc<Self> {
        let element = object.as_ptr().expose_provenance();
        Arc::new(Self {
            element,
            unacknowledged: Unacknowledged::default(),
            unread: AtomicU32::new(0),
        })
    }
}

/// A tag of a queue pair, for as long as it can still fail.
struct Watched {
    tag: Tag,
    subject: Arc<Subject>,
    has_srq: bool,
}

#[derive(Default)]
struct Subjects {
    cqs: FxHashMap<CqId, Arc<Subject>>,
    qps: FxHashMap<QpNum, Vec<Watched>>,
}

/// The events of one context.
pub(crate) struct Events {
    /// The type of each, and its subject unless that is the port.
    mailbox: Mailbox<(u32, Option<Arc<Subject>>)>,
    subjects: Mutex<Subjects>,
    /// What the program was last told.
    port_is_down: AtomicBool,
}

impl Events {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            mailbox: Mailbox::new()?,
            subjects: Mutex::default(),
            port_is_down: false.into(),
        })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.mailbox.fd()
    }

    pub(crate) fn watch_cq(&self, id: CqId, subject: &Arc<Subject>) {
        self.subjects.lock().cqs.insert(id, Arc::clone(subject));
    }

    pub(crate) fn watch_qp(&self, num: QpNum, tag: Tag, subject: &Arc<Subject>, has_srq: bool) {
        let watched = Watched { tag, subject: Arc::clone(subject), has_srq };
        self.subjects.lock().qps.entry(num).or_default().push(watched);
    }

    pub(crate) fn forget_cq(&self, id: CqId) {
        self.subjects.lock().cqs.remove(&id);
    }

    pub(crate) fn forget_qp(&self, num: QpNum, tag: Tag) {
        let qps = &mut self.subjects.lock().qps;
        let tags = qps.entry(num).or_default();
        tags.retain(|watched| watched.tag != tag);
        if tags.is_empty() {
            qps.remove(&num);
        }
    }

    /// The oldest event, which the program must then acknowledge.
    pub(crate) fn take(&self) -> Result<ibv_async_event> {
        let (event_type, subject) = self.mailbox.take(|(event_type, subject)| {
            // In this order, so that `withdraw` always sees the event as unread or as
            // unacknowledged.
            if let Some(subject) = subject {
                subject.unacknowledged.add();
                subject.unread.fetch_and(!(1 << event_type), Ordering::SeqCst);
            }
        })?;
        let element = subject.map_or(PORT.into(), |subject| subject.element);
        Ok(ibv_async_event { element, event_type })
    }

    /// Drops the unread events about `subject`, and waits until the others are acknowledged.
    pub(crate) fn withdraw(&self, subject: &Arc<Subject>) {
        if subject.unread.load(Ordering::SeqCst) != 0 {
            self.mailbox
                .retain(|(_, about)| !about.as_ref().is_some_and(|it| Arc::ptr_eq(it, subject)));
        }
        subject.unacknowledged.wait();
    }

    /// Queues an event, unless the same one is still unread: that bounds the queue.
    pub(crate) fn raise(&self, event_type: u32, subject: &Arc<Subject>) {
        if subject.unread.fetch_or(1 << event_type, Ordering::SeqCst) >> event_type & 1 == 0 {
            self.mailbox.push((event_type, Some(Arc::clone(subject))));
        }
    }

    /// Reports the port's state if that has changed. It is up while any plane is.
    fn on_link_change(&self, is_up: bool) {
        if self.port_is_down.swap(!is_up, Ordering::Relaxed) == is_up {
            let event = if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
            self.mailbox.retain(|(queued, _)| *queued != event);
            self.mailbox.push((event, None));
        }
    }

    /// Reports that one tag, or all, went into error: for `cause`, or at the program's wish.
    pub(crate) fn on_error(&self, num: QpNum, tag: Option<Tag>, cause: Option<WcStatus>) {
        let event_type = match cause {
            Some(WcStatus::LocAccessErr) => Some(IBV_EVENT_QP_ACCESS_ERR),
            Some(WcStatus::RemInvReqErr) => Some(IBV_EVENT_QP_REQ_ERR),
            Some(_) => Some(IBV_EVENT_QP_FATAL),
            None => None,
        };
        let subjects = self.subjects.lock();
        let tags = subjects.qps.get(&num).into_iter().flatten();
        for watched in tags.filter(|watched| tag.is_none_or(|tag| tag == watched.tag)) {
            let last_wqe = watched.has_srq.then_some(IBV_EVENT_QP_LAST_WQE_REACHED);
            for event_type in event_type.into_iter().chain(last_wqe) {
                self.raise(event_type, &watched.subject);
            }
        }
    }

    pub(super) fn translate(&self, event: Event, device: &verbs::Context) {
        match event {
            Event::QpFatal { qp_num, status } => {
                // Verbs has no status for a fallen MTU, so the user is told directly.
                if status == WcStatus::LocMtuErr {
                    crate::log::tell_user(format_args!("queue pair {qp_num}: {status}"));
                }
                self.on_error(qp_num, None, Some(status));
            }
            Event::TagFatal { qp_num, tag, status } => {
                self.on_error(qp_num, Some(tag), Some(status));
            }
            Event::CqErr(id) => {
                if let Some(subject) = self.subjects.lock().cqs.get(&id) {
                    self.raise(IBV_EVENT_CQ_ERR, subject);
                }
            }
            Event::PortErr(_) | Event::PortActive(_) => {
                self.on_link_change(device.is_any_link_up())
            }
            _ => {}
        }
    }
}

#[test]
fn the_port_is_reported_once_each_way_however_many_planes_change_together() {
    let events = Events::new().unwrap();
    [true, false, false, true, true].into_iter().for_each(|is_up| events.on_link_change(is_up));
    let told = std::iter::from_fn(|| events.mailbox.take(|_| ()).ok()).map(|(kind, _)| kind);
    assert_eq!(told.collect::<Vec<_>>(), [IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE]);
}
