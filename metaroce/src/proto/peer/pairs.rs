//! The port pairs that lead to a peer: which are usable, and where a flow goes when its own is not
//! (7.5). What one queue pair finds out about a pair holds for all.

use std::time::Duration;

use super::health::{Complaint, Health};
use crate::profile::Failover;
use crate::proto::cc::{Opening, PathWindow};
use crate::proto::flow::Reordering;
use crate::proto::{Arrival, PathReport, PortPair, Time};
use crate::wire::{Bits256, Mtu, PortSet, QpNum};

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
    /// No probe of the full size has come back yet, so it is sent nothing else.
    Unproven,
}

#[derive(Debug)]
struct Pair {
    ends: PortPair,
    unproven: bool,
    health: Health,
    /// When the peer last said that its port is down, while we still believe that.
    remote_down_at: Option<Time>,
    least_rtt: Duration,
    /// When an ack last came for a flow on it.
    heard_at: Time,
    window: PathWindow,
    reordering: Reordering,
}

#[derive(Debug, Default)]
pub(crate) struct Pairs {
    pairs: Vec<Pair>,
    /// The packets of all their windows.
    total_window: u64,
    /// How many are silent or lossy.
    suspended: usize,
    /// An Active Port Set that is fully applied, so that repeats of it cost nothing.
    applied: Option<PortSet>,
    /// The one queue pair that probes the pairs that are out of use, and when it does so next.
    prober: Option<(QpNum, Time)>,
}

impl Pairs {
    /// Each pair starts with a copy of `window`.
    pub(crate) fn new(ends: &[PortPair], window: &PathWindow) -> Self {
        let pairs = ends
            .iter()
            .map(|&ends| Pair {
                ends,
                unproven: false,
                health: Health::default(),
                remote_down_at: None,
                least_rtt: Duration::MAX,
                heard_at: Time::ZERO,
                window: window.clone(),
                reordering: Reordering::default(),
            })
            .collect();
        let total_window = u64::from(window.packets()) * ends.len() as u64;
        Self { pairs, total_window, suspended: 0, applied: None, prober: None }
    }

    /// Takes the ends of each pair from a survey, and whether it is proven for packets of `mtu`.
    /// If none is, those that carry the most are the best that can be tried.
    pub(crate) fn follow(&mut self, paths: &[PathReport], mtu: Mtu) {
        let needed =
            paths.iter().filter_map(|path| path.mtu).max().map_or(mtu, |most| most.min(mtu));
        for (pair, path) in self.pairs.iter_mut().zip(paths) {
            let (was_unproven, ends) = (pair.unproven, path.pair);
            self.applied.take_if(|_| pair.ends != ends);
            (pair.ends, pair.unproven) = (ends, path.mtu < Some(needed));
            if was_unproven && !pair.unproven {
                tracing::info!(port = ends.local, peer = %ends.addr, "port pair has joined");
            }
        }
    }

