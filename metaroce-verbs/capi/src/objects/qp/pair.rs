//! What the tags of a queue pair share: its attributes, and its changes of state.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use metaroce_verbs::negotiation::Survey;
use metaroce_verbs::{self as verbs, Mtu, Psn, QKey, QpInitAttr, QpNum, RtrAttr, RtsAttr, Tag};
use parking_lot::Mutex;

use super::paths::{Paths, Ways};
use super::rules;
use super::transport::{Transport, state_of};
use crate::abi::*;
use crate::error::{Refusal, Result, require};
use crate::log::tell_user;
use crate::objects::codes::{MTUS, rights, rnr_timer, split_number};
use crate::objects::context::Context;
use crate::objects::ledger::Ledger;
use crate::objects::pd::Pd;

pub(super) struct Pair {
    pub pd: Arc<Pd>,
    num: QpNum,
    qp_type: u32,
    /// The length of the longest message. Each post reads it, so it is outside the lock.
    max_message: AtomicUsize,
    setup: Mutex<Setup>,
}

#[derive(Default)]
struct Setup {
    /// The attributes as they were last set, but for the state.
    attr: ibv_qp_attr,
    paths: Paths,
    tags: Vec<Weak<verbs::Qp>>,
    ledgers: Vec<Weak<Ledger>>,
}

impl Pair {
    /// A new queue pair, and its tag zero.
    pub(super) fn new(
        pd: Arc<Pd>,
        qp_type: u32,
        attr: &QpInitAttr<'_>,
    ) -> Result<(Arc<Self>, Transport)> {
        let (first, max_message) = if qp_type == IBV_QPT_UD {
            let mtu = pd.context.device.active_mtu();
            (Transport::Datagram(pd.inner.create_ud_qp(attr, mtu)?), mtu.bytes())
        } else {
            (Transport::Connected(Arc::new(pd.inner.create_qp(attr)?)), usize::MAX)
        };
        let (num, max_message) = (first.name().0, max_message.into());
        let pair = Arc::new(Self { pd, num, qp_type, max_message, setup: Mutex::default() });
        let listed: Weak<Self> = Arc::downgrade(&pair);
        pair.pd.context.pairs.lock().insert(num, listed as Weak<dyn Any + Send + Sync>);
        Ok((pair, first))
    }

    /// Adds `tag` to the queue pair `num` of `context` (10.6.1).
    pub(super) fn extend(
        context: &Context,
        pd: Option<Arc<Pd>>,
        (num, tag): (QpNum, Tag),
        attr: &QpInitAttr<'_>,
    ) -> Result<(Arc<Self>, Transport)> {
        let unknown = || Refusal::invalid(format_args!("`source_qpn` names no queue pair: {num}"));
        let listed = context.pairs.lock().get(&num).and_then(Weak::upgrade);
        let pair: Arc<Self> = listed.and_then(|pair| pair.downcast().ok()).ok_or_else(unknown)?;
        require!(
            pd.is_none_or(|pd| Arc::ptr_eq(&pd, &pair.pd)),
            "`pd` is not that of `source_qpn`"
        );
        let sibling = pair.setup.lock().tags.iter().find_map(Weak::upgrade);
        let inner = sibling.ok_or_else(unknown)?.create_tag(tag, attr)?;
        Ok((pair, Transport::Connected(Arc::new(inner))))
    }

    /// Notes a new tag, whose slots a reset through any tag must free.
    pub(super) fn enrol(&self, tag: &Transport, ledger: &Arc<Ledger>) {
        let Setup { tags, ledgers, .. } = &mut *self.setup.lock();
        tags.retain(|tag| tag.strong_count() > 0);
        ledgers.retain(|ledger| ledger.strong_count() > 0);
        ledgers.push(Arc::downgrade(ledger));
        if let Transport::Connected(tag) = tag {
            tags.push(Arc::downgrade(tag));
        }
    }

    pub(super) fn attr(&self) -> ibv_qp_attr {
        self.setup.lock().attr
    }

    pub(super) fn max_message(&self) -> usize {
        self.max_message.load(Ordering::Relaxed)
    }

    /// What `ibv_modify_qp` does through `tag`. A refusal changes nothing.
    pub(super) fn modify(&self, tag: &Transport, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let mut setup = self.setup.lock();
        let from = tag.state();
        let to = rules::check_transition(tag.is_ud(), from, attr, mask)?;
        let (attr, mut paths) = (rules::merge(setup.attr, attr, mask)?, setup.paths.clone());
        // Without a new state, a tag that has failed leaves the others as they are.
        if mask & IBV_QP_STATE == 0 && [IBV_QPS_RESET, IBV_QPS_ERR].contains(&to) {
            return Ok(());
        }
        if mask & IBV_QP_AV != 0 {
            paths.append(self.pd.context.device, &attr.ah_attr)?;
        }
        match tag {
            Transport::Connected(qp) => self.advance(qp, (from, to), (&attr, mask), &paths)?,
            Transport::Datagram(qp) => {
                qp.set_qkey(QKey(attr.qkey))?;
                qp.modify(state_of(to))?;
            }
        }
        (setup.attr, setup.paths) = (attr, paths);
        if to == IBV_QPS_RESET {
            setup.ledgers.iter().filter_map(Weak::upgrade).for_each(|ledger| ledger.clear());
            (setup.attr, setup.paths) = Default::default();
        } else if to == IBV_QPS_ERR && from != to {
            self.pd.context.events.on_error(self.num, None, None);
        }
        Ok(())
    }

