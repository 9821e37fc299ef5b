//! The queue pairs to other ranks, each made when it is first needed.
//!
//! Either rank may begin. It proves its paths to the other, and then sends an offer as a datagram
//! until it has the other's. Each rank makes just one queue pair for the other, so it does no harm
//! if both begin at once.

use std::collections::BTreeSet;
use std::time::Duration;

use metaroce_verbs::stats::QpStats;
use metaroce_verbs::{
    Access, BytesMut, Cq, Error, Mtu, Pd, Psn, Qp, QpInitAttr, QpNum, RecvWr, SendWr, SgList, Sge,
    Srq, Wc, WcOpcode, WcStatus, limits,
};
use rustc_hash::FxHashMap;

use super::directory::Directory;
use super::message::{Encoded, HEADER_BYTES, Message};
use crate::memory::{Loans, Ticket};
use crate::plan::EAGER_BYTES;

/// The bytes that a rank may send as copies before the peer has used them. Beyond those it must
/// wait to be invited, which bounds the memory for messages that come before their call.
pub(super) const CREDIT: usize = 256 << 10;
/// The credit that a message takes besides the size of its elements.
pub(super) const OVERHEAD: usize = 256;
/// After a link has failed, how long its peer has to answer a `Ping` before it counts as dead.
const DIAGNOSIS_TIME: Duration = Duration::from_millis(700);

/// The `wr_id` of a send with elements, and of one without. A write has its ticket as its `wr_id`.
const DATA: u64 = u64::MAX;
const NOTICE: u64 = u64::MAX - 1;

/// How a link has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// The peer said so, after all that it had to send.
    Closed,
    Lost,
    /// The peer lives, but one end gave up sending.
    Cut {
        we_gave_up: bool,
    },
    /// It could not be made.
    Refused(String),
    /// Something on our own host ended it.
    Broken(String),
}

#[derive(Debug)]
enum State {
    /// We have begun to connect. It has the time left for the peer to answer, and the requests that
    /// wait for that.
    Offered(Duration, Vec<SendWr>),
    Up,
    /// The queue pair has failed. The peer is being asked why, for the time that is `left`.
    Failed {
        left: Duration,
        gave_up: bool,
    },
    Ended(Fate),
}

/// The peer's end of a link.
#[derive(Clone, Copy, Debug)]
struct Offer {
    qp_num: QpNum,
    psn: Psn,
    mtu: Mtu,
}

#[derive(Debug)]
struct Link {
    /// None if it could not be made.
    qp: Option<Qp>,
    /// Our largest MTU, once the paths are proven.
    mtu: Option<Mtu>,
    /// An offer that came before our paths were proven.
    their_offer: Option<Offer>,
    state: State,
    credit: usize,
    /// The credit that the peer has yet to get back.
    owed: usize,
    /// How many sends with elements are unacknowledged, and how many requests of any kind.
    unacknowledged_data: usize,
    unacknowledged: usize,
}

/// What a completion means.
pub(super) enum Event {
    /// A message from this rank. Its buffer must go back through [`repost`](Links::repost).
    Message(usize, Wc),
    Datagram(usize, Message),
    /// A peer has written the message with this ticket of ours.
    Written(Ticket),
    /// The device is done with a write, and whether the peer has it.
    Sent(Ticket, bool),
}

#[derive(Debug)]
pub(super) struct Links {
    pub directory: Directory,
    pd: Pd,
    cq: Cq,
    receives: Srq,
    links: FxHashMap<usize, Link>,
    ranks_by_qp: FxHashMap<QpNum, usize>,
    /// Those that are offered or have failed, and so need time to pass.
    unsettled: BTreeSet<usize>,
    /// How many have ended.
    ended: usize,
    /// How long an offer waits at least, for ranks that may not have finished the set-up.
    pub grace: Duration,
    /// Whether the ranks have yet to show that they can reach each other.
    pub is_setting_up: bool,
}

impl Links {
    pub(super) fn new(
        pd: Pd,
        cq: Cq,
        directory: Directory,
        ranks: usize,
    ) -> metaroce_verbs::Result<Self> {
        // Each message under way holds one, and a rank may hear from many at once.
        let count = 64 + 4 * ranks.min(256);
        let receives = pd.create_srq(count)?;
        for _ in 0..count {
            receives.post_srq_recv(RecvWr::new(0, BytesMut::zeroed(HEADER_BYTES + EAGER_BYTES)))?;
        }
        let (links, ranks_by_qp, unsettled) = Default::default();
        let grace = Duration::ZERO;
        Ok(Self {
            directory,
            pd,
            cq,
            receives,
            links,
            ranks_by_qp,
            unsettled,
            ended: 0,
            grace,
            is_setting_up: true,
        })
    }

