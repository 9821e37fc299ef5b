//! Taking an acknowledgment: whether it counts, and what it settles or refuses.

use super::Qp;
use super::sender::Hrnr;
use crate::profile::SackMode;
use crate::proto::cc::Feedback;
use crate::proto::flow::{Discard, Fate};
use crate::proto::host::Host;
use crate::proto::message::Frame;
use crate::proto::time::doubled;
use crate::proto::{Arrival, Time, WcStatus};
use crate::wire::{Ack, AckStatus, Backoff, Bits256, FlowId, NakCode, Tag};

impl Qp {
    pub(crate) fn on_ack(&mut self, host: &mut Host, arrival: &Arrival, id: FlowId, ack: &Ack) {
        let flow = id.index();
        if flow >= self.sender.flows.len() {
            self.counters.dropped_unknown_flow += 1;
            return;
        }
        let echoed = match self.screen(host.now, flow, ack) {
            Ok(echoed) => echoed,
            Err(discard) => return self.discard(host, ack, discard),
        };
        if self.misnames_its_packet(flow, ack) {
            return self.counters.dropped_nak_unmatched += 1;
        }
        self.counters.count_ack_received(ack);
        self.watchdog.heard = true;
        self.note_ack(host);
        self.sender.pairs.acked(arrival);
        self.sender.pairs.update_remote(ack.active_ports, host.now, self.profile.failover.debounce);
        match ack.status {
            AckStatus::InOrder | AckStatus::OutOfOrder => {
                self.on_progress(host, flow, ack, echoed, Backoff::default())
            }
            AckStatus::Brnr(backoff) => self.on_progress(host, flow, ack, echoed, backoff),
            AckStatus::Hrnr(backoff) => self.on_hrnr(host, flow, ack, backoff),
            AckStatus::Nak(NakCode::FlowUnsupported) => self.on_flow_unsupported(host, id, ack),
            AckStatus::Nak(code) => {
                if let Some(frame) = self.sender.flows[flow].window.frame(ack.cumulative) {
                    self.reject(host, frame, code.into());
                } else {
                    self.on_late_nak(host, ack, code);
                }
            }
        }
        // Only now, so that a sample does not move the cap that its own flow is held to (6.3.3).
        self.observe_rtt(host, flow, ack, echoed);
        self.evaluate(host);
        self.sender.touch(flow);
        self.arm(host, self.flow_deadline(flow, host));
        self.schedule(host);
    }

    /// When the packet that the ack answers was sent, if the ack is acceptable (4.2.3).
    fn screen(&self, now: Time, flow: usize, ack: &Ack) -> Result<Time, Discard> {
        let echoed = now.when(ack.echo);
        self.sender.flows[flow].window.screen(ack, echoed.unwrap_or(now))?;
        let rules = &self.profile.recovery;
        let is_fresh = |age| {
            age <= rules.ack_age_floor || age <= self.sender.flow_rtt(flow).max_ack_age(rules)
        };
        echoed.filter(|&echoed| is_fresh(now - echoed)).ok_or(Discard::TooOld)
    }

    /// Whether `ack` is an error NAK whose FSN belongs to another message than it names (table 8.5).
    fn misnames_its_packet(&self, flow: usize, ack: &Ack) -> bool {
        let is_another = |frame: Frame| {
            let what = self.tags.get(frame.tag).and_then(|it| it.describe(frame, &self.terms));
            frame.tag != ack.tag || what.is_some_and(|what| what.msn != ack.cdmsn)
        };
        matches!(ack.status, AckStatus::Nak(code) if code != NakCode::FlowUnsupported)
            && self.sender.flows[flow].window.frame(ack.cumulative).is_some_and(is_another)
    }

    fn discard(&mut self, host: &mut Host, ack: &Ack, why: Discard) {
        if let (Discard::Stale, AckStatus::Nak(code)) = (why, ack.status)
            && self.on_late_nak(host, ack, code)
        {
            return self.counters.count_ack_received(ack);
        }
        *match why {
            Discard::Stale => &mut self.counters.dropped_ack_stale,
            Discard::CumulativeUnsent => &mut self.counters.dropped_ack_cumulative_unsent,
            Discard::MaxUnsent => &mut self.counters.dropped_ack_max_unsent,
            Discard::Inverted => &mut self.counters.dropped_ack_inverted,
            Discard::TooOld => &mut self.counters.dropped_ack_too_old,
        } += 1;
    }

