//! A queue pair's dealings with its peer, from RTR until the next reset. Each event goes to the
//! [`Intake`] or to the [`Sender`], and ends in [`Connection::settle`].

use std::time::Duration;

use super::attr::{QpState, RtrAttr};
use super::context::{Context, Sign};
use super::counterpart::{Counterpart, GOODBYE};
use super::echoes::{self, Echoes};
use super::intake::{AckTrain, Intake};
use super::liveness::{Activity, Liveness};
use super::lives::PastLives;
use super::queues::FollowUps;
use super::receiver::Receiver;
use super::sender::{Sender, Turn};
use super::watchdog::{Ruling, TICKS_PER_TIMEOUT};
use crate::proto::agenda::{Call, Needs};
use crate::proto::limits::MAX_ECHO_PAYLOAD;
use crate::proto::time::earliest;
use crate::proto::{Arrival, Outlet, PortPair, Time, WcStatus};
use crate::wire::{
    Ack, AckStatus, Backoff, Bits256, Body, Control, ControlKind, Echo, EchoState, FlowId,
    Followers, Header, Meth, Packet, Tag,
};

/// How many copies of a [`GOODBYE`] are sent, each on the next port pair. A lost one is never
/// resent.
const GOODBYES: usize = 2;

#[derive(Debug)]
pub(super) struct Connection {
    intake: Intake,
    sender: Sender,
    liveness: Liveness,
    echoes: Echoes,
    counterpart: Counterpart,
    /// When to look again whether it may send to a silent peer.
    resume_at: Option<Time>,
    /// Whether to ask for a turn although the sender's own state has not changed, as when another
    /// queue pair has made room for it.
    called: bool,
    /// Whether silence never ends it. The watchdog still ticks, because ticks also drive other
    /// checks.
    waits_for_ever: bool,
}

impl Connection {
    pub(super) fn new(cx: &mut Context<'_>, attr: &RtrAttr, past: &PastLives) -> Self {
        let (profile, now, ends) = (cx.profile, cx.host.now, cx.ends);
        let backoff = Backoff::at_least(attr.min_rnr_timer.unwrap_or(profile.rnr.brnr_backoff));
        let freshness = past.freshness(ends.theirs, now);
        Self {
            intake: Intake::new(Receiver::new(
                attr.first_fsn,
                freshness,
                profile.recovery.ack_delay,
                backoff,
            )),
            sender: Sender::new(cx, attr, past.include(ends.theirs)),
            liveness: Liveness::new(
                cx.host,
                ends.ours,
                ends.peer,
                profile.limits.qp_timeout,
                attr.keepalive,
            ),
            echoes: Echoes::new(now, cx.counters.echoes_sent as u16),
            counterpart: Counterpart::new(attr, past.include(ends.theirs)),
            resume_at: None,
            called: false,
            waits_for_ever: false,
        }
    }

    /// Gives the peer `timeout` to answer. Until a round trip is measured, the RTO is kept short
    /// enough for `attempts` tries in that time (10.4).
    pub(super) fn set_timeout(&mut self, timeout: Duration, attempts: u32) {
        self.liveness.set_timeout(timeout);
        self.sender.limit_first_rto(timeout / attempts);
    }

    /// As in InfiniBand, a peer that is not ready gets `timeout` like one that is silent. With
    /// `None`, no peer is ever given up.
    pub(super) fn time_out_as_infiniband(&mut self, timeout: Option<Duration>) {
        self.sender.limit_hold(timeout.unwrap_or(Duration::MAX));
        self.waits_for_ever = timeout.is_none();
    }

    /// Sends the acks that it owes, and records this connection in `past`.
    pub(super) fn close(mut self, cx: &mut Context<'_>, past: &mut PastLives) {
        self.stop(cx);
        self.intake.flush_acks(cx);
        let in_transit = self.sender.rtt().max(cx.profile.recovery.default_rtt);
        past.remember(cx.ends.theirs, self.intake.receiver().clock(), cx.host.now + in_transit);
    }

