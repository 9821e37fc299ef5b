//! Owing acks and sending them (4.2.2).
//!
//! An ack is a flag on a flow until it is transmitted, so one ack answers a whole batch. Acks
//! that report nothing unusual share a train, and the ack of a small message waits a moment to
//! travel with the reply: a system call saved there is a large part of a round trip.

use bytes::Bytes;

use super::Qp;
use crate::proto::cc::SenderMark;
use crate::proto::flow::{Freshness, RxWindow};
use crate::proto::host::Host;
use crate::proto::io::TrainShape;
use crate::proto::{Arrival, Outlet, Payload, Route, Time};
use crate::wire::{Ack, Backoff, Bits256, Body, FlowId, Header, Msn, Tag, Timestamp};

#[derive(Debug, Default)]
pub(super) struct RxFlow {
    pub window: RxWindow,
    pub freshness: Freshness,
    /// Where the latest packet came from, and its tag and timestamp.
    pub arrival: Option<Arrival>,
    pub tag: Tag,
    pub echo: Timestamp,
    /// Packets, and marked packets, since the last ack.
    pub unacked: u16,
    pub marks: u8,
    /// Whether a message of `tag` has ended since the last ack, which must then name that tag.
    pub owes_cdmsn: bool,
    /// Whether the path is in doubt, so that the ack must use this flow's own entropy (7.1.1).
    pub alone: bool,
}

#[derive(Debug, Default)]
pub(super) struct Receiver {
    pub flows: Vec<RxFlow>,
    /// The flows that owe an ack now.
    due: Bits256,
    /// A flow whose ack waits for a reply, and until when.
    held: Option<(usize, Time)>,
    /// The wait that our BRNRs ask for.
    backoff: Backoff,
    /// The UDP port that the peer listens on.
    pub peer_port: u16,
    /// Where and when the latest data packet came.
    pub latest: Option<(Arrival, Time)>,
    pub mark: SenderMark,
    /// What new flows start with, and the flow that last took a packet.
    pub freshness: Freshness,
    pub latest_flow: Option<usize>,
}

impl Receiver {
    pub(super) fn new(backoff: Backoff, peer_port: u16) -> Self {
        Self { backoff, peer_port, ..Self::default() }
    }

    /// The best that is known of the peer's clock.
    pub(super) fn clock(&self) -> Freshness {
        self.latest_flow.map_or(&self.freshness, |flow| &self.flows[flow].freshness).clone()
    }
}

impl Qp {
    pub(super) fn route_back(&self, host: &Host, arrival: &Arrival) -> Route {
        host.route_back(arrival, self.receiver.peer_port, self.profile.packets.ack_dscp)
    }

    pub(super) fn owe_ack(&mut self, host: &mut Host, flow: usize) {
        if self.receiver.due.is_empty() {
            host.acking.push_back(self.num);
        }
        self.receiver.due.set(flow, true);
        if let Some((held, _)) = self.receiver.held.take() {
            self.receiver.due.set(held, true);
        }
    }

    /// Owes an ack, but lets it wait for a reply if it is the only one.
    pub(super) fn owe_ack_soon(&mut self, host: &mut Host, flow: usize) {
        let delay = self.profile.recovery.ack_delay;
        if delay.is_zero() || self.receiver.held.is_some() || !self.receiver.due.is_empty() {
            return self.owe_ack(host, flow);
        }
        self.receiver.held = Some((flow, host.now + delay));
        host.holding.push_back((host.now + delay, self.num));
    }

    pub(crate) fn on_ack_delay(&mut self, host: &mut Host) {
        if let Some((flow, until)) = self.receiver.held
            && until <= host.now
        {
            self.owe_ack(host, flow);
        }
    }

