//! What is measured, and on which transport.

use std::fmt;

use clap::ValueEnum;
use metaroce_pipe::instructions::Count;
use serde::{Deserialize, Serialize};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// The size of a small message.
pub(crate) const SMALL: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Transport {
    /// The safe API, with default settings
    Metaroce,
    /// The limit: no protocol, and no reliability
    Udp,
    /// Kernel TCP as iperf3 uses it: blocking, with the host's congestion control
    Tcp,
    /// Kernel TCP at its best: blocking or spinning, with the host's congestion control or Reno
    TunedTcp,
    /// UCX over TCP
    Ucx,
    /// libfabric's udp;ofi_rxd
    Libfabric,
    /// Open MPI or MPICH over TCP
    Mpi,
    /// Gloo over TCP
    Gloo,
    /// The verbs API, beside the async layer
    Verbs,
    /// metaroce without a key, beside the same with one
    Clear,
    /// TLS 1.3 from rustls, over kernel TCP at its best
    Tls,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            [
                "metaroce",
                "raw UDP",
                "TCP",
                "tuned TCP",
                "UCX",
                "libfabric",
                "MPI",
                "Gloo",
                "verbs",
                "no key",
                "TLS",
            ][*self as usize],
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Work {
    Stream(Stream),
    /// Small messages, each sent when the last has been answered.
    PingPong,
    /// Sums of this many bytes of `f32` between two ranks.
    AllReduce(usize),
    /// A stream through the async layer, with all of its region under way.
    AsyncStream(Stream),
    /// The gets of a store, whose clients share this many connections. On TCP each has its own.
    Store(usize),
    /// A stream, with a key.
    SealedStream(Stream),
    /// A ping-pong, with a key.
    SealedPingPong,
    /// What two engines without sockets do, in this process.
    #[serde(skip)]
    Instructions(Count),
}

/// Messages in one direction, as fast as they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stream {
    pub(crate) op: Op,
    /// The bytes in a message.
    pub(crate) size: usize,
    /// The bytes that each side cycles through: a multiple of `size`.
    pub(crate) region: usize,
    /// The queue pairs that carry the messages.
    pub(crate) qps: usize,
    /// The further queue pairs, which have carried one message each way and are now idle.
    pub(crate) idle_qps: usize,
    /// Whether queue pairs probe a silent peer, as those of `connect` do.
    pub(crate) keepalive: bool,
    /// The MTU of a link between two stock hosts, in place of loopback.
    pub(crate) link_mtu: Option<u16>,
}

impl Stream {
    /// Writes on one queue pair, from one buffer to one buffer.
    pub(crate) const fn of(size: usize) -> Self {
        Self {
            op: Op::Write,
            size,
            region: size,
            qps: 1,
            idle_qps: 0,
            keepalive: true,
            link_mtu: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Op {
    Write,
    Send,
    Read,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Instructions(count) => write!(f, "{count:?}"),
            Self::Stream(Stream { link_mtu: Some(mtu), .. }) => write!(f, "Stock hosts, MTU {mtu}"),
            Self::Stream(Stream { op, size, region, qps, idle_qps, .. }) => {
                write!(f, "{op:?} {size} of {region} bytes, {qps} + {idle_qps} QPs")
            }
            Self::AsyncStream(stream) => write!(f, "Async {}", Self::Stream(stream)),
            Self::Store(connections) => write!(f, "Store, {connections} connections"),
            Self::SealedStream(stream) => write!(f, "Sealed {}", Self::Stream(stream)),
            Self::SealedPingPong => write!(f, "Sealed ping-pong"),
            Self::PingPong => write!(f, "Ping-pong"),
            Self::AllReduce(bytes) => write!(f, "All-reduce {bytes} bytes"),
        }
    }
}
