//! A queue pair's port pairs: which are usable, and where a flow goes when its own is not (7.5).

use std::time::Duration;

use super::PortPair;
use super::health::{Complaint, Health};
use crate::profile::Failover;
use crate::proto::{Arrival, PairStats, Time};
use crate::wire::{Bits256, FlowId, PortSet};

/// Whether a port pair carries data, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PairState {
    /// It is in use.
    Up,
    /// Our port is down or drained.
    LocalDown,
    /// The peer says that its port is down or drained.
    RemoteDown,
    /// It stopped answering, and is being probed.
    Silent,
    /// It loses far more than the others, and is being probed.
    Lossy,
}

#[derive(Debug)]
struct Pair {
    ends: PortPair,
    health: Health,
    /// When the peer last said that its port is down, while we still believe that.
    remote_down_at: Option<Time>,
    least_rtt: Duration,
    bytes_sent: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Pairs {
    pairs: Vec<Pair>,
    /// The pair of flow 0.
    base: usize,
    /// The last pair chosen by failover, which counts down from the base.
    cursor: usize,
    /// How many are silent or lossy.
    shunned: usize,
    /// An Active Port Set that is fully applied, so that repeats of it cost nothing.
    applied: Option<PortSet>,
    /// When those that are out of use are next sent an echo.
    probe_at: Option<Time>,
}

impl Pairs {
    pub(crate) fn new(ends: &[PortPair], hash: u64) -> Self {
        let base = (hash % ends.len().max(1) as u64) as usize;
        let pairs = ends
            .iter()
            .map(|&ends| Pair {
                ends,
                health: Health::default(),
                remote_down_at: None,
                least_rtt: Duration::MAX,
                bytes_sent: 0,
            })
            .collect();
        Self { pairs, base, cursor: base, shunned: 0, applied: None, probe_at: None }
    }

    pub(crate) fn len(&self) -> usize {
        self.pairs.len()
    }

    pub(crate) fn get(&self, pair: usize) -> PortPair {
        self.pairs[pair].ends
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = PortPair> {
        self.pairs.iter().map(|pair| pair.ends)
    }

    /// The pair that `flow` uses whenever it can (7.5.3).
    pub(crate) fn home(&self, flow: FlowId) -> usize {
        (self.base + flow.index()) % self.pairs.len()
    }

    pub(crate) fn state(&self, pair: usize, ready: PortSet) -> PairState {
        let pair = &self.pairs[pair];
        if !ready.contains(pair.ends.local) {
            PairState::LocalDown
        } else if pair.remote_down_at.is_some() {
            PairState::RemoteDown
        } else {
            match pair.health.complaint() {
                Some(Complaint::Silent) => PairState::Silent,
                Some(Complaint::Lossy) => PairState::Lossy,
                None => PairState::Up,
            }
        }
    }

    /// Whether data may go on `pair`. When none is up, any with a working local port is tried,
    /// since only an answer could tell us more.
    pub(crate) fn is_usable(&self, pair: usize, ready: PortSet) -> bool {
        match self.state(pair, ready) {
            PairState::Up => true,
            PairState::LocalDown => false,
            _ => (0..self.len()).all(|other| self.state(other, ready) != PairState::Up),
        }
    }

    /// Another usable pair than `failed`, keeping its working end if the wiring allows (7.5.4).
    pub(crate) fn alternate(&mut self, failed: usize, ready: PortSet) -> Option<usize> {
        let (count, ends, why) = (self.len(), self.get(failed), self.state(failed, ready));
        let candidates = (1..=count)
            .map(|step| (self.cursor + count - step) % count)
            .filter(|&pair| pair != failed && self.is_usable(pair, ready));
        let keeps_working_end = |&pair: &usize| match why {
            PairState::LocalDown => self.get(pair).remote == ends.remote,
            PairState::RemoteDown => self.get(pair).local == ends.local,
            // Either end may be at fault, so leave both behind.
            _ => self.get(pair).local != ends.local && self.get(pair).remote != ends.remote,
        };
        let choice =
            candidates.clone().find(keeps_working_end).or_else(|| candidates.clone().next())?;
        self.cursor = choice;
        Some(choice)
    }

    /// The least round trip on `pair`, `sample` included.
    pub(crate) fn least_rtt(&mut self, pair: usize, sample: Duration) -> Duration {
        let least = &mut self.pairs[pair].least_rtt;
        *least = sample.min(*least);
        *least
    }

    pub(crate) fn count_sent(&mut self, pair: usize, bytes: usize) {
        self.pairs[pair].bytes_sent += bytes as u64;
    }

    pub(crate) fn count_delivered(&mut self, pair: usize, packets: u32) {
        self.pairs[pair].health.count_delivered(packets);
    }

    /// Counts runs of lost packets, and takes `pair` out of use if the others do far better.
    pub(crate) fn count_lost(&mut self, pair: usize, runs: u32, now: Time, ready: PortSet) {
        self.pairs[pair].health.count_lost(runs);
        let others = || {
            let up = (0..self.len())
                .filter(|&other| other != pair && self.state(other, ready) == PairState::Up);
            let (count, sum) = up.fold((0.0, 0.0), |(count, sum), other| {
                (count + 1.0, sum + self.pairs[other].health.loss())
            });
            (count > 0.0).then(|| sum / count)
        };
        if runs > 0 && self.pairs[pair].health.is_lossy(others) {
            self.shun(pair, Complaint::Lossy, now);
        }
    }

    /// Takes `pair` out of use until it answers again.
    pub(crate) fn mark_silent(&mut self, pair: usize, now: Time) {
        if self.len() > 1 {
            self.shun(pair, Complaint::Silent, now);
        }
    }

    fn shun(&mut self, pair: usize, why: Complaint, now: Time) {
        let Pair { ends, health, .. } = &mut self.pairs[pair];
        if health.complaint().is_none() {
            self.shunned += 1;
            tracing::info!(port = ends.local, peer = %ends.addr, ?why, "port pair is out of use");
        }
        health.shun(why, now);
    }

    pub(crate) fn probe_at(&self) -> Option<Time> {
        self.probe_at
    }

    /// Has the pairs that are out of use probed by `at`, if there are any.
    pub(crate) fn keep_probing(&mut self, at: Time) {
        if self.shunned > 0 {
            self.probe_at.get_or_insert(at);
        }
    }

    /// The pairs to send an echo on now. Echoes cost no stall, as data on a dead plane would. They
    /// go on only while the queue pair is `active`.
    pub(crate) fn due_for_probe(&mut self, now: Time, rules: &Failover, active: bool) -> Bits256 {
        let mut due = Bits256::EMPTY;
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            for pair in 0..self.len() {
                if self.pairs[pair].health.is_shunned_for(rules.retry_interval, now) {
                    self.revive(pair);
                }
                due.set(pair, self.pairs[pair].health.needs_probe(now));
            }
            if active {
                self.keep_probing(now + rules.probe_interval);
            }
        }
        due
    }

