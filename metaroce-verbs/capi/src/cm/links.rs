//! The sessions of a process, the ways to their peers, and the sockets that they share.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use metaroce_verbs::negotiation::Remote;
use metaroce_verbs::{Context, Endpoint, Plane};

use super::key::IdKey;
use super::path::Path;
use super::protocol::{Allowance, Body, Key, Message, Notice, Offer, Session};
use super::sockets::{Arrival, Sockets};
use crate::log::tell_user;

/// How long the news that the peer has closed is held back. Through a NIC's connection manager it
/// takes far longer than the last acks, and programs count on polling those completions first.
const CLOSE_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Link {
    session: Session,
    /// The paths to the peer. Every message goes over all of them, so the loss of one plane does no
    /// harm.
    paths: Vec<Path>,
    /// The other paths that a request names. Anybody could have named them, so they are used only
    /// once the application has answered the request.
    unproven: Vec<Path>,
    /// The paths that have answered "port unreachable" since the peer was last heard.
    refused: Vec<Path>,
    /// The listener's sockets, if the peer is behind NAT or a firewall. Those let in only what comes
    /// from the port that the peer wrote to, so we speak from there until it writes to our own.
    through: Option<Sockets>,
    /// A session outlasts its id, to finish saying goodbye.
    owner: Option<IdKey>,
    /// When to tell the id that the peer has closed.
    tell_closed: Option<Instant>,
}

impl Link {
    fn deadline(&self) -> Instant {
        self.tell_closed.map_or(self.session.deadline(), |at| at.min(self.session.deadline()))
    }
}

#[derive(Debug)]
pub(super) struct Links {
    context: Context,
    pub(super) sockets: Sockets,
    links: HashMap<Key, Link>,
    /// Limits the answers to repeated messages, and to those that have no session.
    allowance: Allowance,
    /// No session needs [`tick`](Self::tick) before this.
    pub(super) due: Option<Instant>,
    /// What ids have yet to be told.
    pub(super) notices: Vec<(IdKey, Notice)>,
}

impl Links {
    pub(super) fn open(context: &Context) -> io::Result<Self> {
        let sockets = Sockets::bind(context.config(), |_| true, 0)?;
        let (context, allowance) = (context.clone(), Allowance::new(Instant::now()));
        Ok(Self {
            context,
            sockets,
            links: HashMap::new(),
            allowance,
            due: None,
            notices: Vec::new(),
        })
    }

    /// Starts an active session, or a passive one for a `request` that came to these sockets.
    pub(super) fn start(
        &mut self,
        key: Key,
        owner: IdKey,
        session: Session,
        path: Path,
        request: Option<(&Offer, Option<&Sockets>)>,
    ) {
        let mut paths = request.map_or(vec![path], |(offer, _)| self.paths(path, &offer.endpoint));
        let translated =
            request.filter(|(offer, _)| !offer.endpoint.planes.contains(&path.peer.ip()));
        let through = translated.and_then(|(_, sockets)| sockets.cloned());
        let unproven = paths.split_off(1);
        self.links.insert(
            key,
            Link {
                session,
                paths,
                unproven,
                through,
                refused: Vec::new(),
                owner: Some(owner),
                tell_closed: None,
            },
        );
        self.act(key, |_, _| ());
    }

    /// `first`, and the other pairs of planes that lead to `peer`.
    fn paths(&self, first: Path, peer: &Endpoint) -> Vec<Path> {
        let mut remote = Remote::from(peer);
        remote.is_on_this_host = Some(Plane::from_addr(first.peer.ip()).is_ok());
        let pairs = self.context.expected_pairs(&remote).unwrap_or_default();
        let others = pairs.iter().map(|pair| Path { plane: pair.local.into(), peer: pair.addr });
        [first].into_iter().chain(others.filter(|path| *path != first)).collect()
    }

    /// Passes the application's decision to a session, unless that is forgotten.
    pub(super) fn tell(&mut self, key: Key, call: impl FnOnce(&mut Session, Instant)) {
        self.links.entry(key).and_modify(|link| link.paths.append(&mut link.unproven));
        self.act(key, call);
    }

    /// Answers a message that has no session, if the allowance has room.
    pub(super) fn turn_away(&mut self, path: Path, from: Key, body: Body) {
        if self.allowance.spend(Instant::now(), 1) {
            self.sockets.send(&[path], &Message { from, body });
        }
    }

    /// Calls a session, and sends what that makes due. `None` if the session is forgotten.
    fn act<R>(&mut self, key: Key, call: impl FnOnce(&mut Session, Instant) -> R) -> Option<R> {
        let (link, now) = (self.links.get_mut(&key)?, Instant::now());
        let outcome = call(&mut link.session, now);
        if let Some(body) = link.session.transmit(now) {
            link.through
                .as_ref()
                .unwrap_or(&self.sockets)
                .send(&link.paths, &Message { from: key, body });
        }
        let deadline = link.deadline();
        self.due = Some(self.due.map_or(deadline, |due| due.min(deadline)));
        Some(outcome)
    }