    fn on_progress(
        &mut self,
        host: &mut Host,
        flow: usize,
        ack: &Ack,
        echoed: Time,
        backoff: Backoff,
    ) {
        let (id, sender) = (FlowId(flow as u16), &mut self.sender);
        let (mut acked, mut refused, mut requests, mut touched) = (0, 0, false, Bits256::EMPTY);
        sender.flows[flow].window.apply(ack, echoed, |frame, fate| {
            let Some(queues) = self.tags.get_mut(frame.tag) else { return };
            touched.set(frame.tag.0.into(), true);
            requests |= frame.is_request();
            match fate {
                Fate::Delivered => {
                    acked += 1;
                    queues.on_delivered(frame, &self.terms, &mut host.stores);
                }
                Fate::Refused => {
                    refused += 1;
                    queues.on_refused(frame, backoff, &self.terms, host.now);
                }
            }
        });
        self.counters.brnr_bits_received += refused;
        if ack.cnp > 0 {
            sender.marked_at = Some(host.now);
            sender.scout(host.now);
        }
        // A request that is refused has its own limit. A response has none but the watchdog.
        self.watchdog.progressed |= acked > 0 || requests;
        sender.hrnr.take_if(|hrnr| requests && hrnr.until.is_none());
        if let Some(hrnr) = sender.hrnr.as_mut().filter(|_| requests) {
            hrnr.since = host.now;
        }

        let (rules, state) = (&self.profile.recovery, &mut sender.flows[flow]);
        state.tally.delivered += u64::from(acked);
        state.tally.marked += u64::from(ack.cnp);
        sender.pairs.count_delivered(state.pair, acked);
        match rules.sack {
            SackMode::Immediate => {
                state.window.detect_gaps(ack.max, 0, rules.eager.then_some(echoed))
            }
            SackMode::Delayed => {
                let tolerance = rules.reorder_tolerance * f64::from(sender.windows.fwnd(id));
                state.window.detect_gaps(ack.max, tolerance as u16, None);
            }
            SackMode::Off => {}
        }

        touched.iter().for_each(|tag| self.review(host, Tag(tag as u8)));
        let sender = &mut self.sender;
        if sender.fast_start.is_some()
            && (ack.cnp > 0 || self.tags.peek(&self.terms, !sender.is_held()).is_some())
        {
            sender.end_fast_start();
        }
        if sender.fast_start.is_none() {
            let sample = host.now - echoed;
            let feedback = Feedback {
                stretch: sample
                    .div_duration_f64(sender.pairs.least_rtt(sender.flows[flow].pair, sample)),
                acked,
                marked: ack.cnp.into(),
                window_limited: sender
                    .blocked_at
                    .max(sender.cramped_at)
                    .is_some_and(|at| at >= echoed),
                slow: sender.rtt.is_some_and(|rtt| rtt.is_slow(sample)),
                relative_rtt: sender.flow_rtt(flow).relative_to(&sender.qp_rtt()),
            };
            sender.windows.on_ack(id, feedback, &mut self.counters);
        }
        if self.owes_cancel
            && self
                .tags
                .iter()
                .all(|queues| queues.responses() <= usize::from(self.terms.max_responses / 2))
        {
            self.owes_cancel = false;
            self.send_cancel(host, Tag(0));
        }
    }

    /// Holds all requests. The refused ones keep their FSNs (8.5.6).
    fn on_hrnr(&mut self, host: &mut Host, flow: usize, ack: &Ack, backoff: Backoff) {
        let window = &mut self.sender.flows[flow].window;
        if !window.frame(ack.cumulative).is_some_and(|frame| frame.is_request()) {
            return;
        }
        window.postpone(ack.cumulative, Frame::is_request);
        self.watchdog.progressed = true;
        let hrnr =
            self.sender.hrnr.get_or_insert(Hrnr { since: host.now, until: None, retries: 0 });
        if host.now - hrnr.since > self.profile.rnr.hrnr_limit {
            return self.stop(host, Some(WcStatus::RnrRetryExcErr));
        }
        let doublings = if self.profile.rnr.exponential { hrnr.retries } else { 0 };
        let until =
            Some(host.now + doubled(backoff.duration(), doublings, Backoff::MAX.duration()));
        hrnr.until = until;
        self.arm(host, until);
    }

    /// Moves the frames and windows of all flows that the peer lacks to those that it has (8.5.6).
    fn on_flow_unsupported(&mut self, host: &mut Host, flow: FlowId, ack: &Ack) {
        if flow.0 == 0 {
            return;
        }
        // The count is optional. Without it, all that is known is that this flow is one too many.
        let supported = if ack.rate_gbps == 0 { flow.0 } else { ack.rate_gbps.min(flow.0) };
        tracing::debug!(qp = %self.num, supported, "the peer supports fewer flows");
        self.sender.windows.keep_flows(supported);
        self.sender.windows.raise_to_min();
        let mut touched = Bits256::EMPTY;
        self.sender.abandon(|flow, frame| {
            let moves = flow >= supported.into();
            if let Some(queues) = self.tags.get_mut(frame.tag).filter(|_| moves) {
                queues.on_withdrawn(frame);
                touched.set(frame.tag.0.into(), true);
            }
            moves
        });
        touched.iter().for_each(|tag| self.review(host, Tag(tag as u8)));
    }

    /// The message of `frame` cannot succeed.
    pub(super) fn reject(&mut self, host: &mut Host, frame: Frame, status: WcStatus) {
        if let Some(queues) = self.tags.get_mut(frame.tag) {
            queues.on_rejected(frame, status, &mut host.stores);
        }
        self.sweep();
        self.review(host, frame.tag);
    }

    /// A read or an atomic can fail after its request was acknowledged. Says whether one did.
    fn on_late_nak(&mut self, host: &mut Host, ack: &Ack, code: NakCode) -> bool {
        let Some(queues) = self.tags.get_mut(ack.tag).filter(|_| code != NakCode::FlowUnsupported)
        else {
            return false;
        };
        let Some(echoed) = host.now.when(ack.echo) else { return false };
        if !queues.sq.on_late_nak(ack.cdmsn, echoed, code.into()) {
            return false;
        }
        self.review(host, ack.tag);
        true
    }
}
