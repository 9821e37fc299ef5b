//! A tag's send queue: what may be sent next, and when a request is complete.

use std::time::Duration;

use super::outbox::{Entry, Outbox};
use super::request::{ATOMIC_LEN, Request};
use super::rnr_gate::RnrGate;
use super::{Description, Frame, Owner, Room, Stores, Stream, Terms, Verdict, refusal};
use crate::proto::limits::{self, MESSAGE_WINDOW};
use crate::proto::memory::{Denied, Regions};
use crate::proto::time::doubled;
use crate::proto::{Access, Error, Payload, PostError, Psn, SendFlags, SendWr, Time, WcStatus};
use crate::wire::{Backoff, Csn, Data, Followers, Meth, Msn, Mtu};

/// How often the rest of a message is offered to a peer that took part of it and then, against
/// 4.10.2, refuses. With the longest backoffs that is about the default timeout.
const MAX_LATE_REFUSALS: u8 = 32;

/// The earliest request that is known to fail. The requests before it are finished first, so that
/// completions keep their order and the error is reported before the flushes that it causes.
#[derive(Clone, Copy, Debug)]
struct Failure {
    serial: u64,
    status: WcStatus,
}

#[derive(Debug)]
pub(crate) struct SendQueue {
    pub owner: Owner,
    pub first: Psn,
    outbox: Outbox<Request>,
    /// How many messages, and how many that consume a receive, were posted.
    messages: u64,
    receives: u64,
    /// How many messages that consume a receive have been started. A Posted CSN, which wraps, is
    /// interpreted relative to this.
    receives_started: u64,
    /// Reads and atomics that were sent and are not fully answered.
    fetches: u16,
    /// The serial of the latest request with a fence. The fence holds until that request is the
    /// oldest.
    last_fence: u64,
    gate: RnrGate,
    failing: Option<Failure>,
}

impl SendQueue {
    pub(super) fn new(owner: Owner) -> Self {
        Self {
            owner,
            first: Psn::default(),
            outbox: Outbox::new(),
            messages: 0,
            receives: 0,
            receives_started: 0,
            fetches: 0,
            last_fence: 0,
            gate: RnrGate::new(),
            failing: None,
        }
    }

    /// The message's length, if the request is well formed and there is room for it.
    #[inline]
    fn validate(&self, wr: &SendWr, mtu: Mtu) -> Result<usize, Error> {
        let len = wr.sg_list.byte_len();
        limits::check("scatter/gather entries", wr.sg_list.len(), limits::MAX_SGE)?;
        limits::check("bytes in a message", len, mtu.max_message())?;
        if wr.opcode.fetches() && !wr.sg_list.is_writable() {
            Err(Error::Invalid("a read or an atomic needs a `BytesMut` or a region to land in"))
        } else if wr.opcode.is_atomic() && len != 0 && len != ATOMIC_LEN {
            Err(Error::Invalid("an atomic takes a buffer of 8 bytes, or none"))
        } else if self.outbox.len() >= self.owner.depth {
            Err(Error::QueueFull)
        } else {
            Ok(if wr.opcode.is_atomic() { ATOMIC_LEN } else { len })
        }
    }

