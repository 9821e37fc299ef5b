//! All the calls of one rank: passes each event to the call that it is for, and ends calls.

use std::sync::Arc;
use std::time::Duration;

use metaroce_verbs::Wc;
use rustc_hash::FxHashMap;

use super::groups::{Group, Groups};
use super::links::{Event, Fate};
use super::mailbox::{Early, Mailbox, Posted};
use super::message::{GroupId, Header, Key, Message, Part, Presence, Stamp};
use super::outcomes::Outcomes;
use super::running::{Clock, Identity, Io, Running};
use super::task::{CallId, Envelope, MAX_CALLS, Task};
use crate::memory::{Lent, Ticket};
use crate::plan::{Counts, Plan, Spec};
use crate::schedule::Collective;
use crate::{Call, Cause, Error, Fault, Result};

#[derive(Debug)]
pub(super) struct Dispatch {
    /// Our rank in the job.
    rank: usize,
    pub io: Io,
    pub groups: Groups,
    pub outcomes: Outcomes,
    mailbox: Mailbox,
    running: FxHashMap<Ticket, Running>,
    tickets: FxHashMap<Key, Ticket>,
    last_id: CallId,
    /// How many links had ended when the calls were last reviewed.
    reviewed: usize,
}

impl Dispatch {
    pub(super) fn new(rank: usize, io: Io) -> Self {
        let (groups, outcomes, mailbox, running, tickets) = Default::default();
        Self { rank, io, groups, outcomes, mailbox, running, tickets, last_id: 0, reviewed: 0 }
    }

    /// Whether anything waits for time to pass.
    pub(super) fn is_busy(&self) -> bool {
        !self.running.is_empty() || !self.mailbox.posted.is_empty() || self.io.links.needs_ticks()
    }

    pub(super) fn start(&mut self, group: &Arc<Group>, task: Task, lent: Lent) -> Result<CallId> {
        let Task { spec, peer, timeout } = task;
        if self.running.len() + self.mailbox.posted.len() == MAX_CALLS {
            return Err(Error::Usage(format!(
                "a rank can have {MAX_CALLS} calls under way, and no more"
            )));
        }
        self.last_id += 1;
        let (id, state) = (self.last_id, self.groups.entry(group.id));
        let key = match spec.call.collective {
            Collective::Send { .. } | Collective::Receive { .. } => {
                Key { group: group.id, sender: Some(self.rank), number: id }
            }
            _ => Key { group: group.id, sender: None, number: state.next() },
        };
        if let Some((_, fault)) = state.stop(key) {
            return Err(fault.clone().into());
        }
        let plan = match (spec.call.collective, peer) {
            (Collective::Receive { .. }, source) => {
                let (group, clock) = (Arc::clone(group), Clock::new(timeout));
                self.post(id, Posted { group, call: spec.call, source, lent, clock });
                return Ok(id);
            }
            (_, Some(to)) => Arc::new(Plan::between(&spec, &group.layout, group.rank, to)),
            (_, None) => state.begin(group, &spec),
        };
        let identity = Identity { id, group: Arc::clone(group), key, stamp: Stamp::of(&spec) };
        self.run(identity, plan, lent, timeout);
        Ok(id)
    }

    fn run(&mut self, identity: Identity, plan: Arc<Plan>, lent: Lent, timeout: Duration) {
        let key = identity.key;
        let mut call = Running::start(identity, plan, lent, timeout, &mut self.io);
        for Early { peer, header, part, elements } in self.mailbox.take(key) {
            call.on_message(peer, header, part, &elements, &mut self.io);
            self.refund(peer, part, &elements);
        }
        if let Some(state) = self.groups.get(key.group)
            && (state.has_leavers() || self.io.links.ended() > 0)
        {
            call.review(state, &self.io.links);
        }
        let ticket = call.ticket();
        self.tickets.insert(key, ticket);
        self.running.insert(ticket, call);
        self.update(ticket, |_, _| {});
        self.review_if_a_link_ended();
    }