    pub(crate) fn is_unproven(&self, pair: usize) -> bool {
        self.pairs[pair].unproven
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

    pub(crate) fn state(&self, pair: usize, ready: PortSet) -> PairState {
        let pair = &self.pairs[pair];
        if !ready.contains(pair.ends.local) {
            PairState::LocalDown
        } else if pair.unproven {
            PairState::Unproven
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

    /// Whether data may go on `pair`. When none is up, any that is proven and has a working
    /// local port is tried, since only an answer could tell us more.
    pub(crate) fn is_usable(&self, pair: usize, ready: PortSet) -> bool {
        match self.state(pair, ready) {
            PairState::Up => true,
            PairState::LocalDown | PairState::Unproven => false,
            _ => (0..self.len()).all(|other| self.state(other, ready) != PairState::Up),
        }
    }

    /// Another usable pair than `failed`, keeping its working end if the wiring allows (7.5.4).
    /// The search counts down from `cursor`.
    pub(crate) fn alternate(&self, failed: usize, cursor: usize, ready: PortSet) -> Option<usize> {
        let (count, ends, why) = (self.len(), self.get(failed), self.state(failed, ready));
        let candidates = (1..=count)
            .map(|step| (cursor + count - step) % count)
            .filter(|&pair| pair != failed && self.is_usable(pair, ready));
        let keeps_working_end = |&pair: &usize| match why {
            PairState::LocalDown => self.get(pair).remote == ends.remote,
            PairState::RemoteDown => self.get(pair).local == ends.local,
            // Either end may be at fault, so leave both behind.
            _ => self.get(pair).local != ends.local && self.get(pair).remote != ends.remote,
        };
        candidates.clone().find(keeps_working_end).or_else(|| candidates.clone().next())
    }

    pub(crate) fn window(&self, pair: usize) -> &PathWindow {
        &self.pairs[pair].window
    }

    /// The one place where a window changes, so that the total follows.
    #[inline]
    pub(crate) fn change_window(&mut self, pair: usize, change: impl FnOnce(&mut PathWindow)) {
        let window = &mut self.pairs[pair].window;
        self.total_window -= u64::from(window.packets());
        change(window);
        self.total_window += u64::from(window.packets());
    }

    pub(crate) fn total_window(&self) -> u32 {
        u32::try_from(self.total_window).unwrap_or(u32::MAX)
    }

    /// The earliest that any usable pair has room for more packets. With none usable there is
    /// nothing to wait for.
    pub(crate) fn opening(&self, now: Time, ready: PortSet) -> Opening {
        let mut first = None;
        for pair in (0..self.len()).filter(|&pair| self.is_usable(pair, ready)) {
            match self.window(pair).opening(now) {
                Opening::Now => return Opening::Now,
                later => first = Some(later.min(first.unwrap_or(later))),
            }
        }
        first.unwrap_or(Opening::Now)
    }

    /// Updates a flow's part of the packets in flight. `had` and `has` are its pair and its count,
    /// before and now.
    pub(crate) fn recount(&mut self, had: (usize, u16), has: (usize, u16)) {
        self.pairs[had.0].window.recount(had.1, 0);
        self.pairs[has.0].window.recount(0, has.1);
    }

    pub(crate) fn reordering(&mut self, pair: usize) -> &mut Reordering {
        &mut self.pairs[pair].reordering
    }

    /// When an ack last came on any of them.
    pub(crate) fn heard_at(&self) -> Time {
        self.pairs.iter().map(|pair| pair.heard_at).max().unwrap_or_default()
    }

    /// Whether other pairs have had acks after `since`, but `pair` has had none.
    pub(crate) fn is_alone_in_silence(&self, pair: usize, since: Time) -> bool {
        self.pairs[pair].heard_at <= since && self.pairs.iter().any(|other| other.heard_at > since)
    }

    /// The least round trip on `pair`, `sample` included.
    pub(crate) fn least_rtt(&mut self, pair: usize, sample: Duration) -> Duration {
        let least = &mut self.pairs[pair].least_rtt;
        *least = sample.min(*least);
        *least
    }

    pub(crate) fn count_delivered(&mut self, pair: usize, packets: u32, now: Time) {
        self.pairs[pair].heard_at = now;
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
            self.suspend(pair, Complaint::Lossy, now);
        }
    }

    /// A flow has had no ack on `pair` after `since`. The pair is taken out of use until it answers
    /// again, unless some other flow has had an ack on it: one dead remote queue pair or ECMP link
    /// must not move everybody.
    pub(crate) fn on_silence(&mut self, pair: usize, since: Time, now: Time) {
        if self.len() > 1 && self.pairs[pair].heard_at <= since {
            self.suspend(pair, Complaint::Silent, now);
        }
    }

    fn suspend(&mut self, pair: usize, why: Complaint, now: Time) {
        let Pair { ends, health, .. } = &mut self.pairs[pair];
        if health.complaint().is_none() {
            self.suspended += 1;
            tracing::info!(port = ends.local, peer = %ends.addr, ?why, "port pair is out of use");
        }
        health.suspend(why, now);
    }

    /// When `qp` is to probe next, if that is its job.
    pub(crate) fn probe_at(&self, qp: QpNum) -> Option<Time> {
        self.prober.filter(|&(prober, _)| prober == qp).map(|(_, at)| at)
    }

    /// Gives `qp` the job of probing at `at`, if there is a need and nobody has it.
    pub(crate) fn keep_probing(&mut self, qp: QpNum, at: Time) {
        if self.suspended > 0 {
            self.prober.get_or_insert((qp, at));
        }
    }

    pub(crate) fn stop_probing(&mut self, qp: QpNum) {
        self.prober.take_if(|(prober, _)| *prober == qp);
    }

    /// The pairs that `qp` is to send an echo on now. Probing with data would stall that data on a
    /// dead plane. It keeps the job only while it is `active`.
    pub(crate) fn due_for_probe(
        &mut self,
        qp: QpNum,
        now: Time,
        rules: &Failover,
        active: bool,
    ) -> Bits256 {
        let mut due = Bits256::EMPTY;
        if self.prober.take_if(|(prober, at)| *prober == qp && *at <= now).is_some() {
            for pair in 0..self.len() {
                if self.pairs[pair].health.is_suspended_for(rules.retry_interval, now) {
                    self.revive(pair);
                }
                due.set(pair, self.pairs[pair].health.needs_probe(now));
            }
            if active {
                self.keep_probing(qp, now + rules.probe_interval);
            }
        }
        due
    }

    /// The pair that a packet came over, if it is out of use.
    fn suspended_pair_of(&self, arrival: &Arrival) -> Option<usize> {
        let matches = |pair: &Pair| {
            pair.health.complaint().is_some()
                && pair.ends.local == arrival.port
                && pair.ends.addr.ip() == arrival.from.ip()
        };
        (self.suspended > 0).then(|| self.pairs.iter().position(matches))?
    }

    /// An ack arrived, so the pair that it came over is not silent in either direction.
    pub(crate) fn acked(&mut self, arrival: &Arrival) {
        if let Some(pair) = self.suspended_pair_of(arrival)
            && self.pairs[pair].health.complaint() == Some(Complaint::Silent)
        {
            self.revive(pair);
        }
    }

    /// An echo was answered. Returns its pair if that needs another to prove itself.
    pub(crate) fn echoed(&mut self, arrival: &Arrival) -> Option<usize> {
        let pair = self.suspended_pair_of(arrival)?;
        if !self.pairs[pair].health.count_echo() {
            return Some(pair);
        }
        self.revive(pair);
        None
    }

    fn revive(&mut self, pair: usize) {
        let Pair { ends, health, .. } = &mut self.pairs[pair];
        health.clear();
        self.suspended -= 1;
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;
    use crate::proto::Wiring;

    const READY: PortSet = PortSet(0b11);

    fn two_planes() -> Pairs {
        let peer = [([10, 0, 0, 2], 2766).into(), ([10, 1, 0, 2], 2766).into()];
        Pairs::new(&Wiring::planes().pairs(2, &peer), &PathWindow::new(1, 1))
    }

    #[test]
    fn a_pair_is_silent_only_if_no_flow_has_been_answered_on_it() {
        let (mut pairs, at) = (two_planes(), Time::from_nanos);
        pairs.count_delivered(0, 1, at(20));
        for (since, state) in [(10, PairState::Up), (20, PairState::Silent)] {
            pairs.on_silence(0, at(since), at(30));
            assert_eq!(pairs.state(0, READY), state);
        }
        assert_eq!(pairs.alternate(0, 0, READY), Some(1));
    }

    #[test]
    fn one_queue_pair_at_a_time_probes_for_all() {
        let (mut pairs, now, rules) = (two_planes(), Time::ZERO, Profile::local().failover);
        pairs.on_silence(1, now, now);
        [1, 2].into_iter().for_each(|qp| pairs.keep_probing(QpNum(qp), now));
        let due = [2, 1].map(|qp| pairs.due_for_probe(QpNum(qp), now, &rules, false).get(1));
        assert_eq!(due, [false, true]);
        pairs.keep_probing(QpNum(2), now);
        assert_eq!(pairs.probe_at(QpNum(2)), Some(now));
    }
}
