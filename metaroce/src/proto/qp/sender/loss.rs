//! Round trips, and when a missing ack is taken for loss (4.5, 4.7).
//!
//! Between processes, an ack is late far more often than a packet is lost: the peer was not given a
//! core. Retransmitting then wastes work, shrinks the window and moves flows off good paths. So on
//! a network that has not been losing packets, the timers hold back while all flows are silent at
//! once.

use std::sync::Arc;
use std::time::Duration;

use crate::profile::Profile;
use crate::proto::Time;
use crate::proto::flow::{Expiry, FlowTimer, Rtt};
use crate::proto::time::earliest;

/// For how long after a loss the network counts as one that loses packets.
const LOSS_REMEMBERED: Duration = Duration::from_secs(1);

/// What the timers must know of the rest of the sender.
pub(super) struct Outlook<F> {
    pub now: Time,
    /// Whether nothing more waits to be sent, so that no later packet would show a loss.
    pub tail: bool,
    /// Whether many flows, on every port pair, wait for an ack.
    pub all_wait: F,
}

#[derive(Debug, Default)]
struct Flow {
    timer: FlowTimer,
    rtt: Option<Rtt>,
    /// The round trip of its whole port pair, if the timer goes by that. A flow's own is out of date
    /// as soon as it pauses.
    of_pair: Option<Rtt>,
}

#[derive(Debug)]
pub(super) struct LossTimers {
    profile: Arc<Profile>,
    flows: Vec<Flow>,
    rtt: Option<Rtt>,
    /// The most that a timeout may be before the first sample.
    first_rto_limit: Duration,
    /// When the peer was last heard, or began to owe an ack.
    heard_at: Time,
    lost_at: Option<Time>,
    /// After a stall of the peer, its acks get until then to come in.
    grace_until: Time,
    /// Whether a flow has timed out since the last ack.
    timed_out: bool,
    /// At or before the earliest deadline of any flow.
    next: Option<Time>,
}

impl LossTimers {
    pub(super) fn new(profile: Arc<Profile>, now: Time) -> Self {
        Self {
            profile,
            flows: Vec::new(),
            rtt: None,
            first_rto_limit: Duration::MAX,
            heard_at: now,
            lost_at: None,
            grace_until: now,
            timed_out: false,
            next: None,
        }
    }

    pub(super) fn open_through(&mut self, flow: usize) {
        if self.flows.len() <= flow {
            self.flows.resize_with(flow + 1, Flow::default);
        }
    }

    pub(super) fn limit_first_rto(&mut self, limit: Duration) {
        self.first_rto_limit = limit;
    }

    /// The queue pair's round trip, once it is measured.
    pub(super) fn measured(&self) -> Option<Rtt> {
        self.rtt
    }

    /// The queue pair's round trip, or the profile's guess until one is measured.
    pub(super) fn rtt(&self) -> Rtt {
        self.rtt.unwrap_or_else(|| Rtt::new(self.profile.recovery.default_rtt))
    }

    pub(super) fn measured_on(&self, flow: usize) -> Option<Rtt> {
        self.flows.get(flow)?.rtt
    }

    /// The best estimate for one flow.
    pub(super) fn rtt_on(&self, flow: usize) -> Rtt {
        self.measured_on(flow).unwrap_or_else(|| self.rtt())
    }

    pub(super) fn follow_pair(&mut self, flow: usize, rtt: Option<Rtt>) {
        self.flows[flow].of_pair = rtt;
    }

    fn timer_rtt(&self, flow: usize) -> Rtt {
        self.flows[flow].of_pair.unwrap_or_else(|| self.rtt_on(flow))
    }

    /// The timeout that the round trips call for.
    fn full_rto(&self, flow: usize) -> Duration {
        let (rules, of_pair) = (&self.profile.recovery, self.flows[flow].of_pair);
        // With many samples in a round trip the deviation is small, yet a long queue can double.
        let least = of_pair.map_or(Duration::ZERO, |rtt| 2 * rtt.smoothed());
        let rto = self.timer_rtt(flow).rto(rules).max(least);
        if rto <= rules.max_rto {
            return rto;
        }
        // One stall of the peer must not slow the repairs down once the path is quick again.
        let latest = of_pair.unwrap_or_else(|| self.rtt()).latest();
        rto.min(rules.max_rto.max(3 * latest))
    }

