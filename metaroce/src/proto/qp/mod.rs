//! A queue pair: its [`Queues`], and from RTR on a [`Connection`] that carries them.
//!
//! [`Qp`] only passes each event on, and then tells the agenda what has changed.

mod attr;
mod connection;
mod context;
mod counterpart;
mod echoes;
mod intake;
mod liveness;
mod lives;
mod queues;
mod receiver;
mod sender;
mod watchdog;

use std::sync::Arc;

pub(crate) use attr::check_pairs;
pub use attr::{Psn, QpState, RtrAttr, RtsAttr, TagAttr, Transition};
pub(crate) use echoes::echo_response;
pub(crate) use intake::{AckTrain, nak};
pub(crate) use sender::Turn;

use self::connection::Connection;
use self::context::{Context, Ends};
use self::lives::PastLives;
use self::queues::Queues;
use super::agenda::{Call, Needs, Ticket};
use super::cc::is_adaptive;
use super::host::Host;
use super::peer::PeerId;
use super::time::earliest;
use super::{
    Arrival, Controller, Counters, Error, Outlet, PdId, PostError, QpStats, RecvWr, SendWr, Time,
};
use crate::profile::Profile;
use crate::wire::{Body, EchoState, Followers, Header, Packet, QpNum, Tag};

/// However busy its peer, a destroyed queue pair lingers for at most this many times the profile's
/// `linger`.
const MAX_LINGERS: u32 = 8;

#[derive(Debug)]
pub(crate) struct Qp {
    ends: Ends,
    profile: Arc<Profile>,
    /// Whether the profile [`is_adaptive`], which every packet asks.
    adaptive: bool,
    queues: Queues,
    connection: Option<Connection>,
    past: PastLives,
    /// The application's controller, which outlives a reset.
    controller: Option<Box<dyn Controller>>,
    counters: Counters,
    ticket: Ticket,
    /// Once it is destroyed: the latest time until which it answers retransmissions.
    gone_by: Option<Time>,
}

impl Qp {
    pub(crate) fn new(num: QpNum, pd: PdId, profile: Arc<Profile>) -> Self {
        Self {
            ends: Ends { ours: num, ..Ends::default() },
            adaptive: is_adaptive(&profile),
            profile,
            queues: Queues::new(num, pd),
            connection: None,
            past: PastLives::default(),
            controller: None,
            counters: Counters::default(),
            ticket: Ticket::default(),
            gone_by: None,
        }
    }

    /// The peer's queue pair, from RTR until the next reset.
    pub(crate) fn peer(&self) -> Option<QpNum> {
        self.connection.is_some().then_some(self.ends.theirs)
    }

    /// The peer's device, while there is a [`peer`](Self::peer).
    pub(crate) fn peer_id(&self) -> PeerId {
        self.ends.peer
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.profile
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.queues
    }

    /// The queues, for a change that does not concern the connection.
    pub(crate) fn queues_mut(&mut self) -> &mut Queues {
        &mut self.queues
    }

    pub(crate) fn swap_controller(
        &mut self,
        new: Option<Box<dyn Controller>>,
    ) -> Option<Box<dyn Controller>> {
        std::mem::replace(&mut self.controller, new)
    }

    /// Whether it is destroyed and only lingers.
    pub(crate) fn is_destroyed(&self) -> bool {
        self.gone_by.is_some()
    }

    /// Until when a destroyed queue pair answers: a while after the last packet that it took.
    pub(crate) fn lingers_until(&self) -> Option<Time> {
        let latest = self.gone_by?;
        let heard = self.connection.as_ref().and_then(Connection::heard_data_at);
        Some(heard.map_or(Time::ZERO, |at| at + self.profile.limits.linger).min(latest))
    }

