//! A tag's receives, matched to messages by CSN (3.4).

use std::collections::VecDeque;

use super::{Owner, SrqId, Stores};
use crate::proto::limits::{self, MESSAGE_WINDOW};
use crate::proto::memory::{Arrived, Denied, Regions};
use crate::proto::{Access, Error, PdId, PostError, RecvWr, Wc, WcOpcode, WcStatus};
use crate::wire::Csn;

/// A checked receive work request.
#[derive(Debug)]
pub(crate) struct Receive {
    pub wr: RecvWr,
    pub capacity: usize,
    /// Whether its regions were found valid, and so are pinned. If not, it fails when used.
    pinned: bool,
    pd: PdId,
    /// [`Regions::replacements`] when they were checked.
    checked_at: u64,
}

impl Receive {
    /// Checks a request for a queue that holds `queued` of its `depth`.
    pub(crate) fn new(
        wr: RecvWr,
        pd: PdId,
        queued: usize,
        depth: usize,
        regions: &mut Regions,
    ) -> Result<Self, PostError<RecvWr>> {
        let checked = limits::check("scatter/gather entries", wr.sg_list.len(), limits::MAX_SGE)
            .and_then(|()| {
                if !wr.sg_list.is_writable() {
                    return Err(Error::Invalid(
                        "a receive needs a `BytesMut` or a region to land in",
                    ));
                }
                if queued >= depth {
                    return Err(Error::QueueFull);
                }
                match regions.pin_list(pd, &wr.sg_list, Access::LOCAL_WRITE) {
                    Err(Denied::Leased) => Err(Error::Leased),
                    pinned => Ok(pinned.is_ok()),
                }
            });
        match checked {
            Ok(pinned) => Ok(Self {
                capacity: wr.sg_list.byte_len(),
                wr,
                pinned,
                pd,
                checked_at: regions.replacements,
            }),
            Err(error) => Err(PostError::new(error, wr)),
        }
    }

    /// Copies bytes in at `offset`, unless its regions do not allow that.
    #[must_use]
    pub(crate) fn scatter(
        &mut self,
        regions: &mut Regions,
        offset: usize,
        bytes: &(impl Arrived + ?Sized),
    ) -> bool {
        let allows = |extent| regions.check(self.pd, extent, Access::LOCAL_WRITE).is_ok();
        self.pinned
            && (self.checked_at == regions.replacements || self.wr.sg_list.extents().all(allows))
            && self.wr.sg_list.scatter(regions, offset, bytes)
    }

    pub(crate) fn release(self, regions: &mut Regions) -> RecvWr {
        if self.pinned {
            regions.unpin_list(&self.wr.sg_list);
        }
        self.wr
    }

    /// Hands the buffers back in a completion. `fill` describes the message.
    #[inline]
    pub(crate) fn complete(
        self,
        status: WcStatus,
        owner: &Owner,
        stores: &mut Stores,
        fill: impl FnOnce(&mut Wc),
    ) {
        let wr = self.release(&mut stores.regions);
        let mut wc = owner.completion(wr.wr_id, status, WcOpcode::Recv, wr.sg_list);
        fill(&mut wc);
        stores.complete(owner, wc);
    }
}

#[derive(Debug)]
struct Slot {
    /// `None` once it has completed ahead of earlier receives.
    receive: Option<Receive>,
    claimed: bool,
}

/// Why a message got no receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unclaimed {
    NotPosted,
    /// Another message has, or had, the same CSN.
    Spent,
}

/// Receives are named by serial numbers, which count from zero and never wrap.
#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    pub owner: Owner,
    pub first: Csn,
    pub srq: Option<SrqId>,
    slots: VecDeque<Slot>,
    /// The serial of the first slot.
    head: u64,
    /// One past the highest serial that a message was refused for.
    wanted: u64,
    /// Whether the shared queue has this tag among its waiters.
    waiting: bool,
    /// Whether the shared queue has a receive for a refused message whose sender has not been told.
    pub owes_cancel: bool,
}

impl ReceiveQueue {
    pub(super) fn new(owner: Owner, srq: Option<SrqId>) -> Self {
        Self {
            owner,
            first: Csn(0),
            srq,
            slots: VecDeque::new(),
            head: 0,
            wanted: 0,
            waiting: false,
            owes_cancel: false,
        }
    }

    fn end(&self) -> u64 {
        self.head + self.slots.len() as u64
    }

