//! The transmit side's state: its flows and their windows.

use std::time::Duration;

use crate::profile::Profile;
use crate::proto::cc::{FastStart, Windows};
use crate::proto::flow::{FlowTimer, Rtt, TxWindow};
use crate::proto::message::Frame;
use crate::proto::port::{LocalPorts, Pairs};
use crate::proto::{DelayController, FlowSignals, FlowStats, PortPair, Tally, Time};
use crate::wire::{Bits256, FlowId, Fsn};

#[derive(Debug)]
pub(super) struct Flow {
    pub window: TxWindow<Frame>,
    pub timer: FlowTimer,
    pub rtt: Option<Rtt>,
    pub pair: usize,
    pub entropy: u16,
    /// Whether it is to change its entropy as soon as it is empty.
    pub scouting: bool,
    /// Its part of the sender's `in_flight`.
    counted: u16,
    pub tally: Tally,
    /// The tally when a controller last saw it.
    pub evaluated: Tally,
}

/// The peer's queue pair is not ready (8.5.6).
#[derive(Clone, Copy, Debug)]
pub(super) struct Hrnr {
    /// When it first said so.
    pub since: Time,
    /// When to try again; nothing while we are trying.
    pub until: Option<Time>,
    pub retries: u32,
}

#[derive(Debug)]
pub(super) struct Sender {
    /// The flows that were ever used, and all below them.
    pub flows: Vec<Flow>,
    pub first_fsn: Fsn,
    pub reused: bool,
    pub windows: Windows,
    pub fast_start: Option<FastStart>,
    pub pairs: Pairs,
    pub rtt: Option<Rtt>,
    /// What stands in for `rtt` before the first sample, and the most that its timeout may be.
    pub assumed_rtt: Rtt,
    pub first_rto_limit: Duration,
    /// The round trip of an echo, which passes the queues that data waits in.
    pub echo_rtt: Option<Duration>,
    /// The peer's latest rate hint.
    pub target_gbps: u16,
    pub hrnr: Option<Hrnr>,
    /// Supersets of the flows that can take new data, and of those that can retransmit.
    pub open: Bits256,
    pub repairing: Bits256,
    /// The flows that have unsettled packets.
    pub busy: Bits256,
    /// The packets in the network over all flows, as of when each was last touched.
    pub in_flight: u32,
    /// Whether a flow has timed out since the last ack.
    pub timed_out: bool,
    /// The flow that had the last turn.
    pub turn: usize,
    /// When data last had to wait for window, and when any was last sent.
    pub blocked_at: Option<Time>,
    pub sent_at: Time,
    /// When a turn was last cut short by its flow's window, though other flows had some.
    pub cramped_at: Option<Time>,
    /// When the peer last reported a mark, and when a packet was last found lost.
    pub marked_at: Option<Time>,
    pub lost_at: Option<Time>,
    /// When the peer was last heard or began to owe an ack, and until when no timer expires.
    pub heard_at: Time,
    pub patient_until: Time,
    /// When a flow was last sent to look for another path.
    pub scouted_at: Time,
    /// When QWND was last above its minimum.
    pub roomy_at: Time,
    /// When the shunned port pairs are next probed.
    pub probe_at: Option<Time>,
    /// The controller that the profile asks for, and when a controller last ran.
    pub built_in: Option<DelayController>,
    pub evaluated_at: Option<Time>,
    /// Kept between evaluations so that they allocate nothing.
    pub flow_signals: Vec<FlowSignals>,
}

impl Sender {
    pub(super) fn unconnected(profile: &Profile) -> Self {
        Self::with_flows(profile, 0, Pairs::default(), Time::ZERO)
    }

    pub(super) fn new(profile: &Profile, pairs: &[PortPair], hash: u64, now: Time) -> Self {
        let flows = usize::from(profile.flows.transmit).max(pairs.len());
        Self::with_flows(profile, flows, Pairs::new(pairs, hash), now)
    }

