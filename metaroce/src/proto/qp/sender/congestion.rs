//! How much a queue pair may have in flight, and how much of that one turn takes (chapter 6).

use std::sync::Arc;
use std::time::Duration;

use crate::profile::Profile;
use crate::proto::cc::{
    FastStart, Feedback, MARKS_REMEMBERED_ROUNDS, Windows, desired_gbps, window_cap,
};
use crate::proto::flow::Rtt;
use crate::proto::{Counters, Time};
use crate::wire::{Bits256, FlowId, Mtu};

/// The round trips at the smallest window after which the least RTT is measured afresh.
const REBASE_AFTER_ROUNDS: u32 = 32;
/// With the adaptive controller, a hint always allows at least its rate divided by this. A hint
/// becomes a window by way of the least round trip, which would otherwise starve a sender whose
/// route has grown or who shares a deep queue.
const HINT_SHARE: u32 = 32;
/// The most sending time that one turn may take, if it has several trains or there are congestion
/// marks.
const TURN_SPAN: Duration = Duration::from_micros(250);
/// For how long after a mark or a loss no window is moved merely to fill trains.
const CALM_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Congestion {
    profile: Arc<Profile>,
    mtu: Mtu,
    pairs: usize,
    windows: Windows,
    fast_start: Option<FastStart>,
    /// The peer's latest rate hint.
    target_gbps: u16,
    /// The round trip of an echo, which bypasses the queues that data waits in.
    echo_rtt: Option<Duration>,
    /// The least round trip that a hint is multiplied by.
    hint_rtt_floor: Duration,
    /// When data last had to wait for window. A window that holds nobody back does not grow.
    blocked_at: Option<Time>,
    /// When a turn was last cut short by its flow's window, though other flows had some.
    cut_short_at: Option<Time>,
    marked_at: Option<Time>,
    lost_at: Option<Time>,
    /// When QWND was last above its minimum. A window that stays at its minimum builds no queue, so
    /// the round trips seen since then can replace the least RTT.
    above_min_at: Time,
}

impl Congestion {
    pub(super) fn new(profile: Arc<Profile>, mtu: Mtu, pairs: usize, now: Time) -> Self {
        let flows = usize::from(profile.flows.transmit).max(pairs);
        Self {
            windows: Windows::new(&profile, flows, pairs),
            fast_start: Some(FastStart::new(now, &profile.congestion, pairs)),
            target_gbps: 0,
            echo_rtt: None,
            hint_rtt_floor: Duration::ZERO,
            blocked_at: None,
            cut_short_at: None,
            marked_at: None,
            lost_at: None,
            above_min_at: now,
            profile,
            mtu,
            pairs,
        }
    }

    pub(super) fn windows(&self) -> &Windows {
        &self.windows
    }

    /// The windows for a controller to change, unless fast start has them.
    pub(super) fn controllable(&mut self) -> Option<&mut Windows> {
        self.fast_start.is_none().then_some(&mut self.windows)
    }

    pub(super) fn fwnd(&self, flow: usize) -> u16 {
        self.windows.fwnd(FlowId(flow as u16))
    }

    pub(super) fn target_gbps(&self) -> u16 {
        self.target_gbps
    }

    pub(super) fn in_fast_start(&self) -> bool {
        self.fast_start.is_some()
    }

    /// Called before sending with nothing in flight, after an `idle` time.
    pub(super) fn on_first_packet(&mut self, now: Time, idle: Duration) {
        let rules = &self.profile.congestion;
        if rules.fast_start_idle.is_some_and(|enough| idle >= enough) {
            self.windows.clear();
            self.fast_start = Some(FastStart::new(now, rules, self.pairs));
        }
        if let Some(fast_start) = &mut self.fast_start {
            fast_start.began = now;
        }
    }

    /// Returns to fast start if QWND is too small for `backlog` only because the first messages
    /// were small. Doubling it would take several round trips, and the paths' windows still guard
    /// against overload.
    pub(super) fn resume_fast_start(&mut self, backlog: u64, now: Time) {
        let (rules, qwnd) = (&self.profile.congestion, self.windows.qwnd());
        if backlog > qwnd.into()
            && 2 * qwnd < rules.initial_window.min(self.windows.cap())
            && self.marked_at.or(self.lost_at).is_none()
        {
            self.fast_start.get_or_insert_with(|| FastStart::new(now, rules, self.pairs));
        }
    }

