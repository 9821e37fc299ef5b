//! What is cabled to what. Topology builders make a graph, and the network finds its routes.

use std::collections::BTreeMap;
use std::time::Duration;

/// A host, counted from zero.
pub(crate) type HostId = u32;

/// One end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    /// A host and one of its ports, that is planes. A port takes one link, to a switch.
    Port(HostId, u8),
    Switch(u32),
}

/// A full-duplex link's rate and its one-way delay, which includes that of the device behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cable {
    pub gbps: u32,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub ends: [Node; 2],
    pub cable: Cable,
}

/// Hosts, switches and links. Packets follow shortest paths by hops, spread by ECMP; parallel
/// links are separate paths. Hosts forward nothing, and port `n` sends only to port `n`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Graph {
    pub hosts: u32,
    /// The ports of each host.
    pub planes: u8,
    pub switches: u32,
    pub links: Vec<Link>,
}

impl Graph {
    /// Hosts with nothing cabled yet.
    pub(crate) fn new(hosts: u32, planes: u8) -> Self {
        Self { hosts, planes, switches: 0, links: Vec::new() }
    }

    /// One switch on each plane, with every host on it.
    pub(crate) fn star(hosts: u32, planes: u8, cable: Cable) -> Self {
        let mut graph = Self::new(hosts, planes);
        for plane in 0..planes {
            let switch = graph.add_switch();
            (0..hosts).for_each(|host| graph.link(Node::Port(host, plane), switch, cable));
        }
        graph
    }

    pub(crate) fn add_switch(&mut self) -> Node {
        self.switches += 1;
        Node::Switch(self.switches - 1)
    }

    pub(crate) fn link(&mut self, a: Node, b: Node, cable: Cable) {
        self.links.push(Link { ends: [a, b], cable });
    }

    /// The round trip of an empty network, from the first host to the farthest that it is cabled to.
    pub(crate) fn rtt(&self) -> Duration {
        let (mut delays, mut changed) =
            (BTreeMap::from([(Node::Port(0, 0), Duration::ZERO)]), true);
        while std::mem::take(&mut changed) {
            for &Link { ends: [a, b], cable } in &self.links {
                for (from, to) in [(a, b), (b, a)] {
                    if let Some(delay) = delays.get(&from).map(|&delay| delay + cable.delay)
                        && delays.get(&to).is_none_or(|&known| delay < known)
                    {
                        delays.insert(to, delay);
                        changed = true;
                    }
                }
            }
        }
        let hosts = delays.into_iter().filter(|(node, _)| matches!(node, Node::Port(..)));
        2 * hosts.map(|(_, delay)| delay).max().unwrap_or_default()
    }

    /// The rate of a host's port, which is the same for all.
    pub(crate) fn port_gbps(&self) -> u32 {
        let at_host = |link: &&Link| link.ends.iter().any(|end| matches!(end, Node::Port(..)));
        self.links.iter().find(at_host).map_or(0, |link| link.cable.gbps)
    }
}
