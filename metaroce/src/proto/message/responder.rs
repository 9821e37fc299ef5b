//! A tag's inbound messages: admitted in any order, executed and completed in theirs (chapter 3).

use std::collections::VecDeque;

use super::inbound::{Fault, Inbound, Kind, Stage};
use super::overtakers::{Overtakers, Position};
use super::placement::Placement;
use super::receive_queue::{ReceiveQueue, Unclaimed};
use super::request::ATOMIC_LEN;
use super::responses::{Answer, Response, Responses};
use super::{Origin, Stores, Terms, Verdict, refusal};
use crate::proto::WcStatus;
use crate::proto::limits::MESSAGE_WINDOW;
use crate::proto::memory::Denied;
use crate::wire::{Data, DataOp, Followers, Msn, NakCode};

/// The earliest message that is known to fail. The messages before it are finished first.
#[derive(Clone, Copy, Debug)]
struct Failure {
    msn: Msn,
    fault: Fault,
    receive: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Responder {
    pub rq: ReceiveQueue,
    /// The MSN of the oldest message that is not complete: the front of `window`.
    pub base: Msn,
    window: VecDeque<Option<Inbound>>,
    /// How many messages at the front are delivered and executed.
    executed: usize,
    /// How many have left the window.
    completed: u64,
    overtakers: Overtakers,
    failure: Option<Failure>,
    /// The last send that was taken to end only because its buffer was full.
    assumed_end: Option<Msn>,
    /// Whether a write has been refused that the next read of no bytes must report; see
    /// [`refusal`].
    refused_write: bool,
    pub(super) responses: Responses,
    /// A request that failed after it was acknowledged, and whose sender has not been told.
    pub late_nak: Option<(Origin, NakCode)>,
}

impl Responder {
    pub(super) fn new(rq: ReceiveQueue) -> Self {
        Self {
            rq,
            base: Msn(0),
            window: VecDeque::new(),
            executed: 0,
            completed: 0,
            overtakers: Overtakers::default(),
            failure: None,
            assumed_end: None,
            refused_write: false,
            responses: Responses::new(),
            late_nak: None,
        }
    }

    /// The last message that was delivered in order (4.2.4).
    pub(crate) fn cdmsn(&self) -> Msn {
        self.base + self.executed as u16 - 1
    }

