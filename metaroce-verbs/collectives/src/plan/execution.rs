//! Carries out a plan: takes each step as soon as those before it and its peer allow.
//!
//! A small message is copied and sent at once. A large one is written straight into the memory of
//! its receiver, who therefore *invites* the sender, once, when it starts the call.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::{Action, Plan};
use crate::schedule::Collective;

/// One message that is about to leave.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The step that sends it.
    pub step: usize,
    /// Its receiver, as a place in [`Plan::peers`].
    pub peer: usize,
    /// Its number among this call's messages to that peer.
    pub index: usize,
    /// Its size.
    pub bytes: usize,
}

/// What an [`Execution`] needs done. A `peer` is a place in [`Plan::peers`].
pub trait Exchange {
    /// Tells `peer` that it may write to us.
    fn invite(&mut self, peer: usize);
    /// Asks `peer` for an invitation.
    fn ask(&mut self, peer: usize);
    /// Sends a copy of a small message, unless the peer has no room for it.
    fn send_copy(&mut self, message: Message) -> bool;
    /// Writes a message to a peer that has invited us. [`Execution::on_delivered`] must follow.
    fn write(&mut self, message: Message);
    /// From now on, the message of this step may land in its place.
    fn open(&mut self, step: usize);
    /// Does a step that has no message, or what is left to do with one that has arrived.
    fn apply(&mut self, step: usize);
}

#[derive(Clone, Copy, Debug)]
struct StepState {
    waits: u32,
    arrived: bool,
}

#[derive(Debug, Default)]
struct PeerState {
    /// Whether we may write to it, and whether we have asked for that.
    writable: bool,
    asked: bool,
    invited: bool,
    /// The messages that have yet to come from it or to leave for it.
    expected: usize,
    unacknowledged: usize,
}

/// What an [`Execution`] keeps track of. The next one can use its memory again.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    steps: Vec<StepState>,
    peers: Vec<PeerState>,
    /// The steps that can be taken: sends, and all others.
    sends: BinaryHeap<Reverse<usize>>,
    local: BinaryHeap<Reverse<usize>>,
}

/// One call on one rank. Tell it what has happened, and then let it [`advance`](Self::advance).
#[derive(Debug)]
pub struct Execution {
    plan: Arc<Plan>,
    ledger: Ledger,
    in_flight: usize,
    unfinished: usize,
}

impl Execution {
    /// Invites the peers that need it. Nothing else is sent before the first `advance`.
    pub fn start(plan: Arc<Plan>, exchange: &mut impl Exchange) -> Self {
        Self::start_with(Ledger::default(), plan, exchange)
    }

    pub(crate) fn start_with(
        mut ledger: Ledger,
        plan: Arc<Plan>,
        exchange: &mut impl Exchange,
    ) -> Self {
        let steps = plan.steps.iter().map(|step| StepState { waits: step.waits, arrived: false });
        let peers = plan.peers.iter().map(|peer| PeerState {
            expected: peer.sends + peer.receives.len(),
            ..PeerState::default()
        });
        ledger.steps.extend(steps);
        ledger.peers.extend(peers);
        let mut this =
            Self { ledger, in_flight: 0, unfinished: plan.steps.len(), plan: Arc::clone(&plan) };
        for (index, step) in plan.steps.iter().enumerate() {
            if step.waits == 0 {
                this.release(index, exchange);
            }
            if let Action::Receive { peer, to, .. } = step.action
                && !plan.is_eager(to)
            {
                this.on_asked(peer, exchange);
            }
        }
        this
    }

    /// Its ledger, wiped.
    pub(crate) fn into_ledger(mut self) -> Ledger {
        let Ledger { steps, peers, sends, local } = &mut self.ledger;
        steps.clear();
        peers.clear();
        sends.clear();
        local.clear();
        self.ledger
    }

    /// What it carries out.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Whether this rank has its result, and its memory is free again.
    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    /// Whether a message has yet to come from `peer`, or to leave for it.
    pub(crate) fn expects(&self, peer: usize) -> bool {
        self.ledger.peers[peer].expected > 0
    }