    fn stop(&mut self, cx: &mut Context<'_>) {
        self.liveness.stop(cx.host);
        self.sender.stop(cx);
        let silence = &mut cx.host.peers[cx.ends.peer].silence;
        silence.leave(cx.ends.ours);
        cx.host.agenda.call(silence.next(), Call::Send);
    }

    pub(super) fn sender(&self) -> &Sender {
        &self.sender
    }

    pub(super) fn is_closed_by_peer(&self) -> bool {
        self.counterpart.has_closed()
    }

    /// When the latest data packet came.
    pub(super) fn heard_data_at(&self) -> Option<Time> {
        self.intake.receiver().latest().map(|(_, at)| at)
    }

    /// Ends an event: does what the tags have left to do, and says what the device is to do next.
    #[inline(always)]
    pub(super) fn settle(&mut self, cx: &mut Context<'_>) -> Needs {
        if let Some(follow_ups) = cx.queues.take_follow_ups() {
            self.do_follow_ups(cx, &follow_ups);
        }
        let data = self.sender.settle(cx) | std::mem::take(&mut self.called);
        let receiver = self.intake.receiver();
        Needs {
            timer: earliest(
                self.sender.deadline(cx),
                earliest(self.liveness.deadline(), self.resume_at),
            ),
            acks: receiver.owes_acks(),
            held_ack: receiver.held().map(|(_, until)| until),
            data,
        }
    }

    #[cold]
    fn do_follow_ups(&mut self, cx: &mut Context<'_>, follow_ups: &FollowUps) {
        for &(request, code) in &follow_ups.late_naks {
            self.intake.send_late_nak(cx, request, code);
        }
        let cancels =
            if cx.queues.state() == QpState::Error { Bits256::EMPTY } else { follow_ups.cancels };
        for tag in cancels.iter() {
            // The way that the refused data came is known to work.
            let route = match self.intake.receiver().latest() {
                Some((arrival, _)) => cx.route_back(&arrival),
                None => {
                    let home = cx.peer().pairs.get(self.sender.home());
                    cx.host.route_to(home.local, home.addr, cx.profile.packets.ack_dscp)
                }
            };
            self.intake.send_cancel(cx, Tag(tag as u8), route);
        }
        if follow_ups.sweep {
            self.sender.sweep(cx);
        }
        if follow_ups.stop {
            self.stop(cx);
        }
    }

    pub(super) fn on_post(&mut self, cx: &mut Context<'_>) {
        self.liveness.watch(cx.host);
    }

    pub(super) fn on_ports_changed(&mut self) {
        self.sender.reconsider();
    }

    pub(super) fn on_call(&mut self, cx: &mut Context<'_>, call: Call) {
        match call {
            Call::Send => self.called = true,
            Call::Ask => self.liveness.take_turn(cx.host),
            Call::Witness => self.ask_on_next_pair(cx, None),
            Call::GiveUp if self.liveness.is_resting() => self.give_up(cx),
            Call::GiveUp => {}
        }
    }

    #[inline]
    pub(super) fn on_packet(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        packet: &Packet<'_>,
    ) {
        let (flow, payload) = (packet.header.flow, packet.payload);
        let sign = match &packet.header.body {
            Body::Data(data) => {
                let stopped = || self.sender.is_stopped_by_hrnr();
                let sign = self.intake.on_data(cx, (arrival, flow), data, payload, stopped);
                if self.liveness.deadline().is_none()
                    && cx.queues.tags().get(data.meth.tag).is_some_and(|it| it.awaits_peer())
                {
                    self.liveness.watch(cx.host);
                }
                sign
            }
            Body::Ack(ack) => self.on_ack(cx, arrival, flow, ack),
            Body::RnrCancel(cancel) => {
                self.sender.on_cancel(cx, cancel);
                Sign::Alive
            }
            Body::Control(control) => self.on_control(cx, arrival, packet, control),
            Body::Undefined(opcode) => {
                self.intake.on_undefined(cx, arrival, flow, Meth::of_reserved(*opcode, payload));
                Sign::Nothing
            }
            Body::Datagram(_) => Sign::Nothing,
        };
        self.liveness.note(sign);
    }