    /// The flow that fast start fills next and how many packets it may take, while it lasts. Many
    /// queue pairs spread over the paths by themselves, so if there is such a `crowd`, each starts
    /// with one wide flow.
    pub(super) fn fast_start_flow(
        &self,
        now: Time,
        rtt: Duration,
        crowd: bool,
    ) -> Option<(usize, u16)> {
        let (flow, quota) =
            self.fast_start.filter(|it| now - it.began <= rtt)?.next(&self.windows)?;
        let rules = &self.profile.congestion;
        let wide = u32::from(rules.fwnd_max).min(rules.initial_window) as u16;
        Some((
            flow.index(),
            if crowd && self.windows.qwnd() == 0 { quota.max(wide) } else { quota },
        ))
    }

    /// Ends fast start, and says whether it was still on.
    pub(super) fn end_fast_start(&mut self) -> bool {
        self.fast_start.take().map(|_| self.windows.raise_to_min()).is_some()
    }

    /// In fast start, a window is what its flow has sent (6.1.3).
    pub(super) fn on_new_data(&mut self, flow: usize, packets: u16) {
        if self.in_fast_start() {
            self.windows.set(FlowId(flow as u16), self.fwnd(flow) + packets);
        }
    }

    pub(super) fn on_blocked(&mut self, now: Time) {
        self.blocked_at = Some(now);
    }

    pub(super) fn on_cut_short(&mut self, now: Time) {
        self.cut_short_at = Some(now);
    }

    /// Whether the windows have held the sender back at any time from `since` on.
    pub(super) fn was_limiting(&self, since: Time) -> bool {
        self.blocked_at.max(self.cut_short_at) >= Some(since)
    }

    /// Whether no data has had to wait for window in the last round trips.
    pub(super) fn has_window_to_spare(&self, now: Time, rtt: Duration) -> bool {
        self.blocked_at.is_none_or(|blocked| now - blocked > 2 * rtt)
    }

    /// The flows that have gained window since this was last asked, and one that was newly activated.
    pub(super) fn take_growth(&mut self) -> (Bits256, Option<FlowId>) {
        self.windows.take_growth()
    }

    pub(super) fn on_mark(&mut self, now: Time) {
        self.marked_at = Some(now);
    }

    pub(super) fn on_ack(&mut self, flow: FlowId, feedback: Feedback, counters: &mut Counters) {
        self.windows.on_ack(flow, feedback, counters);
    }

    /// A packet of `flow` is sent again. `gap_at` is the time, if a later one showed that it is lost.
    pub(super) fn on_loss(&mut self, flow: FlowId, gap_at: Option<Time>, counters: &mut Counters) {
        self.lost_at = self.lost_at.max(gap_at);
        self.windows.on_loss(flow, counters);
    }

    /// The peer has only `count` flows (8.5.6).
    pub(super) fn keep_flows(&mut self, count: u16) {
        self.windows.keep_flows(count);
        self.windows.raise_to_min();
    }

    pub(super) fn on_echo(&mut self, rtt: Duration) {
        if self.profile.rate.probe_rtt {
            self.echo_rtt.get_or_insert(rtt);
        }
    }

    /// Called on each sample. Says whether the least RTT is to be measured afresh.
    pub(super) fn needs_new_least_rtt(&mut self, now: Time, rtt: Duration) -> bool {
        let at_min = self.windows.qwnd() <= self.profile.congestion.qwnd_min;
        if at_min && now - self.above_min_at <= REBASE_AFTER_ROUNDS * rtt {
            return false;
        }
        self.above_min_at = now;
        self.echo_rtt.take_if(|_| at_min);
        at_min
    }

    /// Notes a rate hint, of which zero says nothing (8.5.8).
    pub(super) fn on_hint(&mut self, gbps: u16) {
        if gbps > 0 {
            self.target_gbps = gbps;
        }
    }

    /// The packets that keep a path with this round trip busy at `gbps` (6.3.2).
    pub(super) fn window_for(&self, gbps: u32, rtt: Duration) -> u32 {
        window_cap(gbps, rtt.max(self.hint_rtt_floor), self.mtu, &self.windows.gains)
    }

    /// Sets QWND_max from the latest hint, but to no less than the `lent` packets that the peer's
    /// shared window allows.
    pub(super) fn cap(&mut self, rtt: &Rtt, link_gbps: u32, lent: u32) {
        let (rules, target) = (&self.profile.rate, u32::from(self.target_gbps).min(link_gbps));
        let least = self.echo_rtt.map_or(rtt.least(), |echo| echo.min(rtt.least()));
        let rtt = if rules.use_min_rtt { least } else { rtt.smoothed() };
        let cap = (rules.obey_hints && target > 0).then(|| self.window_for(target, rtt).max(lent));
        self.windows.set_cap(cap);
    }