    /// Whether it [expects](Self::expects) anything of `peer`, or `peer` has yet to acknowledge a
    /// write.
    pub(crate) fn awaits(&self, peer: usize) -> bool {
        self.expects(peer) || self.ledger.peers[peer].unacknowledged > 0
    }

    /// `peer` wants an invitation.
    pub fn on_asked(&mut self, peer: usize, exchange: &mut impl Exchange) {
        if !std::mem::replace(&mut self.ledger.peers[peer].invited, true) {
            exchange.invite(peer);
        }
    }

    /// `peer` has invited us.
    pub fn on_invited(&mut self, peer: usize) {
        self.ledger.peers[peer].writable = true;
    }

    /// All of the message for this step is here.
    pub fn on_arrived(&mut self, step: usize) {
        if let Action::Receive { peer, .. } = self.plan.steps[step].action
            && !std::mem::replace(&mut self.ledger.steps[step].arrived, true)
        {
            self.ledger.peers[peer].expected -= 1;
            self.ledger.local.extend((self.ledger.steps[step].waits == 0).then_some(Reverse(step)));
        }
    }

    /// The peer has all that this step wrote.
    pub fn on_delivered(&mut self, step: usize) {
        if let Action::Send { peer, from, .. } = self.plan.steps[step].action {
            self.ledger.peers[peer].unacknowledged -= 1;
            self.in_flight -= self.plan.bytes(from);
            self.ledger.local.push(Reverse(step));
        }
    }

    /// Takes every step that can be taken.
    pub fn advance(&mut self, exchange: &mut impl Exchange) {
        loop {
            // Sends go first, so that the network works while we copy. They go in the plan's order.
            // If they went in the order of the invitations, all ranks would send to the same one at
            // once.
            while self.in_flight < self.plan.window.max(1)
                && let Some(Reverse(step)) = self.ledger.sends.pop()
            {
                if !self.send(step, exchange) {
                    self.ledger.sends.push(Reverse(step));
                    break;
                }
            }
            let Some(Reverse(step)) = self.ledger.local.pop() else { return };
            if !matches!(self.plan.steps[step].action, Action::Send { .. }) {
                exchange.apply(step);
            }
            self.finish(step, exchange);
        }
    }

    /// Asks `peer` for an invitation, which also shows it what call we are in.
    pub(crate) fn ask(&mut self, peer: usize, exchange: &mut impl Exchange) {
        if !std::mem::replace(&mut self.ledger.peers[peer].asked, true) {
            exchange.ask(peer);
        }
    }

    /// Sends the message of `step`. Returns false if it must wait for an invitation.
    fn send(&mut self, step: usize, exchange: &mut impl Exchange) -> bool {
        let Action::Send { peer, index, from } = self.plan.steps[step].action else { return true };
        let message = Message { step, peer, index, bytes: self.plan.bytes(from) };
        let (is_eager, state) = (self.plan.is_eager(from), &mut self.ledger.peers[peer]);
        if is_eager && exchange.send_copy(message) {
            state.expected -= 1;
            self.finish(step, exchange);
        } else if state.writable {
            state.expected -= 1;
            state.unacknowledged += 1;
            self.in_flight += message.bytes;
            exchange.write(message);
        } else {
            // Ask only where the peer cannot tell from its own plan that we need an invitation.
            if is_eager || matches!(self.plan.call.collective, Collective::Send { .. }) {
                self.ask(peer, exchange);
            }
            return false;
        }
        true
    }

    fn finish(&mut self, step: usize, exchange: &mut impl Exchange) {
        self.unfinished -= 1;
        for nth in 0..self.plan.steps[step].followers.len() {
            let follower = self.plan.steps[step].followers[nth] as usize;
            self.ledger.steps[follower].waits -= 1;
            if self.ledger.steps[follower].waits == 0 {
                self.release(follower, exchange);
            }
        }
    }

    /// No earlier step holds this one up any longer.
    fn release(&mut self, step: usize, exchange: &mut impl Exchange) {
        match self.plan.steps[step].action {
            Action::Send { .. } => self.ledger.sends.push(Reverse(step)),
            Action::Receive { .. } if !self.ledger.steps[step].arrived => exchange.open(step),
            _ => self.ledger.local.push(Reverse(step)),
        }
    }
}
