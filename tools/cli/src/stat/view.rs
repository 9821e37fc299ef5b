//! Two snapshots of a device, as tables of rates.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::snapshot::{Counters, Device, Flow, Qp};
use crate::table::Table;
use crate::units::{gbps, per_second};

/// Counters with these in their names tell of trouble, and are shown once they are above zero.
const TROUBLE: [&str; 9] = [
    "drop",
    "error",
    "nak",
    "rnr_sent",
    "_changes",
    "lost",
    "fallback",
    "psp_refused",
    "mismatches",
];

/// A thing as it is now, and as it was if it existed.
struct Change<'a, T> {
    before: Option<&'a T>,
    now: &'a T,
}

impl<T> Change<'_, T> {
    fn of(&self, count: impl Fn(&T) -> u64) -> u64 {
        count(self.now).saturating_sub(self.before.map_or(0, count))
    }
}

impl Change<'_, Qp> {
    fn count(&self, name: &str) -> u64 {
        self.of(|qp| qp.counters.get(name))
    }

    fn flows(&self) -> impl Iterator<Item = Change<'_, Flow>> {
        let earlier = |id| self.before?.flows.iter().find(|flow| flow.id == id);
        self.now.flows.iter().map(move |now| Change { before: earlier(now.id), now })
    }
}

pub(super) fn render(before: &Device, now: &Device, top: usize, with_flows: bool) -> String {
    let time = now.taken - before.taken;
    let earlier = HashMap::<_, _>::from_iter(before.qps.iter().map(|qp| (qp.qp_num, qp)));
    let qps = now.qps.iter().map(|now| Change { now, before: earlier.get(&now.qp_num).copied() });
    let mut qps = Vec::from_iter(qps);
    qps.sort_by_cached_key(|qp| Reverse(qp.count("bytes_sent") + qp.count("bytes_received")));
    let shown = &qps[..top.min(qps.len())];

    let counters = Change { before: Some(&before.counters), now: &now.counters };
    let mut parts = vec![summary(now, &counters, time), planes(now, &qps, time).to_string()];
    if !shown.is_empty() {
        parts.push(queue_pairs(shown, time).to_string());
    }
    if shown.len() < qps.len() {
        parts
            .push(format!("{} more queue pairs; raise --top to see them", qps.len() - shown.len()));
    }
    if with_flows {
        parts.push(flows(shown, time).to_string());
    }
    parts.extend(trouble(&counters, time).map(|table| table.to_string()));
    parts.join("\n\n")
}

fn summary(device: &Device, counters: &Change<'_, Counters>, time: Duration) -> String {
    let count = |name| counters.of(|counters| counters.get(name));
    format!(
        "device {} of process {} ({}): {} queue pairs, {} regions, {}\n\
         sending {} Gbit/s, receiving {} Gbit/s; {} retransmissions/s, {} marks/s",
        device.device,
        device.pid,
        device.program.escape_debug(),
        device.qps.len(),
        device.regions,
        if device.protected { "protected with PSP" } else { "not protected" },
        bit_rate(count("bytes_sent"), time),
        bit_rate(count("bytes_received"), time),
        rate(count("retransmits"), time),
        rate(count("cnp_received"), time),
    )
}

fn planes(device: &Device, qps: &[Change<'_, Qp>], time: Duration) -> Table {
    let mut table =
        Table::titled(&["PLANE", "ADDRESS", "INTERFACE", "STATE", "TX Gbit/s", "FLOWS", "PAIRS"]);
    for (index, plane) in device.planes.iter().enumerate() {
        let (mut bytes, mut flows, mut states) = (0, 0, BTreeMap::<_, usize>::new());
        let on_plane = |qp: &Qp| -> u64 {
            qp.pairs.iter().filter(|pair| pair.plane == index).map(|pair| pair.bytes_sent).sum()
        };
        for change @ Change { now: qp, .. } in qps {
            bytes += change.of(on_plane);
            flows +=
                qp.flows.iter().filter(|f| f.fwnd > 0 && qp.plane_of(f) == Some(index)).count();
            for pair in qp.pairs.iter().filter(|pair| pair.plane == index) {
                *states.entry(&pair.state).or_default() += 1;
            }
        }
        let states =
            states.iter().map(|(state, count)| format!("{count} {}", state.escape_debug()));
        table.row(&[
            &index,
            &plane.addr,
            &plane.interface.as_deref().unwrap_or("-").escape_debug(),
            &plane.state(),
            &bit_rate(bytes, time),
            &flows,
            &Vec::from_iter(states).join(", "),
        ]);
    }
    table
}

fn queue_pairs(qps: &[Change<'_, Qp>], time: Duration) -> Table {
    let mut table = Table::titled(&[
        "QP",
        "STATE",
        "PEER",
        "MTU",
        "TX Gbit/s",
        "RX Gbit/s",
        "QWND/MAX",
        "RTT/MIN us",
        "MARKS/s",
        "RETX/s",
        "TIMEOUTS/s",
    ]);
    for change @ Change { now: qp, .. } in qps {
        table.row(&[
            &qp.qp_num,
            &qp.state.escape_debug(),
            &qp.pairs.first().map_or("-".into(), |pair| pair.peer.to_string()),
            &qp.mtu,
            &bit_rate(change.count("bytes_sent"), time),
            &bit_rate(change.count("bytes_received"), time),
            &format_args!("{}/{}", qp.qwnd, qp.qwnd_max),
            &format_args!("{}/{}", rtt(qp.srtt_us), rtt(qp.min_rtt_us)),
            &rate(change.count("cnp_received"), time),
            &rate(change.count("retransmits"), time),
            &rate(change.count("timeouts"), time),
        ]);
    }
    table
}

fn flows(qps: &[Change<'_, Qp>], time: Duration) -> Table {
    let mut table = Table::titled(&[
        "QP",
        "FLOW",
        "PLANE",
        "FWND",
        "IN FLIGHT",
        "RTT us",
        "PACKETS/s",
        "MARKS/s",
        "RETX/s",
    ]);
    for qp in qps {
        for flow in qp.flows() {
            table.row(&[
                &qp.now.qp_num,
                &flow.now.id,
                &qp.now.plane_of(flow.now).map_or("-".into(), |plane| plane.to_string()),
                &flow.now.fwnd,
                &flow.now.in_flight,
                &rtt(flow.now.srtt_us),
                &rate(flow.of(|flow| flow.delivered), time),
                &rate(flow.of(|flow| flow.marked), time),
                &rate(flow.of(|flow| flow.retransmitted), time),
            ]);
        }
    }
    table
}

fn trouble(counters: &Change<'_, Counters>, time: Duration) -> Option<Table> {
    let mut table = None;
    for (name, &total) in &counters.now.0 {
        if total > 0 && TROUBLE.iter().any(|word| name.contains(word)) {
            let recent = rate(counters.of(|counters| counters.get(name)), time);
            let table =
                table.get_or_insert_with(|| Table::titled(&["COUNTER", "TOTAL", "PER SECOND"]));
            table.row(&[&name.escape_debug(), &total, &recent]);
        }
    }
    table
}

fn bit_rate(bytes: u64, time: Duration) -> String {
    format!("{:.3}", gbps(bytes, time))
}

fn rate(count: u64, time: Duration) -> String {
    format!("{:.0}", per_second(count, time).ceil())
}

fn rtt(micros: Option<f64>) -> String {
    micros.map_or("-".into(), |micros| format!("{micros:.0}"))
}
