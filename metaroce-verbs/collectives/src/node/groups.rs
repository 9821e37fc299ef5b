//! The groups that this rank belongs to, and whether their calls can still succeed.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::links::Fate;
use super::message::{GroupId, Key, digest};
use crate::plan::{Layout, Plan, Spec};
use crate::schedule::Algorithm;
use crate::{Cause, Fault};

/// The plans that a group keeps, since a training step makes the calls of the one before.
const PLANS: usize = 256;
/// Another rank may send news of a group that we have not made yet, or have forgotten. This many
/// such groups are remembered.
const MAX_FOREIGN: usize = 1 << 16;
/// A group that we have left is remembered, so that we can tell members that still call. The number
/// needs this bound: only members with a link to us say when they leave, so we may never learn that
/// all have.
const MAX_ABANDONED: usize = 1 << 11;

/// Who is in a group. It never changes.
#[derive(Debug)]
pub(crate) struct Group {
    pub id: GroupId,
    /// Our rank in the group.
    pub rank: usize,
    /// The rank in the job of each rank in the group.
    pub members: Vec<usize>,
    ranks: FxHashMap<usize, usize>,
    pub(super) layout: Layout,
}

impl Group {
    /// The rank in the group of `member` of the job.
    pub(super) fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks.get(&member).copied()
    }

    /// The other members.
    pub(super) fn others(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|&member| member != self.members[self.rank])
    }

    /// Whose fault it is that our link to `rank` has ended.
    pub(super) fn blame(&self, rank: usize, fate: &Fate) -> Fault {
        match fate {
            Fate::Closed => Fault::new(rank, Cause::Left),
            Fate::Lost => Fault::new(rank, Cause::Lost),
            Fate::Cut { we_gave_up: true } => Fault::new(rank, Cause::Link { sender: self.rank }),
            Fate::Cut { we_gave_up: false } => Fault::new(self.rank, Cause::Link { sender: rank }),
            Fate::Refused(why) => Fault::setup(rank, String::from_iter(why.chars().take(400))),
            Fate::Broken(why) => Fault::setup(self.rank, why),
        }
    }
}

/// What changes about a group.
#[derive(Debug, Default)]
pub(super) struct GroupState {
    /// None until we have made it.
    pub group: Option<Arc<Group>>,
    /// The number of our next collective.
    next: u64,
    /// The first collective that cannot succeed.
    stop: Option<(u64, Fault)>,
    /// Why sends and receives cannot succeed either. A rank that only leaves does not set this.
    broken: Option<Fault>,
    /// The members that have left, by their ranks in the job.
    left: FxHashSet<usize>,
    plans: FxHashMap<Spec, Arc<Plan>>,
    algorithm: Option<Algorithm>,
    /// How many subgroups have been made of each list of members.
    subgroups: FxHashMap<u64, u64>,
}

impl GroupState {
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    /// Numbers the next collective, and gives its plan.
    pub(super) fn begin(&mut self, group: &Group, spec: &Spec) -> Arc<Plan> {
        let plan = self.plans.get(spec).cloned().unwrap_or_else(|| {
            if self.plans.len() == PLANS {
                self.plans.clear();
            }
            let plan = Arc::new(Plan::new(spec, &group.layout, group.rank));
            self.plans.insert(spec.clone(), Arc::clone(&plan));
            plan
        });
        (self.next, self.algorithm) = (self.next + 1, Some(plan.algorithm));
        plan
    }

    pub(super) fn algorithm(&self) -> Algorithm {
        self.algorithm.unwrap_or(Algorithm::Doubling)
    }

    /// Records that collective `number` and all later ones cannot succeed. Says whether that is
    /// news.
    pub(super) fn record_stop(&mut self, number: u64, fault: &Fault) -> bool {
        let is_earlier = self.stop.as_ref().is_none_or(|(first, _)| number < *first);
        let breaks = self.broken.is_none() && fault.cause != Cause::Left;
        if is_earlier {
            self.stop = Some((number, fault.clone()));
        }
        if breaks {
            self.broken = Some(fault.clone());
        }
        is_earlier || breaks
    }

    /// Why this call cannot succeed, with the number to tell others.
    pub(super) fn stop(&self, key: Key) -> Option<(u64, &Fault)> {
        let (first, fault) = self.stop.as_ref()?;
        match key.sender {
            None => (*first <= key.number).then_some((*first, fault)),
            Some(_) => self.broken.as_ref().map(|fault| (self.next.max(*first), fault)),
        }
    }

