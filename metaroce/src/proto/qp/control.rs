//! RNR-Cancel (4.10.1) and echo (8.7.1).

use bytes::Bytes;

use super::{Qp, QpState};
use crate::proto::host::Host;
use crate::proto::{Arrival, Route, WcStatus};
use crate::wire::{Body, Control, ControlKind, Echo, EchoState, FlowId, Header, RnrCancel, Tag};

/// How many of the latest echo requests may still be answered.
const ECHOES_REMEMBERED: u64 = 1 << 14;

impl Qp {
    /// Tells the peer that `tag` is ready, or after an HRNR, with tag zero, that all are.
    pub(crate) fn send_cancel(&mut self, host: &mut Host, tag: Tag) {
        if !matches!(self.state, QpState::Rtr | QpState::Rts) {
            return;
        }
        // The refusal goes first, or the cancel would find nothing to end.
        self.flush_acks(host);
        let cancel = RnrCancel {
            flows_available: u8::try_from(self.profile.flows.receive).unwrap_or(u8::MAX),
            tag,
            posted_csn: self
                .tags
                .get(tag)
                .map(|queues| queues.responder.rq.posted_csn())
                .unwrap_or_default(),
            rate_gbps: host.rate_hint(),
        };
        // The way that the refused data came is known to work.
        let route = match self.receiver.latest {
            Some((arrival, _)) => self.route_back(host, &arrival),
            None => self.route_over(host, self.sender.pairs.home(FlowId(0))),
        };
        host.notify(
            route,
            self.header(FlowId(0), Body::RnrCancel(cancel)),
            Bytes::new(),
            &mut self.counters,
        );
    }

    /// A shared receive queue has a receive again. Says whether `tag` still wanted one.
    pub(crate) fn on_shared_receive(&mut self, host: &mut Host, tag: Tag) -> bool {
        let wanted =
            self.tags.get_mut(tag).is_some_and(|queues| queues.responder.rq.stop_waiting());
        if wanted {
            self.send_cancel(host, tag);
        }
        wanted
    }

    pub(crate) fn on_cancel(&mut self, host: &mut Host, cancel: &RnrCancel) {
        self.watchdog.heard = true;
        let ends_hrnr = self.sender.is_held() && cancel.tag == Tag(0);
        let sends = self.state == QpState::Rts;
        let ends_brnr = sends
            && self
                .tags
                .get_mut(cancel.tag)
                .is_some_and(|queues| queues.sq.on_cancel(cancel.posted_csn));
        if ends_hrnr {
            self.resume(host);
        }
        if ends_hrnr || ends_brnr {
            self.counters.rnr_cancels_applied += 1;
            self.apply_hint(host, cancel.rate_gbps);
        } else {
            self.counters.rnr_cancels_dropped += 1;
        }
        self.review(host, cancel.tag);
    }

    fn route_over(&self, host: &mut Host, pair: usize) -> Route {
        let ends = self.sender.pairs.get(pair);
        host.route_to(ends.local, ends.addr, self.profile.packets.ack_dscp)
    }

    /// Asks about `tag`, or about any of ours.
    pub(super) fn send_echo(&mut self, host: &mut Host, pair: usize, tag: Option<Tag>) {
        let route = self.route_over(host, pair);
        let tag =
            tag.or_else(|| self.tags.iter().next().map(|queues| queues.tag())).unwrap_or_default();
        let echo = Echo {
            tag,
            state: EchoState::OK,
            flows: self.sender.windows.flow_limit() as u16,
            active_ports: host.ports.advertised(),
        };
        let request = Control {
            id: self.counters.echoes_sent as u16,
            timestamp: host.now.stamp(),
            kind: ControlKind::EchoRequest(echo),
        };
        self.counters.echoes_sent += 1;
        host.notify(
            route,
            self.header(FlowId(0), Body::Control(request)),
            Bytes::new(),
            &mut self.counters,
        );
    }

