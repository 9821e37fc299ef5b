//! The receiver's packet tracker (4.4.2).

use crate::wire::{Ack, AckStatus, Backoff, Bits256, Fsn};

/// How far ahead of our window a packet's UNA is believed. A sender skips a few FSNs when their tag
/// fails, but the UNA of a stale packet could point anywhere.
const MAX_UNA_LEAP: u16 = 1024;

/// What a flow makes of an FSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Screening {
    New,
    /// It was delivered, refused or given up before. A refusal is never taken back (4.10.2).
    Duplicate,
    OutOfWindow,
}

#[derive(Debug, Default)]
pub(crate) struct RxWindow {
    /// rcv.nxt, which bit 0 of both vectors stands for.
    next: Fsn,
    delivered: Bits256,
    refused: Bits256,
}

impl RxWindow {
    pub(crate) fn new(first: Fsn) -> Self {
        Self { next: first, ..Self::default() }
    }

    pub(crate) fn next(&self) -> Fsn {
        self.next
    }

    pub(crate) fn screen(&self, fsn: Fsn, una: Fsn) -> Screening {
        let offset = usize::from(fsn.since(self.next));
        if fsn.before(self.next) || self.delivered.get(offset) || self.refused.get(offset) {
            Screening::Duplicate
        } else if offset - self.leap(fsn, una) < Bits256::LEN {
            Screening::New
        } else {
            Screening::OutOfWindow
        }
    }

    /// How many FSNs the sender has given up on, going by the UNA of a packet in or ahead of the
    /// window. Zero if that UNA is not believable.
    fn leap(&self, fsn: Fsn, una: Fsn) -> usize {
        let leap = una.since(self.next);
        if leap <= MAX_UNA_LEAP.min(fsn.since(self.next)) { leap.into() } else { 0 }
    }

    /// Records a packet that [`screen`](Self::screen) found new, and applies its UNA (4.9).
    pub(crate) fn record(&mut self, fsn: Fsn, una: Fsn, delivered: bool) {
        if delivered && fsn == self.next && self.is_in_order() {
            self.next += 1;
            return;
        }
        self.advance(self.leap(fsn, una));
        let vector = if delivered { &mut self.delivered } else { &mut self.refused };
        vector.set(fsn.since(self.next).into(), true);
        self.advance(self.delivered.leading_run());
    }

    /// Records the next `count` packets as delivered, while all is in order.
    pub(crate) fn record_next(&mut self, count: u16) {
        debug_assert!(self.is_in_order());
        self.next += count;
    }

    fn advance(&mut self, count: usize) {
        self.next += count as u16;
        self.delivered = self.delivered.shifted_down(count);
        self.refused = self.refused.shifted_down(count);
    }

    /// Whether there is neither a gap nor a refusal to report.
    pub(crate) fn is_in_order(&self) -> bool {
        self.delivered.is_empty() && self.refused.is_empty()
    }

    /// An ack with its FSN fields and status filled in (4.2.3).
    #[inline]
    pub(crate) fn ack(&self, backoff: Backoff) -> Ack {
        let cumulative = self.next - 1;
        if self.is_in_order() {
            return Ack {
                cumulative,
                max: cumulative,
                status: AckStatus::InOrder,
                ..Ack::default()
            };
        }
        let status =
            if self.refused.is_empty() { AckStatus::OutOfOrder } else { AckStatus::Brnr(backoff) };
        Ack {
            cumulative,
            max: cumulative + (self.delivered | self.refused).extent() as u16,
            status,
            delivered: self.delivered,
            refused: self.refused,
            ..Ack::default()
        }
    }
}
