//! Hosts and switches made of network namespaces.
//!
//! Every interface has the same MAC address and no ARP, so a route needs only an interface, and a
//! link works the moment that it is up.

mod delay;
mod fault;
mod ioctl;
mod node;
mod port;
mod routed;
mod topology;

use std::ffi::OsStr;
use std::fs;
use std::ops::Deref;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use self::delay::Delay;
pub(crate) use self::fault::{Fault, percent};
use self::ioctl::{Offload, set_offload};
pub(crate) use self::node::Node;
use self::node::feed;
use self::port::Port;
pub(crate) use self::routed::Routed;
pub(crate) use self::topology::Topology;
use crate::process::tool;
use crate::sandbox::{SCRATCH, Sandbox};

const SWITCH_SETTINGS: &[(&str, &str)] = &[
    ("ipv4/ip_forward", "1"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    // Hash the five-tuple itself. Policy 1 would reuse the sending socket's random hash.
    ("ipv4/fib_multipath_hash_policy", "3"),
    ("ipv4/fib_multipath_hash_fields", "0x37"),
];
const IPV6_SWITCH_SETTINGS: &[(&str, &str)] = &[
    ("ipv6/conf/all/forwarding", "1"),
    ("ipv6/fib_multipath_hash_policy", "3"),
    ("ipv6/fib_multipath_hash_fields", "0x37"),
];

/// A fabric that exists. Building another in the same sandbox replaces it.
#[derive(Debug)]
pub(crate) struct Fabric {
    topology: Topology,
    /// That of the far host's link on each plane. Only the process that built the fabric has them.
    delays: Vec<Delay>,
}

impl Deref for Fabric {
    type Target = Topology;

    fn deref(&self) -> &Topology {
        &self.topology
    }
}

impl Fabric {
    /// Fails if a tool that every fabric needs is missing.
    pub(crate) fn require_tools() -> Result<()> {
        ["ip", "tc", "nft"].into_iter().try_for_each(|name| tool(name).map(drop))
    }

    pub(crate) fn build(sandbox: &Sandbox, topology: Topology) -> Result<Self> {
        let delays = Vec::from_iter((0..topology.planes).map(|_| Delay::default()));
        delays.iter().for_each(|delay| delay.set(topology.delay.unwrap_or_default()));
        let mut fabric = Self { topology, delays };
        feed("ip", &["-all", "netns", "delete"], "")?;
        let mut names = String::from("127.0.0.1 localhost\n::1 localhost\n");
        for host in 0..fabric.hosts {
            create(&fabric.host(host))?;
            names += &format!("{} h{host}\n", fabric.address(host, 0));
        }
        if fabric.ecn && !port::may_mark(&fabric.host(0)) {
            eprintln!(
                "metaroce-lab: this kernel lets only root mark ECN, so queues will only drop"
            );
            fabric.topology.ecn = false;
        }
        (0..fabric.planes).try_for_each(|plane| fabric.build_plane(plane))?;
        (0..fabric.hosts).try_for_each(|host| fabric.configure_host(host))?;
        sandbox.set_host_names(&names)?;
        fs::write(description(), serde_json::to_string(&fabric.topology)?)?;
        Ok(fabric)
    }

    /// The fabric of the lab that this process runs in.
    pub(crate) fn surrounding() -> Result<Self> {
        let text = fs::read_to_string(description()).ok();
        let text = text.context("this command works only inside `metaroce-lab run`")?;
        Ok(Self { topology: serde_json::from_str(&text)?, delays: Vec::new() })
    }

    /// A command that runs `program` on a host, with that host's planes in its environment.
    pub(crate) fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.host(host).command(program)?;
        command.env("METAROCE_PLANES", self.addresses(host).join(","));
        Ok(command)
    }

    /// Changes the delay of the far host's link on `plane`.
    pub(crate) fn set_delay(&self, plane: usize, delay: Duration) {
        self.delays[plane].set(delay);
    }

    /// The packets that plane 0 has sent to `host`, and those for it that it has dropped.
    pub(crate) fn traffic_to(&self, host: usize) -> Result<(u64, u64)> {
        port::traffic(&self.leaf(0, host % self.leaves()), &format!("h{host}"))
    }

    /// The packets that all planes have sent to `host`.
    pub(crate) fn packets_to(&self, host: usize) -> Result<u64> {
        let sent =
            |plane| port::traffic(&self.leaf(plane, host % self.leaves()), &format!("h{host}"));
        (0..self.planes).map(|plane| Ok(sent(plane)?.0)).sum()
    }

    fn build_plane(&self, plane: usize) -> Result<()> {
        let spines: Vec<_> = (0..self.spines.len()).map(|spine| self.spine(plane, spine)).collect();
        spines.iter().try_for_each(|spine| self.create_switch(spine))?;
        for leaf in 0..self.leaves() {
            let switch = self.leaf(plane, leaf);
            self.create_switch(&switch)?;
            let (mut ports, mut routes) = (Vec::new(), String::new());
            let (mut hops, mut routes_here) = (String::new(), String::new());
            for host in self.hosts_of(leaf) {
                let (name, address) = (format!("h{host}"), self.address(host, plane));
                self.cable((&switch, &name), (&self.host(host), &format!("p{plane}")))?;
                routes += &format!("route add {address} dev {name}-in\n");
                routes_here += &format!("route add {address} dev l{leaf}\n");
                let delay = self.is_far(host).then(|| self.delays[plane].clone());
                ports.push(Port { name, rate: self.rate, delay });
            }
            for (index, (spine, &rate)) in spines.iter().zip(&self.spines).enumerate() {
                let name = format!("s{index}");
                self.cable((&switch, &name), (spine, &format!("l{leaf}")))?;
                spine.ip(&routes_here)?;
                // IPv6 insists on a gateway, which without neighbour discovery need not exist.
                let via = if self.ipv6 { "via fe80::1" } else { "" };
                hops += &format!(" nexthop {via} dev {name}-in");
                ports.push(Port { name, rate, delay: None });
            }
            if !spines.is_empty() {
                routes += &format!("route add {}{hops}\n", self.subnet(plane));
            }
            port::install(self, &switch, plane, &ports)?;
            switch.ip(&routes)?;
        }
        Ok(())
    }

    fn create_switch(&self, switch: &Node) -> Result<()> {
        create(switch)?;
        switch.sysctl(if self.ipv6 { IPV6_SWITCH_SETTINGS } else { SWITCH_SETTINGS })
    }

    fn cable(&self, (near, name): (&Node, &str), (far, peer): (&Node, &str)) -> Result<()> {
        let settings = link_settings(self);
        near.ip(&format!(
            "link add {name} type veth peer name {peer} netns {}\nlink set {name} {settings}",
            far.0
        ))?;
        far.ip(&format!("link set {peer} {settings}")).map(drop)
    }

    fn configure_host(&self, host: usize) -> Result<()> {
        let node = self.host(host);
        let mut addresses = String::new();
        for (plane, address) in self.addresses(host).iter().enumerate() {
            let flags = if self.ipv6 { "nodad" } else { "" };
            addresses +=
                &format!("addr add {address}/{} dev p{plane} {flags}\n", self.prefix_len());
            let interface = format!("p{plane}");
            node.enter(|| {
                set_offload(&interface, Offload::Coalescing, true)?;
                set_offload(&interface, Offload::Checksum, self.offload)
            })?;
        }
        node.ip(&addresses).map(drop)
    }
}

fn create(node: &Node) -> Result<()> {
    feed("ip", &["netns", "add", &node.0], "")?;
    node.ip("link set lo up").map(drop)
}

/// The arguments of `ip link set` that every interface gets.
fn link_settings(topology: &Topology) -> String {
    format!("address 02:00:00:00:00:01 arp off mtu {} up", topology.mtu)
}

fn description() -> String {
    format!("{SCRATCH}/topology.json")
}