    /// Appends a receive, and says whether a sender is waiting to hear of it.
    pub(crate) fn post(
        &mut self,
        wr: RecvWr,
        regions: &mut Regions,
    ) -> Result<bool, PostError<RecvWr>> {
        let receive = Receive::new(wr, self.owner.pd, self.slots.len(), self.owner.depth, regions)?;
        self.slots.push_back(Slot { receive: Some(receive), claimed: false });
        Ok(self.end() <= self.wanted)
    }

    /// The Posted CSN of an RNR-Cancel. A shared queue promises only the next (4.10.1).
    pub(crate) fn posted_csn(&self) -> Csn {
        // Further ahead than this, the peer could not tell the number from an old one.
        let reach = self.slots.len().min(2 * usize::from(MESSAGE_WINDOW)) as u16;
        self.first + self.head as u16 + reach - u16::from(self.srq.is_none())
    }

    /// Called when the shared queue has a receive for this tag. Says whether the tag still needs
    /// one.
    pub(crate) fn stop_waiting(&mut self) -> bool {
        self.waiting = false;
        self.end() < self.wanted
    }

    /// Binds the receive of `csn` to a message, and returns its serial.
    pub(super) fn claim(&mut self, csn: Csn, stores: &mut Stores) -> Result<u64, Unclaimed> {
        let index = csn.since(self.first + self.head as u16);
        if index >= MESSAGE_WINDOW {
            return Err(Unclaimed::Spent);
        }
        let serial = self.head + u64::from(index);
        if serial >= self.end() && !self.draw(serial, stores) {
            self.wanted = self.wanted.max(serial + 1);
            return Err(Unclaimed::NotPosted);
        }
        match std::mem::replace(&mut self.slots[usize::from(index)].claimed, true) {
            false => Ok(serial),
            true => Err(Unclaimed::Spent),
        }
    }

    /// Takes receives from the shared queue for `serial` and for every message that it overtook.
    /// Without those, later messages could take the whole pool and wait for ever (3.4.1).
    fn draw(&mut self, serial: u64, stores: &mut Stores) -> bool {
        let Some(shared) = self.srq.and_then(|srq| stores.srqs.get_mut(srq)) else { return false };
        let (count, start) = ((serial + 1 - self.end()) as usize, self.slots.len());
        // A cancel promises only one receive, so a sender held further ahead needs another.
        let (enough, more_wanted) = (shared.receives.len() >= count, serial + 1 < self.wanted);
        if shared.receives.len() > count {
            self.owes_cancel |= more_wanted;
        } else if (!enough || more_wanted) && !std::mem::replace(&mut self.waiting, true) {
            shared.waiters.push_back((self.owner.qp, self.owner.tag));
        }
        if !enough {
            return false;
        }
        self.slots.extend(
            shared
                .receives
                .drain(..count)
                .map(|receive| Slot { receive: Some(receive), claimed: false }),
        );
        // The message that arrived first takes the oldest receive.
        for index in start..self.slots.len() - 1 {
            self.slots.swap(index, index + 1);
        }
        true
    }

    pub(super) fn get_mut(&mut self, serial: u64) -> Option<&mut Receive> {
        self.slots.get_mut(serial.checked_sub(self.head)? as usize)?.receive.as_mut()
    }

    /// Completes a receive. `fill` describes the message.
    pub(super) fn complete(
        &mut self,
        serial: u64,
        status: WcStatus,
        stores: &mut Stores,
        fill: impl FnOnce(&mut Wc),
    ) {
        let slot =
            serial.checked_sub(self.head).and_then(|index| self.slots.get_mut(index as usize));
        if let Some(receive) = slot.and_then(|slot| slot.receive.take()) {
            receive.complete(status, &self.owner, stores, fill);
        }
        while self.slots.pop_front_if(|slot| slot.receive.is_none()).is_some() {
            self.head += 1;
        }
    }

    /// Completes every receive, oldest first, with the status that `status_of` gives its serial.
    pub(super) fn flush(
        &mut self,
        stores: &mut Stores,
        mut status_of: impl FnMut(u64) -> WcStatus,
    ) {
        while !self.slots.is_empty() {
            self.complete(self.head, status_of(self.head), stores, |_| {});
        }
        if std::mem::take(&mut self.waiting)
            && let Some(shared) = self.srq.and_then(|srq| stores.srqs.get_mut(srq))
        {
            shared.waiters.retain(|&waiter| waiter != (self.owner.qp, self.owner.tag));
        }
    }
}
