//! Detects stale packets: those sent before a flow's FSNs last wrapped, or before its queue pair
//! was reset. Only the timestamp (8.2.2) tells such a packet from a new one.
//!
//! RFC 7323 asks just that a timestamp be no older than the last. Here that is not enough, because
//! timestamps wrap in 4.29 s. So a packet must also show the time that its sender's clock should
//! show by now. That clock may tick at any rate. We learn the rate during the first half of the
//! FSNs, when no FSN can have been used twice.

use std::time::Duration;

use crate::proto::Time;
use crate::wire::{Fsn, Meth, Timestamp};

/// How much longer than the previous packet a fresh one may have travelled, in nanoseconds.
const MAX_LATE: f64 = 250e6;
/// How much quicker than the quickest packet so far it may have been.
const MAX_EARLY: f64 = 10e6;
/// By what share two clocks of the same nominal rate may disagree.
const DRIFT: f64 = 1.0 / 1024.0;
/// The rate of the sender's clock is measured only over gaps between packets that are too short for
/// a 4 GHz clock to wrap halfway. It is used once they add up to `MIN_MEASURED_SPAN`.
const MAX_MEASURED_GAP: f64 = 500e6;
const MIN_MEASURED_SPAN: f64 = 100e6;
/// A sender is alive, whatever its timestamps say, if it is stuck on one FSN for this long and
/// retransmits this often. Old packets that the network delayed do neither.
const STUCK_FOR: Duration = Duration::from_millis(100);
const STUCK_RETRANSMISSIONS: u8 = 3;

/// The sender's clock, as the latest packet showed it.
#[derive(Clone, Copy, Debug)]
struct Reading {
    stamp: Timestamp,
    /// `stamp` extended to 64 bits, from any origin.
    ticks: i64,
    at: Time,
    /// How much longer that packet travelled than the quickest, in nanoseconds.
    lateness: f64,
}

/// An unbroken series of packets that looked stale and have the same UNA. It may be a live sender
/// whose clock has jumped.
#[derive(Clone, Copy, Debug)]
struct Doubt {
    una: Fsn,
    since: Time,
    latest: Timestamp,
    retransmissions: u8,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Freshness {
    /// Whether an FSN may have been used before, so that timestamps must be checked.
    guarding: bool,
    latest: Option<Reading>,
    /// The ticks and the nanoseconds that the rate is measured from.
    measured: (f64, f64),
    /// No packet that is still wanted was sent before this tick.
    floor: i64,
    /// A first transmission, whose tick becomes the floor once all FSNs up to it have arrived.
    next_floor: Option<(Fsn, i64)>,
    /// After a reset, the earliest time at which a packet of the new connection can arrive. The
    /// first such packet clears it.
    born: Option<Time>,
    doubt: Option<Doubt>,
}

impl Freshness {
    /// The state for a flow of the connection that follows a reset, none of whose packets can
    /// arrive before `born`.
    pub(crate) fn next_life(&self, born: Time) -> Self {
        Self { guarding: true, next_floor: None, born: Some(born), doubt: None, ..*self }
    }

    /// Whether the packet is fresh. `new` says that the flow has not yet received its FSN.
    #[inline]
    pub(crate) fn admits(&mut self, meth: &Meth, new: bool, now: Time) -> bool {
        if !self.guarding && !new || self.is_same_train(meth, now) {
            return true;
        }
        if let Some(reading) = self.read(meth.timestamp, now) {
            self.follow(reading);
            if self.born.take().is_some() {
                self.floor = reading.ticks;
            }
        } else if !self.guarding || self.is_stuck(meth, now) {
            self.start_over(meth.timestamp, now);
        } else {
            return false;
        }
        self.doubt = None;
        true
    }

    /// Whether the packet left and arrived together with the one that was last found fresh.
    #[inline]
    pub(crate) fn is_same_train(&self, meth: &Meth, now: Time) -> bool {
        let same = |latest: Reading| latest.stamp == meth.timestamp && latest.at == now;
        self.born.is_none() && self.latest.is_some_and(same)
    }

    /// Notes that the packet last admitted was recorded, and that `next` is the first missing FSN.
    #[inline]
    pub(crate) fn on_recorded(&mut self, meth: &Meth, next: Fsn) {
        self.guarding |= meth.fsn.before(Fsn(0));
        if !meth.retransmission && self.next_floor.is_none() {
            self.next_floor = self.latest.map(|latest| (meth.fsn, latest.ticks));
        }
        if let Some((_, ticks)) = self.next_floor.take_if(|(fsn, _)| fsn.before(next)) {
            self.floor = ticks;
        }
    }

    /// What `stamp` says of the sender's clock, if a packet that is sent about now could carry it.
    fn read(&self, stamp: Timestamp, now: Time) -> Option<Reading> {
        let latest = self.latest?;
        let elapsed = (now - latest.at).as_nanos() as u64 as f64;
        let at_rate = |rate: f64, drift: f64| {
            let expected = (rate * elapsed) as i64;
            let error = stamp.0.wrapping_sub(latest.stamp.0).wrapping_sub(expected as u32) as i32;
            let (early, slack) = (f64::from(error) / rate, drift * elapsed);
            let ticks = latest.ticks.wrapping_add(expected).wrapping_add(error.into());
            let lateness = (latest.lateness - early).clamp(0.0, MAX_LATE);
            let age = |born: Time| (now.as_nanos() as f64) - born.as_nanos() as f64;
            let fits = (-MAX_LATE - slack..=latest.lateness + MAX_EARLY + slack).contains(&early)
                && ticks >= self.floor
                && self.born.is_none_or(|born| latest.lateness - early <= age(born));
            fits.then_some(Reading { stamp, ticks, at: now, lateness })
        };
        let (ticks, span) = self.measured;
        let excess = if span < MIN_MEASURED_SPAN { 0.0 } else { (ticks - span).abs() };
        // A clock that stands still is one that is very slow.
        let measured = || at_rate((ticks / span).max(1e-9), DRIFT + MAX_EARLY / span);
        if excess < DRIFT * span + MAX_EARLY {
            at_rate(1.0, DRIFT)
        } else if excess < span / 4.0 + 2.0 * MAX_MEASURED_GAP {
            // Stalls can distort the measured rate this much, so the clock may count nanoseconds
            // after all.
            measured().or_else(|| at_rate(1.0, DRIFT))
        } else {
            measured()
        }
    }

