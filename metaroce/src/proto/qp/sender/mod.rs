//! The outbound half of a connection. It passes each event to its parts, which know nothing of
//! each other: the [`Flows`], their [`Steering`], their [`Congestion`] and their [`LossTimers`].

mod answer;
mod congestion;
mod evaluation;
mod flows;
mod hold;
mod loss;
mod plan;
mod screen;
mod steering;
mod turn;

use std::time::Duration;

use self::answer::Answer;
use self::congestion::Congestion;
use self::evaluation::Evaluation;
use self::flows::Flows;
use self::hold::Hold;
use self::loss::{LossTimers, Outlook};
use self::plan::{Planner, routing};
use self::steering::Steering;
use self::turn::Envelope;
pub(crate) use self::turn::Turn;
use super::attr::RtrAttr;
use super::context::{Context, Sign};
use crate::proto::agenda::Call;
use crate::proto::cc::{Opening, is_adaptive};
use crate::proto::flow::Expiry;
use crate::proto::peer::{Load, Pairs, Seat};
use crate::proto::time::earliest;
use crate::proto::{
    Arrival, FlowStats, Outlet, PairState, PairStats, QpState, QpStats, Route, Time,
};
use crate::wire::{Ack, Bits256, Echo, FlowId, Header, PortSet, RnrCancel, Tag};

/// The ECN field of every data packet: ECT(0) (6.1).
const ECT0: u8 = 0b10;
/// Silence suggests a stalled peer only if this many flows wait. Fewer could all have lost their
/// packets.
const MANY_FLOWS: usize = 4;

fn outlook<'a>(
    cx: &'a Context<'_>,
    flows: &'a Flows,
    steering: &'a Steering,
) -> Outlook<impl Fn() -> bool + use<'a>> {
    let (pairs, ready) = (&cx.peer().pairs, cx.host.ports.ready());
    let all_wait = move || {
        let busy = flows.busy();
        let waiting: Bits256 = busy.iter().map(|flow| steering.path(flow).pair).collect();
        busy.iter().count() >= MANY_FLOWS
            && (0..pairs.len())
                .all(|pair| waiting.get(pair) || pairs.state(pair, ready) != PairState::Up)
    };
    Outlook { now: cx.host.now, tail: !cx.queues.tags().any_in_line(), all_wait }
}

/// When some path to the peer next has room for more packets.
fn opening(cx: &Context<'_>) -> Opening {
    if cx.adapts {
        cx.peer().pairs.opening(cx.host.now, cx.host.ports.ready())
    } else {
        Opening::Now
    }
}

#[derive(Debug)]
pub(super) struct Sender {
    flows: Flows,
    steering: Steering,
    congestion: Congestion,
    timers: LossTimers,
    evaluation: Evaluation,
    hold: Hold,
    /// Its place in the window that the queue pairs to this peer share, if the profile uses one.
    seat: Option<Seat>,
    /// When the pace of a path lets it send again.
    paced_until: Option<Time>,
    sent_at: Time,
    /// Whether anything has happened since this was last asked that may let it send.
    changed: bool,
}

impl Sender {
    /// `reused` says that the queue pair was connected to the same peer before a reset.
    pub(super) fn new(cx: &Context<'_>, attr: &RtrAttr, reused: bool) -> Self {
        let (profile, now) = (&attr.profile, cx.host.now);
        // Hash the two numbers, so that consecutive queue pairs do not all start on one port pair.
        let numbers = u64::from(cx.ends.ours.0) << 32 | u64::from(cx.ends.theirs.0);
        let hash =
            (numbers.rotate_left(17) ^ numbers ^ cx.host.salt).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self {
            flows: Flows::new(attr.first_fsn, reused),
            steering: Steering::new(attr.pairs.len(), hash >> 40, now),
            congestion: Congestion::new(profile.clone(), attr.path_mtu, attr.pairs.len(), now),
            timers: LossTimers::new(profile.clone(), now),
            evaluation: Evaluation::new(profile),
            hold: Hold::default(),
            seat: (profile.rate.per_peer && profile.rate.obey_hints || is_adaptive(profile))
                .then(|| Seat::new(cx.ends.ours)),
            paced_until: None,
            sent_at: now,
            changed: false,
        }
    }

