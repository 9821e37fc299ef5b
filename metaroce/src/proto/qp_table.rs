//! A device's queue pairs, by number.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::host::Host;
use super::qp::Qp;
use super::ud::UdQp;
use super::{Counters, Error, limits};
use crate::wire::{Header, QpNum, Tag};

#[derive(Debug)]
pub(super) struct QpTable {
    connected: FxHashMap<QpNum, Box<Qp>>,
    datagram: FxHashMap<QpNum, UdQp>,
    /// The connected ones that are destroyed and still answer retransmissions.
    lingering: FxHashSet<QpNum>,
    /// What those that are gone had counted.
    retired: Counters,
    /// The numbers go round, so that none is used again soon.
    numbers: Range<u32>,
    next: u32,
}

impl QpTable {
    /// `salt` picks where in `numbers` it starts.
    pub(super) fn new(numbers: Range<u32>, salt: u64) -> Self {
        let (connected, datagram, lingering, retired) = Default::default();
        let next = numbers.start + (salt % numbers.len() as u64) as u32;
        Self { connected, datagram, lingering, retired, numbers, next }
    }

    /// The next number that no queue pair of either kind has.
    pub(super) fn draw_number(&mut self) -> Result<QpNum, Error> {
        let (taken, Range { start, end }) =
            (self.connected.len() + self.datagram.len(), self.numbers.clone());
        limits::check("queue pairs", taken + 1, limits::MAX_QPS.min(self.numbers.len()))?;
        loop {
            let num = QpNum(self.next);
            self.next = if num.0 + 1 < end { num.0 + 1 } else { start };
            if !self.connected.contains_key(&num) && !self.datagram.contains_key(&num) {
                return Ok(num);
            }
        }
    }

    pub(super) fn insert(&mut self, num: QpNum, qp: Box<Qp>) {
        self.connected.insert(num, qp);
    }

    /// A connected queue pair, even one that only lingers.
    pub(super) fn get(&self, num: QpNum) -> Option<&Qp> {
        self.connected.get(&num).map(Box::as_ref)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, num: QpNum) -> Option<&mut Qp> {
        self.connected.get_mut(&num).map(Box::as_mut)
    }

    /// A connected queue pair that the application still has.
    pub(super) fn live(&self, num: QpNum) -> Option<&Qp> {
        self.get(num).filter(|qp| !qp.is_destroyed())
    }

    #[inline]
    pub(super) fn live_mut(&mut self, num: QpNum) -> Option<&mut Qp> {
        self.get_mut(num).filter(|qp| !qp.is_destroyed())
    }

    /// The queue pair whose connection a packet belongs to.
    #[inline]
    pub(super) fn receiver_of(&mut self, header: &Header) -> Option<&mut Qp> {
        self.get_mut(header.dst_qp).filter(|qp| qp.peer() == Some(header.src_qp))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Qp> {
        self.connected.values_mut().map(Box::as_mut)
    }

    /// The connected queue pairs that the application still has, in order.
    pub(super) fn live_numbers(&self) -> Vec<QpNum> {
        let mut live = Vec::from_iter(self.connected.keys().copied());
        live.retain(|num| !self.lingering.contains(num));
        live.sort_unstable();
        live
    }

    pub(super) fn live_tags(&self) -> Vec<(QpNum, Tag)> {
        let qps = self.connected.iter();
        qps.flat_map(|(&num, qp)| qp.queues().live_tags().map(move |tag| (num, tag))).collect()
    }

    /// Keeps a queue pair that has just been destroyed for as long as it lingers.
    pub(super) fn on_destroyed(&mut self, host: &mut Host, num: QpNum) {
        self.lingering.insert(num);
        self.retire_if_quiet(host, num);
    }

    /// Forgets a destroyed queue pair that has lingered for long enough.
    pub(super) fn retire_if_quiet(&mut self, host: &mut Host, num: QpNum) {
        if self.get(num).and_then(Qp::lingers_until).is_some_and(|until| until <= host.now)
            && let Some(qp) = self.connected.remove(&num)
        {
            self.retired += &qp.retire(host);
            self.lingering.remove(&num);
        }
    }

    pub(super) fn any_lingers(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// What the destroyed queue pairs have counted.
    pub(super) fn counters_of_destroyed(&self) -> Counters {
        let mut counters = self.retired.clone();
        self.lingering.iter().for_each(|num| counters += self.connected[num].counters());
        counters
    }

    pub(super) fn insert_ud(&mut self, num: QpNum, qp: UdQp) {
        self.datagram.insert(num, qp);
    }

    pub(super) fn ud(&self, num: QpNum) -> Option<&UdQp> {
        self.datagram.get(&num)
    }

    pub(super) fn ud_mut(&mut self, num: QpNum) -> Option<&mut UdQp> {
        self.datagram.get_mut(&num)
    }

    pub(super) fn remove_ud(&mut self, num: QpNum) {
        self.datagram.remove(&num);
    }

    pub(super) fn ud_numbers(&self) -> Vec<QpNum> {
        self.datagram.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::proto::PdId;

    #[test]
    fn numbers_go_round_past_those_in_use() {
        let mut table = QpTable::new(11..14, 1);
        let add = |table: &mut QpTable, num| {
            table.insert(QpNum(num), Box::new(Qp::new(QpNum(num), PdId(1), Arc::default())));
        };
        add(&mut table, 13);
        assert_eq!([(); 3].map(|()| table.draw_number().unwrap().0), [12, 11, 12]);
        [11, 12].into_iter().for_each(|num| add(&mut table, num));
        assert!(table.draw_number().is_err());
    }
}
