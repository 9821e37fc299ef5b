//! The paths to a `perf serve`, as a connection's set-up finds them.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use metaroce_verbs::{
    ConnectOptions, Context, DeviceConfig, Error, Mtu, PathReport, Plane, connect,
};
use serde::Serialize;

use super::finding::Finding;
use super::routing;
use crate::perf::PATHS_ONLY;
use crate::table::Table;
use crate::units::micros;

const SECOND_LOOK: Duration = Duration::from_millis(700);
const CHECK: &str = "path";
const FIREWALL: &str = "allow UDP to ports 2766-2893, from any port";

/// One plane of ours and its partner.
#[derive(Debug, Serialize)]
pub(super) struct Path {
    plane: u8,
    from: IpAddr,
    peer_plane: u8,
    to: SocketAddr,
    outbound: bool,
    inbound: bool,
    mtu: Option<usize>,
    rtt_us: Option<f64>,
    nat: bool,
    pinned: bool,
}

/// Connects to `server` from `planes`, or else from the address that leads to it.
pub(super) fn examine(server: &str, planes: Vec<Plane>, findings: &mut Vec<Finding>) -> Vec<Path> {
    let options = ConnectOptions::new().device(DeviceConfig::new(planes)).private_data(PATHS_ONLY);
    let connected = connect(server, &options).and_then(|first| {
        if first.peer.paths.iter().all(|path| path.mtu.is_some()) {
            return Ok(first);
        }
        // Set-up waits only briefly for a silent plane, but both sides go on probing it. So a
        // second connection, a little later, shows whether it was merely slow.
        thread::sleep(SECOND_LOOK);
        connect(server, &options.clone().context(first.context()))
    });
    match connected {
        Ok(connection) => {
            let (context, reports) = (connection.context(), &connection.peer.paths);
            let plane =
                |report: &PathReport| &context.config().planes[usize::from(report.pair.local)];
            let paths = reports.iter().map(|report| Path::new(plane(report).addr, report));
            let paths = Vec::from_iter(paths);
            for (path, report) in paths.iter().zip(reports) {
                findings.push(judge(path, report, context));
                findings.extend(routing::detour(plane(report), path.to.ip()));
            }
            findings.extend(left_out(context, &paths, &connection.peer.endpoint.planes));
            paths
        }
        Err(error) => {
            findings.push(Finding::from_error(CHECK, &error, "start `metaroce perf serve` there"));
            let Error::NoPath(why) = error else { return Vec::new() };
            why.local.iter().zip(&why.paths).map(|(from, it)| Path::new(from.ip(), it)).collect()
        }
    }
}

impl Path {
    fn new(from: IpAddr, report: &PathReport) -> Self {
        let &PathReport { pair, outbound, inbound, nat, pinned, .. } = report;
        let (mtu, rtt_us) = (report.mtu.map(Mtu::bytes), report.rtt.map(micros));
        let (plane, peer_plane, to) = (pair.local, pair.remote, pair.addr);
        Self { plane, from, peer_plane, to, outbound, inbound, mtu, rtt_us, nat, pinned }
    }
}

fn judge(path: &Path, report: &PathReport, context: &Context) -> Finding {
    let about = |what: &str| format!("{} to {}: {what}", path.from, path.to);
    let routed = context.path_mtu(&[report.pair]).ok();
    let plane = &context.config().planes[usize::from(path.plane)];
    let linked = context.config().link_mtu(plane).min(Some(Mtu::Mtu4096));
    match (path.outbound, path.inbound) {
        (false, false) if routed.is_none() => {
            Finding::error(CHECK, about("no route"), "add one, and bring the link up")
        }
        (false, false) => Finding::error(
            CHECK,
            about(match context.config().keys {
                Some(_) => "no UDP gets through both ways, as a key needs",
                None => "no UDP gets through either way",
            }),
            format!("check the link, and {FIREWALL}"),
        ),
        (false, true) => Finding::error(
            CHECK,
            about("UDP does not get there"),
            format!("{FIREWALL}, at the peer and on the way"),
        ),
        (true, false) => Finding::error(
            CHECK,
            about("UDP does not come back"),
            format!("{FIREWALL}, here and on the way"),
        ),
        _ if path.mtu.is_none() => Finding::error(
            CHECK,
            about("only short packets pass"),
            "look for heavy loss, or a hop with a small MTU",
        ),
        _ if report.mtu < linked => Finding::warning(
            CHECK,
            about("a hop or the peer has a smaller MTU than this interface"),
            "raise it there; `tracepath` finds the hop",
        ),
        _ if path.nat => Finding::warning(
            CHECK,
            about("through NAT, so on one source port"),
            "give the container the host's network, as with `--network host`",
        ),
        _ if path.pinned => Finding::warning(
            CHECK,
            about("only replies get through, so on one source port"),
            format!("{FIREWALL}, on both hosts"),
        ),
        _ => Finding::ok(CHECK, about("works")),
    }
}

/// The planes of ours that have no partner among `theirs`.
fn left_out(context: &Context, paths: &[Path], theirs: &[IpAddr]) -> Vec<Finding> {
    let planes = context.config().planes.iter();
    let unused = planes.filter(|plane| paths.iter().all(|path| path.from != plane.addr));
    let finding = |plane: &Plane| match theirs.contains(&plane.addr) {
        true => Finding::warning(
            CHECK,
            format!("{plane} is left out, since both hosts have it"),
            "take it off both lists",
        ),
        false => Finding::warning(
            CHECK,
            format!("{plane} has no partner among the peer's planes"),
            "give the peer a matching one with --planes",
        ),
    };
    unused.map(finding).collect()
}

pub(super) fn matrix(paths: &[Path]) -> Table {
    let titles = ["PLANE", "FROM", "PEER'S", "TO", "OUT", "BACK", "MTU", "RTT us", "NAT"];
    let (mut table, word) = (Table::titled(&titles), |yes| if yes { "yes" } else { "no" });
    for path in paths {
        let mtu = path.mtu.map_or("-".into(), |mtu| mtu.to_string());
        let rtt = path.rtt_us.map_or("-".into(), |rtt| format!("{rtt:.1}"));
        let [out, back, nat] = [path.outbound, path.inbound, path.nat].map(word);
        table.row(&[
            &path.plane,
            &path.from,
            &path.peer_plane,
            &path.to,
            &out,
            &back,
            &mtu,
            &rtt,
            &nat,
        ]);
    }
    table
}
