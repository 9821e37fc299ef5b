//! The engine's clock, which its owner reads for it.

use std::ops::{Add, Sub};
use std::time::Duration;

use crate::wire::Timestamp;

/// A monotonic count of nanoseconds from any origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// The origin.
    pub const ZERO: Self = Self(0);

    /// The time `nanos` after the origin.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the origin.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// This time as a packet carries it.
    pub(crate) const fn stamp(self) -> Timestamp {
        Timestamp(self.0 as u32)
    }

    /// The latest time, not after this one, at which the clock showed `stamp`.
    pub(crate) fn when(self, stamp: Timestamp) -> Option<Self> {
        self.0.checked_sub(self.stamp().0.wrapping_sub(stamp.0).into()).map(Self)
    }
}

impl Add<Duration> for Time {
    type Output = Self;
    #[inline]
    fn add(self, span: Duration) -> Self {
        if span.as_secs() == 0 {
            return Self(self.0.saturating_add(span.subsec_nanos().into()));
        }
        let whole = span.as_secs().saturating_mul(1_000_000_000);
        Self(self.0.saturating_add(whole).saturating_add(span.subsec_nanos().into()))
    }
}

impl Sub for Time {
    type Output = Duration;
    /// The time from `earlier` to `self`, or zero if it is not earlier.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        span(self.0.saturating_sub(earlier.0))
    }
}

/// Like [`Duration::from_nanos`], with no division for the short spans that nearly all are.
#[inline]
pub(crate) fn span(nanos: u64) -> Duration {
    if nanos < 1_000_000_000 { Duration::new(0, nanos as u32) } else { Duration::from_nanos(nanos) }
}

/// `base`, doubled `times` times, but no more than `cap`.
pub(crate) fn doubled(base: Duration, times: u32, cap: Duration) -> Duration {
    if times == 0 { base } else { base.saturating_mul(1 << times.min(20)) }.min(cap)
}

/// The earlier of two deadlines, either of which may be none.
#[inline]
pub(crate) fn earliest(one: Option<Time>, other: Option<Time>) -> Option<Time> {
    match (one, other) {
        (Some(one), Some(other)) => Some(Time(one.0.min(other.0))),
        (None, either) | (either, None) => either,
    }
}
