//! Carries trains from one engine to another as sockets with GSO and GRO would: whole.

use std::ops::Range;

use metaroce::proto::{Arrival, Engine, Outlet, PacketRun, Payload, Route, Time, limits};
use metaroce::wire::{self, Header};

#[derive(Debug)]
pub(crate) struct Link {
    bytes: Vec<u8>,
    /// The length of each train's packets, and where it lies in `bytes`. The last is still open.
    trains: Vec<(usize, Range<usize>)>,
    packets: u64,
    lose_one_in: Option<u64>,
}

impl Link {
    pub(crate) fn new(lose_one_in: Option<u64>) -> Self {
        // The trains of one turn, and acks ahead of them.
        let (bytes, mut trains) = (vec![0; 6 * limits::MAX_TRAIN_BYTES], Vec::with_capacity(256));
        trains.push((0, 0..0));
        Self { bytes, trains, packets: 0, lose_one_in }
    }

    pub(crate) fn packets(&self) -> u64 {
        self.packets
    }

    /// Gives `engine` all trains that have been sent.
    pub(crate) fn deliver(&mut self, engine: &mut Engine, arrival: &Arrival, now: Time) {
        for (segment, bytes) in self.trains.drain(..).filter(|(_, bytes)| !bytes.is_empty()) {
            engine.handle_train(now, arrival, segment, &self.bytes[bytes]);
        }
        self.trains.push((0, 0..0));
    }

    /// Adds `count` packets of one length, which `encode` writes.
    fn add(&mut self, count: usize, encode: impl FnOnce(&mut [u8]) -> usize) {
        let (segment, train) = self.trains.last_mut().unwrap();
        let len = encode(&mut self.bytes[train.end..]);
        if *segment == 0 {
            *segment = len / count;
        }
        train.end += len;
        self.packets += count as u64;
    }
}

impl Outlet for Link {
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        let lost = self.lose_one_in.is_some_and(|period| self.packets.is_multiple_of(period));
        let fill = |room: &mut [u8]| payload.copy_to(room);
        self.add(
            1,
            |out| if lost { 0 } else { wire::encode_into(out, header, payload.len(), fill) },
        );
    }

    fn send(&mut self, _route: &Route) {
        let end = self.trains.last().unwrap().1.end;
        self.trains.push((0, end..end));
    }

    fn send_runs<'a>(&mut self, route: &Route, runs: impl FnOnce(&mut dyn FnMut(&PacketRun<'a>))) {
        runs(&mut |run| match self.lose_one_in {
            None => self.add(run.packets().len(), |out| run.encode_into(out)),
            Some(_) => run.packets().for_each(|(header, payload)| self.push(&header, payload)),
        });
        self.send(route);
    }

    fn coalesces(&self, _port: u8) -> bool {
        true
    }
}
