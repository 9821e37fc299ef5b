//! The comparisons, and what metaroce aims for in each.

use metaroce_bench::store::CLIENTS;
use metaroce_pipe::instructions::Count;
use metaroce_toolkit::target::Bound::{self, AtLeast, AtMost};

use crate::sample::Metric;
use crate::work::Transport::{
    self, Clear, Gloo, Libfabric, Metaroce, Mpi, Tcp, Tls, TunedTcp, Ucx, Udp, Verbs,
};
use crate::work::{KIB, MIB, Op, SMALL, Stream, Work};

/// The least number of flows that a stream of large messages must be spread over.
const FLOWS: f64 = 8.0;
/// "As fast as", allowing for the noise between two runs of the same thing.
const AS_FAST: f64 = 0.95;

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) title: String,
    /// What metaroce does.
    pub(crate) work: Work,
    /// What the transports are ranked by.
    pub(crate) metric: Metric,
    pub(crate) rivals: Vec<Rival>,
    /// Bounds on metaroce's own figures.
    pub(crate) bounds: Vec<(Metric, Bound)>,
}

#[derive(Debug)]
pub(crate) struct Rival {
    pub(crate) transport: Transport,
    pub(crate) work: Work,
    /// The target for metaroce's figure over this one's.
    pub(crate) ratio: Option<Bound>,
}

impl Row {
    fn new(name: &'static str, title: impl Into<String>, work: Work, metric: Metric) -> Self {
        Self { name, title: title.into(), work, metric, rivals: Vec::new(), bounds: Vec::new() }
    }

    fn stream(name: &'static str, title: impl Into<String>, stream: Stream) -> Self {
        Self::new(name, title, Work::Stream(stream), Metric::Gbps)
    }

    /// Adds a transport that does the same work. They know no operations: each does its best.
    fn beside(mut self, transport: Transport, ratio: impl Into<Option<Bound>>) -> Self {
        let work = match self.work {
            Work::Stream(stream) => Work::Stream(Stream { op: Op::Write, ..stream }),
            Work::AsyncStream(stream) | Work::SealedStream(stream) => Work::Stream(stream),
            Work::SealedPingPong => Work::PingPong,
            work => work,
        };
        self.rivals.push(Rival { transport, work, ratio: ratio.into() });
        self
    }

    /// Adds metaroce itself, with messages of `size` bytes on its only queue pair.
    fn beside_one_qp(mut self, size: usize, ratio: Bound) -> Self {
        // Not quite the work of `write`, whose turn is too long before this one to compare well.
        let work = Work::Stream(Stream { keepalive: false, ..Stream::of(size) });
        self.rivals.push(Rival { transport: Metaroce, work, ratio: Some(ratio) });
        self
    }

    fn with(mut self, metric: Metric, bound: Bound) -> Self {
        self.bounds.push((metric, bound));
        self
    }
}

pub(crate) fn all() -> Vec<Row> {
    vec![
        stock("stock-1500", 1500, 0.6),
        stock("stock-9000", 9000, 0.8),
        bulk("write", Op::Write),
        bulk("send", Op::Send),
        bulk("read", Op::Read),
        large("write-large", Op::Write),
        large("send-large", Op::Send),
        large("read-large", Op::Read),
        Row::new("ping-pong", "64-byte send ping-pong", Work::PingPong, Metric::P50Us)
            .beside(Udp, AtMost(1.3))
            .beside(TunedTcp, None)
            .beside(Ucx, AtMost(1.0))
            .beside(Libfabric, None)
            .with(Metric::P99OverP50, AtMost(3.0)),
        Row {
            metric: Metric::MsgsPerS,
            ..Row::stream("small-writes", "64-byte writes in batches", Stream::of(SMALL))
                .beside(Ucx, AtLeast(3.0))
                .with(Metric::AllocationsPerPacket, NO_ALLOCATIONS)
        },
        Row::new(
            "sealed-write",
            "1 MiB write, with a key",
            Work::SealedStream(Stream::of(MIB)),
            Metric::Gbps,
        )
        .beside(Clear, AtLeast(0.6))
        .beside(Tls, AtLeast(AS_FAST)),
        Row::new(
            "sealed-ping-pong",
            "64-byte ping-pong, with a key",
            Work::SealedPingPong,
            Metric::P50Us,
        )
        .beside(Clear, AtMost(1.25))
        .beside(Tls, None),
        Row::new("all-reduce-8b", "All-reduce, 8 bytes", Work::AllReduce(8), Metric::MeanUs)
            .beside(Mpi, AtMost(1.0)),
        Row::new("all-reduce-1m", "All-reduce, 1 MiB", Work::AllReduce(MIB), Metric::Gbps)
            .beside(Udp, None)
            .beside(Gloo, None)
            .beside(Mpi, AtLeast(1.0)),
        Row::new("all-reduce-64m", "All-reduce, 64 MiB", Work::AllReduce(64 * MIB), Metric::Gbps)
            .beside(Udp, None)
            .beside(Gloo, AtLeast(1.3))
            .beside(Mpi, AtLeast(1.3)),
        asynchronous("async-write", Op::Write),
        asynchronous("async-send", Op::Send),
        asynchronous("async-read", Op::Read),
        store("store", "Store, 32 tasks on one connection", 1, Metric::MsgsPerS),
        store("store-p99", "The same, p99 of a get", 1, Metric::P99Us),
        store("store-clients", "Store, 32 connections", CLIENTS, Metric::MsgsPerS),
        store("store-clients-p99", "The same, p99 of a get", CLIENTS, Metric::P99Us),
        busy("busy-qps-64k", "4,000 busy QPs, 64 KiB writes", 64 * KIB),
        busy("busy-qps-1m", "4,000 busy QPs, 1 MiB writes", MIB),
        idle("idle-qps", "40,000 idle QPs", false),
        idle("idle-qps-keepalive", "40,000 idle QPs with keepalive", true),
        counted("instructions-sent", "A packet of a write, sent", Count::Sent, 200.0),
        counted("instructions-received", "The same, received", Count::Received, 250.0),
        counted("instructions-hop", "One hop of a 64-byte ping-pong", Count::Hop, 4000.0),
    ]
}

