//! One end of a connection.
//!
//! Each state has a message, which is repeated, ever more slowly, for as long as the state lasts.
//! That one rule repairs every loss and shows the peer that we are alive.

use std::time::{Duration, Instant};

use super::message::{Body, Offer, Reason};

const FIRST_INTERVAL: Duration = Duration::from_millis(20);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A peer that is silent for this long is dead.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// A host that has answered nothing for this long is unreachable. Meanwhile the request is repeated
/// at least every `REQUEST_INTERVAL`, so that loss is not mistaken for that.
const REQUEST_LIMIT: Duration = Duration::from_millis(2700);
const REQUEST_INTERVAL: Duration = Duration::from_millis(80);
/// How long a request waits for its listener to appear. Programs such as perftest connect while
/// the peer is still starting to listen, and rely on resolving an address to take longer.
const LISTENER_GRACE: Duration = Duration::from_secs(1);
/// How long an ended session stays, so that a late copy of its request starts no new one.
const TIME_WAIT: Duration = Duration::from_secs(2);

/// What the application must hear of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    Replied(Offer),
    /// On the passive side only.
    Established,
    Rejected(Reason, Vec<u8>),
    Unreachable,
    Disconnected,
}

#[derive(Debug)]
enum State {
    Requesting(Offer),
    /// The request has arrived, and the peer's application has yet to answer.
    AwaitingReply,
    /// Our application has yet to answer a request or a reply.
    Deciding,
    Replying(Offer),
    Established,
    Rejecting(Reason, Vec<u8>),
    Closing,
    Ended,
}

#[derive(Debug)]
pub(crate) struct Session {
    state: State,
    /// When to give up on the peer, or to forget an ended session.
    expiry: Instant,
    next_send: Instant,
    interval: Duration,
    /// Whether silence alone never ends the connection.
    waits_for_ever: bool,
    /// Whether an ICMP error has suggested that the peer is dead since it was last heard. Silence
    /// then ends the connection in spite of `waits_for_ever`.
    seems_dead: bool,
}

impl Session {
    pub(crate) fn active(now: Instant, request: Offer) -> Self {
        Self::new(now, State::Requesting(request))
    }

    /// The session for a request that has just come.
    pub(crate) fn passive(now: Instant) -> Self {
        Self::new(now, State::Deciding)
    }

    fn new(now: Instant, state: State) -> Self {
        let (life, interval) = match state {
            State::Ended => (TIME_WAIT, HEARTBEAT),
            State::AwaitingReply | State::Deciding | State::Established => {
                (SILENCE_LIMIT, HEARTBEAT)
            }
            State::Requesting(_) => (REQUEST_LIMIT, FIRST_INTERVAL),
            _ => (SILENCE_LIMIT, FIRST_INTERVAL),
        };
        Self {
            state,
            expiry: now + life,
            next_send: now,
            interval,
            waits_for_ever: false,
            seems_dead: false,
        }
    }

    fn enter(&mut self, now: Instant, state: State) {
        *self = Self { waits_for_ever: self.waits_for_ever, ..Self::new(now, state) };
    }

    /// Lets the peer be silent for any time once the connection is established.
    pub(crate) fn wait_for_ever(&mut self) {
        self.waits_for_ever = true;
    }

    pub(crate) fn is_established(&self) -> bool {
        matches!(self.state, State::Established)
    }

    pub(crate) fn is_requesting(&self) -> bool {
        matches!(self.state, State::Requesting(_))
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        matches!(self.state, State::Requesting(_) | State::AwaitingReply)
    }

    fn is_deciding(&self) -> bool {
        matches!(self.state, State::Deciding)
    }

    pub(crate) fn is_forgotten(&self, now: Instant) -> bool {
        matches!(self.state, State::Ended) && now >= self.expiry
    }

    /// Answers the peer's request with `reply`, or without one confirms the peer's reply.
    pub(crate) fn accept(&mut self, now: Instant, reply: Option<Offer>) {
        if self.is_deciding() {
            self.enter(now, reply.map_or(State::Established, State::Replying));
        }
    }

    /// Closes the connection, or rejects it with `private_data` if it is not yet established.
    pub(crate) fn close(&mut self, now: Instant, private_data: &[u8]) {
        match self.state {
            State::Rejecting(..) | State::Closing | State::Ended => {}
            // Once we have replied, the peer may count the connection as established.
            State::Replying(_) | State::Established => self.enter(now, State::Closing),
            _ => self.enter(now, State::Rejecting(Reason::CONSUMER, private_data.to_vec())),
        }
    }

