//! The answers to a peer's reads and atomics.

use std::time::Duration;

use super::outbox::Outbox;
use super::{Description, Frame, Origin, Room, Stream};
use crate::proto::memory::{Extent, Regions};
use crate::proto::time::doubled;
use crate::proto::{Payload, Time};
use crate::wire::{Backoff, Csn, DataOp, Key, Mtu};

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// These pinned bytes, read afresh for each transmission; or none.
    Read(Option<Extent>),
    /// What an atomic found. It is kept, so that a retransmission never executes it again.
    Atomic(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    pub request: Origin,
    pub answer: Answer,
    /// Whether the request completes a receive once this is acknowledged.
    pub awaited: bool,
    /// [`Regions::replacements`] when the request was checked.
    pub checked_at: u64,
    /// The key of the window that it reads through, which must stay bound for as long.
    pub window: Option<Key>,
}

impl Response {
    fn extent(&self) -> Option<Extent> {
        match self.answer {
            Answer::Read(extent) => extent,
            Answer::Atomic(_) => None,
        }
    }

    fn len(&self) -> usize {
        self.extent().map_or(0, |extent| extent.len)
    }
}

#[derive(Debug)]
pub(super) struct Responses {
    outbox: Outbox<Response>,
    /// After a BRNR, the time until which no response is sent.
    held_until: Option<Time>,
    /// The BRNRs since a response was last acknowledged. Each doubles the wait.
    holds: u32,
}

impl Responses {
    pub(super) fn new() -> Self {
        Self { outbox: Outbox::new(), held_until: None, holds: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.outbox.len()
    }

    pub(super) fn unsent(&self) -> u64 {
        self.outbox.unsent()
    }

    pub(super) fn push(&mut self, response: Response, mtu: Mtu) {
        self.outbox.push(response, mtu.packets(response.len()));
    }

    pub(super) fn peek(&self) -> Option<Frame> {
        let (serial, posn) = self.outbox.peek().filter(|_| self.held_until.is_none())?;
        let tag = self.outbox.get(serial)?.message.request.tag;
        Some(Frame { tag, stream: Stream::Response, serial, posn, room: Room::Taken })
    }

    pub(super) fn alike(&self) -> u32 {
        self.outbox.alike()
    }

    pub(super) fn take(&mut self, count: u32) {
        self.outbox.take(count);
        self.outbox.skip(|_, _| true);
    }

    pub(super) fn describe(&self, frame: Frame, mtu: Mtu) -> Option<Description> {
        let response = &self.outbox.get(frame.serial)?.message;
        let op = match response.answer {
            Answer::Read(_) => DataOp::ReadResponse,
            Answer::Atomic(value) => DataOp::AtomicAck(value),
        };
        Some(Description {
            op,
            msn: response.request.msn,
            csn: Csn(0),
            len: mtu.span(frame.posn, response.len()).len(),
        })
    }

    /// The `len` bytes from the frame's first on, unless their region has gone.
    pub(super) fn payload<'a>(
        &self,
        frame: Frame,
        len: usize,
        mtu: Mtu,
        regions: &'a Regions,
    ) -> Option<Payload<'a>> {
        let response = &self.outbox.get(frame.serial)?.message;
        let Some(extent) = response.extent() else {
            return Some(Payload::EMPTY);
        };
        if response
            .window
            .is_some_and(|key| !regions.windows.is_unchanged(key, response.checked_at))
        {
            return None;
        }
        let (memory, start) = regions.resolve_granted(extent, response.checked_at)?;
        let offset = start + mtu.span(frame.posn, extent.len).start;
        memory.is_readable(offset, len).then(|| Payload::memory(memory, offset, len))
    }

    /// Whether packets of this response are still of any use.
    pub(super) fn is_open(&self, serial: u64) -> bool {
        self.outbox.get(serial).is_some_and(|entry| !entry.is_acked())
    }

    /// Counts acknowledged packets, and returns their response if they were the last.
    pub(super) fn on_delivered(
        &mut self,
        frame: Frame,
        count: u32,
        regions: &mut Regions,
    ) -> Option<Response> {
        let entry = self.outbox.get_mut(frame.serial).filter(|entry| !entry.is_acked())?;
        entry.acked += count;
        self.holds = 0;
        let response = entry.is_acked().then_some(entry.message)?;
        self.close(&response, regions);
        Some(response)
    }

    pub(super) fn on_withdrawn(&mut self, frame: Frame) {
        if self.is_open(frame.serial) {
            self.outbox.requeue(frame.serial, frame.posn);
        }
    }

    /// A peer should never refuse a response, since it has room for what it asked for. If one does,
    /// we back off, so as not to resend at full speed.
    pub(super) fn on_refused(&mut self, frame: Frame, backoff: Backoff, now: Time) {
        self.on_withdrawn(frame);
        if self.held_until.is_none() {
            let wait = backoff.duration().max(Duration::from_micros(10));
            self.held_until = Some(now + doubled(wait, self.holds, Backoff::MAX.duration()));
            self.holds = self.holds.saturating_add(1);
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.held_until
    }

    pub(super) fn on_timer(&mut self, now: Time) {
        self.held_until.take_if(|until| *until <= now);
    }

    /// Gives a response up, if it is still open.
    pub(super) fn cancel(&mut self, serial: u64, regions: &mut Regions) -> Option<Response> {
        let response = self.outbox.get(serial).filter(|entry| !entry.is_acked())?.message;
        self.outbox.cancel(serial);
        self.outbox.skip(|_, _| true);
        self.close(&response, regions);
        Some(response)
    }

    /// Gives up all responses, and says whether any was open.
    pub(super) fn cancel_all(&mut self, regions: &mut Regions) -> bool {
        let any = self.len() > 0;
        let open = self.outbox.drain().filter(|(_, entry)| !entry.is_acked());
        open.filter_map(|(_, entry)| entry.message.extent())
            .for_each(|extent| regions.unpin(extent));
        any
    }

    fn close(&mut self, response: &Response, regions: &mut Regions) {
        if let Some(extent) = response.extent() {
            regions.unpin(extent);
        }
        while self.outbox.get(self.outbox.head()).is_some_and(|entry| entry.is_acked()) {
            self.outbox.pop();
        }
    }
}
