//! `metaroce perf run`: one measurement.

use std::time::Duration;

use clap::value_parser;
use metaroce_verbs::{ConnectOptions, Mtu, RemoteAddr, connect};

use super::initiator::Initiator;
use super::meter::{MAX_INTERVALS, Meter};
use super::report::Report;
use super::session::{Counts, Message, Session, counts_since};
use super::workload::{ATOMIC_SIZE, MAX_DEPTH, MAX_QPS, Mode, Op, Workload};
use super::{Fault, parse_address};
use crate::device;
use crate::outcome::{Failure, Outcome, print};
use crate::units::{self, parse_duration, parse_mtu, parse_size};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The address that the server listens on.
    #[arg(value_name = "ADDR:PORT", value_parser = parse_address)]
    server: String,
    /// The operation.
    #[arg(long, value_enum, default_value_t = Op::Write)]
    op: Op,
    /// What to measure.
    #[arg(long, value_enum, default_value_t = Mode::Bw)]
    mode: Mode,
    /// The size of a message, up to 65536 MTUs. A fetch-add always has 8 bytes.
    #[arg(long, value_name = "N", default_value = "1MiB", value_parser = parse_size)]
    size: usize,
    /// How long to keep posting.
    #[arg(long, value_name = "T", default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// How many queue pairs to use.
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_QPS)))]
    qps: u32,
    /// The requests outstanding on each queue pair [default: 8MiB over all of them, 128 at most,
    /// and 2 at least on a lone one].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    depth: Option<u32>,
    /// The largest MTU to use; a route may lower it [default: 4096].
    #[arg(long, value_name = "BYTES", value_parser = parse_mtu)]
    mtu: Option<Mtu>,
    /// Check every byte of every message.
    #[arg(long)]
    verify: bool,
    /// Also report the payload rate in each interval of this length.
    #[arg(long, value_name = "T", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: device::Args,
}

impl Args {
    fn workload(&self) -> Result<Workload, Failure> {
        let (op, mode, qps, verify) = (self.op, self.mode, self.qps as usize, self.verify);
        let size = if op == Op::FetchAdd { ATOMIC_SIZE } else { self.size };
        check_size(size, self.mtu.unwrap_or_default()).map_err(Failure::Usage)?;
        let depth = match (mode, self.depth) {
            (Mode::Bw, None) => Workload::default_depth(size, qps),
            (Mode::Bw, Some(depth)) => depth as usize,
            (Mode::Lat, None | Some(1)) => 1,
            (Mode::Lat, _) => return Err(Failure::usage("--mode lat has a --depth of 1")),
        };
        if self.interval.is_some_and(|interval| self.duration / MAX_INTERVALS as u32 > interval) {
            return Err(Failure::Usage(format!(
                "a timeline has {MAX_INTERVALS} points at most; give a longer --interval"
            )));
        }
        Ok(Workload { op, mode, size, qps, depth, verify })
    }
}

fn check_size(size: usize, mtu: Mtu) -> Result<(), String> {
    if size <= mtu.max_message() {
        return Ok(());
    }
    let limit = units::size(mtu.max_message() as u64);
    Err(format!("a message has {limit} at most at an MTU of {mtu}"))
}

pub(super) fn run(args: &Args) -> Outcome {
    let workload = args.workload()?;
    let request = serde_json::to_vec(&workload).expect("a workload is plain data");
    let mut options = ConnectOptions::new().device(args.device.config()?).private_data(request);
    if let Some(mtu) = args.mtu {
        options = options.max_mtu(mtu);
    }
    let failed = |fault| Failure::Run(format!("the run against {} failed: {fault}", args.server));
    let mut session = Session::new(connect(&args.server, &options)?, workload).map_err(failed)?;
    let report = measure(&mut session, args).inspect_err(|fault| session.abort(fault));
    let report = report.map_err(failed)?;
    if args.json {
        print(report.to_json())?;
    } else if report.verdict.is_ok() {
        print(report.to_table())?;
    }
    report.verdict.map(drop).map_err(failed)
}

/// Does the run. A fault after its start goes into the report, beside the figures until then.
fn measure(session: &mut Session, args: &Args) -> Result<Report, Fault> {
    let size = session.workload.size;
    check_size(size, session.control.peer.mtu).map_err(Fault::TooLong)?;
    session.send(&Message::Start { qps: session.ends() })?;
    let Message::Ready { qps, region } = session.receive()? else { return Err(Fault::Protocol) };
    session.connect(&qps)?;

    let context = session.control.context().clone();
    let start = counts_since(&context, &Counts::new());
    let mut initiator =
        Initiator::new(session, RemoteAddr::from_bytes(&region).ok_or(Fault::Protocol)?)?;
    let mut meter = Meter::start(size, args.duration, args.interval);
    let outcome = initiator.run(args.duration, &mut meter);
    meter.stop();
    let counters = counts_since(&context, &start);

    let verdict = outcome.and_then(|()| {
        session.send(&Message::Done { messages: meter.messages })?;
        match session.receive()? {
            Message::Passed { counters } => Ok(counters),
            _ => Err(Fault::Protocol),
        }
    });
    let verdict = verdict.inspect_err(|fault| session.abort(fault));
    Ok(Report::new(session, meter, counters, verdict))
}
