//! `metaroce doctor`: what on this host would stop a device or slow it down, and how to fix that.

mod finding;
mod host;
mod key;
mod peer;
mod planes;
mod routing;
mod trial;

use std::ffi::OsString;
use std::path::Path;

use metaroce_verbs::DeviceConfig;
use serde_json::json;

use self::finding::{Finding, Status};
use crate::outcome::{Failure, Outcome, print};
use crate::shell::{printable, quote};
use crate::units::parse_size;

/// The kernel takes an `int`, and doubles it.
const MAX_BUFFER: usize = i32::MAX as usize / 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The local addresses or interfaces to check [default: every interface with an address].
    #[arg(long, value_name = "LIST", env = "METAROCE_PLANES")]
    planes: Option<String>,
    /// Also test the paths to a `metaroce perf serve` that listens there.
    #[arg(long, value_name = "ADDR:PORT", value_parser = crate::perf::parse_address)]
    peer: Option<String>,
    /// A TOML file of profiles to check.
    #[arg(long, value_name = "FILE", env = "METAROCE_PROFILES")]
    profiles: Option<OsString>,
    /// The receive buffer that devices will ask for on each plane [default: 4MiB].
    #[arg(long, value_name = "N", value_parser = parse_size)]
    socket_buffer: Option<usize>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let mut findings = Vec::new();
    let buffer = args.socket_buffer.unwrap_or(DeviceConfig::new(Vec::new()).receive_buffer);
    let host = host::examine(buffer.min(MAX_BUFFER), &mut findings);
    let profiles = args.profiles.as_ref().filter(|path| !path.is_empty());
    findings.extend(profiles.map(|path| host::profiles(path.as_ref())));
    findings.push(key::examine());
    findings.extend(key::running_devices());
    let library = std::env::var_os("METAROCE_LIBRARY");
    findings.push(host::verbs_library(library.as_deref().map(Path::new)));
    let list = args.planes.as_deref().filter(|list| !list.is_empty());
    let planes = match list {
        Some(list) => planes::named(list, &mut findings),
        None => planes::candidates(&mut findings),
    };
    let of_this_host = findings.len();
    let paths = args.peer.as_ref().map(|server| {
        let named = if list.is_some() { planes::planes_of(&planes) } else { Vec::new() };
        peer::examine(server, named, &mut findings)
    });

    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let (errors, warnings) = (count(Status::Error), count(Status::Warning));
    if args.json {
        let mut report = json!({
            "errors": errors,
            "warnings": warnings,
            "host": host,
            "planes": planes,
            "findings": findings,
        });
        paths.inspect(|paths| report["paths"] = json!(paths));
        print(report)?;
    } else {
        let (own, of_paths) = findings.split_at(of_this_host);
        print(to_text(own, &planes))?;
        print(summary(&planes, list.is_some()))?;
        if let Some((server, paths)) = args.peer.as_ref().zip(paths) {
            print(format_args!("\nPeer {}", printable(server)))?;
            if !paths.is_empty() {
                print(peer::matrix(&paths))?;
            }
            of_paths.iter().try_for_each(print)?;
        }
    }
    match errors {
        0 => Ok(()),
        1 => Err(Failure::run("1 check failed")),
        _ => Err(Failure::Run(format!("{errors} checks failed"))),
    }
}

fn to_text(findings: &[Finding], planes: &[planes::Report]) -> String {
    let section = |title: String, plane: Option<&String>| {
        let own = findings.iter().filter(|finding| finding.plane.as_ref() == plane);
        own.fold(printable(&title) + "\n", |text, finding| format!("{text}{finding}\n"))
    };
    let mut sections = vec![section("This host".into(), None)];
    sections.extend(planes.iter().map(|plane| {
        let addr = plane.addr.map(|addr| addr.to_string()).filter(|addr| *addr != plane.name);
        let addr = addr.map(|addr| format!(" ({addr})")).unwrap_or_default();
        section(format!("Plane {}{addr}", plane.name), Some(&plane.name))
    }));
    sections.join("\n")
}

fn summary(planes: &[planes::Report], chosen: bool) -> String {
    let usable = planes.iter().filter(|plane| plane.usable);
    if chosen {
        return format!("Usable planes: {} of {}.", usable.count(), planes.len());
    }
    let outward = usable.filter(|plane| plane.leads_outward());
    match outward.map(|plane| plane.name.as_str()).collect::<Vec<_>>().join(",") {
        list if list.is_empty() => "No usable plane leads to other hosts.".into(),
        list => format!(
            "Name the usable planes that lead to your peers: export METAROCE_PLANES={}",
            printable(&quote(list))
        ),
    }
}
