//! One call that is under way: its execution on real links, and how long it has been kept waiting.

use std::sync::Arc;
use std::time::Duration;

use super::groups::{Group, GroupState};
use super::links::{Fate, Links};
use super::message::{Header, Key, Message, Part, Presence, Stamp};
use super::roll_call::RollCall;
use super::task::{CallId, Envelope};
use crate::memory::{Lent, Loans, Ticket};
use crate::plan::{self, Action, Exchange, Execution, Ledger, Plan};
use crate::{Cause, Fault};

/// How often the ranks that keep a call waiting are probed.
const PROBE_PERIOD: Duration = Duration::from_millis(500);

/// How long a call has gone without progress. It counts ticks and not real time, so that no peer is
/// blamed for a pause of our own process.
#[derive(Debug)]
pub(super) struct Clock {
    pub timeout: Duration,
    /// None if there was progress since the last tick.
    waited: Option<Duration>,
}

impl Clock {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, waited: None }
    }

    /// Says whether it is time to probe.
    pub(super) fn tick(&mut self, passed: Duration) -> bool {
        let periods = |waited: Option<Duration>| {
            waited.unwrap_or_default().as_millis() / PROBE_PERIOD.as_millis()
        };
        let before = periods(self.waited);
        self.waited = Some(self.waited.map_or(Duration::ZERO, |waited| waited + passed));
        periods(self.waited) > before
    }

    pub(super) fn is_up(&self) -> bool {
        self.waited.is_some_and(|waited| waited >= self.timeout)
    }
}

/// What calls share.
#[derive(Debug)]
pub(super) struct Io {
    pub links: Links,
    pub loans: Loans,
    /// The ledger of the last call to end, so that calls which follow each other allocate nothing.
    ledger: Ledger,
}

impl Io {
    pub(super) fn new(links: Links, loans: Loans) -> Self {
        Self { links, loans, ledger: Ledger::default() }
    }
}

/// What names a call, to its caller and to the other ranks.
#[derive(Debug)]
pub(super) struct Identity {
    pub id: CallId,
    pub group: Arc<Group>,
    pub key: Key,
    pub stamp: Stamp,
}

/// All that a call's messages are made from.
#[derive(Debug)]
struct Sender {
    identity: Identity,
    plan: Arc<Plan>,
    ticket: Ticket,
    /// The first ticket that each peer has given us. It is empty until one has.
    invitations: Vec<Ticket>,
}

struct Wire<'a>(&'a Sender, &'a mut Io);

impl Sender {
    fn member(&self, peer: usize) -> usize {
        self.identity.group.members[self.plan.peers()[peer].rank]
    }

    fn message(&self, peer: usize, part: Part) -> Message {
        let Identity { key, stamp, .. } = self.identity;
        Message::Call(Header { key, stamp, volume: self.plan.peers()[peer].volume }, part)
    }

    /// What a step sends, and whether its type is wider than the call's.
    fn source(&self, step: usize) -> (plan::Span, bool) {
        let Action::Send { from, .. } = self.plan.steps[step].action else {
            unreachable!("only a send has a message to send");
        };
        (from, self.plan.type_of(from.buffer) != self.plan.call.data_type)
    }
}

