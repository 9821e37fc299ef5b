//! The sessions that we have answered a hello with, until a packet shows that the peer has them.
//!
//! A hello may be a replay. So the work and the memory that hellos cost are bounded here, and none
//! changes the keys of a path.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use smallvec::SmallVec;

use super::Path;
use super::handshake::HelloId;
use super::link::Keyed;
use super::packet::{Header, Spi};
use super::session::Rejection;
use crate::proto::{RateLimit, Time};

/// How long an entry stays: a little longer than an initiator repeats one hello.
const STAY: Duration = Duration::from_secs(5);
/// Beyond this many entries the oldest is dropped. The rate limits mean that replays take at least
/// a second to fill them.
const CAPACITY: usize = 4096;
/// From behind NAT, the repetitions of one hello name two paths. More are somebody's replays.
const PATHS_PER_HELLO: usize = 4;

#[derive(Debug)]
struct Entry {
    path: Path,
    response: Vec<u8>,
    /// `None` once a packet has opened under it. The entry stays, so that a late copy of the hello
    /// does not make another session.
    session: Option<Keyed>,
}

#[derive(Debug, Default)]
pub(super) struct Lobby {
    entries: HashMap<Spi, Entry>,
    by_hello: HashMap<HelloId, SmallVec<[Spi; PATHS_PER_HELLO]>>,
    /// When each is to leave, soonest first.
    departures: VecDeque<(Time, HelloId, Spi)>,
    /// Replays from an attacker's own address are not direct. They have a limit of their own, so
    /// that they cannot use up that of peers who are.
    direct: RateLimit,
    translated: RateLimit,
}

impl Lobby {
    /// The response that `hello` has had on `path` already.
    pub(super) fn response(&self, hello: &HelloId, path: Path) -> Option<&[u8]> {
        let mut entries = self.by_hello.get(hello)?.iter().filter_map(|spi| self.entries.get(spi));
        entries.find(|entry| entry.path == path).map(|entry| &entry.response[..])
    }

    /// Whether `hello` may cost us a key agreement now.
    pub(super) fn admits(&mut self, now: Time, hello: &HelloId, direct: bool) -> bool {
        if direct {
            return self.direct.allows(now, 0);
        }
        self.by_hello.get(hello).is_none_or(|spis| spis.len() < PATHS_PER_HELLO)
            && self.translated.allows(now, 0)
    }

    pub(super) fn enter(
        &mut self,
        now: Time,
        hello: HelloId,
        path: Path,
        session: Keyed,
        response: Vec<u8>,
    ) {
        if self.departures.len() == CAPACITY {
            self.drop_oldest();
        }
        let spi = session.spi();
        self.entries.insert(spi, Entry { path, response, session: Some(session) });
        self.by_hello.entry(hello).or_default().push(spi);
        self.departures.push_back((now + STAY, hello, spi));
    }

    pub(super) fn has(&self, spi: Spi) -> bool {
        self.entries.contains_key(&spi)
    }

    /// Opens what may be the first packet under a session that waits here, and hands that over.
    pub(super) fn prove<'a>(
        &mut self,
        now: Time,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Result<(Path, Keyed, &'a [u8]), Rejection> {
        let entry = self.entries.get_mut(&header.spi()).ok_or(Rejection::UnknownSpi)?;
        let contents =
            entry.session.as_mut().ok_or(Rejection::UnknownSpi)?.open(now, header, packet)?;
        let session = entry.session.take().ok_or(Rejection::UnknownSpi)?;
        // The rate limits are meant for replays, which never get this far.
        if session.is_direct() { &mut self.direct } else { &mut self.translated }.refund();
        Ok((entry.path, session, contents))
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.departures.front().map(|&(at, ..)| at)
    }

    pub(super) fn expire(&mut self, now: Time) {
        while self.deadline().is_some_and(|at| at <= now) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let Some((_, hello, spi)) = self.departures.pop_front() else { return };
        self.entries.remove(&spi);
        let mut others = self.by_hello.remove(&hello).unwrap_or_default();
        others.retain(|other| *other != spi);
        if !others.is_empty() {
            self.by_hello.insert(hello, others);
        }
    }
}
