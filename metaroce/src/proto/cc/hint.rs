//! Rate hints: the receiver's share for each sender, and the window that it allows (6.3).

use std::time::Duration;

use super::Gains;
use crate::proto::Time;
use crate::wire::Mtu;

/// QWND_max for a rate of `gbps` (6.3.2). A Gbit/s is a bit each nanosecond.
pub(crate) fn window_cap(gbps: u32, rtt: Duration, mtu: Mtu, gains: &Gains) -> u32 {
    let bits = gains.gamma * f64::from(gbps) * (rtt + gains.omega).as_nanos() as u64 as f64;
    (bits / (8 * mtu.bytes()) as f64).ceil() as u32
}

/// The rate that a window of `qwnd` would reach, within what the link can do (8.2.1).
pub(crate) fn desired_gbps(qwnd: u32, rtt: Duration, mtu: Mtu, link_gbps: u32) -> u32 {
    let bits = u64::from(qwnd) * 8 * mtu.bytes() as u64;
    (bits / (rtt.as_nanos() as u64).max(1)).min(link_gbps.into()).max(1) as u32
}

/// How a queue pair is counted as sending to us.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SenderMark {
    /// The last period in which it was seen.
    epoch: Option<u64>,
    /// The packets that it has sent since it was last counted as a new sender.
    packets: u16,
}

/// Estimates how many queue pairs are sending to this device at once (6.3.1).
#[derive(Debug)]
pub(crate) struct RateSharing {
    period: Duration,
    /// The number of the current period.
    epoch: u64,
    ends: Time,
    /// Senders seen in this period, and in the one before but not yet in this.
    current: u32,
    previous: u32,
}

impl RateSharing {
    pub(crate) fn new(period: Duration) -> Self {
        Self { period, epoch: 0, ends: Time::ZERO, current: 0, previous: 0 }
    }

    /// Counts the queue pair that owns `mark` and has sent `packets`, once in each period.
    pub(crate) fn saw(&mut self, now: Time, mark: &mut SenderMark, packets: u16) {
        self.roll(now);
        mark.packets = mark.packets.saturating_add(packets);
        match mark.epoch.replace(self.epoch).map(|last| self.epoch - last) {
            Some(0) => return,
            Some(1) => self.previous = self.previous.saturating_sub(1),
            _ => mark.packets = packets,
        }
        self.current += 1;
    }

    /// The owner of `mark` has no more to send. If it sent at most `brief` packets it stops
    /// counting at once, or else a series of short transfers would look like an incast.
    pub(crate) fn finished(&mut self, now: Time, mark: &mut SenderMark, brief: u16) {
        self.roll(now);
        match mark.epoch.take_if(|_| mark.packets <= brief).map(|last| self.epoch - last) {
            Some(0) => self.current = self.current.saturating_sub(1),
            Some(1) => self.previous = self.previous.saturating_sub(1),
            _ => {}
        }
    }

    /// Each sender's share of `total_gbps`, rounded up.
    pub(crate) fn share(&mut self, now: Time, total_gbps: u32) -> u16 {
        self.roll(now);
        let senders = (self.current + self.previous).max(1);
        total_gbps.div_ceil(senders).clamp(1, u16::MAX.into()) as u16
    }

    fn roll(&mut self, now: Time) {
        if now < self.ends {
            return;
        }
        let adjacent = now < self.ends + self.period;
        self.previous = if adjacent { self.current } else { 0 };
        self.epoch += if adjacent { 1 } else { 2 };
        self.current = 0;
        self.ends = now + self.period;
    }
}
