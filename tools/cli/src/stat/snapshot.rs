//! What a device says of itself. `docs/operations.md` explains the fields.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use metaroce_verbs::monitor::Target;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Device {
    #[serde(default)]
    pub(super) pid: u32,
    #[serde(default)]
    pub(super) program: String,
    /// Its name in the list of devices.
    #[serde(default)]
    pub(super) device: String,
    #[serde(skip, default = "Instant::now")]
    pub(super) taken: Instant,
    pub(super) udp_port: u16,
    /// Whether it has a key.
    #[serde(default)]
    pub(super) protected: bool,
    pub(super) regions: u64,
    pub(super) planes: Vec<Plane>,
    pub(super) counters: Counters,
    pub(super) qps: Vec<Qp>,
}

/// Counts by name. One that is missing is zero.
#[derive(Serialize, Deserialize)]
pub(super) struct Counters(pub(super) BTreeMap<String, u64>);

#[derive(Serialize, Deserialize)]
pub(super) struct Plane {
    pub(super) addr: IpAddr,
    pub(super) interface: Option<String>,
    pub(super) up: bool,
    pub(super) drained: bool,
    gso: bool,
    gro: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Qp {
    pub(super) qp_num: u32,
    pub(super) state: String,
    dest_qp_num: Option<u32>,
    pub(super) mtu: u32,
    fast_start: bool,
    pub(super) qwnd: u32,
    pub(super) qwnd_max: u32,
    target_gbps: u32,
    pub(super) srtt_us: Option<f64>,
    pub(super) min_rtt_us: Option<f64>,
    pub(super) counters: Counters,
    pub(super) pairs: Vec<Pair>,
    pub(super) flows: Vec<Flow>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pair {
    pub(super) plane: usize,
    pub(super) peer: SocketAddr,
    pub(super) state: String,
    pub(super) bytes_sent: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Flow {
    pub(super) id: u16,
    pair: usize,
    entropy: u16,
    pub(super) fwnd: u32,
    pub(super) in_flight: u32,
    pub(super) srtt_us: Option<f64>,
    pub(super) delivered: u64,
    pub(super) marked: u64,
    pub(super) retransmitted: u64,
    pub(super) timed_out: u64,
}

impl Device {
    pub(super) fn read(target: &Target) -> Result<Self, String> {
        let (Target { pid, addr, .. }, taken) = (target.clone(), Instant::now());
        let failed = |why: String| format!("cannot read device {addr} of process {pid}: {why}");
        let json = target.snapshot().map_err(|error| failed(error.to_string()))?;
        let device = serde_json::from_str(&json).map_err(|error| match error.is_eof() {
            true => failed("the device has closed".into()),
            false => failed("its answer is not one of this release".into()),
        })?;
        Ok(Self { pid, program: program(pid), device: addr.to_string(), taken, ..device })
    }
}

impl Counters {
    pub(super) fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

impl Plane {
    pub(super) fn state(&self) -> &'static str {
        match (self.up, self.drained) {
            (true, false) => "up",
            (true, true) => "drained",
            (false, false) => "down",
            (false, true) => "down, drained",
        }
    }
}

impl Qp {
    /// The plane that `flow` is on now.
    pub(super) fn plane_of(&self, flow: &Flow) -> Option<usize> {
        Some(self.pairs.get(flow.pair)?.plane)
    }
}

/// The name of a process, or nothing if `/proc` hides it.
pub(super) fn program(pid: u32) -> String {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}
