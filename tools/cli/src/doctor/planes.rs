//! The planes that were named, or else those that could be.

use std::net::IpAddr;

use metaroce_verbs::{Interface, Mtu, Plane, parse_planes};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use serde::Serialize;

use super::finding::{Finding, Status};
use super::{routing, trial};
use crate::shell::quote;

/// What connections agree on unless a route is smaller.
const BEST_MTU: Mtu = Mtu::Mtu4096;

/// What was found of one plane; nothing where the system would not say.
#[derive(Debug, Default, Serialize)]
pub(super) struct Report {
    /// What to call it in `--planes`.
    pub(super) name: String,
    pub(super) addr: Option<IpAddr>,
    interface: Option<String>,
    pub(super) usable: bool,
    link_mtu: Option<usize>,
    mtu: Option<usize>,
    tx_checksum: Option<bool>,
    gro: Option<bool>,
    #[serde(skip)]
    plane: Option<Plane>,
}

impl Report {
    /// Whether it is worth advising. A bridge or a link-local address mostly leads only to this
    /// host's own containers and neighbours.
    pub(super) fn leads_outward(&self) -> bool {
        let is_inward = |it: &Plane| it.addr.is_loopback() || it.is_link_local() || it.is_bridge();
        self.usable && self.plane.as_ref().is_some_and(|plane| !is_inward(plane))
    }
}

pub(super) fn planes_of(reports: &[Report]) -> Vec<Plane> {
    reports.iter().filter_map(|report| report.plane.clone()).collect()
}

/// Examines the planes in `list`, and tries a transfer on each.
pub(super) fn named(list: &str, findings: &mut Vec<Finding>) -> Vec<Report> {
    let items = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let names = match list.contains(['*', '/', '^']) {
        true => parse_planes(list).iter().flatten().map(Plane::to_string).collect(),
        false => Vec::from_iter(items.map(str::to_owned)),
    };
    let mut reports = Vec::new();
    for name in &names {
        reports.push(examine(name, true, &reports, findings));
    }
    let planes = planes_of(&reports);
    for report in &reports {
        let finding =
            report.plane.as_ref().and_then(|plane| routing::default_route(plane, &planes));
        findings.extend(finding.map(|it| Finding { plane: Some(report.name.clone()), ..it }));
    }
    // What is left to be wrong is the list as a whole: its length, or a plane that it has twice.
    if reports.iter().all(|report| report.addr.is_some())
        && let Err(error) = parse_planes(list)
    {
        findings.push(Finding::from_error("planes", error, "correct the list"));
    }
    reports
}

/// Examines each interface that has an address. It opens nothing on them, since nobody asked for
/// this host to answer there.
pub(super) fn candidates(findings: &mut Vec<Finding>) -> Vec<Report> {
    let mut reports: Vec<Report> = Vec::new();
    for name in interfaces() {
        reports.push(examine(&name, false, &reports, findings));
    }
    reports
}

fn examine(name: &str, chosen: bool, earlier: &[Report], findings: &mut Vec<Finding>) -> Report {
    let mut report = Report { name: name.to_owned(), ..Report::default() };
    let mut found = Vec::new();
    match parse_planes(name).as_deref() {
        Err(error) => found.push(Finding::from_error("address", error, "see `ip address`")),
        Ok(planes) => {
            let plane = &planes[0];
            (report.addr, report.interface) = (Some(plane.addr), plane.interface.clone());
            if let (Ok(interface), Some(device)) = (plane.query_interface(), &plane.interface) {
                (report.link_mtu, report.mtu) =
                    (Some(interface.link_mtu), interface.mtu.map(Mtu::bytes));
                (report.tx_checksum, report.gro) = (interface.tx_checksum, interface.gro);
                found = judge(&quote(device), &interface, plane.addr.is_loopback());
            }
            if chosen && found.iter().all(|finding| finding.status != Status::Error) {
                found.push(trial::run(plane).0);
            }
            found.extend(routing::shared_subnet(plane, &planes_of(earlier)));
            report.plane = Some(plane.clone());
        }
    }
    report.usable = found.iter().all(|finding| finding.status != Status::Error);
    findings.extend(found.into_iter().map(|finding| Finding {
        plane: Some(name.to_owned()),
        // An interface that nobody chose may well be of no use.
        status: if finding.status == Status::Error && !chosen {
            Status::Warning
        } else {
            finding.status
        },
        ..finding
    }));
    report
}

/// `device` is the interface's name, quoted for a shell.
fn judge(device: &str, interface: &Interface, is_loopback: bool) -> Vec<Finding> {
    let mut findings =
        vec![link(device, interface.up), mtu(device, interface.link_mtu, interface.mtu)];
    // Loopback hands trains over whole, whatever its features say.
    if !is_loopback {
        let features = [
            ("tx-checksum", "tx", interface.tx_checksum, "many kernels then refuse to send trains"),
            ("gro", "gro", interface.gro, "packets are then received one by one"),
        ];
        findings.extend(features.into_iter().filter_map(|(check, switch, on, cost)| {
            let fix = format!("sudo ethtool -K {device} {switch} on");
            Some(if on? {
                Finding::ok(check, "on")
            } else {
                Finding::warning(check, format!("off; {cost}"), fix)
            })
        }));
    }
    findings
}

fn link(device: &str, up: bool) -> Finding {
    if up {
        return Finding::ok("link", "up");
    }
    let fix = format!("sudo ip link set dev {device} up  # and check its cable");
    Finding::error("link", "down, or without a carrier", fix)
}

fn mtu(device: &str, link_mtu: usize, mtu: Option<Mtu>) -> Finding {
    let fix = format!("sudo ip link set dev {device} mtu 9000  # only if its whole network allows");
    let Some(mtu) = mtu else {
        return Finding::error("mtu", format!("{link_mtu} is too small for any packet"), fix);
    };
    let found = format!("{link_mtu}, so a packet carries {} bytes", mtu.min(BEST_MTU).bytes());
    if mtu >= BEST_MTU {
        return Finding::ok("mtu", found);
    }
    Finding::warning("mtu", format!("{found} rather than {}", BEST_MTU.bytes()), fix)
}

/// The interfaces that have an IP address, each once.
fn interfaces() -> Vec<String> {
    let is_ip =
        |addr: SockaddrStorage| addr.as_sockaddr_in().is_some() || addr.as_sockaddr_in6().is_some();
    let mut names = Vec::new();
    for entry in getifaddrs().into_iter().flatten().filter(|entry| entry.address.is_some_and(is_ip))
    {
        if !names.contains(&entry.interface_name) {
            names.push(entry.interface_name);
        }
    }
    names
}
