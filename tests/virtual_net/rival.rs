//! A TCP Cubic flow (RFC 9438) with selective acks, as a rival for a switch's queue.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use metaroce::proto::Time;

use crate::Net;

/// What IP, TCP with timestamps and Ethernet add to a segment.
const HEADERS: usize = 66;
const KEPT: f64 = 0.7;
const STEEPNESS: f64 = 0.4;

/// A flow that always has more to send to one host on plane 0. It shares that host's queue with
/// the engines' packets, and takes a round trip as long as theirs.
#[derive(Debug)]
pub struct Cubic {
    to: usize,
    segment: usize,
    rng: Rng,
    window: f64,
    /// Since the last cut: when it was, the plateau, the seconds to reach that, and Reno's window.
    epoch: Option<(Time, f64, f64, f64)>,
    /// When each segment in flight was sent, and when its ack comes unless it was dropped.
    in_flight: VecDeque<(Time, Option<Time>)>,
    /// When it next sends, if its window allows. A host takes a varying time to answer an ack.
    ready_at: Time,
    /// The payload bytes that were acknowledged.
    pub delivered: u64,
    /// The segments that it sent, and how many of them were dropped.
    pub sent: u64,
    /// See `sent`.
    pub dropped: u64,
}

impl Cubic {
    /// A flow to host `to` over links with this `mtu`.
    pub fn new(to: usize, mtu: usize, seed: u64) -> Self {
        Self {
            to,
            segment: mtu - 52,
            rng: Rng::with_seed(seed),
            window: 10.0,
            epoch: None,
            in_flight: VecDeque::new(),
            ready_at: Time::ZERO,
            delivered: 0,
            sent: 0,
            dropped: 0,
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() as f64 + 1.0 <= self.window
    }

    /// When the next ack comes. If all in flight were dropped, a timeout takes its place.
    fn next_ack(&self) -> Option<Time> {
        let timeout = self.in_flight.back().map(|(sent, _)| *sent + Duration::from_millis(200));
        self.in_flight.iter().find_map(|(_, acked)| *acked).or(timeout)
    }

    fn next_event(&self) -> Option<Time> {
        self.next_ack().into_iter().chain(self.has_room().then_some(self.ready_at)).min()
    }

    fn act(&mut self, net: &mut Net) {
        let now = net.now();
        while self.next_ack().is_some_and(|at| at <= now)
            && let Some((sent, acked)) = self.in_flight.pop_front()
        {
            match acked {
                Some(_) => self.on_ack(now, now - sent),
                None if self.epoch.is_none_or(|(cut, ..)| sent > cut) => self.on_loss(now),
                None => {}
            }
            self.ready_at = self.ready_at.max(now + net.planes[0].some_wobble(&mut self.rng));
        }
        while self.has_room() && self.ready_at <= now {
            let arrives = net.cross(self.to, self.segment + HEADERS);
            self.in_flight.push_back((now, arrives.map(|at| at + net.planes[0].delay)));
            (self.sent, self.dropped) =
                (self.sent + 1, self.dropped + u64::from(arrives.is_none()));
        }
    }

    fn on_ack(&mut self, now: Time, rtt: Duration) {
        self.delivered += self.segment as u64;
        let Some((cut, plateau, climb, reno)) = &mut self.epoch else { return self.window += 1.0 };
        let curve = *plateau + STEEPNESS * ((now + rtt - *cut).as_secs_f64() - *climb).powi(3);
        *reno += 3.0 * (1.0 - KEPT) / (1.0 + KEPT) / self.window;
        self.window = reno.max(self.window + (curve / self.window - 1.0).clamp(0.0, 0.5));
    }

    fn on_loss(&mut self, now: Time) {
        let yields = self.epoch.is_some_and(|(_, plateau, ..)| self.window < plateau);
        let plateau = self.window * if yields { (1.0 + KEPT) / 2.0 } else { 1.0 };
        self.window = (KEPT * self.window).max(2.0);
        self.epoch =
            Some((now, plateau, ((plateau - self.window) / STEEPNESS).cbrt(), self.window));
    }

    /// Lets `span` pass for the network and for `rivals`.
    pub fn run_all(rivals: &mut [Self], net: &mut Net, span: Duration) {
        let end = net.now() + span;
        while net.now() < end {
            rivals.iter_mut().for_each(|rival| rival.act(net));
            let next = rivals.iter().filter_map(Self::next_event).fold(end, Time::min);
            net.run_for(next - net.now());
        }
    }
}
