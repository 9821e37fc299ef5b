//! The messages that this end has accepted, until the peer has them.

use std::collections::{BTreeMap, VecDeque};

use super::frame::{Frame, cost};
use super::{Error, Result};
use crate::{Bytes, Mr};

/// A message, in the form that it travels in.
#[derive(Debug)]
pub(super) enum Outgoing {
    Whole(Bytes),
    /// Registered, for the peer to read.
    Offered(Mr),
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// The frames that are not yet posted. One that holds a whole message has that message's
    /// number, since its ack means that the message is delivered.
    frames: VecDeque<(Frame, Option<u64>)>,
    accepted: u64,
    /// The messages that are not yet delivered, by number, with the region of each that is offered.
    undelivered: BTreeMap<u64, Option<Mr>>,
    /// The part of the window that the peer has yet to give back.
    spent: usize,
    /// Why no more messages are accepted.
    shut: Option<Error>,
    /// Once sending has halted: how many messages will ever be delivered, and why no more will.
    halted: Option<(u64, Error)>,
}

impl Outbox {
    /// Accepts a message that the caller has found room for in the window.
    pub(super) fn push(&mut self, message: Outgoing) -> Result<()> {
        self.shut.clone().map_or(Ok(()), Err)?;
        let (len, frame, region) = match message {
            Outgoing::Whole(bytes) => {
                (bytes.len(), (Frame::Message(bytes), Some(self.accepted)), None)
            }
            Outgoing::Offered(mr) => {
                (mr.len(), (Frame::Offer(mr.remote(), mr.len()), None), Some(mr))
            }
        };
        self.frames.push_back(frame);
        self.undelivered.insert(self.accepted, region);
        self.accepted += 1;
        self.spent += cost(len);
        Ok(())
    }

    /// Accepts no more, and tells the peer so after the last message.
    pub(super) fn finish(&mut self) {
        if self.shut.is_none() {
            self.shut = Some(Error::Closed);
            self.frames.push_back((Frame::Finish, None));
        }
    }

    /// Drops all that is left. The peer has `count` messages if it said so, and else those that
    /// are known to be delivered.
    pub(super) fn halt(&mut self, count: Option<u64>, why: &Error) {
        let count = count.unwrap_or(self.delivered());
        self.halted.get_or_insert_with(|| (count, why.clone()));
        self.shut.get_or_insert_with(|| why.clone());
        self.frames.clear();
        self.undelivered.clear();
    }

    pub(super) fn next_frame(&mut self) -> Option<(Frame, Option<u64>)> {
        self.frames.pop_front()
    }

    pub(super) fn on_delivered(&mut self, number: u64) {
        self.undelivered.remove(&number);
    }

    pub(super) fn on_credit(&mut self, bytes: usize) -> Result<()> {
        let spent = self.spent.checked_sub(bytes);
        self.spent = spent.ok_or(Error::Protocol("it gave back more than was sent"))?;
        Ok(())
    }

    pub(super) fn why_shut(&self) -> Option<&Error> {
        self.shut.as_ref()
    }

    pub(super) fn accepted(&self) -> u64 {
        self.accepted
    }

    fn delivered(&self) -> u64 {
        self.undelivered.first_key_value().map_or(self.accepted, |(&number, _)| number)
    }

    /// Whether the peer has the first `count` messages; `None` while that is not yet known.
    pub(super) fn fate(&self, count: u64) -> Option<Result<()>> {
        match &self.halted {
            Some((delivered, why)) if count > *delivered => Some(Err(why.clone())),
            _ => (count <= self.delivered()).then_some(Ok(())),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.undelivered.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_three() -> Outbox {
        let mut outbox = Outbox::default();
        (0..3).for_each(|_| outbox.push(Outgoing::Whole("x".into())).unwrap());
        outbox
    }

    #[test]
    fn a_message_counts_as_delivered_only_with_all_before_it() {
        let mut outbox = with_three();
        outbox.on_delivered(1);
        assert_eq!(outbox.fate(2), None);
        outbox.on_delivered(0);
        assert_eq!((outbox.fate(2), outbox.fate(3)), (Some(Ok(())), None));
    }

    #[test]
    fn the_count_of_a_peer_that_stops_decides_which_messages_were_lost() {
        let mut outbox = with_three();
        outbox.halt(Some(2), &Error::PeerClosed);
        outbox.halt(None, &Error::Closed);
        assert_eq!((outbox.fate(2), outbox.fate(3)), (Some(Ok(())), Some(Err(Error::PeerClosed))));
        assert_eq!(outbox.push(Outgoing::Whole("x".into())), Err(Error::PeerClosed));
    }

    #[test]
    fn a_peer_cannot_widen_the_window() {
        let mut outbox = with_three();
        assert_eq!(outbox.on_credit(3 * cost(1)), Ok(()));
        assert!(outbox.on_credit(1).is_err());
    }
}