    /// Whether some message has begun and not completed.
    pub(super) fn is_busy(&self) -> bool {
        !self.window.is_empty() || self.failure.is_some()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// The message at `index`, with what it takes to place its bytes.
    #[inline]
    fn open(
        &mut self,
        index: usize,
        terms: &Terms,
    ) -> Option<(&mut Inbound, &mut ReceiveQueue, Placement<'_>)> {
        let serial = |index| self.completed + index as u64;
        let position = Position { serial: serial(index), oldest: serial(self.executed) };
        let overtakers = terms.ordered_writes.then_some((&mut self.overtakers, position));
        let placement = Placement { party: self.rq.owner.party(), overtakers };
        Some((self.window.get_mut(index)?.as_mut()?, &mut self.rq, placement))
    }

    /// The NAK for a packet of `msn` on a tag that has failed or is about to.
    pub(super) fn nak_for(&self, msn: Msn) -> NakCode {
        self.failure
            .filter(|failure| failure.msn == msn)
            .map_or(NakCode::OperationalError, |failure| failure.fault.nak)
    }

    /// Takes one packet of a request, checking it in the order of 5.5.
    pub(super) fn accept(
        &mut self,
        data: &Data,
        payload: &[u8],
        origin: Origin,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Verdict {
        let Some(kind) = Kind::of(data.op) else { return Verdict::Fatal };
        let (msn, index) = (origin.msn, usize::from(origin.msn.since(self.base)));
        if index >= MESSAGE_WINDOW.into() {
            if self.assumed_end == Some(msn) && kind == Kind::Send {
                // The send was longer than its buffer after all, and is reported too late.
                self.fail(self.base, Fault::LENGTH, None);
                return Verdict::Rejected { code: Fault::LENGTH.nak, first: true };
            }
            return Verdict::Refused;
        }
        if self.failure.is_some_and(|failure| !msn.before(failure.msn)) {
            return Verdict::Rejected { code: self.nak_for(msn), first: false };
        }
        if self.window.get(index).is_none_or(Option::is_none) {
            match self.admit(kind, data, origin, terms, stores) {
                Ok(message) => {
                    if self.window.len() <= index {
                        self.window.resize_with(index + 1, || None);
                    }
                    self.window[index] = Some(message);
                }
                Err(verdict) => return verdict,
            }
        }
        let Some((message, rq, placement)) = self.open(index, terms) else {
            return Verdict::Refused;
        };
        if let Err(fault) = message.place(data, payload, terms, rq, placement, stores) {
            let receive = message.receive;
            return self.fail(msn, fault, receive);
        }
        if message.stage == Stage::Arriving {
            return Verdict::TAKEN;
        }
        if !kind.needs_response() && message.tail.is_none() {
            message.unpin(&mut stores.regions);
        }
        if message.end_assumed {
            self.assumed_end = Some(msn);
        }
        // A read of nothing exists only to confirm the messages before it (table 8.2).
        let is_flush = matches!(kind, Kind::Read { source, .. } if source.len == 0);
        if !self.rq.owner.ordered && !is_flush {
            self.execute(index, terms, stores);
        }
        self.advance(terms, stores);
        Verdict::Delivered {
            whole: true,
            expects_reply: kind.consumes_receive() || kind.needs_response(),
        }
    }

    /// Takes those of `run` that lie in the middle of a message that has begun, and returns them.
    pub(super) fn accept_run<'a>(
        &mut self,
        first: &Data,
        run: Followers<'a>,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Option<Followers<'a>> {
        if self.has_failed() {
            return None;
        }
        let (message, rq, placement) = self.open(first.meth.msn.since(self.base).into(), terms)?;
        message.place_run(first, run, terms, rq, placement, &mut stores.regions)
    }

    /// Starts a message. This is the only time that one can be refused (4.10.2).
    fn admit(
        &mut self,
        kind: Kind,
        data: &Data,
        origin: Origin,
        terms: &Terms,
        stores: &mut Stores,
    ) -> Result<Inbound, Verdict> {
        let (extent, mut refused, mut part) = (kind.extent(), false, None);
        match (kind, extent) {
            (_, None) if matches!(data.op, DataOp::Write(_) | DataOp::WriteImm(_)) => {
                return Err(Verdict::Fatal);
            }
            (_, Some((target, _)))
                if kind.is_atomic() && !target.addr.is_multiple_of(ATOMIC_LEN as u64) =>
            {
                return Err(Verdict::Fatal);
            }
            (_, Some((target, _))) if target.len > terms.mtu.max_message() => {
                return Err(self.fail(origin.msn, Fault::MALFORMED, None));
            }
            (_, Some((target, right))) => {
                match stores.regions.admit(self.rq.owner.party(), target, right) {
                    Ok(located) if terms.access.contains(right) => part = Some(located),
                    Err((Denied::Leased, region)) if terms.access.contains(right) => {
                        stores.wait_for_lease(region, &self.rq.owner);
                        return Err(Verdict::Refused);
                    }
                    _ if self.rq.owner.refuses_alone && !kind.consumes_receive() => refused = true,
                    _ => {
                        // The receive that the message would have consumed reports the error.
                        let claim =
                            kind.consumes_receive().then(|| self.rq.claim(data.meth.csn, stores));
                        return Err(self.fail(
                            origin.msn,
                            Fault::ACCESS,
                            claim.and_then(Result::ok),
                        ));
                    }
                }
            }
            (_, None) => {}
        }
        if kind.needs_response() && self.responses.len() >= terms.max_responses.into() {
            return Err(Verdict::NotReady);
        }
        let receive = match kind.consumes_receive().then(|| self.rq.claim(data.meth.csn, stores)) {
            None => None,
            Some(Ok(serial)) => Some(serial),
            Some(Err(Unclaimed::NotPosted)) => return Err(Verdict::Refused),
            Some(Err(Unclaimed::Spent)) => {
                return Err(self.fail(origin.msn, Fault::MALFORMED, None));
            }
        };
        let mut message = Inbound::new(kind, origin, receive);
        message.refused = refused;
        // A write of one packet needs no pin, as it is over before anybody could ask for a lease.
        // That is not so if its last bytes are held back.
        let lasts = kind.needs_response() || terms.last_bytes_last;
        message.pin = part.filter(|part| lasts || part.len > terms.mtu.bytes());
        if let Some(target) = message.pin {
            stores.regions.pin(target);
        }
        Ok(message)
    }

    /// Executes and completes messages for as long as their turn has come.
    fn advance(&mut self, terms: &Terms, stores: &mut Stores) {
        loop {
            while self.executed > 0
                && !self.is_failed(0)
                && let Some(Some(message)) = self.window.front_mut()
                && message.stage >= Stage::Finished
            {
                message.report(&mut self.rq, stores);
                self.window.pop_front();
                self.base += 1;
                self.completed += 1;
                self.executed -= 1;
            }
            self.assumed_end.take_if(|msn| self.base.offset_from(*msn) > MESSAGE_WINDOW as i16);
            let index = self.executed;
            let Some(Some(message)) = self.window.get(index) else { return };
            // An atomic waits until all earlier messages are complete, not only delivered (3.4.3).
            let waits = message.stage == Stage::Delivered && message.kind.is_atomic() && index > 0;
            if message.stage == Stage::Arriving || waits || self.is_failed(index) {
                return;
            }
            self.refused_write |= message.refused && !message.kind.needs_response();
            self.execute(index, terms, stores);
            self.executed += usize::from(!self.is_failed(index));
        }
    }

    fn is_failed(&self, index: usize) -> bool {
        self.failure.is_some_and(|failure| index >= failure.msn.since(self.base).into())
    }

    /// Does what a delivered message asks for, once.
    fn execute(&mut self, index: usize, terms: &Terms, stores: &mut Stores) {
        let Some((message, _, placement)) = self.open(index, terms) else { return };
        if message.stage != Stage::Delivered {
            return;
        }
        let (kind, request, receive) = (message.kind, message.origin, message.receive);
        if let Some(tail) = message.tail
            && let Kind::Write { target, .. } = kind
        {
            if let Err(unplaced) = tail.place(target, placement, &mut stores.regions) {
                self.fail(request.msn, unplaced.into(), receive);
                return;
            }
            message.tail = None;
            message.unpin(&mut stores.regions);
        }
        let Some(Some(message)) = self.window.get_mut(index) else { return };
        if kind.needs_response() {
            // The key may have been withdrawn while the request waited for its turn.
            let (party, regions) = (self.rq.owner.party(), &mut stores.regions);
            let named = kind.extent();
            let window = named
                .map(|(extent, _)| extent.key)
                .filter(|&key| message.pin.is_some_and(|pin| pin.key != key));
            let target = named.map(|(extent, right)| {
                let located = regions.locate(party, extent, right);
                let (part, needs) = located.filter(|&(part, _)| Some(part) == message.pin)?;
                regions.grant(party.pd, part, needs)
            });
            let answer = match (kind, target) {
                (_, None) if std::mem::take(&mut self.refused_write) => Err(Fault::ACCESS),
                (_, Some(granted)) if granted.is_none() || message.refused => Err(Fault::ACCESS),
                (Kind::FetchAdd(atomic) | Kind::CmpSwap(atomic), Some(Some((memory, at)))) => {
                    let change = |old: u64| match kind {
                        Kind::FetchAdd(_) => old.wrapping_add(atomic.swap_or_add),
                        _ if old == atomic.compare => atomic.swap_or_add,
                        _ => old,
                    };
                    memory.update(at, &change).map(Answer::Atomic).map_err(|_| Fault::BUFFER)
                }
                _ => Ok(Answer::Read(message.pin.take())),
            };
            let answer =
                match answer {
                    Ok(answer) => answer,
                    Err(_) if self.rq.owner.refuses_alone && receive.is_none() => {
                        if kind.is_atomic() { refusal::OF_ATOMIC } else { refusal::OF_READ }
                    }
                    Err(fault) => {
                        self.late_nak = Some((request, fault.nak));
                        self.fail(request.msn, fault, receive);
                        return;
                    }
                };
            message.unpin(&mut stores.regions);
            let (awaited, checked_at) = (receive.is_some(), stores.regions.replacements);
            self.responses
                .push(Response { request, answer, awaited, checked_at, window }, terms.mtu);
        }
        if kind.needs_response() && receive.is_some() {
            message.stage = Stage::Answering;
        } else {
            self.finish(index, stores);
        }
    }

    /// Marks a message as finished, and on an unordered queue completes it at once (3.3.2).
    fn finish(&mut self, index: usize, stores: &mut Stores) {
        let early = !self.rq.owner.ordered && !self.is_failed(index);
        let Some(Some(message)) = self.window.get_mut(index) else { return };
        message.stage = Stage::Finished;
        let receive = message.receive.and_then(|serial| self.rq.get_mut(serial));
        if early && receive.is_some_and(|receive| !receive.wr.completion_fence) {
            message.report(&mut self.rq, stores);
        }
    }

    /// Called when the peer has acknowledged all of `response`.
    pub(super) fn on_answered(&mut self, response: &Response, terms: &Terms, stores: &mut Stores) {
        if response.awaited {
            self.finish(response.request.msn.since(self.base).into(), stores);
            self.advance(terms, stores);
        }
    }

    /// Called when `response` is given up before the peer has all of it.
    pub(super) fn on_unanswered(&mut self, response: &Response) {
        let Response { request, awaited, .. } = *response;
        self.late_nak = Some((request, Fault::ACCESS.nak));
        let message = self.window.get(usize::from(request.msn.since(self.base)));
        if awaited && let Some(Some(message)) = message {
            self.fail(request.msn, Fault::ACCESS, message.receive);
        }
    }

    fn fail(&mut self, msn: Msn, fault: Fault, receive: Option<u64>) -> Verdict {
        if self.failure.is_none_or(|failure| msn.before(failure.msn)) {
            let (qp, tag) = (self.rq.owner.qp, self.rq.owner.tag.0);
            tracing::warn!(%qp, tag, msn = msn.0, "rejecting a message: {}", fault.status);
            self.failure = Some(Failure { msn, fault, receive });
        }
        Verdict::Rejected { code: fault.nak, first: true }
    }

    /// Notes the message that is about to end the whole queue pair.
    pub(crate) fn remember_invalid(&mut self, msn: Msn) {
        self.fail(msn, Fault::MALFORMED, None);
    }

    /// The error of the failed message, and whether its turn has come.
    pub(super) fn failure(&self) -> Option<(WcStatus, bool)> {
        self.failure.map(|failure| (failure.fault.status, failure.msn == self.base))
    }

    /// Completes every receive in error (5.3.3), the oldest with `cause` if there is one.
    pub(super) fn flush(&mut self, mut cause: Option<WcStatus>, stores: &mut Stores) {
        let mut delivered = Vec::new();
        for mut message in std::mem::take(&mut self.window).into_iter().flatten() {
            message.unpin(&mut stores.regions);
            let unfinished = message.kind.needs_response() || message.tail.is_some();
            if message.kind.needs_response() && message.stage == Stage::Delivered {
                // Its request is acknowledged, so the sender would never ask again.
                let code = self.nak_for(message.origin.msn);
                self.late_nak.get_or_insert((message.origin, code));
            }
            delivered
                .extend(message.receive.filter(|_| message.stage > Stage::Arriving && !unfinished));
        }
        delivered.sort_unstable();
        self.base += std::mem::take(&mut self.executed) as u16;
        self.overtakers = Overtakers::default();
        let failed = self.failure;
        self.rq.flush(stores, |serial| {
            cause.take().unwrap_or_else(|| match failed {
                Some(failure) if failure.receive == Some(serial) => failure.fault.status,
                _ if delivered.binary_search(&serial).is_ok() => WcStatus::CompleteFlushed,
                _ => WcStatus::WrFlushErr,
            })
        });
    }
}
