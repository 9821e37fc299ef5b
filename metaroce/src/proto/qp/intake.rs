//! The inbound half of a connection. A data packet goes first to its flow, then to its message
//! (5.5), and what they make of it goes back as an ack, a NAK or an RNR-Cancel.

use super::context::{Context, Sign};
use super::receiver::Receiver;
use crate::proto::cc::SenderMark;
use crate::proto::flow::Screening;
use crate::proto::io::TrainShape;
use crate::proto::memory::Arrived;
use crate::proto::message::{Origin, Verdict};
use crate::proto::{Arrival, Counters, Outlet, Payload, Route, WcStatus};
use crate::wire::{
    Ack, AckStatus, Backoff, Body, Data, DataOp, FlowId, Followers, Header, Meth, Msn, NakCode,
    RnrCancel, Tag,
};

/// An HRNR or an error NAK, whose sequence fields name the packet at fault (table 8.5).
pub(crate) fn nak(meth: &Meth, status: AckStatus) -> Ack {
    Ack {
        tag: meth.tag,
        cumulative: meth.fsn,
        max: meth.fsn,
        status,
        cdmsn: meth.msn,
        echo: meth.timestamp,
        ..Ack::default()
    }
}

fn send_nak(cx: &mut Context<'_>, arrival: &Arrival, flow: FlowId, nak: Ack) {
    tracing::trace!(qp = %cx.ends.ours, flow = flow.0, fsn = nak.max.0, status = ?nak.status, "NAK");
    let nak = Ack { active_ports: cx.host.ports.advertised(), ..nak };
    cx.notify(cx.route_back(arrival), flow, Body::Ack(nak));
}

/// One NAK for a train is enough, so only a message's first packet and those that ask for an ack
/// get one. A retransmission always asks.
fn deserves_nak(meth: &Meth) -> bool {
    meth.ack_request || meth.posn.0 == 0
}

/// Ends the queue pair for a request that no peer should send (5.5).
fn reject_as_invalid(cx: &mut Context<'_>, arrival: &Arrival, flow: FlowId, meth: &Meth) {
    send_nak(cx, arrival, flow, nak(meth, AckStatus::Nak(NakCode::InvalidRequest)));
    cx.queues.stop(Some(WcStatus::RemInvReqErr), &mut cx.host.stores);
}

fn count_arrival(counters: &mut Counters, meth: &Meth, screening: Screening, fresh: bool) {
    let (again, timeout) = (u64::from(meth.retransmission), u64::from(meth.timeout));
    match screening {
        Screening::New if !fresh => counters.dropped_stale += 1,
        Screening::New => {
            counters.necessary_retransmits_received += again;
            counters.necessary_timeouts_received += timeout;
        }
        Screening::Duplicate => {
            counters.dropped_duplicate += 1;
            counters.spurious_retransmits_received += again;
            counters.spurious_timeouts_received += timeout;
        }
        Screening::OutOfWindow => counters.dropped_out_of_window += 1,
    }
}

/// Acks that an outlet has been given and is yet to send.
#[derive(Debug)]
#[must_use]
pub(crate) struct AckTrain {
    route: Route,
    /// How many more may join.
    room: u16,
}

impl AckTrain {
    pub(crate) fn has_room(&self) -> bool {
        self.room > 0
    }

    pub(crate) fn send(self, out: &mut impl Outlet) {
        out.send(&self.route);
    }
}

#[derive(Debug)]
pub(super) struct Intake {
    receiver: Receiver,
    /// How the peer counts among those who share our rate.
    mark: SenderMark,
}

impl Intake {
    pub(super) fn new(receiver: Receiver) -> Self {
        Self { receiver, mark: SenderMark::default() }
    }

