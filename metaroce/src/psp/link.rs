//! The keys of one path: which of them seals, when to make new ones, and what waits meanwhile.
//!
//! New keys always come from a new handshake, and the old ones seal until the peer has used the new.

use std::collections::VecDeque;
use std::time::Duration;

use super::handshake::{HelloId, Initiator, Response};
use super::packet::{FRAMING, Header, Spi};
use super::session::{Rejection, Session};
use super::{Path, PspCounters, Source, Transmit};
use crate::proto::Time;

/// The age at which a session that is in use is replaced. The responder waits a little longer,
/// so that both sides seldom start at once.
const REPLACE_AT: Duration = Duration::from_secs(120);
const RESPONDER_DELAY: Duration = Duration::from_secs(10);
/// The age at which a session stops sealing, and the age at which it is forgotten.
const SEAL_UNTIL: Duration = Duration::from_secs(180);
const KEEP_UNTIL: Duration = Duration::from_secs(200);
/// Older sessions are kept to open packets that were in flight when the keys changed.
const MAX_SESSIONS: usize = 4;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// How long one handshake is tried. The next packet to send starts another.
const DIAL_TIME: Duration = Duration::from_secs(4);
/// The least time to wait, after a response, for the peer to use the new session. A responder that
/// has restarted meanwhile never does.
const PROOF_TIME: Duration = Duration::from_millis(500);

/// A peer that has restarted has lost our keys, and cannot tell us: our packets do not say where
/// we listen. So silence for four round trips, within these bounds, starts a handshake.
const SHORTEST_SILENCE: Duration = Duration::from_millis(50);
const LONGEST_SILENCE: Duration = Duration::from_secs(2);

/// How long a train may wait for a key, and how many bytes may wait on one path.
const HOLD_TIME: Duration = Duration::from_secs(1);
const HOLD_BYTES: usize = 2 << 20;

/// What the sender of a train expects of the peer, and so what silence means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expects {
    /// The train is itself an answer.
    Nothing,
    /// The train has unreliable datagrams, which may never be answered.
    Perhaps,
    /// An answer within a round trip.
    Answer,
}

/// What links give back to their owner.
#[derive(Debug, Default)]
pub(super) struct Output {
    pub transmits: VecDeque<Transmit>,
    pub counters: PspCounters,
}

/// A session, and what is known of it.
#[derive(Debug)]
pub(super) struct Keyed {
    session: Session,
    made_at: Time,
    initiator: bool,
    /// Whether its handshake was [direct](super::handshake::Introduction::is_direct).
    direct: bool,
    /// When the first packet opened under it.
    proven_at: Option<Time>,
}

impl Keyed {
    pub(super) fn responder(now: Time, session: Session, direct: bool) -> Self {
        Self { session, made_at: now, initiator: false, direct, proven_at: None }
    }

    pub(super) fn is_direct(&self) -> bool {
        self.direct
    }

    pub(super) fn spi(&self) -> Spi {
        self.session.receiving.spi()
    }

    #[inline]
    pub(super) fn open<'a>(
        &mut self,
        now: Time,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Result<&'a [u8], Rejection> {
        let contents = self.session.receiving.open(header, packet)?;
        self.proven_at.get_or_insert(now);
        Ok(contents)
    }

    #[inline]
    fn seal(&mut self, now: Time, segment: usize, train: &mut [u8]) -> bool {
        now < self.made_at + SEAL_UNTIL && self.session.sending.seal(segment, train)
    }

    fn needs_replacing(&self, now: Time) -> bool {
        let age = if self.initiator { REPLACE_AT } else { REPLACE_AT + RESPONDER_DELAY };
        self.session.sending.needs_replacing() || now >= self.made_at + age
    }

    /// A packet with nothing in it, by which each side shows that it has the session.
    fn proof(&mut self, now: Time, path: Path, source: Source) -> Option<Transmit> {
        let mut packet = vec![0; FRAMING];
        self.seal(now, FRAMING, &mut packet).then(|| Transmit::single(path, source, packet))
    }
}

/// A handshake that we have started.
#[derive(Debug)]
struct Dial {
    stage: Stage,
    /// The port that we listen on.
    port: u16,
    attempts: u32,
    began_at: Time,
    retry_at: Time,
    ends_at: Time,
}

#[derive(Debug)]
enum Stage {
    Hello(Box<Initiator>),
    /// We have the session that receives under this SPI, and wait for the peer to use it.
    Proof(Spi),
}

#[derive(Debug)]
pub(super) struct Link {
    path: Path,
    /// Oldest first.
    sessions: Vec<Keyed>,
    dial: Option<Dial>,
    /// When the peer's silence will have lasted too long.
    doubt_at: Option<Time>,
    /// Trains that wait for a key, and since when.
    held: VecDeque<(Time, Transmit)>,
    held_bytes: usize,
}