    pub(crate) fn on_echo_response(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        echo: &Echo,
        response: &Control,
    ) {
        // What was true of an earlier life, or long ago, must not end this connection.
        let (born, earlier) = self.born;
        let asked_since = (self.counters.echoes_sent as u16).wrapping_sub(response.id);
        let recent = 1..=(self.counters.echoes_sent - earlier).min(ECHOES_REMEMBERED);
        let asked = host.now.when(response.timestamp).filter(|&asked| asked >= born);
        let Some(asked) = asked.filter(|_| recent.contains(&asked_since.into())) else {
            return self.counters.dropped_control += 1;
        };
        if self.profile.rate.probe_rtt && self.sender.echo_rtt.is_none() {
            self.sender.echo_rtt = Some(host.now - asked);
        }
        if let Some(pair) = self.sender.pairs.echoed(arrival) {
            self.send_echo(host, pair, None);
        }
        self.sender.pairs.update_remote(
            echo.active_ports,
            host.now,
            self.profile.failover.debounce,
        );
        if echo.state != EchoState::UNKNOWN_QP {
            self.watchdog.heard = true;
        } else if self.watchdog.is_asking() {
            self.stop(host, Some(WcStatus::RemOpErr));
        }
        if matches!(echo.state, EchoState::UNKNOWN_QP | EchoState::UNKNOWN_TAG)
            && self.tags.get(echo.tag).is_some_and(|queues| queues.is_stuck())
        {
            self.fail_tag(host, echo.tag, Some(WcStatus::RemOpErr), WcStatus::RemOpErr);
        }
    }

    /// Answers the peer's echo request.
    pub(crate) fn on_echo_request(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        request: &Header,
        payload: &[u8],
    ) {
        self.watchdog.heard = true;
        if !self.echoes.allows(host.now, payload.len()) {
            return self.counters.replies_suppressed += 1;
        }
        let route = self.route_back(host, arrival);
        if let Some(response) =
            answer_echo(host, arrival, request, Some(self), self.profile.flows.receive)
        {
            self.counters.echoes_answered += 1;
            host.notify(route, response, Bytes::copy_from_slice(payload), &mut self.counters);
        }
    }

    fn echo_state(&self, arrival: &Arrival, flow: FlowId, tag: Tag) -> EchoState {
        let no_pair = |wanted: &dyn Fn(crate::proto::PortPair) -> bool| {
            self.peer.is_some() && !self.sender.pairs.iter().any(wanted)
        };
        // What will never send again is as good as gone, for a peer that waits for it.
        if self.tags.iter().all(|queues| queues.is_spent()) {
            EchoState::UNKNOWN_QP
        } else if self.tags.get(tag).is_none_or(|queues| queues.is_spent()) {
            EchoState::UNKNOWN_TAG
        } else if no_pair(&|pair| pair.addr.ip() == arrival.from.ip()) {
            EchoState::FOREIGN_SOURCE
        } else if no_pair(&|pair| pair.local == arrival.port) {
            EchoState::FOREIGN_DESTINATION
        } else if flow.0 >= self.profile.flows.receive {
            EchoState::FLOW_UNSUPPORTED
        } else {
            EchoState::OK
        }
    }
}

/// The response to `request`, if it is an echo request, from a device that accepts `flows` flows.
pub(crate) fn answer_echo(
    host: &Host,
    arrival: &Arrival,
    request: &Header,
    qp: Option<&Qp>,
    flows: u16,
) -> Option<Header> {
    let Body::Control(control @ Control { kind: ControlKind::EchoRequest(asked), .. }) =
        request.body
    else {
        return None;
    };
    // For a peer that it has left, it is gone.
    let is_there = |qp: &&Qp| qp.peer == Some(request.src_qp) || !qp.past.include(request.src_qp);
    let state = qp
        .filter(is_there)
        .map_or(EchoState::UNKNOWN_QP, |qp| qp.echo_state(arrival, request.flow, asked.tag));
    let echo = Echo { tag: asked.tag, state, flows, active_ports: host.ports.advertised() };
    let body = Body::Control(Control { kind: ControlKind::EchoResponse(echo), ..control });
    Some(request.reply(body))
}
