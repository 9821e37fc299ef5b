//! A switch's output port: a rate-limited queue that marks by its real length.
//!
//! ```text
//! route -> NAME-in ==tbf==> NAME-out -> mark -> faults -> (NAME-down, delay) -> NAME
//! ```
//!
//! The queue sits on a veth pair with both ends in the switch, so one nftables table sees each
//! packet enter and leave. That allows marking without a RED qdisc. A counter advances with each
//! departure; a packet notes it on entering, and on leaving the difference is the number of packets
//! that stood ahead of it. nftables cannot subtract, so the two readings are rounded to `SLOTS`
//! values and looked up in the set of pairs that are far enough apart.

use anyhow::Result;

use super::delay::{self, Delay};
use super::ioctl::{Offload, open_tap, set_offload};
use super::node::feed;
use super::{Node, Topology, link_settings};

/// The bytes that a queue holds.
const QUEUE_BYTES: u32 = 1 << 20;
/// The payload in a queue at which all packets are marked.
const MARK_BYTES: u32 = 128 << 10;
/// What an idle port may send at once. Two trains, so that a late timer costs no capacity.
const BURST_BYTES: u32 = 128 << 10;
/// An arrival reads the counter, which advances it by one. A departure advances it by this many, so
/// that departures outweigh those readings.
const TICKS_PER_DEPARTURE: u32 = 4;
const MARK_IPV4: &str = "ip ecn != not-ect ip ecn set ce";
const SLOTS: u32 = 64;
const SLOTS_TO_MARK: u32 = 4;

/// An output port, named as the interface that it sends on.
#[derive(Debug)]
pub(super) struct Port {
    pub name: String,
    /// In Mbit/s.
    pub rate: u32,
    /// Applies to what the interface receives too.
    pub delay: Option<Delay>,
}

/// Puts queues in front of a switch's interfaces. Traffic is to be routed to `NAME-in`.
pub(super) fn install(
    topology: &Topology,
    switch: &Node,
    plane: usize,
    ports: &[Port],
) -> Result<()> {
    let settings = link_settings(topology);
    let (mut links, mut queues, mut rules) = (String::new(), String::new(), tables(topology));
    for port @ Port { name, rate, delay } in ports {
        // The first end cuts trains into packets, and the second must not join them again.
        links += &format!(
            "link add {name}-in type veth peer name {name}-out
             link set {name}-in {settings} gso_max_segs 1
             link set {name}-out {settings} gro_max_size 0\n"
        );
        // The usual burst would let through about as much as a short queue holds, which would hide
        // that it is short. So with `--queue` the burst is a millisecond at the port's rate.
        let burst = topology.queue.map_or(BURST_BYTES, |_| (rate * 125).max(2 * topology.mtu));
        let limit = topology.queue.unwrap_or(QUEUE_BYTES);
        queues += &format!(
            "qdisc add dev {name}-in root tbf rate {rate}mbit burst {burst} limit {limit}\n"
        );
        if let Some(delay) = delay {
            for tap in [format!("{name}-up"), format!("{name}-down")] {
                delay::reflect(
                    switch.enter(|| open_tap(&tap))?,
                    delay.clone(),
                    topology.jitter.unwrap_or_default(),
                )?;
                links += &format!("link set {tap} {settings} txqueuelen 4096\n");
                queues += &format!("qdisc replace dev {tap} root noqueue\n");
            }
        }
        rules += &chains(topology, plane, port);
    }
    switch.ip(&links)?;
    switch.tc(&queues)?;
    // With these two settings a veth hands packets over through one ring, as a NIC does. Otherwise
    // it uses a queue for each CPU, which reorders them.
    switch.enter(|| {
        ports.iter().try_for_each(|Port { name, .. }| {
            set_offload(name, Offload::TcpSegmentation, false)?;
            set_offload(&format!("{name}-in"), Offload::TcpSegmentation, false)?;
            set_offload(&format!("{name}-out"), Offload::Coalescing, true)
        })
    })?;
    switch.nft(&format!("table netdev lab {{\n{rules}}}\n")).map(drop)
}

