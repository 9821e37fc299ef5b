//! What the checker is shown, and what it may assume.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use metaroce::wire::Mtu;

/// What is known of the point where packets are seen. The default suits any capture.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Every packet of both ends is shown, from the first, in the order sent, even if it is then
    /// lost. Otherwise packets may be missing or reordered, and fewer rules can be decided.
    pub complete: bool,
    /// The addresses of each host, one a port. Without them each pair of addresses is followed
    /// alone, and the history of a queue pair that spans planes counts as partial.
    pub hosts: Vec<Vec<IpAddr>>,
    /// The MTU of every queue pair. Otherwise it is inferred for each message.
    pub mtu: Option<Mtu>,
    /// The total rate of the fastest host's links, in Gbit/s.
    pub link_gbps: Option<u32>,
    /// [`Observed::ecn`] is what the receiver will see, and duplicates are shown too.
    pub final_marks: bool,
}

impl Options {
    /// The addresses of the host that has `address`, if it was declared.
    pub(crate) fn host_of(&self, address: IpAddr) -> Option<&[IpAddr]> {
        self.hosts.iter().map(Vec::as_slice).find(|host| host.contains(&address))
    }
}

/// One UDP datagram.
#[derive(Clone, Copy, Debug)]
pub struct Observed<'a> {
    /// When it was seen, on any one clock.
    pub time: Option<Duration>,
    /// Its source.
    pub src: SocketAddr,
    /// Its destination.
    pub dst: SocketAddr,
    /// The two ECN bits of its IP header.
    pub ecn: Option<u8>,
    /// Its hop limit or TTL.
    pub hop_limit: Option<u8>,
    /// The state of its UDP checksum.
    pub checksum: Checksum,
    /// The UDP payload, from base header to mCRC.
    pub payload: &'a [u8],
}

impl<'a> Observed<'a> {
    /// A datagram of which nothing else is known.
    pub fn new(src: SocketAddr, dst: SocketAddr, payload: &'a [u8]) -> Self {
        Self {
            time: None,
            src,
            dst,
            ecn: None,
            hop_limit: None,
            checksum: Checksum::Unknown,
            payload,
        }
    }

    /// The same datagram, seen at `time`.
    #[must_use]
    pub fn at(self, time: Duration) -> Self {
        Self { time: Some(time), ..self }
    }
}

/// The state of a UDP checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// It was not seen.
    Unknown,
    /// It is zero or correct.
    Good,
    /// The network card had yet to compute it.
    Offloaded,
    /// It is wrong.
    Bad,
}
