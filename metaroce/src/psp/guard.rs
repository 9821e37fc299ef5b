//! Everything that a UDP port with a key sends or receives passes through its [`Guard`].

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use super::handshake::{Hello, Initiator, Introduction, Message, Responder};
use super::link::{Keyed, Link, Output};
use super::lobby::Lobby;
use super::packet::{Header, Spi};
use super::path::way_back;
use super::session::Rejection;
use super::{Expects, Keys, Mismatch, Mismatches, Path, PspCounters, Purpose};
use super::{Source, Transmit, Way};
use crate::proto::Time;

/// How many paths may have keys: 4,096 peers on each of 16 planes, and as many again.
const MAX_PATHS: usize = 1 << 17;
/// How many bytes may wait for keys, on all paths together.
const MAX_HELD: usize = 32 << 20;

/// What a datagram turned out to be.
#[derive(Debug, PartialEq, Eq)]
pub enum Opened<'a> {
    /// The contents of a new packet from the peer on this path, wherever it seemed to come from.
    Packet(Path, &'a [u8]),
    /// Neither a sealed packet nor part of a handshake. It is counted, and must not be believed.
    Unsealed(&'a [u8]),
    /// Nothing that concerns the caller.
    Nothing,
}

/// Seals and opens the packets of one UDP port, and makes the keys for that as they are needed.
///
/// After any call that takes the time, send what [`poll_transmit`](Self::poll_transmit) has, and
/// call [`handle_timeout`](Self::handle_timeout) at [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub struct Guard {
    keys: Keys,
    purpose: Purpose,
    /// Where we listen on each plane.
    addresses: Vec<SocketAddr>,
    links: FxHashMap<Path, Link>,
    /// This field and the next two are derived from `links`. [`change`](Self::change) keeps them in
    /// step.
    by_spi: FxHashMap<Spi, Path>,
    timers: BTreeSet<(Time, Path)>,
    held_bytes: usize,
    lobby: Lobby,
    mismatches: Mismatches,
    out: Output,
}

impl Guard {
    /// The guard of the port that listens at `addresses`, one for each plane.
    pub fn new(keys: Keys, purpose: Purpose, addresses: Vec<SocketAddr>) -> Self {
        Self {
            keys,
            purpose,
            addresses,
            links: FxHashMap::default(),
            by_spi: FxHashMap::default(),
            timers: BTreeSet::new(),
            held_bytes: 0,
            lobby: Lobby::default(),
            mismatches: Mismatches::default(),
            out: Output::default(),
        }
    }

    /// Seals `train` in place and returns true; the caller then sends it. Each packet but the last
    /// has `segment` bytes, and each is [`framed`](super::packet::framed).
    ///
    /// If it returns false, the path has no key yet and the train **must not be sent**. The guard
    /// keeps a copy, and sends that once there is a key.
    #[inline]
    #[must_use]
    pub fn seal(
        &mut self,
        now: Time,
        way: Way,
        expects: Expects,
        segment: usize,
        train: &mut [u8],
    ) -> bool {
        let (sealed, needs_keys) = match self.links.get_mut(&way.path) {
            Some(link) => (link.seal(now, segment, train), link.note_sent(now, expects)),
            None => (false, true),
        };
        if sealed {
            self.out.counters.psp_sealed += train.len().div_ceil(segment) as u64;
        } else {
            let (train, room) = (train.to_vec(), MAX_HELD - self.held_bytes);
            let train = Transmit { way, segment, bytes: train };
            let packets = train.packets();
            if self.change(way.path, |link, out| link.hold(now, train, room, out)).is_none() {
                self.out.counters.psp_dropped_without_key += packets;
            }
        }
        if needs_keys || !sealed {
            self.dial(now, way.path);
        }
        sealed
    }

    /// Makes keys for `path` unless it has some, so that its first packets need not wait.
    pub fn prepare(&mut self, now: Time, path: Path) {
        if !self.links.get(&path).is_some_and(Link::has_trusted_session) {
            self.dial(now, path);
        }
    }

