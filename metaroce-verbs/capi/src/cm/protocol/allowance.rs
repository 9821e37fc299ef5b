//! A rate limit on answers, so that a forged source address cannot make us flood a third party.

use std::time::{Duration, Instant};

/// A thousand messages a second, after a burst of 256.
const INTERVAL: Duration = Duration::from_millis(1);
const BURST: u32 = 256;

#[derive(Debug)]
pub(crate) struct Allowance {
    /// When a full burst will be allowed again.
    whole_at: Instant,
}

impl Allowance {
    pub(crate) fn new(now: Instant) -> Self {
        Self { whole_at: now }
    }

    /// Spends `messages` of it, if any is left.
    pub(crate) fn spend(&mut self, now: Instant, messages: usize) -> bool {
        let owed = self.whole_at.saturating_duration_since(now);
        if owed >= INTERVAL * BURST {
            return false;
        }
        self.whole_at = now + owed + INTERVAL * messages as u32;
        true
    }
}
