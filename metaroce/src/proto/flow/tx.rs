//! The transmitter's packet tracker (4.4.1) and its loss detection (4.6).

use std::collections::VecDeque;

use crate::proto::Time;
use crate::wire::{Ack, Bits256, Fsn};

/// Why a packet is to be sent again under the same FSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A later packet arrived.
    Gap,
    /// It is the last, and its ack is overdue.
    Probe,
    Timeout,
    /// An HRNR turned it away.
    NotReady,
}

/// What an ack said of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Delivered,
    Refused,
}

/// The last retransmission of a packet that is now settled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Repair {
    pub cause: Cause,
    /// When the copy that was taken for lost was sent, and when the one after it.
    pub lost_sent_at: Time,
    pub resent_at: Time,
}

/// Why an ack is not applied (4.2.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DropReason {
    Stale,
    CumulativeUnsent,
    MaxUnsent,
    Inverted,
    TooOld,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    InFlight,
    Lost(Cause),
    /// Delivered, refused or given up.
    Settled,
}

#[derive(Debug)]
struct Slot<F> {
    frame: F,
    state: State,
    /// Its last retransmission, if any. A packet that has one is behind the spec's snd.cur.
    resent: Option<Repair>,
    /// When it was first sent.
    sent_at: Time,
    /// Whether it is the next packet of the same message as the slot before, and on its first try.
    follows: bool,
}

impl<F> Slot<F> {
    fn is_on_first_try(&self) -> bool {
        self.state == State::InFlight && self.resent.is_none()
    }

    fn last_sent_at(&self) -> Time {
        self.resent.map_or(self.sent_at, |repair| repair.resent_at)
    }
}

/// The packets after a timeout, which are sent again only as acks come back (figure 4.10).
#[derive(Clone, Copy, Debug)]
struct TimeoutRecovery {
    began: Time,
    /// How many may go now, whatever the window: the burst, and one for each packet acked since.
    credit: u16,
}

/// Binds each FSN from snd.una to snd.nxt to a frame `F`, from which the packet can be rebuilt.
#[derive(Debug)]
pub(crate) struct TxWindow<F> {
    una: Fsn,
    slots: VecDeque<Slot<F>>,
    in_flight: u16,
    lost: u16,
    /// No slot before this index is lost.
    first_lost: usize,
    recovery: Option<TimeoutRecovery>,
    /// The start of the receiver's window, which lags `una` after a refusal.
    peer_next: Fsn,
    /// Whether an ack for earlier packets with the same FSNs may still be in the network.
    guarding: bool,
}

impl<F: Copy> TxWindow<F> {
    /// `reused` says that the queue pair was connected to the same peer before a reset.
    pub(crate) fn new(first: Fsn, reused: bool) -> Self {
        Self {
            una: first,
            slots: VecDeque::new(),
            in_flight: 0,
            lost: 0,
            first_lost: 0,
            recovery: None,
            peer_next: first,
            guarding: reused,
        }
    }

    pub(crate) fn una(&self) -> Fsn {
        self.una
    }

    /// The FSN of the next new packet.
    pub(crate) fn next(&self) -> Fsn {
        self.una + self.slots.len() as u16
    }

    /// The packets believed to be in the network.
    pub(crate) fn in_flight(&self) -> u16 {
        self.in_flight
    }

    /// The packets that are not settled: what counts against FWND (6.1.1).
    pub(crate) fn outstanding(&self) -> u16 {
        self.in_flight + self.lost
    }

    pub(crate) fn has_lost(&self) -> bool {
        self.lost > 0
    }

    /// Whether every packet is settled.
    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// How many new packets the receiver could track. An empty flow always has room for one,
    /// whose UNA moves the receiver's window on.
    pub(crate) fn room(&self) -> u16 {
        (Bits256::LEN as u16)
            .saturating_sub(self.next().since(self.peer_next))
            .max(self.is_empty().into())
    }

    /// Gives the next FSNs to `frames`, which follow each other in one message.
    #[inline]
    pub(crate) fn push(&mut self, frames: impl ExactSizeIterator<Item = F>, now: Time) {
        let (first, count, state) = (self.next(), frames.len() as u16, State::InFlight);
        self.guarding |= first.before(Fsn(0)) || (first + count - 1).before(Fsn(0));
        let (start, slot) = (self.slots.len(), |frame| Slot {
            frame,
            state,
            resent: None,
            sent_at: now,
            follows: true,
        });
        self.slots.extend(frames.map(slot));
        if let Some(first) = self.slots.get_mut(start) {
            first.follows = false;
        }
        self.in_flight += count;
    }