    fn post(&mut self, id: CallId, receive: Posted) {
        if let Some(send) = self.mailbox.match_receive(&receive) {
            return self.receive(id, receive, send);
        }
        // Without a link, we would not notice if the sender died.
        receive.source.iter().for_each(|&rank| self.io.links.connect(receive.group.members[rank]));
        self.mailbox.posted.insert(id, receive);
        self.review_receive(id);
    }

    fn receive(&mut self, id: CallId, receive: Posted, Header { key, stamp, .. }: Header) {
        let Posted { group, call: room, lent, clock, .. } = receive;
        let source = key.sender.and_then(|sender| group.rank_of(sender)).expect("it has matched");
        if stamp.call.data_type != room.data_type || stamp.call.len > room.len {
            let cause = Cause::Mismatch { call: stamp.call, witness: group.rank, expected: room };
            self.outcomes.record(id, Err(Fault::new(source, cause.clone()).into()));
            return self.broadcast_fault(&group, None, Fault::new(source, cause));
        }
        let spec = Spec {
            call: Call { len: stamp.call.len, ..room },
            in_place: false,
            counts: Counts::Even,
        };
        let plan = Arc::new(Plan::between(&spec, &group.layout, group.rank, source));
        self.run(Identity { id, group, key, stamp }, plan, lent, clock.timeout);
    }

    /// Lets a call take an event and then its next steps, and ends it if it is done or has failed.
    fn update(&mut self, ticket: Ticket, event: impl FnOnce(&mut Running, &mut Io)) {
        let Some(call) = self.running.get_mut(&ticket) else { return };
        event(call, &mut self.io);
        let Some(outcome) = call.advance(&mut self.io) else { return };
        let fault = outcome.as_ref().err().cloned();
        let call = self.end(ticket, outcome.map_err(Error::from));
        let Some((call, fault)) = call.zip(fault) else { return };
        match call.key {
            Key { sender: Some(_), .. } if fault.cause == Cause::Left => {}
            key => self.broadcast_fault(&call.group, Some(key), fault),
        }
    }

    fn end(&mut self, ticket: Ticket, outcome: Result<Envelope>) -> Option<Identity> {
        let call = self.running.remove(&ticket)?.end(&mut self.io);
        self.tickets.remove(&call.key);
        self.outcomes.record(call.id, outcome);
        Some(call)
    }

    /// Tells all members that the call `key`, or else the next collective, cannot succeed.
    pub(super) fn broadcast_fault(&mut self, group: &Group, key: Option<Key>, fault: Fault) {
        let next = self.groups.get(group.id).map_or(0, |state| state.next());
        let number = key.filter(|key| key.sender.is_none()).map_or(next, |key| key.number);
        if self.stop(group.id, number, &fault) {
            // All ranks leave at about the same time, so that news goes only over existing links.
            // Any other fault also goes by datagram to the members that we have no link to.
            let (is_urgent, links) = (fault.cause != Cause::Left, &mut self.io.links);
            let notice = Message::Stop(group.id, number, fault);
            for member in group.others() {
                if is_urgent {
                    links.tell(member, &notice)
                } else {
                    _ = links.send(member, &notice)
                }
            }
        }
    }

    /// Records that the collectives of group `id` fail from `number` on, and ends the calls that
    /// this concerns. Returns false if that was known already.
    fn stop(&mut self, id: GroupId, number: u64, fault: &Fault) -> bool {
        if !self.groups.entry(id).record_stop(number, fault) {
            return false;
        }
        let breaks = fault.cause != Cause::Left;
        self.cancel(fault, |key| {
            key.group == id && if key.sender.is_some() { breaks } else { key.number >= number }
        });
        true
    }

    /// Fails the calls for which `is_void` is true, and drops the messages that have come for them.
    fn cancel(&mut self, fault: &Fault, is_void: impl Fn(Key) -> bool) {
        for (_, ticket) in Vec::from_iter(self.tickets.extract_if(|&key, _| is_void(key))) {
            self.end(ticket, Err(fault.clone().into()));
        }
        let key =
            |posted: &Posted| Key { group: posted.group.id, sender: Some(self.rank), number: 0 };
        for (id, _) in self.mailbox.posted.extract_if(.., |_, posted| is_void(key(posted))) {
            self.outcomes.record(id, Err(fault.clone().into()));
        }
        for early in self.mailbox.purge(is_void) {
            self.refund(early.peer, early.part, &early.elements);
        }
    }

