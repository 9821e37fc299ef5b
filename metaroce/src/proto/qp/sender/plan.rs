//! Deciding which flow sends next, and which packets (7.2).

use super::congestion::Congestion;
use super::flows::Flows;
use super::loss::LossTimers;
use super::steering::{Routing, Steering};
use super::turn::{Planned, Turn};
use crate::proto::cc::Opening;
use crate::proto::flow::Cause;
use crate::proto::io::TrainShape;
use crate::proto::qp::context::Context;
use crate::proto::time::earliest;
use crate::proto::{Tally, Time};
use crate::wire::{Bits256, FlowId};

/// No window is moved to fill the trains of a flow whose round trip is this many times the average.
const SLOW_PATH: f64 = 2.0;

pub(super) fn routing<'a>(cx: &'a mut Context<'_>) -> Routing<'a> {
    Routing {
        pairs: &mut cx.host.peers[cx.ends.peer].pairs,
        ports: &mut cx.host.ports,
        counters: cx.counters,
    }
}

pub(super) fn end_fast_start(congestion: &mut Congestion, flows: &mut Flows) {
    if congestion.end_fast_start() {
        tracing::trace!(qwnd = congestion.windows().qwnd(), "fast start ends");
        flows.touch_all(congestion.windows().flow_limit());
    }
}

/// The most new packets that `pair` takes now.
fn path_quota(cx: &Context<'_>, pair: usize) -> u16 {
    let window = cx.peer().pairs.window(pair);
    match window.opening(cx.host.now) {
        _ if !cx.adapts => u16::MAX,
        Opening::Now => window.quota(cx.host.now),
        _ => 0,
    }
}

/// The sender's parts, borrowed for as long as it takes to plan one turn.
pub(super) struct Planner<'a> {
    pub flows: &'a mut Flows,
    pub steering: &'a mut Steering,
    pub congestion: &'a mut Congestion,
    pub timers: &'a mut LossTimers,
    /// Whether an HRNR holds all requests.
    pub held: bool,
    /// When to plan again, because a path's pace holds something back.
    pub paced_until: &'a mut Option<Time>,
}

