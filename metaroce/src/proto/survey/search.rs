//! One survey: which ways to probe, when enough is known, and which of them to use.

use std::net::SocketAddr;
use std::time::Duration;

use super::probe::{Probe, Style};
use super::way::{FIRST_WAIT, Way};
use super::{Findings, Names, PathReport, SurveyPlan};
use crate::proto::{CqId, PortPair, Time};
use crate::wire::{Mtu, PortSet};

/// How often a search checks whether it knows enough. A late check adds little to the time waited,
/// so that a stall of our own process is not mistaken for silence of the network.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// The longest waits between two probes of a way, while searching and afterwards. The second keeps
/// a NAT's mapping alive too.
const SEARCH_WAIT: Duration = Duration::from_millis(80);
const UPKEEP_WAIT: Duration = Duration::from_secs(1);
/// Once a way is proven, how long the search waits for the others, if they are silent and if they
/// answer: a time, or that many round trips if longer. They can join later, but do not affect the
/// MTU then.
const WAIT_FOR_SILENT: (Duration, u32) = (Duration::from_millis(80), 4);
const WAIT_FOR_ANSWERING: (Duration, u32) = (Duration::from_secs(1), 24);
/// How long a search goes on beyond its limit while there are answers and nothing is proven.
const OVERTIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Phase {
    Searching { waited: Duration, limit: Duration, looked_at: Time },
    Settled { at: Time, mtu: Option<Mtu> },
}

#[derive(Debug)]
pub(crate) struct Survey {
    plan: SurveyPlan,
    /// The plan's pairs, and then its spares.
    ways: Vec<Way>,
    phase: Phase,
    /// The peer's ports that have knocked: on a pair of the plan, and on any other.
    heard: [PortSet; 2],
    sends_last: Option<bool>,
    /// The paths that queue pairs are to use. It is empty until one is proven.
    in_use: Vec<PathReport>,
    /// The completion queues that are told when it settles, each with a `wr_id`.
    pub announce_to: Vec<(CqId, u64)>,
}

impl Survey {
    /// It gives up after `limit` without any answer.
    pub(super) fn new(plan: SurveyPlan, limit: Duration, now: Time) -> Self {
        let ways = plan.pairs.iter().chain(&plan.spares).map(|&ends| Way::new(ends, now)).collect();
        let (phase, heard) = (Phase::Settled { at: now, mtu: None }, Default::default());
        let (in_use, announce_to) = Default::default();
        let mut survey = Self { plan, ways, phase, heard, sends_last: None, in_use, announce_to };
        survey.search(limit, now);
        survey
    }

    fn search(&mut self, limit: Duration, now: Time) {
        self.phase = Phase::Searching { waited: Duration::ZERO, limit, looked_at: now };
        (self.heard, self.sends_last) = Default::default();
        // The spares start late and a few at a time, since mostly none is needed.
        for (index, way) in self.ways.iter_mut().enumerate() {
            way.start_again(now + FIRST_WAIT * (index / self.plan.pairs.len()) as u32);
        }
    }

    /// Searches again, unless it is doing so or has proven a path within the last `age`.
    pub(super) fn repeat_if_older(&mut self, age: Duration, limit: Duration, now: Time) {
        if matches!(self.phase, Phase::Settled { at, mtu } if mtu.is_none() || now - at > age) {
            self.search(limit, now);
        }
    }

    pub(crate) fn plan(&self) -> &SurveyPlan {
        &self.plan
    }

    pub(crate) fn is_searching(&self) -> bool {
        matches!(self.phase, Phase::Searching { .. })
    }

    /// Whether the peer has answered at an address that it gave.
    pub(super) fn is_direct(&self) -> bool {
        self.in_use.iter().any(|path| path.mtu.is_some() && !path.nat)
    }

    pub(crate) fn in_use(&self) -> &[PathReport] {
        &self.in_use
    }

    /// The MTU that a way is to pass.
    fn goal(&self) -> Mtu {
        if let Phase::Settled { mtu: Some(mtu), .. } = self.phase { mtu } else { self.plan.mtu }
    }

    fn is_proven(&self, way: &Way) -> bool {
        let goal = self.goal();
        if self.is_searching() { way.is_measured(goal) } else { way.passes() >= Some(goal) }
    }

