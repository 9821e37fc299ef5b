//! The states of a queue pair (10.6).

use std::time::Duration;

use super::{Psn, Qp, QpState, Receiver, RtrAttr, RtsAttr, Sender, TagAttr, Transition, Watchdog};
use crate::profile::Algorithm;
use crate::proto::host::Host;
use crate::proto::message::{TagQueues, Terms};
use crate::proto::{Access, DelayController, Error, limits};
use crate::wire::{Backoff, Tag};

/// The value of `rnr_retry` that means no limit.
const RETRY_FOR_EVER: u8 = 7;
/// How many of the profile's `linger` a destroyed queue pair stays at most, however busy its peer.
const MAX_LINGERS: u32 = 8;

impl Qp {
    pub(crate) fn add_tag(
        &mut self,
        host: &mut Host,
        tag: Tag,
        attr: TagAttr,
    ) -> Result<(), Error> {
        self.require(QpState::Reset, "add a tag")?;
        host.stores.check_queues(&attr)?;
        self.tags
            .insert(TagQueues::new(self.num, tag, self.pd, attr))
            .then_some(())
            .ok_or(Error::TagExists(tag))
    }

    pub(crate) fn set_sq_psn(&mut self, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.require_any(&[QpState::Reset, QpState::Init, QpState::Rtr], "set a tag's `sq_psn`")?;
        self.tags.get_mut(tag).ok_or(Error::NotFound("tag"))?.sq_psn = Some(psn);
        Ok(())
    }

    pub(crate) fn set_rq_psn(&mut self, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.require_any(&[QpState::Reset, QpState::Init], "set a tag's `rq_psn`")?;
        self.tags.get_mut(tag).ok_or(Error::NotFound("tag"))?.rq_psn = Some(psn);
        Ok(())
    }

    pub(crate) fn set_access(&mut self, access: Access) -> Result<(), Error> {
        self.require_any(&[QpState::Init, QpState::Rtr, QpState::Rts], "change the access rights")?;
        self.terms.access = access;
        Ok(())
    }

    pub(crate) fn tag_numbers(&self) -> impl Iterator<Item = Tag> {
        self.tags.iter().filter(|queues| !queues.destroyed).map(TagQueues::tag)
    }

    fn require(&self, state: QpState, action: &'static str) -> Result<(), Error> {
        self.require_any(&[state], action)
    }

    fn require_any(&self, states: &[QpState], action: &'static str) -> Result<(), Error> {
        states.contains(&self.state).then_some(()).ok_or(Error::State { action, state: self.state })
    }

    pub(super) fn enter(&mut self, state: QpState) {
        tracing::debug!(qp = %self.num, from = %self.state, to = %state, "queue pair changes state");
        self.state = state;
    }

    pub(crate) fn modify(&mut self, host: &mut Host, transition: Transition) -> Result<(), Error> {
        match transition {
            Transition::Init(access) => {
                self.require(QpState::Reset, "move to INIT")?;
                self.terms.access = access;
                self.enter(QpState::Init);
            }
            Transition::Rtr(attr) => self.connect(host, attr)?,
            Transition::Rts(attr) => self.start_sending(attr)?,
            Transition::Error => self.stop(host, None),
            Transition::Reset => self.reset(host),
        }
        Ok(())
    }

