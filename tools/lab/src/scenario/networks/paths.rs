//! Networks on which a connection must work.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use metaroce_verbs::{Connection, Mtu};

use super::users::{EVERYONE, Ending, SERVER, Site, User, has_key};
use crate::process::{PATIENCE, wait_for};
use crate::sandbox::SCRATCH;

fn everyone_works(site: &Site, planes: [&str; 2]) -> Result<()> {
    site.each(&EVERYONE, planes, |_, ending| ending.succeeded().map(drop))
}

fn uses_every_pair(end: &Connection) -> bool {
    end.qp.stats().pairs.iter().all(|pair| pair.bytes_sent > 0)
}

pub(super) fn narrow_hop(site: &Site, with_icmp: bool) -> Result<()> {
    let routes = (0..2)
        .map(|host| format!("route replace 10.0.{}.0/24 dev h{host} mtu lock 1500\n", host + 1));
    site.routers[0].ip(&String::from_iter(routes))?;
    if !with_icmp {
        site.filter(0, "output", "ip protocol icmp drop")?;
    }
    // The kernel remembers the MTU that ICMP reports. It is made to forget that after each program,
    // so that the next must find the narrow hop for itself.
    let forget = || site.hosts.iter().try_for_each(|host| host.ip("route flush cache").map(drop));
    site.each(&EVERYONE, ["p0"; 2], |_, ending| ending.succeeded().and(forget()))?;
    let (_server, addr) = site.serve("p0", "")?;
    site.metaroce("p0", &format!("ping {SERVER} -c 1 --timeout 20s"))?
        .succeeded()?
        .says(&["1024 (4096 is lost)"])?;
    site.metaroce("p0", &format!("doctor --peer {addr}"))?.says(&[" 1024 ", "a smaller MTU"])?;
    let mtus = site.connect(["p0"; 2])?.map(|end| end.peer.mtu);
    ensure!(mtus == [Mtu::Mtu1024; 2], "the MTUs are {mtus:?}");
    Ok(())
}

/// With `source_routing`, any plane has a route to any address, and only its partner's leads there.
pub(super) fn opposite_order(site: &Site, source_routing: bool) -> Result<()> {
    for (host, plane) in [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|_| source_routing) {
        let (subnet, table) = (format!("10.{plane}.{}", host + 1), 10 + plane);
        site.hosts[host].ip(&format!(
            "route add default via {subnet}.254 table {table}\nrule add from {subnet}.1 table {table}"
        ))?;
    }
    let planes = ["p0,p1", "p1,p0"];
    site.each(&EVERYONE, planes, |_, ending| ending.succeeded()?.omits("leaves by"))?;
    let ends = site.connect(planes)?;
    wait_for("both planes to be used", PATIENCE, || {
        site.write(&ends, 0).map(|()| uses_every_pair(&ends[0]))
    })?;
    let pairs = ends[0].qp.stats().pairs;
    ensure!(pairs.iter().all(|it| it.pair.local != it.pair.remote), "the pairs are {pairs:?}");
    Ok(())
}

