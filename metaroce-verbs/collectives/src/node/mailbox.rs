//! Messages that have come before their call, and receives that wait for a send.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::groups::Group;
use super::links::{CREDIT, OVERHEAD};
use super::message::{Header, Key, Part};
use super::running::Clock;
use super::task::{CallId, MAX_CALLS};
use crate::Call;
use crate::memory::Lent;
use crate::schedule::Collective;

/// A peer that keeps the rules has no more waiting than its credit, and two messages without
/// elements for each call.
const MAX_HELD: usize = CREDIT + 2 * MAX_CALLS * OVERHEAD;

#[derive(Debug)]
pub(super) struct Early {
    pub peer: usize,
    pub header: Header,
    pub part: Part,
    pub elements: SmallVec<[u8; 32]>,
}

/// A receive that has no send yet.
#[derive(Debug)]
pub(super) struct Posted {
    pub group: Arc<Group>,
    pub call: Call,
    /// The sender's rank in the group, unless any will do.
    pub source: Option<usize>,
    pub lent: Lent,
    pub clock: Clock,
}

impl Posted {
    fn takes(&self, Header { key, stamp, .. }: &Header) -> bool {
        let sender = key.sender.and_then(|sender| self.group.rank_of(sender));
        let Collective::Send { tag } = stamp.call.collective else { return false };
        key.group == self.group.id
            && self.call.collective == Collective::Receive { tag }
            && sender.is_some_and(|sender| self.source.is_none_or(|source| source == sender))
    }

    /// The ranks in the group that it may come from.
    pub(super) fn sources(&self) -> impl Iterator<Item = usize> {
        let ranks = self.source.map_or(0..self.group.members.len(), |rank| rank..rank + 1);
        ranks.filter(|&rank| rank != self.group.rank)
    }
}

#[derive(Debug, Default)]
pub(super) struct Mailbox {
    early: FxHashMap<Key, SmallVec<[Early; 1]>>,
    /// The bytes that each peer's early messages take, with their overhead.
    held: FxHashMap<usize, usize>,
    /// The sends that have no receive yet, oldest first.
    sends: VecDeque<Header>,
    /// The number of each peer's newest send.
    newest: FxHashMap<usize, u64>,
    /// Oldest first.
    pub posted: BTreeMap<CallId, Posted>,
}

impl Mailbox {
    /// Keeps a message, unless its sender has too many here.
    pub(super) fn keep(&mut self, early: Early) -> bool {
        let held = self.held.entry(early.peer).or_default();
        let fits = *held + OVERHEAD + early.elements.len() <= MAX_HELD;
        if fits {
            *held += OVERHEAD + early.elements.len();
            self.early.entry(early.header.key).or_default().push(early);
        }
        fits
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.early.contains_key(&key)
    }

    pub(super) fn take(&mut self, key: Key) -> SmallVec<[Early; 1]> {
        let messages = self.early.remove(&key).unwrap_or_default();
        for early in &messages {
            self.held.entry(early.peer).and_modify(|held| *held -= OVERHEAD + early.elements.len());
        }
        messages
    }

    /// Takes the messages of all the calls that will never be made.
    pub(super) fn purge(&mut self, is_void: impl Fn(Key) -> bool) -> Vec<Early> {
        self.sends.retain(|send| !is_void(send.key));
        let keys: Vec<_> = self.early.keys().copied().filter(|&key| is_void(key)).collect();
        keys.into_iter().flat_map(|key| self.take(key)).collect()
    }

    /// Whether this is the first that we hear of a send. A peer begins them in order.
    pub(super) fn is_new_send(&mut self, peer: usize, key: Key) -> bool {
        let newest = self.newest.entry(peer).or_default();
        key.sender == Some(peer) && key.number > std::mem::replace(newest, key.number.max(*newest))
    }

    /// The oldest receive for `send`. If there is none, the send waits for one.
    pub(super) fn match_send(&mut self, send: Header) -> Option<(CallId, Posted)> {
        let found = self.posted.extract_if(.., |_, posted| posted.takes(&send)).next();
        self.sends.extend(found.is_none().then_some(send));
        found
    }

    /// The oldest send for `receive`.
    pub(super) fn match_receive(&mut self, receive: &Posted) -> Option<Header> {
        self.sends.remove(self.sends.iter().position(|send| receive.takes(send))?)
    }
}
