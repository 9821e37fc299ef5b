//! Carries out one rank's schedule, and finds out who is to blame if it cannot.

use std::time::Duration;

use metaroce_verbs::{BytesMut, Inline};

use super::links::Links;
use super::roster::Notice;
use super::stamp::{Stamp, stamp};
use crate::schedule::Step;
use crate::{Call, Cause, DataType, Fault, kernels};

/// Waiting is counted in ticks and not real time, so that no peer is blamed for a pause of our own
/// process.
const TICK: Duration = Duration::from_millis(50);
/// The ticks between probes of the rank that keeps us waiting.
const PROBE_TICKS: u128 = 10;
/// How long a rank waits before it asks who else is in the call. It waits longer in a larger job,
/// where that takes more messages and a healthy call takes more hops.
const STALL_TIME: Duration = Duration::from_millis(500);
const STALL_TIME_PER_RANK: Duration = Duration::from_millis(20);
/// How long it waits for their answers, once it knows that the call will fail.
const ROLL_CALL: Duration = Duration::from_secs(2);
/// A message up to this size fits any window, so it leaves as it is posted.
const PACKET_BYTES: usize = 4096;

/// The caller's slices.
pub(super) struct Operands<'a> {
    pub(super) data_type: DataType,
    /// None if the output is the input too.
    pub(super) input: Option<&'a [u8]>,
    pub(super) output: &'a mut [u8],
}

impl Operands<'_> {
    /// Does the local part of `step` on `data`, which holds what was received, if anything was.
    fn apply(&mut self, step: &Step, call: &Call, data: &mut [u8]) {
        let (data_type, len) = (self.data_type, data.len());
        if let Some(at) = step.read {
            let input = &self.input.unwrap_or(self.output)[at * data_type.size()..][..len];
            match call.op.filter(|_| step.from.is_some()) {
                Some(op) => kernels::reduce(op, (data_type, data), (data_type, input)),
                None => data.copy_from_slice(input),
            }
        }
        if let Some(at) = step.write {
            self.output[at * data_type.size()..][..len].copy_from_slice(data);
        }
    }

    /// Does a step that has no message.
    fn copy(&mut self, step: &Step) {
        if let (Some(input), Some(read), Some(write)) = (self.input, step.read, step.write) {
            let [read, write, len] = [read, write, step.len].map(|it| it * self.data_type.size());
            self.output[write..][..len].copy_from_slice(&input[read..][..len]);
        }
    }
}

/// One call on one rank.
pub(super) struct Execution<'a> {
    links: &'a mut Links,
    rank: usize,
    number: u64,
    call: Call,
    stamp: Stamp,
    timeout: Duration,
    announced: bool,
    /// Whether it has sent more than the transport takes at once.
    sent_bulk: bool,
}

impl<'a> Execution<'a> {
    pub(super) fn new(
        links: &'a mut Links,
        rank: usize,
        number: u64,
        call: Call,
        timeout: Duration,
    ) -> Self {
        let stamp = stamp(&call, number).expect("the call was checked");
        Self { links, rank, number, call, stamp, timeout, announced: false, sent_bulk: false }
    }

    pub(super) fn run(mut self, steps: &[Step], mut operands: Operands<'_>) -> Result<(), Fault> {
        steps.iter().try_for_each(|step| self.take(step, &mut operands))?;
        // Our peers need the rest even if the caller now exits at once. A small message has left
        // already, and waiting for its ack would double the latency.
        if self.sent_bulk {
            self.links.flush_data(self.timeout);
        }
        Ok(())
    }