pub(super) fn common_bridge(site: &Site) -> Result<()> {
    for host in &site.hosts {
        host.ip("link add docker0 up type bridge
            link add container up type veth peer name port
            link set port up master docker0
            addr add 172.17.0.1/16 dev docker0")?;
    }
    site.each(&EVERYONE, ["p0,docker0"; 2], |_, ending| {
        ending.succeeded()?.says(&["172.17.0.1 is left out"])
    })?;
    site.each(&[User::Perf, User::Job], ["docker0,p0"; 2], |_, ending| {
        ending.succeeded().map(drop)
    })?;
    site.metaroce("", "doctor")?.says(&["METAROCE_PLANES=p0\n"])
}

fn put_behind_nat(site: &Site) -> Result<()> {
    site.filter(0, "postrouting", "oifname h1 masquerade random")?;
    site.filter(0, "forward", "iifname h1 ct state new drop")
}

pub(super) fn behind_nat_with_a_key(site: &Site) -> Result<()> {
    let key = format!("{SCRATCH}/nat.key");
    site.metaroce("", &format!("keygen {key}"))?.succeeded()?;
    site.key.get_or_init(|| key);
    put_behind_nat(site).and_then(|()| everyone_works(site, ["p0"; 2]))
}

pub(super) fn behind_nat(site: &Site) -> Result<()> {
    const MAPPINGS_LAST: u64 = 3;
    put_behind_nat(site)?;
    let seconds = MAPPINGS_LAST.to_string();
    let timeouts =
        ["netfilter/nf_conntrack_udp_timeout", "netfilter/nf_conntrack_udp_timeout_stream"];
    site.routers[0].sysctl(&timeouts.map(|key| (key, &seconds[..])))?;
    let ends = site.connect(["p0"; 2])?;
    ensure!(ends.iter().all(|end| end.peer.paths[0].nat), "set-up saw no NAT");
    everyone_works(site, ["p0"; 2])?;
    let (_server, addr) = site.serve("p0", "")?;
    site.metaroce("", &format!("doctor --peer {addr}"))?.succeeded()?.says(&["through NAT"])?;
    sleep(Duration::from_secs(MAPPINGS_LAST));
    site.write(&ends, 1).and(site.write(&ends, 0))
}

/// Host 1 is as a container whose ports are published at its router's address.
pub(super) fn published_ports(site: &Site) -> Result<()> {
    site.routers[0].nft(&format!(
        "table ip docker {{
            chain published {{ type nat hook prerouting priority -100; ip daddr 10.0.1.254 th dport {{ 2766, 7471 }} dnat to {SERVER}; }}
            chain outward {{ type nat hook postrouting priority 100; oifname h0 masquerade; }}
        }}"
    ))?;
    site.hosts[0].ip("route del 10.0.0.0/16")?;
    let _server = site.serve("", "")?;
    site.metaroce("", "perf run 10.0.1.254:7471 --op read --size 64KiB --duration 50ms --verify")?
        .succeeded()
        .map(drop)
}

pub(super) fn stateful_firewall(site: &Site) -> Result<()> {
    site.filter(0, "forward", "iifname h1 ct state new drop")?;
    everyone_works(site, ["p0"; 2])
}

/// As under gVisor, where asking for a route's MTU fails. So does every other socket option here.
pub(super) fn without_route_mtus(site: &Site) -> Result<()> {
    let crippled =
        "strace -f -o /dev/null -e trace=getsockopt -e inject=getsockopt:error=EOPNOTSUPP";
    let ping = format!("exec {crippled} $metaroce ping {SERVER} -c 1 --timeout 20s --json");
    let _server = site.serve("p0", "")?;
    Ending::of(site.start(0, "p0", &ping)?)?.succeeded()?.says(&["\"mtu\":4096"])
}

pub(super) fn late_plane(site: &Site) -> Result<()> {
    let planes = ["p0,p1"; 2];
    site.filter(1, "forward", "iifname h0 drop")?;
    site.each(&EVERYONE, planes, |_, ending| ending.succeeded()?.says(&["(p1) does not reach"]))?;
    let (_server, addr) = site.serve(planes[1], "")?;
    let doctor = site.metaroce(planes[0], &format!("doctor --peer {addr}"))?;
    doctor.failed()?.says(&match has_key() {
        true => ["yes  yes   4096", "no   no    -", "no UDP gets through both ways"],
        false => ["yes  yes   4096", "no   yes   -", "UDP does not get there"],
    })?;
    let ends = site.connect(planes)?;
    site.write(&ends, 0)?;
    ensure!(!uses_every_pair(&ends[0]), "data went to an address that had not answered");
    site.routers[1].nft("flush ruleset")?;
    wait_for("the plane to join", PATIENCE, || {
        sleep(Duration::from_millis(200));
        site.write(&ends, 0).map(|()| uses_every_pair(&ends[0]))
    })
}
