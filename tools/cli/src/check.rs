//! `metaroce check`: holds a capture to the rules of 9.2.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use metaroce::wire::Mtu;
use metaroce_check::capture::{self, CaptureError, DEFAULT_PORTS, Summary, Unsealer};
use metaroce_check::{Checker, Options, Report};
use serde_json::{Value, json};

use crate::outcome::{Failure, Outcome, print};
use crate::units::parse_mtu;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A pcap or pcapng file, plain or gzipped; `-` for standard input.
    file: PathBuf,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// The destination UDP ports of Meta-RoCE traffic [default: 2766-2893].
    #[arg(long, value_name = "N[-M]", value_parser = parse_ports)]
    port: Option<RangeInclusive<u16>>,
    /// The MTU of the queue pairs [default: inferred].
    #[arg(long, value_name = "BYTES", value_parser = parse_mtu)]
    mtu: Option<Mtu>,
    /// The total link rate of the fastest host, which bounds the rate hints.
    #[arg(long, value_name = "GBPS")]
    link_gbps: Option<u32>,
    /// The traffic keys that the programs logged, with which to open their packets.
    #[arg(long, value_name = "FILE", env = "METAROCE_KEYLOG")]
    keylog: Option<OsString>,
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a port, or a rising range such as 2766-2893"),
    }
}

pub(crate) fn run(args: &Args) -> Outcome {
    let is_piped = args.file.as_os_str() == "-";
    let name = if is_piped { "standard input".into() } else { args.file.to_string_lossy() };
    if !is_piped && args.file.is_dir() {
        return Err(Failure::Usage(format!("{name} is a directory, not a capture")));
    }
    let ports = args.port.clone().unwrap_or(DEFAULT_PORTS);
    let mut checker =
        Checker::new(Options { mtu: args.mtu, link_gbps: args.link_gbps, ..Options::default() });
    let keylog = args.keylog.as_ref().filter(|path| !path.is_empty());
    let mut unsealer = match keylog {
        Some(path) => File::open(path)
            .and_then(Unsealer::from_log)
            .map_err(|error| Failure::Run(format!("cannot read the key log {path:?}: {error}")))?,
        None => Unsealer::default(),
    };
    let file: io::Result<Box<dyn Read>> = match is_piped {
        true => Ok(Box::new(io::stdin().lock())),
        false => File::open(&args.file).map(|file| Box::new(file) as _),
    };
    let summary = file
        .map_err(CaptureError::Io)
        .and_then(|file| capture::check_sealed(file, ports.clone(), &mut unsealer, &mut checker))
        .map_err(|error| Failure::Run(format!("cannot read {name}: {error}")))?;
    let report = checker.report();
    let counts = counts(&report, &summary, &unsealer);
    if args.json {
        print(to_json(&report, &summary, &counts))?;
    } else {
        print_text(&report, &counts)?;
    }

    let (first, last) = ports.into_inner();
    Err(Failure::Run(match (&summary.stopped, report.violations) {
        (Some(error), _) => format!("cannot read {name} past frame {}: {error}", summary.frames),
        (None, 1) => format!("{name} has 1 violation"),
        (None, count @ 2..) => format!("{name} has {count} violations"),
        _ if report.packets == 0 && unsealer.without_key > 0 => {
            let advice = match keylog {
                Some(_) => "the key log has none of their keys, so run their senders with",
                None => "name the log of their keys in",
            };
            format!("the packets in {name} are sealed; {advice} METAROCE_KEYLOG")
        }
        _ if report.packets == 0 => {
            format!("{name} has no whole Meta-RoCE packet to UDP ports {first}-{last}")
        }
        _ => return Ok(()),
    }))
}

/// A count beside the verdict: its JSON key, value and description.
type Count = (&'static str, u64, &'static str);

fn counts(report: &Report, summary: &Summary, unsealer: &Unsealer) -> [Count; 12] {
    [
        ("frames", summary.frames, "frames read"),
        ("other", summary.other, "frames of other traffic"),
        ("unknown_link", summary.unknown_link, "frames of an unsupported link type, not checked"),
        ("truncated", summary.truncated, "truncated frames, not checked (capture with -s 0)"),
        ("fragmented", summary.fragmented, "fragmented datagrams, not checked"),
        ("merged", summary.merged, "frames merged by GSO or GRO, split and checked"),
        ("datagrams", report.datagrams, "unreliable datagrams, to which no rule applies"),
        ("restarts", report.restarts, "queue pair restarts"),
        ("opened", unsealer.opened, "sealed packets, opened and checked"),
        ("without_key", unsealer.without_key, "sealed packets with no key in the log, not checked"),
        ("bad_icv", unsealer.bad_icv, "sealed packets with a wrong ICV, not checked"),
        ("handshakes", unsealer.handshakes, "messages of key exchange"),
    ]
}

fn print_text(report: &Report, counts: &[Count]) -> Outcome {
    print(report)?;
    for &(_, count, what) in counts {
        if count > 0 {
            print(format_args!("{what}: {count}"))?;
        }
    }
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for unchecked in &report.unchecked {
        by_reason.entry(unchecked.reason).or_default().push(unchecked.rule.name());
    }
    by_reason.iter().try_for_each(|(reason, rules)| {
        print(format_args!("unchecked, as {reason}: {}", rules.join(", ")))
    })
}

fn to_json(report: &Report, summary: &Summary, counts: &[Count]) -> Value {
    let details = report.details.iter().map(|violation| {
        json!({
            "rule": violation.rule.name(),
            "section": violation.rule.section(),
            "summary": violation.rule.summary(),
            "frame": violation.number,
            "time": violation.time.map(|time| time.as_secs_f64()),
            "src": violation.src,
            "dst": violation.dst,
            "detail": violation.detail,
        })
    });
    let unchecked = report.unchecked.iter().map(|unchecked| {
        json!({
            "rule": unchecked.rule.name(),
            "section": unchecked.rule.section(),
            "reason": unchecked.reason.to_string(),
            "packets": unchecked.packets,
        })
    });
    let by_rule = report.by_rule.iter().map(|(rule, &count)| (rule.name(), count));
    let mut object = json!({
        "packets": report.packets,
        "violations": report.violations,
        "by_rule": by_rule.collect::<Value>(),
        "details": details.collect::<Value>(),
        "unchecked": unchecked.collect::<Value>(),
        "error": summary.stopped.as_ref().map(ToString::to_string),
    });
    for &(key, count, _) in counts {
        object[key] = count.into();
    }
    object
}