impl Link {
    pub(super) fn new(path: Path) -> Self {
        let (sessions, held) = Default::default();
        Self { path, sessions, dial: None, doubt_at: None, held, held_bytes: 0 }
    }

    /// Seals `train` under the newest session that the peer is known to have, or else the newest.
    #[inline]
    pub(super) fn seal(&mut self, now: Time, segment: usize, train: &mut [u8]) -> bool {
        for proven in [true, false] {
            for session in self.sessions.iter_mut().rev() {
                if session.proven_at.is_some() == proven && session.seal(now, segment, train) {
                    return true;
                }
            }
        }
        false
    }

    /// Notes that a train was sent, and says whether the path needs new keys.
    #[inline]
    pub(super) fn note_sent(&mut self, now: Time, expects: Expects) -> bool {
        let proven = self.sessions.iter().rfind(|session| session.proven_at.is_some());
        let Some(newest) = proven.or(self.sessions.last()) else { return true };
        let rtt = newest.proven_at.map_or(Duration::ZERO, |at| at - newest.made_at);
        let limit = match expects {
            Expects::Nothing => None,
            Expects::Perhaps => Some(now + LONGEST_SILENCE),
            Expects::Answer => Some(now + (4 * rtt).clamp(SHORTEST_SILENCE, LONGEST_SILENCE)),
        };
        self.doubt_at = self.doubt_at.into_iter().chain(limit).min();
        self.dial.is_none()
            && (newest.needs_replacing(now) || self.doubt_at.is_some_and(|at| at <= now))
    }