    #[inline]
    pub(crate) fn post(
        &mut self,
        wr: SendWr,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Result<(), PostError<SendWr>> {
        let (mtu, serial) = (terms.mtu, self.outbox.end());
        let needs = if wr.opcode.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let checked = self.validate(&wr, mtu).and_then(|len| {
            match stores.regions.pin_list(self.owner.pd, &wr.sg_list, needs) {
                Err(Denied::Leased) => Err(Error::Leased),
                pinned => Ok((len, pinned.is_ok())),
            }
        });
        let (len, pinned) = match checked {
            Ok(checked) => checked,
            Err(error) => return Err(PostError::new(error, wr)),
        };
        let mut request = Request {
            len,
            number: self.messages,
            receive: wr.opcode.consumes_receive().then_some(self.receives),
            awaited: if wr.opcode.fetches() { mtu.packets(len) } else { 0 },
            atomic_value: None,
            started: None,
            rnr_retries: 0,
            pinned,
            pending: wr.opcode.is_local(),
            reported: false,
            refused: false,
            wr,
        };
        let packets = request.packets(mtu);
        self.messages += u64::from(packets > 0);
        self.receives += u64::from(request.receive.is_some());
        if !(pinned || terms.infiniband_errors && request.wr.opcode.fetches()) {
            self.fail_in_turn(serial, WcStatus::LocProtErr);
        }
        if request.pending {
            self.start_local(serial, &mut request, stores);
        }
        if request.has(SendFlags::FENCE) {
            self.last_fence = serial;
        }
        self.outbox.push(request, packets);
        if packets == 0 {
            self.reap(stores);
        }
        Ok(())
    }

    /// Carries a bind or an invalidation out at once, as earlier requests do not depend on it.
    /// Behind a fence it must wait, so it is fenced itself, and [`reap`](Self::reap) carries it out
    /// in its turn.
    fn start_local(&mut self, serial: u64, request: &mut Request, stores: &mut Stores) {
        if request.has(SendFlags::FENCE) || self.last_fence > self.outbox.head() {
            request.wr.send_flags |= SendFlags::FENCE;
        } else if !self.will_fail(serial)
            && !request.carry_out(self.owner.party(), &mut stores.regions)
        {
            self.fail_in_turn(serial, WcStatus::MwBindErr);
        }
    }

    /// The next packet, if nothing holds it back. `may_fetch` says whether another read or atomic
    /// may start.
    #[inline]
    pub(super) fn peek(&self, may_fetch: impl FnOnce() -> bool) -> Option<Frame> {
        let (serial, posn) = self.outbox.peek()?;
        let entry = self.outbox.get(serial)?;
        let request = &entry.message;
        let room = self.room(entry);
        if self.will_fail(serial) || !self.gate.admits(serial, room == Room::Unknown) {
            return None;
        }
        if entry.sent == 0 {
            let oldest = &self.outbox.get(self.outbox.head())?.message;
            if entry.packets == 0
                || request.has(SendFlags::FENCE) && serial != self.outbox.head()
                || request.number - oldest.number >= MESSAGE_WINDOW.into()
                || request.wr.opcode.fetches() && !may_fetch()
            {
                return None;
            }
        }
        Some(Frame { tag: self.owner.tag, stream: Stream::Request, serial, posn, room })
    }

    fn room(&self, entry: &Entry<Request>) -> Room {
        if entry.acked > 0 {
            Room::Taken
        } else if self.gate.has_credit(entry.message.receive) {
            Room::Promised
        } else {
            Room::Unknown
        }
    }

    /// How many packets of the same message may go in a run with the `frame` that
    /// [`peek`](Self::peek) gave.
    pub(super) fn alike(&self, frame: Frame) -> u32 {
        self.outbox.alike().min(if frame.is_speculative() {
            self.gate.risk_left()
        } else {
            u32::MAX
        })
    }

    /// Takes `count` of the packets that are [`alike`](Self::alike).
    #[inline]
    pub(super) fn take(&mut self, frame: Frame, count: u32, now: Time) {
        if let Some(Entry { message: request, sent: 0, .. }) = self.outbox.get_mut(frame.serial) {
            request.started = Some(now);
            self.fetches += u16::from(request.wr.opcode.fetches());
            self.receives_started += u64::from(request.receive.is_some());
        }
        if frame.is_speculative() {
            self.gate.risk(count);
        }
        self.outbox.take(count);
        self.skip_packetless();
    }

    fn skip_packetless(&mut self) {
        let head = self.outbox.head();
        self.outbox.skip(|serial, request| serial == head || !request.has(SendFlags::FENCE));
    }

    #[inline]
    pub(super) fn describe(&self, frame: Frame, terms: &Terms) -> Option<Description> {
        let request = &self.outbox.get(frame.serial)?.message;
        let (op, len) = request.packet(frame.posn, terms);
        let csn = request.receive.map_or(Csn(0), |receive| self.first.csn() + receive as u16);
        Some(Description { op, msn: self.first.msn() + request.number as u16, csn, len })
    }

    /// The `len` bytes from the frame's first on, unless a region that they lie in has gone.
    #[inline]
    pub(super) fn payload<'a>(
        &'a self,
        frame: Frame,
        len: usize,
        mtu: Mtu,
        regions: &'a Regions,
    ) -> Option<Payload<'a>> {
        let request = &self.outbox.get(frame.serial)?.message;
        // Only a read or an atomic is sent with a bad local key, and it fails at its response.
        if !request.pinned && request.wr.opcode.fetches() {
            return Some(Payload::EMPTY);
        }
        let list = &request.wr.sg_list;
        let offset = usize::from(frame.posn.0) * mtu.bytes();
        list.is_readable(regions, offset, len).then(|| Payload::list(list, regions, offset, len))
    }

    #[inline]
    pub(super) fn on_delivered(&mut self, frame: Frame, count: u32, stores: &mut Stores) {
        if frame.is_speculative() {
            self.gate.settle_risk(count, true);
        }
        // Once any packet of the held message is taken, waiting serves no purpose (4.10.2).
        if self.gate.held_from() == Some(frame.serial) {
            self.gate.lift();
        }
        if let Some(entry) = self.outbox.get_mut(frame.serial) {
            entry.acked += count;
            entry.message.rnr_retries = 0;
            if entry.is_acked() {
                self.finish(frame.serial, stores);
            }
        }
    }

    /// A flow has let go of a frame that was not delivered.
    pub(super) fn on_withdrawn(&mut self, frame: Frame) {
        if frame.is_speculative() {
            self.gate.settle_risk(1, false);
        }
        if !self.will_fail(frame.serial) && self.outbox.get(frame.serial).is_some() {
            self.outbox.requeue(frame.serial, frame.posn);
        }
    }

    pub(super) fn on_refused(&mut self, frame: Frame, backoff: Backoff, terms: &Terms, now: Time) {
        self.on_withdrawn(frame);
        let Some(entry) = self.outbox.get(frame.serial) else { return };
        // An ack or an RNR-Cancel may have overtaken the refusal, which is then old news.
        if self.room(entry) > frame.room {
            return;
        }
        let (receive, retries) = (entry.message.receive, entry.message.rnr_retries);
        let limit = terms.rnr_retry.or((frame.room == Room::Taken).then_some(MAX_LATE_REFUSALS));
        if limit.is_some_and(|limit| retries >= limit.into()) {
            return self.fail_in_turn(frame.serial, WcStatus::RnrRetryExcErr);
        }
        let doublings = if terms.exponential_rnr { retries } else { 0 };
        let wait = doubled(backoff.duration(), doublings, Backoff::MAX.duration());
        self.gate.hold(frame.serial, receive, now + wait);
    }

    /// Takes note of an RNR-Cancel, and says whether it ended a hold.
    pub(crate) fn on_cancel(&mut self, posted: Csn) -> bool {
        let ahead = (posted + 1).offset_from(self.first.csn() + self.receives_started as u16);
        self.gate.grant(self.receives_started.saturating_add_signed(ahead.into()));
        let held = self.gate.held_from().and_then(|serial| self.outbox.get(serial));
        // A message that is refused after part of it was taken waits out its backoff, so that its
        // retries are counted and come to an end.
        let ends = held.is_some_and(|entry| match self.room(entry) {
            Room::Unknown => entry.message.receive.is_none(),
            Room::Promised => true,
            Room::Taken => false,
        });
        if ends {
            self.gate.lift();
        }
        ends
    }

    /// The serial of the started read or atomic with this MSN, if it is not fully answered.
    fn awaiting(&self, msn: Msn) -> Option<u64> {
        let oldest = self.outbox.get(self.outbox.head())?.message.number;
        let number = oldest + u64::from(msn.since(self.first.msn() + oldest as u16));
        let serial =
            self.outbox.partition_point(|request| request.number <= number).checked_sub(1)?;
        let entry = self.outbox.get(serial)?;
        (entry.message.number == number && entry.sent > 0 && entry.message.awaited > 0)
            .then_some(serial)
    }

    /// Fails the read or atomic `msn`, unless the NAK `echoed` a packet from before it was sent.
    /// Says whether it did.
    pub(crate) fn on_late_nak(&mut self, msn: Msn, echoed: Time, status: WcStatus) -> bool {
        let was_sent = |&serial: &u64| {
            self.outbox.get(serial).is_some_and(|entry| entry.message.started <= Some(echoed))
        };
        self.awaiting(msn)
            .filter(was_sent)
            .map(|serial| self.fail_in_turn(serial, status))
            .is_some()
    }

    pub(super) fn on_response(
        &mut self,
        data: &Data,
        payload: &[u8],
        mtu: Mtu,
        stores: &mut Stores,
    ) -> Verdict {
        let Some(serial) = self.awaiting(data.meth.msn) else {
            // A response and the refusal that cut it short may arrive in either order.
            return if self.owner.refuses_alone { Verdict::TAKEN } else { Verdict::Unmatched };
        };
        let Some(Entry { message: request, .. }) = self.outbox.get_mut(serial) else {
            return Verdict::Unmatched;
        };
        if self.owner.refuses_alone && refusal::is_refusal(request.wr.opcode, data.op) {
            (request.refused, request.awaited) = (true, 0);
        } else if let Err(status) = request.place_response(data, payload, mtu, stores) {
            self.fail_in_turn(serial, status);
            return Verdict::TAKEN;
        }
        let whole = request.awaited == 0;
        if whole {
            self.fetches -= 1;
            self.finish(serial, stores);
        }
        Verdict::Delivered { whole, expects_reply: whole }
    }

    /// Takes those of `run` that lie in the middle of a response, and returns them.
    pub(super) fn on_response_run<'a>(
        &mut self,
        first: &Meth,
        run: Followers<'a>,
        mtu: Mtu,
        stores: &mut Stores,
    ) -> Option<Followers<'a>> {
        let entry = self.outbox.get_mut(self.awaiting(first.msn)?)?;
        entry.message.place_run(first.posn, run, mtu, &mut stores.regions)
    }

    /// Completes what can be completed, now that `serial` has advanced.
    fn finish(&mut self, serial: u64, stores: &mut Stores) {
        if !self.owner.ordered
            && !self.will_fail(serial)
            && let Some(entry) = self.outbox.get_mut(serial)
            && is_done(entry)
            && !entry.message.has(SendFlags::COMPLETION_FENCE)
        {
            entry.message.report(WcStatus::Success, &self.owner, stores);
        }
        self.reap(stores);
    }

    fn reap(&mut self, stores: &mut Stores) {
        while let head = self.outbox.head()
            && !self.will_fail(head)
            && let Some(entry) = self.outbox.get_mut(head).filter(|entry| is_done(entry))
        {
            if entry.message.carry_out(self.owner.party(), &mut stores.regions) {
                entry.message.report(WcStatus::Success, &self.owner, stores);
                self.outbox.pop();
            } else {
                self.fail_in_turn(head, WcStatus::MwBindErr);
            }
        }
        self.skip_packetless();
    }

    /// Makes `serial` fail with `status` in its turn, unless an earlier request fails first.
    pub(crate) fn fail_in_turn(&mut self, serial: u64, status: WcStatus) {
        if !self.will_fail(serial) {
            self.failing = Some(Failure { serial, status });
        }
    }

    pub(super) fn will_fail(&self, serial: u64) -> bool {
        self.failing.is_some_and(|failing| serial >= failing.serial)
    }

    pub(super) fn failing_from(&self) -> Option<u64> {
        self.failing.map(|failing| failing.serial)
    }

    /// The error of the request that is to fail, once it is the oldest.
    pub(super) fn failure(&self) -> Option<WcStatus> {
        self.failing
            .filter(|failing| failing.serial == self.outbox.head())
            .map(|failing| failing.status)
    }

    /// Completes every request in error (5.3.3), the oldest with `cause` if there is one.
    /// Says whether any request took the cause.
    pub(super) fn flush(&mut self, mut cause: Option<WcStatus>, stores: &mut Stores) -> bool {
        let had_cause = cause.is_some();
        for (serial, mut entry) in self.outbox.drain() {
            let status = cause.take().unwrap_or(match self.failing {
                Some(failing) if failing.serial == serial => failing.status,
                _ if is_done(&entry) && entry.packets > 0 => WcStatus::CompleteFlushed,
                _ => WcStatus::WrFlushErr,
            });
            entry.message.report(status, &self.owner, stores);
        }
        self.gate.lift();
        self.fetches = 0;
        self.failing = Some(Failure { serial: 0, status: WcStatus::WrFlushErr });
        had_cause && cause.is_none()
    }

    pub(super) fn unsent(&self) -> u64 {
        self.outbox.unsent()
    }

    pub(super) fn is_held(&self) -> bool {
        self.gate.held_from().is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outbox.len() == 0
    }

    /// Whether the oldest request has reached the peer and lacks only its response.
    pub(super) fn awaits_response(&self) -> bool {
        self.outbox
            .get(self.outbox.head())
            .is_some_and(|entry| entry.is_acked() && entry.message.awaited > 0)
    }

    pub(super) fn fail_oldest(&mut self, status: WcStatus) {
        self.fail_in_turn(self.outbox.head(), status);
    }

    pub(super) fn has_fetches(&self) -> bool {
        self.fetches > 0
    }

    /// The reads and atomics that count against the queue pair's limit. Those of a held tag do
    /// not, or it could starve the others.
    pub(super) fn active_fetches(&self) -> u16 {
        if self.is_held() { 0 } else { self.fetches }
    }

    /// When the oldest request will have taken too long.
    fn overdue_at(&self, wqe_timeout: Option<Duration>) -> Option<Time> {
        Some(self.outbox.get(self.outbox.head())?.message.started? + wqe_timeout?)
    }

    pub(super) fn deadline(&self, wqe_timeout: Option<Duration>) -> Option<Time> {
        self.gate.deadline().into_iter().chain(self.overdue_at(wqe_timeout)).min()
    }

    /// Acts on what is due, and says whether a BRNR's backoff ran out.
    pub(super) fn on_timer(&mut self, now: Time, wqe_timeout: Option<Duration>) -> bool {
        if self.overdue_at(wqe_timeout).is_some_and(|at| at <= now) {
            self.fail_oldest(WcStatus::RespTimeoutErr);
        }
        if self.gate.deadline().is_none_or(|until| now < until) {
            return false;
        }
        if let Some(entry) = self.gate.held_from().and_then(|serial| self.outbox.get_mut(serial)) {
            entry.message.rnr_retries = entry.message.rnr_retries.saturating_add(1);
        }
        self.gate.lift();
        true
    }
}

fn is_done(entry: &Entry<Request>) -> bool {
    entry.is_acked() && entry.message.awaited == 0
}