    fn with_flows(profile: &Profile, flows: usize, pairs: Pairs, now: Time) -> Self {
        Self {
            flows: Vec::new(),
            first_fsn: Fsn(0),
            reused: false,
            windows: Windows::new(profile, flows, pairs.len()),
            fast_start: Some(FastStart::new(now, &profile.congestion, pairs.len())),
            pairs,
            rtt: None,
            assumed_rtt: Rtt::new(profile.recovery.default_rtt),
            first_rto_limit: Duration::MAX,
            echo_rtt: None,
            target_gbps: 0,
            hrnr: None,
            open: Bits256::EMPTY,
            repairing: Bits256::EMPTY,
            busy: Bits256::EMPTY,
            in_flight: 0,
            timed_out: false,
            turn: 0,
            blocked_at: None,
            cramped_at: None,
            sent_at: now,
            marked_at: None,
            lost_at: None,
            heard_at: now,
            patient_until: now,
            scouted_at: now,
            roomy_at: now,
            probe_at: None,
            built_in: None,
            evaluated_at: None,
            flow_signals: Vec::new(),
        }
    }

    /// The queue pair's estimate, or the profile's guess.
    pub(super) fn qp_rtt(&self) -> Rtt {
        self.rtt.unwrap_or(self.assumed_rtt)
    }

    /// The best estimate for one flow.
    pub(super) fn flow_rtt(&self, flow: usize) -> Rtt {
        self.flows[flow].rtt.unwrap_or_else(|| self.qp_rtt())
    }

    pub(super) fn rto(&self, flow: usize, profile: &Profile) -> Duration {
        let rto = self.flow_rtt(flow).rto(&profile.recovery);
        if self.rtt.is_some() { rto } else { rto.min(self.first_rto_limit) }
    }

    /// Whether an HRNR is holding all requests.
    pub(super) fn is_held(&self) -> bool {
        self.hrnr.is_some_and(|hrnr| hrnr.until.is_some())
    }

    /// Whether a request that an HRNR turned away keeps some flow from sending any more.
    pub(super) fn is_stopped_by_hrnr(&self) -> bool {
        self.hrnr.is_some() && self.busy.iter().any(|flow| self.flows[flow].window.room() == 0)
    }

    /// Creates the flows up to `flow` that do not exist yet.
    pub(super) fn open_through(&mut self, flow: usize, ports: &mut LocalPorts) {
        while self.flows.len() <= flow {
            let pair = self.pairs.home(FlowId(self.flows.len() as u16));
            let entropy = self.unused_entropy(pair, ports);
            self.flows.push(Flow {
                window: TxWindow::new(self.first_fsn, self.reused),
                timer: FlowTimer::default(),
                rtt: None,
                pair,
                entropy,
                scouting: false,
                counted: 0,
                tally: Tally::default(),
                evaluated: Tally::default(),
            });
        }
    }

    /// Makes the scheduler look at `flow` again.
    pub(super) fn touch(&mut self, flow: usize) {
        let Flow { window, counted, .. } = &mut self.flows[flow];
        self.in_flight -= u32::from(std::mem::replace(counted, window.in_flight()));
        self.in_flight += u32::from(*counted);
        self.open.set(flow, true);
        self.repairing.set(flow, window.has_lost());
        self.busy.set(flow, !window.is_empty());
    }

    pub(super) fn touch_all(&mut self) {
        self.open = (0..self.windows.flow_limit()).collect();
        (0..self.flows.len()).for_each(|flow| self.touch(flow));
    }

    /// Gives up the frames that `give_up` picks, by flow and frame.
    pub(super) fn abandon(&mut self, mut give_up: impl FnMut(usize, Frame) -> bool) {
        for flow in self.busy.iter() {
            self.flows[flow].window.abandon(|frame| give_up(flow, frame));
            self.touch(flow);
        }
    }

    pub(super) fn end_fast_start(&mut self) {
        if self.fast_start.take().is_some() {
            self.windows.raise_to_min();
            self.touch_all();
        }
    }

    pub(super) fn flow_stats(&self) -> Vec<FlowStats> {
        let stats = |(id, flow): (FlowId, &Flow)| FlowStats {
            id,
            pair: flow.pair,
            entropy: flow.entropy,
            fwnd: self.windows.fwnd(id),
            in_flight: flow.window.outstanding(),
            srtt: flow.rtt.map(|rtt| rtt.smoothed()),
            tally: flow.tally,
        };
        (0..).map(FlowId).zip(&self.flows).map(stats).collect()
    }
}