    fn connect(&mut self, host: &mut Host, attr: RtrAttr) -> Result<(), Error> {
        self.require(QpState::Init, "move to RTR")?;
        attr.profile.validate()?;
        limits::check("port pairs", attr.pairs.len(), limits::MAX_PORT_PAIRS)?;
        if attr.pairs.is_empty() {
            return Err(Error::Invalid("no plane of this device is wired to a plane of the peer"));
        }
        if attr.pairs.iter().any(|pair| {
            pair.local >= host.ports.count() || usize::from(pair.remote) >= limits::MAX_PORTS
        }) {
            return Err(Error::NotFound("port"));
        }
        let profile = attr.profile;
        self.terms = Terms {
            mtu: attr.path_mtu,
            send_last: profile.packets.send_last,
            peer_sends_last: attr.peer_sends_last,
            last_bytes_last: attr.last_bytes_last,
            max_responses: profile.limits.responses,
            exponential_rnr: profile.rnr.exponential,
            ..self.terms
        };
        for queues in self.tags.iter_mut() {
            let first = queues.rq_psn.unwrap_or(attr.rq_psn);
            (queues.responder.base, queues.responder.rq.first) = (first.msn(), first.csn());
        }
        // Odd multipliers and the high bits: consecutive numbers must not land on one port.
        let numbers = u64::from(self.num.0) << 32 | u64::from(attr.dest_qp_num.0);
        let hash = (numbers.rotate_left(17) ^ numbers ^ host.salt)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 40;
        self.sender = Sender::new(&profile, &attr.pairs, hash, host.now);
        self.sender.first_fsn = attr.first_fsn;
        self.sender.reused = self.past.include(attr.dest_qp_num);
        self.born = (host.now, self.counters.echoes_sent);
        if profile.congestion.algorithm == Algorithm::Delay {
            self.sender.built_in = Some(DelayController::new(profile.congestion.target_delay));
        }
        let backoff = Backoff::at_least(attr.min_rnr_timer.unwrap_or(profile.rnr.brnr_backoff));
        self.receiver = Receiver::new(backoff, attr.pairs[0].addr.port());
        self.receiver.freshness = self.past.freshness(attr.dest_qp_num, host.now);
        self.watchdog = Watchdog::new(profile.limits.qp_timeout, attr.keepalive);
        self.profile = profile;
        self.peer = Some(attr.dest_qp_num);
        self.enter(QpState::Rtr);
        if std::mem::take(&mut self.owes_cancel) {
            self.send_cancel(host, Tag(0));
        }
        self.join_siblings(host);
        Ok(())
    }

    fn start_sending(&mut self, attr: RtsAttr) -> Result<(), Error> {
        self.require(QpState::Rtr, "move to RTS")?;
        if attr.timeout > 31 || attr.retry_cnt > 7 || attr.rnr_retry > RETRY_FOR_EVER {
            return Err(Error::Invalid(
                "`timeout` is at most 31, and `retry_cnt` and `rnr_retry` at most 7",
            ));
        }
        if attr.timeout > 0 {
            let attempts = u32::from(attr.retry_cnt) + 1;
            let total = (Duration::from_nanos(4096 << attr.timeout) * attempts)
                .max(self.profile.limits.min_qp_timeout);
            self.watchdog.timeout = total;
            self.sender.first_rto_limit = total / attempts;
        }
        self.terms.max_rd_atomic = attr.max_rd_atomic.max(1);
        self.terms.rnr_retry = Some(attr.rnr_retry).filter(|&retries| retries != RETRY_FOR_EVER);
        for queues in self.tags.iter_mut() {
            queues.sq.first = queues.sq_psn.unwrap_or(attr.sq_psn);
        }
        self.enter(QpState::Rts);
        Ok(())
    }

    fn reset(&mut self, host: &mut Host) {
        self.leave_siblings(host);
        self.flush_acks(host);
        for mut queues in std::mem::take(&mut self.tags).into_queues() {
            queues.discard(&mut host.stores);
            queues.cancel_responses(&mut host.stores.regions);
            if !queues.destroyed {
                self.tags.insert(TagQueues::new(self.num, queues.tag(), self.pd, queues.attr));
            }
        }
        if let Some(peer) = self.peer {
            let in_transit = self.sender.qp_rtt().smoothed().max(self.profile.recovery.default_rtt);
            self.past.remember(peer, self.receiver.clock(), host.now + in_transit);
        }
        self.sender = Sender::unconnected(&self.profile);
        self.receiver = Receiver::default();
        self.watchdog = Watchdog::default();
        self.terms = Terms::default();
        self.peer = None;
        self.enter(QpState::Reset);
    }

    /// Destroys one tag, and with the last the queue pair, which lingers so that a peer whose
    /// last ack was lost is answered when it asks again.
    pub(crate) fn destroy_tag(&mut self, host: &mut Host, tag: Tag) {
        if let Some(queues) = self.tags.get_mut(tag) {
            queues.discard(&mut host.stores);
            queues.destroyed = true;
            self.review(host, tag);
        }
        if self.tags.iter().all(|queues| queues.destroyed) {
            self.stop(host, None);
            self.flush_acks(host);
            self.gone_by = Some(host.now + MAX_LINGERS * self.profile.limits.linger);
            self.arm(host, self.lingers_until());
        }
    }
}