    /// Gives up a receive that has no send yet, which concerns no other rank. Says whether it was one.
    pub(super) fn withdraw(&mut self, id: CallId) -> bool {
        let Some(receive) = self.mailbox.posted.remove(&id) else { return false };
        self.outcomes.record(id, Err(Fault::new(receive.group.rank, Cause::Aborted).into()));
        true
    }

    pub(super) fn abort(&mut self, id: CallId) {
        let call = self.running.values().find(|call| call.identity().id == id);
        let Some((ticket, rank)) = call.map(|call| (call.ticket(), call.identity().group.rank))
        else {
            self.withdraw(id);
            return;
        };
        self.update(ticket, |call, _| call.fail(Fault::new(rank, Cause::Aborted)));
    }

    /// Ends our calls in `group`, and tells the others not to expect any more.
    pub(super) fn leave(&mut self, group: &Group) {
        let ours =
            self.running.values().map(Running::identity).filter(|call| call.key.group == group.id);
        let mut ours: Vec<_> = ours.map(|call| call.id).collect();
        ours.sort_unstable();
        ours.into_iter().for_each(|id| self.abort(id));
        let fault = Fault::new(group.rank, Cause::Left);
        self.broadcast_fault(group, None, fault.clone());
        self.cancel(&fault, |key| key.group == group.id);
        group.others().for_each(|member| _ = self.io.links.send(member, &Message::Left(group.id)));
        self.groups.record_leaver(group.id, self.rank);
    }

    pub(super) fn complete(&mut self, wc: Wc) {
        match self.io.links.complete(wc) {
            Some(Event::Message(peer, wc)) => {
                match wc.data().and_then(|bytes| postcard::take_from_bytes(bytes).ok()) {
                    Some((Message::Call(header, part), elements)) => {
                        self.on_part(peer, header, part, elements)
                    }
                    Some((message, _)) => self.on_notice(peer, message),
                    None => self.io.links.fail(peer, false),
                }
                self.io.links.repost(wc.sg_list);
            }
            Some(Event::Datagram(peer, message)) => self.on_notice(peer, message),
            Some(Event::Written(ticket)) => {
                if let Some((call, step)) = self.io.loans.on_written(ticket) {
                    self.update(call, |call, _| call.on_written(step));
                }
            }
            Some(Event::Sent(ticket, delivered)) => {
                if let Some((call, step)) = self.io.loans.on_sent(ticket).filter(|_| delivered) {
                    self.update(call, |call, _| call.on_delivered(step));
                }
            }
            None => {}
        }
        self.review_if_a_link_ended();
    }

    fn on_part(&mut self, peer: usize, header: Header, part: Part, elements: &[u8]) {
        let key = header.key;
        if let Some(&ticket) = self.tickets.get(&key) {
            self.update(ticket, |call, io| call.on_message(peer, header, part, elements, io));
            return self.refund(peer, part, elements);
        }
        let is_new_send = key.sender.is_some() && self.mailbox.is_new_send(peer, key);
        let is_ahead = match key.sender {
            Some(_) => is_new_send || self.mailbox.has(key),
            None => self.groups.get(key.group).is_none_or(|state| key.number >= state.next()),
        };
        if self.turn_away(peer, key) || !is_ahead {
            return self.refund(peer, part, elements);
        }
        if !self.mailbox.keep(Early { peer, header, part, elements: elements.into() }) {
            return self.io.links.fail(peer, false);
        }
        if is_new_send && let Some((id, receive)) = self.mailbox.match_send(header) {
            self.receive(id, receive, header);
        }
    }

    fn refund(&mut self, peer: usize, part: Part, elements: &[u8]) {
        if let Part::Data { .. } = part {
            self.io.links.refund(peer, elements.len());
        }
    }

    /// If we will never make the call `key`, because its group has failed or we have left it, tells
    /// `peer` so and returns true.
    fn turn_away(&mut self, peer: usize, key: Key) -> bool {
        let Some(state) = self.groups.get(key.group) else { return false };
        let notice = match state.stop(key) {
            Some((number, fault)) => Message::Stop(key.group, number, fault.clone()),
            None if state.has_left(self.rank) => Message::Left(key.group),
            None => return false,
        };
        self.io.links.tell(peer, &notice);
        true
    }

