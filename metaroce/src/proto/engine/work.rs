//! Posting work and collecting what comes of it.

use super::Engine;
use crate::proto::message::Receive;
use crate::proto::{CqId, Error, Event, PostError, RecvWr, SendWr, SrqId, Time, Wc};
use crate::wire::{QpNum, Tag};

impl Engine {
    /// Posts to a tag's send queue. If the tag is in error, the request completes as flushed.
    pub fn post_send(
        &mut self,
        now: Time,
        qp: QpNum,
        tag: Tag,
        wr: SendWr,
    ) -> Result<(), PostError<SendWr>> {
        self.advance(now);
        match self.qp(qp) {
            Ok((qp, host)) => qp.post_send(host, tag, wr)?,
            Err(error) => return Err(PostError::new(error, wr)),
        }
        self.settle();
        Ok(())
    }

    /// Posts to a tag's receive queue. If the tag is in error, the request completes as flushed.
    pub fn post_recv(&mut self, qp: QpNum, tag: Tag, wr: RecvWr) -> Result<(), PostError<RecvWr>> {
        match self.qp(qp) {
            Ok((qp, host)) => qp.post_recv(host, tag, wr)?,
            Err(error) => return Err(PostError::new(error, wr)),
        }
        self.settle();
        Ok(())
    }

    /// Posts to a shared receive queue.
    pub fn post_srq_recv(&mut self, srq: SrqId, wr: RecvWr) -> Result<(), PostError<RecvWr>> {
        let stores = &mut self.host.stores;
        let Some(shared) = stores.srqs.get_mut(srq) else {
            return Err(PostError::new(Error::NotFound("shared receive queue"), wr));
        };
        shared.receives.push_back(Receive::new(
            wr,
            shared.pd,
            shared.receives.len(),
            shared.depth,
            &mut stores.regions,
        )?);
        // Only one sender is told of each receive. If all were, all but one would be refused again.
        while let Some((qp, tag)) =
            self.host.stores.srqs.get_mut(srq).and_then(|shared| shared.waiters.pop_front())
        {
            if let Ok((qp, host)) = self.qp(qp)
                && qp.queues_mut().wants_shared_receive(tag)
            {
                qp.on_tag_ready(host, tag);
                break;
            }
        }
        Ok(())
    }

    /// The oldest completion of `cq`.
    #[inline]
    pub fn poll_completion(&mut self, cq: CqId) -> Option<Wc> {
        self.host.stores.cqs.pop(cq)
    }

    /// Marks `cq` as serving a single connection, so that
    /// [`poll_failure_report`](Self::poll_failure_report) works.
    #[doc(hidden)] // For the verbs.
    pub fn want_failure_report(&mut self, cq: CqId) {
        self.host.stores.cqs.want_failure_report(cq);
    }

    /// A completion that reports the failure of the connection of `cq`, if it had no work to fail
    /// with. It is returned once.
    #[doc(hidden)] // For the verbs.
    pub fn poll_failure_report(&mut self, cq: CqId) -> Option<Wc> {
        self.host.stores.cqs.take_failure_report(cq)
    }

    /// Asks for one [`Notification::Completion`] when `cq` next gets a completion.
    pub fn arm_cq(&mut self, cq: CqId) {
        self.host.stores.cqs.arm(cq);
    }

    /// The oldest asynchronous event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.host.stores.events.pop()
    }

    /// Something that has happened since this was last asked, and that a caller may be waiting for.
    pub fn poll_notification(&mut self) -> Option<Notification> {
        let stores = &mut self.host.stores;
        if let Some(cq) = stores.cqs.pop_notification() {
            Some(Notification::Completion(cq))
        } else if std::mem::take(&mut stores.events.fresh) {
            Some(Notification::Event)
        } else if std::mem::take(&mut stores.regions.unpinned) {
            Some(Notification::RangeFree)
        } else {
            self.endpoint.take_answered().then_some(Notification::Echo)
        }
    }
}

/// Something that a caller may wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Notification {
    /// This armed queue has a completion.
    Completion(CqId),
    /// There is an asynchronous event.
    Event,
    /// A range of some region is no longer in use, so a lease may succeed.
    RangeFree,
    /// There is an echo reply.
    Echo,
}
