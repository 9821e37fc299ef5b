//! The soak: three hosts connect, work and part for a long time, while all goes wrong around them.
//!
//! Each `peer` process checks its own bytes and completions, and ends at the first that is wrong.
//! The supervisor here injects the faults. It has the peers pause early and late in the run, and
//! compares the memory, threads and descriptors that they hold.

mod board;
mod crew;
mod datagrams;
mod faults;
mod gauges;
mod lane;
mod ledger;
mod peer;
mod plan;
mod session;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use metaroce_toolkit::parse::duration_between;
use metaroce_verbs::Keys;

use self::board::{Status, Tally};
use self::crew::Crew;
use self::faults::{Card, Faults};
use self::gauges::Gauges;
pub(crate) use self::peer::{PeerArgs, run as peer};
use crate::fabric::{Fabric, Topology};
use crate::report::{Kind, Report, Summary};
use crate::sandbox::{SCRATCH, Sandbox};
use crate::traffic::congestion_control;

const HOSTS: usize = 3;
/// The host whose process is killed. The others last the whole run, and so are the ones measured.
const VICTIM: usize = HOSTS - 1;
/// The host whose links can be delayed. The lasting connection ends there.
const FAR: usize = 1;
/// Tables keep the size of their busiest moment, which a longer run may raise a little.
const HEAP_SLACK_KIB: usize = 256;
const RESIDENT_SLACK_KIB: usize = 16 << 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How long the faults go on.
    #[arg(long, value_name = "TIME", default_value = "30min", value_parser = duration)]
    duration: Duration,
    /// Decides the faults and the work, though not their timing [default: random].
    #[arg(long)]
    seed: Option<u64>,
    /// Send in the clear. Otherwise the hosts share a new key.
    #[arg(long)]
    no_key: bool,
    /// Print one JSON object instead of a Markdown table.
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<Duration, String> {
    duration_between(text, "3s", "30days")
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    Fabric::require_tools()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let (far_host, delay) = (Some(FAR), Some(Duration::ZERO));
    let topology = Topology { hosts: HOSTS, far_host, delay, ..Topology::standard(500) };
    let fabric = Fabric::build(&Sandbox::enter()?, topology)?;
    eprintln!("soaking for {} with --seed {seed}", humantime::format_duration(args.duration));
    let (mut report, start) = (Report { name: "soak", ..Report::default() }, Instant::now());
    if let Err(fault) = soak(&fabric, Rng::with_seed(seed), args, &mut report) {
        let measured = format!("after {:.0?}: {fault:#}", start.elapsed());
        report.judge(Kind::Correctness, "No fault", measured, "none", false);
    }
    Summary::new(vec![report], congestion_control()?).print(args.json)
}

fn soak(fabric: &Fabric, mut rng: Rng, args: &Args, report: &mut Report) -> Result<()> {
    let &Args { duration, no_key, .. } = args;
    let key_file = (!no_key).then(|| Path::new(SCRATCH).join("soak.key"));
    key_file.iter().try_for_each(Keys::create)?;
    let mut crew = Crew::start(fabric, rng.fork(), key_file)?;
    let mut faults = Faults::new(rng, duration);
    let mut phase = |span, whole| {
        crew.work()?;
        faults.deal_for(&mut crew, span, whole)?;
        crew.rest()
    };
    let early = phase(duration / 5, false)?;
    let late = phase(duration * 4 / 5, true)?;
    judge_work(&late[..VICTIM], &faults, !no_key, report);
    (0..VICTIM).try_for_each(|host| {
        let gauges = early[host].at_rest.zip(late[host].at_rest);
        gauges.map(|gauges| judge_growth(host, gauges, report)).context("a peer is not at rest")
    })
}

/// A fault would have ended the run, so what is left to judge is that each kind of work and of
/// fault really occurred.
fn judge_work(peers: &[Status], faults: &Faults, has_key: bool, report: &mut Report) {
    let mut sum = Tally::default();
    peers.iter().for_each(|peer| sum += peer.tally);
    let dealt = |cards: &[Card]| cards.iter().filter_map(|card| faults.dealt.get(card)).sum();
    let mut counts = vec![
        ("Operations, each completed once and in order", sum.operations),
        ("Bytes, all right", sum.bytes),
        ("Datagrams, all right", sum.datagrams),
        ("Connections made", sum.connections),
        ("Connections and set-ups that an absent peer ended", sum.lost),
        ("Retransmissions", sum.retransmits),
        ("Flows moved to another plane", sum.port_changes),
        ("Refusals for want of a receive", sum.not_ready),
        ("Plane outages and flaps", dealt(&[Card::Silent, Card::Down, Card::Lossy, Card::Flap])),
        ("Peers stopped", dealt(&[Card::Stop, Card::LongStop])),
        ("Peers killed", dealt(&[Card::Kill])),
        ("Long delays", dealt(&[Card::Delay])),
        ("Spells of competing TCP", dealt(&[Card::Tcp])),
    ];
    if has_key {
        counts.extend([("Packets sealed", sum.sealed), ("Key exchanges", sum.key_exchanges)]);
    }
    for (what, count) in counts {
        report.judge(Kind::Correctness, what, count, "some", count > 0);
    }
}

fn judge_growth(host: usize, (early, late): (Gauges, Gauges), report: &mut Report) {
    for (what, early, late, slack) in [
        ("Heap, KiB", early.heap_kib, late.heap_kib, HEAP_SLACK_KIB),
        ("Resident memory, KiB", early.resident_kib, late.resident_kib, RESIDENT_SLACK_KIB),
        ("Descriptors", early.descriptors, late.descriptors, 0),
        ("Threads", early.threads, late.threads, 0),
        ("Queue pairs, regions and pins", early.objects, late.objects, 0),
    ] {
        let (what, most) = (format!("h{host}: {what}"), early + slack);
        let (measured, target) = (format!("{early}, then {late}"), format!("at most {most}"));
        report.judge(Kind::Correctness, &what, measured, target, late <= most);
    }
}
