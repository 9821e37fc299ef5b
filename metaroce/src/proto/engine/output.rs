//! What is sent next: notices, then acks, then each queue pair's data in turn (7.2).

use super::Engine;
use crate::proto::{Outlet, Payload, Time};

/// How many trains of notices or acks may go in a row while acks or data wait. A peer can provoke
/// answers as fast as we can send them, so strict priority would let it stop all other traffic.
const MAX_OVERTAKES: u32 = 32;
/// How many other queue pairs are asked to join a train of acks. Asking is far cheaper than a
/// system call, but wasted on those that have another peer.
const ACK_SHARERS: usize = 16;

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

    /// Sends one train of acks, and says whether any was owed.
    fn send_acks(&mut self, out: &mut impl Outlet) -> bool {
        let (qps, host) = (&mut self.qps, &mut self.host);
        while let Some(num) = host.agenda.next_to_ack() {
            let Some(mut train) = qps.get_mut(num).and_then(|qp| qp.start_acks(host, true, out))
            else {
                continue;
            };
            for place in 0..ACK_SHARERS {
                let next = host.agenda.waiting_to_ack(place).filter(|_| train.has_room());
                let Some(num) = next else { break };
                if let Some(qp) = qps.get_mut(num) {
                    qp.add_acks(host, &mut train, out);
                }
            }
            train.send(out);
            return true;
        }
        false
    }

    fn send_data(&mut self, out: &mut impl Outlet, out_of_turn: bool) -> bool {
        while let Some(num) = self.host.agenda.next_to_send() {
            let host = &mut self.host;
            // Even if data goes ahead of acks, the ack of a request must precede its reply.
            if out_of_turn
                && let Some(qp) = self.qps.get_mut(num)
                && let Some(acks) = qp.start_acks(host, false, out)
            {
                acks.send(out);
            }
            let sent = match self.qps.get_mut(num) {
                Some(qp) => qp.transmit(host, &mut self.turn, out),
                None => (self.qps.ud_mut(num))
                    .is_some_and(|qp| qp.transmit(host, &mut self.endpoint.counters, out)),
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