    pub(super) fn limit_first_rto(&mut self, limit: Duration) {
        self.timers.limit_first_rto(limit);
    }

    pub(super) fn limit_hold(&mut self, limit: Duration) {
        self.hold.set_limit(limit);
    }

    /// The pair of flow 0.
    pub(super) fn home(&self) -> usize {
        self.steering.home(0)
    }

    pub(super) fn flow_limit(&self) -> usize {
        self.congestion.windows().flow_limit()
    }

    pub(super) fn rtt(&self) -> Duration {
        self.timers.rtt().smoothed()
    }

    /// Whether any packet is unsettled.
    pub(super) fn is_busy(&self) -> bool {
        !self.flows.busy().is_empty()
    }

    /// Whether it is in line for the shared window.
    pub(super) fn is_waiting(&self) -> bool {
        self.seat.as_ref().is_some_and(Seat::is_waiting)
    }

    /// Whether a request that an HRNR turned away keeps some flow from sending any more.
    pub(super) fn is_stopped_by_hrnr(&self) -> bool {
        let is_full = |flow| self.flows.window(flow).room() == 0;
        self.hold.is_unresolved() && self.flows.busy().iter().any(is_full)
    }

    pub(super) fn deadline(&self, cx: &Context<'_>) -> Option<Time> {
        let waits = earliest(self.hold.deadline(), self.paced_until);
        earliest(earliest(self.timers.deadline(), waits), cx.peer().pairs.probe_at(cx.ends.ours))
    }

    /// Ends an event. Says whether it is worth asking for a turn.
    #[inline]
    pub(super) fn settle(&mut self, cx: &mut Context<'_>) -> bool {
        if !(std::mem::take(&mut self.changed) | cx.queues.take_changed()) {
            return false;
        }
        self.report_load(cx);
        cx.queues.tags().any_in_line() || self.flows.any_repairing()
    }

    /// Brings the shared windows up to date, and calls the next in line if that makes room.
    fn report_load(&mut self, cx: &mut Context<'_>) {
        let Some(seat) = &mut self.seat else { return };
        let peer = &mut cx.host.peers[cx.ends.peer];
        while let Some(flow) = self.flows.next_touched() {
            // Packets that have vanished must not keep the other queue pairs waiting.
            let counts = cx.adapts && !self.timers.has_timed_out_on(flow);
            let packets = if counts { self.flows.window(flow).in_flight() } else { 0 };
            self.steering.recount(flow, packets, &mut peer.pairs);
        }
        let in_flight = self.flows.in_flight();
        let load = Load { in_flight, active: in_flight > 0 || cx.queues.tags().any_in_line() };
        peer.window.report(seat, load, self.timers.has_timed_out());
        let next = peer.window.next_in_line().filter(|&next| next != cx.ends.ours);
        if next.is_some() && opening(cx) != Opening::OnAck {
            cx.host.agenda.call(next, Call::Send);
        }
    }

    /// Looks at every flow again, after a change that concerns them all.
    pub(super) fn reconsider(&mut self) {
        self.flows.touch_all(self.flow_limit());
        self.changed = true;
    }

    /// Takes the frames of failed messages off the flows, which the other tags still need.
    pub(super) fn sweep(&mut self, cx: &mut Context<'_>) {
        let tags = cx.queues.tags_mut().0;
        self.flows.abandon(|_, frame| {
            tags.get_mut(frame.tag).is_none_or(|it| it.drop_if_obsolete(frame))
        });
    }

    /// Called once there is nothing more to send.
    pub(super) fn stop(&mut self, cx: &mut Context<'_>) {
        cx.host.peers[cx.ends.peer].pairs.stop_probing(cx.ends.ours);
        self.hold = Hold::default();
        if let Some(seat) = self.seat.take() {
            let peer = &mut cx.host.peers[cx.ends.peer];
            (0..self.flows.len()).for_each(|flow| self.steering.recount(flow, 0, &mut peer.pairs));
            peer.window.leave(seat);
            cx.host.agenda.call(peer.window.next_in_line(), Call::Send);
        }
    }

