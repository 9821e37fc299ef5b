//! What one plane does to packets.

use std::time::Duration;

use fastrand::Rng;
use metaroce::proto::Time;

use crate::us;

/// One plane: a link from each host to a switch, which has a queue towards each host.
/// Probabilities apply to each packet, in both directions.
#[derive(Clone, Debug)]
pub struct Plane {
    /// The one-way delay.
    pub delay: Duration,
    /// The rate of each link, in Gbit/s.
    pub gbps: f64,
    /// The rate at which hosts send into the switch, if that is another.
    pub host_gbps: Option<f64>,
    /// The bytes that the layers below add to a packet.
    pub framing: usize,
    /// The most by which a host's packets are delayed at random, in their order.
    pub wobble: Duration,
    /// The bytes that a switch queue holds before it drops.
    pub buffer: usize,
    /// The bytes in a switch queue above which packets are marked.
    pub mark_above: usize,
    /// The chance of loss. At 1 the plane is silent.
    pub loss: f64,
    /// The chance of a flipped bit.
    pub corrupt: f64,
    /// The chance of a mark, whatever the queue.
    pub mark: f64,
    /// The chance of a second copy, which is delayed by up to `jitter`.
    pub duplicate: f64,
    /// The chance of a delay of up to `jitter`.
    pub reorder: f64,
    /// See `reorder`.
    pub jitter: Duration,
}

impl Default for Plane {
    fn default() -> Self {
        Self {
            delay: us(10),
            gbps: 25.0,
            host_gbps: None,
            framing: 0,
            wobble: Duration::ZERO,
            buffer: usize::MAX,
            mark_above: usize::MAX,
            loss: 0.0,
            corrupt: 0.0,
            mark: 0.0,
            duplicate: 0.0,
            reorder: 0.0,
            jitter: us(100),
        }
    }
}

/// When the two directions of one host's link to a plane are next free.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Link {
    up: Time,
    down: Time,
}

fn serialization(len: usize, gbps: f64) -> Duration {
    Duration::from_nanos((len as f64 * 8.0 / gbps) as u64)
}

impl Plane {
    /// When a packet that a host sends `now` reaches the switch.
    pub(crate) fn uplink(&self, link: &mut Link, now: Time, len: usize, rng: &mut Rng) -> Time {
        let span = serialization(len + self.framing, self.host_gbps.unwrap_or(self.gbps));
        link.up = link.up.max(now + self.some_wobble(rng)) + span;
        link.up
    }

    /// When a packet that is at the switch `now` reaches its host, and whether the queue marked it.
    pub(crate) fn downlink(&self, link: &mut Link, now: Time, len: usize) -> Option<(Time, bool)> {
        let queued = ((link.down - now).as_nanos() as f64 * self.gbps / 8.0) as usize;
        if queued.saturating_add(len) > self.buffer {
            return None;
        }
        link.down = link.down.max(now) + serialization(len, self.gbps);
        Some((link.down + self.delay, queued > self.mark_above))
    }

    pub(crate) fn some_wobble(&self, rng: &mut Rng) -> Duration {
        if self.wobble.is_zero() { self.wobble } else { self.wobble.mul_f64(rng.f64()) }
    }

    pub(crate) fn some_jitter(&self, rng: &mut Rng) -> Duration {
        self.jitter.mul_f64(rng.f64())
    }
}
