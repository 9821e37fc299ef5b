//! Telling the user of peers whose keys do not match ours.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use super::handshake::{Hello, HelloId, Message, Refusal};
use super::notice::tell_user;
use super::path::way_back;
use super::{Path, Source, Transmit};
use crate::proto::{RateLimit, Time};

/// How many mismatches a process reports, since anybody can provoke one.
const MAX_REPORTS: usize = 16;

/// Why we cannot talk to a peer. It displays as the rest of a sentence that names the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Mismatch {
    /// Both have keys, but none in common.
    #[error("has another key than we have; give both the same METAROCE_KEY_FILE")]
    OtherKey,
    /// We have a key, and the peer has none.
    #[error("has no key, but we have one; give both the same METAROCE_KEY_FILE")]
    TheyHaveNone,
    /// The peer has a key, and we have none.
    #[error("has a key, but we have no key; give both the same METAROCE_KEY_FILE")]
    WeHaveNone,
}

impl Mismatch {
    /// What the peer would say of us.
    #[doc(hidden)] // For set-up.
    #[must_use]
    pub fn as_seen_by_peer(self) -> Self {
        match self {
            Self::OtherKey => Self::OtherKey,
            Self::TheyHaveNone => Self::WeHaveNone,
            Self::WeHaveNone => Self::TheyHaveNone,
        }
    }

    /// Says once on standard error that `peer` is refused. It is for a side that has no error to
    /// return, and whose program need not listen to `tracing`.
    #[doc(hidden)] // For set-up.
    pub fn report(self, peer: IpAddr) {
        static REPORTED: Mutex<Vec<(IpAddr, Mismatch)>> = Mutex::new(Vec::new());
        // It never waits, since a forked child may have copied a held lock.
        if let Ok(mut reported) = REPORTED.try_lock()
            && reported.len() < MAX_REPORTS
            && !reported.contains(&(peer, self))
        {
            reported.push((peer, self));
            tell_user(&format!("{peer} {self}"));
        }
    }
}

/// The signs of a [`Mismatch`] on one UDP port. They are not authenticated, so they are only
/// counted and reported.
#[derive(Debug, Default)]
pub struct Mismatches {
    count: u64,
    latest: Option<(SocketAddr, Mismatch)>,
    refusals: RateLimit,
}

impl Mismatches {
    /// Counts a sign of `mismatch` from `peer`, and [reports](Mismatch::report) it.
    pub fn note(&mut self, peer: SocketAddr, mismatch: Mismatch) {
        (self.count, self.latest) = (self.count + 1, Some((peer, mismatch)));
        mismatch.report(peer.ip());
    }

    /// For a port without keys: notes `datagram` if it shows a key, and gives the answer to a hello.
    pub fn turn_away(
        &mut self,
        now: Time,
        plane: u8,
        from: SocketAddr,
        datagram: &[u8],
    ) -> Option<Transmit> {
        match Message::parse(datagram)? {
            Message::Hello(hello) => self.refuse(now, plane, from, &hello, Mismatch::WeHaveNone),
            Message::Refusal(refusal) if refusal.reason() == Mismatch::WeHaveNone => {
                self.note(from, Mismatch::WeHaveNone);
                None
            }
            _ => None,
        }
    }

    /// For a port with keys: notes a request to connect that came in the clear, and gives the
    /// answer, which is 40 bytes long.
    pub fn demand_key(&mut self, now: Time, plane: u8, from: SocketAddr) -> Option<Transmit> {
        self.answer(now, way_back(plane, from, None), HelloId::default(), Mismatch::TheyHaveNone)
    }

    pub(super) fn refuse(
        &mut self,
        now: Time,
        plane: u8,
        from: SocketAddr,
        hello: &Hello,
        why: Mismatch,
    ) -> Option<Transmit> {
        self.answer(now, way_back(plane, from, hello.reply_port()), hello.id(), why)
    }

    fn answer(
        &mut self,
        now: Time,
        (path, source): (Path, Source),
        hello: HelloId,
        why: Mismatch,
    ) -> Option<Transmit> {
        self.note(path.peer(), why);
        let allowed = self.refusals.allows(now, 0);
        allowed.then(|| Transmit::single(path, source, Refusal::encode(hello, why)))
    }

    /// How many signs there have been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The latest, and where it came from.
    pub fn latest(&self) -> Option<(SocketAddr, Mismatch)> {
        self.latest
    }
}
