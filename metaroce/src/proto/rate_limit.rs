//! A rate limit on answers, so that nobody can use this device to flood a third party.

use std::time::Duration;

use super::Time;

/// Each answer costs this much time, and each kibibyte of payload as much again.
const COST: Duration = Duration::from_micros(500);
/// How much unused time is saved up: a burst of 256 small answers.
const SAVED: Duration = Duration::from_millis(128);

#[derive(Debug, Default)]
pub(crate) struct RateLimit {
    /// When the answers so far will have been paid for.
    paid_at: Time,
}

impl RateLimit {
    pub(crate) fn allows(&mut self, now: Time, payload_len: usize) -> bool {
        let allowed = self.paid_at < now + SAVED;
        if allowed {
            self.paid_at = self.paid_at.max(now) + COST * (1 + payload_len as u32 / 1024);
        }
        allowed
    }

    /// Takes back the cost of one small answer that turned out to be wanted.
    pub(crate) fn refund(&mut self) {
        self.paid_at =
            Time::from_nanos(self.paid_at.as_nanos().saturating_sub(COST.as_nanos() as u64));
    }
}
