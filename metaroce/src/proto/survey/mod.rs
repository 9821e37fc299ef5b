//! Finding out which port pairs reach a peer device, and at what MTU, before any data is sent.
//!
//! A survey sends two kinds of probe. An *echo* (8.7.1) travels as data does, from any source port
//! to the listening one, and any implementation answers it. A *knock* goes from listening port to
//! listening port and is answered where it came from, so it also passes NAT and firewalls that let
//! only replies in. A path that only knocks pass is *pinned*: all its packets travel as they do.
//!
//! Once a survey has settled it lives on with the queue pairs that use it. It keeps pinned paths
//! open, follows a NAT that moves them, and lets a plane that was down join.

mod probe;
mod search;
mod way;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rustc_hash::FxHashMap;

pub(crate) use self::probe::{KNOCK, KNOCK_ANSWER, Label, Probe, Style};
pub(crate) use self::search::Survey;
use super::{PortPair, Time};
use crate::wire::{Mtu, PortSet, QpNum};

/// For how long what a survey found is handed to further connections without another look.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// Set in the name of every device, and in no queue pair's number.
const DEVICE_NAME: u64 = 1 << 63;

/// Names a survey on its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SurveyId(pub(crate) u64);

/// What two devices know each other by. A knock that gives the right names is believed to come
/// from the peer, whatever its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Names {
    /// No names were exchanged, so the peer is known only at the addresses that it gave.
    Unknown,
    /// The peer's [`device_name`](super::Engine::device_name). It knows ours too.
    Device(u64),
    /// Our queue pair and the peer's.
    QueuePairs(QpNum, QpNum),
}

/// What a survey is to try.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SurveyPlan {
    /// The port pairs that are expected to work.
    pub pairs: Vec<PortPair>,
    /// Those that may take the place of one that does not, if neither of their ports is in use.
    pub spares: Vec<PortPair>,
    /// The largest MTU to prove.
    pub mtu: Mtu,
    /// What the peer's knocks are recognised by.
    pub names: Names,
}

impl SurveyPlan {
    /// A plan with no spares, for a peer that has no name.
    pub fn new(pairs: Vec<PortPair>, mtu: Mtu) -> Self {
        Self { pairs, spares: Vec::new(), mtu, names: Names::Unknown }
    }

    /// The plan as far as it is the same for every connection to one device.
    fn for_any_connection(&self) -> Self {
        let names = if let Names::Device(_) = self.names { self.names } else { Names::Unknown };
        Self { names, ..self.clone() }
    }
}

/// What set-up found out about one path to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathReport {
    /// Its ends. Behind NAT, the address is the one that the peer's packets come from.
    pub pair: PortPair,
    /// The largest MTU that passed both ways. A path that has none carries no data until it has.
    pub mtu: Option<Mtu>,
    /// The least round trip, if any probe was answered.
    pub rtt: Option<Duration>,
    /// Whether our probes are known to have reached the peer.
    pub outbound: bool,
    /// Whether anything of the peer's has reached us.
    pub inbound: bool,
    /// Whether either end is behind NAT.
    pub nat: bool,
    /// Whether its packets all use one source port, as NAT or a firewall demands.
    pub pinned: bool,
}

/// What a survey has settled on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// One for each pair of the plan.
    pub paths: Vec<PathReport>,
    /// The MTU that all proven paths carry. There is none if no path is proven.
    pub mtu: Option<Mtu>,
    /// The peer's ports that knocks came from.
    pub heard: PortSet,
    /// Whether the peer ends every plain send with Send Last. It is `None` if no knock was
    /// answered, as with other implementations.
    pub sends_last: Option<bool>,
}

#[derive(Debug)]
struct Entry {
    survey: Survey,
    holders: u32,
    /// The deadline under which it is listed in the timers.
    armed: Option<Time>,
}

/// The surveys of a device.
#[derive(Debug)]
pub(crate) struct Surveys {
    secret: u128,
    name: u64,
    entries: FxHashMap<SurveyId, Entry>,
    /// Those that further connections may share.
    by_plan: FxHashMap<SurveyPlan, SurveyId>,
    /// Indexed by the names that the peer's knocks carry: its own, then ours.
    by_names: BTreeSet<([u64; 2], SurveyId)>,
    timers: BTreeSet<(Time, SurveyId)>,
    started: u64,
}

fn keyed_hash(secret: u128, what: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (secret, what).hash(&mut hasher);
    hasher.finish()
}

