//! The receive windows of a queue pair, and the acks that they owe (4.2.2).
//!
//! An ack is a flag on a flow until it is transmitted, so one ack answers a whole batch. The ack of
//! a small message waits a moment to travel with the reply: a system call saved there is a large
//! part of a round trip.

use std::time::Duration;

use crate::proto::flow::{Freshness, RxWindow, Screening};
use crate::proto::message::Verdict;
use crate::proto::{Arrival, Time};
use crate::wire::{Ack, Backoff, Bits256, Data, Fsn, Meth, Tag, Timestamp};

/// An ack is sent after this many packets even if the sender asks for none.
const MAX_UNACKED: u16 = 64;

#[derive(Debug, Default)]
struct Flow {
    window: RxWindow,
    freshness: Freshness,
    /// Where the latest packet came from, and its tag and timestamp.
    arrival: Option<Arrival>,
    tag: Tag,
    echo: Timestamp,
    /// Packets, and marked packets, since the last ack.
    unacked: u16,
    marks: u8,
    /// Whether a message of `tag` has ended since the last ack, which must then name that tag.
    owes_cdmsn: bool,
    /// Whether the flow has moved or retransmitted. Its ack then shares no train, so that it leaves
    /// from the source port that mirrors this flow's own (7.1.1).
    alone: bool,
}

impl Flow {
    /// Remembers what the next ack reports of a packet, and where that ack goes.
    fn note(&mut self, arrival: &Arrival, meth: &Meth) {
        let moved =
            self.arrival.replace(*arrival).is_some_and(|before| before.from != arrival.from);
        self.alone |= moved || meth.retransmission;
        (self.tag, self.echo) = (meth.tag, meth.timestamp);
        self.marks += u8::from(arrival.ce);
    }

    fn is_routine(&self) -> bool {
        !self.alone && self.window.is_in_order()
    }
}

#[derive(Debug)]
pub(super) struct Receiver {
    flows: Vec<Flow>,
    /// What each new flow starts with.
    first_fsn: Fsn,
    first_freshness: Freshness,
    /// The flows that owe an ack now.
    due: Bits256,
    /// A flow whose ack waits for a reply, and until when.
    held: Option<(usize, Time)>,
    ack_delay: Duration,
    /// The wait that our BRNRs ask for.
    backoff: Backoff,
    /// On which flow, from where and when the latest packet came.
    latest: Option<(usize, Arrival, Time)>,
}

impl Receiver {
    pub(super) fn new(
        first_fsn: Fsn,
        first_freshness: Freshness,
        ack_delay: Duration,
        backoff: Backoff,
    ) -> Self {
        let (flows, due) = (Vec::new(), Bits256::EMPTY);
        Self {
            flows,
            first_fsn,
            first_freshness,
            due,
            held: None,
            ack_delay,
            backoff,
            latest: None,
        }
    }

    /// What `flow` makes of a packet's FSN, and whether its timestamp shows it to be fresh.
    #[inline]
    pub(super) fn screen(
        &mut self,
        flow: usize,
        arrival: &Arrival,
        meth: &Meth,
        now: Time,
    ) -> (Screening, bool) {
        while self.flows.len() <= flow {
            let (window, freshness) = (RxWindow::new(self.first_fsn), self.first_freshness.clone());
            self.flows.push(Flow { window, freshness, ..Flow::default() });
        }
        let state = &mut self.flows[flow];
        let screening = state.window.screen(meth.fsn, meth.una);
        let fresh = state.freshness.admits(meth, screening == Screening::New, now);
        // A stale packet draws no ack, since that would echo an older timestamp. If the packet was
        // in fact new, its sender would measure too long a round trip and retry ever more slowly.
        if fresh {
            self.latest = Some((flow, *arrival, now));
        }
        (screening, fresh)
    }

