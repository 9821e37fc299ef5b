//! QWND and the flow windows that it is the sum of (6.1), and their cap by rate hints (6.3.3).

use super::Gains;
use super::balance::Balance;
use crate::profile::Profile;
use crate::proto::Counters;
use crate::wire::{Bits256, FlowId};

/// However small the cap, one flow's trouble must not stop them all.
const MIN_FLOWS_AT_CAP: u32 = 2;
/// With adaptive congestion control, more flows than this are used only when the window is too
/// large for these. Otherwise they would only shorten the trains.
const SPREAD: u32 = 16;

/// What one ack says about one flow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Feedback {
    /// Packets newly delivered.
    pub acked: u32,
    /// Packets reported as marked.
    pub marked: u32,
    /// Whether the window held the sender back while they were in flight.
    pub window_limited: bool,
    /// Whether they took longer than the queue pair's smoothed round trip.
    pub slow: bool,
    /// The flow's smoothed round trip as a multiple of the queue pair's.
    pub relative_rtt: f64,
    /// Their round trip as a multiple of the least on their port pair.
    pub stretch: f64,
}

#[derive(Debug)]
pub(crate) struct Windows {
    pub gains: Gains,
    /// FWND of each flow that may be used.
    flows: Vec<u16>,
    /// The flows whose FWND is zero.
    inactive: Bits256,
    active: u32,
    /// QWND: always the sum of `flows`.
    total: u32,
    /// The part of a packet that QWND has gained and no flow has claimed.
    fraction: f64,
    /// QWND_max.
    cap: u32,
    /// Below this, QWND doubles each round trip, since fast start or the path windows already allow
    /// that much.
    catch_up_to: u32,
    /// The new flow that gets all increases for now (7.4.2).
    chosen: Option<FlowId>,
    balance: Balance,
    /// Flows below this number are kept active if at all possible, since each has its own port pair.
    essential: usize,
    /// What [`take_growth`](Self::take_growth) will report.
    grown: Bits256,
    activated: Option<FlowId>,
    min: u32,
    flow_max: u16,
    floor: u16,
    burst: u16,
    average: u32,
    /// How many flows are started for an `average` window. Later ones need half of FWND_max.
    spread: u32,
    skip_slow: bool,
    /// Whether there are several planes, each with a window of its own.
    follows_planes: bool,
}

impl Windows {
    /// All windows at zero, as fast start wants them.
    pub(crate) fn new(profile: &Profile, flows: usize, pairs: usize) -> Self {
        let congestion = &profile.congestion;
        Self {
            gains: Gains::of(profile),
            flows: vec![0; flows],
            inactive: (0..flows).collect(),
            active: 0,
            total: 0,
            fraction: 0.0,
            cap: congestion.initial_window.max(congestion.qwnd_min),
            catch_up_to: if congestion.catch_up { congestion.initial_window } else { 0 },
            chosen: None,
            balance: Balance::new(congestion.rtt_tolerance),
            essential: pairs,
            grown: Bits256::EMPTY,
            activated: None,
            min: congestion.qwnd_min,
            flow_max: congestion.fwnd_max,
            floor: profile.rate.fwnd_floor,
            burst: congestion.fast_start_burst.min(congestion.fwnd_max),
            average: profile.flows.average_window.min(congestion.fwnd_max / 2).into(),
            spread: if super::is_adaptive(profile) { SPREAD } else { u32::MAX },
            skip_slow: congestion.skip_slow_flows,
            follows_planes: pairs > 1 && super::is_adaptive(profile),
        }
    }

    pub(crate) fn qwnd(&self) -> u32 {
        self.total
    }

    pub(crate) fn fraction(&self) -> f64 {
        self.fraction
    }

    pub(crate) fn cap(&self) -> u32 {
        self.cap
    }

    /// How many flows may be used.
    pub(crate) fn flow_limit(&self) -> usize {
        self.flows.len()
    }

    pub(crate) fn fwnd(&self, flow: FlowId) -> u16 {
        self.flows.get(flow.index()).copied().unwrap_or(0)
    }

    /// How much more window `flow` could take.
    pub(crate) fn headroom(&self, flow: FlowId) -> u16 {
        self.flow_max - self.fwnd(flow)
    }

    /// The flows that have gained window since this was last asked, and one that was activated.
    pub(crate) fn take_growth(&mut self) -> (Bits256, Option<FlowId>) {
        (std::mem::take(&mut self.grown), self.activated.take())
    }

    /// Gives an active `flow` room for `packets` out of the widest window, if that has plenty.
    pub(crate) fn widen(&mut self, flow: FlowId, packets: u16) {
        if (1..packets).contains(&self.fwnd(flow)) {
            let flows = (0..self.flows.len() as u16).map(FlowId);
            let widest = flows.max_by_key(|&flow| self.fwnd(flow)).unwrap_or(flow);
            let lacking = (packets - self.fwnd(flow)).min(self.headroom(flow));
            if self.fwnd(widest) >= packets + lacking {
                self.transfer(widest, flow, lacking);
            }
        }
    }

