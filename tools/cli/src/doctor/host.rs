//! What holds for all planes: the kernel's offloads, its limits, and our own files.

use std::net::Ipv4Addr;
use std::path::Path;

use metaroce_verbs::{Offloads, Plane, Profiles};
use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;
use socket2::{Domain, Socket, Type};

use super::finding::Finding;
use super::trial;
use crate::library;
use crate::units::size;

/// What a device asks for on each source socket.
const SEND_BUFFER: usize = 1 << 20;
/// A device opens up to 256 source sockets, and the program needs some files of its own.
const OPEN_FILES: u64 = 512;

/// What was measured; nothing where the system would not say.
#[derive(Debug, Serialize)]
pub(super) struct Host {
    gso: Option<bool>,
    gro: Option<bool>,
    receive_buffer: Option<usize>,
    send_buffer: Option<usize>,
    open_files: Option<u64>,
}

/// Looks at the host, for devices that will ask for `receive_buffer`.
pub(super) fn examine(receive_buffer: usize, findings: &mut Vec<Finding>) -> Host {
    let offloads = loopback_trial(findings);
    let host = Host {
        gso: offloads.map(|offloads| offloads.gso),
        gro: offloads.map(|offloads| offloads.gro),
        receive_buffer: granted(
            receive_buffer,
            Socket::set_recv_buffer_size,
            Socket::recv_buffer_size,
        ),
        send_buffer: granted(SEND_BUFFER, Socket::set_send_buffer_size, Socket::send_buffer_size),
        open_files: getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft),
    };
    findings.extend(host.gso.map(|on| offload("gso", on, "sends", "4.18")));
    findings.extend(host.gro.map(|on| offload("gro", on, "receives", "5.0")));
    findings.push(buffer("receive-buffer", "rmem_max", receive_buffer, host.receive_buffer));
    findings.push(buffer("send-buffer", "wmem_max", SEND_BUFFER, host.send_buffer));
    findings.extend(host.open_files.map(open_files));
    host
}

fn loopback_trial(findings: &mut Vec<Finding>) -> Option<Offloads> {
    const FIX: &str = "sudo ip link set dev lo up";
    let plane = Plane::from_addr(Ipv4Addr::LOCALHOST.into());
    let (finding, offloads) = match plane {
        Ok(plane) if plane.query_interface().map_or(true, |lo| lo.up) => trial::run(&plane),
        _ => (Finding::warning("transfer", "not tried, since loopback is down", FIX), None),
    };
    findings.push(finding);
    offloads
}

/// How much of the `wanted` buffer a socket gets.
fn granted(
    wanted: usize,
    set: fn(&Socket, usize) -> std::io::Result<()>,
    get: fn(&Socket) -> std::io::Result<usize>,
) -> Option<usize> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    set(&socket, wanted).ok()?;
    // The kernel doubles the size, for its own bookkeeping.
    get(&socket).ok().map(|doubled| doubled / 2)
}

fn offload(check: &'static str, on: bool, verb: &str, since: &str) -> Finding {
    if on {
        return Finding::ok(check, format!("the kernel {verb} a train of packets as one"));
    }
    Finding::warning(
        check,
        format!("the kernel {verb} packets one by one, which takes several times the CPU"),
        format!("use Linux {since} or later, outside any sandbox that refuses UDP socket options"),
    )
}

fn buffer(check: &'static str, sysctl: &str, wanted: usize, granted: Option<usize>) -> Finding {
    let asked = size(wanted as u64);
    match granted {
        Some(granted) if granted >= wanted => Finding::ok(check, format!("{asked}, as asked")),
        Some(granted) => Finding::warning(
            check,
            format!("{} of the {asked} asked for, which can slow long paths", size(granted as u64)),
            format!("sudo sysctl -w net.core.{sysctl}={wanted}  # on the host, not in a container"),
        ),
        None => Finding::warning(
            check,
            "the system refuses to set it",
            "run outside the sandbox, or let it set socket options",
        ),
    }
}

fn open_files(limit: u64) -> Finding {
    if limit >= OPEN_FILES {
        return Finding::ok("open-files", format!("a process may have {limit}"));
    }
    let found = format!("a process may have only {limit}, so flows will share source ports");
    Finding::warning("open-files", found, "ulimit -n 1024")
}

pub(super) fn profiles(path: &Path) -> Finding {
    match Profiles::load(path) {
        Ok(_) => Finding::ok("profiles", format!("{} is valid", path.display())),
        Err(error) => Finding::error("profiles", error, "correct the file, or name none"),
    }
}

pub(super) fn verbs_library(named: Option<&Path>) -> Finding {
    const CHECK: &str = "verbs-library";
    match (library::find(named), named) {
        (Ok(path), _) => Finding::ok(CHECK, path.display()),
        (Err(_), Some(path)) => {
            let found = format!("{} does not exist", path.display());
            Finding::warning(CHECK, found, "unset METAROCE_LIBRARY")
        }
        (Err(_), None) => {
            Finding::warning(CHECK, "missing; only `metaroce run` needs it", library::recipe())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Status;

    #[test]
    fn a_kernel_without_an_offload_gets_the_version_that_has_it() {
        let finding = offload("gso", false, "sends", "4.18");
        assert_eq!(finding.status, Status::Warning);
        assert!(finding.fix.unwrap().contains("Linux 4.18"));
    }
}