    /// The same, but within the limit for a first transmission that no sample precedes.
    fn rto(&self, flow: usize) -> Duration {
        let is_measured = self.rtt.is_some() || self.flows[flow].of_pair.is_some();
        self.full_rto(flow).min(if is_measured { Duration::MAX } else { self.first_rto_limit })
    }

    /// Whether an ack on `flow` for a packet of this `age` may be believed (4.2.3).
    pub(super) fn allows_age(&self, flow: usize, age: Duration) -> bool {
        let rules = &self.profile.recovery;
        age <= rules.ack_age_floor || age <= self.rtt_on(flow).max_ack_age(rules)
    }

    /// From when an ack on another flow shows that `flow` alone is silent. That is a round trip
    /// after it fell silent, because earlier acks were for packets that left before its own.
    pub(super) fn silent_since(&self, flow: usize) -> Time {
        self.flows[flow].timer.silent_since()
            + self.timer_rtt(flow).eager_delay(&self.profile.recovery)
    }

    pub(super) fn is_probing(&self, flow: usize) -> bool {
        self.flows[flow].timer.is_probing()
    }

    pub(super) fn has_timed_out_on(&self, flow: usize) -> bool {
        self.flows[flow].timer.has_timed_out()
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.timed_out
    }

    /// `flow` has sent packets. `first` says that no flow had any unsettled before.
    pub(super) fn on_send(&mut self, flow: usize, now: Time, first: bool, tail: bool) {
        if first {
            self.heard_at = now;
        }
        let (rto, rules) = (self.rto(flow), &self.profile.recovery);
        self.flows[flow].timer.on_send(now, rto, rules);
        if rules.eager && tail {
            // The other flows' tails can be probed from now on.
            self.next = earliest(self.next, Some(now + rules.min_eager_delay));
        }
    }

    /// An ack has come. If it ends a stall, the other flows' acks get time to follow it.
    pub(super) fn on_heard(&mut self, outlook: &Outlook<impl Fn() -> bool>) {
        if self.peer_seems_stalled(outlook) {
            self.grace_until = outlook.now + self.rtt().rto(&self.profile.recovery);
            self.next = earliest(self.next, Some(self.grace_until));
        }
        (self.heard_at, self.timed_out) = (outlook.now, false);
    }

    /// An ack has come for `flow`, which `waits` for more if it still has packets in the network.
    pub(super) fn on_sample(&mut self, flow: usize, sample: Duration, now: Time, waits: bool) {
        Rtt::observe(&mut self.flows[flow].rtt, sample, self.profile.recovery.alpha_flow);
        Rtt::observe(&mut self.rtt, sample, self.profile.recovery.alpha_qp);
        let rto = waits.then(|| self.rto(flow));
        self.flows[flow].timer.on_ack(now, rto);
    }

    /// A packet or an ack was lost.
    pub(super) fn on_loss(&mut self, now: Time) {
        self.lost_at = Some(now);
    }

    /// `flow` has another path now.
    pub(super) fn forget_path(&mut self, flow: usize) {
        self.flows[flow].rtt = None;
    }

    pub(super) fn forget_least_rtt(&mut self) {
        self.rtt.iter_mut().for_each(Rtt::forget_least);
    }

    fn is_lossy(&self, now: Time) -> bool {
        self.lost_at.is_some_and(|lost| now - lost < LOSS_REMEMBERED)
    }

    /// Whether an overdue ack is worth a probe: at the end of a transfer (4.7), or after a loss.
    fn may_probe<F>(&self, outlook: &Outlook<F>) -> bool {
        self.profile.recovery.eager && (outlook.tail || self.is_lossy(outlook.now))
    }

    fn peer_seems_stalled(&self, outlook: &Outlook<impl Fn() -> bool>) -> bool {
        let (silence, offset) = (outlook.now - self.heard_at, self.profile.recovery.rto_offset);
        self.rtt.is_some_and(|rtt| silence > rtt.smoothed() + offset / 2)
            && !self.is_lossy(outlook.now)
            && (outlook.all_wait)()
    }

