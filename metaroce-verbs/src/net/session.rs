//! The protocol of one connection: calls and completions go in, work requests and news come out.

use std::task::Poll;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::buffers::Buffers;
use super::frame::{Frame, MAX_FRAME};
use super::inbox::{Fetch, Inbox};
use super::lanes::{CLASSES, Lanes, Recipient};
use super::outbox::{Outbox, Outgoing};
use super::transfer::{Fetched, Transfer};
use super::{Error, Result};
use crate::{Bytes, BytesMut, RecvWr, SendWr, Tag, Wc, WcOpcode, WcStatus};

/// How many frames may be unacknowledged, and so the most receives that are of use.
const MAX_FRAMES: usize = 64;
/// A quiet connection keeps few receives, since a server may have thousands of those.
const FIRST_RECEIVES: usize = 4;

/// The `wr_id` of `Close` and `Closed`, and that of frames whose ack needs no action. Any other
/// `wr_id` is the number of a message.
const LAST: u64 = u64::MAX - 1;
const OTHER: u64 = u64::MAX - 2;

/// How far a connection is on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// We close, and have yet to tell the peer that we keep this many of its messages.
    Stopping(u64),
    /// We wait for our own messages and transfers to finish.
    Draining,
    /// We have sent `Close`.
    Asking,
    /// The peer has sent `Close`, and we owe the answer.
    Asked,
    /// We have sent `Closed`, and wait until all our frames are acknowledged.
    Answered,
    /// The queue pair is needed no longer.
    Gone,
}

/// What to post.
#[derive(Debug, Default)]
pub(super) struct Posts {
    pub(super) receives: Vec<RecvWr>,
    pub(super) frames: Vec<SendWr>,
    pub(super) lanes: [Vec<SendWr>; CLASSES.len()],
}

/// What tasks may be waiting for.
#[derive(Debug, Default)]
pub(super) struct News {
    pub(super) inbox: bool,
    pub(super) outbox: bool,
    pub(super) ended: bool,
    pub(super) credit: usize,
    pub(super) outcomes: Vec<(Recipient, Result<Fetched>)>,
}

#[derive(Debug)]
pub(super) struct Session {
    inbox: Inbox,
    outbox: Outbox,
    lanes: Lanes,
    buffers: Buffers,
    phase: Phase,
    /// Whether it ended in good order. The application learns that before the queue pair goes.
    end: Option<Result<()>>,
    frames_under_way: usize,
    /// The buffers of the receives that are to be posted, and how many there are in all.
    unposted: Vec<BytesMut>,
    receives: usize,
    news: News,
}

impl Session {
    pub(super) fn new(buffers: Buffers) -> Self {
        Self {
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            lanes: Lanes::default(),
            buffers,
            phase: Phase::Open,
            end: None,
            frames_under_way: 0,
            unposted: Vec::new(),
            receives: 0,
            news: News::default(),
        }
    }

    pub(super) fn send(&mut self, message: Outgoing) -> Result<()> {
        self.outbox.push(message)
    }

    pub(super) fn recv(&mut self, limit: usize) -> Poll<Result<Option<Bytes>>> {
        self.inbox.pop(limit)
    }

    /// Starts a transfer, and says whether others were under way already.
    pub(super) fn start(
        &mut self,
        transfer: Transfer,
        task: oneshot::Sender<Result<Fetched>>,
        permit: OwnedSemaphorePermit,
    ) -> Result<bool> {
        if self.phase != Phase::Open {
            return Err(self.why_not_open());
        }
        let others_under_way = !self.lanes.is_idle();
        self.lanes.start(transfer, Recipient::Task(task, permit));
        Ok(others_under_way)
    }

    pub(super) fn finish(&mut self) {
        self.outbox.finish();
        self.news.outbox = true;
    }