    /// Over how many flows a window of ordinary size is spread.
    pub(crate) fn spread(&self) -> u32 {
        self.spread.min(self.flows.len() as u32)
    }

    /// Lets QWND double up to its cap, or stops that.
    pub(crate) fn set_doubling(&mut self, on: bool) {
        self.catch_up_to = if on { self.cap } else { 0 };
    }

    /// Gives `flow` the window of a new flow, unless it has more.
    pub(crate) fn activate(&mut self, flow: FlowId) {
        self.set(flow, self.fwnd(flow).max(self.burst));
    }

    /// Sets QWND_max, or lifts it. QWND follows as acks arrive, not at once.
    pub(crate) fn set_cap(&mut self, cap: Option<u32>) {
        let all = self.flows.len() as u32 * u32::from(self.flow_max);
        self.cap = cap.unwrap_or(all).min(all).max(self.min);
    }

    /// The one place where a window changes, so that QWND stays their sum.
    pub(crate) fn set(&mut self, flow: FlowId, fwnd: u16) {
        let Some(window) = self.flows.get_mut(flow.index()) else { return };
        let fwnd = fwnd.min(self.flow_max);
        let before = std::mem::replace(window, fwnd);
        self.total = self.total - u32::from(before) + u32::from(fwnd);
        self.active = self.active - u32::from(before > 0) + u32::from(fwnd > 0);
        self.inactive.set(flow.index(), fwnd == 0);
        if fwnd > before {
            self.grown.set(flow.index(), true);
        }
    }

    /// Gives the lowest flows whatever QWND lacks of QWND_min.
    pub(crate) fn raise_to_min(&mut self) {
        for flow in (0..self.flows.len() as u16).map(FlowId) {
            let lacking = self.min.saturating_sub(self.total).min(self.headroom(flow).into());
            if lacking == 0 && self.total >= self.min {
                return;
            }
            self.set(flow, self.fwnd(flow) + lacking as u16);
        }
    }

    /// Takes all windows back, for another fast start.
    pub(crate) fn clear(&mut self) {
        (0..self.flows.len() as u16).for_each(|flow| self.set(FlowId(flow), 0));
        self.fraction = 0.0;
        self.chosen = None;
    }

    /// Keeps the first `count` flows and shares the others' windows among them (8.5.6).
    pub(crate) fn keep_flows(&mut self, count: u16) {
        for flow in (count..self.flows.len() as u16).map(FlowId) {
            let recipient = FlowId(flow.0 % count);
            self.set(recipient, self.fwnd(recipient) + self.fwnd(flow));
            self.set(flow, 0);
            self.inactive.set(flow.index(), false);
        }
        self.flows.truncate(count.into());
        self.chosen = None;
    }

    pub(crate) fn on_ack(&mut self, flow: FlowId, feedback: Feedback, counters: &mut Counters) {
        // While a hint is shrinking the window, marks add nothing (6.3.4).
        if self.total > self.cap && !self.is_protected(flow) {
            return self.converge(flow, feedback.acked, counters);
        }
        if feedback.marked > 0 {
            self.congested(flow, self.gains.beta * f64::from(feedback.marked), counters);
        }
        let clean = feedback.acked.saturating_sub(feedback.marked);
        // Above the cap, what a protected flow gained would undo the others' half steps down.
        if clean > 0 && feedback.window_limited && self.total <= self.cap {
            self.increase(flow, clean, feedback.slow, counters);
        }
        if self.skip_slow
            && feedback.window_limited
            && self.fwnd(flow) > 0
            && let Some((donor, packets)) = self.balance.on_ack(flow, feedback)
            && feedback.marked == 0
        {
            self.transfer(donor, flow, packets);
        }
    }

    /// Moves up to `packets` from `donor`, which stays active, to `recipient`.
    fn transfer(&mut self, donor: FlowId, recipient: FlowId, packets: u16) {
        let moved = packets.min(self.fwnd(donor).saturating_sub(1)).min(self.headroom(recipient));
        self.set(donor, self.fwnd(donor) - moved);
        self.set(recipient, self.fwnd(recipient) + moved);
    }

    /// The active flow with the least window, if there are more flows than port pairs.
    pub(crate) fn smallest(&self) -> Option<FlowId> {
        let flows =
            (0..self.flows.len() as u16).rev().map(FlowId).filter(|&flow| self.fwnd(flow) > 0);
        flows.min_by_key(|&flow| self.fwnd(flow)).filter(|_| self.active as usize > self.essential)
    }

    pub(crate) fn on_loss(&mut self, flow: FlowId, counters: &mut Counters) {
        self.congested(flow, self.gains.lambda, counters);
    }

    fn congested(&mut self, flow: FlowId, amount: f64, counters: &mut Counters) {
        self.chosen.take_if(|chosen| *chosen == flow);
        self.decrease(flow, amount, counters);
    }