/// The packets that the port `name` of `switch` has sent, and those that its queue has dropped.
pub(super) fn traffic(switch: &Node, name: &str) -> Result<(u64, u64)> {
    #[derive(serde::Deserialize)]
    struct Queue {
        packets: u64,
        drops: u64,
    }
    let device = format!("{name}-in");
    let json =
        switch.enter(|| feed("tc", &["-s", "-j", "qdisc", "show", "dev", &device, "root"], ""))?;
    let [Queue { packets, drops }] = serde_json::from_str(&json)?;
    Ok((packets, drops))
}

/// Whether the kernel lets this process's nftables rules mark packets.
pub(super) fn may_mark(node: &Node) -> bool {
    let probe =
        format!("table ip probe {{ chain probe {{ {MARK_IPV4}; }}; }}\ndelete table ip probe");
    node.nft(&probe).is_ok()
}

/// How far the counter advances in one slot: a power of two.
fn slot_ticks(topology: &Topology) -> u32 {
    MARK_BYTES / topology.payload() * TICKS_PER_DEPARTURE / SLOTS_TO_MARK
}

/// What a switch's ports share.
fn tables(topology: &Topology) -> String {
    let ticks = slot_ticks(topology);
    let slots: Vec<_> = (0..SLOTS).map(|slot| format!("{} : 1:{slot:x}", slot * ticks)).collect();
    let pair = |entered, wait| format!("1:{entered:x} . {}", (entered + wait) % SLOTS * ticks);
    let late: Vec<_> = (0..SLOTS)
        .flat_map(|entered| (SLOTS_TO_MARK..SLOTS).map(move |wait| pair(entered, wait)))
        .collect();
    let mark = match (topology.ecn, topology.ipv6) {
        (false, _) => "",
        (true, false) => MARK_IPV4,
        // Some versions of nftables accept `ip6 ecn set ce` and change nothing.
        (true, true) => "ip6 ecn != not-ect @nh,0,16 set @nh,0,16 | 0x0030",
    };
    format!(
        "map slots {{ type mark : classid; elements = {{ {} }}; }}
         set late {{ type classid . mark; elements = {{ {} }}; }}
         chain congested {{\n{mark}\n}}\n",
        slots.join(", "),
        late.join(", ")
    )
}

fn chains(topology: &Topology, plane: usize, Port { name, delay, .. }: &Port) -> String {
    let hook = |hook: &str, device: &str, rules: &str| {
        format!(
            "chain {device}-{hook} {{
                 type filter hook {hook} device \"{device}\" priority 0
                 {rules}
             }}\n"
        )
    };
    let ticks = slot_ticks(topology);
    let round = format!("meta mark set meta mark & {}", (SLOTS - 1) * ticks);
    let tick = format!("jump {name}-tick\n");
    let family = if topology.ipv6 { "ip6" } else { "ip" };
    // Planes are separate networks: one carries nothing from another's addresses.
    let enter = format!("{family} saddr != {} drop\n{tick}{round}", topology.subnet(plane));
    let leave = format!(
        "meta priority set meta mark map @slots
         {}{round}
         meta priority . meta mark @late jump congested
         jump {name}-faults
         fwd to \"{name}{}\"",
        tick.repeat(TICKS_PER_DEPARTURE as usize),
        if delay.is_some() { "-down" } else { "" },
    );
    let mut chains = format!(
        "chain {name}-tick {{ meta mark set numgen inc mod {}; }}\nchain {name}-faults {{ }}\n",
        SLOTS * ticks
    );
    chains += &hook("egress", &format!("{name}-in"), &enter);
    chains += &hook("ingress", &format!("{name}-out"), &leave);
    if delay.is_some() {
        chains += &hook("ingress", &format!("{name}-down"), &format!("fwd to \"{name}\""));
        chains += &hook("ingress", name, &format!("fwd to \"{name}-up\""));
    }
    chains
}
