//! One limit on the packets that all queue pairs have in flight to a peer.
//!
//! A rate hint is a whole number of Gbit/s (8.5.8), and fast start precedes any hint. So hints
//! alone let many queue pairs overrun a receiver, while leaving each too little window to fill a
//! train. Here they pool what the hints allow them, up to what the peer can take, and spend it in
//! turn. A queue pair that is alone in flight is never held back.

use std::collections::VecDeque;
use std::time::Duration;

use crate::wire::QpNum;

/// A queue pair that has waited this many watchdog ticks with a response to send may send one
/// packet out of turn. The peer cannot see the line, and gives up on a response of which nothing
/// comes for a whole timeout.
const OVERDUE_TICKS: u8 = 2;

/// One queue pair's share of the load on the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub in_flight: u32,
    /// Whether it has anything in flight or to send.
    pub active: bool,
}

/// One queue pair's place in a [`SharedWindow`].
#[derive(Debug, Default)]
pub(crate) struct Seat {
    qp: QpNum,
    load: Load,
    waiting: bool,
    /// The window's count of acks at this queue pair's last watchdog tick.
    acks_seen: u64,
    /// How many more packets it may send before it must wait in line again. Each wait earns the
    /// packets of a full turn, even if it takes several short turns to send them. Otherwise a queue
    /// pair with narrow flows would get less than its share.
    earned: u16,
    /// The ticks in a row that it has spent in line with a response to send.
    owing_ticks: u8,
}

impl Seat {
    pub(crate) fn new(qp: QpNum) -> Self {
        Self { qp, ..Self::default() }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waiting
    }

    /// Ends a turn that it was admitted to. `sent` is its packets, if it has more to send.
    pub(crate) fn on_turn(&mut self, sent: Option<u16>) {
        self.earned =
            sent.filter(|sent| self.earned >= 2 * sent).map_or(0, |sent| self.earned - sent);
    }
}

#[derive(Debug)]
pub(crate) struct SharedWindow {
    limit: u32,
    in_flight: u32,
    active: u32,
    /// The queue pairs that wait for room, in turn.
    line: VecDeque<QpNum>,
    /// The highest hint so far, which is the least that the peer can take in all.
    peak_gbps: u16,
    /// The least of the queue pairs' round trips. It is shared because most of them never measure
    /// one without the queue that the others have built.
    least_rtt: Duration,
    /// Counts acks, so that those who wait can tell that the line moves.
    acks: u64,
}

impl SharedWindow {
    /// A window of `limit` packets until the first hint.
    pub(crate) fn new(limit: u32) -> Self {
        let (line, least_rtt) = (VecDeque::new(), Duration::MAX);
        Self { limit, in_flight: 0, active: 0, line, peak_gbps: 0, least_rtt, acks: 0 }
    }

    /// How many queue pairs have anything in flight or to send.
    pub(crate) fn active(&self) -> u32 {
        self.active
    }

    /// Replaces a queue pair's load.
    ///
    /// The packets of one that has `timed_out` must not keep the others waiting. They stop counting,
    /// and until the next ack there is room for as many more, so that a line of queue pairs whose
    /// counterparts are gone clears in a few timeouts.
    pub(crate) fn report(&mut self, seat: &mut Seat, mut load: Load, timed_out: bool) {
        if timed_out {
            load.in_flight = 0;
            self.limit = self.limit.saturating_add(seat.load.in_flight);
        }
        let before = std::mem::replace(&mut seat.load, load);
        self.in_flight = self.in_flight - before.in_flight + load.in_flight;
        self.active = self.active - u32::from(before.active) + u32::from(load.active);
    }

    /// Takes a queue pair's latest hint and least round trip, and returns the new limit, which
    /// `window_for` works out from a rate and a time. The peer is assumed to take at most
    /// `assumed_gbps`, until a hint is higher.
    pub(crate) fn on_hint(
        &mut self,
        seat: &Seat,
        (gbps, rtt): (u16, Duration),
        assumed_gbps: u32,
        window_for: impl FnOnce(u32, Duration) -> u32,
    ) -> u32 {
        // A peer that gives no hints leaves the rate to the link.
        let gbps = if gbps == 0 { u16::MAX } else { gbps };
        self.acks += 1;
        self.peak_gbps = self.peak_gbps.max(gbps);
        // A queue pair that is alone in flight replaces the minimum. Otherwise a route that has
        // grown longer would keep too small a window for good.
        self.least_rtt = if self.is_alone(seat) { rtt } else { self.least_rtt.min(rtt) };
        let pooled = u32::from(gbps) * self.active.max(1);
        let rate = pooled.min(assumed_gbps.max(self.peak_gbps.into()));
        self.limit = window_for(rate, self.least_rtt).max(1);
        self.limit
    }