    fn decrease(&mut self, flow: FlowId, amount: f64, counters: &mut Counters) {
        self.catch_up_to = 0;
        self.fraction -= amount;
        while self.fraction < 0.0 {
            if self.total <= self.min || self.fwnd(flow) == 0 {
                counters.qwnd_min_hits += u64::from(self.total <= self.min);
                self.fraction = 0.0;
            } else {
                self.set(flow, self.fwnd(flow) - 1);
                self.fraction += 1.0;
            }
        }
    }

    fn is_protected(&self, flow: FlowId) -> bool {
        let (id, fwnd) = (u32::from(flow.0), self.fwnd(flow));
        // A flow keeps its even share of the cap. Otherwise the flows that are acknowledged first
        // would lose all their window, and their planes would idle.
        let has_only_its_share = || {
            let flows = self.useful_flows(self.cap);
            let kept_by_others = self.active.saturating_sub(flows) * u32::from(self.floor);
            id < flows && u32::from(fwnd) <= self.cap.saturating_sub(kept_by_others) / flows
        };
        (self.total > id * u32::from(self.floor) && fwnd <= self.floor)
            || (self.skip_slow && has_only_its_share())
    }

    fn wide(&self) -> u32 {
        self.flow_max.div_ceil(2).into()
    }

    /// How many flows a window of `qwnd` is enough for.
    fn useful_flows(&self, qwnd: u32) -> u32 {
        let needed = self.spread.max(qwnd.div_ceil(self.wide()));
        let flows = qwnd.div_ceil(self.average.max(1)).min(needed).max(self.essential as u32);
        flows.max(MIN_FLOWS_AT_CAP).min(self.flows.len() as u32)
    }

    /// Moves QWND down towards its cap: the waiting and rate-halving phases.
    fn converge(&mut self, flow: FlowId, acked: u32, counters: &mut Counters) {
        let before = self.fwnd(flow);
        for _ in 0..acked {
            if self.total <= self.cap || self.is_protected(flow) {
                break;
            }
            self.decrease(flow, if self.total > 2 * self.cap { 1.0 } else { 0.5 }, counters);
        }
        counters.rate_reductions += u64::from(before - self.fwnd(flow));
        counters.rate_deactivations += u64::from(before > 0 && self.fwnd(flow) == 0);
    }

    fn increase(&mut self, flow: FlowId, acked: u32, slow: bool, counters: &mut Counters) {
        let total = f64::from(self.total.max(1));
        let behind = self.total < self.catch_up_to && self.gains.epsilon > 0.0;
        let per_round = if behind { total } else { self.gains.epsilon.min(total) };
        let gain = f64::from(acked) * per_round / total;
        // What no flow claims is kept, but no more than a round trip's worth.
        self.fraction = (self.fraction + gain).min(self.gains.epsilon.max(gain) + 1.0);
        while self.fraction >= 1.0 {
            if self.total >= self.cap {
                counters.qwnd_max_hits += 1;
                self.fraction = self.fraction.fract();
                return self.share_at_cap(flow);
            }
            let Some(claimant) = self.claimant(flow, slow) else { return };
            self.set(claimant, self.fwnd(claimant) + 1);
            self.fraction -= 1.0;
        }
    }

    /// The flow that gets the next whole packet of window.
    fn claimant(&mut self, acked: FlowId, slow: bool) -> Option<FlowId> {
        let eligible =
            !(slow && self.skip_slow) && self.fwnd(acked) > 0 && self.headroom(acked) > 0;
        self.bootstrapping(self.headroom(acked) == 0).or(eligible.then_some(acked))
    }

    /// With no growth to hand out, a new flow is fed from a larger one, and flows that the cap
    /// leaves no useful window for are folded into the others.
    fn share_at_cap(&mut self, donor: FlowId) {
        let useful = self.useful_flows(self.total);
        if u32::from(donor.0) >= useful && self.total == self.cap {
            let recipient = FlowId(donor.0 % useful as u16);
            let moved = self.fwnd(donor).min(self.headroom(recipient));
            self.set(donor, self.fwnd(donor) - moved);
            self.set(recipient, self.fwnd(recipient) + moved);
        } else if let Some(chosen) = self.bootstrapping(false)
            && self.fwnd(donor) > self.fwnd(chosen) + 1
        {
            self.transfer(donor, chosen, 1);
        } else {
            self.chosen = None;
        }
    }

    /// The flow that is being brought up. The next starts when QWND affords it. With adaptive
    /// control it also starts when a flow is `full`: QWND may then be small only because other
    /// planes are slow.
    fn bootstrapping(&mut self, full: bool) -> Option<FlowId> {
        // With many port pairs and little window, each gets its share before any gets a burst.
        let share = (self.total / self.essential.max(1) as u32).clamp(1, self.burst.into());
        if self.chosen.is_none_or(|chosen| u32::from(self.fwnd(chosen)) >= share) {
            let each = if self.active < self.spread { self.average } else { self.wide() };
            let affordable = full && self.follows_planes || each * (self.active + 1) < self.total;
            let lowest =
                self.inactive.first_from(0).filter(|&flow| affordable || flow < self.essential);
            self.chosen = lowest.map(|flow| FlowId(flow as u16));
            self.activated = self.chosen.or(self.activated);
        }
        self.chosen
    }
}
