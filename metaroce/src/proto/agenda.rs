//! Which queue pair the device serves next, and when.

use std::collections::VecDeque;

use super::Time;
use super::time::earliest;
use super::timers::Timers;
use crate::wire::QpNum;

/// What one queue pair asks of another that has the same peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// The queue pair that is called may send again, or is now first in line to.
    Send,
    /// It is the called queue pair's turn to send a keepalive echo.
    Ask,
    /// The peer device seems silent. The called queue pair is the one that it answered last, and is
    /// to send an echo to check.
    Witness,
    /// The whole peer device has stopped answering, so an idle queue pair should fail too.
    GiveUp,
}

/// What a queue pair needs from the device, as things stand after an event.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Needs {
    pub timer: Option<Time>,
    pub acks: bool,
    /// The deadline of an ack that is held back in the hope of travelling with a reply.
    pub held_ack: Option<Time>,
    pub data: bool,
}

/// Records which entries a queue pair has in the agenda, so that it is never entered twice.
#[derive(Debug, Default)]
pub(crate) struct Ticket(Needs);

impl Ticket {
    pub(crate) fn timer_fired(&mut self) {
        self.0.timer = None;
    }

    pub(crate) fn acks_served(&mut self) {
        self.0.acks = false;
    }

    pub(crate) fn data_served(&mut self) {
        self.0.data = false;
    }
}

#[derive(Debug, Default)]
pub(crate) struct Agenda {
    /// One entry for each queue pair. It may be early but is never late, so the many packets that
    /// only put a deadline off do not touch it.
    timers: Timers,
    acking: VecDeque<QpNum>,
    /// The deadlines of held acks. They are microseconds away and the ack mostly leaves sooner, so
    /// a plain queue is cheaper than `timers`.
    holding: VecDeque<(Time, QpNum)>,
    /// The queue pairs that may be able to send data, in turn (7.2).
    sending: VecDeque<QpNum>,
    /// How many turns in a row the queue pair at the front of `sending` has had.
    streak: u16,
    calls: VecDeque<(QpNum, Call)>,
}

impl Agenda {
    /// Enters whatever `qp` needs and has no entry for yet.
    #[inline(always)]
    pub(crate) fn update(&mut self, qp: QpNum, Ticket(has): &mut Ticket, needs: Needs) {
        if let Some(at) = needs.timer.filter(|&at| has.timer.is_none_or(|armed| at < armed)) {
            has.timer = Some(at);
            self.timers.set(qp, at);
        }
        if needs.acks && !std::mem::replace(&mut has.acks, true) {
            self.acking.push_back(qp);
        }
        if std::mem::replace(&mut has.held_ack, needs.held_ack) != needs.held_ack {
            self.holding.pop_back_if(|(_, holder)| *holder == qp);
            if let Some(until) = needs.held_ack {
                self.holding.push_back((until, qp));
            }
        }
        if needs.data && !std::mem::replace(&mut has.data, true) {
            self.sending.push_back(qp);
        }
    }

    /// Drops the timer of a queue pair that is gone. Its other entries soon come up, to no effect.
    pub(crate) fn forget(&mut self, qp: QpNum) {
        self.timers.remove(qp);
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        earliest(self.holding.front().map(|it| it.0), self.timers.first().map(|it| it.0))
    }

    pub(crate) fn timer_count(&self) -> usize {
        self.timers.len()
    }

    pub(crate) fn next_timer(&mut self, now: Time) -> Option<QpNum> {
        let (_, qp) = self.timers.first().filter(|(at, _)| *at <= now)?;
        self.timers.remove(qp);
        Some(qp)
    }

    pub(crate) fn next_held_ack(&mut self, now: Time) -> Option<QpNum> {
        self.holding.pop_front_if(|(until, _)| *until <= now).map(|(_, qp)| qp)
    }

    pub(crate) fn has_acks(&self) -> bool {
        !self.acking.is_empty()
    }

    pub(crate) fn next_to_ack(&mut self) -> Option<QpNum> {
        self.acking.pop_front()
    }

    /// The queue pair that has this `place` in the line for sending acks. It stays there.
    pub(crate) fn waiting_to_ack(&self, place: usize) -> Option<QpNum> {
        self.acking.get(place).copied()
    }

    pub(crate) fn has_data(&self) -> bool {
        !self.sending.is_empty()
    }

    pub(crate) fn next_to_send(&mut self) -> Option<QpNum> {
        self.sending.pop_front()
    }

    /// Ends the turn of `qp`. If it has more to send it stays at the front, for up to `most` turns
    /// in a row.
    pub(crate) fn end_turn(&mut self, qp: QpNum, most: u16) {
        let streak = std::mem::take(&mut self.streak) + 1;
        if streak < most && self.sending.back() == Some(&qp) {
            self.sending.rotate_right(1);
            self.streak = streak;
        }
    }

    pub(crate) fn call(&mut self, qps: impl IntoIterator<Item = QpNum>, call: Call) {
        qps.into_iter().for_each(|qp| self.calls.push_back((qp, call)));
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(crate) fn next_call(&mut self) -> Option<(QpNum, Call)> {
        self.calls.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_only_moves_forward_until_it_fires() {
        let (mut agenda, mut ticket, at) = (Agenda::default(), Ticket::default(), Time::from_nanos);
        for nanos in [50, 20, 90] {
            agenda.update(
                QpNum(1),
                &mut ticket,
                Needs { timer: Some(at(nanos)), ..Needs::default() },
            );
        }
        assert_eq!((agenda.next_deadline(), agenda.next_timer(at(19))), (Some(at(20)), None));
        assert_eq!((agenda.next_timer(at(20)), agenda.next_deadline()), (Some(QpNum(1)), None));
    }

    #[test]
    fn senders_take_their_streaks_in_turn_and_are_never_in_line_twice() {
        let (mut agenda, mut tickets) = (Agenda::default(), <[Ticket; 2]>::default());
        let data = Needs { data: true, ..Needs::default() };
        for qp in [0, 1, 0] {
            agenda.update(QpNum(qp), &mut tickets[qp as usize], data);
        }
        let turns = [(); 6].map(|()| {
            let qp = agenda.next_to_send().unwrap();
            tickets[qp.0 as usize].data_served();
            agenda.update(qp, &mut tickets[qp.0 as usize], data);
            agenda.end_turn(qp, 2);
            qp.0
        });
        assert_eq!(turns, [0, 0, 1, 1, 0, 0]);
    }

    #[test]
    fn an_ack_that_left_with_its_reply_leaves_no_deadline() {
        let (mut agenda, mut ticket) = (Agenda::default(), Ticket::default());
        for held_ack in [Some(Time::from_nanos(5)), None] {
            agenda.update(QpNum(1), &mut ticket, Needs { held_ack, ..Needs::default() });
            assert_eq!(agenda.next_deadline(), held_ack);
        }
    }
}