    #[inline]
    fn on_ack(&mut self, cx: &mut Context<'_>, arrival: &Arrival, flow: FlowId, ack: &Ack) -> Sign {
        let sign = self.sender.on_ack(cx, arrival, flow, ack);
        if sign != Sign::Nothing {
            end_silence(cx);
            if matches!(ack.status, AckStatus::Hrnr(_)) {
                self.on_not_ready(cx, flow);
            }
            self.end_if_closed(cx);
        }
        sign
    }

    /// After an HRNR, sends an echo to learn whether the remote queue pair is gone. Where we stand
    /// in for an InfiniBand NIC, we wait for the timeout instead, as it would.
    #[cold]
    fn on_not_ready(&mut self, cx: &mut Context<'_>, flow: FlowId) {
        let was_ready =
            cx.counters.acks_received > cx.counters.hrnr_received || self.heard_data_at().is_some();
        if !cx.queues.terms().infiniband_errors
            && self.counterpart.on_not_ready(was_ready, cx.host.now)
        {
            self.ask(cx, self.sender.pair_of(flow.index()), None);
        }
    }

    /// Ends our side after the peer has closed, once no ack or response can still be on its way.
    #[inline]
    fn end_if_closed(&mut self, cx: &mut Context<'_>) {
        if self.counterpart.ends_us()
            && !self.sender.is_busy()
            && !cx.queues.tags().iter().any(|queues| queues.awaits_peer())
        {
            cx.queues.stop(Some(WcStatus::RemOpErr), &mut cx.host.stores);
        }
    }

    /// Takes some of the packets that followed `leader` in its train, and returns how many.
    pub(super) fn on_run(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        leader: &Header,
        run: Followers<'_>,
    ) -> u16 {
        let Body::Data(data) = &leader.body else { return 0 };
        let taken = self.intake.on_run(cx, (arrival, leader.flow), data, run);
        taken.inspect(|&(_, sign)| self.liveness.note(sign)).map_or(0, |(count, _)| count)
    }

    fn on_control(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) -> Sign {
        match (&control.kind, self.echoes.asked_at(control, cx.host.now)) {
            (ControlKind::EchoRequest(asked), _) if packet.payload.len() <= MAX_ECHO_PAYLOAD => {
                let (pairs, flows) = (Some(&cx.peer().pairs), cx.profile.flows.receive);
                let state =
                    echoes::state_of(cx.queues, pairs, flows, (arrival, &packet.header), asked.tag);
                let response = echoes::echo_response(cx.host, control, asked.tag, state, flows);
                self.echoes.answer(cx, arrival, packet.header.reply(response), packet.payload);
                Sign::Alive
            }
            (ControlKind::EchoResponse(echo), Some(asked)) => {
                self.on_echo(cx, arrival, echo, asked)
            }
            (ControlKind::Other(GOODBYE), _) => {
                tracing::debug!(qp = %cx.ends.ours, "the peer has closed");
                self.counterpart.on_goodbye();
                self.end_if_closed(cx);
                Sign::Nothing
            }
            _ => {
                cx.counters.dropped_control += 1;
                Sign::Nothing
            }
        }
    }

    fn on_echo(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        echo: &Echo,
        asked: Time,
    ) -> Sign {
        end_silence(cx);
        if let Some(pair) = self.sender.on_echo(cx, arrival, echo, cx.host.now - asked) {
            self.ask(cx, pair, None);
        }
        let gone = echo.state == EchoState::UNKNOWN_QP;
        if self.counterpart.on_echo(gone) || gone && self.liveness.is_asking() {
            cx.queues.stop(Some(WcStatus::RemOpErr), &mut cx.host.stores);
        } else if gone || echo.state == EchoState::UNKNOWN_TAG {
            cx.queues.on_counterpart_gone(echo.tag, cx.host.now, &mut cx.host.stores);
        }
        if gone { Sign::Nothing } else { Sign::Alive }
    }

