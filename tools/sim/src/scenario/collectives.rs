//! All-reduce and all-to-all on a non-blocking Clos, beside RoCEv2.

use std::ops::RangeInclusive;
use std::time::Duration;

use metaroce_collectives::schedule::Collective;
use metaroce_toolkit::figures::gbps;
use serde_json::json;

use super::SEEDS;
use crate::cluster::Cluster;
use crate::collective::Job;
use crate::graph::{Cable, HostId};
use crate::net::Switching;
use crate::roce::Setup;
use crate::traffic::Spread;
use crate::{Axis, Error, Fabric, Plot, Report, Run, Table};

const LINK: Cable = Cable { gbps: 400, delay: Duration::from_micros(1) };

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Random,
    LeafOrder,
}

#[derive(Clone, Copy)]
enum Contender {
    MetaRoce,
    /// With PFC.
    Roce(Setup),
}

const CURVES: [&str; 3] = ["Meta-RoCE", "RoCEv2, 1 QP", "RoCEv2, best"];

const SWEEPS: [(Collective, Placement); 4] = [
    (Collective::AllReduce, Placement::Random),
    (Collective::AllReduce, Placement::LeafOrder),
    (Collective::AllToAll, Placement::Random),
    (Collective::AllToAll, Placement::LeafOrder),
];

/// With random placement: the sizes in MiB, and the least bus bandwidth for them.
const RATES: [(Collective, RangeInclusive<usize>, f64); 2] =
    [(Collective::AllReduce, 1..=1, 110.0), (Collective::AllToAll, 16..=256, 340.0)];

/// The ranks, which are two leaves' worth or more, and the sizes in MiB.
#[derive(Clone, Copy)]
struct Scale<'a> {
    fabric: Fabric,
    sizes: &'a [usize],
}

pub(super) fn run(run: &Run<'_>) -> Result<Report, Error> {
    let (scale, small_sizes) = match run.small {
        true => (Scale { fabric: Fabric::clos(16, 8), sizes: &[1, 8] }, 1),
        false => (Scale { fabric: Fabric::clos(64, 16), sizes: &[1, 4, 16, 64, 256] }, 3),
    };
    // The large sizes take nearly all the time, so only some setups go on to them.
    let scale_of = |contender| match contender {
        Contender::MetaRoce | Contender::Roce(Setup { qps: 1 | 4 | 64, turn: 1 }) => scale,
        Contender::Roce(_) => Scale { sizes: &scale.sizes[..small_sizes], ..scale },
    };
    let setups = Setup::candidates(run)?;
    let mut contenders = vec![Contender::MetaRoce];
    contenders.extend(setups.iter().copied().map(Contender::Roce));
    let contest = |sweep| contenders.iter().map(move |&contender| (sweep, contender));
    let cases: Vec<_> = SWEEPS.into_iter().flat_map(contest).collect();
    let seeds = run.seeds(SEEDS);
    let results = run.sweep(&cases, &seeds, |&(sweep, contender), seed, progress| {
        simulate(run, &scale_of(contender), sweep, contender, seed, progress)
    })?;

    let mut report = Report { seeds, ..Report::default() };
    report.figure("ranks", scale.fabric.nodes);
    report.figure("rate_gbps", LINK.gbps);
    let mut rows = Vec::new();
    for (sweep, results) in SWEEPS.into_iter().zip(results.chunks(contenders.len())) {
        let at = |index: usize| {
            let rate = |runs: &Vec<Vec<f64>>| {
                runs.iter().map(|run| run.get(index).copied()).collect::<Option<Spread>>()
            };
            let tried = setups.iter().zip(&results[1..]);
            let (setup, best) =
                Setup::best(tried.filter_map(|(&setup, runs)| Some((setup, rate(runs)?))));
            let [ours, one_qp, four_qps] =
                [0, 1, 2].map(|who| rate(&results[who]).expect("these run every size"));
            Row { mib: scale.sizes[index], rates: [ours, one_qp, best], four_qps, setup }
        };
        let sizes: Vec<_> = (0..scale.sizes.len()).map(at).collect();
        describe(&mut report, sweep, &sizes);
        rows.extend(sizes.iter().map(|row| {
            json!({
                "collective": sweep.0.to_string(),
                "placement": sweep.1.names()[0],
                "bytes": row.mib << 20,
                "bus_gbps": row.rates[0].mean,
                "roce_1qp_bus_gbps": row.rates[1].mean,
                "roce_4qp_bus_gbps": row.four_qps.mean,
                "roce_best_bus_gbps": row.rates[2].mean,
                "roce_best_qps": row.setup.qps,
                "speedup": row.speedup(),
            })
        }));
    }
    report.figure("results", rows);
    Ok(report)
}

impl Placement {
    /// As a key and as words.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Random => ["random", "random placement"],
            Self::LeafOrder => ["leaf-order", "ranks in leaf order"],
        }
    }
}

/// The bus bandwidths at one size.
struct Row {
    mib: usize,
    /// One for each of the [`CURVES`].
    rates: [Spread; 3],
    four_qps: Spread,
    /// The best setup of RoCEv2.
    setup: Setup,
}

impl Row {
    /// Over RoCEv2 at its best.
    fn speedup(&self) -> f64 {
        self.rates[0].mean / self.rates[2].mean
    }

    fn gain_percent(&self) -> f64 {
        100.0 * (self.speedup() - 1.0)
    }
}

