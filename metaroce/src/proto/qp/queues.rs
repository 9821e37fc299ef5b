//! A queue pair as verbs sees it: its state (10.6), its tags and their errors (5.3).
//!
//! It knows nothing of the network. When a change means that something must be sent or withdrawn,
//! it leaves that to the connection as [`FollowUps`].

use std::time::Duration;

use super::attr::{Psn, QpState, RtrAttr, RtsAttr, TagAttr};
use crate::proto::message::{Frame, Origin, Stores, TagQueues, Tags, Terms};
use crate::proto::time::earliest;
use crate::proto::{Access, Error, Event, PdId, PostError, RecvWr, SendWr, Time, WcStatus};
use crate::wire::{Bits256, NakCode, QpNum, Tag};

/// The value of `rnr_retry` that means no limit.
const RETRY_FOR_EVER: u8 = 7;

/// What the connection has to do because of what happened to the tags.
#[derive(Debug, Default)]
pub(super) struct FollowUps {
    /// Requests that failed after they were acknowledged.
    pub late_naks: Vec<(Origin, NakCode)>,
    /// The tags that owe an RNR-Cancel. Tag zero's also ends an HRNR.
    pub cancels: Bits256,
    /// Whether the flows carry frames of messages that have failed.
    pub sweep: bool,
    /// Whether the whole queue pair was put in error.
    pub stop: bool,
}

#[derive(Debug)]
pub(crate) struct Queues {
    num: QpNum,
    pd: PdId,
    state: QpState,
    terms: Terms,
    tags: Tags,
    wqe_timeout: Option<Duration>,
    /// How long a failed inbound message waits for those before it.
    qp_timeout: Duration,
    /// At or before the earliest deadline of any tag.
    deadline: Option<Time>,
    /// Whether a peer was sent an HRNR, and waits to hear that we are ready.
    owes_cancel: bool,
    /// Whether a tag has changed since this was last asked, so that there may be more to send.
    changed: bool,
    follow_ups: Option<Box<FollowUps>>,
}

impl Queues {
    pub(super) fn new(num: QpNum, pd: PdId) -> Self {
        Self {
            num,
            pd,
            state: QpState::Reset,
            terms: Terms::default(),
            tags: Tags::default(),
            wqe_timeout: None,
            qp_timeout: Duration::ZERO,
            deadline: None,
            owes_cancel: false,
            changed: false,
            follow_ups: None,
        }
    }

    pub(crate) fn state(&self) -> QpState {
        self.state
    }

    /// The state as the handle of `tag` sees it.
    pub(crate) fn tag_state(&self, tag: Tag) -> Option<QpState> {
        Some(if self.tags.get(tag)?.failed { QpState::Error } else { self.state })
    }

    pub(crate) fn live_tags(&self) -> impl Iterator<Item = Tag> {
        self.tags.iter().filter(|queues| !queues.destroyed).map(TagQueues::tag)
    }

    pub(super) fn terms(&self) -> &Terms {
        &self.terms
    }

    pub(super) fn tags(&self) -> &Tags {
        &self.tags
    }

