//! What `doctor` and set-up say about routing, and the ways to name a plane.

use anyhow::{Context, Result, ensure};
use metaroce_verbs::parse_planes;
use serde_json::Value;

use super::users::{EVERYONE, Ending, Site};
use crate::process::{Job, PATIENCE, sibling, wait_for};

/// What `doctor` on host 0 advises for `check`, if it warns of that.
fn advice(site: &Site, planes: &str, check: &str) -> Result<Option<String>> {
    let report: Value =
        serde_json::from_str(&site.metaroce(planes, "doctor --json")?.succeeded()?.text)?;
    let findings = report["findings"].as_array().context("no findings")?;
    let mut fixes =
        findings.iter().filter(|it| it["check"] == check).filter_map(|it| it["fix"].as_str());
    Ok(fixes.next().map(str::to_owned))
}

/// Follows that advice, with `gateway` for the router that it asks for.
fn apply_fix(site: &Site, planes: &str, check: &str, gateway: &str) -> Result<()> {
    let fix = advice(site, planes, check)?.with_context(|| format!("no warning of {check}"))?;
    let script = fix.replace("sudo ", "").replace("GATEWAY", gateway);
    Ending::of(site.start(0, "", &script)?)?.succeeded()?;
    let left = advice(site, planes, check)?;
    ensure!(left.is_none(), "after the fix, it still advises {left:?}");
    Ok(())
}

pub(super) fn default_route(site: &Site) -> Result<()> {
    // Router 0 reaches everything, so plane 1 works through it.
    site.hosts[0].ip("route del 10.1.0.0/16\nroute add default via 10.0.1.254")?;
    site.routers[0].ip("route add 10.1.2.1 via 10.0.2.1")?;
    let planes = ["p0,p1"; 2];
    site.each(&EVERYONE, planes, |_, ending| ending.succeeded()?.says(&["(p1) leaves by p0"]))?;
    apply_fix(site, planes[0], "route", "10.1.1.254")?;
    site.each(&EVERYONE[..1], planes, |_, ending| ending.succeeded()?.omits("leaves by"))
}

pub(super) fn one_subnet(site: &Site) -> Result<()> {
    site.hosts[0].ip("addr flush dev p1\naddr add 10.0.1.2/24 dev p1")?;
    apply_fix(site, "p1,p0", "subnet", "")?;
    // A neighbour of plane 0 must not learn its link as the way to plane 1.
    let learns = |addr: &str| {
        site.routers[0]
            .enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(&[], (addr, 9))?))?;
        anyhow::Ok(site.routers[0].ip(&format!("neigh show {addr}"))?.contains("lladdr"))
    };
    learns("10.0.1.2")?;
    wait_for("ARP", PATIENCE, || learns("10.0.1.1"))?;
    ensure!(!learns("10.0.1.2")?, "plane 0 answers ARP for plane 1");
    Ok(())
}

pub(super) fn names(site: &Site) -> Result<()> {
    const LONG_NAME: &str = "enp0s31f6np0v12345";
    site.hosts[0].ip(&format!(
        "link property add dev p1 altname {LONG_NAME}
        link add docker0 type bridge
        addr add 172.17.0.1/16 dev docker0
        addr add fe80::1/64 dev p0 nodad
        addr add fe80::1/64 dev p1 nodad"
    ))?;
    let both = "10.0.1.1,10.1.1.1";
    for (list, expected) in [
        ("p*", both),
        ("10.0.0.0/8", both),
        ("^docker0", both),
        ("^docker,p0", "10.1.1.1"),
        (&format!("{LONG_NAME},fe80::1%{LONG_NAME}"), "10.1.1.1,fe80::1%p1"),
    ] {
        let planes = site.hosts[0].enter(|| Ok(parse_planes(list)?))?;
        let found = Vec::from_iter(planes.iter().map(ToString::to_string)).join(",");
        ensure!(found == expected, "{list} gives {found}");
    }
    site.routers[1].ip("addr add fe80::2/64 dev h0 nodad")?;
    let mut serve = site.routers[1].command(sibling("metaroce")?)?;
    serve.args(["perf", "serve", "--listen", "[fe80::2%h0]:7471"]).env_remove("METAROCE_PLANES");
    let mut server = Job::spawn("the server", &mut serve)?;
    site.routers[1].await_listener(&mut server, 7471)?;
    for args in [
        "ping -c 1 --timeout 20s fe80::2%p1",
        "perf run [fe80::2%p1]:7471 --size 8 --duration 10ms",
    ] {
        site.metaroce("", args)?.succeeded()?;
    }
    Ok(())
}
