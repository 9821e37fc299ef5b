//! What is sent next: notices, then acks, then each queue pair's data in turn (7.2).

use super::Engine;
use crate::proto::{Outlet, Payload, Time};

/// How many trains of notices or acks may go in a row while acks or data wait. A peer can provoke
/// answers as fast as we can send them, so strict priority would let it stop all other traffic.
const MAX_OVERTAKES: u32 = 32;

impl Engine {
    /// Gives `out` the next trains of one flow, perhaps with acks ahead of them, and says
    /// whether there may be more. The packets are stamped with `now`, so they should leave at once.
    pub fn poll_transmit(&mut self, now: Time, out: &mut impl Outlet) -> bool {
        self.advance(now);
        if self.overtakes >= MAX_OVERTAKES && !self.host.notices.has_acks() {
            self.overtakes = 0;
            if self.send_acks(out) | self.send_data(out, true) {
                return true;
            }
        }
        let overtook = if let Some(notice) = self.host.notices.pop() {
            out.push(&notice.header, Payload::slice(&notice.payload));
            out.send(&notice.route);
            self.host.agenda.has_acks() || self.host.agenda.has_data()
        } else if self.send_acks(out) {
            self.host.agenda.has_data()
        } else {
            self.overtakes = 0;
            return self.send_data(out, false);
        };
        self.overtakes = if overtook { self.overtakes.saturating_add(1) } else { 0 };
        true
    }

    fn send_acks(&mut self, out: &mut impl Outlet) -> bool {
        while let Some(num) = self.host.agenda.next_to_ack() {
            if self.qps.get_mut(&num).is_some_and(|qp| qp.send_acks(&mut self.host, true, out)) {
                return true;
            }
        }
        false
    }

    fn send_data(&mut self, out: &mut impl Outlet, out_of_turn: bool) -> bool {
        while let Some(num) = self.host.agenda.next_to_send() {
            let host = &mut self.host;
            if out_of_turn && let Some(qp) = self.qps.get_mut(&num) {
                // Data is going ahead of acks, but the ack of a request must still precede its
                // reply.
                qp.send_acks(host, false, out);
            }
            let sent = match self.qps.get_mut(&num) {
                Some(qp) => qp.transmit(host, &mut self.turn, out),
                None => self
                    .ud_qps
                    .get_mut(&num)
                    .is_some_and(|qp| qp.transmit(host, &mut self.counters, out)),
            };
            self.settle();
            if sent {
                return true;
            }
        }
        false
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) may have something.
    pub fn wants_transmit(&self) -> bool {
        !self.host.notices.is_empty() || self.host.agenda.has_acks() || self.host.agenda.has_data()
    }
}
