//! One communicator's queues to all other ranks.
//!
//! It has two tags on each queue pair. Data takes one, where a full receive queue holds the
//! sender back. Notices take the other, so that they get past data that nobody will read.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use metaroce_verbs::{
    BytesMut, Cq, Key, Pd, Qp, QpInitAttr, QpNum, RecvWr, RemoteAddr, SendWr, SgList, Sge, Srq,
    Tag, Wc, WcOpcode, WcStatus,
};

use super::roster::{Notice, Roster};
use super::stamp::Stamp;
use crate::schedule::{Schedule, Tuning};

/// How many notices a peer can send while we take none: a `Present` for each of two calls, and its
/// `Stop`.
const NOTICES_PER_PEER: usize = 4;
const NOTICE_BYTES: usize = 128;

/// The queues that a communicator's links share.
#[derive(Debug)]
pub(super) struct Queues {
    cq: Cq,
    notices: Srq,
}

impl Queues {
    pub(super) fn new(pd: &Pd, ranks: usize) -> metaroce_verbs::Result<Self> {
        let cq = pd.context().create_cq(metaroce_verbs::limits::MAX_CQ_DEPTH)?;
        let notices = pd.create_srq(NOTICES_PER_PEER * ranks)?;
        for _ in 0..NOTICES_PER_PEER * ranks {
            notices.post_srq_recv(RecvWr::new(0, BytesMut::zeroed(NOTICE_BYTES)))?;
        }
        Ok(Self { cq, notices })
    }

    /// The link of communicator `index`: on a new queue pair, or else on that of the `first`.
    pub(super) fn link(
        &self,
        pd: &Pd,
        index: u8,
        first: Option<&Link>,
    ) -> metaroce_verbs::Result<Link> {
        let mut attr = QpInitAttr::new(&self.cq, &self.cq);
        let data = match first {
            Some(first) => first.data.create_tag(Tag(2 * index), &attr)?,
            None => pd.create_qp(&attr)?,
        };
        attr.srq = Some(&self.notices);
        let control = data.create_tag(Tag(2 * index + 1), &attr)?;
        Ok(Link { data, control, state: LinkState::default() })
    }
}

/// The way to one other rank.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) data: Qp,
    control: Qp,
    state: LinkState,
}

#[derive(Debug, Default)]
struct LinkState {
    /// Messages that have come and that no step has taken, with their lengths.
    inbox: VecDeque<(BytesMut, usize)>,
    /// How many buffers are posted or in the inbox.
    receives: usize,
    /// For each unacknowledged message, the rest of the buffer that it was cut from, if any.
    sends: VecDeque<Option<BytesMut>>,
    unacknowledged_notices: usize,
    /// Whether a probe is under way.
    probing: bool,
    /// Whether the transport has given up on it.
    broken: bool,
    /// Whether the peer has sent its last notice, and may be gone.
    stopped: bool,
}

#[derive(Debug)]
pub(super) struct Links {
    /// By rank. We have none to ourselves.
    links: Vec<Option<Link>>,
    ranks_by_qp: HashMap<QpNum, usize>,
    queues: Queues,
    tuning: Tuning,
    /// Spare buffers, each with room for the largest message.
    pool: Vec<BytesMut>,
    /// The first rank that vanished without a last notice.
    lost: Option<usize>,
    pub(super) roster: Roster,
}

impl Links {
    pub(super) fn new(queues: Queues, links: Vec<Option<Link>>, tuning: Tuning) -> Self {
        let numbers = links.iter().map(|link| link.as_ref().map(|link| link.data.qp_num()));
        let ranks_by_qp = numbers.enumerate().filter_map(|(rank, qp)| Some((qp?, rank))).collect();
        let roster = Roster::new(links.len());
        Self { links, ranks_by_qp, queues, tuning, pool: Vec::new(), lost: None, roster }
    }