    #[inline]
    fn split<'a>(
        &'a mut self,
        host: &'a mut Host,
    ) -> (Context<'a>, &'a mut Option<Connection>, &'a mut PastLives) {
        let Self { queues, counters, controller, profile, ends, .. } = self;
        let adapts = self.adaptive && controller.is_none();
        let cx = Context { host, queues, counters, controller, profile, ends: *ends, adapts };
        (cx, &mut self.connection, &mut self.past)
    }

    /// Gives `event` to the connection, if there is one, and brings the agenda up to date.
    #[inline]
    fn handle<T: Default>(
        &mut self,
        host: &mut Host,
        event: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> T {
        let (mut cx, connection, _) = self.split(host);
        let (outcome, mut needs) = match connection {
            Some(connection) => (event(connection, &mut cx), connection.settle(&mut cx)),
            None => {
                cx.queues.take_follow_ups();
                (T::default(), Needs::default())
            }
        };
        needs.timer = earliest(needs.timer, earliest(self.queues.deadline(), self.lingers_until()));
        host.agenda.update(self.ends.ours, &mut self.ticket, needs);
        outcome
    }

    /// Brings the agenda up to date after a change to the queues alone.
    fn settle(&mut self, host: &mut Host) {
        self.handle(host, |_, _| {});
    }

    pub(crate) fn modify(&mut self, host: &mut Host, transition: Transition) -> Result<(), Error> {
        match transition {
            Transition::Init(access) => self.queues.enter_init(access)?,
            Transition::Rtr(attr) => {
                self.queues.enter_rtr(&attr, host.ports.count())?;
                (self.ends.theirs, self.ends.their_port) =
                    (attr.dest_qp_num, attr.pairs[0].addr.port());
                self.ends.peer = host.join_peer(&attr);
                (self.profile, self.adaptive) = (attr.profile.clone(), is_adaptive(&attr.profile));
                let (mut cx, connection, past) = self.split(host);
                *connection = Some(Connection::new(&mut cx, &attr, past));
            }
            Transition::Rts(attr) => {
                let timeout = attr.total_timeout(&self.profile);
                self.queues.enter_rts(&attr, timeout)?;
                if let Some((connection, timeout)) = self.connection.as_mut().zip(timeout) {
                    connection.set_timeout(timeout, attr.attempts());
                }
                if let Some(connection) = &mut self.connection
                    && self.queues.terms().infiniband_errors
                {
                    connection.time_out_as_infiniband(attr.all_attempts());
                }
            }
            Transition::Error => self.queues.stop(None, &mut host.stores),
            Transition::Reset => {
                self.disconnect(host);
                self.queues.reset(&mut host.stores);
            }
        }
        self.settle(host);
        Ok(())
    }

    fn disconnect(&mut self, host: &mut Host) {
        let (mut cx, connection, past) = self.split(host);
        if let Some(connection) = connection.take() {
            connection.close(&mut cx, past);
            host.leave_peer(self.ends.peer);
        }
    }

    /// Destroys one tag, and with the last the queue pair, which lingers so that a peer whose
    /// last ack was lost is answered when it asks again.
    pub(crate) fn destroy_tag(&mut self, host: &mut Host, tag: Tag) {
        self.queues.destroy_tag(tag, host.now, &mut host.stores);
        self.settle(host);
        if self.queues.live_tags().next().is_none() {
            self.queues.stop(None, &mut host.stores);
            self.settle(host);
            self.gone_by = Some(host.now + MAX_LINGERS * self.profile.limits.linger);
            self.handle(host, Connection::say_goodbye);
        }
    }

    /// Ends the lingering, and returns what the queue pair counted.
    pub(crate) fn retire(mut self: Box<Self>, host: &mut Host) -> Counters {
        self.disconnect(host);
        host.agenda.forget(self.ends.ours);
        self.counters
    }

    #[inline]
    pub(crate) fn post_send(
        &mut self,
        host: &mut Host,
        tag: Tag,
        wr: SendWr,
    ) -> Result<(), PostError<SendWr>> {
        self.queues.post_send(tag, wr, host.now, &mut host.stores)?;
        self.handle(host, Connection::on_post);
        Ok(())
    }

    pub(crate) fn post_recv(
        &mut self,
        host: &mut Host,
        tag: Tag,
        wr: RecvWr,
    ) -> Result<(), PostError<RecvWr>> {
        if self.queues.post_recv(tag, wr, &mut host.stores)? {
            self.on_tag_ready(host, tag);
        }
        Ok(())
    }

    /// The receive or the leased range that `tag` lacked is there now, so its peer gets an
    /// RNR-Cancel.
    pub(crate) fn on_tag_ready(&mut self, host: &mut Host, tag: Tag) {
        self.queues.owe_cancel(tag);
        self.settle(host);
    }

    pub(crate) fn on_cq_overflow(&mut self, host: &mut Host, tag: Tag) {
        self.queues.on_cq_overflow(
            tag,
            self.profile.limits.fail_on_cq_overflow,
            host.now,
            &mut host.stores,
        );
        self.settle(host);
    }

    pub(crate) fn on_ports_changed(&mut self, host: &mut Host) {
        self.handle(host, |connection, _| connection.on_ports_changed());
    }

    pub(crate) fn on_call(&mut self, host: &mut Host, call: Call) {
        self.handle(host, |connection, cx| connection.on_call(cx, call));
    }

    /// Takes a packet from the peer.
    #[inline]
    pub(crate) fn on_packet(&mut self, host: &mut Host, arrival: &Arrival, packet: &Packet<'_>) {
        self.handle(host, |connection, cx| connection.on_packet(cx, arrival, packet));
    }

    /// Takes some of the packets that followed `leader` in its train, and returns how many.
    pub(crate) fn on_run(
        &mut self,
        host: &mut Host,
        arrival: &Arrival,
        leader: &Header,
        run: Followers<'_>,
    ) -> u16 {
        self.handle(host, |connection, cx| connection.on_run(cx, arrival, leader, run))
    }

    /// Counts a packet that is not from a connected peer. Returns our state, if it is to be
    /// answered (5.2.3, 5.2.4).
    pub(crate) fn on_stranger(&mut self, header: &Header) -> Option<QpState> {
        if self.connection.is_some() {
            self.counters.dropped_source_qp_mismatch += 1;
            return None;
        }
        self.counters.dropped_qp_not_ready += 1;
        if matches!(header.body, Body::Data(_)) {
            self.queues.on_not_ready();
        }
        Some(self.queues.state())
    }

    /// What it says to an echo `request` about `tag` from anyone but its peer.
    pub(crate) fn echo_state(
        &self,
        host: &Host,
        arrival: &Arrival,
        request: &Header,
        tag: Tag,
    ) -> EchoState {
        if self.past.include(request.src_qp) {
            return EchoState::UNKNOWN_QP;
        }
        let pairs = self.connection.as_ref().map(|_| &host.peers[self.ends.peer].pairs);
        echoes::state_of(&self.queues, pairs, self.profile.flows.receive, (arrival, request), tag)
    }

    pub(crate) fn on_timer(&mut self, host: &mut Host) {
        self.ticket.timer_fired();
        self.handle(host, Connection::on_timer);
    }

    pub(crate) fn on_ack_delay(&mut self, host: &mut Host) {
        self.handle(host, |connection, cx| connection.on_ack_delay(cx));
    }

    /// Starts a train with the acks that it owes, if any: `in_turn`, or ahead of its data.
    pub(crate) fn start_acks(
        &mut self,
        host: &mut Host,
        in_turn: bool,
        out: &mut impl Outlet,
    ) -> Option<AckTrain> {
        if in_turn {
            self.ticket.acks_served();
        }
        self.handle(host, |connection, cx| connection.start_acks(cx, out))
    }

    /// Adds to another queue pair's `train` the acks that can share it.
    pub(crate) fn add_acks(
        &mut self,
        host: &mut Host,
        train: &mut AckTrain,
        out: &mut impl Outlet,
    ) {
        self.handle(host, |connection, cx| connection.add_acks(cx, train, out));
    }

    /// Takes a turn, and says whether it sent anything.
    pub(crate) fn transmit(
        &mut self,
        host: &mut Host,
        turn: &mut Turn,
        out: &mut impl Outlet,
    ) -> bool {
        self.ticket.data_served();
        let sent = self.handle(host, |connection, cx| connection.transmit(cx, turn, out));
        host.agenda.end_turn(self.ends.ours, if sent { self.profile.flows.turns } else { 0 });
        sent
    }

    pub(crate) fn stats(&self, host: &Host) -> QpStats {
        let (failed, rules) =
            (self.queues.tags().iter().filter(|it| it.failed), &self.profile.congestion);
        let mut stats = QpStats {
            state: self.queues.state(),
            dest_qp_num: self.peer(),
            peer_closed: self.connection.as_ref().is_some_and(Connection::is_closed_by_peer),
            mtu: self.queues.terms().mtu,
            failed_tags: failed.map(|queues| queues.tag()).collect(),
            counters: self.counters.clone(),
            fast_start: true,
            qwnd: 0,
            qwnd_max: rules.initial_window.max(rules.qwnd_min),
            target_gbps: 0,
            srtt: None,
            min_rtt: None,
            flows: Vec::new(),
            pairs: Vec::new(),
        };
        if let Some(connection) = &self.connection {
            connection.sender().describe(
                &host.peers[self.ends.peer].pairs,
                host.ports.ready(),
                &mut stats,
            );
        }
        stats
    }
}
