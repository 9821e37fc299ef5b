//! What a fabric looks like, and its names and addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{ArgAction, value_parser};
use metaroce_toolkit::parse::duration_between;
use serde::{Deserialize, Serialize};

use super::Node;

const ETHERNET_HEADER: u32 = 14;
const UDP_HEADER: u32 = 8;
/// The transport's headers and checksum on one packet of a write.
const WRITE_OVERHEAD: u32 = 52;

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn delay(text: &str) -> Result<Duration, String> {
    duration_between(text, "0s", "1h")
}

/// The shape of a fabric.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub(crate) struct Topology {
    /// How many hosts, named h0, h1 and so on.
    #[arg(long, default_value_t = 2, value_parser = up_to(64))]
    pub hosts: usize,
    /// How many planes. Each host has one interface on each: p0, p1 and so on.
    #[arg(long, default_value_t = 4, value_parser = up_to(16))]
    pub planes: usize,
    /// The rate of a switch's port to a host, in Mbit/s.
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..=100_000))]
    pub rate: u32,
    /// Put even and odd hosts on two leaves, joined by one spine for each of these rates.
    #[arg(long, value_name = "RATES", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000))]
    pub spines: Vec<u32>,
    /// The MTU of every link.
    #[arg(long, default_value_t = 9000, value_parser = value_parser!(u32).range(1280..=9216))]
    pub mtu: u32,
    /// Use IPv6 instead of IPv4.
    #[arg(long)]
    pub ipv6: bool,
    /// Let queues fill and drop without marking.
    #[arg(long = "no-ecn", action = ArgAction::SetFalse)]
    pub ecn: bool,
    /// Turn the hosts' checksum and segmentation offloads off.
    #[arg(long = "no-offload", action = ArgAction::SetFalse)]
    pub offload: bool,
    /// Delay the last host's links by this much each way.
    #[arg(long, value_name = "TIME", value_parser = delay)]
    pub delay: Option<Duration>,
    /// The host whose links are delayed, if not the last.
    #[arg(skip)]
    pub far_host: Option<usize>,
    /// Delay each packet on those links by up to this much more, at random.
    #[arg(long, value_name = "TIME", value_parser = delay, requires = "delay")]
    pub jitter: Option<Duration>,
    /// The bytes that a switch's queue holds. Its port then sends no faster than its rate, even
    /// after a pause [default: 1 MiB, and 128 KiB may go at once]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u32).range(10_000..))]
    pub queue: Option<u32>,
}

impl Topology {
    /// Two hosts on four planes of `rate` Mbit/s.
    pub(crate) fn standard(rate: u32) -> Self {
        Self {
            hosts: 2,
            planes: 4,
            rate,
            spines: Vec::new(),
            mtu: 9000,
            ipv6: false,
            ecn: true,
            offload: true,
            delay: None,
            far_host: None,
            jitter: None,
            queue: None,
        }
    }

    pub(crate) fn host(&self, host: usize) -> Node {
        Node(format!("h{host}"))
    }

    pub(crate) fn address(&self, host: usize, plane: usize) -> IpAddr {
        self.on_plane(plane, host as u8 + 1)
    }

    /// All of a host's addresses, in the order of the planes.
    pub(crate) fn addresses(&self, host: usize) -> Vec<String> {
        (0..self.planes).map(|plane| self.address(host, plane).to_string()).collect()
    }

    pub(super) fn subnet(&self, plane: usize) -> String {
        format!("{}/{}", self.on_plane(plane, 0), self.prefix_len())
    }

    pub(super) fn prefix_len(&self) -> u8 {
        if self.ipv6 { 64 } else { 24 }
    }

    fn on_plane(&self, plane: usize, last: u8) -> IpAddr {
        match self.ipv6 {
            true => Ipv6Addr::new(0xfd00, plane as u16, 0, 0, 0, 0, 0, last.into()).into(),
            false => Ipv4Addr::new(10, plane as u8, 0, last).into(),
        }
    }

    pub(super) fn leaves(&self) -> usize {
        if self.spines.is_empty() { 1 } else { 2 }
    }

    /// The hosts that hang on a leaf.
    pub(super) fn hosts_of(&self, leaf: usize) -> impl Iterator<Item = usize> + use<> {
        (leaf..self.hosts).step_by(self.leaves())
    }

    pub(super) fn leaf(&self, plane: usize, leaf: usize) -> Node {
        Node(format!("p{plane}-leaf{leaf}"))
    }

    pub(super) fn spine(&self, plane: usize, spine: usize) -> Node {
        Node(format!("p{plane}-spine{spine}"))
    }

    /// Whether a host's links are delayed.
    pub(super) fn is_far(&self, host: usize) -> bool {
        self.delay.is_some() && host == self.far_host.unwrap_or(self.hosts - 1)
    }

    /// The payload of a full packet: the largest of the transport's MTUs that fits the links.
    pub(crate) fn payload(&self) -> u32 {
        4096.min(1 << (self.mtu - self.headers()).ilog2())
    }

    fn headers(&self) -> u32 {
        (if self.ipv6 { 40 } else { 20 }) + UDP_HEADER + WRITE_OVERHEAD
    }

    /// The Gbit/s of payload that writes can move through links of `mbps` in all.
    pub(crate) fn payload_gbps(&self, mbps: u32) -> f64 {
        let frame = self.payload() + self.headers() + ETHERNET_HEADER;
        f64::from(mbps) / 1e3 * f64::from(self.payload()) / f64::from(frame)
    }

    /// The payload capacity into one host over this many planes, in Gbit/s.
    pub(crate) fn capacity(&self, planes: usize) -> f64 {
        self.payload_gbps(self.rate) * planes as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_counts_every_header() {
        let jumbo = Topology::standard(500);
        assert!((jumbo.capacity(4) - 2.0 * 4096.0 / 4190.0).abs() < 1e-9);
        let plain = Topology { mtu: 1500, ipv6: true, ..jumbo };
        assert!((plain.capacity(4) - 2.0 * 1024.0 / 1138.0).abs() < 1e-9);
    }
}