    pub(super) fn ranks(&self) -> usize {
        self.links.len()
    }

    pub(super) fn qp(&self, peer: usize) -> Option<&Qp> {
        Some(&self.links.get(peer)?.as_ref()?.data)
    }

    fn link(&mut self, peer: usize) -> &mut Link {
        self.links[peer].as_mut().expect("no rank sends to itself")
    }

    pub(super) fn buffer(&mut self) -> BytesMut {
        let len = size_of::<Stamp>() + self.tuning.chunk_bytes;
        self.pool.pop().unwrap_or_else(|| BytesMut::zeroed(len))
    }

    pub(super) fn recycle(&mut self, buffer: BytesMut) {
        self.pool.push(buffer);
    }

    /// Posts receives for `schedule` and for a call like it, which a quick peer may start early.
    /// They stay posted, so memory grows only with the peers that are used, and how heavily.
    pub(super) fn prepare(&mut self, schedule: &Schedule) {
        let mut messages = vec![0; self.links.len()];
        for peer in schedule.steps.iter().filter_map(|step| step.from) {
            messages[peer] += 1;
            while self.link(peer).state.receives < 2 * self.tuning.depth.min(messages[peer]) {
                self.link(peer).state.receives += 1;
                self.post_receive(peer);
            }
        }
    }

    /// Posts a buffer for `peer`, as must be done for each one that is taken.
    pub(super) fn post_receive(&mut self, peer: usize) {
        let receive = RecvWr::new(peer as u64, self.buffer());
        if self.link(peer).data.post_recv(receive).is_err() {
            self.sever(peer);
        }
    }

    /// The oldest message of `peer`.
    pub(super) fn peek(&mut self, peer: usize) -> Option<&[u8]> {
        self.link(peer).state.inbox.front().map(|(buffer, len)| &buffer[..*len])
    }

    /// The buffer of the oldest message of `peer`.
    pub(super) fn take(&mut self, peer: usize) -> Option<BytesMut> {
        self.link(peer).state.inbox.pop_front().map(|(buffer, _)| buffer)
    }

    pub(super) fn has_room(&mut self, peer: usize) -> bool {
        self.link(peer).state.sends.len() < self.tuning.depth
    }

    /// Sends the first `len` bytes of a buffer, which then returns to the pool.
    pub(super) fn send(&mut self, peer: usize, mut buffer: BytesMut, len: usize) {
        // Cut off and joined again later, since growing a truncated buffer would zero it.
        let rest = buffer.split_off(len);
        self.post_send(peer, buffer.into(), Some(rest));
    }

    pub(super) fn send_inline(&mut self, peer: usize, message: &[u8]) {
        self.post_send(peer, Sge::inline(message), None);
    }

    fn post_send(&mut self, peer: usize, message: Sge, rest: Option<BytesMut>) {
        let link = self.link(peer);
        match link.data.post_send(SendWr::send(peer as u64, message)) {
            Ok(()) => link.state.sends.push_back(rest),
            Err(_) => self.sever(peer),
        }
    }

    /// Sends `notice` to every rank that may still be listening.
    pub(super) fn tell_all(&mut self, notice: &Notice) {
        let mut room = [0; NOTICE_BYTES];
        let message = &*postcard::to_slice(notice, &mut room).expect("a notice fits its buffer");
        for (peer, link) in self.links.iter_mut().enumerate() {
            if let Some(Link { control, state, .. }) = link
                && state.is_listening()
                && control.post_send(SendWr::send(peer as u64, message)).is_ok()
            {
                state.unacknowledged_notices += 1;
            }
        }
    }

    /// Makes the transport find out whether `peer` is still there. An empty write needs no
    /// receive, so a busy rank can be asked for ever. Keepalives would do the same, but between
    /// all ranks and all the time.
    pub(super) fn probe(&mut self, peer: usize) {
        let Link { control, state, .. } = self.link(peer);
        if state.probing {
            return;
        }
        let nowhere = RemoteAddr { addr: 0, rkey: Key(0) };
        match control.post_send(SendWr::write(peer as u64, SgList::new(), nowhere)) {
            Ok(()) => state.probing = true,
            Err(_) => self.sever(peer),
        }
    }