    pub(super) fn close(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Stopping(self.inbox.stop(&Error::Closed));
            self.news.inbox = true;
            self.finish();
        }
    }

    /// Has the queue pair of a connection that has ended destroyed now. A device that closes waits
    /// while destroyed queue pairs linger, so the peer gets its last ack even if we exit next.
    pub(super) fn leave(&mut self) {
        self.phase = Phase::Gone;
    }

    pub(super) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(super) fn end(&self) -> Option<Result<()>> {
        self.end.clone()
    }

    pub(super) fn is_gone(&self) -> bool {
        self.phase == Phase::Gone
    }

    fn why_not_open(&self) -> Error {
        let failure = self.end().and_then(Result::err);
        failure.or_else(|| self.outbox.why_shut().cloned()).unwrap_or(Error::Closed)
    }

    pub(super) fn on_completion(&mut self, wc: Wc) {
        let is_refusal = wc.status == WcStatus::RemAccessErr && wc.opcode != WcOpcode::RdmaWrite;
        let outcome = match (wc.status, wc.tag) {
            _ if self.is_gone() => Ok(()),
            (WcStatus::Success, Tag(0)) if wc.opcode.is_recv() => self.on_receive(wc),
            (WcStatus::Success, Tag(0)) => return self.on_ack(wc.wr_id),
            (WcStatus::Success, _) => self.on_piece(wc),
            (_, Tag(1..)) if is_refusal => self.on_piece(wc),
            // `Close` is sent only once nothing of ours is under way, so a failure now loses nothing.
            // The peer may simply have exited before its ack reached us.
            _ if self.phase == Phase::Asking => {
                self.conclude(Ok(()), &Error::Closed);
                return self.leave();
            }
            (status, _) => Err(Error::Lost(status)),
        };
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    fn on_receive(&mut self, wc: Wc) -> Result<()> {
        let frame = wc.imm_data.zip(wc.data()).and_then(|(kind, bytes)| Frame::decode(kind, bytes));
        self.unposted.extend(wc.sg_list.into_buffer());
        match frame.ok_or(Error::Protocol("it sent a malformed frame"))? {
            Frame::Message(message) => self.changed_inbox().on_message(message)?,
            Frame::Offer(from, len) => self.changed_inbox().on_offer(from, len)?,
            Frame::Finish => self.changed_inbox().on_finish(),
            Frame::Taken(number) => self.changed_outbox().on_delivered(number),
            Frame::Stop(count) => self.changed_outbox().halt(Some(count), &Error::PeerClosed),
            Frame::Credit(bytes) => {
                self.outbox.on_credit(bytes)?;
                self.news.credit += bytes;
            }
            Frame::Close if matches!(self.phase, Phase::Asked | Phase::Answered) => {}
            Frame::Close => {
                self.inbox.on_finish();
                self.conclude(Ok(()), &Error::PeerClosed);
                self.phase = Phase::Asked;
            }
            Frame::Closed if self.end.is_some() || self.phase == Phase::Asking => {
                self.conclude(Ok(()), &Error::Closed);
                self.phase = Phase::Gone;
            }
            Frame::Closed => return Err(Error::Protocol("it answered a close that nobody sent")),
        }
        Ok(())
    }

    fn on_ack(&mut self, wr_id: u64) {
        self.frames_under_way -= 1;
        match (wr_id, self.phase) {
            (LAST, Phase::Asking) => self.conclude(Ok(()), &Error::Closed),
            (LAST, Phase::Answered) if self.frames_under_way == 0 => self.phase = Phase::Gone,
            (LAST | OTHER, _) => {}
            (number, _) => self.changed_outbox().on_delivered(number),
        }
    }

    fn on_piece(&mut self, wc: Wc) -> Result<()> {
        match self.lanes.on_completion(wc) {
            Some((Recipient::Inbox(number), outcome)) => {
                let message = outcome.map(|fetched| self.buffers.lend(fetched.bytes));
                let withdrawn = message.is_err();
                if self.changed_inbox().on_fetched(number, message) && withdrawn {
                    return Err(Error::Protocol("it withdrew a message"));
                }
            }
            outcome => self.news.outcomes.extend(outcome),
        }
        Ok(())
    }

    fn changed_inbox(&mut self) -> &mut Inbox {
        self.news.inbox = true;
        &mut self.inbox
    }

    fn changed_outbox(&mut self) -> &mut Outbox {
        self.news.outbox = true;
        &mut self.outbox
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.conclude(Err(error.clone()), &error);
        self.phase = Phase::Gone;
    }

    /// Ends the connection for the application, unless it has ended. What is unfinished fails with
    /// `why`.
    fn conclude(&mut self, end: Result<()>, why: &Error) {
        if self.end.is_none() {
            tracing::debug!(?end, "a connection has ended");
            (self.end, self.news.ended) = (Some(end), true);
            self.changed_inbox().stop(why);
            self.changed_outbox().halt(None, why);
            let unfinished = self.lanes.clear().map(|recipient| (recipient, Err(why.clone())));
            self.news.outcomes.extend(unfinished);
        }
    }

    /// Adds all that can be posted now to `posts`.
    pub(super) fn plan(&mut self, posts: &mut Posts) {
        self.plan_receives(&mut posts.receives);
        while let Some(Fetch { number, from, len }) = self.inbox.next_fetch() {
            match self.buffers.take(len) {
                Ok(to) => self.lanes.start(Transfer::read(from, len, to), Recipient::Inbox(number)),
                Err(error) => drop(self.changed_inbox().on_fetched(number, Err(error))),
            }
        }
        while self.frames_under_way < MAX_FRAMES
            && let Some((frame, wr_id)) = self.next_frame()
        {
            let (kind, bytes) = frame.encode();
            posts.frames.push(SendWr::send_with_imm(wr_id, bytes, kind));
            self.frames_under_way += 1;
        }
        for (class, wrs) in posts.lanes.iter_mut().enumerate() {
            self.lanes.post(class, wrs);
        }
    }

    /// Doubles the receives when one burst has used half of them.
    fn plan_receives(&mut self, wrs: &mut Vec<RecvWr>) {
        if 2 * self.unposted.len() >= self.receives {
            let more = self.receives.max(FIRST_RECEIVES).min(MAX_FRAMES - self.receives);
            self.unposted.extend((0..more).map(|_| BytesMut::zeroed(MAX_FRAME)));
            self.receives += more;
        }
        wrs.extend(self.unposted.drain(..).map(|buffer| RecvWr::new(0, buffer)));
    }

    fn next_frame(&mut self) -> Option<(Frame, u64)> {
        let drained = self.outbox.is_empty() && self.lanes.is_idle();
        let (phase, frame) = match self.phase {
            Phase::Stopping(count) => (Phase::Draining, (Frame::Stop(count), OTHER)),
            Phase::Draining if drained => (Phase::Asking, (Frame::Close, LAST)),
            Phase::Asked => (Phase::Answered, (Frame::Closed, LAST)),
            Phase::Open | Phase::Draining => {
                let of_inbox = self.inbox.next_frame().map(|frame| (frame, None));
                let (frame, number) = of_inbox.or_else(|| self.outbox.next_frame())?;
                return Some((frame, number.unwrap_or(OTHER)));
            }
            Phase::Asking | Phase::Answered | Phase::Gone => return None,
        };
        self.phase = phase;
        Some(frame)
    }

    pub(super) fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }
}