    /// Plans a turn, retransmissions before new data (7.2), and returns its flow.
    pub(super) fn plan(&mut self, cx: &mut Context<'_>, turn: &mut Turn) -> Option<usize> {
        let Self { flows, steering, congestion, timers, seat, paced_until, .. } = self;
        let mut planner =
            Planner { flows, steering, congestion, timers, held: self.hold.is_on(), paced_until };
        turn.runs.clear();
        let flow = planner.repair(cx, turn).or_else(|| {
            // Packets that have timed out no longer count against their path, so that other queue
            // pairs can go on. This one must not use that room for new data.
            if cx.adapts && planner.timers.has_timed_out() && !planner.flows.busy().is_empty() {
                cx.host.peers[cx.ends.peer].window.step_out(seat.as_mut()?);
                return None;
            }
            let opening = if cx.queues.tags().any_in_line() { opening(cx) } else { Opening::Now };
            let (window, train) = (&mut cx.host.peers[cx.ends.peer].window, cx.profile.flows.train);
            let most = seat
                .as_mut()
                .map_or(Some(u16::MAX), |seat| window.admit(seat, train, opening == Opening::Now));
            if let Opening::At(at) = opening
                && window.next_in_line() == Some(cx.ends.ours)
            {
                *planner.paced_until = earliest(*planner.paced_until, Some(at));
            }
            let crowd = window.active() > planner.congestion.windows().spread();
            let flow = planner.data(cx, turn, most?, cx.host.now - self.sent_at, crowd);
            if let Some(seat) = seat {
                seat.on_turn(
                    flow.filter(|_| cx.queues.tags().any_in_line()).map(|_| turn.packets()),
                );
            }
            flow
        });
        if flow.is_none() {
            self.report_load(cx);
        }
        flow
    }

    pub(super) fn pair_of(&self, flow: usize) -> usize {
        self.steering.path(flow).pair
    }

    pub(super) fn route(&self, cx: &Context<'_>, flow: usize) -> Route {
        let path = self.steering.path(flow);
        let (ends, tos) =
            (cx.peer().pairs.get(path.pair), cx.profile.packets.data_dscp << 2 | ECT0);
        cx.host.pins.apply(Route { port: ends.local, entropy: path.entropy, to: ends.addr, tos })
    }

