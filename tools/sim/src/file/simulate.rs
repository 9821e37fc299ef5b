//! Runs a plan with one seed.

use std::sync::Arc;
use std::time::Duration;

use metaroce::proto::Time;
use metaroce_collectives::schedule::Collective;
use metaroce_toolkit::figures::gbps;

use super::Plan;
use super::plan::CALLS;
use super::schema::{self, Op, Placement, Protocol};
use super::traffic::Traffic;
use crate::cluster::{Cluster, Conn, ConnStats, Event};
use crate::collective::Job;
use crate::domain::Domains;
use crate::net::NetStats;
use crate::roce::Striped;
use crate::run::FAR;
use crate::traffic::DEPTH;
use crate::transport::Transport;
use crate::world::World;
use crate::{Error, Run};

/// The messages that may be posted at once, which large runs share out.
const MAX_POSTED: u64 = 1 << 19;
/// A timeline has at most twice this many samples.
const SAMPLES: u32 = 100;
const SHORTEST_STEP: Duration = Duration::from_micros(1);

/// One connection of some traffic.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    /// Which of the plan's traffic it belongs to.
    pub traffic: usize,
    conn: Conn,
    unposted: u64,
    unacknowledged: u32,
    /// When all was acknowledged or it gave up, and which.
    pub ended: Option<Time>,
    pub failed: bool,
    /// Its state when the run ended.
    pub stats: ConnStats,
}

pub(super) struct Outcome {
    pub transfers: Vec<Transfer>,
    /// The bytes that each traffic had delivered, from time to time. The last is at the run's end.
    pub timeline: Vec<(Time, Vec<u64>)>,
    pub net: NetStats,
}

impl Outcome {
    /// The Gbit/s of one traffic between the samples, by the millisecond at which each was taken.
    pub(super) fn curve(&self, traffic: usize) -> impl Iterator<Item = (f64, f64)> {
        self.timeline.array_windows().map(move |[(from, before), (until, after)]| {
            (until.as_nanos() as f64 / 1e6, gbps(after[traffic] - before[traffic], *until - *from))
        })
    }
}

impl Plan {
    fn cluster(&self, run: &Run<'_>, seed: u64) -> Result<Box<dyn Cluster>, Error> {
        let Self { graph, switching, .. } = self;
        let network = match self.protocol {
            Protocol::Metaroce => {
                let mut world = run.world(graph, *switching, seed)?;
                let far = (graph.hosts / self.fabric.sites, Arc::clone(run.profile(FAR)?));
                world.transport.far = Some(far);
                self.with_faults(world)
            }
            Protocol::Rocev2 => {
                let world = self.roce.world(graph, *switching, seed)?;
                Box::new(Striped::new(self.with_faults(world), self.roce.qps))
            }
        };
        Ok(match self.fabric.gpus_per_node {
            1 => network,
            _ => Box::new(Domains::new(network, &self.fabric, self.domain)),
        })
    }

    fn with_faults(&self, mut world: World<impl Transport + 'static>) -> Box<dyn Cluster> {
        self.faults.iter().for_each(|&(at, fault)| world.schedule(Time::ZERO + at, fault));
        Box::new(world)
    }

    /// The time of each call.
    pub(super) fn call(
        &self,
        table: &schema::Collective,
        run: &Run<'_>,
        seed: u64,
        progress: &dyn Fn(f64),
    ) -> Result<(Vec<Duration>, NetStats), Error> {
        let mut ranks = Vec::from_iter(0..self.graph.hosts);
        if table.placement == Placement::Random {
            fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
        }
        let mut cluster = self.cluster(run, seed)?;
        let mut job = Job::new(&mut *cluster, &self.graph);
        let call = |index| {
            job.call(&ranks, table.op.into(), table.size.0 as usize);
            job.run(&|share| progress((index as f64 + share) / CALLS as f64))
        };
        Ok(((0..CALLS).map(call).collect::<Result<_, _>>()?, cluster.net_stats()))
    }