    /// The frame under `fsn`, if it is not settled.
    pub(crate) fn frame(&self, fsn: Fsn) -> Option<F> {
        let slot = self.slots.get(fsn.since(self.una).into())?;
        (slot.state != State::Settled).then_some(slot.frame)
    }

    /// Checks the FSNs of an ack that answers a packet sent at `echoed`.
    pub(crate) fn screen(&self, ack: &Ack, echoed: Time) -> Result<(), DropReason> {
        if !ack.cumulative.before(self.next()) {
            Err(DropReason::CumulativeUnsent)
        } else if !ack.max.before(self.next()) {
            Err(DropReason::MaxUnsent)
        } else if ack.max.before(ack.cumulative) {
            Err(DropReason::Inverted)
        } else if usize::from(ack.max.since(self.una)) >= self.slots.len() {
            Err(DropReason::Stale)
        } else if self.guarding && echoed < self.slots[0].sent_at {
            // It answers none of the packets that now have its FSNs.
            Err(DropReason::TooOld)
        } else {
            Ok(())
        }
    }

    /// Settles what a screened ack reports, telling `settled` of each frame once. Frames that follow
    /// each other and were delivered at the first try are told of as the first and their count.
    pub(crate) fn apply(
        &mut self,
        ack: &Ack,
        echoed: Time,
        mut settled: impl FnMut(F, u16, Fate, Option<Repair>),
    ) {
        if self.recovery.is_some_and(|recovery| echoed < recovery.began) {
            // A packet from before the timeout arrived after all: the rest are late, not lost.
            self.reclassify(State::Lost(Cause::Timeout), State::InFlight);
            self.recovery = None;
        }
        let peer_next = ack.cumulative + 1;
        if self.peer_next.before(peer_next) {
            self.peer_next = peer_next;
        }
        // The common case: the ack covers runs at the front of the window that were never resent.
        while let Ok(delivered @ 1..) = usize::try_from(peer_next.offset_from(self.una))
            && let Some(first) = self.slots.front().filter(|slot| slot.is_on_first_try())
        {
            let mut followers = self.slots.range(1..delivered.min(self.slots.len()));
            let most = followers.len();
            let count = 1 + followers.position(|it| !it.follows).unwrap_or(most);
            settled(first.frame, count as u16, Fate::Delivered, None);
            self.in_flight -= count as u16;
            self.credit_recovery(count as u16);
            self.pop(count);
        }
        for index in 0..usize::try_from((ack.max + 1).offset_from(self.una)).unwrap_or(0) {
            let offset = (self.una + index as u16).offset_from(peer_next);
            let fate = match usize::try_from(offset) {
                Ok(bit) if ack.refused.get(bit) => Fate::Refused,
                Ok(bit) if !ack.delivered.get(bit) => continue,
                _ => Fate::Delivered,
            };
            if self.slots[index].state != State::Settled {
                self.set(index, State::Settled);
                settled(self.slots[index].frame, 1, fate, self.slots[index].resent);
                self.credit_recovery(1);
            }
        }
        self.release();
    }

    fn credit_recovery(&mut self, packets: u16) {
        if let Some(recovery) = &mut self.recovery {
            recovery.credit = recovery.credit.saturating_add(packets);
        }
    }

    /// Marks as lost the packets that are missing more than `tolerance` FSNs behind `max`, and were
    /// last sent no later than `sent_by`.
    ///
    /// A packet that was already resent is marked again only if `overtaken_by`, the send time of a
    /// packet that has arrived, is later than the retransmission.
    pub(crate) fn detect_gaps(
        &mut self,
        max: Fsn,
        tolerance: u16,
        sent_by: Time,
        overtaken_by: Option<Time>,
    ) {
        let end = i32::from(max.offset_from(self.una)) - i32::from(tolerance);
        for index in 0..usize::try_from(end).unwrap_or(0).min(self.slots.len()) {
            let slot = &self.slots[index];
            let overdue = slot.resent.is_none()
                || overtaken_by.is_some_and(|sent| slot.last_sent_at() < sent);
            if slot.state == State::InFlight && overdue && slot.last_sent_at() <= sent_by {
                self.set(index, State::Lost(Cause::Gap));
            }
        }
    }

    /// Marks the last packet in flight for an eager retransmission (4.7).
    pub(crate) fn probe(&mut self) {
        if let Some(index) = self.slots.iter().rposition(|slot| slot.state == State::InFlight) {
            self.set(index, State::Lost(Cause::Probe));
        }
    }

