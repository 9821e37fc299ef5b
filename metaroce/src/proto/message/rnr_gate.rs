//! The initiator's side of BRNR (4.10): when a tag may send what the peer might refuse.
//!
//! A refusal holds the refused message and all later ones. Afterwards the tag does not resume at
//! full speed, or a slow receiver would refuse a window of packets for each message that it took.
//! Messages that the peer is known to have a receive for go freely. The packets of the others are
//! *speculative*: one may be in flight at first, and one more for each that gets through.

use crate::proto::Time;

#[derive(Clone, Copy, Debug)]
struct Hold {
    /// The serial of the earliest refused message.
    from: u64,
    until: Time,
}

#[derive(Debug)]
pub(super) struct RnrGate {
    hold: Option<Hold>,
    /// The peer has said that it has posted this many receives since the connection began.
    credit: u64,
    /// Speculative packets in flight, and how many there may be.
    risked: u32,
    risk_limit: u32,
}

impl RnrGate {
    pub(super) fn new() -> Self {
        Self { hold: None, credit: 0, risked: 0, risk_limit: u32::MAX }
    }

    /// Whether the peer is known to have the receive with this number.
    pub(super) fn has_credit(&self, receive: Option<u64>) -> bool {
        receive.is_some_and(|receive| receive < self.credit)
    }

    pub(super) fn grant(&mut self, credit: u64) {
        self.credit = self.credit.max(credit);
    }

    pub(super) fn admits(&self, serial: u64, speculative: bool) -> bool {
        self.hold.is_none_or(|hold| serial < hold.from) && (!speculative || self.risk_left() > 0)
    }

    /// How many more speculative packets there may be.
    pub(super) fn risk_left(&self) -> u32 {
        self.risk_limit.saturating_sub(self.risked)
    }

    pub(super) fn risk(&mut self, packets: u32) {
        self.risked += packets;
    }

    /// Speculative packets have left the network.
    pub(super) fn settle_risk(&mut self, packets: u32, delivered: bool) {
        self.risked -= packets;
        self.risk_limit = self.risk_limit.saturating_add(if delivered { packets } else { 0 });
    }

    /// Holds `serial`, which wanted `receive`, and all later messages. A new `until` replaces the
    /// earlier one (8.5.6).
    pub(super) fn hold(&mut self, serial: u64, receive: Option<u64>, until: Time) {
        self.hold =
            Some(Hold { from: self.held_from().map_or(serial, |from| from.min(serial)), until });
        self.credit = self.credit.min(receive.unwrap_or(u64::MAX));
        self.risk_limit = 1;
    }

    pub(super) fn held_from(&self) -> Option<u64> {
        self.hold.map(|hold| hold.from)
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.hold.map(|hold| hold.until)
    }

    pub(super) fn lift(&mut self) {
        self.hold = None;
    }
}
