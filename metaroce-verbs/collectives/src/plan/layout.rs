//! The facts that schedules are chosen from. They are the same on all ranks of a group.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::schedule::Tuning;

/// The slowest path between two ranks.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// Its round-trip time.
    pub rtt: Duration,
    /// The rate at which a rank can send.
    pub gbps: u32,
}

impl Network {
    /// The bytes that a rank can send in one round trip. A hop costs as much as half of them.
    pub(super) fn flight(self) -> usize {
        (self.rtt.as_secs_f64() * f64::from(self.gbps) * 1e9 / 8.0).min(1e12) as usize
    }
}

/// A group of ranks, and where they are.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The ranks on each host.
    pub(super) hosts: Vec<Vec<usize>>,
    pub(super) ranks: usize,
    pub(super) network: Network,
    pub(super) tuning: Tuning,
}

impl Layout {
    /// `hosts` names the host of each rank in turn.
    pub fn new<H: Ord>(
        hosts: impl IntoIterator<Item = H>,
        network: Network,
        tuning: Tuning,
    ) -> Self {
        let mut by_name = BTreeMap::<H, Vec<usize>>::new();
        for (rank, host) in hosts.into_iter().enumerate() {
            by_name.entry(host).or_default().push(rank);
        }
        let mut hosts: Vec<_> = by_name.into_values().collect();
        hosts.sort_unstable();
        Self { ranks: hosts.iter().map(Vec::len).sum(), hosts, network, tuning }
    }

    /// The bytes that a call may have sent and not yet acknowledged.
    pub(super) fn window(&self) -> usize {
        (self.tuning.chunk_bytes * self.tuning.depth).max(2 * self.network.flight())
    }

    /// Whether there are several hosts, and ranks that share the link of one.
    pub(super) fn shares_links(&self) -> bool {
        (2..self.ranks).contains(&self.hosts.len())
    }

    /// All ranks, host by host, starting with `first`.
    pub(super) fn line_from(&self, first: usize) -> Vec<usize> {
        let home = self.hosts.iter().position(|host| host.contains(&first)).unwrap_or(0);
        let hosts = self.hosts[home..].iter().chain(&self.hosts[..home]);
        let others = hosts.flatten().copied().filter(|&rank| rank != first);
        std::iter::once(first).chain(others).collect()
    }
}