    /// Sends the turn that was planned for `flow`, with the `piggyback` ack at its end.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        (flow, route): (usize, Route),
        turn: &Turn,
        piggyback: Option<Header>,
        out: &mut impl Outlet,
    ) {
        let (window, now, packets) = (self.flows.window(flow), cx.host.now, turn.packets());
        let envelope = Envelope {
            flow: FlowId(flow as u16),
            route,
            una: window.una(),
            last: window.next() - 1,
            desired_gbps: if self.congestion.fits(cx.queues.tags().backlog()) {
                0
            } else {
                self.congestion.desired_gbps(self.rtt(), cx.host.ports.total_gbps())
            },
        };
        let (bytes, pair) = (turn.emit(cx, envelope, piggyback, out), self.pair_of(flow));
        tracing::trace!(qp = %cx.ends.ours, flow, pair, packets, "sent a turn");
        self.steering.count_sent(flow, bytes);
        if cx.adapts {
            cx.peer_mut().pairs.change_window(pair, |window| window.on_send(packets, now));
        }
        self.follow_pair(cx, flow);
        cx.host.peers[cx.ends.peer]
            .pairs
            .keep_probing(cx.ends.ours, now + cx.profile.failover.probe_interval);
        self.timers.on_send(flow, now, !self.is_busy(), !cx.queues.tags().any_in_line());
        self.sent_at = now;
        self.touch(cx, flow);
    }

    /// Takes note of a change to `flow`.
    fn touch(&mut self, cx: &Context<'_>, flow: usize) {
        self.flows.touch(flow);
        self.changed = true;
        self.watch(cx, flow);
    }

    fn follow_pair(&mut self, cx: &Context<'_>, flow: usize) {
        let rtt = cx.peer().pairs.window(self.pair_of(flow)).rtt();
        self.timers.follow_pair(flow, rtt.filter(|_| cx.adapts));
    }

    fn watch(&mut self, cx: &Context<'_>, flow: usize) {
        if self.flows.window(flow).in_flight() > 0 {
            self.timers.watch(flow, &outlook(cx, &self.flows, &self.steering));
        }
    }

    pub(super) fn on_ack(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        id: FlowId,
        ack: &Ack,
    ) -> Sign {
        let (flow, now) = (id.index(), cx.host.now);
        let Some(echoed) = screen::screen(cx, &self.flows, &self.timers, flow, ack) else {
            return Sign::Nothing;
        };
        cx.counters.count_ack_received(ack);
        self.timers.on_heard(&outlook(cx, &self.flows, &self.steering));
        cx.host.peers[cx.ends.peer].pairs.acked(arrival);
        cx.host.peers[cx.ends.peer].pairs.update_remote(
            ack.active_ports,
            now,
            cx.profile.failover.debounce,
        );
        let Self { flows, steering, congestion, timers, hold, .. } = self;
        let sign = Answer { flows, steering, congestion, timers, hold }.apply(cx, id, ack, echoed);
        // The RTT is sampled after the ack is applied, so that the sample does not move the cap
        // that its own flow is held to (6.3.3).
        cx.counters.rtt.record(now - echoed);
        let waits = self.flows.window(flow).in_flight() > 0;
        if waits {
            self.follow_pair(cx, flow);
        }
        self.timers.on_sample(flow, now - echoed, now, waits);
        if self.congestion.needs_new_least_rtt(now, self.rtt()) {
            self.timers.forget_least_rtt();
        }
        if ack.status.is_cumulative() && self.needs_hint(cx, ack.rate_gbps) {
            self.apply_hint(cx, ack.rate_gbps);
        }
        self.evaluation.run_if_due(cx, &self.flows, &self.timers, &mut self.congestion);
        self.touch(cx, flow);
        sign
    }

    /// Whether a hint could change anything. This saves work in a ping-pong: with one packet in
    /// flight to the peer and none waiting, the same hint again makes no difference.
    fn needs_hint(&self, cx: &Context<'_>, gbps: u16) -> bool {
        let is_alone = self.flows.in_flight() == 1 && cx.peer().window.active() == 1;
        !is_alone
            || gbps != self.congestion.target_gbps()
            || gbps == 0
            || cx.queues.tags().any_in_line()
    }

    /// Sets QWND_max from a rate hint, or from the last one if this is zero (6.3.2).
    fn apply_hint(&mut self, cx: &mut Context<'_>, gbps: u16) {
        self.congestion.on_hint(gbps);
        let Some(rtt) = self.timers.measured() else { return };
        let (link, congestion) = (cx.host.ports.total_gbps(), &self.congestion);
        let pooled = self.seat.as_ref().map_or(0, |seat| {
            let hint = (congestion.target_gbps(), rtt.least());
            let window_for = |gbps: u32, rtt| match cx.profile.rate.obey_hints {
                true => congestion.window_for(gbps.min(link), rtt),
                false => u32::MAX,
            };
            cx.host.peers[cx.ends.peer].window.on_hint(seat, hint, cx.host.receive_gbps, window_for)
        });
        self.congestion.cap(&rtt, link, pooled.min(cx.profile.congestion.initial_window));
        if cx.adapts {
            self.congestion.follow_paths(
                cx.peer().pairs.total_window(),
                cx.host.now,
                rtt.smoothed(),
            );
        }
    }

    /// Takes an RNR-Cancel (4.10.1).
    pub(super) fn on_cancel(&mut self, cx: &mut Context<'_>, cancel: &RnrCancel) {
        let ends_hrnr = self.hold.is_on() && cancel.tag == Tag(0);
        let sends = cx.queues.state() == QpState::Rts;
        let queues = cx.queues.tags_mut().0.get_mut(cancel.tag).filter(|_| sends);
        let ends_brnr = queues.is_some_and(|queues| queues.sq.on_cancel(cancel.posted_csn));
        if ends_hrnr {
            self.hold.lift();
            self.reconsider();
        }
        if ends_hrnr || ends_brnr {
            cx.counters.rnr_cancels_applied += 1;
            self.apply_hint(cx, cancel.rate_gbps);
        } else {
            cx.counters.rnr_cancels_dropped += 1;
        }
        cx.queues.review(cancel.tag, cx.host.now, &mut cx.host.stores);
    }

    /// Takes the answer to an echo. Returns its pair if that needs another to prove itself.
    pub(super) fn on_echo(
        &mut self,
        cx: &mut Context<'_>,
        arrival: &Arrival,
        echo: &Echo,
        rtt: Duration,
    ) -> Option<usize> {
        self.congestion.on_echo(rtt);
        // If this brings a pair back, those in line can use its window.
        self.changed |= cx.adapts;
        let pairs = &mut cx.host.peers[cx.ends.peer].pairs;
        pairs.update_remote(echo.active_ports, cx.host.now, cx.profile.failover.debounce);
        pairs.echoed(arrival)
    }

    /// Acts on what is overdue, and returns the port pairs to send an echo on.
    pub(super) fn on_timer(&mut self, cx: &mut Context<'_>) -> Bits256 {
        let (now, rules) = (cx.host.now, cx.profile);
        if self.hold.expire(now) {
            self.reconsider();
        }
        self.changed |= self.paced_until.take_if(|at| *at <= now).is_some();
        self.timers.unwatch_all();
        for flow in self.flows.busy().iter() {
            if self.flows.window(flow).in_flight() == 0 {
                continue;
            }
            let Some(expiry) = self.timers.expire(flow, &outlook(cx, &self.flows, &self.steering))
            else {
                self.watch(cx, flow);
                continue;
            };
            tracing::trace!(qp = %cx.ends.ours, flow, ?expiry, "an ack is overdue");
            if let Expiry::Timeout(in_a_row) = expiry {
                cx.counters.timeouts += 1;
                self.flows.window_mut(flow).time_out(now, rules.recovery.rto_burst);
                let (since, adapts, routing) =
                    (self.timers.silent_since(flow), cx.adapts, &mut routing(cx));
                if adapts && self.steering.leave_dead_pair(flow, since, now, routing)
                    || self.steering.on_timeout(
                        flow,
                        (in_a_row, since),
                        &rules.failover,
                        now,
                        routing,
                    )
                {
                    self.reconsider();
                }
            } else {
                self.flows.window_mut(flow).probe();
            }
            self.touch(cx, flow);
        }
        let active = now - self.sent_at <= rules.failover.probe_interval || self.is_busy();
        cx.host.peers[cx.ends.peer].pairs.due_for_probe(cx.ends.ours, now, &rules.failover, active)
    }

    /// Called on each tick of the watchdog. Says whether waiting has been as good as progress, and
    /// whether a response has waited so long for the shared window that it needs a turn.
    pub(super) fn on_tick(&mut self, cx: &Context<'_>) -> (bool, bool) {
        let responds = || cx.queues.tags().iter().any(|queues| queues.responses() > 0);
        let window = &cx.host.peers[cx.ends.peer].window;
        let (moves, overdue) =
            self.seat.as_mut().map(|seat| window.tick(seat, responds)).unwrap_or_default();
        // While an HRNR holds transmission, its own limit applies instead (10.4).
        (self.hold.is_on() || moves && !self.is_busy(), overdue)
    }

    pub(super) fn describe(&self, pairs: &Pairs, ready: PortSet, stats: &mut QpStats) {
        let (windows, rtt) = (self.congestion.windows(), self.timers.measured());
        (stats.fast_start, stats.target_gbps) =
            (self.congestion.in_fast_start(), self.congestion.target_gbps());
        (stats.qwnd, stats.qwnd_max) = (windows.qwnd(), windows.cap());
        (stats.srtt, stats.min_rtt) = rtt.map(|rtt| (rtt.smoothed(), rtt.least())).unzip();
        stats.pairs.extend(pairs.iter().enumerate().map(|(index, pair)| PairStats {
            pair,
            state: pairs.state(index, ready),
            bytes_sent: self.steering.bytes_sent(index),
        }));
        stats.flows.extend((0..self.flows.len()).map(|flow| FlowStats {
            id: FlowId(flow as u16),
            pair: self.pair_of(flow),
            entropy: self.steering.path(flow).entropy,
            fwnd: self.congestion.fwnd(flow),
            in_flight: self.flows.window(flow).outstanding(),
            srtt: self.timers.measured_on(flow).map(|rtt| rtt.smoothed()),
            tally: self.flows.tally(flow),
        }));
    }
}