    fn ask(&mut self, cx: &mut Context<'_>, pair: usize, tag: Option<Tag>) {
        let (now, peer) = (cx.host.now, cx.peer_mut());
        if !peer.pairs.is_unproven(pair) && peer.silence.take_echo(now) {
            self.echoes.ask(cx, cx.peer().pairs.get(pair), tag, self.sender.flow_limit());
        }
    }

    fn ask_on_next_pair(&mut self, cx: &mut Context<'_>, tag: Option<Tag>) {
        let (pairs, turn) = (&cx.peer().pairs, cx.counters.echoes_sent as usize);
        let mut in_turn = (turn..turn + pairs.len()).map(|pair| pair % pairs.len());
        if let Some(pair) = in_turn.find(|&pair| !pairs.is_unproven(pair)) {
            self.ask(cx, pair, tag);
        }
    }

    pub(super) fn on_ack_delay(&mut self, cx: &Context<'_>) {
        self.intake.on_ack_delay(cx);
    }

    /// Sends the acks that it owes, and then tells the peer that the queue pair is destroyed.
    pub(super) fn say_goodbye(&mut self, cx: &mut Context<'_>) {
        self.intake.flush_acks(cx);
        let (pairs, ready) = (&cx.peer().pairs, cx.host.ports.ready());
        let usable = (0..pairs.len()).filter(|&pair| pairs.is_usable(pair, ready));
        let count = if self.counterpart.wants_goodbye() { GOODBYES } else { 0 };
        for pair in Vec::from_iter(usable.cycle().take(count).map(|pair| pairs.get(pair))) {
            let route = cx.host.route_to(pair.local, pair.addr, cx.profile.packets.ack_dscp);
            let (timestamp, kind) = (cx.host.now.stamp(), ControlKind::Other(GOODBYE));
            cx.notify(route, FlowId(0), Body::Control(Control { id: 0, timestamp, kind }));
        }
    }

    pub(super) fn start_acks(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut impl Outlet,
    ) -> Option<AckTrain> {
        self.intake.start_acks(cx, out)
    }

    pub(super) fn add_acks(
        &mut self,
        cx: &mut Context<'_>,
        train: &mut AckTrain,
        out: &mut impl Outlet,
    ) {
        self.intake.add_acks(cx, train, out);
    }