    /// A message is reduced in the buffer that it came in, and goes on in that buffer too.
    fn take(&mut self, step: &Step, operands: &mut Operands<'_>) -> Result<(), Fault> {
        const DATA: usize = size_of::<Stamp>();
        let len = DATA + step.len * operands.data_type.size();
        let mut buffer = match (step.from, step.to) {
            (Some(from), _) => self.receive(from, len)?,
            (None, Some(to)) if len <= Inline::MAX => {
                let mut message = [0; Inline::MAX];
                message[..DATA].copy_from_slice(&self.stamp);
                operands.apply(step, &self.call, &mut message[DATA..len]);
                self.wait_for_room(to)?;
                self.links.send_inline(to, &message[..len]);
                return Ok(());
            }
            (None, Some(_)) => {
                let mut buffer = self.links.buffer();
                buffer[..DATA].copy_from_slice(&self.stamp);
                buffer
            }
            (None, None) => {
                operands.copy(step);
                return Ok(());
            }
        };
        operands.apply(step, &self.call, &mut buffer[DATA..len]);
        match step.to {
            Some(to) => {
                self.wait_for_room(to)?;
                self.sent_bulk |= len > PACKET_BYTES;
                self.links.send(to, buffer, len);
            }
            None => self.links.recycle(buffer),
        }
        if let Some(from) = step.from {
            self.links.post_receive(from);
        }
        Ok(())
    }

    fn wait_for_room(&mut self, peer: usize) -> Result<(), Fault> {
        self.wait(peer, |this| this.links.has_room(peer).then_some(()))
    }

    fn receive(&mut self, peer: usize, len: usize) -> Result<BytesMut, Fault> {
        self.wait(peer, |this| {
            let message = this.links.peek(peer)?;
            if message.len() == len && message.starts_with(&this.stamp) {
                return this.links.take(peer);
            }
            // It stays unread, and its sender's answer shows how the calls differ.
            this.announce();
            None
        })
    }

    /// Waits until `peer` has done what `ready` looks for.
    fn wait<R>(
        &mut self,
        peer: usize,
        mut ready: impl FnMut(&mut Self) -> Option<R>,
    ) -> Result<R, Fault> {
        let mut waited = Duration::ZERO;
        loop {
            if let Some(found) = ready(self) {
                return Ok(found);
            }
            if self.diagnose(peer, waited).is_some() {
                // What we wait for, or a better explanation, may have come already.
                self.links.drain();
                if let Some(found) = ready(self) {
                    return Ok(found);
                }
                self.diagnose(peer, waited).map_or(Ok(()), Err)?;
            }
            if !self.links.wait(TICK) {
                waited += TICK;
                if (waited.as_millis() / TICK.as_millis()).is_multiple_of(PROBE_TICKS) {
                    self.links.probe(peer);
                }
            }
        }
    }

    /// Why waiting any longer for `peer` is useless, if it is.
    fn diagnose(&mut self, peer: usize, waited: Duration) -> Option<Fault> {
        let (number, call) = (self.number, self.call);
        if let Some(fault) = self.links.roster.stop(number) {
            return Some(fault.clone());
        }
        let stall_time = STALL_TIME + STALL_TIME_PER_RANK * self.links.ranks() as u32;
        let stalled = waited >= stall_time.min(self.timeout / 2);
        if stalled || self.links.roster.callers(number).next().is_some() {
            self.announce();
        }
        if self.links.roster.callers(number).any(|(_, theirs)| theirs != call) {
            // The majority decides who is wrong, so every rank's answer is needed.
            self.links.wait_until(ROLL_CALL, |links| {
                links.roster.absentee(number).is_none() || links.roster.stop(number).is_some()
            });
            let roster = &self.links.roster;
            return roster.stop(number).cloned().or_else(|| roster.dissenter(number));
        }
        // A rank other than `peer` may have done its part before it died, so it is blamed only once
        // the call has stalled.
        let lost = match self.links.is_broken(peer) {
            true => self.links.lost().or(Some(peer)),
            false => self.links.lost().filter(|_| stalled),
        };
        let late = || self.links.roster.latecomer(number, peer, self.timeout);
        let lost = lost.map(|rank| Fault::new(rank, Cause::Lost));
        lost.or_else(|| (waited >= self.timeout.max(2 * TICK)).then(late))
    }

    fn announce(&mut self) {
        if !std::mem::replace(&mut self.announced, true) {
            let notice = Notice::Present(self.number, self.call);
            self.links.tell_all(&notice);
            self.links.roster.record(self.rank, notice);
        }
    }
}
