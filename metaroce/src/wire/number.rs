//! The numbers that headers carry, each its own type so that they cannot be mixed up.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// Sequence numbers wrap, so they have `before` and `since` and deliberately no `PartialOrd`.
macro_rules! wrapping_number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub u16);

        impl $name {
            /// Steps forward from `earlier` to `self`, modulo 2¹⁶.
            pub const fn since(self, earlier: Self) -> u16 {
                self.0.wrapping_sub(earlier.0)
            }

            /// The shortest signed distance from `origin` to `self`.
            pub const fn offset_from(self, origin: Self) -> i16 {
                self.since(origin) as i16
            }

            /// Whether `self` lies in the half of the number circle behind `other`.
            pub const fn before(self, other: Self) -> bool {
                self.offset_from(other) < 0
            }
        }

        impl Add<u16> for $name {
            type Output = Self;
            fn add(self, steps: u16) -> Self {
                Self(self.0.wrapping_add(steps))
            }
        }

        impl AddAssign<u16> for $name {
            fn add_assign(&mut self, steps: u16) {
                *self = *self + steps;
            }
        }

        impl Sub<u16> for $name {
            type Output = Self;
            fn sub(self, steps: u16) -> Self {
                Self(self.0.wrapping_sub(steps))
            }
        }
    };
}

wrapping_number! {
    /// Flow sequence number: counts the packets of one flow (2.5).
    Fsn
}
wrapping_number! {
    /// Message sequence number: counts the messages of one tag (2.2).
    Msn
}
wrapping_number! {
    /// Completion sequence number: counts the messages of one tag that consume a receive (2.4).
    Csn
}

/// Packet offset sequence number: a packet's place in its message, in MTUs (2.3). It never wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Posn(pub u16);

/// Names a flow within a queue pair; twelve bits on the wire (8.1.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u16);

impl FlowId {
    /// The flow's place in a table of flows.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names one of the independently ordered message streams of a queue pair (10.6).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u8);

/// A queue pair number (8.1.4).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpNum(pub u32);

impl fmt::Display for QpNum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The key of a memory region: its R_Key to a peer, its L_Key to its owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u32);

/// The low 32 bits of the sender's nanosecond clock (8.2.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Timestamp(pub u32);

/// One bit for each of up to sixteen ports (8.5.7).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortSet(pub u16);

impl PortSet {
    /// How many ports a set can name.
    pub const CAPACITY: usize = 16;

    /// Ports `0..count`.
    pub fn first(count: usize) -> Self {
        Self(((1u32 << count.min(Self::CAPACITY)) - 1) as u16)
    }

    /// Whether `port` is in the set.
    pub fn contains(self, port: u8) -> bool {
        self.0 & Self::bit(port) != 0
    }

    /// Adds or removes `port`.
    pub fn set(&mut self, port: u8, member: bool) {
        self.0 = self.0 & !Self::bit(port) | if member { Self::bit(port) } else { 0 };
    }

    /// How many ports are in the set.
    pub const fn count(self) -> u32 {
        self.0.count_ones()
    }

    fn bit(port: u8) -> u16 {
        1u16.checked_shl(port.into()).unwrap_or(0)
    }
}

/// The payload of a full packet, which both ends of a queue pair must agree on (2.3.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mtu {
    /// 256 bytes.
    Mtu256 = 256,
    /// 512 bytes.
    Mtu512 = 512,
    /// 1024 bytes: the largest that fits a 1500-byte link.
    Mtu1024 = 1024,
    /// 2048 bytes.
    Mtu2048 = 2048,
    /// 4096 bytes: the size that every implementation supports.
    #[default]
    Mtu4096 = 4096,
    /// 8192 bytes (10.5).
    Mtu8192 = 8192,
}

impl Mtu {
    /// Every size, smallest first.
    pub const ALL: [Self; 6] =
        [Self::Mtu256, Self::Mtu512, Self::Mtu1024, Self::Mtu2048, Self::Mtu4096, Self::Mtu8192];

    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        self as usize
    }

    /// The MTU of exactly `bytes`, if there is one.
    pub fn from_bytes(bytes: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// The largest MTU whose packets all fit in a UDP payload of `room` bytes.
    pub fn fitting(room: usize) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + super::MAX_DATA_OVERHEAD <= room)
    }

    /// The longest message: as many full packets as there are POSNs (2.3).
    pub const fn max_message(self) -> usize {
        self.bytes() << 16
    }

    /// How many packets carry a message of `len` bytes. An empty message still takes one.
    pub fn packets(self, len: usize) -> u32 {
        len.div_ceil(self.bytes()).max(1) as u32
    }

    /// The bytes of a `len`-byte message that packet `posn` carries.
    pub fn span(self, posn: Posn, len: usize) -> std::ops::Range<usize> {
        let start = usize::from(posn.0) * self.bytes();
        start.min(len)..(start + self.bytes()).min(len)
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