    /// Takes a turn, and says whether it sent anything.
    pub(super) fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        turn: &mut Turn,
        out: &mut impl Outlet,
    ) -> bool {
        if !cx.peer().silence.is_on() {
            return self.take_turn(cx, turn, out);
        }
        let (ours, now) = (cx.ends.ours, cx.host.now);
        if let Err(resume_at) = cx.peer_mut().silence.admit(ours, now) {
            self.resume_at = resume_at;
            self.liveness.watch(cx.host);
            return false;
        }
        let sent = self.take_turn(cx, turn, out);
        let silence = &mut cx.host.peers[cx.ends.peer].silence;
        silence.on_turn(ours, if sent { turn.packets() } else { 0 }, now);
        cx.host.agenda.call(silence.next(), Call::Send);
        sent
    }

    #[inline]
    fn take_turn(&mut self, cx: &mut Context<'_>, turn: &mut Turn, out: &mut impl Outlet) -> bool {
        let planned = self.sender.plan(cx, turn);
        if let Some(flow) = planned {
            if cx.profile.rate.probe_rtt && cx.counters.packets_sent == 0 {
                self.ask(cx, self.sender.pair_of(flow), None);
            }
            let route = self.sender.route(cx, flow);
            let piggyback = self.intake.release_held_ack(cx, &route, turn.lone_shape(), out);
            self.sender.send(cx, (flow, route), turn, piggyback, out);
        }
        if planned.is_some() || self.sender.is_waiting() {
            self.liveness.watch(cx.host);
        }
        planned.is_some()
    }

    pub(super) fn on_timer(&mut self, cx: &mut Context<'_>) {
        let timeouts = cx.counters.timeouts;
        let suspended = self.sender.on_timer(cx);
        if cx.counters.timeouts > timeouts {
            suspect_silence(cx);
            if self.counterpart.is_asked() {
                self.ask_on_next_pair(cx, None);
            }
        }
        if self.resume_at.take_if(|at| *at <= cx.host.now).is_some() && cx.peer().silence.is_on() {
            self.called = true;
            self.ask_on_next_pair(cx, None);
        }
        cx.counters.brnr_probes_sent += cx.queues.on_timer(cx.host.now, &mut cx.host.stores);
        suspended.iter().for_each(|pair| self.ask(cx, pair, None));
        if self.liveness.deadline().is_some_and(|tick| tick <= cx.host.now) {
            self.on_tick(cx);
        }
    }

    fn on_tick(&mut self, cx: &mut Context<'_>) {
        self.end_if_closed(cx);
        let (excused, overdue) = self.sender.on_tick(cx);
        self.called |= overdue;
        if excused {
            self.liveness.excuse();
        }
        let (tags, pairs) = (cx.queues.tags(), cx.peer().pairs.len());
        let activity = Activity {
            working: self.sender.is_busy() || tags.iter().any(|queues| queues.awaits_progress()),
            awaits_peer: tags.iter().any(|queues| queues.awaits_peer()),
            failed: cx.queues.state() == QpState::Error,
        };
        match self.liveness.tick(cx.host, activity) {
            Ruling::Wait => {}
            Ruling::Ask(times) => {
                if times > 1 {
                    suspect_silence(cx);
                }
                (0..times as usize * pairs).for_each(|n| self.ask(cx, n % pairs, None))
            }
            Ruling::GiveUp if self.waits_for_ever => self.liveness.start_afresh(cx.host),
            Ruling::GiveUp => {
                if self.liveness.has_left() {
                    let (tags, regions) = (cx.queues.tags_mut().0, &mut cx.host.stores.regions);
                    tags.iter_mut().for_each(|queues| queues.on_peer_left(regions));
                }
                self.give_up(cx);
            }
        }
        // A tag that fails does not say so unasked, and a NAK can be lost. So a tag that has waited
        // a whole tick for the peer sends an echo to ask whether the remote tag still works.
        // Otherwise it would wait for as long as the other tags keep the connection alive.
        let limit = if self.waits_for_ever { u32::MAX } else { TICKS_PER_TIMEOUT };
        let (stuck, unanswered) = cx.queues.tags_mut().0.tick(limit);
        if unanswered && self.liveness.is_asking() {
            return self.give_up(cx);
        }
        for tag in stuck.iter() {
            self.ask_on_next_pair(cx, Some(Tag(tag as u8)));
        }
        cx.queues.review_all(stuck, cx.host.now, &mut cx.host.stores);
    }

    /// Ends a connection whose peer does not answer, for the likeliest reason.
    fn give_up(&self, cx: &mut Context<'_>) {
        let (mtus, mtu) = (&cx.host.ports.mtus, cx.queues.terms().mtu);
        let is_too_narrow = |pair: PortPair| mtus[usize::from(pair.local)] < Some(mtu);
        let status = if self.counterpart.has_closed() && !cx.queues.terms().infiniband_errors {
            WcStatus::RemOpErr
        } else if self.sender.is_busy() && cx.peer().pairs.iter().any(is_too_narrow) {
            WcStatus::LocMtuErr
        } else {
            WcStatus::RetryExcErr
        };
        cx.queues.stop(Some(status), &mut cx.host.stores);
    }
}

fn suspect_silence(cx: &mut Context<'_>) {
    let (now, peer) = (cx.host.now, cx.peer_mut());
    let witness = peer.silence.on_timeout(peer.pairs.heard_at(), now);
    cx.host.agenda.call(witness, Call::Witness);
}

#[inline]
fn end_silence(cx: &mut Context<'_>) {
    let silence = &mut cx.host.peers[cx.ends.peer].silence;
    silence.note_answer(cx.ends.ours);
    if silence.is_on() {
        cx.host.agenda.call(silence.end(cx.host.now), Call::Send);
    }
}