    /// Whether a packet is the very next of the train that `flow` has just taken in order. Then it is
    /// new and fresh, and so are those that follow it.
    pub(super) fn continues(&self, flow: usize, arrival: &Arrival, meth: &Meth, now: Time) -> bool {
        self.latest == Some((flow, *arrival, now))
            && self.flows.get(flow).is_some_and(|state| {
                (state.window.next(), state.tag, state.arrival)
                    == (meth.fsn, meth.tag, Some(*arrival))
                    && state.window.is_in_order()
                    && state.freshness.is_same_train(meth, now)
            })
    }

    /// Records the FSNs of `count` packets that [continue](Self::continues) a train. `last` has the
    /// headers of the last, and the A bit if any of them does.
    pub(super) fn record_run(
        &mut self,
        flow: usize,
        arrival: &Arrival,
        last: &Data,
        count: u16,
        now: Time,
    ) {
        let state = &mut self.flows[flow];
        state.window.record_next(count - 1);
        state.unacked = state.unacked.saturating_add(count - 1);
        self.record(flow, arrival, last, Verdict::TAKEN, now);
    }

    /// Whether the ack of `flow` must be built before it takes a packet of `tag`. It has room for
    /// the CDMSN of one tag (8.5.5).
    pub(super) fn owes_other_tag(&self, flow: usize, tag: Tag) -> bool {
        self.flows[flow].owes_cdmsn && self.flows[flow].tag != tag
    }

    /// Whether the ack of `flow` must be built now, because it can count no more marks (8.5.1).
    pub(super) fn is_full_of_marks(&self, flow: usize) -> bool {
        self.flows[flow].marks == Ack::MAX_CNP
    }

    /// Notes a packet that is not needed. Most likely our ack was lost, so another is owed.
    pub(super) fn on_unneeded(&mut self, flow: usize, arrival: &Arrival, meth: &Meth) {
        self.flows[flow].note(arrival, meth);
        self.flows[flow].alone = true;
        self.owe_ack(flow);
    }

    /// Records the FSN of a packet that was delivered or refused, and owes an ack if one is due.
    #[inline]
    pub(super) fn record(
        &mut self,
        flow: usize,
        arrival: &Arrival,
        data: &Data,
        verdict: Verdict,
        now: Time,
    ) {
        let (state, meth) = (&mut self.flows[flow], &data.meth);
        state.note(arrival, meth);
        let was_in_order = state.window.is_in_order();
        state.window.record(meth.fsn, meth.una, verdict != Verdict::Refused);
        state.freshness.on_recorded(meth, state.window.next());
        state.unacked = state.unacked.saturating_add(1);
        state.owes_cdmsn |= verdict.ends_message() && !data.op.is_response();
        let routine = was_in_order && state.is_routine();
        match verdict {
            _ if state.marks == Ack::MAX_CNP => {}
            Verdict::TAKEN if routine && !meth.ack_request && state.unacked < MAX_UNACKED => {}
            Verdict::Delivered { expects_reply: true, .. } if routine && state.unacked == 1 => {
                if self.ack_delay.is_zero() || self.held.is_some() || self.owes_acks() {
                    self.owe_ack(flow);
                } else {
                    self.held = Some((flow, now + self.ack_delay));
                }
            }
            _ => self.owe_ack(flow),
        }
    }

    /// Makes the ack of `flow` due. That costs a system call in any case, so a held ack goes too.
    fn owe_ack(&mut self, flow: usize) {
        self.due.set(flow, true);
        if let Some((held, _)) = self.held.take() {
            self.due.set(held, true);
        }
    }

    pub(super) fn on_ack_delay(&mut self, now: Time) {
        if let Some((flow, _)) = self.held.filter(|(_, until)| *until <= now) {
            self.owe_ack(flow);
        }
    }

