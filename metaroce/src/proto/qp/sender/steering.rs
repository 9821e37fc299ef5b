//! The port pair and the source port that each flow sends on (7.1, 7.5).

use std::time::Duration;

use crate::profile::Failover;
use crate::proto::peer::Pairs;
use crate::proto::port::LocalPorts;
use crate::proto::{Counters, Time};
use crate::wire::{Bits256, FlowId};

/// The round trips between two searches for a better path, which is time for a good one to show.
const SEARCH_ROUNDS: u32 = 8;

/// What choosing a path needs from the device and the peer, and where changes are counted.
pub(super) struct Routing<'a> {
    pub pairs: &'a mut Pairs,
    pub ports: &'a mut LocalPorts,
    pub counters: &'a mut Counters,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    pub pair: usize,
    pub entropy: u16,
}

#[derive(Debug)]
pub(super) struct Steering {
    /// The pair of flow 0. It differs from queue pair to queue pair.
    base: usize,
    /// The pair that failover chose last.
    cursor: usize,
    /// The payload bytes that were sent on each pair.
    bytes_sent: Vec<u64>,
    paths: Vec<Path>,
    /// The pair whose window each flow counts against, and with how many packets.
    counted: Vec<(usize, u16)>,
    /// The flows that are to try another source port as soon as they are empty.
    searching: Bits256,
    searched_at: Time,
}

impl Steering {
    pub(super) fn new(pairs: usize, hash: u64, now: Time) -> Self {
        let (base, bytes_sent) = ((hash % pairs as u64) as usize, vec![0; pairs]);
        Self {
            base,
            cursor: base,
            bytes_sent,
            paths: Vec::new(),
            counted: Vec::new(),
            searching: Bits256::EMPTY,
            searched_at: now,
        }
    }

    /// The pair that `flow` uses whenever it can (7.5.3).
    pub(super) fn home(&self, flow: usize) -> usize {
        (self.base + flow) % self.bytes_sent.len()
    }

    pub(super) fn bytes_sent(&self, pair: usize) -> u64 {
        self.bytes_sent[pair]
    }

    pub(super) fn count_sent(&mut self, flow: usize, bytes: usize) {
        self.bytes_sent[self.paths[flow].pair] += bytes as u64;
    }

    pub(super) fn path(&self, flow: usize) -> Path {
        self.paths[flow]
    }

    /// Gives the flows up to `flow` a path, if they have none yet.
    pub(super) fn open_through(&mut self, flow: usize, routing: &mut Routing<'_>) {
        while self.paths.len() <= flow {
            let pair = self.home(self.paths.len());
            self.paths.push(Path { pair, entropy: self.unused_entropy(pair, routing) });
            self.counted.push((pair, 0));
        }
    }

    /// Counts `packets` of `flow` against the window of its present pair, instead of what it
    /// counted before.
    pub(super) fn recount(&mut self, flow: usize, packets: u16, pairs: &mut Pairs) {
        let pair = self.paths[flow].pair;
        let (former, before) = std::mem::replace(&mut self.counted[flow], (pair, packets));
        pairs.recount((former, before), (pair, packets));
    }

    /// An entropy value that none of our flows has on the local port of `pair`.
    fn unused_entropy(&self, pair: usize, routing: &mut Routing<'_>) -> u16 {
        let port = routing.pairs.get(pair).local;
        routing.ports.draw_entropy(|value| {
            self.paths
                .iter()
                .any(|it| it.entropy == value && routing.pairs.get(it.pair).local == port)
        })
    }

    pub(super) fn change_entropy(&mut self, flow: usize, routing: &mut Routing<'_>) {
        let old = self.paths[flow];
        let mut new = self.unused_entropy(old.pair, routing);
        if new == old.entropy {
            // Every value is in use, so share one: anything is better than the path that failed.
            new = routing.ports.draw_entropy(|value| value == old.entropy);
        }
        tracing::trace!(flow, from = old.entropy, to = new, "flow changes its source port");
        self.paths[flow].entropy = new;
        routing.counters.entropy_changes += 1;
    }

    fn move_to(&mut self, flow: usize, pair: usize, routing: &mut Routing<'_>) {
        tracing::trace!(
            flow,
            from = self.paths[flow].pair,
            to = pair,
            "flow changes its port pair"
        );
        self.paths[flow] = Path { pair, entropy: self.unused_entropy(pair, routing) };
        routing.counters.port_changes += 1;
    }

    /// Moves `flow` to another usable pair, and says whether there is one.
    fn fail_over(&mut self, flow: usize, routing: &mut Routing<'_>) -> bool {
        let other =
            routing.pairs.alternate(self.paths[flow].pair, self.cursor, routing.ports.ready());
        self.cursor = other.unwrap_or(self.cursor);
        other.map(|pair| self.move_to(flow, pair, routing)).is_some()
    }

    /// Gives `flow` a usable port pair for a retransmission, and says whether there is one.
    pub(super) fn steer_repair(&mut self, flow: usize, routing: &mut Routing<'_>) -> bool {
        routing.pairs.is_usable(self.paths[flow].pair, routing.ports.ready())
            || self.fail_over(flow, routing)
    }