impl Exchange for Wire<'_> {
    fn invite(&mut self, peer: usize) {
        let Self(call, io) = self;
        let invitation = Part::Invite(Loans::invitation(call.ticket, &call.plan, peer));
        io.links.send(call.member(peer), &call.message(peer, invitation));
    }

    fn ask(&mut self, peer: usize) {
        self.1.links.send(self.0.member(peer), &self.0.message(peer, Part::Ask));
    }

    fn send_copy(&mut self, plan::Message { step, peer, index, bytes }: plan::Message) -> bool {
        let Self(call, io) = self;
        let has_room = io.links.charge(call.member(peer), bytes);
        if has_room {
            let (span, wide) = call.source(step);
            let mut message = call.message(peer, Part::Data { index, wide }).encode(bytes);
            io.loans.copy_out(call.ticket, span, |run| message.extend_from_slice(run));
            io.links.send_copy(call.member(peer), message);
        }
        has_room
    }

    fn write(&mut self, plan::Message { step, peer, index, bytes }: plan::Message) {
        let Self(call, io) = self;
        let (ours, bytes) = io.loans.lend_out(call.ticket, step, bytes);
        let theirs = call.invitations[peer].wrapping_add(index as Ticket);
        if !io.links.write(call.member(peer), (ours, bytes), theirs, call.source(step).1) {
            // The link has failed. The call fails too once the cause is known.
            io.loans.on_sent(ours);
        }
    }

    fn open(&mut self, step: usize) {
        self.1.loans.open(self.0.ticket, step);
    }

    fn apply(&mut self, step: usize) {
        self.1.loans.apply(self.0.ticket, step);
    }
}

#[derive(Debug)]
pub(super) struct Running {
    sender: Sender,
    execution: Execution,
    clock: Clock,
    roll_call: Option<RollCall>,
    fault: Option<Fault>,
}

impl Running {
    /// Nothing but invitations is sent before the first [`advance`](Self::advance).
    pub(super) fn start(
        identity: Identity,
        plan: Arc<Plan>,
        lent: Lent,
        timeout: Duration,
        io: &mut Io,
    ) -> Self {
        plan.peers().iter().for_each(|peer| io.links.connect(identity.group.members[peer.rank]));
        let ticket = io.loans.begin(Arc::clone(&plan), lent);
        let sender = Sender { identity, plan: Arc::clone(&plan), ticket, invitations: Vec::new() };
        let execution =
            Execution::start_with(std::mem::take(&mut io.ledger), plan, &mut Wire(&sender, io));
        Self { sender, execution, clock: Clock::new(timeout), roll_call: None, fault: None }
    }

    /// Gives the memory back to the caller, whether or not the call is done.
    pub(super) fn end(self, io: &mut Io) -> Identity {
        io.loans.end(self.sender.ticket);
        io.ledger = self.execution.into_ledger();
        self.sender.identity
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.sender.identity
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.sender.ticket
    }

    /// Takes the steps that it can, and gives its outcome if it has one.
    pub(super) fn advance(&mut self, io: &mut Io) -> Option<Result<Envelope, Fault>> {
        if let Some(fault) = self.fault.take() {
            return Some(Err(fault));
        }
        self.execution.advance(&mut Wire(&self.sender, io));
        let source = self.sender.plan.peers().first().map_or(0, |peer| peer.rank);
        self.execution.is_done().then_some(Ok(Envelope { source, len: self.sender.plan.call.len }))
    }

    pub(super) fn fail(&mut self, fault: Fault) {
        self.fault = Some(fault);
    }

    fn progress(&mut self) {
        self.clock.waited = None;
        self.roll_call.take_if(|roll_call| !roll_call.has_dissent());
    }

    pub(super) fn on_written(&mut self, step: usize) {
        self.execution.on_arrived(step);
        self.progress();
    }

    pub(super) fn on_delivered(&mut self, step: usize) {
        self.execution.on_delivered(step);
        self.progress();
    }

    pub(super) fn on_message(
        &mut self,
        member: usize,
        header: Header,
        part: Part,
        elements: &[u8],
        io: &mut Io,
    ) {
        let Sender { identity: Identity { group, stamp, .. }, plan, ticket, .. } = &self.sender;
        let Some(rank) = group.rank_of(member) else { return };
        if !header.stamp.agrees(*stamp) {
            return self.call_roll(Some((rank, header.stamp)), &mut io.links);
        }
        let [received, sent] = header.volume;
        let Some(peer) =
            plan.peer_of(rank).filter(|&at| plan.peers()[at].volume == [sent, received])
        else {
            let witness = rank.min(group.rank);
            self.fault = Some(Fault::new(rank.max(group.rank), Cause::Counts { witness }));
            return;
        };
        match part {
            Part::Data { index, wide } => match plan.peers()[peer].receives.get(index) {
                Some(&step) if io.loans.copy_in(*ticket, step, wide, elements) => {
                    self.on_written(step)
                }
                _ => io.links.fail(member, false),
            },
            Part::Ask => self.execution.on_asked(peer, &mut Wire(&self.sender, io)),
            Part::Invite(theirs) => {
                self.sender.invitations.resize(self.sender.plan.peers().len(), 0);
                self.sender.invitations[peer] = theirs;
                self.execution.on_invited(peer);
            }
        }
    }

