//! Seals and opens the messages of one UDP port, if the device has a key.
//!
//! A handshake needs no timer of its own here: sessions repeat their messages, and each repeat
//! retries it. Only the expiry of old keys does, and the manager has that.

use std::net::SocketAddr;
use std::time::Instant;

use metaroce_verbs::psp::{
    self, Expects, Guard, Mismatches, Opened, Purpose, Source, Transmit, Way,
};
use metaroce_verbs::{DeviceConfig, Time};

use super::path::Path;
use super::protocol::{Body, Message};

#[derive(Debug)]
enum State {
    Clear(Mismatches),
    Keyed(Box<Guard>),
}

#[derive(Debug)]
pub(super) struct Sealing {
    state: State,
    origin: Instant,
    /// What is to be sent, besides what the guard has.
    outbox: Vec<Transmit>,
}

impl Sealing {
    /// For `port` on the planes of `config`.
    pub(super) fn new(config: &DeviceConfig, port: u16) -> Self {
        let addresses = config.planes.iter().map(|it| SocketAddr::new(it.addr, port)).collect();
        let state = match config.keys.clone() {
            Some(keys) => {
                State::Keyed(Guard::new(keys, Purpose::ConnectionManager, addresses).into())
            }
            None => State::Clear(Mismatches::default()),
        };
        Self { state, origin: Instant::now(), outbox: Vec::new() }
    }

    pub(super) fn has_key(&self) -> bool {
        matches!(self.state, State::Keyed(_))
    }

    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    /// Makes `message` ready for [`drain`](Self::drain), at once or when its path has a key.
    pub(super) fn send(&mut self, path: Path, message: &Message) {
        let (now, path) = (self.now(), psp::Path::new(path.plane as u8, path.peer));
        let (way, mut bytes) = (Way { path, source: Source::Listener, tos: 0 }, message.encode());
        if let State::Keyed(guard) = &mut self.state {
            let expects = match message.body {
                Body::Request(_) => Expects::Answer,
                _ => Expects::Perhaps,
            };
            bytes = psp::packet::framed(&bytes);
            if !guard.seal(now, way, expects, bytes.len(), &mut bytes) {
                return;
            }
        }
        self.outbox.push(Transmit { way, segment: bytes.len(), bytes });
    }

    /// The message in a `datagram` that seems to have come by `path`, and the path that it proves.
    pub(super) fn receive(&mut self, path: Path, datagram: &mut [u8]) -> Option<(Path, Message)> {
        let (now, plane) = (self.now(), path.plane as u8);
        let guard = match &mut self.state {
            State::Keyed(guard) => guard,
            State::Clear(mismatches) => {
                self.outbox.extend(mismatches.turn_away(now, plane, path.peer, datagram));
                return Some((path, Message::decode(datagram)?));
            }
        };
        match guard.open(now, plane, path.peer, datagram) {
            Opened::Packet(path, bytes) => Some((
                Path { plane: path.plane().into(), peer: path.peer() },
                Message::decode(bytes)?,
            )),
            Opened::Unsealed(bytes) => {
                // Tell the sender that we need a key, since it has no other way to learn that. The
                // answer is shorter than a request, so it amplifies nothing.
                if matches!(Message::decode(bytes)?.body, Body::Request(_)) {
                    self.outbox.extend(guard.mismatches_mut().demand_key(now, plane, path.peer));
                }
                None
            }
            Opened::Nothing => None,
        }
    }

    /// The datagrams to send now.
    pub(super) fn drain(&mut self) -> Vec<(Path, Vec<u8>)> {
        let now = self.now();
        if let State::Keyed(guard) = &mut self.state {
            guard.handle_timeout(now);
            self.outbox.extend(std::iter::from_fn(|| guard.poll_transmit()));
        }
        let path = |way: Way| Path { plane: way.path.plane().into(), peer: way.path.peer() };
        self.outbox.drain(..).map(|transmit| (path(transmit.way), transmit.bytes)).collect()
    }
}