    fn create_qp(&self) -> metaroce_verbs::Result<Qp> {
        let mut attr = QpInitAttr::new(&self.cq, &self.cq);
        (attr.srq, attr.cap.max_send_wr) = (Some(&self.receives), limits::MAX_QUEUE_DEPTH);
        self.pd.create_qp(&attr)
    }

    /// Begins to connect to `peer`, unless that was done before.
    pub(super) fn connect(&mut self, peer: usize) {
        if self.links.contains_key(&peer) {
            return;
        }
        let made = self.create_qp().and_then(|qp| {
            let survey = self.directory.survey(peer)?;
            survey.announce_on(&self.cq, peer as u64);
            Ok((qp, survey.profile().limits.qp_timeout))
        });
        let left = made.as_ref().map_or(self.grace, |&(_, timeout)| self.grace.max(timeout));
        let fate = made.as_ref().err().map(|error| match error {
            Error::Unreachable { .. } => Fate::Refused(error.to_string()),
            // We have run out of queue pairs or of descriptors.
            _ => Fate::Broken(error.to_string()),
        });
        let (qp, state) = (made.ok().map(|(qp, _)| qp), State::Offered(left, Vec::new()));
        self.ranks_by_qp.extend(qp.iter().map(|qp| (qp.qp_num(), peer)));
        let (mtu, their_offer, owed, unacknowledged_data, unacknowledged) = Default::default();
        let credit = CREDIT;
        let link =
            Link { qp, mtu, their_offer, state, credit, owed, unacknowledged_data, unacknowledged };
        self.links.insert(peer, link);
        self.unsettled.insert(peer);
        fate.into_iter().for_each(|fate| self.end(peer, fate));
    }

    /// The paths to `peer` are proven, or have not answered.
    fn on_surveyed(&mut self, peer: usize) -> Option<()> {
        let survey = self.directory.survey(peer).ok()?;
        let findings = survey.findings()?;
        let mtu = match survey.verdict(&findings) {
            Err(why) if self.is_setting_up => {
                self.end(peer, Fate::Refused(why.to_string()));
                return None;
            }
            // After set-up, silence more likely means a busy or dead rank than a firewall, so the
            // link is tried all the same.
            verdict => {
                verdict.inspect(|_| _ = survey.warn(&findings)).unwrap_or(survey.largest_mtu())
            }
        };
        if findings.paths.iter().any(|path| path.pinned) {
            self.directory.survey_all();
        }
        let link = self.links.get_mut(&peer)?;
        link.mtu = Some(mtu);
        match link.their_offer.take() {
            Some(offer) => self.on_offer(peer, offer, false),
            None => self.offer(peer, false),
        }
        Some(())
    }

    fn offer(&mut self, peer: usize, is_answer: bool) {
        if let Link { qp: Some(qp), mtu: Some(mtu), .. } = &self.links[&peer] {
            let (qp_num, psn, mtu) = (qp.qp_num().0, qp.endpoint().psn.0, mtu.bytes());
            self.directory.send(peer, &Message::Offer { qp_num, psn, mtu, is_answer });
        }
    }

    fn on_offer(&mut self, peer: usize, theirs: Offer, is_answer: bool) {
        self.connect(peer);
        let Some(Link { qp: Some(qp), mtu, their_offer, state, .. }) = self.links.get_mut(&peer)
        else {
            return;
        };
        let Some(mtu) = *mtu else { return *their_offer = Some(theirs) };
        let mut backlog = Vec::new();
        if let State::Offered(_, waiting) = state {
            let started = self.directory.survey(peer).and_then(|survey| {
                qp.modify_to_init(Access::REMOTE_WRITE)?;
                qp.modify_to_rtr(
                    survey.rtr_attr((theirs.qp_num, theirs.psn), mtu.min(theirs.mtu)),
                )?;
                qp.modify_to_rts(qp.rts_attr())
            });
            if let Err(error) = started {
                return self.end(peer, Fate::Refused(error.to_string()));
            }
            backlog = std::mem::take(waiting);
            *state = State::Up;
            self.unsettled.remove(&peer);
        }
        // The answer goes first, so that the peer is ready for the rest.
        if !is_answer {
            self.offer(peer, true);
        }
        if let Some(qp) = &self.links[&peer].qp
            && qp.post_send_batch(&mut backlog).is_err()
        {
            self.fail(peer, true);
        }
    }