    pub(super) fn owes_acks(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn due(&self) -> Bits256 {
        self.due
    }

    /// The flow whose ack waits for a reply, and until when.
    pub(super) fn held(&self) -> Option<(usize, Time)> {
        self.held
    }

    /// Where the latest packet of `flow` came from, if its ack reports nothing unusual and so may
    /// share a train.
    pub(super) fn routine_arrival(&self, flow: usize) -> Option<Arrival> {
        self.flows[flow].arrival.filter(|_| self.flows[flow].is_routine())
    }

    /// The flow's part of its ack, and where its latest packet came from. It then owes nothing.
    #[inline]
    pub(super) fn take_ack(&mut self, flow: usize) -> Option<(Arrival, Ack)> {
        self.due.set(flow, false);
        self.held.take_if(|(held, _)| *held == flow);
        let state = &mut self.flows[flow];
        (state.unacked, state.alone, state.owes_cdmsn) = (0, false, false);
        let (cnp, tag, echo) = (std::mem::take(&mut state.marks), state.tag, state.echo);
        Some((state.arrival?, Ack { cnp, tag, echo, ..state.window.ack(self.backoff) }))
    }

    /// Where the latest packet of `flow` came from, and a header for the one that it expects next.
    pub(super) fn expected(&self, flow: usize) -> Option<(Arrival, Meth)> {
        let state = self.flows.get(flow)?;
        let meth = Meth { fsn: state.window.next(), timestamp: state.echo, ..Meth::default() };
        Some((state.arrival?, meth))
    }

    /// Where and when the latest packet came.
    pub(super) fn latest(&self) -> Option<(Arrival, Time)> {
        self.latest.map(|(_, arrival, at)| (arrival, at))
    }

    /// The best that is known of the peer's clock.
    pub(super) fn clock(&self) -> Freshness {
        self.latest.map_or(&self.first_freshness, |(flow, ..)| &self.flows[flow].freshness).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{AckStatus, DataOp};

    const DELAY: Duration = Duration::from_micros(2);
    const REQUEST: Verdict = Verdict::Delivered { whole: true, expects_reply: true };

    fn receiver() -> Receiver {
        Receiver::new(Fsn(0), Freshness::default(), DELAY, Backoff::MAX)
    }

    fn take(receiver: &mut Receiver, flow: usize, fsn: u16, verdict: Verdict) {
        let arrival = Arrival::new(0, ([10, 0, 0, 1], 50_000).into(), false);
        let data = Data { meth: Meth { fsn: Fsn(fsn), ..Meth::default() }, op: DataOp::Send };
        assert_eq!(receiver.screen(flow, &arrival, &data.meth, Time::ZERO), (Screening::New, true));
        receiver.record(flow, &arrival, &data, verdict, Time::ZERO);
    }

    #[test]
    fn packets_in_order_draw_an_ack_only_now_and_then() {
        let mut receiver = receiver();
        for fsn in 0..MAX_UNACKED {
            assert!(!receiver.owes_acks());
            take(&mut receiver, 0, fsn, Verdict::TAKEN);
        }
        assert!(receiver.owes_acks() && receiver.routine_arrival(0).is_some());
    }

    #[test]
    fn a_gap_draws_an_ack_that_shares_no_train() {
        let mut receiver = receiver();
        take(&mut receiver, 3, 1, Verdict::TAKEN);
        assert!(receiver.due().get(3) && receiver.routine_arrival(3).is_none());
        assert_eq!(receiver.take_ack(3).unwrap().1.status, AckStatus::OutOfOrder);
        assert!(!receiver.owes_acks());
    }

    #[test]
    fn only_a_lone_request_has_its_ack_held() {
        let mut receiver = receiver();
        take(&mut receiver, 0, 0, REQUEST);
        assert_eq!((receiver.held(), receiver.owes_acks()), (Some((0, Time::ZERO + DELAY)), false));
        take(&mut receiver, 1, 0, REQUEST);
        assert_eq!((receiver.held(), receiver.due().iter().count()), (None, 2));
    }
}
