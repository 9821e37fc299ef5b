//! Deciding that a peer is gone (5.3.1, 10.4).
//!
//! Time is counted in ticks of an eighth of the timeout, and a tick that comes late still counts
//! as one. So a stall of our own process never passes for the silence of the peer.

use std::time::Duration;

use crate::proto::Time;

pub(super) const TICKS_PER_TIMEOUT: u32 = 8;
/// The silent ticks after which the peer is asked for an echo.
const QUIET_TICKS: u32 = 3;

/// What a tick calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ruling {
    Wait,
    /// Send this many echo requests: more each time, so that loss alone does not end a connection.
    Ask(u32),
    GiveUp,
}

#[derive(Debug, Default)]
pub(super) struct Watchdog {
    timeout: Duration,
    /// Whether our own work advanced, and whether the peer sent anything, since the last tick.
    progressed: bool,
    heard: bool,
    next_tick: Option<Time>,
    stalled_ticks: u32,
    silent_ticks: u32,
    /// Ticks in a row in which we had work and the peer sent nothing. `silent_ticks` counts the
    /// same while we wait for the peer or run a keepalive.
    unheard_ticks: u32,
}

impl Watchdog {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, ..Self::default() }
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    pub(super) fn note(&mut self, heard: bool, progressed: bool) {
        self.heard |= heard;
        self.progressed |= progressed;
    }

    pub(super) fn has_heard(&self) -> bool {
        self.heard
    }

    pub(super) fn start(&mut self, now: Time) {
        self.next_tick = Some(now + self.period());
    }

    /// Starts ticking as if the peer had long been quiet, so that the next tick asks for an echo.
    /// That tick falls on a whole number of periods, where one wake-up serves many queue pairs.
    pub(super) fn start_asking(&mut self, now: Time) {
        (self.silent_ticks, self.heard) = (QUIET_TICKS - 1, false);
        let next = (now.as_nanos() + 1).next_multiple_of(self.period().as_nanos() as u64);
        self.next_tick = Some(Time::from_nanos(next));
    }

    fn period(&self) -> Duration {
        (self.timeout / TICKS_PER_TIMEOUT).max(Duration::from_micros(1))
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.next_tick
    }

    /// Whether the peer has been asked for an echo and has not been heard since.
    pub(super) fn is_asking(&self) -> bool {
        self.silent_ticks >= QUIET_TICKS && !self.heard
    }

    /// Whether the peer has long sent nothing at all, though we have work for it.
    pub(super) fn has_left(&self) -> bool {
        self.unheard_ticks >= QUIET_TICKS
    }

    /// One tick. It keeps ticking while we are `working` or `listening` for the peer.
    pub(super) fn tick(&mut self, now: Time, working: bool, listening: bool) -> Ruling {
        let count =
            |ticks: u32, waiting: bool, seen: bool| if waiting && !seen { ticks + 1 } else { 0 };
        self.stalled_ticks =
            count(self.stalled_ticks, working, std::mem::take(&mut self.progressed));
        self.unheard_ticks = count(self.unheard_ticks, working, self.heard);
        self.silent_ticks = count(self.silent_ticks, listening, std::mem::take(&mut self.heard));
        self.next_tick = None;
        if self.stalled_ticks >= TICKS_PER_TIMEOUT
            || self.silent_ticks >= QUIET_TICKS + TICKS_PER_TIMEOUT
        {
            return Ruling::GiveUp;
        }
        if working || listening {
            self.start(now);
        }
        self.silent_ticks
            .checked_sub(QUIET_TICKS)
            .map_or(Ruling::Wait, |asked| Ruling::Ask(asked + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_peer_is_asked_ever_more_before_it_is_given_up() {
        let mut watchdog = Watchdog::new(Duration::from_secs(1));
        let rulings = [(); 11].map(|()| watchdog.tick(Time::ZERO, false, true));
        assert_eq!(rulings[1..4], [Ruling::Wait, Ruling::Ask(1), Ruling::Ask(2)]);
        assert_eq!(rulings[9..], [Ruling::Ask(8), Ruling::GiveUp]);
    }

    #[test]
    fn work_is_given_up_after_eight_ticks_without_progress_however_late_they_come() {
        let mut watchdog = Watchdog::new(Duration::from_secs(1));
        let hours = (1..).map(|hour| Time::ZERO + Duration::from_secs(3600 * hour));
        let mut rulings = hours.map(|now| {
            watchdog.note(true, false);
            watchdog.tick(now, true, false)
        });
        assert_eq!(rulings.position(|ruling| ruling == Ruling::GiveUp), Some(7));
    }
}
