//! One tag: a send queue and a responder that fail together and apart from all others.

use std::time::Duration;

use super::receive_queue::ReceiveQueue;
use super::responder::Responder;
use super::responses::Response;
use super::send_queue::SendQueue;
use super::{Description, Frame, Origin, Owner, Stores, Stream, Terms, Verdict, refusal};
use crate::proto::memory::Regions;
use crate::proto::{
    Error, Event, Payload, PdId, PostError, Psn, RecvWr, SendFlags, SendWr, SgList, TagAttr, Time,
    Wc, WcOpcode, WcStatus,
};
use crate::wire::{Backoff, Data, Followers, Mtu, QpNum, Tag};

#[derive(Debug)]
pub(crate) struct TagQueues {
    pub attr: TagAttr,
    pub sq: SendQueue,
    pub responder: Responder,
    pub failed: bool,
    /// Whether its handle is gone. It stays, in error, to answer the peer.
    pub destroyed: bool,
    /// Whether it has lost a completion, which is reported once.
    pub lost_completion: bool,
    /// The first MSN and CSN of each direction, if the tag has its own and not the queue pair's
    /// (10.3).
    pub sq_psn: Option<Psn>,
    pub rq_psn: Option<Psn>,
    /// Whether [`Tags`](super::Tags) has it in line to send.
    pub(super) in_line: bool,
    /// Whether responses or requests go first in its next turn.
    pub(super) responses_first: bool,
    /// The serial from which flows were last told to drop its requests.
    swept_from: Option<u64>,
    /// When a failed inbound message stops waiting for the ones before it.
    fail_by: Option<Time>,
    /// The watchdog's ticks since the peer last sent it anything, while it waits for the peer.
    idle_ticks: u32,
}

impl TagQueues {
    pub(crate) fn new(qp: QpNum, tag: Tag, pd: PdId, attr: TagAttr) -> Self {
        let owner = |cq, depth, unordered: bool| Owner {
            qp,
            tag,
            pd,
            cq: Some(cq),
            depth,
            ordered: !unordered,
            refuses_alone: attr.refuse_alone,
        };
        let rq =
            ReceiveQueue::new(owner(attr.recv_cq, attr.max_recv_wr, attr.unordered_recv), attr.srq);
        Self {
            attr,
            sq: SendQueue::new(owner(attr.send_cq, attr.max_send_wr, attr.unordered_send)),
            responder: Responder::new(rq),
            failed: false,
            destroyed: false,
            lost_completion: false,
            sq_psn: None,
            rq_psn: None,
            in_line: false,
            responses_first: true,
            swept_from: None,
            fail_by: None,
            idle_ticks: 0,
        }
    }

    pub(crate) fn tag(&self) -> Tag {
        self.sq.owner.tag
    }

