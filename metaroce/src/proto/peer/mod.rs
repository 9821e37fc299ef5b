//! What the queue pairs that lead to one peer device have in common.
//!
//! The spec gives each queue pair its own port pairs, window and keepalive. With thousands of them,
//! each would have to find a dead plane for itself, the smallest windows would add up to more than
//! a socket holds, and the echoes to more than idleness should cost. So they share the [`Pairs`],
//! a [`SharedWindow`], a [`Keepalive`] and the allowance during a [`Silence`]. None of that shows
//! on the wire.

mod health;
mod keepalive;
mod pairs;
mod silence;
mod window;

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

pub(crate) use self::keepalive::{Duty, Keepalive};
pub use self::pairs::PairState;
pub(crate) use self::pairs::Pairs;
pub(crate) use self::silence::Silence;
pub(crate) use self::window::{Load, Seat, SharedWindow};
use super::cc::PathWindow;
use super::{PathReport, PortPair, SurveyId};
use crate::profile::Profile;
use crate::wire::Mtu;

/// How many queue pairs' fast starts fit the shared windows before the first ack.
const FIRST_WINDOWS: u32 = 2;

/// A peer's place in [`Peers`], for as long as any queue pair is a member.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PeerId(usize);

/// What shows that two connections have one peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Identity {
    /// The survey that they share, which may change the pairs, and their MTU. The MTU counts
    /// because a repeated survey can prove a pair for later connections that is too narrow for
    /// earlier ones.
    Survey(SurveyId, Mtu),
    Pairs(Vec<PortPair>),
}

#[derive(Debug)]
pub(crate) struct Peer {
    identity: Identity,
    members: u32,
    pub pairs: Pairs,
    pub window: SharedWindow,
    pub keepalive: Keepalive,
    pub silence: Silence,
}

#[derive(Debug, Default)]
pub(crate) struct Peers {
    places: Vec<Peer>,
    vacant: Vec<PeerId>,
    by_identity: FxHashMap<Identity, PeerId>,
}

impl Peers {
    /// Adds a member to the peer that `pairs` lead to. The first one's `profile` sets it up.
    pub(crate) fn join(
        &mut self,
        pairs: &[PortPair],
        survey: Option<SurveyId>,
        mtu: Mtu,
        profile: &Profile,
    ) -> PeerId {
        let identity = match survey {
            Some(survey) => Identity::Survey(survey, mtu),
            None => Identity::Pairs(pairs.to_vec()),
        };
        let id = *self.by_identity.entry(identity).or_insert_with_key(|identity| {
            let initial = profile.congestion.initial_window;
            let share = initial.div_ceil(pairs.len() as u32);
            // Queues hold bytes, so a path that has carried little starts with as many at any MTU.
            let start = share.div_ceil((mtu.bytes() / Mtu::Mtu1024.bytes()).max(1) as u32);
            let peer = Peer {
                identity: identity.clone(),
                members: 0,
                pairs: Pairs::new(pairs, &PathWindow::new(start, FIRST_WINDOWS * share)),
                window: SharedWindow::new(FIRST_WINDOWS * initial),
                keepalive: Keepalive::default(),
                silence: Silence::default(),
            };
            if let Some(id) = self.vacant.pop() {
                self.places[id.0] = peer;
                return id;
            }
            self.places.push(peer);
            PeerId(self.places.len() - 1)
        });
        self[id].members += 1;
        id
    }

    /// Has the peers of `survey` use the `paths` that it has chosen.
    pub(crate) fn follow(&mut self, survey: SurveyId, paths: &[PathReport]) {
        for mtu in Mtu::ALL {
            if let Some(id) = self.by_identity.get(&Identity::Survey(survey, mtu)) {
                self.places[id.0].pairs.follow(paths, mtu);
            }
        }
    }

    /// Removes a member. Returns the peer's survey, if any, for the caller to release.
    pub(crate) fn leave(&mut self, id: PeerId) -> Option<SurveyId> {
        let peer = &mut self.places[id.0];
        peer.members -= 1;
        if peer.members == 0 {
            self.by_identity.remove(&peer.identity);
            self.vacant.push(id);
        }
        if let Identity::Survey(survey, _) = peer.identity { Some(survey) } else { None }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.places[id.0]
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.places[id.0]
    }
}
