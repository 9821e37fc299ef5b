//! The sessions that we have answered a hello with, until a packet shows that the peer has them.
//!
//! A hello can be a recording, so what one costs is bounded, and it touches no path's keys.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use smallvec::SmallVec;

use super::Path;
use super::handshake::HelloId;
use super::link::Keyed;
use super::packet::{Header, Spi};
use super::session::Rejection;
use crate::proto::{RateLimit, Time};

/// A little longer than an initiator repeats one hello.
const STAY: Duration = Duration::from_secs(5);
/// Beyond this the oldest leaves. Recordings can bring that about after a second at the soonest.
const CAPACITY: usize = 4096;
/// From behind NAT, the repetitions of one hello name two paths. More are somebody's replays.
const PATHS_PER_HELLO: usize = 4;

#[derive(Debug)]
struct Visit {
    path: Path,
    response: Vec<u8>,
    /// None once it has been proven. The rest stays, so that a late hello makes no other.
    session: Option<Keyed>,
}

#[derive(Debug, Default)]
pub(super) struct Lobby {
    visits: HashMap<Spi, Visit>,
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
        let mut visits = self.by_hello.get(hello)?.iter().filter_map(|spi| self.visits.get(spi));
        visits.find(|visit| visit.path == path).map(|visit| &visit.response[..])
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
        self.visits.insert(spi, Visit { path, response, session: Some(session) });
        self.by_hello.entry(hello).or_default().push(spi);
        self.departures.push_back((now + STAY, hello, spi));
    }

    pub(super) fn has(&self, spi: Spi) -> bool {
        self.visits.contains_key(&spi)
    }

    /// Opens what may be the first packet under a session that waits here, and hands that over.
    pub(super) fn prove<'a>(
        &mut self,
        now: Time,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Result<(Path, Keyed, &'a [u8]), Rejection> {
        let visit = self.visits.get_mut(&header.spi()).ok_or(Rejection::UnknownSpi)?;
        let contents =
            visit.session.as_mut().ok_or(Rejection::UnknownSpi)?.open(now, header, packet)?;
        let session = visit.session.take().ok_or(Rejection::UnknownSpi)?;
        // The limits are for recordings, which are never proven.
        if session.is_direct() { &mut self.direct } else { &mut self.translated }.refund();
        Ok((visit.path, session, contents))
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
        self.visits.remove(&spi);
        let mut others = self.by_hello.remove(&hello).unwrap_or_default();
        others.retain(|other| *other != spi);
        if !others.is_empty() {
            self.by_hello.insert(hello, others);
        }
    }
}