    /// Posts `request`, or keeps it until the link is up. Says whether a completion will follow.
    fn post(&mut self, peer: usize, request: SendWr) -> bool {
        let Some(link) = self.links.get_mut(&peer) else { return false };
        let is_data = request.wr_id == DATA;
        match (&mut link.state, &link.qp) {
            (State::Offered(_, backlog), _) => backlog.push(request),
            (State::Up, Some(qp)) => {
                if qp.post_send(request).is_err() {
                    self.fail(peer, true);
                    return false;
                }
            }
            _ => return false,
        }
        link.unacknowledged += 1;
        link.unacknowledged_data += usize::from(is_data);
        true
    }

    /// Sends `message` in order if there is a link, and says whether there is.
    pub(super) fn send(&mut self, peer: usize, message: &Message) -> bool {
        self.post(peer, SendWr::send(NOTICE, entry(message.encode(0))))
    }

    /// Sends `message` over the link if there is one, and otherwise as a datagram.
    pub(super) fn tell(&mut self, peer: usize, message: &Message) {
        if !self.send(peer, message) && self.fate(peer) != Some(&Fate::Closed) {
            self.directory.send(peer, message);
        }
    }

    /// Takes the credit for a copy of this many bytes, if there is enough.
    pub(super) fn charge(&mut self, peer: usize, bytes: usize) -> bool {
        let Some(link) = self.links.get_mut(&peer) else { return false };
        link.credit.checked_sub(OVERHEAD + bytes).map(|rest| link.credit = rest).is_some()
    }

    pub(super) fn send_copy(&mut self, peer: usize, message: Encoded) {
        self.post(peer, SendWr::send(DATA, entry(message)));
    }