    fn follow(&mut self, reading: Reading) {
        if let Some(before) = self.latest.replace(reading) {
            let gap = (reading.at - before.at).as_nanos() as u64 as f64;
            if gap <= MAX_MEASURED_GAP {
                self.measured.0 += f64::from(reading.stamp.0.wrapping_sub(before.stamp.0) as i32);
                self.measured.1 += gap;
            }
        }
    }

    /// Believes `stamp` though it was not expected.
    fn start_over(&mut self, stamp: Timestamp, now: Time) {
        self.follow(Reading { stamp, ticks: 0, at: now, lateness: 0.0 });
        (self.floor, self.next_floor, self.born) = (0, None, None);
        if self.guarding {
            self.measured = (0.0, 0.0);
        }
    }

    /// Notes a packet that looks stale, and says whether its sender must be alive after all: its
    /// clock has jumped, its route has changed, or we never knew its clock.
    fn is_stuck(&mut self, meth: &Meth, now: Time) -> bool {
        let first = Doubt { una: meth.una, since: now, latest: meth.timestamp, retransmissions: 0 };
        self.doubt.take_if(|doubt| doubt.una != meth.una);
        let doubt = self.doubt.get_or_insert(first);
        if meth.retransmission
            && std::mem::replace(&mut doubt.latest, meth.timestamp) != meth.timestamp
        {
            doubt.retransmissions = doubt.retransmissions.saturating_add(1);
            return doubt.retransmissions >= STUCK_RETRANSMISSIONS
                && now - doubt.since >= STUCK_FOR;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const STAMP_LAP: u64 = 1 << 32;

    fn packet(fsn: u16, sent: u64) -> Meth {
        Meth { fsn: Fsn(fsn), una: Fsn(fsn), timestamp: Timestamp(sent as u32), ..Meth::default() }
    }

    fn admits(flow: &mut Freshness, meth: Meth, now: u64) -> bool {
        let admitted = flow.admits(&meth, true, Time::from_nanos(now));
        if admitted {
            flow.on_recorded(&meth, meth.fsn + 1);
        }
        admitted
    }

    /// A flow that is past half of its FSNs, and took its last packet at `now`.
    fn guarding(now: u64) -> Freshness {
        let mut flow = Freshness::default();
        assert!(admits(&mut flow, packet(40_000, now), now));
        flow
    }

    /// How many whole milliseconds of age, out of those in one lap of the clock, pass for fresh.
    fn ages_that_pass(flow: &Freshness, now: u64, laps: u64) -> usize {
        let ages = (0..STAMP_LAP / MS).map(|ms| laps * STAMP_LAP + ms * MS);
        ages.filter(|age| admits(&mut flow.clone(), packet(40_001, now - age), now)).count()
    }

    #[test]
    fn nothing_is_doubted_before_an_fsn_could_have_been_used_twice() {
        let mut flow = Freshness::default();
        assert!((0..100).all(|n| admits(&mut flow, packet(n, u64::from(n) * 0x9e37_79b9), 0)));
    }

    #[test]
    fn few_ages_pass_for_fresh_once_the_clock_has_come_round() {
        let now = 10 * STAMP_LAP;
        assert_eq!(ages_that_pass(&guarding(now), now, 3), 10);
        assert!(ages_that_pass(&guarding(now - 5000 * MS), now, 3) <= 270);
    }

    #[test]
    fn a_packet_that_was_overtaken_is_still_fresh() {
        let mut flow = guarding(100 * MS);
        let overtaker = packet(40_002, 150 * MS);
        assert!(flow.admits(&overtaker, true, Time::from_nanos(150 * MS)));
        flow.on_recorded(&overtaker, Fsn(40_001));
        assert!(admits(&mut flow, packet(40_001, 101 * MS), 300 * MS));
        assert!(admits(&mut flow, packet(40_003, 300 * MS), 300 * MS));
    }

    #[test]
    fn a_sender_whose_clock_jumped_is_believed_once_it_is_stuck_but_a_replay_is_not() {
        let again = |fsn, ms| Meth { retransmission: true, ..packet(fsn, (2000 + ms) * MS) };
        let tries = |fsn_at: fn(u64) -> u16, spacing: u64| {
            let mut flow = guarding(0);
            (0..20).position(|n| admits(&mut flow, again(fsn_at(n), 20 * n), spacing * n * MS))
        };
        assert_eq!(tries(|_| 40_001, 20), Some(5));
        assert_eq!(tries(|n| 40_001 + n as u16, 20), None, "its UNA moves without our acks");
        assert_eq!(tries(|_| 40_001, 0), None, "they were held, and came all at once");
    }

    #[test]
    fn a_next_life_takes_only_what_was_sent_after_it_began() {
        let flow = guarding(0).next_life(Time::from_nanos(50 * MS));
        assert!(!admits(&mut flow.clone(), packet(0, 49 * MS), 60 * MS));
        assert!(admits(&mut flow.clone(), packet(0, 51 * MS), 60 * MS));
    }
}