/// Queues and pools still grow now and then, to a depth that they had not yet reached.
const NO_ALLOCATIONS: Bound = AtMost(0.001);

fn verb(op: Op) -> String {
    format!("{op:?}").to_lowercase()
}

fn stock(name: &'static str, link_mtu: u16, least: f64) -> Row {
    let stream = Stream { link_mtu: Some(link_mtu), ..Stream::of(MIB) };
    Row::stream(name, format!("1 MiB write, stock hosts, MTU {link_mtu}"), stream)
        .beside(Tcp, AtLeast(least))
        .beside(Udp, None)
        .with(Metric::Flows, AtLeast(FLOWS))
}

fn counted(name: &'static str, title: &str, count: Count, most: f64) -> Row {
    Row::new(name, title, Work::Instructions(count), Metric::Instructions)
        .with(Metric::Instructions, AtMost(most))
}

fn bulk(name: &'static str, op: Op) -> Row {
    Row::stream(name, format!("1 MiB {}", verb(op)), Stream { op, ..Stream::of(MIB) })
        .beside(Udp, AtLeast(0.85))
        .beside(Tcp, AtLeast(1.0))
        .beside(TunedTcp, AtLeast(1.0))
        .beside(Ucx, AtLeast(1.0))
        .beside(Libfabric, None)
        .with(Metric::Flows, AtLeast(FLOWS))
        .with(Metric::AllocationsPerPacket, NO_ALLOCATIONS)
}

fn large(name: &'static str, op: Op) -> Row {
    let stream = Stream { op, region: 256 * MIB, ..Stream::of(MIB) };
    Row::stream(name, format!("1 MiB {} over 256 MiB", verb(op)), stream)
        .beside(Udp, None)
        .beside(Tcp, AtLeast(1.0))
        .beside(TunedTcp, AtLeast(1.0))
        .with(Metric::Flows, AtLeast(FLOWS))
}

fn asynchronous(name: &'static str, op: Op) -> Row {
    let work = Work::AsyncStream(Stream { op, region: 8 * MIB, ..Stream::of(MIB) });
    Row::new(name, format!("1 MiB async {}", verb(op)), work, Metric::Gbps)
        .beside(Verbs, AtLeast(0.9))
}

fn store(name: &'static str, title: &str, connections: usize, metric: Metric) -> Row {
    Row::new(name, title, Work::Store(connections), metric).beside(Tcp, None)
}

fn busy(name: &'static str, title: &str, size: usize) -> Row {
    Row::stream(name, title, Stream { qps: 4000, ..Stream::of(size) })
        .beside_one_qp(size, AtLeast(0.8))
        // A plane's 64 source sockets, its 8 listening ones on a stock host, and a few more.
        .with(Metric::Sockets, AtMost(77.0))
        .with(Metric::Threads, AtMost(4.0))
}

fn idle(name: &'static str, title: &str, keepalive: bool) -> Row {
    Row::stream(name, title, Stream { idle_qps: 40_000, keepalive, ..Stream::of(MIB) })
        .beside_one_qp(MIB, AtLeast(AS_FAST))
        .with(Metric::IdleKibPerQp, AtMost(16.0))
        .with(Metric::IdleCpuPercent, AtMost(1.0))
}
