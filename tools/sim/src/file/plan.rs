//! A scenario file that makes sense, with the defaults filled in.

use std::time::Duration;

use super::Flaw;
use super::schema::{self, Collective, Document, Op, Protocol, State};
use super::traffic::{Traffic, check_index};
use super::values::{LONGEST, Size, Span};
use crate::Fabric;
use crate::graph::{Cable, Graph};
use crate::net::{Fault, LinkState, MTU, Part, Switching};
use crate::roce::Setup;

/// The limits on a run, besides those on its fabric. The packets are those of all its seeds.
const MAX_QUEUE_PAIRS: u64 = 1 << 16;
const MAX_PACKETS: f64 = (1u64 << 30) as f64;
const MAX_RANKS: u32 = 1024;
const MAX_TABLES: usize = 256;
const MAX_BUFFER: u64 = 1 << 30;
/// A collective is called twice: on new connections, and on warm ones.
pub(super) const CALLS: usize = 2;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(super) protocol: Protocol,
    /// One queue pair for each connection, unless the protocol is RoCEv2.
    pub(super) roce: Setup,
    pub(super) seeds: u32,
    pub(super) duration: Duration,
    pub(super) fabric: Fabric,
    pub(super) graph: Graph,
    /// A GPU's link into the high-bandwidth domain of its node.
    pub(super) domain: Cable,
    pub(super) switching: Switching,
    pub(super) work: Work,
    pub(super) faults: Vec<(Duration, Fault)>,
}

#[derive(Debug)]
pub(super) enum Work {
    Traffic(Vec<Traffic>),
    Collective(Collective),
}

impl Plan {
    pub(super) fn new(file: Document) -> Result<Self, Flaw> {
        let [qps, turn] =
            [("qps", &file.qps), ("turn", &file.turn)].map(|(key, value)| match value {
                Some(value) if file.transport == Protocol::Metaroce => Err(Flaw::at(
                    value,
                    format!("only RoCEv2 takes `{key}`; add `transport = \"rocev2\"`"),
                )),
                _ => Ok(value.as_ref().map_or(1, |value| value.get_ref().0)),
            });
        let roce = Setup { qps: qps?, turn: turn? };
        if file.traffic.len().max(file.fault.len()) > MAX_TABLES {
            return Err(Flaw::of_file(format!("at most {MAX_TABLES} tables of one name are read")));
        }
        let (fabric, graph, domain) =
            cable(file.topology.get_ref()).map_err(|why| Flaw::at(&file.topology, why))?;
        let switching = file.switch.as_ref().map_or(Ok(Switching::default()), |table| {
            switching(table.get_ref()).map_err(|why| Flaw::at(table, why))
        })?;
        let duration = file.duration.as_ref().map_or(LONGEST, |span| span.get_ref().0);
        let faults = file.fault.iter().map(|table| {
            let fault = fault(table.get_ref(), &graph).map_err(|why| Flaw::at(table, why))?;
            Ok((table.get_ref().at.0, fault))
        });
        let plan = Self {
            protocol: file.transport,
            roce,
            seeds: file.seeds.map_or(1, |seeds| seeds.0),
            faults: faults.collect::<Result<_, Flaw>>()?,
            work: work(&file, graph.hosts, duration)?,
            duration,
            fabric,
            graph,
            domain,
            switching,
        };
        plan.check_size().map_err(Flaw::of_file)?;
        Ok(plan)
    }

    /// The rate of all of a host's ports.
    pub(super) fn host_gbps(&self) -> f64 {
        f64::from(self.graph.port_gbps()) * f64::from(self.graph.planes)
    }

    fn check_size(&self) -> Result<(), String> {
        let hosts = u64::from(self.graph.hosts);
        let (connections, packets) = match &self.work {
            Work::Traffic(all) => {
                let intake = self.host_gbps() / 8.0 * self.duration.as_nanos() as f64;
                let packets = all.iter().map(|traffic| traffic.packets(intake)).sum();
                (all.iter().map(Traffic::connections).sum(), packets)
            }
            Work::Collective(Collective { op, size, .. }) => {
                let peers = if *op == Op::AllToAll { hosts / 2 } else { hosts.ilog2().into() };
                let passes = if *op == Op::AllReduce { 2 * CALLS } else { CALLS };
                (hosts * peers, passes as f64 * hosts as f64 * size.0 as f64 / f64::from(MTU))
            }
        };
        let queue_pairs = connections * u64::from(self.roce.qps);
        let packets = packets * f64::from(self.seeds);
        if queue_pairs > MAX_QUEUE_PAIRS {
            Err(format!(
                "it needs {queue_pairs} queue pairs; up to {MAX_QUEUE_PAIRS} are simulated"
            ))
        } else if packets > MAX_PACKETS {
            Err(format!(
                "it comes to {packets:.0} packets; up to {MAX_PACKETS} are simulated, so lower \
                 `size`, `duration` or `seeds`"
            ))
        } else {
            Ok(())
        }
    }
}

