//! Links that fail and are repaired.

use crate::graph::HostId;

/// How well a link works.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LinkState {
    Up,
    /// It carries nothing, and a host at its end knows that.
    Down,
    /// It loses this share of the packets, and nobody is told.
    Lossy(f64),
}

/// The links that a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// Those of all hosts on a plane.
    Plane(u8),
    /// That of one host on a plane.
    Port(HostId, u8),
    /// Those of a switch.
    Switch(u32),
}

/// A change in the state of some links.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fault {
    pub part: Part,
    pub state: LinkState,
}
