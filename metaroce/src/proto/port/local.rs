//! The device's own ports (7.5.2) and its entropy counter (7.1).

use crate::wire::{Mtu, PortSet};

#[derive(Debug)]
pub(crate) struct LocalPorts {
    count: u8,
    pub up: PortSet,
    pub drained: PortSet,
    /// The largest MTU that each port's link carries, if any.
    pub mtus: [Option<Mtu>; PortSet::CAPACITY],
    /// The rate of each port, in Gbit/s.
    gbps: u32,
    entropy_values: u16,
    next_entropy: u16,
}

impl LocalPorts {
    pub(crate) fn new(count: u8, gbps: u32, entropy_values: u16) -> Self {
        let up = PortSet::first(count.into());
        let (drained, mtus) = (PortSet::default(), [Some(Mtu::Mtu8192); _]);
        Self { count, up, drained, mtus, gbps, entropy_values, next_entropy: 0 }
    }

    pub(crate) fn count(&self) -> u8 {
        self.count
    }

    /// The ports that may transmit data.
    pub(crate) fn ready(&self) -> PortSet {
        PortSet(self.up.0 & !self.drained.0)
    }

    /// The Active Port Set for an ack. A device with one port has nothing to tell (8.5.7).
    pub(crate) fn advertised(&self) -> PortSet {
        if self.count > 1 { self.ready() } else { PortSet::default() }
    }

    /// The rate of the working ports together, in Gbit/s.
    pub(crate) fn total_gbps(&self) -> u32 {
        self.gbps.saturating_mul(self.ready().count().max(1))
    }

    /// The next entropy value that is not `taken`, or simply the next if all are.
    pub(crate) fn draw_entropy(&mut self, taken: impl Fn(u16) -> bool) -> u16 {
        let (first, values) = (u32::from(self.next_entropy), u32::from(self.entropy_values));
        let mut candidates = (first..first + values).map(|value| (value % values) as u16);
        let entropy = candidates.find(|&value| !taken(value)).unwrap_or(self.next_entropy);
        self.next_entropy = (entropy + 1) % self.entropy_values;
        entropy
    }

    /// The entropy for answering a packet from `source_port`, which changes when that does (7.1.1).
    pub(crate) fn mirror_entropy(&self, source_port: u16) -> u16 {
        source_port % self.entropy_values
    }
}