    /// Gives `peer` back the credit for a copy of this many bytes, which we no longer hold.
    pub(super) fn refund(&mut self, peer: usize, bytes: usize) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        link.owed += OVERHEAD + bytes;
        if link.owed >= CREDIT / 4 {
            let credit = Message::Credit(std::mem::take(&mut link.owed));
            self.send(peer, &credit);
        }
    }

    /// Writes our message `ours` as the peer's `theirs`, and says whether that will complete.
    pub(super) fn write(
        &mut self,
        peer: usize,
        (ours, bytes): (Ticket, Sge),
        theirs: Ticket,
        wide: bool,
    ) -> bool {
        let target = Loans::target(self.directory.rkey(peer), theirs, wide);
        self.post(peer, SendWr::write_with_imm(ours.into(), bytes, target, theirs))
    }

    /// Makes the transport find out whether `peer` is still there. Keepalives would do the same,
    /// but all the time. Nothing is sent if a request is under way: that tests the link already,
    /// and a probe's ack would hide that it is stuck.
    pub(super) fn probe(&mut self, peer: usize) {
        if self.links.get(&peer).is_some_and(|link| link.unacknowledged == 0) {
            self.send(peer, &Message::Credit(0));
        }
    }

    /// Tells every peer that we are going.
    pub(super) fn close(&mut self) {
        for peer in Vec::from_iter(self.links.keys().copied()) {
            self.send(peer, &Message::Closed);
        }
    }

    /// Whether the peers whose links are open have acknowledged all that we sent, or with
    /// `data_only` all our elements.
    pub(super) fn is_flushed(&self, data_only: bool) -> bool {
        let mut open =
            self.links.values().filter(|link| matches!(link.state, State::Offered(..) | State::Up));
        open.all(|link| 0 == if data_only { link.unacknowledged_data } else { link.unacknowledged })
    }

    pub(super) fn complete(&mut self, wc: Wc) -> Option<Event> {
        if self.directory.owns(&wc) {
            return self
                .directory
                .receive(wc)
                .map(|(peer, message)| Event::Datagram(peer, message));
        }
        if wc.qp_num == QpNum(0) {
            self.on_surveyed(wc.wr_id as usize);
            return None;
        }
        let (peer, succeeded) =
            (*self.ranks_by_qp.get(&wc.qp_num)?, wc.status == WcStatus::Success);
        if wc.status == WcStatus::LocMtuErr {
            self.end(peer, Fate::Broken(wc.status.to_string()));
        } else if !succeeded {
            self.fail(peer, wc.status == WcStatus::RetryExcErr);
        }
        if succeeded && wc.opcode == WcOpcode::Recv {
            return Some(Event::Message(peer, wc));
        }
        if wc.opcode.is_recv() {
            self.repost(wc.sg_list);
            return wc.imm_data.filter(|_| succeeded).map(Event::Written);
        }
        let link = self.links.get_mut(&peer)?;
        link.unacknowledged -= 1;
        link.unacknowledged_data -= usize::from(wc.wr_id == DATA);
        // A write to a rank that has closed counts as delivered. If the rank had still needed it,
        // it would have sent a `Stop`, which ends the call.
        let delivered = succeeded || matches!(link.state, State::Ended(Fate::Closed));
        Some(Event::Sent(wc.wr_id.try_into().ok()?, delivered))
    }

    pub(super) fn repost(&self, buffer: SgList) {
        let reposted = self.receives.post_srq_recv(RecvWr::new(0, buffer));
        debug_assert!(reposted.is_ok(), "the receive that completed left room for one");
    }

    /// Takes a message that is about the link itself.
    pub(super) fn on_message(&mut self, peer: usize, message: Message) {
        match (message, self.links.get_mut(&peer)) {
            (Message::Offer { qp_num, psn, mtu, is_answer }, _) => {
                if let Some(mtu) = Mtu::from_bytes(mtu) {
                    let theirs = Offer { qp_num: QpNum(qp_num), psn: Psn(psn), mtu };
                    self.on_offer(peer, theirs, is_answer);
                }
            }
            (Message::Credit(bytes), Some(link)) => link.credit = link.credit.saturating_add(bytes),
            (Message::Closed, Some(_)) => self.end(peer, Fate::Closed),
            (Message::Ping { gave_up: they_gave_up, is_answer }, Some(link)) => {
                let gave_up = match link.state {
                    State::Failed { gave_up, .. } => gave_up,
                    State::Ended(Fate::Cut { we_gave_up }) => we_gave_up,
                    _ => false,
                };
                if !is_answer {
                    self.directory.send(peer, &Message::Ping { gave_up, is_answer: true });
                }
                if gave_up || they_gave_up {
                    self.end(peer, Fate::Cut { we_gave_up: gave_up });
                }
            }
            _ => {}
        }
    }

    /// The transport has failed, or the peer has broken the protocol. Unless we `gave_up`, it may
    /// be that the peer has, and has closed its end for a reason that it can still tell us.
    pub(super) fn fail(&mut self, peer: usize, gave_up: bool) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        match &mut link.state {
            State::Up => {
                link.state = State::Failed { left: DIAGNOSIS_TIME, gave_up };
                link.qp.iter().for_each(|qp| _ = qp.modify_to_err());
                self.unsettled.insert(peer);
            }
            State::Failed { gave_up: before, .. } => *before |= gave_up,
            _ => {}
        }
    }

    fn end(&mut self, peer: usize, fate: Fate) {
        if let Some(link) =
            self.links.get_mut(&peer).filter(|link| !matches!(link.state, State::Ended(_)))
        {
            link.state = State::Ended(fate);
            self.unsettled.remove(&peer);
            self.ended += 1;
        }
    }

    pub(super) fn fate(&self, peer: usize) -> Option<&Fate> {
        match &self.links.get(&peer)?.state {
            State::Ended(fate) => Some(fate),
            _ => None,
        }
    }

    /// How many links have ended.
    pub(super) fn ended(&self) -> usize {
        self.ended
    }

    pub(super) fn needs_ticks(&self) -> bool {
        !self.unsettled.is_empty()
    }

    pub(super) fn tick(&mut self, passed: Duration) {
        for peer in self.unsettled.clone() {
            let Some(Link { state, .. }) = self.links.get_mut(&peer) else { continue };
            let (State::Offered(left, _) | State::Failed { left, .. }) = state else { continue };
            *left = left.saturating_sub(passed);
            match (left.is_zero(), &*state) {
                (true, _) => self.end(peer, Fate::Lost),
                (_, &State::Failed { gave_up, .. }) => {
                    self.directory.send(peer, &Message::Ping { gave_up, is_answer: false });
                }
                _ => self.offer(peer, false),
            }
        }
    }

    /// The statistics of the queue pair to `peer`, or of a new one if we have had no need to reach
    /// it.
    pub(super) fn stats(&self, peer: usize) -> Option<QpStats> {
        match self.links.get(&peer).and_then(|link| link.qp.as_ref()) {
            Some(qp) => Some(qp.stats()),
            None => Some(self.create_qp().ok()?.stats()),
        }
    }

    /// The longest of the links' least round trips.
    pub(super) fn rtt(&self) -> Duration {
        let qps = self.links.values().filter_map(|link| link.qp.as_ref());
        qps.filter_map(|qp| qp.stats().min_rtt).max().unwrap_or_default()
    }
}

fn entry(message: Encoded) -> Sge {
    if message.spilled() { message.into_vec().into() } else { Sge::inline(&message) }
}