    /// For each pair of the plan, its own way if that is `good`, or else a good spare.
    fn choose(&self, good: impl Fn(&Way) -> bool) -> Vec<Option<usize>> {
        let pairs = self.plan.pairs.len();
        let mut chosen: Vec<_> =
            (0..pairs).map(|way| good(&self.ways[way]).then_some(way)).collect();
        for spare in (pairs..self.ways.len()).filter(|&spare| good(&self.ways[spare])) {
            if self.has_room_for(spare, &chosen)
                && let Some(vacancy) = chosen.iter_mut().find(|way| way.is_none())
            {
                *vacancy = Some(spare);
            }
        }
        chosen
    }

    fn has_room_for(&self, way: usize, chosen: &[Option<usize>]) -> bool {
        if let Some(own_place) = chosen.get(way) {
            return own_place.is_none();
        }
        let PortPair { local, remote, .. } = self.ways[way].ends;
        let mut taken = chosen.iter().flatten().map(|&way| self.ways[way].ends);
        chosen.contains(&None) && taken.all(|ends| ends.local != local && ends.remote != remote)
    }

    /// The ways that still need probes: to fill a vacancy, or to keep a pinned path open.
    fn wanted(&self) -> Vec<usize> {
        let chosen = self.choose(|way| self.is_proven(way));
        let is_pinned = |&way: &usize| self.ways[way].style() == Some(Style::Knock);
        let pinned = chosen.iter().flatten().copied().filter(is_pinned);
        let vacant = (0..self.ways.len()).filter(|&way| self.has_room_for(way, &chosen));
        vacant.chain(pinned.filter(|_| !self.is_searching())).collect()
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let look = match self.phase {
            Phase::Searching { looked_at, .. } => Some(looked_at + LOOK_EVERY),
            Phase::Settled { .. } => None,
        };
        self.wanted().into_iter().map(|way| self.ways[way].due).chain(look).min()
    }

    /// The probes of one kind on `way` that an answer can be for.
    pub(crate) fn awaited(
        &self,
        way: u16,
        kind: (Style, Option<Mtu>),
    ) -> impl Iterator<Item = Probe> {
        let usual = self.probe(way, kind);
        let claimed = self.ways.get(usize::from(way)).and_then(Way::claimed);
        usual.into_iter().chain(usual.zip(claimed).map(|(probe, to)| Probe { to, ..probe }))
    }

    fn probe(&self, way: u16, (style, size): (Style, Option<Mtu>)) -> Option<Probe> {
        let found = self.ways.get(usize::from(way))?;
        let (to, round) = (found.address(style), found.round_number());
        Some(Probe { way, port: found.ends.local, style, to, round, size })
    }

    fn round(&mut self, way: usize, now: Time) -> Vec<Probe> {
        let (searching, pairs) = (self.is_searching(), self.plan.pairs.len());
        let kinds = self.ways[way].round(self.goal(), searching);
        // All the spares together get no more probes than the pairs do.
        let share = if way < pairs { 1 } else { self.plan.spares.len().div_ceil(pairs) as u32 };
        let longest = if searching { SEARCH_WAIT } else { UPKEEP_WAIT };
        self.ways[way].rest(now, searching, longest * share);
        kinds.into_iter().filter_map(|kind| self.probe(way as u16, kind)).collect()
    }

    /// The probes that are due.
    pub(crate) fn on_timer(&mut self, now: Time) -> Vec<Probe> {
        if let Phase::Searching { waited, looked_at, .. } = &mut self.phase {
            *waited += (now - std::mem::replace(looked_at, now)).min(2 * LOOK_EVERY);
        }
        self.evaluate(now);
        let mut due = self.wanted();
        due.retain(|&way| self.ways[way].due <= now);
        due.into_iter().flat_map(|way| self.round(way, now)).collect()
    }

    /// Takes the answer to `probe`, and returns the probes that follow from it. The answer to a
    /// knock shows whether we are behind `nat`, and whether the peer `sends_last`.
    pub(crate) fn on_answer(
        &mut self,
        probe: Probe,
        rtt: Duration,
        (nat, sends_last): (bool, Option<bool>),
        now: Time,
    ) -> Vec<Probe> {
        let way = usize::from(probe.way);
        self.sends_last = sends_last.or(self.sends_last);
        self.ways[way].confirm(probe.to);
        let is_news = self.ways[way].on_answer((probe.style, probe.size), rtt, nat);
        self.evaluate(now);
        if is_news { self.round(way, now) } else { Vec::new() }
    }

