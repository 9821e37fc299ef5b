//! The echoes of a connection (8.7.1): asking, answering, and knowing our own answers.

use bytes::Bytes;

use super::context::Context;
use super::queues::Queues;
use crate::proto::host::Host;
use crate::proto::peer::Pairs;
use crate::proto::rate_limit::RateLimit;
use crate::proto::{Arrival, PortPair, Time};
use crate::wire::{Body, Control, ControlKind, Echo, EchoState, FlowId, Header, Tag};

/// How many of the latest requests may still be answered.
const REMEMBERED: u16 = 1 << 14;

/// What a queue pair that accepts `flows` flows says to `request` about `tag`. It has `pairs` once
/// it is connected.
pub(super) fn state_of(
    queues: &Queues,
    pairs: Option<&Pairs>,
    flows: u16,
    (arrival, request): (&Arrival, &Header),
    tag: Tag,
) -> EchoState {
    let no_pair =
        |wanted: &dyn Fn(PortPair) -> bool| pairs.is_some_and(|it| !it.iter().any(wanted));
    // A tag that will never send again is reported as unknown, so that a peer stops waiting for it.
    if queues.tags().iter().all(|queues| queues.is_spent()) {
        EchoState::UNKNOWN_QP
    } else if queues.tags().get(tag).is_none_or(|queues| queues.is_spent()) {
        EchoState::UNKNOWN_TAG
    } else if no_pair(&|pair| pair.addr.ip() == arrival.from.ip()) {
        EchoState::FOREIGN_SOURCE
    } else if no_pair(&|pair| pair.local == arrival.port) {
        EchoState::FOREIGN_DESTINATION
    } else if request.flow.0 >= flows {
        EchoState::FLOW_UNSUPPORTED
    } else {
        EchoState::OK
    }
}

/// The response to `request`, from a device that accepts `flows` flows.
pub(crate) fn echo_response(
    host: &Host,
    request: &Control,
    tag: Tag,
    state: EchoState,
    flows: u16,
) -> Body {
    let echo = Echo { tag, state, flows, active_ports: host.ports.advertised() };
    Body::Control(Control { kind: ControlKind::EchoResponse(echo), ..*request })
}

#[derive(Debug)]
pub(super) struct Echoes {
    connected_at: Time,
    /// The identifier of the next request. It goes on counting across resets.
    next_id: u16,
    /// How many of the identifiers before `next_id` belong to recent requests of this connection.
    open: u16,
    /// Answers are limited, because anyone who knows both queue pair numbers can ask, from any
    /// address.
    answers: RateLimit,
}

impl Echoes {
    pub(super) fn new(now: Time, next_id: u16) -> Self {
        Self { connected_at: now, next_id, open: 0, answers: RateLimit::default() }
    }

    fn next_id(&mut self) -> u16 {
        self.open = REMEMBERED.min(self.open + 1);
        let next = self.next_id.wrapping_add(1);
        std::mem::replace(&mut self.next_id, next)
    }

    /// Asks over `pair` about `tag`, or about any of ours. We send on so many `flows`.
    pub(super) fn ask(
        &mut self,
        cx: &mut Context<'_>,
        pair: PortPair,
        tag: Option<Tag>,
        flows: usize,
    ) {
        let route = cx.host.route_to(pair.local, pair.addr, cx.profile.packets.ack_dscp);
        let any = || cx.queues.tags().iter().next().map(|queues| queues.tag());
        let kind = ControlKind::EchoRequest(Echo {
            tag: tag.or_else(any).unwrap_or_default(),
            state: EchoState::OK,
            flows: flows as u16,
            active_ports: cx.host.ports.advertised(),
        });
        cx.counters.echoes_sent += 1;
        let request = Control { id: self.next_id(), timestamp: cx.host.now.stamp(), kind };
        cx.notify(route, FlowId(0), Body::Control(request));
    }

    /// When the request that `response` answers was sent, unless that was before a reset, or long
    /// ago. What was true then must not end this connection.
    pub(super) fn asked_at(&self, response: &Control, now: Time) -> Option<Time> {
        let is_recent = (1..=self.open).contains(&self.next_id.wrapping_sub(response.id));
        now.when(response.timestamp).filter(|&asked| is_recent && asked >= self.connected_at)
    }

    pub(super) fn answer(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        response: Header,
        payload: &[u8],
    ) {
        if !self.answers.allows(cx.host.now, payload.len()) {
            return cx.counters.replies_suppressed += 1;
        }
        cx.counters.echoes_answered += 1;
        let route = cx.route_back(arrival);
        cx.host.notify(route, response, Bytes::copy_from_slice(payload), cx.counters);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_answers_to_this_lifes_recent_requests_are_believed() {
        let (born, now) = (Time::from_nanos(100), Time::from_nanos(200));
        let mut echoes = Echoes::new(born, u16::MAX);
        let answer =
            |id, at: Time| Control { id, timestamp: at.stamp(), kind: ControlKind::Other(1) };
        let first = echoes.next_id();
        assert_eq!(echoes.asked_at(&answer(first, born), now), Some(born));
        for stray in [answer(first - 1, born), answer(0, born), answer(first, Time::ZERO)] {
            assert_eq!(echoes.asked_at(&stray, now), None);
        }
        (0..REMEMBERED).for_each(|_| _ = echoes.next_id());
        assert_eq!(echoes.asked_at(&answer(first, born), now), None);
    }
}
