//! An all-reduce between two hosts, beside the time that its bytes take on all planes.

use anyhow::{Context, Result};
use metaroce_toolkit::target::Bound::AtMost;
use serde_json::Value;

use super::Lab;
use crate::process::{Job, PATIENCE, sibling};

const BYTES: usize = 16 << 20;
/// The most time that a call may take, over that of the wire.
const TARGET: f64 = 80.0 / 70.0;

pub(super) fn two_ranks(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(lab.standard())?;
    let start = |rank: usize| {
        let mut command = fabric.command(rank, sibling("metaroce")?)?;
        command.args(["collective", "all-reduce", "--json", "--size", &BYTES.to_string()]);
        command.args(["--iters", if lab.settings.check { "1" } else { "30" }]);
        command.args(["--planes", &fabric.addresses(rank).join(",")]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
        Job::spawn(
            "metaroce collective",
            command.env("MASTER_ADDR", fabric.address(0, 0).to_string()),
        )
    };
    let [first, second] = [start(0)?, start(1)?];
    let report: Value = serde_json::from_str(&first.finish(PATIENCE * 4)?)?;
    second.finish(PATIENCE)?;
    lab.report.require("Exact sums on both ranks", report["verified"] == true);

    // Each rank sends the whole size once.
    let wire = 8e-6 * BYTES as f64 / fabric.capacity(fabric.planes);
    let time = report["results"][0]["time_us"].as_f64().context("the report has no time")? / 1e3;
    lab.report.hold("An all-reduce of 16 MiB", time, AtMost(TARGET * wire), " ms");
    Ok(())
}