    /// Whether `body` only shows that our message was lost, so that all we do is send it again.
    pub(crate) fn repeats_for(&self, body: &Body) -> bool {
        match (&self.state, body) {
            (State::Ended, body) => *body != Body::Gone,
            (State::Established, Body::Reply(_)) | (State::Deciding, Body::Request(_)) => true,
            _ => false,
        }
    }

    pub(crate) fn receive(&mut self, now: Instant, body: Body) -> Vec<Notice> {
        use State::{AwaitingReply, Closing, Deciding, Ended, Established, Replying, Requesting};
        if self.repeats_for(&body) {
            self.next_send = now;
            return Vec::new();
        }
        let (state, notices) = match (&self.state, body) {
            (Ended, _) => return Vec::new(),
            (Requesting(_), Body::Reject(Reason::NO_LISTENER, _)) => return self.refused(now),
            (Requesting(_), Body::Wait) => (AwaitingReply, vec![]),
            (Requesting(_) | AwaitingReply, Body::Reply(reply)) => {
                (if reply.datagram { Ended } else { Deciding }, vec![Notice::Replied(reply)])
            }
            (Replying(_), Body::Ready) => (Established, vec![Notice::Established]),
            (Replying(_), Body::Close) => (Ended, vec![Notice::Established, Notice::Disconnected]),
            (Requesting(_) | AwaitingReply | Deciding | Replying(_), Body::Reject(why, data)) => {
                (Ended, vec![Notice::Rejected(why, data)])
            }
            (_, Body::Reject(..) | Body::Close | Body::Gone) => {
                return self.end(now, Notice::Rejected(Reason::TIMEOUT, Vec::new()));
            }
            // A reject or a close is repeated for a limited time, whatever the peer says.
            (State::Rejecting(..) | Closing, _) => return Vec::new(),
            _ => {
                (self.expiry, self.seems_dead) = (now + SILENCE_LIMIT, false);
                return Vec::new();
            }
        };
        self.enter(now, state);
        notices
    }

    /// The peer's host says that nothing has the port that we send to.
    pub(crate) fn refused(&mut self, now: Instant) -> Vec<Notice> {
        if self.is_requesting() && now + REQUEST_LIMIT < self.expiry + LISTENER_GRACE {
            return Vec::new();
        }
        let reason = if self.is_requesting() { Reason::NO_LISTENER } else { Reason::TIMEOUT };
        self.end(now, Notice::Rejected(reason, Vec::new()))
    }

    /// Like [`refused`](Self::refused), for news that anybody could forge. It can fail a request
    /// that nobody has answered, but it takes silence too to end a connection.
    pub(crate) fn seems_refused(&mut self, now: Instant) -> Vec<Notice> {
        self.seems_dead = true;
        if self.is_requesting() { self.refused(now) } else { Vec::new() }
    }

    /// Gives up on a peer that has been silent for too long.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<Notice> {
        if self.waits_for_ever && self.is_established() && !self.seems_dead {
            self.expiry = now + SILENCE_LIMIT;
        }
        if now < self.expiry { Vec::new() } else { self.end(now, Notice::Unreachable) }
    }

    /// Ends the session, with `failure` as the news if it was still being set up.
    fn end(&mut self, now: Instant, failure: Notice) -> Vec<Notice> {
        let notices = match &self.state {
            State::Ended => return Vec::new(),
            State::Rejecting(..) => vec![],
            State::Replying(reply) if reply.datagram => vec![],
            State::Established | State::Closing => vec![Notice::Disconnected],
            _ => vec![failure],
        };
        self.enter(now, State::Ended);
        notices
    }

    /// The message to send now, if one is due.
    pub(crate) fn transmit(&mut self, now: Instant) -> Option<Body> {
        if now < self.next_send {
            return None;
        }
        self.next_send = now + self.interval;
        let longest = if self.is_requesting() { REQUEST_INTERVAL } else { HEARTBEAT };
        self.interval = longest.min(2 * self.interval);
        Some(match &self.state {
            State::Requesting(request) => Body::Request(request.clone()),
            State::AwaitingReply | State::Deciding => Body::Wait,
            State::Replying(reply) => Body::Reply(reply.clone()),
            State::Established => Body::Ready,
            State::Rejecting(reason, data) => Body::Reject(*reason, data.clone()),
            State::Closing => Body::Close,
            State::Ended => Body::Gone,
        })
    }

    /// When [`expire`](Self::expire) and [`transmit`](Self::transmit) are next needed.
    pub(crate) fn deadline(&self) -> Instant {
        self.next_send.min(self.expiry)
    }
}
