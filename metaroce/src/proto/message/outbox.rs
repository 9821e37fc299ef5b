//! A queue of messages being sent, and which of their packets are unsent or unacknowledged.

use std::collections::{BTreeSet, VecDeque};

use crate::wire::Posn;

#[derive(Debug)]
pub(super) struct Entry<T> {
    pub message: T,
    pub packets: u32,
    /// How many have been sent at least once: also the POSN of the next new one.
    pub sent: u32,
    pub acked: u32,
}

impl<T> Entry<T> {
    pub(super) fn is_acked(&self) -> bool {
        self.acked == self.packets
    }
}

/// Messages are named by serial numbers, which count from zero and never wrap.
#[derive(Debug)]
pub(super) struct Outbox<T> {
    entries: VecDeque<Entry<T>>,
    /// The serial of the first entry.
    head: u64,
    /// The serial of the first entry that has not been sent in full.
    next: u64,
    /// Packets that were turned away, to be sent under new FSNs before any later ones.
    again: BTreeSet<(u64, Posn)>,
    unsent: u64,
}

impl<T> Outbox<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), head: 0, next: 0, again: BTreeSet::new(), unsent: 0 }
    }

    pub(super) fn head(&self) -> u64 {
        self.head
    }

    /// The serial that the next message will get.
    pub(super) fn end(&self) -> u64 {
        self.head + self.entries.len() as u64
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// How many packets are waiting to be sent.
    pub(super) fn unsent(&self) -> u64 {
        self.unsent
    }

    #[inline]
    pub(super) fn push(&mut self, message: T, packets: u32) {
        self.entries.push_back(Entry { message, packets, sent: 0, acked: 0 });
        self.unsent += u64::from(packets);
    }

    /// A serial before the first gives an index beyond the last.
    fn index(&self, serial: u64) -> usize {
        usize::try_from(serial.wrapping_sub(self.head)).unwrap_or(usize::MAX)
    }

    pub(super) fn get(&self, serial: u64) -> Option<&Entry<T>> {
        self.entries.get(self.index(serial))
    }

    pub(super) fn get_mut(&mut self, serial: u64) -> Option<&mut Entry<T>> {
        self.entries.get_mut(self.index(serial))
    }

    /// The serial of the first entry for which `before` is false; it must be true for a prefix.
    pub(super) fn partition_point(&self, before: impl Fn(&T) -> bool) -> u64 {
        self.head + self.entries.partition_point(|entry| before(&entry.message)) as u64
    }

    /// The packet that is next in line. Its message may have no packets at all: see `skip`.
    pub(super) fn peek(&self) -> Option<(u64, Posn)> {
        let fresh = || Some((self.next, Posn(self.get(self.next)?.sent as u16)));
        self.again.first().copied().or_else(fresh)
    }

    /// How many packets, from the one that [`peek`](Self::peek) gave, differ only in their POSN.
    /// The last packet of a message is never counted with the others.
    pub(super) fn alike(&self) -> u32 {
        let fresh = self.get(self.next).filter(|_| self.again.is_empty());
        fresh.map_or(1, |entry| (entry.packets - entry.sent).saturating_sub(1).max(1))
    }

    /// Takes `count` of the packets that are [`alike`](Self::alike).
    pub(super) fn take(&mut self, count: u32) {
        self.unsent -= u64::from(count);
        if !self.again.is_empty() {
            self.again.pop_first();
        } else if let Some(entry) = self.get_mut(self.next) {
            entry.sent += count;
            self.next += u64::from(entry.sent == entry.packets);
        }
    }

    /// Moves past the messages in line that have nothing left to send, while `may` agrees.
    pub(super) fn skip(&mut self, may: impl Fn(u64, &T) -> bool) {
        while self
            .get(self.next)
            .is_some_and(|entry| entry.sent == entry.packets && may(self.next, &entry.message))
        {
            self.next += 1;
        }
    }

    /// Puts a packet that was taken back in line.
    pub(super) fn requeue(&mut self, serial: u64, posn: Posn) {
        self.unsent += u64::from(self.again.insert((serial, posn)));
    }

    /// Treats all of a message as sent and acknowledged.
    pub(super) fn cancel(&mut self, serial: u64) {
        let waiting = self.again.len();
        self.again.retain(|&(of, _)| of != serial);
        self.unsent -= (waiting - self.again.len()) as u64;
        if let Some(entry) = self.get_mut(serial) {
            let fresh = entry.packets - entry.sent;
            (entry.sent, entry.acked) = (entry.packets, entry.packets);
            self.unsent -= u64::from(fresh);
        }
    }

    /// Removes the first message, which must have no packet waiting.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Entry<T>> {
        let entry = self.entries.pop_front()?;
        self.head += 1;
        self.next = self.next.max(self.head);
        Some(entry)
    }

    /// Removes all messages, with their serials.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = (u64, Entry<T>)> + use<T> {
        let (head, end) = (self.head, self.end());
        let entries = std::mem::take(&mut self.entries);
        *self = Self { head: end, next: end, ..Self::new() };
        (head..).zip(entries)
    }
}