    /// Builds the ack of `flow`, which then owes nothing.
    fn take_ack(&mut self, host: &mut Host, flow: usize) -> Option<(Route, Header)> {
        let receiver = &mut self.receiver;
        receiver.due.set(flow, false);
        receiver.held.take_if(|(held, _)| *held == flow);
        let state = &mut receiver.flows[flow];
        (state.unacked, state.alone, state.owes_cdmsn) = (0, false, false);
        let ack = Ack {
            cnp: std::mem::take(&mut state.marks),
            tag: state.tag,
            cdmsn: self.tags.get(state.tag).map_or(Msn(0) - 1, |queues| queues.responder.cdmsn()),
            active_ports: host.ports.advertised(),
            rate_gbps: host.rate_hint(),
            echo: state.echo,
            ..state.window.ack(receiver.backoff)
        };
        let arrival = state.arrival?;
        Some((self.route_back(host, &arrival), self.header(FlowId(flow as u16), Body::Ack(ack))))
    }

    /// Queues the ack of `flow` as it stands, so that later packets do not change it.
    pub(super) fn ack_now(&mut self, host: &mut Host, flow: usize) {
        if let Some((route, header)) = self.take_ack(host, flow) {
            host.notify(route, header, Bytes::new(), &mut self.counters);
        }
    }

    /// Queues all acks that are owed, before the state that they describe goes.
    pub(super) fn flush_acks(&mut self, host: &mut Host) {
        let held = self.receiver.held.map(|(flow, _)| flow);
        self.receiver.due.iter().chain(held).for_each(|flow| self.ack_now(host, flow));
    }

    fn push_ack(&mut self, header: &Header, out: &mut impl Outlet) {
        if let Body::Ack(ack) = &header.body {
            self.counters.count_ack_sent(ack);
        }
        out.push(header, Payload::EMPTY);
    }

    /// Sends one train of acks, and says whether any was owed.
    pub(crate) fn send_acks(&mut self, host: &mut Host, out: &mut impl Outlet) -> bool {
        let Some(first) = self.receiver.due.first_from(0) else { return false };
        let shares = |state: &RxFlow| !state.alone && state.window.is_in_order();
        let shared = shares(&self.receiver.flows[first]);
        if let Some((route, header)) = self.take_ack(host, first) {
            self.push_ack(&header, out);
            let mut room =
                if shared && out.coalesces(route.port) { self.profile.flows.train - 1 } else { 0 };
            for flow in self.receiver.due.iter() {
                let state = &self.receiver.flows[flow];
                let same_way = state
                    .arrival
                    .is_some_and(|from| from.port == route.port && from.from.ip() == route.to.ip());
                if room > 0
                    && same_way
                    && shares(state)
                    && let Some((_, header)) = self.take_ack(host, flow)
                {
                    self.push_ack(&header, out);
                    room -= 1;
                }
            }
            out.send(&route);
        }
        if !self.receiver.due.is_empty() {
            host.acking.push_back(self.num);
        }
        true
    }

    /// Called before data goes on `route`. Returns the held ack if it can end that train, whose
    /// `shape` is given if it may take one. Otherwise sends it now, so that the peer still
    /// completes its request before it sees the reply.
    pub(super) fn release_held_ack(
        &mut self,
        host: &mut Host,
        route: &Route,
        shape: Option<&TrainShape>,
        out: &mut impl Outlet,
    ) -> Option<Header> {
        let (flow, _) = self.receiver.held?;
        host.holding.pop_back_if(|(_, qp)| *qp == self.num);
        let (back, header) = self.take_ack(host, flow)?;
        let same_way =
            (back.port, back.to, back.tos >> 2) == (route.port, route.to, route.tos >> 2);
        if same_way
            && out.coalesces(route.port)
            && shape.is_some_and(|shape| shape.has_tail_room(header.packet_len(0)))
        {
            if let Body::Ack(ack) = &header.body {
                self.counters.count_ack_sent(ack);
            }
            return Some(header);
        }
        self.push_ack(&header, out);
        out.send(&back);
        None
    }
}