    /// The pair that a packet came over, if it is out of use.
    fn shunned_pair_of(&self, arrival: &Arrival) -> Option<usize> {
        let matches = |pair: &Pair| {
            pair.health.complaint().is_some()
                && pair.ends.local == arrival.port
                && pair.ends.addr.ip() == arrival.from.ip()
        };
        (self.shunned > 0).then(|| self.pairs.iter().position(matches))?
    }

    /// An ack arrived, so the pair that it came over is not silent in either direction.
    pub(crate) fn acked(&mut self, arrival: &Arrival) {
        if let Some(pair) = self.shunned_pair_of(arrival)
            && self.pairs[pair].health.complaint() == Some(Complaint::Silent)
        {
            self.revive(pair);
        }
    }

    /// An echo was answered. Returns its pair if that needs another to prove itself.
    pub(crate) fn echoed(&mut self, arrival: &Arrival) -> Option<usize> {
        let pair = self.shunned_pair_of(arrival)?;
        if !self.pairs[pair].health.count_echo() {
            return Some(pair);
        }
        self.revive(pair);
        None
    }

    fn revive(&mut self, pair: usize) {
        let Pair { ends, health, .. } = &mut self.pairs[pair];
        health.clear();
        self.shunned -= 1;
        tracing::info!(port = ends.local, peer = %ends.addr, "port pair is back in use");
    }

    /// Applies the peer's Active Port Set: down at once, up only after `debounce` (7.5.7).
    pub(crate) fn update_remote(&mut self, active: PortSet, now: Time, debounce: Duration) {
        if active == PortSet::default() || self.applied == Some(active) {
            return;
        }
        self.applied = Some(active);
        for pair in &mut self.pairs {
            let ends = pair.ends;
            match (active.contains(ends.remote), pair.remote_down_at) {
                (false, None) => {
                    pair.remote_down_at = Some(now);
                    tracing::info!(port = ends.local, peer = %ends.addr, "the peer's port is down");
                }
                (true, Some(since)) if now - since >= debounce => {
                    pair.remote_down_at = None;
                    tracing::info!(port = ends.local, peer = %ends.addr, "the peer's port is up");
                }
                (true, Some(_)) => self.applied = None,
                _ => {}
            }
        }
    }

    pub(crate) fn stats(&self, ready: PortSet) -> Vec<PairStats> {
        let stats = |(index, pair): (usize, &Pair)| PairStats {
            pair: pair.ends,
            state: self.state(index, ready),
            bytes_sent: pair.bytes_sent,
        };
        self.pairs.iter().enumerate().map(stats).collect()
    }
}
