//! Taking a data packet: first its flow, then its message (5.5).

use bytes::Bytes;

use super::Qp;
use super::acknowledge::RxFlow;
use crate::proto::flow::{RxWindow, Screening};
use crate::proto::host::Host;
use crate::proto::message::{Origin, Verdict};
use crate::proto::{Arrival, WcStatus};
use crate::wire::{Ack, AckStatus, Backoff, Body, Data, DataOp, FlowId, Meth, NakCode};

/// An ack is sent after this many packets even if the sender asks for none.
const MAX_UNACKED: u16 = 64;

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

impl Qp {
    pub(crate) fn on_data(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        id: FlowId,
        data: &Data,
        payload: &[u8],
    ) {
        let (meth, flow) = (&data.meth, id.index());
        if id.0 >= self.profile.flows.receive {
            self.counters.dropped_unknown_flow += 1;
            let unsupported = nak(meth, AckStatus::Nak(NakCode::FlowUnsupported));
            return self.send_nak(
                host,
                arrival,
                id,
                meth,
                Ack { rate_gbps: self.profile.flows.receive, ..unsupported },
            );
        }
        if !self.is_new(host, arrival, flow, meth) {
            return;
        }
        self.terms.peer_sends_last |= data.op == DataOp::SendLast;
        let origin = Origin { flow: id, fsn: meth.fsn, tag: meth.tag, msn: meth.msn };
        let verdict = match self.tags.get_mut(meth.tag) {
            Some(queues) => queues.accept(data, payload, origin, &self.terms, &mut host.stores),
            None if data.op.is_response() => Verdict::Unmatched,
            None => Verdict::Refused,
        };
        match verdict {
            Verdict::Delivered { .. } | Verdict::Refused => {
                self.record(host, arrival, flow, data, payload.len(), verdict)
            }
            // An HRNR leaves a gap that stops the peer's flow in the end. If the peer has done
            // that to ours, each would wait for the other's responses, so this FSN is spent.
            Verdict::NotReady if self.sender.is_stopped_by_hrnr() => {
                self.owes_cancel = true;
                self.record(host, arrival, flow, data, payload.len(), Verdict::Refused)
            }
            Verdict::NotReady => {
                let status = AckStatus::Hrnr(Backoff::at_least(self.profile.rnr.hrnr_backoff));
                self.owes_cancel = true;
                self.send_nak(host, arrival, id, meth, nak(meth, status));
            }
            Verdict::Rejected { code, first: true } => {
                self.notify(host, arrival, id, Body::Ack(nak(meth, AckStatus::Nak(code))))
            }
            Verdict::Rejected { code, .. } => {
                self.send_nak(host, arrival, id, meth, nak(meth, AckStatus::Nak(code)))
            }
            Verdict::Fatal => {
                self.counters.dropped_zero_length +=
                    u64::from(matches!(data.op, DataOp::Write(_) | DataOp::WriteImm(_)));
                self.counters.dropped_bad_opcode += u64::from(data.op == DataOp::ReliableControl);
                self.notify(
                    host,
                    arrival,
                    id,
                    Body::Ack(nak(meth, AckStatus::Nak(NakCode::InvalidRequest))),
                );
                self.stop_for_invalid_request(host, Some(origin));
            }
            Verdict::Unmatched => self.counters.dropped_unmatched_response += 1,
        }
        // Most packets are the middle of a message, which changes nothing but memory.
        if verdict != Verdict::TAKEN || data.op.is_response() {
            self.review(host, meth.tag);
        }
    }

    /// Whether a packet is one that its flow still needs. Any other is counted and answered.
    fn is_new(&mut self, host: &mut Host, arrival: &Arrival, flow: usize, meth: &Meth) -> bool {
        let receiver = &mut self.receiver;
        while receiver.flows.len() <= flow {
            let (window, freshness) =
                (RxWindow::new(self.sender.first_fsn), receiver.freshness.clone());
            receiver.flows.push(RxFlow { window, freshness, ..RxFlow::default() });
        }
        let state = &mut receiver.flows[flow];
        let screening = state.window.screen(meth.fsn, meth.una);
        if !state.freshness.admits(meth, screening == Screening::New, host.now) {
            if screening == Screening::New {
                self.counters.dropped_stale += 1;
            } else {
                self.count_arrival(meth, screening);
            }
            self.owe_ack(host, flow);
            return false;
        }
        self.watchdog.heard = true;
        (receiver.latest, receiver.latest_flow) = (Some((*arrival, host.now)), Some(flow));
        if state.owes_cdmsn && state.tag != meth.tag {
            // An ack has room for the CDMSN of one tag only (8.5.5).
            self.ack_now(host, flow);
        }
        self.count_arrival(meth, screening);
        self.counters.ce_received += u64::from(arrival.ce);
        if screening != Screening::New {
            // Most likely our ack was lost, so say again how things stand.
            let state = self.note_arrival(flow, arrival, meth);
            state.alone = true;
            state.marks += u8::from(arrival.ce);
            match state.marks {
                Ack::MAX_CNP => self.ack_now(host, flow),
                _ => self.owe_ack(host, flow),
            }
        }
        screening == Screening::New
    }