    fn deadline_of(&self, flow: usize, outlook: &Outlook<impl Fn() -> bool>) -> Time {
        let rules = &self.profile.recovery;
        let due =
            self.flows[flow].timer.deadline(&self.timer_rtt(flow), rules, self.may_probe(outlook));
        let latest = due + rules.stall_grace;
        let stalled = due <= outlook.now && self.peer_seems_stalled(outlook);
        if stalled { latest } else { self.grace_until.clamp(due, latest) }
    }

    /// Makes [`deadline`](Self::deadline) cover `flow`, which has packets in the network.
    pub(super) fn watch(&mut self, flow: usize, outlook: &Outlook<impl Fn() -> bool>) {
        self.next = earliest(self.next, Some(self.deadline_of(flow, outlook)));
    }

    /// Forgets the deadline, before each flow is asked to [`expire`](Self::expire) and watched anew.
    pub(super) fn unwatch_all(&mut self) {
        self.next = None;
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.next
    }

    /// What is overdue on `flow`, which has packets in the network.
    pub(super) fn expire(
        &mut self,
        flow: usize,
        outlook: &Outlook<impl Fn() -> bool>,
    ) -> Option<Expiry> {
        if outlook.now < self.deadline_of(flow, outlook) {
            return None;
        }
        let (rtt, eager) = (self.timer_rtt(flow), self.may_probe(outlook));
        let rto = self.full_rto(flow);
        let expiry = self.flows[flow].timer.expire(
            outlook.now,
            (&rtt, rto),
            &self.profile.recovery,
            eager,
        )?;
        self.timed_out |= expiry != Expiry::Probe;
        Some(expiry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A flow with a round trip of 100 µs that sent at time zero.
    fn sending() -> LossTimers {
        let mut timers = LossTimers::new(Arc::default(), Time::ZERO);
        timers.open_through(0);
        timers.on_sample(0, Duration::from_micros(100), Time::ZERO, false);
        timers.on_send(0, Time::ZERO, true, false);
        timers
    }

    fn at(millis: u64, tail: bool, all_wait: bool) -> Outlook<impl Fn() -> bool> {
        Outlook {
            now: Time::ZERO + Duration::from_millis(millis),
            tail,
            all_wait: move || all_wait,
        }
    }

    #[test]
    fn only_a_tail_or_a_lossy_network_is_probed_before_the_timeout() {
        assert_eq!(sending().expire(0, &at(1, false, false)), None);
        assert_eq!(sending().expire(0, &at(1, true, false)), Some(Expiry::Probe));
        let mut lossy = sending();
        lossy.on_loss(Time::ZERO);
        assert_eq!(lossy.expire(0, &at(1, false, false)), Some(Expiry::Probe));
    }

    #[test]
    fn a_timeout_exceeds_its_cap_only_while_the_latest_round_trip_is_long() {
        let (mut timers, stall) = (sending(), Duration::from_millis(250));
        timers.open_through(1);
        timers.on_sample(1, stall, Time::ZERO, false);
        assert!(timers.rto(1) > 2 * stall);
        timers.on_sample(0, Duration::from_micros(100), Time::ZERO, false);
        assert_eq!(timers.rto(1), timers.profile.recovery.max_rto);
    }

    #[test]
    fn general_silence_puts_the_timeout_off_but_not_for_ever() {
        assert_eq!(sending().expire(0, &at(6, false, false)), Some(Expiry::Timeout(1)));
        assert_eq!(sending().expire(0, &at(100, false, true)), None);
        assert_eq!(sending().expire(0, &at(106, false, true)), Some(Expiry::Timeout(1)));
    }

    #[test]
    fn the_ack_that_ends_a_stall_gives_the_other_flows_time() {
        let mut timers = sending();
        timers.on_heard(&at(50, false, true));
        assert_eq!(timers.expire(0, &at(55, false, false)), None);
        assert!(timers.expire(0, &at(56, false, false)).is_some() && timers.has_timed_out());
    }
}