    pub(super) fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    /// Takes a data packet. `stopped` says whether an HRNR of the peer's has stopped a flow of ours.
    #[inline]
    pub(super) fn on_data(
        &mut self,
        cx: &mut Context<'_>,
        (arrival, id): (&Arrival, FlowId),
        data: &Data,
        payload: &[u8],
        stopped: impl FnOnce() -> bool,
    ) -> Sign {
        let meth = &data.meth;
        if id.0 >= cx.profile.flows.receive {
            cx.counters.dropped_unknown_flow += 1;
            if deserves_nak(meth) {
                let unsupported = nak(meth, AckStatus::Nak(NakCode::FlowUnsupported));
                send_nak(
                    cx,
                    arrival,
                    id,
                    Ack { rate_gbps: cx.profile.flows.receive, ..unsupported },
                );
            }
            return Sign::Nothing;
        }
        if let Err(sign) = self.screen(cx, arrival, id.index(), meth) {
            return sign;
        }
        if data.op == DataOp::SendLast {
            cx.queues.on_send_last();
        }
        let origin = Origin { flow: id, fsn: meth.fsn, tag: meth.tag, msn: meth.msn };
        let (tags, terms) = cx.queues.tags_mut();
        let mut verdict = match tags.get_mut(meth.tag) {
            Some(queues) => queues.accept(data, payload, origin, terms, &mut cx.host.stores),
            None if data.op.is_response() => Verdict::Unmatched,
            None => Verdict::Refused,
        };
        if verdict == Verdict::NotReady {
            cx.queues.on_not_ready();
            // An HRNR leaves a gap in the FSNs, which in the end stops the peer's flow. If an HRNR
            // of the peer's has already stopped one of ours, each side would wait for the other's
            // responses for ever. A BRNR leaves no gap, so send that instead.
            if stopped() {
                verdict = Verdict::Refused;
            }
        }
        match verdict {
            Verdict::Delivered { .. } | Verdict::Refused => {
                self.count_taken(cx, meth, payload.len(), verdict);
                self.receiver.record(id.index(), arrival, data, verdict, cx.host.now);
                self.ack_if_full_of_marks(cx, id.index());
            }
            _ => Self::turn_away(cx, (arrival, id), data, verdict),
        }
        // Most packets are the middle of a message, which changes nothing but memory.
        if verdict != Verdict::TAKEN || data.op.is_response() {
            cx.queues.review(meth.tag, cx.host.now, &mut cx.host.stores);
        }
        match verdict {
            Verdict::Delivered { .. } if data.op.is_response() => Sign::Progress,
            _ => Sign::Alive,
        }
    }

    /// Takes in one step as many of the packets that followed `leader` as it can with the same
    /// effect as [`on_data`](Self::on_data) for each. Returns how many it took, and what they show
    /// of the peer.
    pub(super) fn on_run(
        &mut self,
        cx: &mut Context<'_>,
        (arrival, id): (&Arrival, FlowId),
        leader: &Data,
        run: Followers<'_>,
    ) -> Option<(u16, Sign)> {
        let (flow, now, mut data) = (id.index(), cx.host.now, *leader);
        (data.meth.fsn, data.meth.posn.0) = (data.meth.fsn + 1, data.meth.posn.0 + 1);
        let is_plain = !(arrival.ce || data.meth.retransmission || data.meth.timeout);
        if !is_plain || !self.receiver.continues(flow, arrival, &data.meth, now) {
            return None;
        }
        let (tags, terms) = cx.queues.tags_mut();
        let run =
            tags.get_mut(data.meth.tag)?.accept_run(&data, run, terms, &mut cx.host.stores)?;
        let count = run.count();
        cx.counters.packets_received += u64::from(count);
        cx.counters.bytes_received += run.len() as u64;
        cx.host.sharing.saw(now, &mut self.mark, count);
        (data.meth.fsn, data.meth.ack_request) = (leader.meth.fsn + count, run.ask_for_ack());
        self.receiver.record_run(flow, arrival, &data, count, now);
        Some((count, if data.op.is_response() { Sign::Progress } else { Sign::Alive }))
    }

    /// Passes a packet that its flow still needs. Any other is counted and answered.
    #[inline]
    fn screen(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        flow: usize,
        meth: &Meth,
    ) -> Result<(), Sign> {
        let (screening, fresh) = self.receiver.screen(flow, arrival, meth, cx.host.now);
        count_arrival(cx.counters, meth, screening, fresh);
        if !fresh {
            tracing::trace!(qp = %cx.ends.ours, flow, fsn = meth.fsn.0, "dropping a stale packet");
            return Err(Sign::Nothing);
        }
        if self.receiver.owes_other_tag(flow, meth.tag) {
            self.ack_now(cx, flow);
        }
        cx.counters.ce_received += u64::from(arrival.ce);
        if screening == Screening::New {
            return Ok(());
        }
        tracing::trace!(qp = %cx.ends.ours, flow, fsn = meth.fsn.0, ?screening, "dropping a packet");
        self.receiver.on_unneeded(flow, arrival, meth);
        self.ack_if_full_of_marks(cx, flow);
        Err(Sign::Alive)
    }