    /// Gives up on `peer`.
    pub(super) fn sever(&mut self, peer: usize) {
        if let Some(Some(Link { state, .. })) = self.links.get_mut(peer) {
            state.broken = true;
            self.lost = self.lost.or((!state.stopped).then_some(peer));
        }
    }

    pub(super) fn is_broken(&mut self, peer: usize) -> bool {
        self.link(peer).state.broken
    }

    pub(super) fn lost(&self) -> Option<usize> {
        self.lost
    }

    /// Deals with one completion, waiting up to `timeout` for it. Says whether one came.
    pub(super) fn wait(&mut self, timeout: Duration) -> bool {
        self.queues.cq.wait_timeout(timeout).map(|wc| self.complete(wc)).is_some()
    }

    /// Deals with all completions that are there.
    pub(super) fn drain(&mut self) {
        while let Some(wc) = self.queues.cq.poll() {
            self.complete(wc);
        }
    }

    /// Deals with completions until `done`, for `limit` at most.
    pub(super) fn wait_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) && self.wait(limit.saturating_sub(start.elapsed())) {}
    }

    /// Waits until all data has been delivered, for `limit` at most.
    pub(super) fn flush_data(&mut self, limit: Duration) {
        self.wait_until(limit, |links| links.listeners().all(|state| state.sends.is_empty()));
    }

    /// Waits until all notices have been delivered, for `limit` at most.
    pub(super) fn flush_notices(&mut self, limit: Duration) {
        self.wait_until(limit, |links| {
            links.listeners().all(|state| state.unacknowledged_notices == 0)
        });
    }

    fn listeners(&self) -> impl Iterator<Item = &LinkState> {
        self.links.iter().flatten().map(|link| &link.state).filter(|state| state.is_listening())
    }

    fn complete(&mut self, wc: Wc) {
        let is_notice = wc.tag.0 % 2 == 1;
        // A shared receive cannot know whose message it will get.
        let peer = match is_notice {
            true => self.ranks_by_qp[&wc.qp_num],
            false => wc.wr_id as usize,
        };
        let delivered = wc.status == WcStatus::Success;
        if !delivered {
            self.sever(peer);
        }
        let state = &mut self.link(peer).state;
        match (is_notice, wc.opcode.is_recv()) {
            (true, true) => self.read_notice(peer, wc),
            (true, false) if wc.opcode == WcOpcode::RdmaWrite => state.probing = false,
            (true, false) => state.unacknowledged_notices -= 1,
            (false, true) => {
                let buffer = wc.sg_list.into_buffer().filter(|_| delivered);
                state.inbox.extend(buffer.map(|buffer| (buffer, wc.byte_len)));
            }
            (false, false) => {
                let rest = state.sends.pop_front().flatten();
                if let Some((mut buffer, rest)) = wc.sg_list.into_buffer().zip(rest) {
                    buffer.unsplit(rest);
                    self.recycle(buffer);
                }
            }
        }
    }

    fn read_notice(&mut self, peer: usize, wc: Wc) {
        match wc.data().and_then(|bytes| postcard::from_bytes(bytes).ok()) {
            Some(notice) => {
                self.link(peer).state.stopped |= matches!(notice, Notice::Stop(..));
                self.roster.record(peer, notice);
            }
            None => self.sever(peer),
        }
        let reposted = self.queues.notices.post_srq_recv(RecvWr::new(0, wc.sg_list));
        debug_assert!(reposted.is_ok(), "the receive that completed left room for one");
    }
}

impl LinkState {
    fn is_listening(&self) -> bool {
        !self.broken && !self.stopped
    }
}
