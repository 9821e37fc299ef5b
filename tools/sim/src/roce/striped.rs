//! Several queue pairs for each peer, which is how collective libraries spread RoCEv2 over paths.

use std::collections::VecDeque;

use metaroce::proto::Time;
use metaroce_collectives::schedule::share;

use crate::cluster::{Cluster, Conn, ConnStats, Event};
use crate::graph::HostId;
use crate::net::{MTU, NetStats};

/// A cluster each of whose connections is several of another's, called its lanes. A message is split
/// in whole packets over as many lanes as it has packets for, and is complete when its last part is.
pub(crate) struct Striped<'a> {
    inner: Box<dyn Cluster + 'a>,
    qps: u32,
    stripes: Vec<Stripe>,
    events: VecDeque<Event>,
}

struct Stripe {
    /// The lane on which the next message starts, so that short messages use all lanes in turn.
    next_lane: u32,
    sent: Completions,
    received: Completions,
    failed: bool,
}

/// Turns the completions of parts into those of whole messages, in order.
struct Completions {
    /// For each message that is not complete: the next lane that it waits for, and how many are left.
    awaited: VecDeque<(u32, u32)>,
    /// For each lane, its completed parts that no message has claimed yet.
    parts: Vec<u32>,
}

impl Completions {
    /// Notes a part that completed on `lane`, and returns how many messages that completes.
    fn complete(&mut self, lane: u32) -> usize {
        self.parts[lane as usize] += 1;
        let (before, lanes) = (self.awaited.len(), self.parts.len() as u32);
        while let Some((next, left)) = self.awaited.front_mut()
            && self.parts[*next as usize] > 0
        {
            self.parts[*next as usize] -= 1;
            (*next, *left) = ((*next + 1) % lanes, *left - 1);
            self.awaited.pop_front_if(|(_, left)| *left == 0);
        }
        before - self.awaited.len()
    }
}

impl<'a> Striped<'a> {
    /// `inner` has no connections yet, and `qps` is at least one.
    pub(crate) fn new(inner: Box<dyn Cluster + 'a>, qps: u32) -> Self {
        Self { inner, qps, stripes: Vec::new(), events: VecDeque::new() }
    }

    fn lane(&self, conn: Conn, index: u32) -> Conn {
        Conn(2 * (conn.0 / 2 * self.qps + index) + conn.0 % 2)
    }

    /// Queues what an event of one lane means for its stripe.
    fn merge(&mut self, event: Event) {
        let (Event::Sent(lane) | Event::Received(lane) | Event::Failed(lane)) = event else {
            return self.events.push_back(event);
        };
        let (conn, index) = (Conn(lane.0 / 2 / self.qps * 2 + lane.0 % 2), lane.0 / 2 % self.qps);
        let stripe = &mut self.stripes[conn.index()];
        let (merged, count) = match event {
            Event::Sent(_) => (Event::Sent(conn), stripe.sent.complete(index)),
            Event::Received(_) => (Event::Received(conn), stripe.received.complete(index)),
            _ => (Event::Failed(conn), usize::from(!std::mem::replace(&mut stripe.failed, true))),
        };
        self.events.extend(std::iter::repeat_n(merged, count));
    }
}

impl Cluster for Striped<'_> {
    fn now(&self) -> Time {
        self.inner.now()
    }

    fn connect(&mut self, from: HostId, to: HostId) -> Conn {
        let conn = Conn(self.stripes.len() as u32);
        for index in 0..self.qps {
            let lane = self.inner.connect(from, to);
            assert_eq!(lane, self.lane(conn, index), "connections are numbered in order");
        }
        let none = || Completions { awaited: VecDeque::new(), parts: vec![0; self.qps as usize] };
        let stripe = |()| Stripe { next_lane: 0, sent: none(), received: none(), failed: false };
        self.stripes.extend([(); 2].map(stripe));
        conn
    }

    fn send(&mut self, conn: Conn, bytes: u32) {
        let packets = bytes.div_ceil(MTU).max(1);
        let (parts, stripe) = (packets.min(self.qps), &mut self.stripes[conn.index()]);
        let first = stripe.next_lane;
        stripe.next_lane = (first + packets) % self.qps;
        stripe.sent.awaited.push_back((first, parts));
        stripe.received.awaited.push_back((first, parts));
        for part in 0..parts {
            let own = share(packets as usize, parts as usize, part as usize);
            let [start, end] = [own.start, own.end].map(|at| bytes.min(at as u32 * MTU));
            self.inner.send(self.lane(conn, (first + part) % self.qps), end - start);
        }
    }

    fn alarm(&mut self, at: Time, token: u32) {
        self.inner.alarm(at, token);
    }

    fn next(&mut self, until: Time) -> Option<Event> {
        while self.events.is_empty() {
            let event = self.inner.next(until)?;
            self.merge(event);
        }
        self.events.pop_front()
    }

    fn stats(&self, conn: Conn) -> ConnStats {
        let lanes = (0..self.qps).map(|index| self.inner.stats(self.lane(conn, index)));
        lanes.fold(ConnStats::default(), |mut sum, lane| {
            sum.delivered += lane.delivered;
            sum.retransmits += lane.retransmits;
            sum.timeouts += lane.timeouts;
            sum
        })
    }

    fn net_stats(&self) -> NetStats {
        self.inner.net_stats()
    }
}
