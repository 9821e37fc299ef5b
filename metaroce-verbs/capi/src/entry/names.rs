//! Names for the values of enumerations, and conversions of rates.

use std::ffi::{CStr, c_char, c_int};

use crate::export::{Plain, callback, export};

#[rustfmt::skip]
const STATUSES: &[&CStr] = &[
    c"success", c"local length error", c"local QP operation error",
    c"local EE context operation error", c"local protection error", c"Work Request Flushed Error",
    c"memory management operation error", c"bad response error", c"local access error",
    c"remote invalid request error", c"remote access error", c"remote operation error",
    c"transport retry counter exceeded", c"RNR retry counter exceeded",
    c"local RDD violation error", c"remote invalid RD request", c"aborted error",
    c"invalid EE context number", c"invalid EE context state", c"fatal error",
    c"response timeout error", c"general error", c"TM error", c"TM software rendezvous",
];

#[rustfmt::skip]
const EVENTS: &[&CStr] = &[
    c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
    c"local access violation work queue error", c"communication established",
    c"send queue drained", c"path migrated", c"path migration request error",
    c"local catastrophic error", c"port active", c"port error", c"LID change", c"P_Key change",
    c"SM change", c"SRQ catastrophic error", c"SRQ limit reached", c"last WQE reached",
    c"client reregistration", c"GID table change", c"WQ fatal",
];

#[rustfmt::skip]
const OPCODES: &[&CStr] = &[
    c"rdma-write", c"rdma-write-with-imm", c"send", c"send-with-imm", c"rdma-read",
    c"atomic-cmp-and-swp", c"atomic-fetch-and-add", c"local-inv", c"bind-mw", c"send-with-inv",
    c"tso", c"driver1", c"unknown", c"unknown", c"flush", c"atomic-write",
];

const PORT_STATES: &[&CStr] =
    &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];

#[rustfmt::skip]
const NODE_TYPES: &[&CStr] = &[
    c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router",
    c"iWARP NIC", c"usNIC", c"usNIC UDP", c"unspecified",
];

/// For each `ibv_rate` from 2 on: its Mbit/s, and its multiple of 2.5 Gbit/s or else -1.
#[rustfmt::skip]
const RATES: [(c_int, c_int); 23] = [
    (2500, 1), (10_000, 4), (30_000, 12), (5000, 2), (20_000, 8), (40_000, 16), (60_000, 24),
    (80_000, 32), (120_000, 48), (14_062, -1), (56_250, -1), (112_500, -1), (168_750, -1),
    (25_781, -1), (103_125, -1), (206_250, -1), (309_375, -1), (28_125, 11), (53_125, 20),
    (425_000, 160), (637_500, 240), (850_000, 320), (1_275_000, 480),
];

fn name(names: &[&'static CStr], value: u32) -> *const c_char {
    names.get(value as usize).unwrap_or(&c"unknown").as_ptr()
}

fn rate(code: u32) -> (c_int, c_int) {
    RATES.get(code.wrapping_sub(2) as usize).copied().unwrap_or((-1, -1))
}

/// The code of the first rate that `matches`, or else zero, which stands for the port's own.
fn code(matches: impl FnMut(&(c_int, c_int)) -> bool) -> u32 {
    RATES.iter().position(matches).map_or(0, |index| index as u32 + 2)
}

export! {
    "IBVERBS_1.1" fn ibv_wc_status_str(value: u32) -> *const c_char { Ok(name(STATUSES, value)) }
    "IBVERBS_1.1" fn ibv_event_type_str(value: u32) -> *const c_char { Ok(name(EVENTS, value)) }
    "IBVERBS_1.1" fn ibv_port_state_str(value: u32) -> *const c_char { Ok(name(PORT_STATES, value)) }
    "IBVERBS_1.1" fn ibv_node_type_str(value: u32) -> *const c_char { Ok(name(NODE_TYPES, value)) }
    "IBVERBS_1.1" fn ibv_rate_to_mbps(value: u32) -> Plain<c_int> { Ok(rate(value).0) }
    "IBVERBS_1.0" fn ibv_rate_to_mult(value: u32) -> Plain<c_int> { Ok(rate(value).1) }
    "IBVERBS_1.1" fn mbps_to_ibv_rate(mbps: c_int) -> Plain<u32> { Ok(code(|rate| rate.0 == mbps)) }
    "IBVERBS_1.0" fn mult_to_ibv_rate(mult: c_int) -> Plain<u32> {
        Ok(code(|rate| mult > 0 && rate.1 == mult))
    }
}

callback! {
    /// Private to rdma-core, where its symbol version changes with each release. So it has none
    /// here.
    #[unsafe(no_mangle)]
    fn ibv_wr_opcode_str(value: u32) -> *const c_char { Ok(name(OPCODES, value)) }
}
