//! What an acknowledgment settles, refuses or shows to be lost, and what the windows learn from it.

use super::congestion::Congestion;
use super::flows::Flows;
use super::hold::Hold;
use super::loss::LossTimers;
use super::plan::end_fast_start;
use super::screen;
use super::steering::Steering;
use crate::profile::SackMode;
use crate::proto::cc::{Delivery, Feedback};
use crate::proto::flow::{Cause, Fate, Repair};
use crate::proto::message::Frame;
use crate::proto::peer::Pairs;
use crate::proto::qp::context::{Context, Sign};
use crate::proto::{Tally, Time, WcStatus};
use crate::wire::{Ack, AckStatus, Backoff, Bits256, FlowId, NakCode};

/// Learns whether a retransmission on `pair` was needed. It was not if the ack that settles it
/// `echoed` the time of an earlier packet. Returns true if a probe or a timeout proved to be
/// needed.
///
/// A gap cut the path's window when it was found, and that is undone if the packet was only late. A
/// probe or a timeout cuts it only now, when the loss is certain.
fn review_repair(pairs: &mut Pairs, pair: usize, repair: Repair, echoed: Time, now: Time) -> bool {
    let Repair { cause, lost_sent_at, resent_at } = repair;
    match (cause, echoed >= resent_at) {
        (Cause::Gap, true) => pairs.reordering(pair).on_true_loss(),
        (Cause::Gap, false) => {
            let usual = pairs.window(pair).rtt().map_or(now - echoed, |rtt| rtt.smoothed());
            pairs.reordering(pair).on_false_loss(now - lost_sent_at, usual);
            pairs.change_window(pair, |window| window.on_false_loss(lost_sent_at, resent_at));
        }
        (Cause::Probe | Cause::Timeout, true) => {
            pairs.change_window(pair, |window| window.on_loss(lost_sent_at, now));
            return true;
        }
        _ => {}
    }
    false
}

/// The sender's parts, borrowed for as long as it takes to apply one ack.
pub(super) struct Answer<'a> {
    pub flows: &'a mut Flows,
    pub steering: &'a mut Steering,
    pub congestion: &'a mut Congestion,
    pub timers: &'a mut LossTimers,
    pub hold: &'a mut Hold,
}