fn cable(table: &schema::Topology) -> Result<(Fabric, Graph, Cable), String> {
    let gpus = table.gpus_per_node.map_or(1, |n| n.0);
    let mut fabric =
        Fabric::new(table.design, table.nodes.0, gpus, table.radix.map_or(64, |n| n.0));
    fabric.breakout = table.breakout.map_or(1, |n| n.0);
    fabric.planes = table.planes.map_or(1, |n| n.0 as u8);
    fabric.sites = table.sites.map_or(1, |n| n.0);
    if fabric.sites == 1 && (table.long_gbps.is_some() || table.long_delay.is_some()) {
        return Err("a long link needs `sites = 2`".into());
    }
    if gpus == 1 && (table.domain_gbps.is_some() || table.domain_delay.is_some()) {
        return Err("a domain needs more than one GPU; set `gpus_per_node`".into());
    }
    let [link, long, domain] = [
        (table.gbps, 400, table.delay, 1),
        (table.long_gbps, 100, table.long_delay, 750),
        (table.domain_gbps, 3600, table.domain_delay, 1),
    ]
    .map(|(gbps, usual_gbps, delay, usual_us)| Cable {
        gbps: gbps.map_or(usual_gbps, |n| n.0),
        delay: delay.map_or(Duration::from_micros(usual_us), |Span(delay)| delay),
    });
    let graph = fabric.graph(link, long).map_err(|error| error.to_string())?;
    if graph.hosts < 2 {
        return Err("one host has nobody to send to; raise `nodes`".into());
    }
    Ok((fabric, graph, domain))
}

fn switching(table: &schema::Switch) -> Result<Switching, String> {
    let usual = Switching::default();
    let bytes = |size: Option<Size>, usual| match size {
        Some(Size(..=MAX_BUFFER)) | None => Ok(size.map_or(usual, |size| size.0 as u32)),
        Some(_) => Err(format!("a switch's sizes go up to {} GiB", MAX_BUFFER >> 30)),
    };
    let switching = Switching {
        buffer: bytes(table.buffer, usual.buffer)?,
        mark_from: bytes(table.mark_from, usual.mark_from)?,
        mark_all: bytes(table.mark_all, usual.mark_all)?,
        mark_share: table.mark_share.map_or(usual.mark_share, |share| share.0),
        pfc: table.pfc,
        loss: table.loss.map_or(usual.loss, |share| share.0),
    };
    let Switching { mark_from, mark_all, .. } = switching;
    if mark_from > mark_all {
        return Err(format!(
            "`mark_from` is {mark_from} bytes, above the {mark_all} of `mark_all`"
        ));
    }
    Ok(switching)
}

fn work(file: &Document, hosts: u32, duration: Duration) -> Result<Work, Flaw> {
    match (&file.collective, &file.duration) {
        (Some(table), _) if !file.traffic.is_empty() => {
            Err(Flaw::at(table, "a scenario has either [collective] or [[traffic]]"))
        }
        (Some(_), Some(duration)) => Err(Flaw::at(duration, "a collective runs until it is done")),
        (Some(table), None) if hosts > MAX_RANKS => Err(Flaw::at(
            table,
            format!("{hosts} ranks are too many; up to {MAX_RANKS} are simulated"),
        )),
        (Some(table), None) if table.get_ref().size.0 == 0 => {
            Err(Flaw::at(table, "`size` must be at least one byte"))
        }
        (Some(table), None) => Ok(Work::Collective(*table.get_ref())),
        (None, _) if file.traffic.is_empty() => {
            Err(Flaw::of_file("nothing is sent; add [[traffic]] or [collective]"))
        }
        (None, limit) => {
            let checked =
                file.traffic.iter().map(|table| match Traffic::new(table.get_ref(), hosts) {
                    Ok(Traffic { size: None, .. }) if limit.is_none() => Err(Flaw::at(
                        table,
                        "it never ends; give it a `size`, or the run a `duration`",
                    )),
                    Ok(Traffic { start, .. }) if start >= duration => Err(Flaw::at(
                        table,
                        format!("it starts after the run's end at {duration:?}"),
                    )),
                    traffic => traffic.map_err(|why| Flaw::at(table, why)),
                });
            checked.collect::<Result<_, _>>().map(Work::Traffic)
        }
    }
}

fn fault(table: &schema::Fault, graph: &Graph) -> Result<Fault, String> {
    let [plane, host, switch] = [
        ("plane", table.plane, graph.planes.into()),
        ("host", table.host, graph.hosts),
        ("switch", table.switch, graph.switches),
    ]
    .map(|(what, index, count)| {
        index.map(|n| check_index(what, n.0, count).map(|()| n.0)).transpose()
    });
    let part = match (plane?, host?, switch?) {
        (Some(plane), None, None) => Part::Plane(plane as u8),
        (Some(plane), Some(host), None) => Part::Port(host, plane as u8),
        (None, Some(host), None) if graph.planes == 1 => Part::Port(host, 0),
        (None, None, Some(switch)) => Part::Switch(switch),
        _ => Err("a fault names a `plane`, a `host` and its `plane`, or a `switch`")?,
    };
    let state = match (table.state, table.loss) {
        (State::Up, None) => LinkState::Up,
        (State::Down, None) => LinkState::Down,
        (State::Silent, None) => LinkState::Lossy(1.0),
        (State::Lossy, Some(share)) => LinkState::Lossy(share.0),
        _ => Err("`loss` and `state = \"lossy\"` go together")?,
    };
    Ok(Fault { part, state })
}