impl Planner<'_> {
    /// Plans one train of retransmissions, and returns its flow.
    pub(super) fn repair(&mut self, cx: &mut Context<'_>, turn: &mut Turn) -> Option<usize> {
        if !self.flows.any_repairing() {
            return None;
        }
        let mut gated = Bits256::EMPTY;
        while let Some(flow) = self.flows.next_repairing() {
            if !self.steering.steer_repair(flow, &mut routing(cx)) {
                continue;
            }
            let (held, now, mut loss_runs) = (self.held, cx.host.now, 0);
            let pair = self.steering.path(flow).pair;
            let quota = self.repair_quota(cx, flow).min(cx.profile.flows.train);
            gated.set(flow, quota == 0);
            turn.shape = TrainShape::new(quota);
            while let Some((fsn, frame, cause)) = (self.flows.window_mut(flow))
                .next_repair(self.congestion.fwnd(flow), |frame| !held || !frame.is_request())
                && let Some(what) = cx.queues.tags().describe(frame, cx.queues.terms())
                && let mut planned = Planned::new(frame, what, cx.queues.terms().mtu)
                && turn.shape.admit(planned.packet_len(), 1) > 0
            {
                tracing::trace!(qp = %cx.ends.ours, flow, fsn = fsn.0, ?cause, "retransmitting");
                let meth = &mut planned.data.meth;
                (meth.fsn, meth.ack_request, meth.retransmission, meth.timeout) =
                    (fsn, true, true, cause == Cause::Timeout);
                let continues_run =
                    turn.runs.last().is_some_and(|last| last.data.meth.fsn + 1 == fsn);
                loss_runs += u32::from(cause == Cause::Gap && !continues_run);
                turn.runs.push(planned);
                let sent_at = self.flows.window_mut(flow).resent(fsn, cause, now);
                if cx.adapts {
                    cx.peer_mut().pairs.change_window(pair, |window| match cause {
                        Cause::Gap => window.on_loss(sent_at, now),
                        Cause::Probe | Cause::Timeout => window.on_silence(sent_at, now),
                        Cause::NotReady => {}
                    });
                }
                self.count_repair(cx, flow, cause);
            }
            if !turn.runs.is_empty() {
                let ready = cx.host.ports.ready();
                cx.peer_mut().pairs.count_lost(pair, loss_runs, now, ready);
                self.flows.defer_repairs(gated);
                return Some(flow);
            }
        }
        self.flows.defer_repairs(gated);
        None
    }

    /// How many retransmissions the path of `flow` takes now. Those beyond the quota wait for an
    /// ack. So unless the path is pausing, one is always allowed if no ack is to come, or if it is
    /// an eager probe.
    fn repair_quota(&mut self, cx: &Context<'_>, flow: usize) -> u16 {
        if !cx.adapts {
            return u16::MAX;
        }
        let (pair, ours) = (self.steering.path(flow).pair, self.flows.in_flight());
        if let Some(until) = cx.peer().pairs.window(pair).pause(cx.host.now) {
            *self.paced_until = earliest(*self.paced_until, Some(until));
            return 0;
        }
        // What has timed out is not in the path's own count.
        let uncounted =
            if self.timers.has_timed_out() { ours / cx.peer().pairs.len() as u32 } else { 0 };
        let least = u16::from(ours == 0 || self.timers.is_probing(flow));
        // After a timeout, send single packets. A host's queue takes a train whole or not at all,
        // and other senders may never leave room for a whole one.
        let most = if self.timers.has_timed_out_on(flow) { 1 } else { u16::MAX };
        cx.peer().pairs.window(pair).repair_quota(uncounted).clamp(least, most)
    }

    /// Counts a retransmission. The window pays for a loss here, when it is repaired, so that a
    /// timeout that proves false costs only what was sent again.
    fn count_repair(&mut self, cx: &mut Context<'_>, flow: usize, cause: Cause) {
        let (now, timed_out) = (cx.host.now, u64::from(cause == Cause::Timeout));
        self.flows.count(flow, Tally { retransmitted: 1, timed_out, ..Tally::default() });
        cx.counters.retransmits += 1;
        match cause {
            Cause::Gap => {
                cx.counters.retransmits_by_sack += 1;
                self.timers.on_loss(now);
                let (rtt, windows) = (self.timers.rtt().smoothed(), self.congestion.windows());
                self.steering.on_congestion(now, rtt, || windows.smallest());
            }
            Cause::Timeout => cx.counters.retransmits_by_timeout += 1,
            Cause::Probe => return cx.counters.retransmits_eager += 1,
            Cause::NotReady => return,
        }
        end_fast_start(self.congestion, self.flows);
        self.congestion.on_loss(
            FlowId(flow as u16),
            (cause == Cause::Gap).then_some(now),
            cx.counters,
        );
    }

    /// Plans a turn of new data, of `most` packets at most, and returns its flow. The queue pair
    /// last sent data `idle` ago, and may be one of a `crowd` that is busy with the same peer.
    pub(super) fn data(
        &mut self,
        cx: &mut Context<'_>,
        turn: &mut Turn,
        most: u16,
        idle: std::time::Duration,
        crowd: bool,
    ) -> Option<usize> {
        let ((tags, terms), now) = (cx.queues.tags_mut(), cx.host.now);
        let run = tags.peek(terms, !self.held)?;
        let (mut planned, mut alike) = (Planned::new(run.first, run.what, terms.mtu), run.packets);
        if self.flows.busy().is_empty() {
            self.congestion.on_first_packet(now, idle);
        }
        if cx.adapts {
            self.congestion.resume_fast_start(cx.queues.tags().backlog(), now);
        }
        let full_train = TrainShape::capacity(planned.packet_len());
        let choice = self.fast_start_flow(cx, crowd).or_else(|| self.open_flow(cx, full_train));
        let Some((flow, quota)) = choice else {
            self.congestion.on_blocked(now);
            return None;
        };
        if self.congestion.in_fast_start() && self.congestion.fwnd(flow) == 0 {
            (planned.data.meth.ack_request, alike) = (true, 1);
        }
        let mut quota = quota.min(cx.profile.flows.train).min(most);
        let ((tags, terms), window) = (cx.queues.tags_mut(), self.flows.window_mut(flow));
        turn.shape = TrainShape::new(quota);
        loop {
            planned.count = turn.shape.admit(planned.packet_len(), alike);
            if planned.count == 0 {
                // The train is full. Start another only if the rest of the quota fills it, or
                // empties the backlog.
                let full_train = TrainShape::capacity(planned.packet_len());
                if quota < full_train && u64::from(quota) < tags.backlog() {
                    break;
                }
                (turn.shape, planned.starts_train) = (TrainShape::new(quota), true);
                continue;
            }
            tags.take(planned.frame, planned.count, now);
            planned.data.meth.fsn = window.next();
            window.push((0..planned.count).map(|later| planned.frame.later(later)), now);
            quota -= planned.count;
            turn.runs.push(planned);
            if tags.is_drained() {
                break;
            }
            let Some(run) = tags.peek(terms, !self.held) else { break };
            (planned, alike) = (Planned::new(run.first, run.what, terms.mtu), run.packets);
        }
        if cx.profile.limits.wqe_timeout.is_some() {
            turn.runs
                .iter()
                .for_each(|run| cx.queues.review(run.frame.tag, now, &mut cx.host.stores));
        }
        cx.queues.tags_mut().0.end_turn();
        self.congestion.on_new_data(flow, turn.packets());
        if self.congestion.fwnd(flow) < cx.profile.recovery.small_window {
            turn.runs.iter_mut().for_each(|planned| planned.data.meth.ack_request = true);
        }
        Some(flow)
    }

    fn open_through(&mut self, cx: &mut Context<'_>, flow: usize) {
        if self.flows.len() <= flow {
            self.flows.open_through(flow);
            self.timers.open_through(flow);
            self.steering.open_through(flow, &mut routing(cx));
        }
    }

    /// Says whether `flow` has a path for new data.
    fn steer(&mut self, cx: &mut Context<'_>, flow: usize) -> bool {
        let empty = self.flows.window(flow).is_empty();
        if empty && self.steering.is_searching(flow) {
            self.timers.forget_path(flow);
        }
        self.steering.steer_data(flow, empty, &mut routing(cx))
    }

    /// The flow that fast start fills next and how many packets it may take, while it lasts.
    fn fast_start_flow(&mut self, cx: &mut Context<'_>, crowd: bool) -> Option<(usize, u16)> {
        if !self.congestion.in_fast_start() {
            return None;
        }
        // It lasts a round trip, which an earlier queue pair may have measured on the path.
        let of_path = || cx.peer().pairs.window(self.steering.home(0)).rtt();
        let rtt = self.timers.measured().or_else(of_path).unwrap_or(self.timers.rtt()).smoothed();
        if let Some((flow, quota)) = self.congestion.fast_start_flow(cx.host.now, rtt, crowd) {
            self.open_through(cx, flow);
            let room = self.flows.window(flow).room();
            if room > 0
                && self.steer(cx, flow)
                && let most @ 1.. = path_quota(cx, self.steering.path(flow).pair)
            {
                return Some((flow, quota.min(room).min(most)));
            }
        }
        end_fast_start(self.congestion, self.flows);
        None
    }

    /// The next flow in turn that has window for a train worth sending, and how much it has.
    ///
    /// While there is window to spare, the sender's own core is the bottleneck, and only a full
    /// train is worth sending.
    fn open_flow(&mut self, cx: &mut Context<'_>, full_train: u16) -> Option<(usize, u16)> {
        let (grown, activated) = self.congestion.take_growth();
        self.flows.reopen(grown);
        if let Some(flow) = activated.map(FlowId::index)
            && flow < self.flows.len()
            && self.flows.window(flow).is_empty()
        {
            self.steering.change_entropy(flow, &mut routing(cx));
        }
        let (now, rtt, gather) = (cx.host.now, self.timers.rtt(), cx.profile.flows.gather);
        let backlog = u16::try_from(cx.queues.tags().backlog()).unwrap_or(u16::MAX);
        let limit = match backlog {
            0 | 1 => 1,
            _ => self.congestion.turn_limit(now, rtt.smoothed(), full_train),
        };
        let wanted = if gather { full_train.min(limit).min(backlog) } else { 1 };
        let spare = wanted > 1 && self.congestion.has_window_to_spare(now, rtt.smoothed());
        // The flows that have window, but on a path that has none.
        let mut gated = Bits256::EMPTY;
        while let Some(flow) = self.flows.next_open(cx.adapts && backlog <= 1) {
            if spare && self.timers.rtt_on(flow).relative_to(&rtt) <= SLOW_PATH {
                self.congestion.widen(FlowId(flow as u16), wanted, now);
            }
            let fwnd = self.congestion.fwnd(flow);
            if fwnd == 0 {
                continue;
            }
            self.open_through(cx, flow);
            let window = self.flows.window(flow);
            // Requests that an HRNR holds must leave room for responses (4.2.2).
            let used = if self.held { window.in_flight() } else { window.outstanding() };
            let available = fwnd.saturating_sub(used);
            let quota = available.min(window.room()).min(limit);
            if quota == 0 || !self.steer(cx, flow) {
                continue;
            }
            let most = path_quota(cx, self.steering.path(flow).pair);
            gated.set(flow, most == 0);
            // A flow with only a little window waits for its next ack, and then sends a longer
            // train.
            let worthwhile = wanted.min(most).min(if spare { fwnd } else { fwnd.div_ceil(2) });
            if most > 0 && available >= worthwhile {
                self.flows.reopen(gated);
                self.flows.give_turn(flow);
                let wants_more = u32::from(backlog) > self.congestion.windows().qwnd();
                if gather && wants_more && available < limit.min(most).min(backlog) {
                    self.congestion.on_cut_short(now);
                }
                return Some((flow, quota.min(most)));
            }
        }
        self.flows.reopen(gated);
        let stranded = gated.first_from(0).filter(|_| self.flows.in_flight() == 0)?;
        Some(self.flow_on_open_path(cx, limit).unwrap_or((stranded, 1)))
    }

    /// Starts a flow on a path that has room. A queue pair whose own flows are all on full paths,
    /// and that has no ack to wait for, would otherwise never hear of room again.
    fn flow_on_open_path(&mut self, cx: &mut Context<'_>, limit: u16) -> Option<(usize, u16)> {
        let (pairs, ready) = (&cx.peer().pairs, cx.host.ports.ready());
        let is_open = |pair| pairs.is_usable(pair, ready) && path_quota(cx, pair) > 0;
        let mut flows = 0..self.congestion.windows().flow_limit().min(pairs.len());
        let flow = flows.find(|&flow| is_open(self.steering.home(flow)))?;
        self.open_through(cx, flow);
        self.congestion.activate(flow);
        let room = self.flows.window(flow).room().min(self.congestion.fwnd(flow)).min(limit);
        let quota = room.min(path_quota(cx, self.steering.home(flow)));
        (quota > 0 && self.steer(cx, flow)).then_some((flow, quota))
    }
}
