//! Runs the programmable controller, about once a round trip (6.2).

use super::congestion::Congestion;
use super::flows::Flows;
use super::loss::LossTimers;
use crate::profile::{Algorithm, Profile};
use crate::proto::qp::context::Context;
use crate::proto::{Controller, Controls, DelayController, FlowSignals, Signals, Tally, Time};
use crate::wire::FlowId;

#[derive(Debug, Default)]
pub(super) struct Evaluation {
    /// The controller that the profile asks for. The application's takes its place.
    built_in: Option<Box<dyn Controller>>,
    last: Option<Time>,
    /// Each flow's tally at that time.
    seen: Vec<Tally>,
    /// Kept between evaluations so that they allocate nothing.
    signals: Vec<FlowSignals>,
}

impl Evaluation {
    pub(super) fn new(profile: &Profile) -> Self {
        let built_in: Option<Box<dyn Controller>> = match profile.congestion.algorithm {
            Algorithm::Baseline => None,
            Algorithm::Delay => {
                Some(Box::new(DelayController::new(profile.congestion.target_delay)))
            }
        };
        Self { built_in, ..Self::default() }
    }

    pub(super) fn run_if_due(
        &mut self,
        cx: &mut Context<'_>,
        flows: &Flows,
        timers: &LossTimers,
        congestion: &mut Congestion,
    ) {
        let Some(controller) = cx.controller.as_mut().or(self.built_in.as_mut()) else { return };
        let (now, target_gbps) = (cx.host.now, congestion.target_gbps());
        let (Some(rtt), Some(windows)) = (timers.measured(), congestion.controllable()) else {
            return;
        };
        let elapsed = self.last.map(|last| now - last);
        if elapsed.is_some_and(|elapsed| elapsed < rtt.smoothed()) {
            return;
        }
        self.last = Some(now);
        self.seen.resize(flows.len(), Tally::default());
        self.signals.clear();
        self.signals.extend(self.seen.iter_mut().enumerate().map(|(flow, seen)| {
            let (id, rtt) = (FlowId(flow as u16), timers.measured_on(flow));
            FlowSignals {
                id,
                fwnd: windows.fwnd(id),
                in_flight: flows.window(flow).outstanding(),
                srtt: rtt.map(|rtt| rtt.smoothed()),
                mdev: rtt.map(|rtt| rtt.deviation()),
                tally: flows.tally(flow) - std::mem::replace(seen, flows.tally(flow)),
            }
        }));
        let signals = Signals {
            now,
            elapsed: elapsed.unwrap_or_default(),
            qwnd: windows.qwnd(),
            qwnd_fraction: windows.fraction(),
            qwnd_max: windows.cap(),
            in_flight: self.signals.iter().map(|flow| u32::from(flow.in_flight)).sum(),
            min_rtt: rtt.least(),
            srtt: rtt.smoothed(),
            mdev: rtt.deviation(),
            latest_rtt: rtt.latest(),
            target_gbps,
            unsent: cx.queues.tags().iter().map(|queues| queues.unsent()).sum(),
            tally: self.signals.iter().fold(Tally::default(), |sum, flow| sum + flow.tally),
            flows: &self.signals,
        };
        Controls::run(&mut **controller, &signals, windows, &mut cx.host.telemetry);
        tracing::trace!(qp = %cx.ends.ours, from = signals.qwnd, to = windows.qwnd(), "controller ran");
    }
}
