//! A device's state as JSON, written as it is gathered.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use super::json::{array, members, object, optional, text};
use super::watched::Watched;
use crate::QpNum;
use crate::stats::{FlowStats, PairState, PairStats, QpStats};

/// Locks the device anew for each queue pair, and never while writing.
pub(super) fn write(watched: &Watched, out: &mut impl Write) -> io::Result<()> {
    let (stats, sockets, offloads, planes, udp_port) = watched.with(|device| {
        let (stats, planes) = (device.with(|engine, _| engine.census()), &device.config().planes);
        (stats, device.socket_counters(), device.offloads(), planes.clone(), device.udp_port())
    })?;
    let (protected, psp) =
        watched.with(|device| (device.config().keys.is_some(), device.psp_counters()))?;
    let planes = (0..).zip(planes).zip(offloads).map(|((port, plane), offloads)| {
        object([
            ("addr", &text(plane.addr)),
            ("interface", &optional(plane.interface.map(text))),
            ("up", &stats.ports_up.contains(port)),
            ("drained", &stats.ports_drained.contains(port)),
            ("gso", &offloads.gso),
            ("gro", &offloads.gro),
        ])
    });
    let head = members::<&dyn Display>([
        ("udp_port", &udp_port as _),
        ("protected", &protected as _),
        ("regions", &stats.regions as _),
        ("planes", &array(planes) as _),
    ]);
    write!(out, r#"{{{head},"qps":["#)?;
    let (mut totals, mut separator, mut missed) = (stats.counters, "", false);
    for num in stats.qps {
        match watched.with(|device| device.with(|engine, _| engine.qp_stats(num)))? {
            Some(stats) => {
                totals += &stats.counters;
                write!(out, "{}{}", std::mem::replace(&mut separator, ","), qp(num, &stats))?;
            }
            None => missed = true,
        }
    }
    // A total that lacked a queue pair destroyed meanwhile would seem to have gone down.
    if missed {
        totals = watched.with(|device| device.with(|engine, _| engine.stats().counters))?;
    }
    write!(
        out,
        r#"],"counters":{{{}}}}}"#,
        members(totals.iter().chain(sockets.iter()).chain(psp.iter()))
    )
}

fn qp(num: QpNum, stats: &QpStats) -> String {
    let counters = members(stats.counters.iter().filter(|&(_, count)| count > 0));
    object([
        ("qp_num", &num.0),
        ("state", &text(stats.state)),
        ("dest_qp_num", &optional(stats.dest_qp_num.map(|num| num.0))),
        ("mtu", &stats.mtu),
        ("fast_start", &stats.fast_start),
        ("qwnd", &stats.qwnd),
        ("qwnd_max", &stats.qwnd_max),
        ("target_gbps", &stats.target_gbps),
        ("srtt_us", &micros(stats.srtt)),
        ("min_rtt_us", &micros(stats.min_rtt)),
        ("counters", &format_args!("{{{counters}}}")),
        ("pairs", &array(stats.pairs.iter().map(pair))),
        ("flows", &array(stats.flows.iter().map(flow))),
    ])
}

fn pair(stats: &PairStats) -> String {
    let state = match stats.state {
        PairState::Up => "up",
        PairState::LocalDown => "local-down",
        PairState::RemoteDown => "remote-down",
        PairState::Silent => "silent",
        PairState::Lossy => "lossy",
        PairState::Unproven => "unproven",
        _ => "unknown",
    };
    object([
        ("plane", &stats.pair.local),
        ("peer", &text(stats.pair.addr)),
        ("state", &text(state)),
        ("bytes_sent", &stats.bytes_sent),
    ])
}

fn flow(stats: &FlowStats) -> String {
    object([
        ("id", &stats.id.0),
        ("pair", &stats.pair),
        ("entropy", &stats.entropy),
        ("fwnd", &stats.fwnd),
        ("in_flight", &stats.in_flight),
        ("srtt_us", &micros(stats.srtt)),
        ("delivered", &stats.tally.delivered),
        ("marked", &stats.tally.marked),
        ("retransmitted", &stats.tally.retransmitted),
        ("timed_out", &stats.tally.timed_out),
    ])
}

fn micros(time: Option<Duration>) -> impl Display {
    optional(time.map(|time| time.as_nanos() as f64 / 1e3))
}