    /// Marks everything as lost, and allows `burst` retransmissions at once (4.5.3).
    pub(crate) fn time_out(&mut self, now: Time, burst: u16) {
        for state in [State::InFlight, State::Lost(Cause::Gap), State::Lost(Cause::Probe)] {
            self.reclassify(state, State::Lost(Cause::Timeout));
        }
        self.recovery = Some(TimeoutRecovery { began: now, credit: burst });
    }

    /// Marks the packets up to `fsn` that `turned_away` picks as waiting for an HRNR to end.
    pub(crate) fn postpone(&mut self, fsn: Fsn, turned_away: impl Fn(&F) -> bool) {
        for index in 0..self.slots.len().min(usize::from(fsn.since(self.una)) + 1) {
            if self.slots[index].state != State::Settled && turned_away(&self.slots[index].frame) {
                self.set(index, State::Lost(Cause::NotReady));
            }
        }
    }

    /// Gives up the unsettled frames that `give_up` picks. The next packet's UNA skips them.
    pub(crate) fn abandon(&mut self, mut give_up: impl FnMut(F) -> bool) {
        for index in 0..self.slots.len() {
            if self.slots[index].state != State::Settled && give_up(self.slots[index].frame) {
                self.set(index, State::Settled);
            }
        }
        self.release();
    }

    /// The oldest lost frame that `allowed` passes, if a window of `fwnd` lets it go now.
    pub(crate) fn next_repair(
        &mut self,
        fwnd: u16,
        allowed: impl Fn(&F) -> bool,
    ) -> Option<(Fsn, F, Cause)> {
        if self.lost == 0 {
            return None;
        }
        let is_lost = |slot: &Slot<F>| matches!(slot.state, State::Lost(_));
        self.first_lost += self.slots.range(self.first_lost..).position(is_lost)?;
        (self.first_lost..self.slots.len()).find_map(|index| {
            let slot = &self.slots[index];
            let State::Lost(cause) = slot.state else { return None };
            (self.may_repair(cause, fwnd) && allowed(&slot.frame))
                .then(|| (self.una + index as u16, slot.frame, cause))
        })
    }

    fn may_repair(&self, cause: Cause, fwnd: u16) -> bool {
        self.in_flight == 0
            || match (cause, self.recovery) {
                (Cause::Probe, _) => true,
                (Cause::Timeout, Some(recovery)) => recovery.credit > 0,
                _ => self.in_flight < fwnd,
            }
    }

    /// Records that the frame which [`next_repair`](Self::next_repair) gave is on its way, and
    /// returns when it was sent before.
    pub(crate) fn resent(&mut self, fsn: Fsn, cause: Cause, now: Time) -> Time {
        let index = usize::from(fsn.since(self.una));
        if let Some(recovery) = &mut self.recovery
            && cause == Cause::Timeout
        {
            recovery.credit = recovery.credit.saturating_sub(1);
        }
        self.set(index, State::InFlight);
        let slot = &mut self.slots[index];
        let lost_sent_at = slot.last_sent_at();
        slot.resent = Some(Repair { cause, lost_sent_at, resent_at: now });
        lost_sent_at
    }

    fn reclassify(&mut self, from: State, to: State) {
        for index in 0..self.slots.len() {
            if self.slots[index].state == from {
                self.set(index, to);
            }
        }
    }

    /// The one place where a slot changes state, so that the counts follow.
    fn set(&mut self, index: usize, state: State) {
        self.slots[index].follows = false;
        match std::mem::replace(&mut self.slots[index].state, state) {
            State::InFlight => self.in_flight -= 1,
            State::Lost(_) => self.lost -= 1,
            State::Settled => debug_assert!(false, "a settled packet stays settled"),
        }
        match state {
            State::InFlight => self.in_flight += 1,
            State::Lost(_) => {
                self.lost += 1;
                self.first_lost = self.first_lost.min(index);
            }
            State::Settled => {}
        }
    }

    #[inline]
    fn pop(&mut self, count: usize) {
        match count {
            0 => return,
            1 => _ = self.slots.pop_front(),
            _ => _ = self.slots.drain(..count),
        }
        self.una += count as u16;
        self.first_lost = self.first_lost.saturating_sub(count);
    }

    /// Advances snd.una past everything that is settled.
    fn release(&mut self) {
        self.pop(self.slots.iter().take_while(|slot| slot.state == State::Settled).count());
        if self.lost == 0 {
            self.recovery = None;
        }
    }
}