impl Answer<'_> {
    /// Applies a screened ack for a packet that was sent at `echoed`.
    pub(super) fn apply(
        &mut self,
        cx: &mut Context<'_>,
        id: FlowId,
        ack: &Ack,
        echoed: Time,
    ) -> Sign {
        match ack.status {
            AckStatus::InOrder | AckStatus::OutOfOrder => {
                self.on_progress(cx, id, ack, echoed, Backoff::default())
            }
            AckStatus::Brnr(backoff) => self.on_progress(cx, id, ack, echoed, backoff),
            AckStatus::Hrnr(backoff) => self.on_hrnr(cx, id.index(), ack, backoff),
            AckStatus::Nak(code) => {
                self.on_nak(cx, id, ack, code);
                Sign::Alive
            }
        }
    }

    /// Settles what an ack reports, finds what it shows to be lost, and moves the windows.
    fn on_progress(
        &mut self,
        cx: &mut Context<'_>,
        id: FlowId,
        ack: &Ack,
        echoed: Time,
        backoff: Backoff,
    ) -> Sign {
        let (flow, now, adapts) = (id.index(), cx.host.now, cx.adapts);
        let (pair, pairs) = (self.steering.path(flow).pair, &mut cx.host.peers[cx.ends.peer].pairs);
        let (tags, terms) = cx.queues.tags_mut();
        let (mut acked, mut requests, mut touched) = (0, false, Bits256::EMPTY);
        // A flow that has failed over lost its packets on another pair.
        let is_home = pair == self.steering.home(flow);
        let window = self.flows.window_mut(flow);
        window.apply(ack, echoed, |frame, count, fate, repair| {
            if repair
                .filter(|repair| is_home || repair.cause == Cause::Gap)
                .is_some_and(|repair| adapts && review_repair(pairs, pair, repair, echoed, now))
            {
                self.timers.on_loss(now);
            }
            let Some(queues) = tags.get_mut(frame.tag) else { return };
            touched.set(frame.tag.0.into(), true);
            requests |= frame.is_request();
            if fate == Fate::Delivered {
                acked += u32::from(count);
                queues.on_delivered(frame, count.into(), terms, &mut cx.host.stores);
            } else {
                cx.counters.brnr_bits_received += 1;
                queues.on_refused(frame, backoff, terms, now);
            }
        });
        let (rules, wait) = (&cx.profile.recovery, pairs.reordering(pair).wait());
        let sent_by =
            if wait.is_zero() { now } else { Time::ZERO + (echoed - (Time::ZERO + wait)) };
        match rules.sack {
            SackMode::Immediate => {
                window.detect_gaps(ack.max, 0, sent_by, rules.eager.then_some(echoed))
            }
            SackMode::Delayed => {
                let tolerance = rules.reorder_tolerance * f64::from(self.congestion.fwnd(flow));
                window.detect_gaps(ack.max, tolerance as u16, sent_by, None);
            }
            SackMode::Off => {}
        }
        if requests {
            self.hold.on_request_settled(now);
        }
        cx.queues.review_all(touched, now, &mut cx.host.stores);
        self.learn(cx, id, (acked, ack.cnp.into()), echoed);
        cx.queues.end_hrnr_if_ready();
        // A refused request counts as progress, because `rnr_retry` limits it. A refused response
        // does not, because only the watchdog would end it.
        if acked > 0 || requests { Sign::Progress } else { Sign::Alive }
    }

    /// Tells the parts what became of packets of flow `id` that were sent at `echoed`.
    fn learn(
        &mut self,
        cx: &mut Context<'_>,
        id: FlowId,
        (acked, marked): (u32, u32),
        echoed: Time,
    ) {
        let (flow, now, rtt) = (id.index(), cx.host.now, self.timers.rtt());
        let (pair, sample) = (self.steering.path(flow).pair, now - echoed);
        self.flows.count(
            flow,
            Tally { delivered: acked.into(), marked: marked.into(), ..Tally::default() },
        );
        cx.host.peers[cx.ends.peer].pairs.count_delivered(pair, acked, now);
        if cx.adapts {
            let (delivery, gains) =
                (Delivery { sent_at: echoed, acked, marked }, &self.congestion.windows().gains);
            cx.peer_mut().pairs.change_window(pair, |window| window.on_ack(delivery, gains, now));
        }
        if marked > 0 {
            self.congestion.on_mark(now);
            self.steering
                .on_congestion(now, rtt.smoothed(), || self.congestion.windows().smallest());
        }
        if self.congestion.in_fast_start() {
            let (tags, terms) = cx.queues.tags_mut();
            if marked == 0 && tags.peek(terms, !self.hold.is_on()).is_none() {
                return;
            }
            end_fast_start(self.congestion, self.flows);
        }
        let feedback = Feedback {
            acked,
            marked,
            window_limited: self.congestion.was_limiting(echoed),
            slow: self.timers.measured().is_some_and(|rtt| rtt.is_slow(sample)),
            relative_rtt: self.timers.rtt_on(flow).relative_to(&rtt),
            stretch: sample
                .div_duration_f64(cx.host.peers[cx.ends.peer].pairs.least_rtt(pair, sample)),
        };
        self.congestion.on_ack(id, feedback, cx.counters);
    }

    /// Holds all requests. The refused ones keep their FSNs (8.5.6).
    fn on_hrnr(&mut self, cx: &mut Context<'_>, flow: usize, ack: &Ack, backoff: Backoff) -> Sign {
        let window = self.flows.window_mut(flow);
        if !window.frame(ack.cumulative).is_some_and(|frame| frame.is_request()) {
            return Sign::Alive;
        }
        tracing::trace!(qp = %cx.ends.ours, wait = ?backoff.duration(), "the peer is not ready");
        window.postpone(ack.cumulative, Frame::is_request);
        if !self.hold.on_hrnr(cx.host.now, backoff, &cx.profile.rnr) {
            let as_silence = cx.queues.terms().infiniband_errors;
            let status = if as_silence { WcStatus::RetryExcErr } else { WcStatus::RnrRetryExcErr };
            cx.queues.stop(Some(status), &mut cx.host.stores);
        }
        Sign::Progress
    }

    #[cold]
    fn on_nak(&mut self, cx: &mut Context<'_>, id: FlowId, nak: &Ack, code: NakCode) {
        match (code, self.flows.window(id.index()).frame(nak.cumulative)) {
            (NakCode::FlowUnsupported, _) if id.0 == 0 => {}
            // The count is optional. Without it, all that is known is that this flow is one too many.
            (NakCode::FlowUnsupported, _) if nak.rate_gbps == 0 => self.keep_flows(cx, id.0),
            (NakCode::FlowUnsupported, _) => self.keep_flows(cx, nak.rate_gbps.min(id.0)),
            (_, Some(frame)) => {
                cx.queues.reject(frame, code.into(), cx.host.now, &mut cx.host.stores)
            }
            (_, None) => _ = screen::on_late_nak(cx, nak),
        }
    }

    /// Moves the frames and windows of all flows that the peer lacks to those that it has (8.5.6).
    fn keep_flows(&mut self, cx: &mut Context<'_>, supported: u16) {
        tracing::debug!(qp = %cx.ends.ours, supported, "the peer supports fewer flows");
        self.congestion.keep_flows(supported);
        let (tags, mut touched) = (cx.queues.tags_mut().0, Bits256::EMPTY);
        self.flows.abandon(|flow, frame| {
            let moves = flow >= supported.into();
            if let Some(queues) = tags.get_mut(frame.tag).filter(|_| moves) {
                queues.on_withdrawn(frame);
                touched.set(frame.tag.0.into(), true);
            }
            moves
        });
        cx.queues.review_all(touched, cx.host.now, &mut cx.host.stores);
    }
}
