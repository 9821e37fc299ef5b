//! Metrics in the Prometheus text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

use crate::Context;
use crate::stats::{PairState, PairStats, QpStats};

/// The counters that each queue pair exports. A device exports all of them.
const QP_COUNTERS: [&str; 7] = [
    "bytes_sent",
    "bytes_received",
    "packets_sent",
    "packets_received",
    "retransmits",
    "timeouts",
    "cnp_received",
];

/// The metrics of some devices. It displays in the Prometheus text format, with the names that
/// `metaroce stat --prometheus` uses, so a program can serve it from an endpoint of its own.
///
/// ```
/// use metaroce_verbs::{Context, monitor::Metrics};
///
/// let context = Context::loopback()?;
/// let text = Metrics::new().with(&context).to_string();
/// assert!(text.contains("# TYPE metaroce_packets_sent_total counter\n"));
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Metrics(
    /// Samples by the name of their metric, since the format wants each metric's together.
    BTreeMap<String, String>,
);

/// What tells the samples of one metric apart.
#[doc(hidden)] // For `metaroce stat`.
#[derive(Debug, Default)]
pub struct Labels(Vec<String>);

impl Labels {
    pub fn with(&self, name: &str, value: impl Display) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self([&self.0[..], &[format!("{name}=\"{value}\"")]].concat())
    }
}

impl Metrics {
    /// No metrics yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds those of a device and its queue pairs, as they are now.
    pub fn with(mut self, context: &Context) -> Self {
        let (device, planes) = (&context.device, &context.config().planes);
        let labels = Labels::default();
        let labels = labels.with("device", SocketAddr::new(planes[0].addr, context.udp_port()));
        let stats = context.stats();
        // The device is locked anew for each, so that thousands do not hold it up.
        for &num in &stats.qps {
            if let Some(qp) = device.with(|engine, _| engine.qp_stats(num)) {
                self.add_qp(&labels.with("qp", num.0), &qp);
            }
        }
        let sockets = context.socket_counters();
        let counters =
            stats.counters.iter().chain(sockets.iter()).chain(context.psp_counters().iter());
        self.device(&labels, counters, stats.qps.len(), stats.regions);
        self.gauge("protected", &labels, u8::from(context.config().keys.is_some()));
        for (port, plane) in (0..).zip(planes) {
            let state = [stats.ports_up, stats.ports_drained].map(|ports| ports.contains(port));
            self.plane(&labels, port.into(), plane.addr, plane.interface.as_deref(), state);
        }
        self
    }

    fn add_qp(&mut self, labels: &Labels, qp: &QpStats) {
        let count = |name: &str| qp.counters.iter().find(|it| it.0 == name).map_or(0, |it| it.1);
        let rtts = [qp.srtt, qp.min_rtt].map(|rtt| rtt.map(|rtt| rtt.as_secs_f64() * 1e6));
        self.qp(labels, qp.state, count, [qp.qwnd, qp.qwnd_max], rtts);
        for PairStats { pair, state, bytes_sent, .. } in &qp.pairs {
            self.pair(labels, pair.local.into(), pair.addr, *state == PairState::Up, *bytes_sent);
        }
    }
}

/// The names of the metrics, for figures from this process or from another's snapshot.
#[doc(hidden)] // For `metaroce stat`.
impl Metrics {
    fn add(&mut self, kind: &str, name: &str, labels: &Labels, value: impl Display) {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let sample = format!("metaroce_{name}{{{}}} {value}\n", labels.0.join(","));
        let header = |name: &String| format!("# TYPE metaroce_{name} {kind}\n");
        self.0.entry(name).or_insert_with_key(header).push_str(&sample);
    }

    pub fn counter(&mut self, name: &str, labels: &Labels, value: u64) {
        self.add("counter", &format!("{name}_total"), labels, value);
    }

    pub fn gauge(&mut self, name: &str, labels: &Labels, value: impl Display) {
        self.add("gauge", name, labels, value);
    }

    pub fn seconds(&mut self, name: &str, labels: &Labels, micros: Option<f64>) {
        if let Some(micros) = micros {
            self.gauge(&format!("{name}_seconds"), labels, micros / 1e6);
        }
    }

    pub fn device<'a>(
        &mut self,
        labels: &Labels,
        counters: impl Iterator<Item = (&'a str, u64)>,
        qps: usize,
        regions: impl Display,
    ) {
        counters.for_each(|(name, count)| self.counter(name, labels, count));
        self.gauge("queue_pairs", labels, qps);
        self.gauge("regions", labels, regions);
    }

    pub fn plane(
        &mut self,
        labels: &Labels,
        index: usize,
        addr: IpAddr,
        interface: Option<&str>,
        [up, drained]: [bool; 2],
    ) {
        let labels = labels.with("plane", index).with("addr", addr);
        let labels = labels.with("interface", interface.unwrap_or_default());
        self.gauge("plane_up", &labels, u8::from(up));
        self.gauge("plane_drained", &labels, u8::from(drained));
    }

    pub fn qp(
        &mut self,
        labels: &Labels,
        state: impl Display,
        count: impl Fn(&str) -> u64,
        [qwnd, qwnd_max]: [u32; 2],
        [srtt_us, min_rtt_us]: [Option<f64>; 2],
    ) {
        self.gauge("qp_state", &labels.with("state", state), 1);
        for name in QP_COUNTERS {
            self.counter(&format!("qp_{name}"), labels, count(name));
        }
        self.gauge("qp_window_packets", labels, qwnd);
        self.gauge("qp_window_max_packets", labels, qwnd_max);
        self.seconds("qp_rtt", labels, srtt_us);
        self.seconds("qp_min_rtt", labels, min_rtt_us);
    }

    pub fn pair(&mut self, labels: &Labels, plane: usize, peer: SocketAddr, up: bool, sent: u64) {
        let labels = labels.with("plane", plane).with("peer", peer);
        self.gauge("pair_up", &labels, u8::from(up));
        self.counter("pair_bytes_sent", &labels, sent);
    }
}

impl Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.values().try_for_each(|samples| f.write_str(samples))
    }
}
