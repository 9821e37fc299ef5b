//! What the queue pairs that lead to one peer device have in common.
//!
//! The spec gives each queue pair a window and a keepalive of its own. With thousands of them,
//! the smallest windows add up to more than a socket holds, and the echoes to more than idleness
//! should cost. So they share a [`SharedWindow`] and a [`Keepalive`]. Neither shows on the wire.

mod keepalive;
mod window;

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

pub(crate) use self::keepalive::{Duty, Keepalive};
pub(crate) use self::window::{Load, Seat, SharedWindow};
use crate::profile::Profile;

/// How many queue pairs' fast starts fit the shared window before the first hint.
const FIRST_WINDOWS: u32 = 2;

/// A peer's place in [`Peers`], for as long as any queue pair is a member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerId(usize);

#[derive(Debug)]
pub(crate) struct Peer {
    addr: SocketAddr,
    members: u32,
    pub window: SharedWindow,
    pub keepalive: Keepalive,
}

#[derive(Debug, Default)]
pub(crate) struct Peers {
    places: Vec<Peer>,
    vacant: Vec<PeerId>,
    by_addr: FxHashMap<SocketAddr, PeerId>,
}

impl Peers {
    /// Adds a member to the peer that listens at `addr`. The first one's `profile` sets it up.
    pub(crate) fn join(&mut self, addr: SocketAddr, profile: &Profile) -> PeerId {
        let id = *self.by_addr.entry(addr).or_insert_with(|| {
            let window = SharedWindow::new(FIRST_WINDOWS * profile.congestion.initial_window);
            let peer = Peer { addr, members: 0, window, keepalive: Keepalive::default() };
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

    pub(crate) fn leave(&mut self, id: PeerId) {
        let peer = &mut self.places[id.0];
        peer.members -= 1;
        if peer.members == 0 {
            self.by_addr.remove(&peer.addr);
            self.vacant.push(id);
        }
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