    /// Ends the session of an id that is being destroyed.
    pub(super) fn abandon(&mut self, key: Key) {
        self.links.entry(key).and_modify(|link| link.owner = None);
        self.act(key, |session, now| session.close(now, &[]));
    }

    fn step(&mut self, key: Key, call: impl FnOnce(&mut Session, Instant) -> Vec<Notice>) {
        if let Some(notices) = self.act(key, call)
            && let Some(owner) = self.links[&key].owner
        {
            self.notices.extend(notices.into_iter().map(|notice| (owner, notice)));
        }
    }

    /// Decides from `arrival` which sockets a session is to send from; see [`Link::through`]. It
    /// came to the sockets of a `listener`, or else to our own.
    pub(super) fn note(&mut self, path: Path, arrival: &Arrival, listener: Option<&Sockets>) {
        let Arrival::Message(Message { from, body }) = arrival else { return };
        let Some(link) = self.links.get_mut(&from.other_end()) else { return };
        match (listener, body) {
            // The request has come again, so our answer did not get through. Answer from the
            // listener's port.
            (Some(_), Body::Request(_)) if !link.session.is_established() => {
                link.through = listener.cloned()
            }
            (None, _) if link.through.take().is_some() && !link.paths.contains(&path) => {
                link.paths[0] = path
            }
            _ => {}
        }
    }

    /// Passes on what has come. A request that has no session yet is handed back.
    pub(super) fn deliver(&mut self, path: Path, arrival: Arrival) -> Option<(Key, Offer)> {
        match arrival {
            Arrival::Refusal(key) => self.refused(key, path, Session::refused),
            Arrival::UnprovenRefusal => {
                let users = self.links.iter().filter(|(_, link)| link.paths.contains(&path));
                for key in users.map(|(&key, _)| key).collect::<Vec<_>>() {
                    self.refused(key, path, Session::seems_refused);
                }
            }
            Arrival::Message(Message { from, body }) => match (from.other_end(), body) {
                (key, body) if self.links.contains_key(&key) => self.heard(key, path, body),
                (key, Body::Request(offer)) => return Some((key, offer)),
                (_, Body::Gone) => {}
                (key, _) => self.turn_away(path, key, Body::Gone),
            },
        }
        None
    }

    fn heard(&mut self, key: Key, path: Path, body: Body) {
        let link = &self.links[&key];
        if link.session.repeats_for(&body)
            && !self.allowance.spend(Instant::now(), link.paths.len())
        {
            return;
        }
        let paths = match &body {
            Body::Reply(offer) if link.session.awaits_reply() => {
                Some(self.paths(path, &offer.endpoint))
            }
            // From now on we talk to the peer's manager, as its listener may close.
            Body::Wait if link.session.is_requesting() => Some(vec![path]),
            _ => None,
        };
        let closes = body == Body::Close && link.session.is_established();
        self.links.entry(key).and_modify(|link| {
            link.refused.clear();
            if closes {
                link.tell_closed = Some(Instant::now() + CLOSE_DELAY);
            }
            if let Some(paths) = paths {
                link.paths = paths;
            }
        });
        if closes {
            self.act(key, |session, now| session.receive(now, body));
        } else {
            self.step(key, |session, now| session.receive(now, body));
        }
    }

    fn refused(&mut self, key: Key, path: Path, call: fn(&mut Session, Instant) -> Vec<Notice>) {
        let Some(link) = self.links.get_mut(&key) else { return };
        if link.paths.contains(&path) && !link.refused.contains(&path) {
            link.refused.push(path);
            // A refusal on only some planes may be a firewall's.
            if link.refused.len() == link.paths.len() {
                link.refused.clear();
                self.step(key, call);
            }
        }
    }

    /// Repeats messages, gives up on silent peers and forgets old sessions.
    pub(super) fn tick(&mut self) {
        let now = Instant::now();
        if self.due.take_if(|due| *due <= now).is_some() {
            for link in self.links.values_mut() {
                let due = link.tell_closed.take_if(|at| *at <= now).and(link.owner);
                self.notices.extend(due.map(|owner| (owner, Notice::Disconnected)));
            }
            self.links.retain(|_, link| !link.session.is_forgotten(now));
            let deadlines = self.links.iter().map(|(&key, link)| (key, link.deadline()));
            self.due = deadlines.clone().map(|(_, at)| at).filter(|&at| at > now).min();
            for (key, _) in deadlines.filter(|&(_, at)| at <= now).collect::<Vec<_>>() {
                self.expire(key);
            }
        }
    }

    fn expire(&mut self, key: Key) {
        let was_requesting = self.links[&key].session.is_requesting();
        self.step(key, Session::expire);
        let Link { session, paths, .. } = &self.links[&key];
        // An event cannot carry a reason, so the user is told on standard error.
        if was_requesting && !session.is_requesting() {
            let (ours, theirs) = (&self.context.config().planes[paths[0].plane], paths[0].peer);
            tell_user(format_args!(
                "no UDP from {ours} to {theirs} is answered; allow UDP both ways, to that port and to those from 2766 up, in each firewall on the way"
            ));
        }
    }
}
