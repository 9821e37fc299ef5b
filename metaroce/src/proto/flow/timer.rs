//! A flow's one timer: eager probes first (4.7), then the retransmission timeout (4.5.2).

use std::time::Duration;

use super::Rtt;
use crate::profile::Recovery;
use crate::proto::Time;
use crate::proto::time::doubled;

/// How many eager probes precede a timeout. Each postpones it, and with it any failover.
const MAX_PROBES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    Probe,
    /// A timeout, and how many there have been in a row.
    Timeout(u32),
}

#[derive(Debug, Default)]
pub(crate) struct FlowTimer {
    last_sent: Time,
    last_heard: Time,
    timeout_at: Time,
    /// Probes since the last ack.
    probes: u8,
    /// Timeouts since the last ack.
    timeouts: u32,
    /// When the flow last sent before its timer began to expire.
    silent_since: Time,
}

impl FlowTimer {
    /// Any transmission restarts the timer.
    pub(crate) fn on_send(&mut self, now: Time, rto: Duration, rules: &Recovery) {
        let doublings = self.timeouts.saturating_sub(rules.linear_timeouts.into());
        self.last_sent = now;
        if self.probes == 0 && self.timeouts == 0 {
            self.silent_since = now;
        }
        self.timeout_at = now + doubled(rto, doublings, rules.max_rto.max(rto));
    }

    /// An ack may bring the timeout forward but never puts it off. `rto` is `None` if the flow has
    /// nothing left in the network; its next transmission then sets the timeout.
    pub(crate) fn on_ack(&mut self, now: Time, rto: Option<Duration>) {
        self.last_heard = now;
        self.probes = 0;
        self.timeouts = 0;
        if let Some(rto) = rto {
            self.timeout_at = self.timeout_at.min(self.last_sent + rto);
        }
    }

    pub(crate) fn is_probing(&self) -> bool {
        self.probes > 0 && self.timeouts == 0
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        self.timeouts > 0
    }

    /// Since when an answer has been missing, if the timer has expired.
    pub(crate) fn silent_since(&self) -> Time {
        self.silent_since.max(self.last_heard)
    }

    /// When the timer expires, provided that the flow has packets in the network. It probes only if `eager`.
    pub(crate) fn deadline(&self, rtt: &Rtt, rules: &Recovery, eager: bool) -> Time {
        if !eager || self.timeouts > 0 || self.probes >= MAX_PROBES {
            return self.timeout_at;
        }
        let delay = doubled(rtt.eager_delay(rules), self.probes.into(), Duration::MAX);
        self.timeout_at.min(self.last_sent.max(self.last_heard) + delay)
    }

    /// Says what is due, if anything is.
    pub(crate) fn expire(
        &mut self,
        now: Time,
        (rtt, rto): (&Rtt, Duration),
        rules: &Recovery,
        eager: bool,
    ) -> Option<Expiry> {
        let deadline = self.deadline(rtt, rules, eager);
        if now < deadline {
            return None;
        }
        // After a stall of our own process both a probe and the timeout may be due. The probe is
        // cheaper, so it is tried first.
        let expiry = if deadline < self.timeout_at {
            self.probes += 1;
            Expiry::Probe
        } else {
            self.timeouts = self.timeouts.saturating_add(1);
            Expiry::Timeout(self.timeouts)
        };
        self.on_send(now, rto, rules);
        Some(expiry)
    }
}