    #[cold]
    fn dial(&mut self, now: Time, path: Path) {
        if self.links.get(&path).is_some_and(Link::is_dialing) || !self.has_room_for(path) {
            return;
        }
        let (Some(ours), Some(spi)) = (self.address_on(path), self.free_spi()) else { return };
        let introduction = Introduction::new(spi, ours, path.peer());
        if let Some(initiator) = Initiator::new(&self.keys, self.purpose, introduction) {
            self.change(path, |link, out| link.dial(now, initiator, ours.port(), out));
        }
    }

    fn address_on(&self, path: Path) -> Option<SocketAddr> {
        self.addresses.get(usize::from(path.plane())).copied()
    }

    fn free_spi(&self) -> Option<Spi> {
        let is_free = |spi: &Spi| !self.by_spi.contains_key(spi) && !self.lobby.has(*spi);
        std::iter::from_fn(Spi::random).find(is_free)
    }

    fn has_room_for(&self, path: Path) -> bool {
        self.links.len() < MAX_PATHS || self.links.contains_key(&path)
    }

    /// Runs `call` on the link of `path`, making one if needed, and updates the indexes. Every
    /// change but sealing and opening goes through here. `None` if there are too many links.
    #[cold]
    fn change<R>(
        &mut self,
        path: Path,
        call: impl FnOnce(&mut Link, &mut Output) -> R,
    ) -> Option<R> {
        let room = self.has_room_for(path);
        let mut link = self.links.remove(&path).or_else(|| room.then(|| Link::new(path)))?;
        for spi in link.spis() {
            self.by_spi.remove(&spi);
        }
        if let Some(at) = link.deadline() {
            self.timers.remove(&(at, path));
        }
        self.held_bytes -= link.held_bytes();

        let outcome = call(&mut link, &mut self.out);

        if let Some(at) = link.deadline() {
            self.by_spi.extend(link.spis().map(|spi| (spi, path)));
            self.timers.insert((at, path));
            self.held_bytes += link.held_bytes();
            self.links.insert(path, link);
        }
        Some(outcome)
    }

