//! What a run does, and what that costs the server.

use std::fmt;
use std::ops::Range;

use metaroce_verbs::Mtu;
use serde::{Deserialize, Serialize};

use super::pattern::Pattern;
use crate::units;

/// The most queue pairs of one run.
pub(super) const MAX_QPS: u32 = 16_384;
/// The most requests outstanding on one queue pair.
pub(super) const MAX_DEPTH: u32 = 4096;
pub(super) const ATOMIC_SIZE: usize = 8;
/// The payload that the default depth keeps outstanding, over all queue pairs.
const PIPE: usize = 8 << 20;
/// A generous figure for what a device keeps for each work request.
const REQUEST_COST: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Op {
    Send,
    Write,
    Read,
    FetchAdd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Mode {
    /// Keep every queue full.
    Bw,
    /// One message at a time; a send is answered by a send.
    Lat,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Workload {
    pub(super) op: Op,
    pub(super) mode: Mode,
    pub(super) size: usize,
    pub(super) qps: usize,
    pub(super) depth: usize,
    pub(super) verify: bool,
}

impl Workload {
    /// What a client that runs nothing counts as.
    pub(super) const NONE: Self =
        Self { op: Op::Write, mode: Mode::Lat, size: 0, qps: 1, depth: 1, verify: false };

    pub(super) fn default_depth(size: usize, qps: usize) -> usize {
        // A lone queue pair needs a second message to cover the end of the first.
        (PIPE / size.max(16 << 10) / qps).clamp(if qps == 1 { 2 } else { 1 }, 128)
    }

    /// Whether the numbers are within the limits, which makes the arithmetic below safe.
    pub(super) fn is_sane(&self) -> bool {
        (1..=MAX_QPS as usize).contains(&self.qps)
            && (1..=MAX_DEPTH as usize).contains(&self.depth)
            && self.size <= Mtu::Mtu8192.max_message()
            && (self.op != Op::FetchAdd || self.size == ATOMIC_SIZE)
    }

    pub(super) fn is_ping_pong(&self) -> bool {
        self.op == Op::Send && self.mode == Mode::Lat
    }

    /// Such a write needs an immediate, or it would complete without touching the wire.
    pub(super) fn is_empty_write(&self) -> bool {
        self.op == Op::Write && self.size == 0
    }

    /// Whether each message has contents and a slot of its own.
    fn has_patterns(&self) -> bool {
        self.verify && self.op != Op::FetchAdd
    }

    /// How many receives the server keeps posted on each queue pair.
    pub(super) fn receives(&self) -> usize {
        if self.op != Op::Send && !self.has_patterns() && !self.is_empty_write() {
            0
        } else if self.verify && self.qps * self.depth * self.size > 32 * PIPE {
            self.depth
        } else {
            // The client hears that a message arrived before the server can replace its receive.
            2 * self.depth
        }
    }

    /// Where a message lies in the server's region.
    ///
    /// A message cannot start without a receive, and the server posts that only when it has done
    /// with the slot's previous message.
    pub(super) fn slot(&self, message: Pattern) -> Range<usize> {
        if !self.has_patterns() {
            return 0..self.size;
        }
        let slots = self.receives();
        let index = message.qp * slots + (message.number % slots as u64) as usize;
        index * self.size..(index + 1) * self.size
    }

    /// Without patterns all messages share one place, which then stays in cache.
    pub(super) fn region_len(&self) -> usize {
        self.size * if self.has_patterns() { self.qps * self.receives() } else { 1 }
    }

    /// The bytes that the server needs: the region, and the entries of its queues.
    pub(super) fn memory(&self) -> usize {
        self.region_len() + 2 * self.qps * self.depth * REQUEST_COST
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let op = match self.op {
            Op::Send => "send",
            Op::Write => "write",
            Op::Read => "read",
            Op::FetchAdd => "fetch-add",
        };
        write!(f, "{op} of {} on {} QP, ", units::size(self.size as u64), self.qps)?;
        match self.mode {
            Mode::Bw => write!(f, "{} deep", self.depth),
            Mode::Lat => f.write_str("one at a time"),
        }
    }
}