    pub(super) fn send(
        &self,
        traffic: &[Traffic],
        run: &Run<'_>,
        seed: u64,
        progress: &dyn Fn(f64),
    ) -> Result<Outcome, Error> {
        let mut senders = Senders::new(self.cluster(run, seed)?, traffic, seed);
        let bytes: f64 = traffic.iter().map(|t| t.bytes().unwrap_or(f64::INFINITY)).sum();
        let mut step = (self.least_time(traffic) / SAMPLES).max(SHORTEST_STEP);
        let (end, mut timeline) = (Time::ZERO + self.duration, vec![senders.sample()]);
        while senders.cluster.now() < end && senders.unfinished > 0 {
            if timeline.len() > 2 * SAMPLES as usize {
                timeline = timeline.into_iter().step_by(2).collect();
                step *= 2;
            }
            senders.run_until(end.min(senders.cluster.now() + step));
            let (now, delivered) = senders.sample();
            let elapsed = (now - Time::ZERO).div_duration_f64(self.duration);
            progress(elapsed.max(delivered.iter().sum::<u64>() as f64 / bytes));
            timeline.push((now, delivered));
        }
        Ok(Outcome { net: senders.cluster.net_stats(), transfers: senders.transfers, timeline })
    }

    /// How long the run would be if nothing but the receivers' ports held it back.
    fn least_time(&self, traffic: &[Traffic]) -> Duration {
        let end = |traffic: &Traffic| {
            let each = traffic.bytes().unwrap_or(f64::INFINITY) / f64::from(traffic.receivers());
            traffic
                .start
                .saturating_add(Duration::from_nanos((8.0 * each / self.host_gbps()) as u64))
        };
        traffic.iter().map(end).max().unwrap_or_default().min(self.duration)
    }
}

impl From<Op> for Collective {
    fn from(op: Op) -> Self {
        match op {
            Op::AllReduce => Self::AllReduce,
            Op::ReduceScatter => Self::ReduceScatter,
            Op::AllGather => Self::AllGather,
            Op::Broadcast => Self::Broadcast { root: 0 },
            Op::AllToAll => Self::AllToAll,
        }
    }
}

/// Keeps each transfer's queue filled.
struct Senders<'a> {
    cluster: Box<dyn Cluster>,
    traffic: &'a [Traffic],
    /// In the order of their connections, of which each uses one direction.
    transfers: Vec<Transfer>,
    depth: u32,
    unfinished: usize,
}

impl<'a> Senders<'a> {
    fn new(mut cluster: Box<dyn Cluster>, all: &'a [Traffic], seed: u64) -> Self {
        let mut transfers = Vec::new();
        for (index, traffic) in all.iter().enumerate() {
            for (from, to) in traffic.ends(seed.wrapping_add((index as u64) << 32)) {
                cluster.alarm(Time::ZERO + traffic.start, transfers.len() as u32);
                transfers.push(Transfer {
                    traffic: index,
                    conn: cluster.connect(from, to),
                    unposted: traffic.size.unwrap_or(u64::MAX),
                    unacknowledged: 0,
                    ended: None,
                    failed: false,
                    stats: ConnStats::default(),
                });
            }
        }
        let unfinished = transfers.len();
        let depth = DEPTH.min((MAX_POSTED / unfinished as u64) as u32);
        Self { cluster, traffic: all, transfers, depth, unfinished }
    }

    fn run_until(&mut self, until: Time) {
        while self.unfinished > 0
            && let Some(event) = self.cluster.next(until)
        {
            let index = match event {
                Event::Alarm(index) => index as usize,
                Event::Sent(conn) | Event::Failed(conn) => conn.index() / 2,
                Event::Received(_) => continue,
            };
            let transfer = &mut self.transfers[index];
            if transfer.ended.is_some() {
                continue;
            }
            transfer.unacknowledged -= u32::from(matches!(event, Event::Sent(_)));
            transfer.failed = matches!(event, Event::Failed(_));
            while transfer.unposted > 0 && transfer.unacknowledged < self.depth && !transfer.failed
            {
                let bytes = transfer.unposted.min(self.traffic[transfer.traffic].message.into());
                self.cluster.send(transfer.conn, bytes as u32);
                transfer.unposted -= bytes;
                transfer.unacknowledged += 1;
            }
            if transfer.failed || transfer.unacknowledged == 0 {
                transfer.ended = Some(self.cluster.now());
                self.unfinished -= 1;
            }
        }
    }

    fn sample(&mut self) -> (Time, Vec<u64>) {
        let mut delivered = vec![0; self.traffic.len()];
        for transfer in &mut self.transfers {
            transfer.stats = self.cluster.stats(transfer.conn);
            delivered[transfer.traffic] += transfer.stats.delivered;
        }
        (self.cluster.now(), delivered)
    }
}
