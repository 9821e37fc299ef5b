//! Snapshots of an engine's state.

use std::time::Duration;

use super::{Counters, PairState, PortPair, QpState, Tally, Telemetry};
use crate::wire::{FlowId, Mtu, PortSet, QpNum, Tag};

/// A device at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineStats {
    /// The device's counts, with those of every queue pair that it has or had.
    pub counters: Counters,
    /// The connected queue pairs that exist, lowest first.
    pub qps: Vec<QpNum>,
    /// How many memory regions are registered.
    pub regions: usize,
    /// How many ranges of leasable regions are in use by messages or posted work.
    pub pinned_ranges: usize,
    /// The ports whose link is up.
    pub ports_up: PortSet,
    /// The ports that an operator has drained.
    pub ports_drained: PortSet,
    /// The counters that congestion controllers keep.
    pub telemetry: Telemetry,
}

/// A queue pair at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpStats {
    /// Its state.
    pub state: QpState,
    /// Its peer, once it is connected.
    pub dest_qp_num: Option<QpNum>,
    /// Whether the peer has said that it closed its end, which one that crashed has not.
    pub peer_closed: bool,
    /// Its MTU.
    pub mtu: Mtu,
    /// The tags that are in error.
    pub failed_tags: Vec<Tag>,
    /// Its counts.
    pub counters: Counters,
    /// Whether it is in fast start.
    pub fast_start: bool,
    /// QWND, in packets.
    pub qwnd: u32,
    /// The cap on QWND.
    pub qwnd_max: u32,
    /// The peer's latest rate hint in Gbit/s, or zero.
    pub target_gbps: u16,
    /// The smoothed round-trip time, once one is measured.
    pub srtt: Option<Duration>,
    /// The least round-trip time.
    pub min_rtt: Option<Duration>,
    /// The transmit flows that were ever opened.
    pub flows: Vec<FlowStats>,
    /// Its port pairs.
    pub pairs: Vec<PairStats>,
}

impl QpStats {
    /// What is left to say of a queue pair that has been destroyed.
    #[doc(hidden)]
    pub fn destroyed() -> Self {
        Self {
            state: QpState::Error,
            dest_qp_num: None,
            peer_closed: false,
            mtu: Mtu::default(),
            failed_tags: Vec::new(),
            counters: Counters::default(),
            fast_start: false,
            qwnd: 0,
            qwnd_max: 0,
            target_gbps: 0,
            srtt: None,
            min_rtt: None,
            flows: Vec::new(),
            pairs: Vec::new(),
        }
    }
}

/// A transmit flow at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowStats {
    /// Its number.
    pub id: FlowId,
    /// Its place in [`QpStats::pairs`].
    pub pair: usize,
    /// What selects its source port.
    pub entropy: u16,
    /// FWND, in packets; zero while it is inactive.
    pub fwnd: u16,
    /// Its packets that are not yet acknowledged.
    pub in_flight: u16,
    /// Its smoothed round-trip time, once one is measured.
    pub srtt: Option<Duration>,
    /// What became of its packets.
    pub tally: Tally,
}

/// A port pair at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PairStats {
    /// Its ends.
    pub pair: PortPair,
    /// Whether it is in use, or why not.
    pub state: PairState,
    /// The payload bytes that were sent on it.
    pub bytes_sent: u64,
}