    fn is_alone(&self, seat: &Seat) -> bool {
        self.in_flight == seat.load.in_flight
    }

    /// The most packets that a queue pair may send now, if any. Otherwise it joins the line, and is
    /// allowed `turn` packets when it reaches the front. It waits in the same line while no path
    /// has room, that is while `open` is false.
    pub(crate) fn admit(&mut self, seat: &mut Seat, turn: u16, open: bool) -> Option<u16> {
        if seat.earned > 0 && !seat.waiting {
            if open {
                return Some(u16::MAX);
            }
            // It keeps its turn through a path's pause. If each sent a few packets and then waited
            // for all the others, every loss would take a timeout to find.
            self.line.push_front(seat.qp);
            seat.waiting = true;
        }
        let room = open && (self.in_flight < self.limit || self.is_alone(seat));
        let admitted = room && self.line.front().is_none_or(|&first| first == seat.qp);
        match (std::mem::replace(&mut seat.waiting, !admitted), admitted) {
            (true, true) => {
                self.line.pop_front();
                seat.earned = if seat.earned > 0 { seat.earned } else { turn };
            }
            (false, false) => self.line.push_back(seat.qp),
            _ => {}
        }
        let most =
            if admitted { u16::MAX } else { (seat.owing_ticks >= OVERDUE_TICKS).then_some(1)? };
        seat.owing_ticks = 0;
        Some(most)
    }

    /// Counts a tick of a queue pair's watchdog. Says whether it waits in a line that has moved, and
    /// whether it is to send out of turn because it `responds` to a request.
    pub(crate) fn tick(&self, seat: &mut Seat, responds: impl FnOnce() -> bool) -> (bool, bool) {
        let moved = std::mem::replace(&mut seat.acks_seen, self.acks) != self.acks;
        let owing = seat.waiting && responds();
        seat.owing_ticks = if owing { seat.owing_ticks.saturating_add(1) } else { 0 };
        (seat.waiting && moved, seat.owing_ticks >= OVERDUE_TICKS)
    }

    /// The queue pair that has waited longest, if there is room for it.
    pub(crate) fn next_in_line(&self) -> Option<QpNum> {
        self.line.front().copied().filter(|_| self.in_flight < self.limit)
    }

    pub(crate) fn leave(&mut self, mut seat: Seat) {
        self.report(&mut seat, Load::default(), false);
        self.step_out(&mut seat);
    }

    /// Gives up a queue pair's place in line, if it has one.
    pub(crate) fn step_out(&mut self, seat: &mut Seat) {
        seat.earned = 0;
        if std::mem::take(&mut seat.waiting) {
            self.line.retain(|&waiting| waiting != seat.qp);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A window of ten packets that the first of three queue pairs has overfilled.
    fn full() -> (SharedWindow, [Seat; 3]) {
        let (mut window, mut seats) = (SharedWindow::new(10), [0, 1, 2].map(QpNum).map(Seat::new));
        window.report(&mut seats[0], Load { in_flight: 50, active: true }, false);
        (window, seats)
    }

    #[test]
    fn those_who_wait_are_admitted_in_turn_once_there_is_room() {
        let (mut window, [mut first, mut second, mut third]) = full();
        assert!(window.admit(&mut first, 64, true).is_some(), "it is alone in flight");
        assert_eq!(
            [&mut third, &mut second].map(|seat| window.admit(seat, 64, true)),
            [None, None]
        );
        window.leave(first);
        assert_eq!(
            (window.next_in_line(), window.admit(&mut second, 64, true)),
            (Some(QpNum(2)), None)
        );
        assert!(
            window.admit(&mut third, 64, true).is_some() && window.next_in_line() == Some(QpNum(1))
        );
    }

    #[test]
    fn a_queue_pair_keeps_its_turn_through_a_pause_and_no_longer() {
        let (mut window, mut seats) = (SharedWindow::new(10), [0, 1].map(QpNum).map(Seat::new));
        seats.iter_mut().for_each(|seat| assert_eq!(window.admit(seat, 8, false), None));
        let turns = [(); 4].map(|()| {
            let qp = window.next_in_line().unwrap().0;
            let seat = &mut seats[qp as usize];
            assert!(window.admit(seat, 8, true).is_some());
            seat.on_turn(Some(4));
            assert_eq!(window.admit(seat, 8, false), None);
            qp
        });
        assert_eq!(turns, [0, 0, 1, 1]);
    }

    #[test]
    fn a_response_that_waits_long_sends_one_packet_out_of_turn() {
        let (mut window, [_, mut seat, _]) = full();
        for (overdue, most) in [(false, None), (false, None), (true, Some(1)), (false, None)] {
            assert_eq!(
                (window.tick(&mut seat, || true).1, window.admit(&mut seat, 64, true)),
                (overdue, most)
            );
        }
    }
}