    /// The peer has knocked on our port `local`, from its port `remote` at the address `from`.
    pub(crate) fn on_knock(&mut self, local: u8, remote: u8, from: SocketAddr) -> Vec<Probe> {
        let is_it = |way: &Way| (way.ends.local, way.ends.remote) == (local, remote);
        let way = self.ways.iter().position(is_it);
        let is_crossed = way.is_none_or(|way| way >= self.plan.pairs.len());
        self.heard[usize::from(is_crossed)].set(remote, true);
        let Some(way) = way else { return Vec::new() };
        // Unrelated devices can have queue pairs of the same numbers.
        let is_weakly_named = matches!(self.plan.names, Names::QueuePairs(..));
        if is_weakly_named && self.ways[way].is_direct() || !self.ways[way].on_knock(from) {
            return Vec::new();
        }
        self.awaited(way as u16, (Style::Knock, None)).filter(|probe| probe.to == from).collect()
    }

    /// Ends the search if enough is known, and decides which paths are used.
    fn evaluate(&mut self, now: Time) {
        if let Phase::Searching { waited, limit, .. } = self.phase {
            let mut chosen = self.choose(|way| self.is_proven(way));
            if waited < self.worth_waiting(&chosen, limit) {
                return;
            }
            if chosen.iter().all(Option::is_none) {
                chosen = self.choose(|way| way.passes().is_some());
            }
            let mtu = chosen.iter().flatten().filter_map(|&way| self.ways[way].passes()).min();
            self.phase = Phase::Settled { at: now, mtu };
            tracing::debug!(paths = ?self.paths(), "a survey has settled");
        }
        // With nothing proven, the paths that worked last are still the best guess.
        let paths = self.paths();
        if paths.iter().any(|path| path.mtu.is_some()) {
            self.in_use = paths;
        }
    }

    /// How long the search should last in all, given the ways `chosen` so far.
    fn worth_waiting(&self, chosen: &[Option<usize>], limit: Duration) -> Duration {
        let is_answering = |way| self.has_room_for(way, chosen) && self.rtt(way).is_some();
        let answering = (0..self.ways.len()).any(is_answering);
        let (least, trips) = if answering { WAIT_FOR_ANSWERING } else { WAIT_FOR_SILENT };
        match chosen.iter().flatten().filter_map(|&way| self.rtt(way)).max() {
            Some(_) if !chosen.contains(&None) => Duration::ZERO,
            Some(rtt) => least.max(rtt * trips).min(limit + OVERTIME),
            None if answering => limit + OVERTIME,
            None => limit,
        }
    }

    /// A knock that crosses over to another plane says nothing of its own plane, unless the planes
    /// are not paired as planned at all.
    fn heard(&self) -> PortSet {
        let [as_planned, crossed] = self.heard;
        if as_planned == PortSet::default() { crossed } else { as_planned }
    }

    fn rtt(&self, way: usize) -> Option<Duration> {
        self.ways[way].least_rtt()
    }

    fn paths(&self) -> Vec<PathReport> {
        let report = |(place, chosen): (usize, Option<usize>)| {
            let way = &self.ways[chosen.unwrap_or(place)];
            let (style, rtt) = (way.style().unwrap_or(Style::Echo), way.least_rtt());
            PathReport {
                pair: PortPair { addr: way.address(style), ..way.ends },
                mtu: chosen.and(way.passes()),
                rtt,
                outbound: rtt.is_some(),
                inbound: rtt.is_some() || self.heard().contains(way.ends.remote),
                nat: way.is_behind_nat(),
                pinned: style == Style::Knock,
            }
        };
        self.choose(|way| self.is_proven(way)).into_iter().enumerate().map(report).collect()
    }

    /// What it has found, once the search is over.
    pub(crate) fn findings(&self) -> Option<Findings> {
        let Phase::Settled { mtu, .. } = self.phase else { return None };
        Some(Findings {
            paths: self.paths(),
            mtu,
            heard: self.heard(),
            sends_last: self.sends_last,
        })
    }
}
