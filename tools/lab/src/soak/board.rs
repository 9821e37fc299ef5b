//! What the supervisor and the peers tell each other, through files that are replaced whole.

use std::fs;
use std::ops::AddAssign;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::gauges::Gauges;
use crate::sandbox::SCRATCH;

pub(super) const ORDERS: &str = "orders";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Orders {
    /// Whether to end all connections and make no more.
    pub rest: bool,
    /// The victim is the host that is killed, or stopped for too long. This counts the starts and
    /// the ends of its absences, so it is odd during one.
    pub absences: u64,
}

impl Orders {
    /// Whether the victim has been away at any time since the orders were `earlier`.
    pub(super) fn excuse_since(self, earlier: Self) -> bool {
        self.absences != earlier.absences || self.absences % 2 == 1
    }
}

/// What a peer has done so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub connections: u64,
    /// Connections and set-ups that failed because the victim was away.
    pub lost: u64,
    pub operations: u64,
    pub bytes: u64,
    pub datagrams: u64,
    pub retransmits: u64,
    pub port_changes: u64,
    pub not_ready: u64,
    pub sealed: u64,
    pub key_exchanges: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.connections += other.connections;
        self.lost += other.lost;
        self.operations += other.operations;
        self.bytes += other.bytes;
        self.datagrams += other.datagrams;
        self.retransmits += other.retransmits;
        self.port_changes += other.port_changes;
        self.not_ready += other.not_ready;
        self.sealed += other.sealed;
        self.key_exchanges += other.key_exchanges;
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub process: u32,
    pub tally: Tally,
    /// Set once it has been told to rest and has no busy connection left.
    pub at_rest: Option<Gauges>,
}

pub(super) fn status_of(host: usize) -> String {
    format!("status-{host}")
}

pub(super) fn post(name: &str, value: &impl Serialize) -> Result<()> {
    let draft = format!("{SCRATCH}/{name}.draft");
    fs::write(&draft, serde_json::to_vec(value)?)?;
    Ok(fs::rename(draft, format!("{SCRATCH}/{name}"))?)
}

pub(super) fn read<T: DeserializeOwned>(name: &str) -> Result<T> {
    Ok(serde_json::from_slice(&fs::read(format!("{SCRATCH}/{name}"))?)?)
}
