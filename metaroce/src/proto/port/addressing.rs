//! How a queue pair number leads to a UDP port, so that processes can share an address.

use std::ops::{Range, RangeInclusive};

use crate::wire::{DEFAULT_UDP_PORT, QpNum};

/// Set in the queue pair numbers of every device but the first on its address.
const SHARED_BIT: u32 = 1 << 23;
/// The seven bits below that hold the device's distance from the base port.
const OFFSET_SHIFT: u32 = 16;
/// How many devices those bits can tell apart, the first included.
const LARGE: u16 = 128;
/// The first device does not set `SHARED_BIT`, so the numbers that have it and a distance of zero
/// are free. They are split among this many further devices.
const SMALL: u16 = 1024;
const SMALL_SHIFT: u32 = OFFSET_SHIFT - SMALL.ilog2();
/// Verbs reserves numbers 0 and 1, and 0xffffff.
const RESERVED: u32 = 16;

/// Which UDP port a queue pair is reached on.
///
/// A verbs program tells its peer only an address and a queue pair number. So the first device
/// on an address listens on the base port and uses numbers with bit 23 clear, and each later one
/// listens a little higher and says how much higher in bits 22 to 16 of its numbers.
///
/// That serves 128 devices. The numbers that it leaves unused go to 1024 more, which therefore
/// have room for only 63 queue pairs each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addressing {
    /// The UDP destination port of the protocol (4.1).
    pub base_port: u16,
    /// Whether devices may share an address. Turn it off for other implementations, whose numbers
    /// may have bit 23 set and who send only to the base port.
    pub shared: bool,
}

impl Default for Addressing {
    fn default() -> Self {
        Self { base_port: DEFAULT_UDP_PORT, shared: true }
    }
}

impl Addressing {
    /// The ports that a device may listen on.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.base_port..=self.base_port.saturating_add(if self.shared {
            LARGE + SMALL - 1
        } else {
            0
        })
    }

    /// The port on which the device that has `qp` listens.
    pub fn port_of(self, qp: QpNum) -> u16 {
        if !self.shared || qp.0 >> 23 != 1 {
            return self.base_port;
        }
        self.base_port.saturating_add(match (qp.0 >> OFFSET_SHIFT) as u16 % LARGE {
            0 => LARGE + (qp.0 as u16 >> SMALL_SHIFT),
            offset => offset,
        })
    }

    /// The queue pair numbers of the device that listens on `port`.
    pub fn qp_numbers(self, port: u16) -> Range<u32> {
        match port.saturating_sub(self.base_port).min(LARGE + SMALL - 1) {
            0 => RESERVED..SHARED_BIT,
            offset @ LARGE.. => {
                let first = SHARED_BIT | u32::from(offset - LARGE) << SMALL_SHIFT;
                first..first + (1 << SMALL_SHIFT)
            }
            offset => {
                let first = SHARED_BIT | u32::from(offset) << OFFSET_SHIFT;
                first..first + (1 << OFFSET_SHIFT) - RESERVED
            }
        }
    }
}