    fn count_taken(&mut self, cx: &mut Context<'_>, meth: &Meth, len: usize, verdict: Verdict) {
        if verdict != Verdict::Refused {
            cx.counters.packets_received += 1;
            cx.counters.bytes_received += len as u64;
        }
        if meth.desired_gbps > 0 || len == cx.queues.terms().mtu.bytes() {
            cx.host.sharing.saw(cx.host.now, &mut self.mark, 1);
        }
        if verdict.ends_message() && meth.desired_gbps == 0 {
            cx.host.sharing.finished(cx.host.now, &mut self.mark, cx.profile.rate.brief);
        }
    }

    /// Answers a packet that the flow does not record as received.
    #[cold]
    fn turn_away(
        cx: &mut Context<'_>,
        (arrival, id): (&Arrival, FlowId),
        data: &Data,
        verdict: Verdict,
    ) {
        let meth = &data.meth;
        match verdict {
            Verdict::NotReady if deserves_nak(meth) => {
                let backoff = Backoff::at_least(cx.profile.rnr.hrnr_backoff);
                send_nak(cx, arrival, id, nak(meth, AckStatus::Hrnr(backoff)));
            }
            Verdict::Rejected { code, first } if first || deserves_nak(meth) => {
                send_nak(cx, arrival, id, nak(meth, AckStatus::Nak(code)));
            }
            Verdict::Fatal => {
                cx.counters.dropped_zero_length +=
                    u64::from(matches!(data.op, DataOp::Write(_) | DataOp::WriteImm(_)));
                cx.counters.dropped_bad_opcode += u64::from(data.op == DataOp::ReliableControl);
                // If the NAK is lost, the retransmission must get the same one.
                if let Some(queues) = cx.queues.tags_mut().0.get_mut(meth.tag) {
                    queues.responder.remember_invalid(meth.msn);
                }
                reject_as_invalid(cx, arrival, id, meth);
            }
            Verdict::Unmatched => cx.counters.dropped_unmatched_response += 1,
            _ => {}
        }
    }

    /// A reserved opcode (5.5.2). Without a `meth` of its own, the NAK names the next FSN.
    pub(super) fn on_undefined(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        id: FlowId,
        meth: Option<Meth>,
    ) {
        let meth = meth.filter(|_| id.0 < cx.profile.flows.receive);
        if meth.is_none_or(|meth| self.screen(cx, arrival, id.index(), &meth).is_ok()) {
            cx.counters.dropped_bad_opcode += 1;
            let expected = || self.receiver.expected(id.index()).map(|(_, meth)| meth);
            reject_as_invalid(cx, arrival, id, &meth.or_else(expected).unwrap_or_default());
        }
    }

    /// NAKs a read or atomic that failed after its request was acknowledged.
    pub(super) fn send_late_nak(&self, cx: &mut Context<'_>, request: Origin, code: NakCode) {
        if let Some((arrival, next)) = self.receiver.expected(request.flow.index()) {
            let meth = Meth { fsn: request.fsn, tag: request.tag, msn: request.msn, ..next };
            send_nak(cx, &arrival, request.flow, nak(&meth, AckStatus::Nak(code)));
        }
    }

    /// Tells the peer that `tag` is ready (4.10.1), or after an HRNR, with tag zero, that all are.
    pub(super) fn send_cancel(&mut self, cx: &mut Context<'_>, tag: Tag, route: Route) {
        // The ack with the BRNR goes first, or the peer would get the RNR-Cancel before the backoff
        // that it is meant to end.
        self.flush_acks(cx);
        let queues = cx.queues.tags().get(tag);
        let cancel = RnrCancel {
            flows_available: u8::try_from(cx.profile.flows.receive).unwrap_or(u8::MAX),
            tag,
            posted_csn: queues.map(|queues| queues.responder.rq.posted_csn()).unwrap_or_default(),
            rate_gbps: cx.host.rate_hint(),
        };
        cx.notify(route, FlowId(0), Body::RnrCancel(cancel));
    }