    fn on_notice(&mut self, peer: usize, message: Message) {
        match message {
            Message::Stop(id, number, fault) => {
                // Pass it on over our links. Its author may have sent only a datagram to some of
                // our neighbours, and that can be lost.
                if self.stop(id, number, &fault)
                    && let Some(group) = self.groups.get(id).and_then(|it| it.group.clone())
                {
                    let notice = Message::Stop(id, number, fault);
                    for member in group.others().filter(|&member| member != peer) {
                        self.io.links.send(member, &notice);
                    }
                }
            }
            Message::Left(id) => {
                self.groups.record_leaver(id, peer);
                self.review();
            }
            Message::Who(key) if !self.turn_away(peer, key) => {
                let is_past = self.groups.get(key.group).is_some_and(|it| key.number < it.next());
                let presence = match self.tickets.get(&key) {
                    Some(ticket) => Presence::In(self.running[ticket].identity().stamp),
                    None if is_past => Presence::Past,
                    None => Presence::Absent,
                };
                self.io.links.directory.send(peer, &Message::Here(key, presence));
            }
            Message::Here(key, presence) => {
                if let Some(&ticket) = self.tickets.get(&key) {
                    self.update(ticket, |call, io| call.on_answer(peer, presence, &mut io.links));
                }
            }
            message => self.io.links.on_message(peer, message),
        }
    }

    pub(super) fn tick(&mut self, passed: Duration) {
        self.io.links.tick(passed);
        self.review_if_a_link_ended();
        for ticket in Vec::from_iter(self.running.keys().copied()) {
            self.update(ticket, |call, io| call.tick(passed, io));
        }
        let links = &mut self.io.links;
        let is_up = |_: &CallId, receive: &mut Posted| {
            if receive.clock.tick(passed) {
                receive.sources().for_each(|rank| links.probe(receive.group.members[rank]));
            }
            receive.clock.is_up()
        };
        for (id, Posted { source, clock, .. }) in self.mailbox.posted.extract_if(.., is_up) {
            let late = |rank| Fault::new(rank, Cause::Late(clock.timeout)).into();
            self.outcomes.record(id, Err(source.map_or(Error::NoMessage(clock.timeout), late)));
        }
    }

    fn review_if_a_link_ended(&mut self) {
        if std::mem::replace(&mut self.reviewed, self.io.links.ended()) != self.reviewed {
            self.review();
        }
    }

    /// Fails the calls that need a rank that has gone.
    fn review(&mut self) {
        for (key, ticket) in self.tickets.clone() {
            if let Some((call, state)) =
                self.running.get_mut(&ticket).zip(self.groups.get(key.group))
            {
                call.review(state, &self.io.links);
                self.update(ticket, |_, _| {});
            }
        }
        Vec::from_iter(self.mailbox.posted.keys().copied())
            .into_iter()
            .for_each(|id| self.review_receive(id));
    }

    /// A receive fails if a rank that could send has died, or if all have left.
    fn review_receive(&mut self, id: CallId) {
        let Some(receive) = self.mailbox.posted.get(&id) else { return };
        let (group, state) = (Arc::clone(&receive.group), self.groups.get(receive.group.id));
        let fate = |rank: usize| {
            let has_left = state.is_some_and(|state| state.has_left(group.members[rank]));
            Some((
                rank,
                self.io.links.fate(group.members[rank]).or(has_left.then_some(&Fate::Closed))?,
            ))
        };
        let dead = receive.sources().filter_map(fate).find(|(_, fate)| **fate != Fate::Closed);
        let last = receive.sources().map(fate).try_fold(None, |_, gone| gone.map(Some)).flatten();
        let Some(fault) = dead.or(last).map(|(rank, fate)| group.blame(rank, fate)) else { return };
        self.mailbox.posted.remove(&id);
        self.outcomes.record(id, Err(fault.clone().into()));
        if fault.cause != Cause::Left {
            self.broadcast_fault(&group, None, fault);
        }
    }
}