impl Surveys {
    pub(crate) fn new(secret: u128) -> Self {
        let (entries, by_plan, by_names, timers) = Default::default();
        let name = keyed_hash(secret, "name") | DEVICE_NAME;
        Self { secret, name, entries, by_plan, by_names, timers, started: 0 }
    }

    pub(crate) fn name(&self) -> u64 {
        self.name
    }

    /// Whether a probe that is addressed `to` this name is for another device, which has the same
    /// address on another network.
    pub(crate) fn is_for_another(&self, to: u64) -> bool {
        to & DEVICE_NAME != 0 && to != self.name
    }

    /// What our probes call us and the peer.
    pub(crate) fn probe_names(&self, names: Names) -> [u64; 2] {
        match names {
            Names::Unknown => [0, 0],
            Names::Device(theirs) => [self.name, theirs],
            Names::QueuePairs(ours, theirs) => [ours.0.into(), theirs.0.into()],
        }
    }

    /// What only the receiver of `probe` can know, so that nobody else can answer for it.
    pub(crate) fn nonce(&self, id: SurveyId, probe: &Probe) -> u64 {
        keyed_hash(self.secret, (id, probe.way, probe.style, probe.to))
    }

    /// Starts a survey, or shares one. Either way the caller must [`release`](Self::release) it.
    pub(crate) fn start(&mut self, plan: SurveyPlan, limit: Duration, now: Time) -> SurveyId {
        if let Some(&id) = self.by_plan.get(&plan.for_any_connection()) {
            self.hold(id);
            self.change(id, |survey| survey.repeat_if_older(FRESH_FOR, limit, now));
            return id;
        }
        self.started += 1;
        let id = SurveyId(self.started);
        if plan.names != Names::Unknown {
            let [ours, theirs] = self.probe_names(plan.names);
            self.by_names.insert(([theirs, ours], id));
        }
        let survey = Survey::new(plan, limit, now);
        self.entries.insert(id, Entry { survey, holders: 1, armed: None });
        self.change(id, |_| {});
        id
    }

    pub(crate) fn get(&self, id: SurveyId) -> Option<&Survey> {
        self.entries.get(&id).map(|entry| &entry.survey)
    }

    pub(crate) fn hold(&mut self, id: SurveyId) {
        self.entries.entry(id).and_modify(|entry| entry.holders += 1);
    }

    /// Returns the survey if that was its last holder.
    pub(crate) fn release(&mut self, id: SurveyId) -> Option<Survey> {
        let entry = self.entries.get_mut(&id)?;
        entry.holders -= 1;
        if entry.holders > 0 {
            return None;
        }
        let Entry { survey, armed, .. } = self.entries.remove(&id)?;
        let (plan, [ours, theirs]) =
            (survey.plan().for_any_connection(), self.probe_names(survey.plan().names));
        if self.by_plan.get(&plan) == Some(&id) {
            self.by_plan.remove(&plan);
        }
        self.by_names.remove(&([theirs, ours], id));
        self.timers.remove(&(armed.unwrap_or_default(), id));
        Some(survey)
    }

    /// The one place where a survey changes, so that the timers and the sharing follow.
    pub(crate) fn change<R>(
        &mut self,
        id: SurveyId,
        change: impl FnOnce(&mut Survey) -> R,
    ) -> Option<R> {
        let Entry { survey, armed, .. } = self.entries.get_mut(&id)?;
        let outcome = change(survey);
        if let Some(before) = std::mem::replace(armed, survey.deadline()) {
            self.timers.remove(&(before, id));
        }
        self.timers.extend(armed.map(|at| (at, id)));
        // Containers on different hosts may have the same address. Without a device's name, only an
        // answer from that very address shows that further connections to it have the same peer.
        if !matches!(survey.plan().names, Names::QueuePairs(..)) || survey.is_direct() {
            self.by_plan.entry(survey.plan().for_any_connection()).or_insert(id);
        }
        Some(outcome)
    }

    /// The surveys of the peer whose knock has these `names`.
    pub(crate) fn expecting(&self, names: [u64; 2]) -> Vec<SurveyId> {
        let all = (names, SurveyId(0))..=(names, SurveyId(u64::MAX));
        self.by_names.range(all).map(|&(_, id)| id).collect()
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub(crate) fn due(&self, now: Time) -> Vec<SurveyId> {
        self.timers.iter().take_while(|(at, _)| *at <= now).map(|&(_, id)| id).collect()
    }
}