    pub(super) fn on_ack_delay(&mut self, cx: &Context<'_>) {
        self.receiver.on_ack_delay(cx.host.now);
    }

    /// Builds the ack of `flow`, which then owes nothing.
    #[inline(always)] // Or the ack, which is large, is copied at each return.
    fn take_ack(&mut self, cx: &mut Context<'_>, flow: usize) -> Option<(Route, Ack)> {
        let (arrival, mut ack) = self.receiver.take_ack(flow)?;
        ack.cdmsn = cx.queues.tags().get(ack.tag).map_or(Msn(0) - 1, |it| it.responder.cdmsn());
        (ack.active_ports, ack.rate_gbps) = (cx.host.ports.advertised(), cx.host.rate_hint());
        Some((cx.route_back(&arrival), ack))
    }

    /// Like [`take_ack`](Self::take_ack), for an ack that goes straight to the outlet.
    #[inline(always)]
    fn take_ack_header(&mut self, cx: &mut Context<'_>, flow: usize) -> Option<(Route, Header)> {
        let (route, ack) = self.take_ack(cx, flow)?;
        cx.counters.count_ack_sent(&ack);
        Some((route, cx.ends.header(FlowId(flow as u16), Body::Ack(ack))))
    }

    /// Queues the ack of `flow` as it stands, so that later packets do not change it.
    fn ack_now(&mut self, cx: &mut Context<'_>, flow: usize) {
        if let Some((route, ack)) = self.take_ack(cx, flow) {
            cx.notify(route, FlowId(flow as u16), Body::Ack(ack));
        }
    }

    #[inline]
    fn ack_if_full_of_marks(&mut self, cx: &mut Context<'_>, flow: usize) {
        if self.receiver.is_full_of_marks(flow) {
            self.ack_now(cx, flow);
        }
    }

    /// Queues all acks that are owed, before the state that they describe goes.
    pub(super) fn flush_acks(&mut self, cx: &mut Context<'_>) {
        let held = self.receiver.held().map(|(flow, _)| flow);
        self.receiver.due().iter().chain(held).for_each(|flow| self.ack_now(cx, flow));
    }

    /// Starts a train with the first ack that is owed, if any.
    pub(super) fn start_acks(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut impl Outlet,
    ) -> Option<AckTrain> {
        let first = self.receiver.due().first_from(0)?;
        let shares = self.receiver.routine_arrival(first).is_some();
        let (route, header) = self.take_ack_header(cx, first)?;
        out.push(&header, Payload::EMPTY);
        let room = if shares && out.coalesces(route.port) { cx.profile.flows.train - 1 } else { 0 };
        let mut train = AckTrain { route, room };
        self.add_acks(cx, &mut train, out);
        Some(train)
    }

    /// Adds the routine acks that go the way of `train`.
    pub(super) fn add_acks(
        &mut self,
        cx: &mut Context<'_>,
        train: &mut AckTrain,
        out: &mut impl Outlet,
    ) {
        for flow in self.receiver.due().iter() {
            let same_way = |from| cx.route_back(&from).is_beside(&train.route);
            if train.has_room()
                && self.receiver.routine_arrival(flow).is_some_and(same_way)
                && let Some((_, header)) = self.take_ack_header(cx, flow)
            {
                out.push(&header, Payload::EMPTY);
                train.room -= 1;
            }
        }
    }

    /// Called before data goes on `route`. Returns the held ack if it can go as the last packet of
    /// that train; `shape` is `None` if the train can take no ack. Otherwise sends it now, so that
    /// the peer still completes its request before it sees the reply.
    pub(super) fn release_held_ack(
        &mut self,
        cx: &mut Context<'_>,
        route: &Route,
        shape: Option<&TrainShape>,
        out: &mut impl Outlet,
    ) -> Option<Header> {
        let (back, header) = self.take_ack_header(cx, self.receiver.held()?.0)?;
        if back.is_beside(route)
            && out.coalesces(route.port)
            && shape.is_some_and(|shape| shape.has_tail_room(header.packet_len(0)))
        {
            return Some(header);
        }
        out.push(&header, Payload::EMPTY);
        out.send(&back);
        None
    }
}
