//! The peer's messages, from their announcement until the application receives them.

use std::collections::VecDeque;
use std::task::Poll;

use super::frame::{Frame, MAX_COST, WINDOW, cost};
use super::{Error, Result};
use crate::{Bytes, RemoteAddr};

/// Credit is returned only once this much is free. What is kept back meanwhile must leave room for
/// the largest message.
const MIN_CREDIT: usize = (WINDOW - MAX_COST) / 4;

/// An offered message that is to be read now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fetch {
    pub(super) number: u64,
    pub(super) from: RemoteAddr,
    pub(super) len: usize,
}

#[derive(Debug)]
enum Body {
    /// The message is larger than what it counts against the window, so it is read only when the
    /// application asks for it.
    Offered(RemoteAddr),
    Fetching,
    Here(Result<Bytes>),
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// Each with its length.
    messages: VecDeque<(usize, Body)>,
    /// The number of the first of `messages`.
    first: u64,
    /// The part of the window that the peer has used and not had back, and how much of that is free.
    used: usize,
    freed: usize,
    fetches: VecDeque<Fetch>,
    /// The offers that the peer can be told to let go of.
    taken: VecDeque<u64>,
    /// What a receiver gets after the last message.
    end: Option<Result<()>>,
}

impl Inbox {
    pub(super) fn on_message(&mut self, message: Bytes) -> Result<()> {
        self.admit(message.len(), Body::Here(Ok(message)))
    }

    pub(super) fn on_offer(&mut self, from: RemoteAddr, len: usize) -> Result<()> {
        let place = self.messages.len();
        self.admit(len, Body::Offered(from))?;
        if len <= MAX_COST {
            self.fetch(place);
        }
        Ok(())
    }

    fn admit(&mut self, len: usize, body: Body) -> Result<()> {
        if self.end.is_none() {
            self.used += cost(len);
            if self.used > WINDOW {
                return Err(Error::Protocol("it sent more than its window"));
            }
            self.messages.push_back((len, body));
        }
        Ok(())
    }

    fn fetch(&mut self, place: usize) {
        if let Some((len, body)) = self.messages.get_mut(place)
            && let Body::Offered(from) = *body
        {
            *body = Body::Fetching;
            self.fetches.push_back(Fetch { number: self.first + place as u64, from, len: *len });
        }
    }

    pub(super) fn next_fetch(&mut self) -> Option<Fetch> {
        self.fetches.pop_front()
    }

    /// A fetch has ended. Says whether its message was still wanted.
    pub(super) fn on_fetched(&mut self, number: u64, message: Result<Bytes>) -> bool {
        let Some((_, body)) = self.messages.get_mut((number - self.first) as usize) else {
            return false;
        };
        *body = Body::Here(message);
        self.taken.push_back(number);
        true
    }

    pub(super) fn on_finish(&mut self) {
        self.end.get_or_insert(Ok(()));
    }

    /// Takes no more messages. Those that are complete can still be received, up to the first that
    /// is not; after them a receiver gets `why`. Returns how many messages that makes since the
    /// connection began.
    pub(super) fn stop(&mut self, why: &Error) -> u64 {
        let gap = self.messages.iter().position(|(_, body)| !matches!(body, Body::Here(_)));
        if let Some(gap) = gap {
            self.messages.truncate(gap);
            self.end = None;
        }
        self.end.get_or_insert_with(|| Err(why.clone()));
        self.fetches.clear();
        self.first + self.messages.len() as u64
    }

    /// The next message, or none after the last. One above `limit` is skipped, with an error.
    pub(super) fn pop(&mut self, limit: usize) -> Poll<Result<Option<Bytes>>> {
        let Some((len, body)) = self.messages.pop_front() else {
            return self.end.clone().map_or(Poll::Pending, |end| Poll::Ready(end.map(|()| None)));
        };
        let message = match body {
            Body::Here(message) if len <= limit => message,
            Body::Here(_) => Err(Error::TooLarge(len)),
            Body::Offered(_) if len > limit => {
                self.taken.push_back(self.first);
                Err(Error::TooLarge(len))
            }
            Body::Offered(_) | Body::Fetching => {
                self.messages.push_front((len, body));
                self.fetch(0);
                return Poll::Pending;
            }
        };
        self.first += 1;
        self.freed += cost(len);
        Poll::Ready(message.map(Some))
    }

    /// The next frame for the peer. Credit goes only when no `Taken` is waiting, so a peer that
    /// takes no frames runs out of window, and cannot make `taken` grow.
    pub(super) fn next_frame(&mut self) -> Option<Frame> {
        self.taken.pop_front().map(Frame::Taken).or_else(|| {
            (self.freed >= MIN_CREDIT).then(|| {
                self.used -= self.freed;
                Frame::Credit(std::mem::take(&mut self.freed))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    const THERE: RemoteAddr = RemoteAddr { addr: 0, rkey: Key(1) };

    fn message(text: &'static str) -> Poll<Result<Option<Bytes>>> {
        Poll::Ready(Ok(Some(text.into())))
    }

    #[test]
    fn a_message_waits_for_the_offer_before_it() {
        let mut inbox = Inbox::default();
        inbox.on_offer(THERE, 5).unwrap();
        inbox.on_message("second".into()).unwrap();
        assert_eq!(inbox.next_fetch(), Some(Fetch { number: 0, from: THERE, len: 5 }));
        assert_eq!((inbox.pop(9), inbox.next_fetch()), (Poll::Pending, None));
        inbox.on_fetched(0, Ok("first".into()));
        assert_eq!([inbox.pop(9), inbox.pop(9)], [message("first"), message("second")]);
        assert_eq!(inbox.next_frame(), Some(Frame::Taken(0)));
    }

    #[test]
    fn a_huge_message_is_read_only_when_it_is_asked_for_and_within_the_limit() {
        let mut inbox = Inbox::default();
        inbox.on_offer(THERE, usize::MAX).unwrap();
        inbox.on_offer(THERE, 1 << 30).unwrap();
        assert_eq!(inbox.pop(1 << 30), Poll::Ready(Err(Error::TooLarge(usize::MAX))));
        assert_eq!(inbox.next_fetch(), None);
        assert_eq!(inbox.pop(1 << 30), Poll::Pending);
        assert_eq!(inbox.next_fetch().map(|fetch| fetch.number), Some(1));
    }

    #[test]
    fn a_peer_that_ignores_its_window_is_found_out() {
        let mut inbox = Inbox::default();
        let taken = (0..).take_while(|_| inbox.on_message(Bytes::new()).is_ok()).count();
        assert_eq!(taken, WINDOW / cost(0));
    }

    #[test]
    fn a_stop_leaves_no_gap_and_passes_for_no_clean_end() {
        let mut inbox = Inbox::default();
        inbox.on_message("whole".into()).unwrap();
        inbox.on_offer(THERE, 5).unwrap();
        inbox.on_message("after the gap".into()).unwrap();
        inbox.on_finish();
        assert_eq!(inbox.stop(&Error::Closed), 1);
        assert!(!inbox.on_fetched(1, Ok("late".into())));
        let rest = [inbox.pop(99), inbox.pop(99)];
        assert_eq!(rest, [message("whole"), Poll::Ready(Err(Error::Closed))]);
    }
}