    #[inline]
    pub(crate) fn post_send(
        &mut self,
        mut wr: SendWr,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Result<(), PostError<SendWr>> {
        if self.failed {
            let wc = self.sq.owner.completion(
                wr.wr_id,
                WcStatus::WrFlushErr,
                wr.opcode.into(),
                wr.sg_list,
            );
            stores.complete(&self.sq.owner, wc);
            return Ok(());
        }
        if self.attr.sq_sig_all {
            wr.send_flags |= SendFlags::SIGNALED;
        }
        self.sq.post(wr, terms, stores)
    }

    /// Posts a receive, and says whether a sender is waiting to hear of it.
    pub(crate) fn post_recv(
        &mut self,
        wr: RecvWr,
        stores: &mut Stores,
    ) -> Result<bool, PostError<RecvWr>> {
        let rq = &mut self.responder.rq;
        if rq.srq.is_some() {
            return Err(PostError::new(Error::SHARED_RECEIVES, wr));
        }
        if self.failed {
            let wc =
                rq.owner.completion(wr.wr_id, WcStatus::WrFlushErr, WcOpcode::Recv, wr.sg_list);
            stores.complete(&rq.owner, wc);
            return Ok(false);
        }
        rq.post(wr, &mut stores.regions)
    }

    /// Takes a data packet whose FSN is new.
    pub(crate) fn accept(
        &mut self,
        data: &Data,
        payload: &[u8],
        origin: Origin,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Verdict {
        self.idle_ticks = 0;
        match (data.op.is_response(), self.failed) {
            // A response to a failed tag is still acknowledged. Otherwise the peer would retransmit
            // it until its whole queue pair timed out.
            (true, true) => Verdict::TAKEN,
            (true, false) => self.sq.on_response(data, payload, terms.mtu, stores),
            (false, true)
                if terms.infiniband_errors && self.destroyed && !self.responder.has_failed() =>
            {
                Verdict::NotReady
            }
            (false, true) => {
                Verdict::Rejected { code: self.responder.nak_for(origin.msn), first: false }
            }
            (false, false) => self.responder.accept(data, payload, origin, terms, stores),
        }
    }

    /// Takes as many of `run` as [`accept`](Self::accept) would find to be [`Verdict::TAKEN`], or
    /// fewer, and returns them. `first` has the headers of the first.
    pub(crate) fn accept_run<'a>(
        &mut self,
        first: &Data,
        run: Followers<'a>,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Option<Followers<'a>> {
        let taken = match first.op.is_response() {
            _ if self.failed || run.payload_len() != terms.mtu.bytes() => None,
            true => self.sq.on_response_run(&first.meth, run, terms.mtu, stores),
            false => self.responder.accept_run(first, run, terms, stores),
        };
        taken.inspect(|_| self.idle_ticks = 0)
    }

    pub(crate) fn unsent(&self) -> u64 {
        self.sq.unsent() + self.responder.responses.unsent()
    }

    /// How many responses are under way.
    pub(crate) fn responses(&self) -> usize {
        self.responder.responses.len()
    }

    pub(super) fn alike(&self, frame: Frame) -> u32 {
        match frame.stream {
            Stream::Request => self.sq.alike(frame),
            Stream::Response => self.responder.responses.alike(),
        }
    }

    #[inline]
    pub(super) fn take(&mut self, frame: Frame, count: u32, now: Time) {
        match frame.stream {
            Stream::Request => self.sq.take(frame, count, now),
            Stream::Response => self.responder.responses.take(count),
        }
    }

    #[inline]
    pub(crate) fn describe(&self, frame: Frame, terms: &Terms) -> Option<Description> {
        match frame.stream {
            Stream::Request => self.sq.describe(frame, terms),
            Stream::Response => self.responder.responses.describe(frame, terms.mtu),
        }
    }

    /// The `len` bytes from the frame's first on, unless a region that they lie in has gone.
    #[inline]
    pub(crate) fn payload<'a>(
        &'a self,
        frame: Frame,
        len: usize,
        mtu: Mtu,
        regions: &'a Regions,
    ) -> Option<Payload<'a>> {
        match frame.stream {
            Stream::Request => self.sq.payload(frame, len, mtu, regions),
            Stream::Response => self.responder.responses.payload(frame, len, mtu, regions),
        }
    }

    /// The peer has acknowledged `count` packets, starting with that of `frame`.
    #[inline]
    pub(crate) fn on_delivered(
        &mut self,
        frame: Frame,
        count: u32,
        terms: &Terms,
        stores: &mut Stores,
    ) {
        if frame.is_request() {
            self.sq.on_delivered(frame, count, stores);
        } else if let Some(response) =
            self.responder.responses.on_delivered(frame, count, &mut stores.regions)
        {
            self.responder.on_answered(&response, terms, stores);
        }
    }

    pub(crate) fn on_refused(&mut self, frame: Frame, backoff: Backoff, terms: &Terms, now: Time) {
        match frame.stream {
            Stream::Request => self.sq.on_refused(frame, backoff, terms, now),
            Stream::Response => self.responder.responses.on_refused(frame, backoff, now),
        }
    }

    /// A flow has let go of a frame that was not delivered. It is sent anew if it is still wanted.
    pub(crate) fn on_withdrawn(&mut self, frame: Frame) {
        match frame.stream {
            Stream::Request => self.sq.on_withdrawn(frame),
            Stream::Response => self.responder.responses.on_withdrawn(frame),
        }
    }

    /// The frame's message cannot be sent to its end.
    pub(crate) fn on_rejected(&mut self, frame: Frame, status: WcStatus, stores: &mut Stores) {
        if frame.is_request() {
            self.sq.fail_in_turn(frame.serial, status);
        } else if let Some(response) =
            self.responder.responses.cancel(frame.serial, &mut stores.regions)
        {
            if self.attr.refuse_alone && status == WcStatus::LocProtErr && !response.awaited {
                let refusal = Response { answer: refusal::OF_READ, ..response };
                // It is one packet at any MTU.
                return self.responder.responses.push(refusal, Mtu::default());
            }
            // The tag goes on, because often the peer has the whole response and only its ack was
            // lost.
            self.responder.on_unanswered(&response);
            stores.events.push(Event::ResponseFailed { qp_num: self.sq.owner.qp, tag: self.tag() });
        }
    }

