//! `metaroce topo`: sizes a fabric, without simulating it.

use metaroce_sim::{Design, Fabric, Sizing};
use serde::Serialize;

use crate::outcome::{Failure, Outcome, print};
use crate::table::Table;

/// The largest unit figure, which keeps the totals finite.
const MAX_FIGURE: f64 = 1e12;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// clos, rail-optimized or rail-only.
    #[arg(long, default_value_t)]
    design: Design,
    /// The nodes, that is high-bandwidth domains, of all sites together.
    #[arg(long, value_name = "N")]
    nodes: u32,
    /// The GPUs of a node. Each has one port on each plane.
    #[arg(long, value_name = "N", default_value_t = 1)]
    gpus_per_node: u32,
    /// The ports of a switch, before breakout.
    #[arg(long, value_name = "N")]
    radix: u32,
    /// Divide each switch port into 2, 4 or 8.
    #[arg(long, value_name = "N", default_value_t = 1)]
    breakout: u32,
    /// Disjoint copies of the network.
    #[arg(long, value_name = "N", default_value_t = 1)]
    planes: u8,
    /// 2 for two equal sites joined by long links.
    #[arg(long, value_name = "N", default_value_t = 1)]
    sites: u32,
    /// One optic serves two ports of a switch.
    #[arg(long)]
    twin_port: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    units: Units,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Unit figures")]
struct Units {
    /// The price of a switch, in any currency.
    #[arg(long, value_name = "PRICE", value_parser = parse_figure)]
    switch_cost: Option<f64>,
    /// The price of a transceiver module.
    #[arg(long, value_name = "PRICE", value_parser = parse_figure)]
    transceiver_cost: Option<f64>,
    /// The price of a link's cable.
    #[arg(long, value_name = "PRICE", value_parser = parse_figure)]
    link_cost: Option<f64>,
    /// The power of a switch, without its transceivers.
    #[arg(long, value_name = "WATTS", value_parser = parse_figure)]
    switch_watts: Option<f64>,
    /// The power of a transceiver module.
    #[arg(long, value_name = "WATTS", value_parser = parse_figure)]
    transceiver_watts: Option<f64>,
}

fn parse_figure(text: &str) -> Result<f64, &'static str> {
    let figure = text.parse().ok().filter(|figure| (0.0..=MAX_FIGURE).contains(figure));
    figure.map(f64::abs).ok_or("expected a number from 0 to 1e12")
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    fabric: Fabric,
    #[serde(flatten)]
    sizing: Sizing,
    cost: Option<f64>,
    watts: Option<f64>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let mut fabric = Fabric::new(args.design, args.nodes, args.gpus_per_node, args.radix);
    fabric.breakout = args.breakout;
    fabric.planes = args.planes;
    fabric.sites = args.sites;
    fabric.twin_port = args.twin_port;
    let sizing = fabric.size().map_err(Failure::usage)?;

    let Sizing { switches, modules, links, .. } = sizing;
    let units = &args.units;
    let cost = total(&[
        (switches, units.switch_cost),
        (modules, units.transceiver_cost),
        (links, units.link_cost),
    ]);
    let watts = total(&[(switches, units.switch_watts), (modules, units.transceiver_watts)]);
    let report = Report { fabric, sizing, cost, watts };
    match args.json {
        true => print(serde_json::to_string(&report).map_err(Failure::run)?),
        false => print(report.table()),
    }
}

/// The sum over the parts that have a unit figure, if any has.
fn total(parts: &[(u64, Option<f64>)]) -> Option<f64> {
    parts.iter().filter_map(|&(count, unit)| Some(count as f64 * unit?)).reduce(|a, b| a + b)
}

impl Report {
    fn table(&self) -> Table {
        let Self { fabric, sizing, cost, watts } = self;
        let Sizing { switches, leaves, spines, cores, .. } = sizing;
        let switches = match sizing.tiers {
            1 => switches.to_string(),
            2 => format!("{switches} ({leaves} leaf, {spines} spine)"),
            _ => format!("{switches} ({leaves} leaf, {spines} spine, {cores} core)"),
        };
        let mut table = Table::default();
        table.row(&[&"design", &fabric.design]);
        table.row(&[&"GPUs", &sizing.gpus]);
        table.row(&[&"tiers", &sizing.tiers]);
        table.row(&[&"switches", &switches]);
        table.row(&[&"links", &sizing.links]);
        table.row(&[&"transceivers", &sizing.transceivers]);
        table.row(&[&"modules", &sizing.modules]);
        if let Some(cost) = cost {
            table.row(&[&"cost", &format!("{cost:.2}")]);
        }
        if let Some(watts) = watts {
            table.row(&[&"power", &format!("{:.2} kW", watts / 1e3)]);
        }
        table
    }
}