    /// The tags, for a change that is followed by a [`review`](Self::review).
    pub(super) fn tags_mut(&mut self) -> (&mut Tags, &Terms) {
        (&mut self.tags, &self.terms)
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    #[inline]
    pub(super) fn take_follow_ups(&mut self) -> Option<Box<FollowUps>> {
        self.follow_ups.take()
    }

    fn follow_ups(&mut self) -> &mut FollowUps {
        self.follow_ups.get_or_insert_default()
    }

    fn require(&self, states: &[QpState], action: &'static str) -> Result<(), Error> {
        states.contains(&self.state).then_some(()).ok_or(Error::State { action, state: self.state })
    }

    fn enter(&mut self, state: QpState) {
        tracing::debug!(qp = %self.num, from = %self.state, to = %state, "queue pair changes state");
        self.state = state;
    }

    pub(crate) fn add_tag(
        &mut self,
        tag: Tag,
        attr: TagAttr,
        stores: &mut Stores,
    ) -> Result<(), Error> {
        self.require(&[QpState::Reset], "add a tag")?;
        stores.check_queues(&attr)?;
        let added = self.tags.insert(TagQueues::new(self.num, tag, self.pd, attr));
        added.then_some(()).ok_or(Error::TagExists(tag))
    }

    pub(crate) fn set_sq_psn(&mut self, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.require(&[QpState::Reset, QpState::Init, QpState::Rtr], "set a tag's `sq_psn`")?;
        self.tags.get_mut(tag).ok_or(Error::NotFound("tag"))?.sq_psn = Some(psn);
        Ok(())
    }

    pub(crate) fn set_rq_psn(&mut self, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.require(&[QpState::Reset, QpState::Init], "set a tag's `rq_psn`")?;
        self.tags.get_mut(tag).ok_or(Error::NotFound("tag"))?.rq_psn = Some(psn);
        Ok(())
    }

    pub(crate) fn set_access(&mut self, access: Access) -> Result<(), Error> {
        self.require(&[QpState::Init, QpState::Rtr, QpState::Rts], "change the access rights")?;
        self.terms.access = access;
        Ok(())
    }

    pub(super) fn enter_init(&mut self, access: Access) -> Result<(), Error> {
        self.require(&[QpState::Reset], "move to INIT")?;
        self.terms.access = access;
        self.enter(QpState::Init);
        Ok(())
    }

    pub(super) fn enter_rtr(&mut self, attr: &RtrAttr, ports: u8) -> Result<(), Error> {
        self.require(&[QpState::Init], "move to RTR")?;
        attr.validate(ports)?;
        let profile = &attr.profile;
        self.terms = Terms {
            mtu: attr.path_mtu,
            send_last: profile.packets.send_last,
            peer_sends_last: attr.peer_sends_last,
            peer_declares_padding: attr.peer_declares_padding,
            ordered_writes: attr.ordered_writes,
            infiniband_errors: attr.infiniband_errors,
            last_bytes_last: attr.last_bytes_last,
            max_responses: profile.limits.responses,
            exponential_rnr: profile.rnr.exponential,
            ..self.terms
        };
        (self.wqe_timeout, self.qp_timeout) =
            (profile.limits.wqe_timeout, profile.limits.qp_timeout);
        for queues in self.tags.iter_mut() {
            let first = queues.rq_psn.unwrap_or(attr.rq_psn);
            (queues.responder.base, queues.responder.rq.first) = (first.msn(), first.csn());
        }
        self.enter(QpState::Rtr);
        self.end_hrnr_if_ready();
        Ok(())
    }

    pub(super) fn enter_rts(
        &mut self,
        attr: &RtsAttr,
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.require(&[QpState::Rtr], "move to RTS")?;
        if attr.timeout > 31 || attr.retry_cnt > 7 || attr.rnr_retry > RETRY_FOR_EVER {
            return Err(Error::Invalid(
                "`timeout` is at most 31, and `retry_cnt` and `rnr_retry` at most 7",
            ));
        }
        self.qp_timeout = timeout.unwrap_or(self.qp_timeout);
        self.terms.max_rd_atomic = attr.max_rd_atomic.max(1);
        self.terms.rnr_retry = Some(attr.rnr_retry).filter(|&retries| retries != RETRY_FOR_EVER);
        for queues in self.tags.iter_mut() {
            queues.sq.first = queues.sq_psn.unwrap_or(attr.sq_psn);
        }
        self.enter(QpState::Rts);
        Ok(())
    }

    /// Drops all work without completions, and keeps the tags that have a handle.
    pub(super) fn reset(&mut self, stores: &mut Stores) {
        self.enter(QpState::Reset);
        let fresh = Self { owes_cancel: self.owes_cancel, ..Self::new(self.num, self.pd) };
        for mut queues in std::mem::replace(self, fresh).tags.into_queues() {
            queues.discard(stores);
            queues.cancel_responses(&mut stores.regions);
            if !queues.destroyed {
                self.tags.insert(TagQueues::new(self.num, queues.tag(), self.pd, queues.attr));
            }
        }
    }

    /// Drops the work of `tag` without completions. It stays, in error, to answer the peer.
    pub(super) fn destroy_tag(&mut self, tag: Tag, now: Time, stores: &mut Stores) {
        if let Some(queues) = self.tags.get_mut(tag) {
            queues.discard(stores);
            queues.destroyed = true;
            self.review(tag, now, stores);
        }
    }

    /// The tag to post to, if it exists and the state is `allowed`.
    fn postable(
        &mut self,
        tag: Tag,
        allowed: bool,
        action: &'static str,
    ) -> Result<&mut TagQueues, Error> {
        let queues = self.tags.get_mut(tag).filter(|queues| !queues.destroyed);
        let queues = queues.ok_or(Error::NotFound("tag"))?;
        if allowed { Ok(queues) } else { Err(Error::State { action, state: self.state }) }
    }

    #[inline]
    pub(super) fn post_send(
        &mut self,
        tag: Tag,
        wr: SendWr,
        now: Time,
        stores: &mut Stores,
    ) -> Result<(), PostError<SendWr>> {
        let (allowed, terms) = (matches!(self.state, QpState::Rts | QpState::Error), self.terms);
        match self.postable(tag, allowed, "post a send") {
            Ok(queues) => queues.post_send(wr, &terms, stores)?,
            Err(error) => return Err(PostError::new(error, wr)),
        }
        self.review(tag, now, stores);
        Ok(())
    }

    /// Says whether a sender waits to hear of this receive.
    #[inline]
    pub(super) fn post_recv(
        &mut self,
        tag: Tag,
        wr: RecvWr,
        stores: &mut Stores,
    ) -> Result<bool, PostError<RecvWr>> {
        match self.postable(tag, self.state != QpState::Reset, "post a receive") {
            Ok(queues) => queues.post_recv(wr, stores),
            Err(error) => Err(PostError::new(error, wr)),
        }
    }

    /// A shared receive queue has a receive again. Says whether `tag` still wanted one.
    pub(crate) fn wants_shared_receive(&mut self, tag: Tag) -> bool {
        self.tags.get_mut(tag).is_some_and(|queues| queues.responder.rq.stop_waiting())
    }

    pub(super) fn on_send_last(&mut self) {
        self.terms.peer_sends_last = true;
    }

    pub(super) fn owe_cancel(&mut self, tag: Tag) {
        self.follow_ups().cancels.set(tag.0.into(), true);
    }

    /// Notes that a peer was told that the whole queue pair is not ready.
    pub(super) fn on_not_ready(&mut self) {
        self.owes_cancel = true;
    }

    /// Sends an RNR-Cancel to a peer that got an HRNR, once half of the room for responses is free.
    pub(super) fn end_hrnr_if_ready(&mut self) {
        let half = usize::from(self.terms.max_responses / 2);
        if self.owes_cancel && self.tags.iter().all(|queues| queues.responses() <= half) {
            self.owes_cancel = false;
            self.owe_cancel(Tag(0));
        }
    }

    /// Deals with whatever a packet, a post or a timer has done to `tag`.
    pub(super) fn review(&mut self, tag: Tag, now: Time, stores: &mut Stores) {
        let Some(queues) = self.tags.get_mut(tag) else { return };
        let failure = queues.due_failure(now, self.qp_timeout);
        if failure.is_some() {
            queues.fail(None, stores);
        }
        self.deadline = earliest(self.deadline, queues.deadline(self.wqe_timeout));
        let (late_nak, sweep) = (queues.responder.late_nak.take(), queues.needs_sweep());
        if std::mem::take(&mut queues.responder.rq.owes_cancel) {
            self.owe_cancel(tag);
        }
        if late_nak.is_some() || sweep {
            self.follow_ups().late_naks.extend(late_nak);
            self.follow_ups().sweep |= sweep;
        }
        if let Some(status) = failure {
            self.report_failure(tag, status, stores);
        }
        self.tags.enlist(tag);
        self.changed = true;
    }

    pub(super) fn review_all(&mut self, tags: Bits256, now: Time, stores: &mut Stores) {
        tags.iter().for_each(|tag| self.review(Tag(tag as u8), now, stores));
    }

    /// Acts on the tags' deadlines, and returns how many BRNR backoffs ran out.
    pub(super) fn on_timer(&mut self, now: Time, stores: &mut Stores) -> u64 {
        let (mut waiting, mut retries, limit) = (Bits256::EMPTY, 0, self.wqe_timeout);
        for queues in self.tags.iter_mut().filter(|queues| queues.deadline(limit).is_some()) {
            retries += u64::from(queues.on_timer(now, limit));
            waiting.set(queues.tag().0.into(), true);
        }
        self.deadline = None;
        self.review_all(waiting, now, stores);
        retries
    }

    /// The message of `frame` cannot succeed.
    pub(super) fn reject(
        &mut self,
        frame: Frame,
        status: WcStatus,
        now: Time,
        stores: &mut Stores,
    ) {
        if let Some(queues) = self.tags.get_mut(frame.tag) {
            queues.on_rejected(frame, status, stores);
        }
        self.follow_ups().sweep = true;
        self.review(frame.tag, now, stores);
    }

    fn report_failure(&mut self, tag: Tag, status: WcStatus, stores: &mut Stores) {
        tracing::warn!(qp = %self.num, tag = tag.0, "tag is in error: {status}");
        if self.tags.iter().all(|queues| queues.failed) {
            self.enter(QpState::Error);
            stores.events.push(Event::QpFatal { qp_num: self.num, status });
        } else {
            stores.events.push(Event::TagFatal { qp_num: self.num, tag, status });
        }
    }

    /// A completion of `tag` was lost to a full queue (5.3.5), which may be `fatal` for the tag.
    pub(super) fn on_cq_overflow(&mut self, tag: Tag, fatal: bool, now: Time, stores: &mut Stores) {
        let Some(queues) = self.tags.get_mut(tag) else { return };
        if !std::mem::replace(&mut queues.lost_completion, true) {
            stores.events.push(Event::CompletionLost { qp_num: self.num, tag });
            if fatal && !queues.failed {
                queues.fail(None, stores);
                self.report_failure(tag, WcStatus::CqOverflow, stores);
                self.review(tag, now, stores);
            }
        }
    }

    /// The peer says that the counterpart of `tag` is gone. That ends a tag that waits for it.
    pub(super) fn on_counterpart_gone(&mut self, tag: Tag, now: Time, stores: &mut Stores) {
        if let Some(queues) = self.tags.get_mut(tag).filter(|queues| queues.is_stuck()) {
            queues.fail(Some(WcStatus::RemOpErr), stores);
            self.report_failure(tag, WcStatus::RemOpErr, stores);
            self.review(tag, now, stores);
        }
    }

    /// Puts the whole queue pair in error (5.3.4), for `cause` or at the application's wish.
    pub(super) fn stop(&mut self, cause: Option<WcStatus>, stores: &mut Stores) {
        let follow_ups = self.follow_ups.get_or_insert_default();
        (follow_ups.sweep, follow_ups.stop) = (true, true);
        for queues in self.tags.iter_mut() {
            if !queues.failed {
                queues.fail(cause, stores);
            }
            if queues.cancel_responses(&mut stores.regions) && cause.is_some() {
                stores.events.push(Event::ResponseFailed { qp_num: self.num, tag: queues.tag() });
            }
            follow_ups.late_naks.extend(queues.responder.late_nak.take());
        }
        if self.state != QpState::Error {
            self.enter(QpState::Error);
            if let Some(status) = cause {
                // A peer that closes is no fault to warn of.
                if status != WcStatus::RemOpErr {
                    tracing::warn!(qp = %self.num, "queue pair is in error: {status}");
                }
                stores.events.push(Event::QpFatal { qp_num: self.num, status });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_tags() -> (Queues, Stores) {
        let (mut queues, mut stores) = (Queues::new(QpNum(7), PdId(1)), Stores::new(1));
        let cq = stores.cqs.create(8);
        for tag in [Tag(0), Tag(1)] {
            queues.add_tag(tag, TagAttr::new(cq, cq), &mut stores).unwrap();
        }
        queues.enter_init(Access::all()).unwrap();
        (queues, stores)
    }

    #[test]
    fn the_queue_pair_fails_with_its_last_tag() {
        let (mut queues, mut stores) = two_tags();
        for (tag, state) in [(Tag(1), QpState::Init), (Tag(0), QpState::Error)] {
            queues.on_cq_overflow(tag, true, Time::ZERO, &mut stores);
            assert_eq!((queues.tag_state(tag), queues.state()), (Some(QpState::Error), state));
            assert!(
                queues
                    .take_follow_ups()
                    .is_some_and(|follow_ups| follow_ups.sweep && !follow_ups.stop)
            );
        }
    }

    #[test]
    fn a_reset_keeps_only_the_tags_that_have_a_handle() {
        let (mut queues, mut stores) = two_tags();
        queues.destroy_tag(Tag(0), Time::ZERO, &mut stores);
        queues.stop(None, &mut stores);
        queues.reset(&mut stores);
        assert_eq!([0, 1].map(|tag| queues.tag_state(Tag(tag))), [None, Some(QpState::Reset)]);
        assert!(queues.take_follow_ups().is_none());
    }
}