fn describe(report: &mut Report, (collective, placement): (Collective, Placement), rows: &[Row]) {
    let [key, words] = placement.names();
    let mut title = format!("{collective}, {words}");
    title[..1].make_ascii_uppercase();

    let columns = [&["MiB"], &CURVES[..], &["QPs", "Gain"]].concat();
    let mut table = Table::new(&format!("{title}: bus bandwidth in Gbit/s"), &columns);
    for row in rows {
        let rates = row.rates.map(|rate| format!("{rate:.0}"));
        let gain = format!("{:+.1}%", row.gain_percent());
        table.row(
            [row.mib.to_string()].into_iter().chain(rates).chain([row.setup.to_string(), gain]),
        );
    }
    report.tables.push(table);

    let axes = (Axis::log("Size (MiB)"), Axis::linear("Bus bandwidth (Gbit/s)"));
    let mut plot = Plot::new(&format!("{collective}-{key}"), &title, axes.0, axes.1);
    for (who, label) in CURVES.iter().enumerate() {
        plot.add(label, rows.iter().map(|row| (row.mib as f64, row.rates[who].mean)));
    }
    report.plots.push(plot);

    let gains: Spread = rows.iter().map(Row::gain_percent).collect();
    let published = match collective {
        Collective::AllReduce => "+5% to +27%",
        _ => "+15% to +28% when small, down to -20% when large",
    };
    let (target, met) = match placement {
        Placement::Random => ("faster", gains.least > 0.0),
        Placement::LeafOrder => ("-2% or better", gains.least >= -2.0),
    };
    let simulated = format!("{:+.1}% to {:+.1}%", gains.least, gains.most);
    report.target(&title, [published, target], simulated, met);

    for (_, sizes, least) in
        RATES.into_iter().filter(|it| (it.0, Placement::Random) == (collective, placement))
    {
        let rates: Vec<_> = rows
            .iter()
            .filter(|row| sizes.contains(&row.mib))
            .map(|row| row.rates[0].least)
            .collect();
        let Some(worst) = rates.into_iter().reduce(f64::min) else { continue };
        let (what, published) = match collective {
            Collective::AllReduce => (format!("{title}, {} MiB", sizes.start()), "none"),
            _ => (format!("{title}, {} MiB or more", sizes.start()), "over 90% of the line rate"),
        };
        report.target(
            &what,
            [published, &format!("{least} Gbit/s")],
            format!("{worst:.0} Gbit/s"),
            worst >= least,
        );
    }
}

/// The bus bandwidth at each size. As in nccl-tests, the sizes rise on the same connections, after
/// a call that warms them up.
fn simulate(
    run: &Run<'_>,
    scale: &Scale<'_>,
    (collective, placement): (Collective, Placement),
    contender: Contender,
    seed: u64,
    progress: &dyn Fn(f64),
) -> Result<Vec<f64>, Error> {
    let graph = scale.fabric.graph(LINK, LINK)?;
    let mut cluster: Box<dyn Cluster> = match contender {
        Contender::MetaRoce => Box::new(run.world(&graph, Switching::default(), seed)?),
        Contender::Roce(setup) => {
            let lossless = Switching { pfc: true, ..Switching::default() };
            Box::new(setup.cluster(&graph, lossless, seed)?)
        }
    };
    let mut ranks: Vec<HostId> = (0..graph.hosts).collect();
    if placement == Placement::Random {
        fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    }
    let mut job = Job::new(&mut *cluster, &graph);
    job.call(&ranks, collective, scale.sizes[0] << 20);
    job.run(&|_| {})?;

    let (all, mut done) = (scale.sizes.iter().sum::<usize>() as f64, 0.0);
    let measure = |&mib: &usize| {
        job.call(&ranks, collective, mib << 20);
        let time = job.run(&|share| progress((done + share * mib as f64) / all))?;
        done += mib as f64;
        Ok(gbps((mib as u64) << 20, time) * collective.bus_factor(ranks.len()))
    };
    scale.sizes.iter().map(measure).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spraying_wins_where_paths_collide_and_costs_little_where_they_do_not() {
        let report = run(&Run::small(1)).unwrap();
        println!("seed 1\n{}", report.to_markdown());
        let figure = |collective: &str, placement: &str, mib: u32, key: &str| {
            let mut rows = report.figures["results"].as_array().unwrap().iter();
            let row = rows.find(|row| {
                row["collective"] == collective
                    && row["placement"] == placement
                    && row["bytes"] == mib << 20
            });
            row.unwrap()[key].as_f64().unwrap()
        };
        assert!(
            figure("all-reduce", "leaf-order", 8, "roce_1qp_bus_gbps") > 370.0,
            "a fair baseline"
        );
        // Longer headers and more acks cost a little more than the target allows.
        assert!(figure("all-reduce", "leaf-order", 8, "speedup") > 0.965);
        assert!(figure("all-reduce", "random", 8, "speedup") > 1.3);
        assert!(figure("all-to-all", "random", 8, "roce_4qp_bus_gbps") > 340.0, "a fair baseline");
        assert!(figure("all-to-all", "random", 8, "bus_gbps") > 320.0);
    }

    #[test]
    fn the_schedules_reach_their_rates_when_the_ranks_are_no_power_of_two() {
        for (collective, sizes, least) in RATES {
            let (sweep, sizes) = ((collective, Placement::Random), &[1, *sizes.start()]);
            let scale = Scale { fabric: Fabric::clos(24, 16), sizes };
            let rates = simulate(&Run::small(1), &scale, sweep, Contender::MetaRoce, 1, &|_| {});
            assert!(rates.as_ref().unwrap()[1] >= least, "seed 1, {collective}: {rates:?}");
        }
    }
}
