//! The tags of a queue pair, which take turns on its flows.

use std::collections::VecDeque;

use super::{Description, Frame, Run, TagQueues, Terms};
use crate::proto::Time;
use crate::wire::{Bits256, Tag};

#[derive(Debug, Default)]
pub(crate) struct Tags {
    /// Sorted by tag.
    all: Vec<TagQueues>,
    /// The places in `all` of the tags that have had something to send. The front has the turn.
    line: VecDeque<u8>,
    /// The places of the tags that have reads or atomics under way, and of some that had.
    fetching: Bits256,
}

impl Tags {
    /// Adds a tag, unless it exists. Only done while none has anything to send.
    pub(crate) fn insert(&mut self, queues: TagQueues) -> bool {
        let Err(place) = self.place(queues.tag()) else { return false };
        self.all.reserve_exact(1);
        self.all.insert(place, queues);
        true
    }

    #[inline]
    fn place(&self, tag: Tag) -> Result<usize, usize> {
        match self.all.first() {
            // Most queue pairs have no other.
            Some(first) if first.tag() == tag => Ok(0),
            _ => self.all.binary_search_by_key(&tag, TagQueues::tag),
        }
    }

    pub(crate) fn get(&self, tag: Tag) -> Option<&TagQueues> {
        Some(&self.all[self.place(tag).ok()?])
    }

    pub(crate) fn get_mut(&mut self, tag: Tag) -> Option<&mut TagQueues> {
        let place = self.place(tag).ok()?;
        Some(&mut self.all[place])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &TagQueues> {
        self.all.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut TagQueues> {
        self.all.iter_mut()
    }

    pub(crate) fn into_queues(self) -> Vec<TagQueues> {
        self.all
    }

    #[inline]
    pub(crate) fn describe(&self, frame: Frame, terms: &Terms) -> Option<Description> {
        self.get(frame.tag)?.describe(frame, terms)
    }

    /// Counts a tick of the watchdog. Returns the tags that wait for the peer in vain, and whether
    /// any has given up on a response, which it does after `limit` ticks.
    pub(crate) fn tick(&mut self, limit: u32) -> (Bits256, bool) {
        let (mut stuck, mut unanswered) = (Bits256::EMPTY, false);
        for queues in &mut self.all {
            let ticks = queues.tick();
            stuck.set(queues.tag().0.into(), ticks > 0);
            unanswered |= ticks >= limit && queues.give_up_response();
        }
        (stuck, unanswered)
    }

    /// Puts `tag` in line if it has something to send.
    pub(crate) fn enlist(&mut self, tag: Tag) {
        if let Ok(place) = self.place(tag)
            && self.all[place].unsent() > 0
            && !std::mem::replace(&mut self.all[place].in_line, true)
        {
            self.line.push_back(place as u8);
        }
    }

    /// Whether any tag may have something to send.
    pub(crate) fn any_in_line(&self) -> bool {
        !self.line.is_empty()
    }

    /// The next new packets. A tag that cannot send gives up its turn. `requests` is false during
    /// an HRNR's backoff, when only responses may go.
    #[inline]
    pub(crate) fn peek(&mut self, terms: &Terms, requests: bool) -> Option<Run> {
        for _ in 0..self.line.len() {
            let place = usize::from(*self.line.front()?);
            let queues = &self.all[place];
            let may_fetch =
                || count_fetches(&self.all, &mut self.fetching) < terms.max_rd_atomic.into();
            let request = || requests.then(|| queues.sq.peek(may_fetch)).flatten();
            let response = || queues.responder.responses.peek();
            let frame = if queues.responses_first {
                response().or_else(request)
            } else {
                request().or_else(response)
            };
            if let Some(first) = frame {
                let packets = u16::try_from(queues.alike(first)).unwrap_or(u16::MAX);
                return Some(Run { first, what: queues.describe(first, terms)?, packets });
            }
            self.end_turn();
        }
        None
    }

    /// Takes `count` packets of the run that [`peek`](Self::peek) gave.
    pub(crate) fn take(&mut self, first: Frame, count: u16, now: Time) {
        if let Some(&place) = self.line.front() {
            let queues = &mut self.all[usize::from(place)];
            queues.take(first, count.into(), now);
            if queues.sq.has_fetches() {
                self.fetching.set(place.into(), true);
            }
        }
    }

    /// The packets that the tag whose turn it is has waiting.
    pub(crate) fn backlog(&self) -> u64 {
        self.line.front().map_or(0, |&place| self.all[usize::from(place)].unsent())
    }

    /// Whether no tag in line has anything left to send.
    pub(crate) fn is_drained(&self) -> bool {
        self.line.len() <= 1 && self.backlog() == 0
    }

    /// Sends the front tag to the back of the line, or out of it if it has nothing left.
    pub(crate) fn end_turn(&mut self) {
        let Some(place) = self.line.pop_front() else { return };
        let queues = &mut self.all[usize::from(place)];
        queues.responses_first = !queues.responses_first;
        queues.in_line = queues.unsent() > 0;
        if queues.in_line {
            self.line.push_back(place);
        }
    }
}

/// The reads and atomics under way. The tags that have none left are taken out of `fetching`.
fn count_fetches(all: &[TagQueues], fetching: &mut Bits256) -> u32 {
    fetching.iter().fold(0, |sum, place| {
        fetching.set(place, all[place].sq.has_fetches());
        sum + u32::from(all[place].sq.active_fetches())
    })
}
