//! Creating, changing and destroying what an engine holds.

use super::Engine;
use crate::proto::qp::Qp;
use crate::proto::{
    Access, Controller, CqId, Error, PdId, Psn, QpState, RecvWr, SrqId, TagAttr, Time, Transition,
    limits,
};
use crate::wire::{QpNum, Tag};

fn check_cq_depth(depth: usize) -> Result<(), Error> {
    if depth == 0 {
        return Err(Error::Invalid("a completion queue needs at least one entry"));
    }
    limits::check("entries in a completion queue", depth, limits::MAX_CQ_DEPTH)
}

impl Engine {
    /// A new protection domain. It needs no freeing.
    pub fn alloc_pd(&mut self) -> PdId {
        self.pds += 1;
        PdId(self.pds)
    }

    /// A completion queue with room for `depth` completions.
    pub fn create_cq(&mut self, depth: usize) -> Result<CqId, Error> {
        check_cq_depth(depth)?;
        Ok(self.host.stores.cqs.create(depth))
    }

    /// Changes the room of a completion queue, to no less than it holds.
    pub fn resize_cq(&mut self, cq: CqId, depth: usize) -> Result<(), Error> {
        check_cq_depth(depth)?;
        self.host.stores.cqs.resize(cq, depth)
    }

    /// Drops the completions of one tag that wait in `cq`.
    #[doc(hidden)] // For the C library.
    pub fn purge_cq(&mut self, cq: CqId, qp: QpNum, tag: Tag) {
        let stores = &mut self.host.stores;
        stores.cqs.retain(cq, |wc| (wc.qp_num, wc.tag) != (qp, tag), &mut stores.discards);
    }

    /// Drops a completion queue with its completions, and any that come for it later.
    pub fn destroy_cq(&mut self, cq: CqId) {
        self.host.stores.cqs.destroy(cq, &mut self.host.stores.discards);
    }

    /// A shared receive queue with room for `depth` receives.
    pub fn create_srq(&mut self, pd: PdId, depth: usize) -> Result<SrqId, Error> {
        limits::check("receives in a queue", depth, limits::MAX_QUEUE_DEPTH)?;
        Ok(self.host.stores.srqs.create(pd, depth))
    }

    /// Changes the room of a shared receive queue, to no less than it holds.
    pub fn resize_srq(&mut self, srq: SrqId, depth: usize) -> Result<(), Error> {
        limits::check("receives in a queue", depth, limits::MAX_QUEUE_DEPTH)?;
        let shared =
            self.host.stores.srqs.get_mut(srq).ok_or(Error::NotFound("shared receive queue"))?;
        if shared.receives.len() > depth {
            return Err(Error::Invalid("the shared receive queue holds more receives than that"));
        }
        shared.depth = depth;
        Ok(())
    }

    /// How many receives of a shared queue no message has taken.
    #[doc(hidden)] // For the C library.
    pub fn srq_len(&mut self, srq: SrqId) -> usize {
        self.host.stores.srqs.get_mut(srq).map_or(0, |shared| shared.receives.len())
    }

    /// Destroys a shared receive queue, and returns the receives that no message took.
    pub fn destroy_srq(&mut self, srq: SrqId) -> Vec<RecvWr> {
        let stores = &mut self.host.stores;
        let receives = stores.srqs.remove(srq).into_iter().flat_map(|shared| shared.receives);
        receives.map(|receive| receive.release(&mut stores.regions)).collect()
    }

    /// A queue pair in state RESET, with tag zero.
    pub fn create_qp(&mut self, pd: PdId, attr: TagAttr) -> Result<QpNum, Error> {
        let num = self.qps.draw_number()?;
        let mut qp = Box::new(Qp::new(num, pd, self.endpoint.profile().clone()));
        qp.queues_mut().add_tag(Tag(0), attr, &mut self.host.stores)?;
        self.qps.insert(num, qp);
        Ok(num)
    }

    /// Adds a tag to a queue pair in state RESET. It shares the protection domain (10.6.1).
    pub fn create_tag(&mut self, qp: QpNum, tag: Tag, attr: TagAttr) -> Result<(), Error> {
        let (qp, host) = self.qp(qp)?;
        qp.queues_mut().add_tag(tag, attr, &mut host.stores)
    }

    /// Gives a tag its own first MSN and CSN for sending, instead of the queue pair's (10.3). Call
    /// it before RTS.
    pub fn set_tag_sq_psn(&mut self, qp: QpNum, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.qp(qp)?.0.queues_mut().set_sq_psn(tag, psn)
    }

    /// Gives a tag its own first MSN and CSN for receiving. Call it before RTR.
    pub fn set_tag_rq_psn(&mut self, qp: QpNum, tag: Tag, psn: Psn) -> Result<(), Error> {
        self.qp(qp)?.0.queues_mut().set_rq_psn(tag, psn)
    }

    /// Changes the remote operations that a queue pair allows, for messages that have not begun.
    pub fn set_access(&mut self, qp: QpNum, access: Access) -> Result<(), Error> {
        self.qp(qp)?.0.queues_mut().set_access(access)
    }

    /// Puts `controller` in charge of a queue pair's windows, instead of the profile's algorithm.
    pub fn set_controller(
        &mut self,
        qp: QpNum,
        controller: Box<dyn Controller>,
    ) -> Result<(), Error> {
        let mut spare = Some(controller);
        let outcome = self.qp(qp).map(|(qp, _)| spare = qp.swap_controller(spare.take()));
        self.host.stores.discards.other(spare);
        outcome
    }

    /// Moves a queue pair, with all its tags, to another state.
    pub fn modify_qp(&mut self, now: Time, qp: QpNum, transition: Transition) -> Result<(), Error> {
        self.advance(now);
        let (qp, host) = self.qp(qp)?;
        qp.modify(host, transition)?;
        self.settle();
        Ok(())
    }

    /// The state of a queue pair, or ERROR if `tag` alone is in error.
    pub fn qp_state(&self, qp: QpNum, tag: Tag) -> Option<QpState> {
        self.qps.live(qp)?.queues().tag_state(tag)
    }

    /// Destroys a tag, dropping its work without completions. The queue pair goes with its last
    /// tag, but answers retransmissions a little longer: see [`is_lingering`](Self::is_lingering).
    pub fn destroy_qp(&mut self, now: Time, num: QpNum, tag: Tag) {
        self.advance(now);
        let Ok((qp, host)) = self.qp(num) else { return };
        qp.destroy_tag(host, tag);
        if qp.is_destroyed() {
            host.stores.discards.other(qp.swap_controller(None));
            self.host.stores.lease_waiters.retain(|(_, waiter, _)| *waiter != num);
            self.qps.on_destroyed(&mut self.host, num);
        }
        self.settle();
    }

    /// Destroys every queue pair, of either kind.
    pub fn destroy_all_qps(&mut self, now: Time) {
        for (num, tag) in self.qps.live_tags() {
            self.destroy_qp(now, num, tag);
        }
        for num in self.qps.ud_numbers() {
            self.destroy_ud_qp(num);
        }
    }
}