    /// Takes a connected queue pair from one state to the next.
    fn advance(
        &self,
        qp: &verbs::Qp,
        states: (u32, u32),
        (attr, mask): (&ibv_qp_attr, u32),
        paths: &Paths,
    ) -> Result<()> {
        let access = rights(attr.qp_access_flags);
        match states {
            (_, IBV_QPS_RESET) => qp.modify_to_reset()?,
            (_, IBV_QPS_ERR) => qp.modify_to_err()?,
            (IBV_QPS_RESET, _) => qp.modify_to_init(access)?,
            (IBV_QPS_INIT, IBV_QPS_RTR) => {
                let (rtr, _survey) = self.rtr_attr(attr, paths)?;
                let (mtu, linger) = (rtr.path_mtu, rtr.profile.limits.linger);
                set_psns(qp, attr, mask)?;
                qp.modify_to_rtr(rtr)?;
                self.max_message.store(mtu.max_message(), Ordering::Relaxed);
                // Twice, since the answer to a retransmission may be lost as well.
                self.pd.context.delay_exit(2 * linger);
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) => {
                set_psns(qp, attr, mask)?;
                qp.modify_to_rts(rts_attr(attr))?;
            }
            _ => set_psns(qp, attr, mask)?,
        }
        if mask & IBV_QP_ACCESS_FLAGS != 0 {
            qp.set_access(access)?;
        }
        Ok(())
    }

    /// The attributes for RTR. The caller must keep the survey until the queue pair has entered
    /// RTR.
    fn rtr_attr(&self, attr: &ibv_qp_attr, paths: &Paths) -> Result<(RtrAttr, Option<Survey>)> {
        let (device, asked) = (self.pd.inner.context(), MTUS[attr.path_mtu as usize - 1]);
        let (peer, _) = split_number(attr.dest_qp_num);
        let (mut rtr, survey) = match paths.resolve(device, (self.num, peer), asked)? {
            Ways::ToProve { survey, is_ours } => {
                self.mtu(asked, survey.largest_mtu())?;
                let findings = survey.wait();
                survey.warn(&findings).into_iter().for_each(tell_user);
                let mut rtr = survey.one_sided_attr(&findings, (peer, Psn(attr.rq_psn)));
                rtr.peer_declares_padding |= is_ours;
                (rtr, Some(survey))
            }
            Ways::AsNamed(pairs) => {
                let mtu = self.mtu(asked, device.path_mtu(&pairs)?)?;
                let profile = device.config().profiles.for_destination(pairs[0].addr.ip()).clone();
                (RtrAttr::new(peer, pairs, mtu, profile), None)
            }
        };
        rtr.rq_psn = Psn(attr.rq_psn);
        rtr.min_rnr_timer = Some(rnr_timer(attr.min_rnr_timer));
        rtr.last_bytes_last = self.pd.context.device.last_bytes_last;
        rtr.ordered_writes = self.qp_type == IBV_QPT_RC;
        rtr.infiniband_errors = true;
        Ok((rtr, survey))
    }

    /// The MTU to use if the program asks for `asked`, and the route carries `carried`.
    ///
    /// The port cannot know each route when it reports its MTU. So a program that asks for no more
    /// than the port reported gets an MTU that is lowered to fit the route. The peer does the same,
    /// and comes to the same result if its route back is alike.
    fn mtu(&self, asked: Mtu, carried: Mtu) -> Result<Mtu> {
        require!(
            asked <= carried || asked <= self.pd.context.device.active_mtu(),
            "`path_mtu` is {asked:?}, and the route carries only {carried:?}"
        );
        Ok(asked.min(carried))
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        let pairs = &mut *self.pd.context.pairs.lock();
        // A newer queue pair may have the number already.
        if pairs.get(&self.num).is_some_and(|listed| listed.strong_count() == 0) {
            pairs.remove(&self.num);
        }
    }
}

/// Sequence numbers belong to the tag that took the call (10.3). A tag that is given none gets
/// those of the change of state.
fn set_psns(inner: &verbs::Qp, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
    if mask & IBV_QP_RQ_PSN != 0 {
        inner.set_rq_psn(Psn(attr.rq_psn))?;
    }
    if mask & IBV_QP_SQ_PSN != 0 {
        inner.set_sq_psn(Psn(attr.sq_psn))?;
    }
    Ok(())
}

fn rts_attr(attr: &ibv_qp_attr) -> RtsAttr {
    let mut rts = RtsAttr::default();
    rts.sq_psn = Psn(attr.sq_psn);
    (rts.timeout, rts.retry_cnt, rts.rnr_retry) = (attr.timeout, attr.retry_cnt, attr.rnr_retry);
    rts.max_rd_atomic = attr.max_rd_atomic.into();
    rts
}
