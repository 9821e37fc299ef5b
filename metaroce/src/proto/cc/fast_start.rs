//! Fast start: windows grow as packets are sent, before any ack (6.1.3).

use super::Windows;
use crate::profile::Congestion;
use crate::proto::Time;
use crate::wire::FlowId;

/// Lays the first packets over the flows as figures 6.2 and 6.3 do, a train at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FastStart {
    /// When the packets now in flight began to be sent.
    pub began: Time,
    /// How many flows are filled together: one for each port pair.
    group: usize,
    burst: u16,
    /// The most that may be sent in all.
    budget: u32,
}

impl FastStart {
    pub(crate) fn new(now: Time, rules: &Congestion, pairs: usize) -> Self {
        // Every port pair must get a flow before the budget is spent.
        let budget = rules.initial_window.max(pairs as u32);
        let share = budget / pairs.max(1) as u32;
        let burst = u32::from(rules.fast_start_burst).min(share) as u16;
        Self { began: now, group: pairs.max(1), burst, budget }
    }

    /// The flow for the next packets and how many it may take, or `None` if fast start is over.
    pub(crate) fn next(&self, windows: &Windows) -> Option<(FlowId, u16)> {
        let budget = self.budget.min(windows.cap().max(self.group as u32));
        let left = budget.saturating_sub(windows.qwnd()).min(u16::MAX.into()) as u16;
        let smallest = |flows: std::ops::Range<usize>| {
            flows.map(|flow| FlowId(flow as u16)).min_by_key(|&flow| windows.fwnd(flow))
        };
        let limit = windows.flow_limit();
        let unfilled = (0..limit)
            .step_by(self.group)
            .filter_map(|first| smallest(first..limit.min(first + self.group)))
            .find(|&flow| windows.fwnd(flow) < self.burst);
        let (flow, quota) = match unfilled {
            Some(flow) => (flow, self.burst - windows.fwnd(flow)),
            None => (smallest(0..limit)?, self.burst),
        };
        let quota = quota.min(left).min(windows.headroom(flow));
        (quota > 0).then_some((flow, quota))
    }
}