    pub(super) fn has_left(&self, member: usize) -> bool {
        self.left.contains(&member)
    }

    pub(super) fn has_leavers(&self) -> bool {
        !self.left.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    states: FxHashMap<GroupId, GroupState>,
    /// The groups that we first heard of from others, oldest first. We may have made some since.
    foreign: VecDeque<GroupId>,
    /// The groups that we left before all others had, oldest first.
    abandoned: VecDeque<GroupId>,
}

impl Groups {
    /// The id of a new subgroup. Each member works out the same one without talking to the others:
    /// from the parent, the members, and how many groups of these members it has made before.
    pub(super) fn id_within(&mut self, parent: GroupId, members: &[usize]) -> GroupId {
        let made = self.states.entry(parent).or_default().subgroups.entry(digest(&members));
        let made = made.or_default();
        *made += 1;
        digest(&(parent, members, *made))
    }

    pub(super) fn add(
        &mut self,
        id: GroupId,
        (rank, members): (usize, Vec<usize>),
        layout: Layout,
    ) -> Arc<Group> {
        let ranks = members.iter().copied().zip(0..).collect();
        let group = Arc::new(Group { id, rank, members, ranks, layout });
        self.states.entry(id).or_default().group = Some(Arc::clone(&group));
        group
    }

    pub(super) fn get(&self, id: GroupId) -> Option<&GroupState> {
        self.states.get(&id)
    }

    /// The state of a group that we are in, or that another rank speaks of.
    pub(super) fn entry(&mut self, id: GroupId) -> &mut GroupState {
        if !self.states.contains_key(&id)
            && let Some(oldest) = push_within(&mut self.foreign, id, MAX_FOREIGN)
            && self.get(oldest).is_some_and(|state| state.group.is_none())
        {
            self.states.remove(&oldest);
        }
        self.states.entry(id).or_default()
    }

    /// Notes that `member` has left. A group is forgotten once all members have, as nobody can ask
    /// about it any more, or else long after we have.
    pub(super) fn record_leaver(&mut self, id: GroupId, member: usize) {
        let state = self.entry(id);
        state.left.insert(member);
        let Some(group) = &state.group else { return };
        if group.members.iter().all(|member| state.left.contains(member)) {
            self.states.remove(&id);
        } else if member == group.members[group.rank] {
            state.plans = FxHashMap::default();
            if let Some(oldest) = push_within(&mut self.abandoned, id, MAX_ABANDONED) {
                self.states.remove(&oldest);
            }
        }
    }
}

/// Adds `id`, and gives the oldest if that had to make room.
fn push_within(queue: &mut VecDeque<GroupId>, id: GroupId, limit: usize) -> Option<GroupId> {
    let oldest = if queue.len() == limit { queue.pop_front() } else { None };
    queue.push_back(id);
    oldest
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::plan::Network;
    use crate::schedule::Tuning;

    /// Makes a group of us, who are rank 0, and rank 1.
    fn make(groups: &mut Groups, id: GroupId) {
        let network = Network { rtt: Duration::ZERO, gbps: 1 };
        groups.add(id, (0, vec![0, 1]), Layout::new([0, 1], network, Tuning::default()));
    }

    #[test]
    fn groups_that_we_left_are_forgotten_though_a_member_never_says_that_it_did() {
        let (mut groups, last) = (Groups::default(), 2 * MAX_ABANDONED as GroupId);
        make(&mut groups, 0);
        for id in 1..=last {
            make(&mut groups, id);
            groups.record_leaver(id, 0);
        }
        assert_eq!(groups.states.len(), MAX_ABANDONED + 1);
        assert!(groups.get(0).is_some() && groups.get(last).unwrap().has_left(0));
    }

    #[test]
    fn late_notices_crowd_out_neither_an_early_one_nor_a_group_that_we_are_in() {
        let (mut groups, last) = (Groups::default(), MAX_FOREIGN as GroupId + 10);
        groups.record_leaver(0, 1);
        make(&mut groups, 0);
        (1..=last).for_each(|id| groups.record_leaver(id, 1));
        make(&mut groups, last);
        assert_eq!(groups.states.len(), MAX_FOREIGN + 1);
        assert!([0, last].iter().all(|&id| groups.get(id).unwrap().has_left(1)));
    }
}