    /// Puts `flow` where new data should go, and says whether it may take any.
    ///
    /// A flow moves only while it is `empty`. Otherwise new packets could overtake those on the old
    /// path, which would look like loss; so it takes no data until then.
    pub(super) fn steer_data(
        &mut self,
        flow: usize,
        empty: bool,
        routing: &mut Routing<'_>,
    ) -> bool {
        if self.searching.get(flow) {
            if !empty {
                return false;
            }
            self.searching.set(flow, false);
            self.change_entropy(flow, routing);
        }
        let (home, pair) = (self.home(flow), self.paths[flow].pair);
        if !routing.pairs.is_usable(home, routing.ports.ready()) {
            return routing.pairs.is_usable(pair, routing.ports.ready())
                || empty && self.fail_over(flow, routing);
        }
        if pair != home && empty {
            self.move_to(flow, home, routing);
        }
        pair == home || empty
    }

    /// Moves `flow` off its pair at once if only that pair has had no ack after `since`, because
    /// another source port would not help. Says whether it moved.
    pub(super) fn leave_dead_pair(
        &mut self,
        flow: usize,
        since: Time,
        now: Time,
        routing: &mut Routing<'_>,
    ) -> bool {
        let pair = self.paths[flow].pair;
        routing.pairs.is_alone_in_silence(pair, since) && {
            routing.pairs.on_silence(pair, since, now);
            self.fail_over(flow, routing)
        }
    }

    /// Called after `timeouts` in a row, with no ack after `since`. Tries another source port, and
    /// when that does not help, another port pair (4.8). Says whether the pair changed.
    pub(super) fn on_timeout(
        &mut self,
        flow: usize,
        (timeouts, since): (u32, Time),
        rules: &Failover,
        now: Time,
        routing: &mut Routing<'_>,
    ) -> bool {
        let tries_per_entropy = u32::from(rules.retries_before_entropy_change) + 1;
        if !timeouts.is_multiple_of(tries_per_entropy) {
            return false;
        }
        if (timeouts / tries_per_entropy).is_multiple_of(u32::from(rules.port_migration_limit) + 1)
        {
            routing.pairs.on_silence(self.paths[flow].pair, since, now);
            if self.fail_over(flow, routing) {
                return true;
            }
        }
        self.change_entropy(flow, routing);
        false
    }

    /// A path is congested, and ECMP may have left a link unused: now and then the `smallest` flow
    /// tries another source port (5.1). On an idle link it soon grows, and another takes its role.
    pub(super) fn on_congestion(
        &mut self,
        now: Time,
        rtt: Duration,
        smallest: impl FnOnce() -> Option<FlowId>,
    ) {
        if now - self.searched_at >= SEARCH_ROUNDS * rtt {
            self.searched_at = now;
            if let Some(flow) = smallest().filter(|flow| flow.index() < self.paths.len()) {
                self.searching.set(flow.index(), true);
            }
        }
    }

    pub(super) fn is_searching(&self, flow: usize) -> bool {
        self.searching.get(flow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;
    use crate::proto::Wiring;
    use crate::proto::cc::PathWindow;

    /// Runs `test` on four flows over two planes.
    fn with_flows(test: impl FnOnce(&mut Steering, &mut Routing<'_>)) {
        let peer = [([10, 0, 0, 2], 2766).into(), ([10, 1, 0, 2], 2766).into()];
        let pairs = &mut Pairs::new(&Wiring::planes().pairs(2, &peer), &PathWindow::new(1, 1));
        let (ports, counters) = (&mut LocalPorts::new(2, 100, 64), &mut Counters::default());
        let (mut steering, mut routing) =
            (Steering::new(2, 0, Time::ZERO), Routing { pairs, ports, counters });
        steering.open_through(3, &mut routing);
        test(&mut steering, &mut routing);
    }

    #[test]
    fn a_first_timeout_changes_the_source_port_and_a_second_the_plane() {
        with_flows(|steering, routing| {
            let (rules, first) = (Profile::local().failover, steering.path(0));
            assert!(!steering.on_timeout(0, (1, Time::ZERO), &rules, Time::ZERO, routing));
            assert!(steering.path(0).pair == 0 && steering.path(0).entropy != first.entropy);
            assert!(steering.on_timeout(0, (2, Time::ZERO), &rules, Time::ZERO, routing));
            assert_eq!(steering.path(0).pair, 1);
        });
    }

    #[test]
    fn a_flow_leaves_a_plane_and_returns_to_it_only_while_it_is_empty() {
        with_flows(|steering, routing| {
            for (up, pair) in [(false, 1), (true, 0)] {
                routing.ports.up.set(0, up);
                assert!(!steering.steer_data(2, false, routing) && steering.path(2).pair != pair);
                assert!(steering.steer_data(2, true, routing) && steering.path(2).pair == pair);
            }
        });
    }
}
