//! The transmit windows of a queue pair, and which of them have something to do.

use crate::proto::Tally;
use crate::proto::flow::TxWindow;
use crate::proto::message::Frame;
use crate::wire::{Bits256, Fsn};

/// How many turns in a row a flow gets while one packet is sent at a time. Spreading those gains
/// nothing, and each flow's socket and state would have left the cache by its next turn.
const LONE_TURNS: u8 = 16;

#[derive(Debug)]
struct Flow {
    window: TxWindow<Frame>,
    /// Its part of the total in flight.
    counted: u16,
    tally: Tally,
}

#[derive(Debug, Default)]
pub(super) struct Flows {
    /// The flows that were ever used, and all below them.
    flows: Vec<Flow>,
    first_fsn: Fsn,
    /// Whether the queue pair was connected to the same peer before a reset.
    reused: bool,
    /// Supersets of the flows that can take new data, and of those that can retransmit. A flow
    /// leaves when it is found unable, so finding the next costs no scan.
    open: Bits256,
    repairing: Bits256,
    /// The flows that have unsettled packets.
    busy: Bits256,
    in_flight: u32,
    /// The flows that have changed since this was last asked.
    touched: Bits256,
    /// The flow that had the last turn, and how many it has had in a row.
    turn: usize,
    streak: u8,
}

impl Flows {
    pub(super) fn new(first_fsn: Fsn, reused: bool) -> Self {
        Self { first_fsn, reused, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.flows.len()
    }

    /// Creates the flows up to `flow` that do not exist yet.
    pub(super) fn open_through(&mut self, flow: usize) {
        while self.flows.len() <= flow {
            let window = TxWindow::new(self.first_fsn, self.reused);
            self.flows.push(Flow { window, counted: 0, tally: Tally::default() });
        }
    }

    pub(super) fn window(&self, flow: usize) -> &TxWindow<Frame> {
        &self.flows[flow].window
    }

    /// The window, for a change that is followed by a [`touch`](Self::touch).
    pub(super) fn window_mut(&mut self, flow: usize) -> &mut TxWindow<Frame> {
        &mut self.flows[flow].window
    }

    pub(super) fn tally(&self, flow: usize) -> Tally {
        self.flows[flow].tally
    }

    pub(super) fn count(&mut self, flow: usize, more: Tally) {
        self.flows[flow].tally = self.flows[flow].tally + more;
    }

    /// Takes note of a change to `flow`, which is then looked at again.
    pub(super) fn touch(&mut self, flow: usize) {
        let Flow { window, counted, .. } = &mut self.flows[flow];
        self.in_flight -= u32::from(std::mem::replace(counted, window.in_flight()));
        self.in_flight += u32::from(*counted);
        self.open.set(flow, true);
        self.touched.set(flow, true);
        self.repairing.set(flow, window.has_lost());
        self.busy.set(flow, !window.is_empty());
    }

    /// Like [`touch`](Self::touch), for all flows, including those below `limit` that do not exist
    /// yet.
    pub(super) fn touch_all(&mut self, limit: usize) {
        self.open = (0..limit).collect();
        (0..self.flows.len()).for_each(|flow| self.touch(flow));
    }

    /// A flow that has changed since it was last returned.
    pub(super) fn next_touched(&mut self) -> Option<usize> {
        self.touched.take_first()
    }

    /// These flows are to be offered again.
    pub(super) fn reopen(&mut self, grown: Bits256) {
        self.open = self.open | grown;
    }

    /// The next flow in turn that may be able to take new data. It is not offered again until it is
    /// touched or reopened. `lone` says that a software profile has just one packet to send.
    pub(super) fn next_open(&mut self, lone: bool) -> Option<usize> {
        let stays = lone && self.in_flight == 0 && (1..LONE_TURNS).contains(&self.streak);
        let flow = self
            .open
            .first_from(self.turn + usize::from(!stays))
            .or_else(|| self.open.first_from(0))?;
        self.open.set(flow, false);
        Some(flow)
    }

    pub(super) fn give_turn(&mut self, flow: usize) {
        self.streak = if flow == self.turn { self.streak.saturating_add(1) } else { 1 };
        self.turn = flow;
    }

    /// The lowest flow that may be able to retransmit. It is not offered again until it is touched
    /// or deferred.
    pub(super) fn next_repairing(&mut self) -> Option<usize> {
        self.repairing.take_first()
    }

    /// These flows are to be offered again, when their paths have room.
    pub(super) fn defer_repairs(&mut self, flows: Bits256) {
        self.repairing = self.repairing | flows;
    }

    pub(super) fn any_repairing(&self) -> bool {
        !self.repairing.is_empty()
    }

    pub(super) fn busy(&self) -> Bits256 {
        self.busy
    }

    /// The packets in the network over all flows.
    pub(super) fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Gives up the frames that `give_up` picks, by flow and frame.
    pub(super) fn abandon(&mut self, mut give_up: impl FnMut(usize, Frame) -> bool) {
        for flow in self.busy.iter() {
            self.flows[flow].window.abandon(|frame| give_up(flow, frame));
            self.touch(flow);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Time;
    use crate::proto::message::{Room, Stream};
    use crate::wire::{Posn, Tag};

    const FRAME: Frame = Frame {
        tag: Tag(0),
        stream: Stream::Request,
        serial: 0,
        posn: Posn(0),
        room: Room::Unknown,
    };

    #[test]
    fn open_flows_are_offered_once_starting_after_the_last_turn() {
        let mut flows = Flows::default();
        flows.touch_all(4);
        flows.give_turn(1);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| flows.next_open(false))), [2, 3, 0, 1]);
    }

    #[test]
    fn lone_packets_stay_on_a_flow_for_a_while() {
        let mut flows = Flows::default();
        for turn in 0..4 * usize::from(LONE_TURNS) {
            flows.touch_all(3);
            let flow = flows.next_open(true).unwrap();
            flows.give_turn(flow);
            assert_eq!(flow, (1 + turn / usize::from(LONE_TURNS)) % 3);
        }
    }

    #[test]
    fn the_sets_follow_the_windows() {
        let mut flows = Flows::default();
        flows.open_through(2);
        for flow in [0, 2, 2] {
            flows.window_mut(flow).push([FRAME].into_iter(), Time::ZERO);
            flows.touch(flow);
        }
        flows.window_mut(2).probe();
        flows.touch(2);
        assert_eq!(
            (flows.in_flight(), flows.next_repairing(), flows.next_repairing()),
            (2, Some(2), None)
        );
        flows.abandon(|flow, _| flow == 2);
        assert_eq!((flows.in_flight(), Vec::from_iter(flows.busy().iter())), (1, vec![0]));
    }
}
