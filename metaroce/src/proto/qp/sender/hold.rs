//! The hold that an HRNR puts on all requests of a queue pair (8.5.6).

use std::time::Duration;

use crate::profile::Rnr;
use crate::proto::Time;
use crate::proto::time::doubled;
use crate::wire::Backoff;

#[derive(Debug, Default)]
pub(super) struct Hold {
    /// Since when the peer has taken no request, while it is not ready.
    since: Option<Time>,
    /// When to try again, or `None` while requests may go.
    until: Option<Time>,
    retries: u32,
    /// For how long the peer may be not ready, if that is not the profile's to say.
    limit: Option<Duration>,
}

impl Hold {
    /// Whether requests must wait.
    pub(super) fn is_on(&self) -> bool {
        self.until.is_some()
    }

    /// Whether the peer is not ready as far as we know, even if we are trying again.
    pub(super) fn is_unresolved(&self) -> bool {
        self.since.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.until
    }

    /// Starts the hold, unless the peer has been not ready for too long. Says whether it did.
    #[must_use]
    pub(super) fn on_hrnr(&mut self, now: Time, backoff: Backoff, rules: &Rnr) -> bool {
        let waited = now - *self.since.get_or_insert(now);
        if waited > self.limit.unwrap_or(rules.hrnr_limit) {
            return false;
        }
        let doublings = if rules.exponential { self.retries } else { 0 };
        let wait = doubled(backoff.duration(), doublings, Backoff::MAX.duration());
        self.until = Some(now + self.limit.map_or(wait, |limit| wait.min(limit - waited)));
        true
    }

    /// The peer has answered a request with something other than an HRNR.
    pub(super) fn on_request_settled(&mut self, now: Time) {
        if self.is_on() {
            self.since = Some(now);
        } else {
            *self = Self { limit: self.limit, ..Self::default() };
        }
    }

    pub(super) fn set_limit(&mut self, limit: Duration) {
        self.limit = Some(limit);
    }

    pub(super) fn lift(&mut self) {
        self.until = None;
    }

    /// Lifts the hold if its time is up, and says whether it was.
    pub(super) fn expire(&mut self, now: Time) -> bool {
        let expired = self.until.take_if(|until| *until <= now).is_some();
        self.retries = self.retries.saturating_add(expired.into());
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;

    #[test]
    fn the_wait_doubles_until_the_limit_and_starts_afresh_once_a_request_is_taken() {
        let rules = Rnr { hrnr_limit: Duration::from_micros(60), ..Profile::local().rnr };
        let (mut hold, mut now) = (Hold::default(), Time::ZERO);
        let backoff = Backoff::at_least(Duration::from_micros(10));
        for micros in [10, 20, 40] {
            assert!(hold.on_hrnr(now, backoff, &rules) && !hold.expire(now));
            now = now + Duration::from_micros(micros);
            assert!(hold.deadline() == Some(now) && hold.expire(now));
        }
        assert!(!hold.on_hrnr(now, backoff, &rules));
        hold.on_request_settled(now);
        assert!(hold.on_hrnr(now, backoff, &rules));
        assert_eq!(hold.deadline(), Some(now + backoff.duration()));
    }
}