    /// Caps QWND at twice the `total` of the paths' windows. Those windows then do the limiting,
    /// and the excess means that a path always finds a flow with room. While there are congestion
    /// marks, QWND limits as usual.
    pub(super) fn follow_paths(&mut self, total: u32, now: Time, rtt: Duration) {
        self.windows.set_cap(Some(self.windows.cap().min(total.saturating_mul(2))));
        self.hint_rtt_floor = rtt / HINT_SHARE;
        self.windows.set_doubling(!self.is_marking(now, rtt));
    }

    pub(super) fn activate(&mut self, flow: usize) {
        self.windows.activate(FlowId(flow as u16));
    }

    fn is_marking(&self, now: Time, rtt: Duration) -> bool {
        self.marked_at.is_some_and(|at| now - at <= MARKS_REMEMBERED_ROUNDS * rtt)
    }

    /// Whether the `backlog` fits the window, so that no rate is asked for (8.2.1).
    pub(super) fn fits(&self, backlog: u64) -> bool {
        backlog < self.windows.qwnd().into()
    }

    /// The rate to ask for otherwise.
    pub(super) fn desired_gbps(&self, rtt: Duration, link_gbps: u32) -> u32 {
        if self.in_fast_start() {
            link_gbps
        } else {
            desired_gbps(self.windows.qwnd(), rtt, self.mtu, link_gbps)
        }
    }

    /// The most new packets for one turn, of which `full_train` make a train.
    ///
    /// A turn is acknowledged as a whole, so it has left a switch's queue before the next turn
    /// comes. Where flows share a queue, those with long turns would therefore see less of it, and
    /// keep more than their share. So a turn has several trains only while there is window to
    /// spare, and while there are marks it is cut to [`TURN_SPAN`].
    pub(super) fn turn_limit(&self, now: Time, rtt: Duration, full_train: u16) -> u16 {
        let (rules, spare) = (&self.profile.flows, self.has_window_to_spare(now, rtt));
        if !rules.gather && !spare {
            return 1;
        }
        let span =
            || (f64::from(self.windows.qwnd()) * TURN_SPAN.div_duration_f64(rtt)).ceil() as u16;
        let limit = if self.is_marking(now, rtt) {
            span().clamp(1, full_train)
        } else if spare {
            span().max(full_train)
        } else {
            full_train
        };
        limit.min(rules.train)
    }

    /// Gives an active `flow` room for `packets` out of the widest window, if that has plenty and
    /// no recent mark or loss suggests that the flow's path is the reason why it is narrow.
    pub(super) fn widen(&mut self, flow: FlowId, packets: u16, now: Time) {
        if self.marked_at.max(self.lost_at).is_none_or(|at| now - at >= CALM_AFTER) {
            self.windows.widen(flow, packets);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_micros(100);

    /// Two planes' windows after a whole fast start.
    fn started() -> Congestion {
        let mut congestion = Congestion::new(Arc::default(), Mtu::Mtu4096, 2, Time::ZERO);
        while let Some((flow, quota)) = congestion.fast_start_flow(Time::ZERO, RTT, false) {
            congestion.on_new_data(flow, quota);
        }
        assert!(congestion.end_fast_start() && !congestion.end_fast_start());
        congestion
    }

    #[test]
    fn fast_start_spends_the_initial_window_and_lasts_one_round_trip() {
        assert_eq!(started().windows().qwnd(), Profile::local().congestion.initial_window);
        let congestion = Congestion::new(Arc::default(), Mtu::Mtu4096, 2, Time::ZERO);
        assert_eq!(congestion.fast_start_flow(Time::ZERO + 2 * RTT, RTT, false), None);
    }

    #[test]
    fn a_hint_caps_the_window_and_zero_leaves_it() {
        let mut congestion = started();
        for gbps in [1, 0] {
            congestion.on_hint(gbps);
            congestion.cap(&Rtt::new(RTT), 100, 0);
            assert_eq!(congestion.windows().cap(), 11);
        }
    }

    #[test]
    fn turns_shrink_when_the_window_limits_and_more_when_there_are_marks() {
        let (mut congestion, now) = (started(), Time::ZERO);
        assert_eq!(congestion.turn_limit(now, RTT, 15), 64);
        congestion.on_blocked(now);
        assert_eq!(congestion.turn_limit(now, RTT, 15), 15);
        congestion.on_mark(now);
        assert_eq!(congestion.turn_limit(now, 100 * RTT, 15), 3);
    }
}
