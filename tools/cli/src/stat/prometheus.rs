//! Snapshots in the Prometheus text format.

use metaroce_verbs::monitor::{Labels, Metrics};

use super::snapshot::{Device, Qp};

pub(super) fn render(devices: &[Device], with_flows: bool) -> String {
    let mut metrics = Metrics::new();
    for device in devices {
        let labels = Labels::default().with("pid", device.pid).with("program", &device.program);
        let labels = labels.with("device", &device.device);
        let counters = device.counters.0.iter().map(|(name, &count)| (name.as_str(), count));
        metrics.device(&labels, counters, device.qps.len(), device.regions);
        metrics.gauge("protected", &labels, u8::from(device.protected));
        for (index, plane) in device.planes.iter().enumerate() {
            let (interface, state) = (plane.interface.as_deref(), [plane.up, plane.drained]);
            metrics.plane(&labels, index, plane.addr, interface, state);
        }
        for qp in &device.qps {
            let labels = labels.with("qp", qp.qp_num);
            let (windows, rtts) = ([qp.qwnd, qp.qwnd_max], [qp.srtt_us, qp.min_rtt_us]);
            metrics.qp(&labels, &qp.state, |name| qp.counters.get(name), windows, rtts);
            for pair in &qp.pairs {
                metrics.pair(&labels, pair.plane, pair.peer, pair.state == "up", pair.bytes_sent);
            }
            if with_flows {
                add_flows(&mut metrics, qp, &labels);
            }
        }
    }
    metrics.to_string()
}

fn add_flows(metrics: &mut Metrics, qp: &Qp, labels: &Labels) {
    for flow in &qp.flows {
        let labels = labels.with("flow", flow.id);
        metrics.gauge("flow_window_packets", &labels, flow.fwnd);
        metrics.gauge("flow_in_flight_packets", &labels, flow.in_flight);
        metrics.seconds("flow_rtt", &labels, flow.srtt_us);
        metrics.counter("flow_delivered", &labels, flow.delivered);
        metrics.counter("flow_marked", &labels, flow.marked);
        metrics.counter("flow_retransmitted", &labels, flow.retransmitted);
        metrics.counter("flow_timed_out", &labels, flow.timed_out);
    }
}