    #[inline]
    pub(super) fn open<'a>(
        &mut self,
        now: Time,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Result<&'a [u8], Rejection> {
        let session = self.session(header.spi()).ok_or(Rejection::UnknownSpi)?;
        let contents = session.open(now, header, packet)?;
        self.doubt_at = None;
        Ok(contents)
    }

    fn session(&mut self, spi: Spi) -> Option<&mut Keyed> {
        self.sessions.iter_mut().rev().find(|session| session.spi() == spi)
    }

    /// Whether a packet under `spi` completes our handshake.
    pub(super) fn awaits_proof(&self, spi: Spi) -> bool {
        matches!(self.dial, Some(Dial { stage: Stage::Proof(awaited), .. }) if awaited == spi)
    }

    /// Acts on the first packet under `spi`, or on an empty one. For an initiator that ends the
    /// handshake. A responder answers, so that the initiator's can end.
    pub(super) fn on_proof(&mut self, now: Time, spi: Spi, source: Source, out: &mut Output) {
        let path = self.path;
        if self.awaits_proof(spi) {
            self.dial = None;
            out.counters.psp_handshakes += 1;
            self.release(now, out);
        } else if let Some(session) = self.session(spi).filter(|session| !session.initiator) {
            out.transmits.extend(session.proof(now, path, source));
        }
    }

    /// Whether it has a session that we began or that is direct. Any other may have been passed off
    /// as this peer's by a third party.
    pub(super) fn has_trusted_session(&self) -> bool {
        self.sessions.iter().any(|session| session.direct || session.initiator)
    }

    pub(super) fn is_dialing(&self) -> bool {
        self.dial.is_some()
    }

    /// The hello that waits for its response.
    pub(super) fn hello(&self) -> Option<HelloId> {
        match &self.dial.as_ref()?.stage {
            Stage::Hello(initiator) => Some(initiator.id()),
            Stage::Proof(_) => None,
        }
    }

    /// Starts a handshake. We listen on `port`.
    pub(super) fn dial(&mut self, now: Time, initiator: Initiator, port: u16, out: &mut Output) {
        tracing::trace!(path = ?self.path, "handshake begun");
        let (stage, ends_at) = (Stage::Hello(Box::new(initiator)), now + DIAL_TIME);
        self.dial = Some(Dial { stage, port, attempts: 0, began_at: now, retry_at: now, ends_at });
        self.doubt_at = None;
        self.attempt(now, out);
    }

    /// Sends the hello or the proof. Every second attempt leaves from another source port, so that
    /// one bad route within a plane cannot stop it. The rest leave from the listener, as NAT needs.
    fn attempt(&mut self, now: Time, out: &mut Output) {
        let Some(dial) = &mut self.dial else { return };
        let (path, sprayed) = (self.path, dial.attempts % 2 == 1);
        let source = if sprayed { Source::Entropy(dial.attempts as u16) } else { Source::Listener };
        dial.retry_at = now + (FIRST_RETRY * (1 << dial.attempts.min(8))).min(LONGEST_RETRY);
        dial.attempts += 1;
        let transmit = match dial.stage {
            Stage::Hello(ref initiator) => {
                Some(Transmit::single(path, source, initiator.hello(sprayed.then_some(dial.port))))
            }
            Stage::Proof(spi) => self.session(spi).and_then(|it| it.proof(now, path, source)),
        };
        out.transmits.extend(transmit);
    }

    /// Takes the response to our hello, and says whether it gave a session.
    pub(super) fn on_response(&mut self, now: Time, response: &Response, out: &mut Output) -> bool {
        let (direct, allowed) = (response.is_direct(), self.allows(response.is_direct()));
        let Some(dial) = self.dial.as_mut().filter(|_| allowed) else { return false };
        let Stage::Hello(initiator) = &mut dial.stage else { return false };
        let Some(session) = initiator.finish(response) else { return false };
        let session = Keyed { session, made_at: now, initiator: true, direct, proven_at: None };
        (dial.stage, dial.attempts) = (Stage::Proof(session.spi()), 0);
        dial.ends_at = now + (4 * (now - dial.began_at)).clamp(PROOF_TIME, DIAL_TIME);
        self.keep(session);
        self.attempt(now, out);
        self.release(now, out);
        true
    }

    /// Takes a session that the peer began and has now used, and says whether the link accepts it.
    pub(super) fn adopt(&mut self, now: Time, session: Keyed, out: &mut Output) -> bool {
        let allowed = self.allows(session.direct);
        if allowed {
            self.keep(session);
            self.doubt_at = None;
            out.counters.psp_handshakes += 1;
            self.release(now, out);
        }
        allowed
    }

    /// A handshake that is not [direct](super::handshake::Introduction::is_direct) may have been
    /// redirected by a third party, so it never replaces one that is.
    fn allows(&self, direct: bool) -> bool {
        direct || !self.sessions.iter().any(|session| session.direct)
    }

    fn keep(&mut self, session: Keyed) {
        tracing::debug!(path = ?self.path, spi = session.spi().0, "new keys");
        self.sessions.retain(|older| older.direct || !session.direct);
        let place = self.sessions.partition_point(|older| older.made_at <= session.made_at);
        self.sessions.insert(place, session);
        if self.sessions.len() > MAX_SESSIONS {
            self.sessions.remove(0);
        }
    }

    /// Keeps `train` until there is a key, if it fits here and in the owner's `room`.
    pub(super) fn hold(&mut self, now: Time, train: Transmit, room: usize, out: &mut Output) {
        if train.bytes.len() > room.min(HOLD_BYTES - self.held_bytes) {
            out.counters.psp_dropped_without_key += train.packets();
            return;
        }
        self.held_bytes += train.bytes.len();
        self.held.push_back((now, train));
    }

    /// Seals the trains that wait, and drops those that have waited in vain.
    fn release(&mut self, now: Time, out: &mut Output) {
        while let Some((since, mut train)) = self.held.pop_front() {
            let (len, fresh) = (train.bytes.len(), now < since + HOLD_TIME);
            if fresh && self.seal(now, train.segment, &mut train.bytes) {
                out.counters.psp_sealed += train.packets();
                out.transmits.push_back(train);
            } else if fresh {
                return self.held.push_front((since, train));
            } else {
                out.counters.psp_dropped_without_key += train.packets();
            }
            self.held_bytes -= len;
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The SPIs that it receives under, or will.
    pub(super) fn spis(&self) -> impl Iterator<Item = Spi> {
        let dialed = self.dial.iter().filter_map(|dial| match &dial.stage {
            Stage::Hello(initiator) => Some(initiator.spi()),
            Stage::Proof(_) => None,
        });
        self.sessions.iter().map(Keyed::spi).chain(dialed)
    }

    /// When [`on_timer`](Self::on_timer) is needed. A link with no deadline is empty, and can be
    /// dropped.
    pub(super) fn deadline(&self) -> Option<Time> {
        let retry = self.dial.as_ref().map(|dial| dial.retry_at);
        let expiry = self.sessions.first().map(|oldest| oldest.made_at + KEEP_UNTIL);
        let stale = self.held.front().map(|(since, _)| *since + HOLD_TIME);
        [retry, expiry, stale].into_iter().flatten().min()
    }

    pub(super) fn on_timer(&mut self, now: Time, out: &mut Output) {
        self.sessions.retain(|session| now < session.made_at + KEEP_UNTIL);
        self.release(now, out);
        self.dial.take_if(|dial| dial.ends_at <= now);
        if self.dial.as_ref().is_some_and(|dial| dial.retry_at <= now) {
            self.attempt(now, out);
        }
    }
}
