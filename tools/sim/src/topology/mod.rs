//! Fabrics: how many switches and links they take, and how they are cabled.

mod cabling;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use self::tree::Tree;
use crate::Error;

/// The most GPUs that a fabric is sized for. It keeps the counts of a tree within 32 bits.
const MAX_GPUS: u64 = 1 << 26;
const MAX_RADIX: u32 = 4096;
const MAX_PLANES: u32 = 16;

/// How the GPUs of different nodes are joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Design {
    /// One fat tree, whose leaves are filled node by node.
    #[default]
    Clos,
    /// One fat tree, whose leaves are filled rail by rail. A rail is the same GPU of every node.
    RailOptimized,
    /// A fat tree for each rail. Traffic changes rail inside a node.
    RailOnly,
}

impl fmt::Display for Design {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Clos => "clos",
            Self::RailOptimized => "rail-optimized",
            Self::RailOnly => "rail-only",
        })
    }
}

impl FromStr for Design {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let all = [Self::Clos, Self::RailOptimized, Self::RailOnly];
        let found = all.into_iter().find(|design| design.to_string() == name);
        found.ok_or_else(|| Error::Invalid("expected clos, rail-optimized or rail-only".into()))
    }
}

/// A non-blocking fabric that gives each GPU one port on each plane.
///
/// ```
/// use metaroce_sim::{Design, Fabric};
///
/// let sizing = Fabric::new(Design::RailOnly, 128, 256, 64).size()?;
/// assert_eq!((sizing.tiers, sizing.switches), (2, 1536));
/// # Ok::<(), metaroce_sim::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fabric {
    /// How GPUs are assigned to switches.
    pub design: Design,
    /// The nodes of all sites together. A node is one high-bandwidth domain.
    pub nodes: u32,
    /// The GPUs of a node, which is the number of rails.
    pub gpus_per_node: u32,
    /// The ports of a switch, before breakout.
    pub radix: u32,
    /// Into how many each port is divided: 1, 2, 4 or 8.
    pub breakout: u32,
    /// Copies of the whole network, with no link between them.
    pub planes: u8,
    /// One, or two with half of the nodes each. On each plane the sites are joined by one long
    /// link, or one for each rail in the rail designs, which takes the place of a GPU on a leaf.
    pub sites: u32,
    /// Whether one optic serves two ports of a switch.
    pub twin_port: bool,
}

/// What a [`Fabric`] is made of, over all its planes and sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sizing {
    /// The GPUs.
    pub gpus: u64,
    /// The tiers of switches.
    pub tiers: u32,
    /// All switches.
    pub switches: u64,
    /// The switches of the first tier.
    pub leaves: u64,
    /// The switches of the second tier.
    pub spines: u64,
    /// The switches of the third tier.
    pub cores: u64,
    /// All links, those of the GPUs and those between sites included.
    pub links: u64,
    /// The optical ends of the links: two for each, less those that a twin port shares.
    pub transceivers: u64,
    /// The optics that are bought. A switch port has one, however many ways it is broken out.
    pub modules: u64,
}

impl Fabric {
    /// A fabric with one plane at one site, no breakout, and an optic at each end of a link.
    pub fn new(design: Design, nodes: u32, gpus_per_node: u32, radix: u32) -> Self {
        let (breakout, planes, sites, twin_port) = (1, 1, 1, false);
        Self { design, nodes, gpus_per_node, radix, breakout, planes, sites, twin_port }
    }

    /// A fat tree for `hosts` with one GPU each.
    pub(crate) fn clos(hosts: u32, radix: u32) -> Self {
        Self::new(Design::Clos, hosts, 1, radix)
    }

    /// Counts its parts.
    ///
    /// # Errors
    ///
    /// If a field is out of range, or three tiers are too few.
    pub fn size(&self) -> Result<Sizing, Error> {
        let tree = self.tree()?;
        let trees = u64::from(self.planes) * u64::from(self.sites * self.trees_per_site());
        let in_all = |each: u32| trees * u64::from(each);
        let gpu_ports = self.gpus() * u64::from(self.planes);
        let ports_per_optic = if self.twin_port { 2 } else { 1 };
        let optics = |ports_each: u32| {
            let on_switches = tree.ports_used().map(|ports| in_all(ports.div_ceil(ports_each)));
            gpu_ports + on_switches.sum::<u64>()
        };
        Ok(Sizing {
            gpus: self.gpus(),
            tiers: tree.tiers(),
            switches: in_all(tree.switches()),
            leaves: in_all(tree.leaves),
            spines: in_all(tree.spines()),
            cores: in_all(tree.cores),
            links: (gpu_ports + tree.ports_used().map(in_all).sum::<u64>()) / 2,
            transceivers: optics(ports_per_optic),
            modules: optics(ports_per_optic * self.breakout),
        })
    }

    fn gpus(&self) -> u64 {
        u64::from(self.nodes) * u64::from(self.gpus_per_node)
    }

    fn trees_per_site(&self) -> u32 {
        if self.design == Design::RailOnly { self.gpus_per_node } else { 1 }
    }

    /// The tree of which the fabric has one or more copies.
    fn tree(&self) -> Result<Tree, Error> {
        self.check()?;
        let (nodes, long_links) = (self.nodes / self.sites, self.sites - 1);
        let (rails, rail_len) = match self.design {
            Design::Clos => (1, nodes * self.gpus_per_node + long_links),
            Design::RailOptimized => (self.gpus_per_node, nodes + long_links),
            Design::RailOnly => (1, nodes + long_links),
        };
        let ports = self.radix * self.breakout;
        Tree::new(rails, rail_len, ports).ok_or_else(|| {
            let half = u64::from(ports / 2);
            let (leaves, endpoints) = (u64::from(ports) * half, rails * rail_len);
            let reach = leaves * half;
            let tiers = format!("three tiers of {ports}-port switches");
            let cause = if u64::from(endpoints) > reach {
                format!("a tree needs {endpoints} endpoints, and {tiers} reach {reach}")
            } else {
                format!(
                    "{rails} rails of {rail_len} need over {leaves} leaves, all that {tiers} join"
                )
            };
            Error::Invalid(format!("{cause}: use a higher radix, or breakout"))
        })
    }

    fn check(&self) -> Result<(), Error> {
        let ranges = [
            ("the number of nodes", self.nodes, 1..=MAX_GPUS as u32),
            ("the number of GPUs in a node", self.gpus_per_node, 1..=MAX_GPUS as u32),
            ("the radix", self.radix, 2..=MAX_RADIX),
            ("the number of planes", self.planes.into(), 1..=MAX_PLANES),
            ("the number of sites", self.sites, 1..=2),
        ];
        let outside = ranges.iter().find(|(_, value, range)| !range.contains(value));
        Err(Error::Invalid(if let Some((what, value, range)) = outside {
            format!("{what} must be from {} to {}, not {value}", range.start(), range.end())
        } else if ![1, 2, 4, 8].contains(&self.breakout) {
            format!("breakout divides a port's lanes by 1, 2, 4 or 8, not {}", self.breakout)
        } else if self.gpus() > MAX_GPUS {
            format!("{} GPUs are more than the limit of {MAX_GPUS}", self.gpus())
        } else if !self.nodes.is_multiple_of(self.sites) {
            format!("two sites need an even number of nodes, not {}", self.nodes)
        } else {
            return Ok(());
        }))
    }
}
