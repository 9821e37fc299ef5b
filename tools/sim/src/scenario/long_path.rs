//! New connections to a site 10 ms away, where the first round trips decide the time.

use std::sync::Arc;
use std::time::Duration;

use metaroce::proto::Time;
use metaroce_toolkit::figures::gbps;
use serde_json::json;

use super::{SEEDS, us};
use crate::cluster::{Cluster, Event};
use crate::graph::Cable;
use crate::net::Switching;
use crate::roce::Setup;
use crate::run::FAR;
use crate::traffic::Spread;
use crate::{Error, Fabric, Report, Run, Table};

const LONG: Cable = Cable { gbps: 100, delay: us(5000) };
/// A first window that the switch before the long link can hold.
const SMALL_WINDOW: u32 = 256;
/// A transfer that takes this long is stuck.
const LIMIT: Duration = Duration::from_secs(10);

/// Each sender sends `mib` to a host of its own at the other site.
#[derive(Clone, Copy)]
struct Load {
    port_gbps: u32,
    senders: u32,
    mib: u32,
}

const LOADS: [Load; 5] = [
    Load { port_gbps: 100, senders: 1, mib: 16 },
    Load { port_gbps: 100, senders: 1, mib: 256 },
    Load { port_gbps: 400, senders: 1, mib: 16 },
    Load { port_gbps: 400, senders: 1, mib: 256 },
    Load { port_gbps: 400, senders: 16, mib: 16 },
];

#[derive(Clone, Copy)]
enum Contender {
    Tuned,
    SmallWindow,
    /// With PFC.
    Roce(Setup),
}

struct Outcome {
    gbps: f64,
    drops: f64,
}

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let (loads, setups) =
        (&LOADS[..if run.small { 1 } else { LOADS.len() }], Setup::candidates(run)?);
    let mut contenders = vec![Contender::Tuned, Contender::SmallWindow];
    contenders.extend(setups.iter().copied().map(Contender::Roce));
    let contest = |&load| contenders.iter().map(move |&contender| (load, contender));
    let cases: Vec<_> = loads.iter().flat_map(contest).collect();
    let seeds = run.seeds(SEEDS);
    let results = run.sweep(&cases, &seeds, |&(load, contender), seed, _| {
        simulate(run, load, contender, seed)
    })?;

    let mut report = Report { seeds, ..Report::default() };
    let columns = [
        "Ports",
        "Transfers",
        "Meta-RoCE",
        "Drops",
        "Small window",
        "Drops",
        "RoCEv2, best",
        "QPs",
    ];
    let mut table = Table::new("Payload over the time until the last ack, in Gbit/s", &columns);
    let mut rows = Vec::new();
    for (load, results) in loads.iter().zip(results.chunks(contenders.len())) {
        let rate = |runs: &Vec<Outcome>| Spread::from_iter(runs.iter().map(|run| run.gbps));
        let drops = |runs: &Vec<Outcome>| Spread::from_iter(runs.iter().map(|run| run.drops));
        let (tuned, small) = (&results[0], &results[1]);
        let (setup, roce) = Setup::best(setups.iter().copied().zip(results[2..].iter().map(rate)));
        table.row([
            format!("{}G", load.port_gbps),
            format!("{} x {} MiB", load.senders, load.mib),
            format!("{:.1}", rate(tuned)),
            format!("{:.0}", drops(tuned).mean),
            format!("{:.1}", rate(small)),
            format!("{:.0}", drops(small).mean),
            format!("{roce:.1}"),
            setup.to_string(),
        ]);
        rows.push(json!({
            "port_gbps": load.port_gbps,
            "senders": load.senders,
            "bytes": load.mib << 20,
            "gbps": rate(tuned).mean,
            "drops": drops(tuned).mean,
            "small_window_gbps": rate(small).mean,
            "roce_best_gbps": roce.mean,
            "roce_best_qps": setup.qps,
        }));
    }
    report.tables.push(table);
    report.figure("results", rows);
    Ok(report)
}

fn simulate(run: &Run<'_>, load: Load, contender: Contender, seed: u64) -> Result<Outcome, Error> {
    let fabric = Fabric { sites: 2, ..Fabric::clos(2 * load.senders, 64) };
    let graph = fabric.graph(Cable { gbps: load.port_gbps, delay: us(1) }, LONG)?;
    if let Contender::Roce(setup) = contender {
        let lossless = Switching { pfc: true, ..Switching::default() };
        return transfer(setup.cluster(&graph, lossless, seed)?, load);
    }
    let mut world = run.world(&graph, Switching::default(), seed)?;
    world.transport.profile = Arc::clone(run.profile(FAR)?);
    if let Contender::SmallWindow = contender {
        Arc::make_mut(&mut world.transport.profile).congestion.initial_window = SMALL_WINDOW;
    }
    transfer(world, load)
}

fn transfer(mut cluster: impl Cluster, Load { senders, mib, .. }: Load) -> Result<Outcome, Error> {
    for from in 0..senders {
        let conn = cluster.connect(from, senders + from);
        (0..mib).for_each(|_| cluster.send(conn, 1 << 20));
    }
    let mut unacknowledged = senders * mib;
    while unacknowledged > 0 {
        match cluster.next(Time::ZERO + LIMIT) {
            Some(Event::Sent(_)) => unacknowledged -= 1,
            Some(Event::Received(_) | Event::Alarm(_)) => {}
            Some(Event::Failed(_)) | None => {
                return Err(Error::Failed("a transfer to the other site did not finish".into()));
            }
        }
    }
    let gbps = gbps(u64::from(senders * mib) << 20, cluster.now() - Time::ZERO);
    Ok(Outcome { gbps, drops: cluster.net_stats().dropped as f64 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_keeps_up_with_rocev2_unless_its_first_window_is_small() {
        let report = run(&Run::small(1)).unwrap();
        let rate = |key: &str| report.figures["results"][0][key].as_f64().unwrap();
        assert!(rate("gbps") > 0.99 * rate("roce_best_gbps"), "{}", report.to_markdown());
        assert!(rate("small_window_gbps") < 0.2 * rate("roce_best_gbps"));
    }
}