    /// Begins a roll call if none is under way, and records the `dissent` of a rank that is in a
    /// different call, if there is one.
    fn call_roll(&mut self, dissent: Option<(usize, Stamp)>, links: &mut Links) {
        let Identity { ref group, stamp, .. } = self.sender.identity;
        let new = || RollCall::new(group.rank, group.members.len(), stamp);
        let roll_call = self.roll_call.get_or_insert_with(new);
        dissent.into_iter().for_each(|(rank, stamp)| roll_call.record(rank, Presence::In(stamp)));
        self.hold_roll_call(Duration::ZERO, links);
    }

    pub(super) fn on_answer(&mut self, member: usize, presence: Presence, links: &mut Links) {
        if let Some((roll_call, rank)) =
            self.roll_call.as_mut().zip(self.sender.identity.group.rank_of(member))
        {
            roll_call.record(rank, presence);
            self.hold_roll_call(Duration::ZERO, links);
        }
    }

    fn hold_roll_call(&mut self, passed: Duration, links: &mut Links) {
        let (awaited, Identity { group, key, .. }) = (self.awaited(), &self.sender.identity);
        let Some(roll_call) = &mut self.roll_call else { return };
        for rank in roll_call.tick(passed) {
            links.directory.send(group.members[rank], &Message::Who(*key));
        }
        self.fault = self.fault.take().or_else(|| roll_call.verdict(awaited, self.clock.timeout));
    }

    /// A rank that the call waits for.
    fn awaited(&self) -> usize {
        let peers = self.sender.plan.peers();
        let peer = (0..peers.len()).find(|&peer| self.execution.awaits(peer));
        peer.map_or(self.sender.identity.group.rank, |peer| peers[peer].rank)
    }

    pub(super) fn tick(&mut self, passed: Duration, io: &mut Io) {
        if self.clock.tick(passed) {
            for peer in 0..self.sender.plan.peers().len() {
                if self.execution.awaits(peer) {
                    // If the rank is in a different call, it may have nothing to send us that would
                    // show it. Our request shows it the mismatch.
                    self.execution.ask(peer, &mut Wire(&self.sender, io));
                    io.links.probe(self.sender.member(peer));
                }
            }
        }
        match (self.clock.is_up(), self.sender.identity.key.sender) {
            (true, Some(_)) => {
                self.fault = Some(Fault::new(self.awaited(), Cause::Late(self.clock.timeout)))
            }
            (true, None) if self.roll_call.is_none() => self.call_roll(None, &mut io.links),
            _ => self.hold_roll_call(passed, &mut io.links),
        }
    }

    /// Fails the call if it still needs a rank that has gone. A rank that has done its part is not
    /// missed.
    pub(super) fn review(&mut self, state: &GroupState, links: &Links) {
        let group = &self.sender.identity.group;
        let blame = |(peer, rank): (usize, usize)| {
            let left = state.has_left(group.members[rank]).then_some(&Fate::Closed);
            let fate = links.fate(group.members[rank]).or(left)?;
            let needs = if *fate == Fate::Closed { Execution::expects } else { Execution::awaits };
            needs(&self.execution, peer).then(|| group.blame(rank, fate))
        };
        let mut peers = self.sender.plan.peers().iter().map(|peer| peer.rank).enumerate();
        self.fault = self.fault.take().or_else(|| peers.find_map(blame));
    }
}