    /// Lets go of `frame` if flows should stop carrying it, and says whether they should.
    pub(crate) fn drop_if_obsolete(&mut self, frame: Frame) -> bool {
        let obsolete = match frame.stream {
            Stream::Request => self.sq.will_fail(frame.serial),
            Stream::Response => !self.responder.responses.is_open(frame.serial),
        };
        if obsolete {
            self.on_withdrawn(frame);
        }
        obsolete
    }

    /// Whether more requests have become obsolete since this was last asked.
    pub(crate) fn needs_sweep(&mut self) -> bool {
        std::mem::replace(&mut self.swept_from, self.sq.failing_from()) != self.swept_from
    }

    /// The error that the tag should fail with now, if any. A failed inbound message waits for
    /// those before it no longer than `max_wait`, since another implementation may never send them.
    pub(crate) fn due_failure(&mut self, now: Time, max_wait: Duration) -> Option<WcStatus> {
        if self.failed {
            return None;
        }
        self.sq.failure().or_else(|| {
            let (status, due) = self.responder.failure()?;
            (due || *self.fail_by.get_or_insert(now + max_wait) <= now).then_some(status)
        })
    }

    /// Puts the tag in error. Its oldest send takes `cause`, or else its oldest receive does.
    /// Responses go on, since they answer messages that succeeded.
    pub(crate) fn fail(&mut self, cause: Option<WcStatus>, stores: &mut Stores) {
        self.failed = true;
        self.fail_by = None;
        let taken = self.sq.flush(cause, stores);
        self.responder.flush(cause.filter(|_| !taken), stores);
        let owner = &self.responder.rq.owner;
        if let Some((status, cq)) = cause.zip(owner.cq) {
            let wc = owner.completion(Wc::NO_REQUEST, status, WcOpcode::Recv, SgList::new());
            stores.cqs.offer_failure_report(cq, wc);
        }
    }

    /// A peer that exits as its last read completes never acknowledges the response. So responses
    /// that were sent in full, and that it no longer asks for, do not count as failed.
    pub(crate) fn on_peer_left(&mut self, regions: &mut Regions) {
        if self.responder.responses.unsent() == 0 {
            self.cancel_responses(regions);
        }
    }

    /// Gives up all responses, and says whether any was open.
    pub(crate) fn cancel_responses(&mut self, regions: &mut Regions) -> bool {
        self.responder.responses.cancel_all(regions)
    }

    /// Drops all work without completions.
    pub(crate) fn discard(&mut self, stores: &mut Stores) {
        self.sq.owner.cq = None;
        self.responder.rq.owner.cq = None;
        self.fail(None, stores);
    }

    /// Whether it has requests or responses that the peer should be acknowledging.
    pub(crate) fn awaits_progress(&self) -> bool {
        !(self.sq.is_empty() || self.sq.is_held() || self.sq.awaits_response())
            || self.responses() > 0
    }

    /// Whether it has part of a message or is owed a response, and so depends on the peer.
    pub(crate) fn awaits_peer(&self) -> bool {
        !self.failed && (self.responder.is_busy() || self.sq.awaits_response())
    }

    /// Counts a tick of the watchdog, and returns for how many whole ticks the tag has waited for
    /// the peer and received nothing.
    pub(crate) fn tick(&mut self) -> u32 {
        self.idle_ticks = if self.awaits_peer() { self.idle_ticks.saturating_add(1) } else { 0 };
        self.idle_ticks.saturating_sub(1)
    }

    /// Gives up on a response that has not come, if the tag waits for one, and says whether it does.
    pub(crate) fn give_up_response(&mut self) -> bool {
        let awaits = self.sq.awaits_response();
        if awaits {
            self.sq.fail_oldest(WcStatus::RespTimeoutErr);
        }
        awaits
    }

    /// Whether it will never send the peer anything again.
    pub(crate) fn is_spent(&self) -> bool {
        self.failed && self.responses() == 0
    }

    /// Whether it has waited for the peer since before the last tick.
    pub(crate) fn is_stuck(&self) -> bool {
        self.awaits_peer() && self.idle_ticks > 1
    }

    pub(crate) fn deadline(&self, wqe_timeout: Option<Duration>) -> Option<Time> {
        let others = self.fail_by.into_iter().chain(self.responder.responses.deadline());
        self.sq.deadline(wqe_timeout).into_iter().chain(others).min()
    }

    /// Acts on what is due, and says whether a BRNR's backoff ran out.
    pub(crate) fn on_timer(&mut self, now: Time, wqe_timeout: Option<Duration>) -> bool {
        self.responder.responses.on_timer(now);
        self.sq.on_timer(now, wqe_timeout)
    }
}