    /// Takes a `datagram` that came to `plane` from `from`, and opens it in place.
    #[inline]
    pub fn open<'a>(
        &mut self,
        now: Time,
        plane: u8,
        from: SocketAddr,
        datagram: &'a mut [u8],
    ) -> Opened<'a> {
        let Some(header) = Header::of(datagram) else {
            return self.on_unsealed(now, plane, from, datagram);
        };
        let spi = header.spi();
        let known = self.by_spi.get(&spi).and_then(|path| Some((*path, self.links.get_mut(path)?)));
        let (path, opened, awaited) = match known {
            Some((path, link)) => (path, link.open(now, &header, datagram), link.awaits_proof(spi)),
            None => return self.open_first(now, from, &header, datagram),
        };
        match opened {
            Ok(contents) => {
                if contents.is_empty() || awaited {
                    self.on_proof(now, path, spi, from);
                }
                self.deliver(path, contents)
            }
            Err(rejection) => self.reject(rejection),
        }
    }

    fn reject(&mut self, why: Rejection) -> Opened<'static> {
        self.out.counters.count(why);
        Opened::Nothing
    }

    /// Opens what may be the first packet of a session in the lobby, which then goes to its link.
    #[cold]
    fn open_first<'a>(
        &mut self,
        now: Time,
        from: SocketAddr,
        header: &Header,
        datagram: &'a mut [u8],
    ) -> Opened<'a> {
        let (path, session, contents) = match self.lobby.prove(now, header, datagram) {
            Ok(proven) => proven,
            Err(rejection) => return self.reject(rejection),
        };
        if self.change(path, |link, out| link.adopt(now, session, out)) != Some(true) {
            self.out.counters.psp_refused_handshakes += 1;
            return Opened::Nothing;
        }
        self.on_proof(now, path, header.spi(), from);
        self.deliver(path, contents)
    }

    #[cold]
    fn on_proof(&mut self, now: Time, path: Path, spi: Spi, from: SocketAddr) {
        let source =
            if from == path.peer() { Source::Listener } else { Source::Entropy(from.port()) };
        self.change(path, |link, out| link.on_proof(now, spi, source, out));
    }

    #[inline]
    fn deliver<'a>(&mut self, path: Path, contents: &'a [u8]) -> Opened<'a> {
        if contents.is_empty() {
            return Opened::Nothing;
        }
        self.out.counters.psp_opened += 1;
        Opened::Packet(path, contents)
    }

    #[cold]
    fn on_unsealed<'a>(
        &mut self,
        now: Time,
        plane: u8,
        from: SocketAddr,
        datagram: &'a [u8],
    ) -> Opened<'a> {
        let taken = match Message::parse(datagram) {
            Some(Message::Hello(hello)) => self.on_hello(now, plane, from, &hello).is_some(),
            Some(Message::Response(response)) => {
                let path = self.by_spi.get(&response.to()).copied();
                let finish = |link: &mut Link, out: &mut _| link.on_response(now, &response, out);
                path.and_then(|path| self.change(path, finish)) == Some(true)
            }
            Some(Message::Refusal(refusal)) => {
                let link = self.links.get(&Path::new(plane, from));
                if link.and_then(Link::hello) == Some(refusal.hello) {
                    self.mismatches.note(from, refusal.reason());
                }
                false
            }
            None => {
                self.out.counters.psp_refused_unsealed += 1;
                return Opened::Unsealed(datagram);
            }
        };
        self.out.counters.psp_refused_handshakes += u64::from(!taken);
        Opened::Nothing
    }

    /// Answers `hello`. Returns `None` if it is refused.
    fn on_hello(&mut self, now: Time, plane: u8, from: SocketAddr, hello: &Hello) -> Option<()> {
        let Some(secret) = hello.common(&self.keys, self.purpose) else {
            let refusal = self.mismatches.refuse(now, plane, from, hello, Mismatch::OtherKey);
            self.out.transmits.extend(refusal);
            return None;
        };
        let (id, (path, source)) = (hello.id(), way_back(plane, from, hello.reply_port()));
        if let Some(response) = self.lobby.response(&id, path) {
            self.out.transmits.push_back(Transmit::single(path, source, response.to_vec()));
            return Some(());
        }
        let responder = Responder::new(&self.keys, self.purpose, hello, secret)?;
        let direct = responder.theirs.is_direct(path.peer(), self.address_on(path)?);
        if self.is_reflected(hello, responder.theirs.spi(), path)
            || !self.lobby.admits(now, &id, direct)
        {
            return None;
        }
        let (session, response) = responder.respond(self.free_spi()?, direct)?;
        self.out.transmits.push_back(Transmit::single(path, source, response.clone()));
        self.lobby.enter(now, id, path, Keyed::responder(now, session, direct), response);
        Some(())
    }

    /// Whether `hello` is one of ours that somebody has sent back to us. Answering it would make us
    /// take our own packets for a peer's. A device that connects to its own address is not such a
    /// case.
    fn is_reflected(&self, hello: &Hello, spi: Spi, came: Path) -> bool {
        let is_ours = |path: &Path| self.addresses.contains(&path.peer());
        self.by_spi.get(&spi).is_some_and(|dialed| {
            self.links.get(dialed).and_then(Link::hello) == Some(hello.id())
                && !(is_ours(dialed) && is_ours(&came))
        })
    }

    /// Whether any train waits for a key.
    pub fn is_holding(&self) -> bool {
        self.held_bytes > 0
    }

    /// The next datagrams to send: of a handshake, or a train that has waited for one.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.out.transmits.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed. Once its keys have expired,
    /// an idle guard has no deadline.
    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at).into_iter().chain(self.lobby.deadline()).min()
    }

    /// Repeats handshake messages, and forgets old keys. Call it before opening anything after a
    /// pause, so that no packet opens under a key that has expired.
    #[inline]
    pub fn handle_timeout(&mut self, now: Time) {
        self.lobby.expire(now);
        while let Some(&(_, path)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.change(path, |link, out| link.on_timer(now, out));
        }
    }

    /// The signs of peers whose keys do not match.
    pub fn mismatches(&self) -> &Mismatches {
        &self.mismatches
    }

    /// For noting that an [`Opened::Unsealed`] datagram was that of a peer with no key.
    pub fn mismatches_mut(&mut self) -> &mut Mismatches {
        &mut self.mismatches
    }

    /// Counts a packet that opened, but that its peer had no right to send.
    pub fn note_misdirected(&mut self) {
        self.out.counters.psp_refused_misdirected += 1;
    }

    /// What it has done so far, but for the [`mismatches`](Self::mismatches).
    pub fn counters(&self) -> PspCounters {
        self.out.counters.clone()
    }
}