    fn count_arrival(&mut self, meth: &Meth, screening: Screening) {
        let (counters, again, timeout) =
            (&mut self.counters, u64::from(meth.retransmission), u64::from(meth.timeout));
        match screening {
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

    /// Remembers what the flow's next ack echoes, and where it goes.
    fn note_arrival(&mut self, flow: usize, arrival: &Arrival, meth: &Meth) -> &mut RxFlow {
        let state = &mut self.receiver.flows[flow];
        let resteered =
            state.arrival.replace(*arrival).is_some_and(|before| before.from != arrival.from);
        state.alone |= resteered || meth.retransmission;
        (state.tag, state.echo) = (meth.tag, meth.timestamp);
        state
    }

    /// Spends the FSN of a packet that was delivered or refused, and owes an ack if one is due.
    fn record(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        flow: usize,
        data: &Data,
        len: usize,
        verdict: Verdict,
    ) {
        let (meth, delivered) = (&data.meth, verdict != Verdict::Refused);
        if delivered {
            self.counters.packets_received += 1;
            self.counters.bytes_received += len as u64;
            self.watchdog.progressed |= data.op.is_response();
        }
        if meth.desired_gbps > 0 || len == self.terms.mtu.bytes() {
            host.sharing.saw(host.now, &mut self.receiver.mark);
        }
        let whole = matches!(verdict, Verdict::Delivered { whole: true, .. });
        if whole && meth.desired_gbps == 0 {
            host.sharing.finished(host.now, &mut self.receiver.mark, self.profile.rate.brief);
        }
        let state = self.note_arrival(flow, arrival, meth);
        let was_in_order = state.window.is_in_order();
        state.window.record(meth.fsn, meth.una, delivered);
        state.freshness.on_recorded(meth, state.window.next());
        state.unacked += 1;
        state.owes_cdmsn |= whole && !data.op.is_response();
        state.marks += u8::from(arrival.ce);
        let routine = was_in_order && state.window.is_in_order() && !state.alone;
        match verdict {
            _ if state.marks == Ack::MAX_CNP => self.ack_now(host, flow),
            Verdict::Delivered { expects_reply: true, .. } if routine && state.unacked == 1 => {
                self.owe_ack_soon(host, flow)
            }
            Verdict::TAKEN if routine && !meth.ack_request && state.unacked < MAX_UNACKED => {}
            _ => self.owe_ack(host, flow),
        }
        if self.tags.get(meth.tag).is_some_and(|queues| queues.awaits_peer()) {
            self.watch(host);
        }
    }

    pub(super) fn notify(&mut self, host: &mut Host, arrival: &Arrival, flow: FlowId, body: Body) {
        let (route, mut header) = (self.route_back(host, arrival), self.header(flow, body));
        if let Body::Ack(ack) = &mut header.body {
            ack.active_ports = host.ports.advertised();
        }
        host.notify(route, header, Bytes::new(), &mut self.counters);
    }

    /// One NAK for a train is enough, so only a message's first packet and those that ask for an
    /// ack get one. A retransmission always asks.
    fn send_nak(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        flow: FlowId,
        meth: &Meth,
        nak: Ack,
    ) {
        if meth.ack_request || meth.posn.0 == 0 {
            self.notify(host, arrival, flow, Body::Ack(nak));
        }
    }

    /// NAKs a read or atomic that failed after its request was acknowledged.
    pub(super) fn send_late_nak(&mut self, host: &mut Host, request: Origin, status: AckStatus) {
        let Some(RxFlow { arrival: Some(arrival), echo, .. }) =
            self.receiver.flows.get(request.flow.index())
        else {
            return;
        };
        let meth = Meth {
            fsn: request.fsn,
            tag: request.tag,
            msn: request.msn,
            timestamp: *echo,
            ..Meth::default()
        };
        self.notify(host, &arrival.clone(), request.flow, Body::Ack(nak(&meth, status)));
    }

    /// A reserved opcode (5.5.2). Without a `meth` of its own, the NAK names the next FSN.
    pub(crate) fn on_undefined(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        flow: FlowId,
        meth: Option<Meth>,
    ) {
        let meth = meth.filter(|_| flow.0 < self.profile.flows.receive);
        if meth.is_some_and(|meth| !self.is_new(host, arrival, flow.index(), &meth)) {
            return;
        }
        self.counters.dropped_bad_opcode += 1;
        let state = self.receiver.flows.get(flow.index());
        let meth = meth.unwrap_or_else(|| {
            state.map_or_else(Meth::default, |state| Meth {
                fsn: state.window.next(),
                timestamp: state.echo,
                ..Meth::default()
            })
        });
        self.notify(
            host,
            arrival,
            flow,
            Body::Ack(nak(&meth, AckStatus::Nak(NakCode::InvalidRequest))),
        );
        self.stop_for_invalid_request(host, None);
    }

    fn stop_for_invalid_request(&mut self, host: &mut Host, request: Option<Origin>) {
        if let Some(request) = request
            && let Some(queues) = self.tags.get_mut(request.tag)
        {
            // If the NAK is lost, the retransmission must get the same one.
            queues.responder.remember_invalid(request.msn);
        }
        self.stop(host, Some(WcStatus::RemInvReqErr));
    }
}
