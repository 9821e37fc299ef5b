//! Faults for which the error message must name the real cause.

use anyhow::{Context, Result, ensure};
use metaroce_verbs::WcStatus;
use serde_json::Value;

use super::users::{EVERYONE, Ending, Site, User, has_key};
use crate::process::{PATIENCE, wait_for};

/// `blocked` says, for each host, whether the UDP that it sends is dropped.
pub(super) fn filtered(site: &Site, blocked: [bool; 2]) -> Result<()> {
    for host in (0..2).filter(|&host| blocked[host]) {
        site.filter(0, "forward", &format!("iifname h{host} ip protocol udp drop"))?;
    }
    let direction = match blocked {
        _ if has_key() => "both ways",
        [true, false] => "from 10.0.1.1 to 10.0.2.1:",
        [false, true] => "from 10.0.2.1 to 10.0.1.1:",
        _ => "in either direction",
    };
    // These runs only wait for a timeout, so they run side by side.
    std::thread::scope(|scope| {
        let judge = |user, ending: Ending| match user {
            User::Perf => ending.failed()?.says(&["no UDP", direction, "2766-2893", "firewall"]),
            _ => ending.failed()?.says(&["no UDP", "10.0.2.1:", "2766", "firewall"]),
        };
        let users = EVERYONE.map(|user| scope.spawn(move || site.each(&[user], ["p0"; 2], judge)));
        users.into_iter().try_for_each(|user| user.join().expect("a user does not panic"))
    })
}

/// Plane 0 is for management, and the others do not lead there.
pub(super) fn forgotten_planes(site: &Site) -> Result<()> {
    site.hosts.iter().try_for_each(|host| host.sysctl(&[("ipv4/conf/all/rp_filter", "1")]))?;
    for (planes, forgetful) in
        [(["", "p1,p2"], "10.0.1.1 is only"), (["p1,p2", ""], "10.0.2.1 is only")]
    {
        site.run(User::Perf, planes)?.failed()?.says(&[forgetful, "--planes"])?;
    }
    site.run(User::Job, ["", "p1,p2"])?.failed()?.says(&["--planes"])
}

pub(super) fn starved_server(site: &Site) -> Result<()> {
    let run = |addr: &str, options| {
        site.metaroce("p0", &format!("perf run {addr} --duration 10ms {options}"))
    };
    let (_server, addr) = site.serve("p0", "ulimit -v 400000")?;
    run(&addr, "--size 256MiB --verify")?
        .failed()?
        .says(&["memory, which the server's system refuses"])?;
    run(&addr, "--size 4KiB")?.succeeded()?;

    // With no descriptor left it cannot accept, and with one it cannot look a route up.
    let (server, addr) = site.serve("p0", "")?;
    for spare in [0, 1] {
        let limit = std::fs::read_dir(format!("/proc/{}/fd", server.id()))?.count() + spare;
        let script = format!("prlimit --pid {} --nofile={limit}:", server.id());
        Ending::of(site.start(1, "", &script)?)?.succeeded()?;
        run(&addr, "")?.failed()?.says(&["rejected", "ulimit -n"])?;
    }
    Ok(())
}

pub(super) fn lowered_mtu(site: &Site) -> Result<()> {
    let ends = site.connect(["p0"; 2])?;
    // A few bytes too little for a write's headers, so that with a key it is the seal that does not fit.
    let sealing = ends[0].cq.context().config().packet_overhead();
    let narrow = ends[0].qp.stats().mtu.bytes() + sealing + 76;
    site.hosts[0].ip(&format!("link set p0 mtu {narrow}"))?;
    let failure = site.write(&ends, 0).err().context("the write succeeded")?;
    ensure!(failure.downcast_ref() == Some(&WcStatus::LocMtuErr), "it failed with: {failure}");
    site.write(&site.connect(["p0"; 2])?, 0)
}

pub(super) fn ends_of_a_peer(site: &Site) -> Result<()> {
    let [client, server] = site.connect(["p0"; 2])?;
    site.hosts[1].enter(move || {
        drop(server);
        Ok(())
    })?;
    let status = client.cq.wait_timeout(PATIENCE).context("the close went unnoticed")?.status;
    ensure!(client.qp.stats().peer_closed, "a close ended in: {status}");

    // The new server has the old one's UDP port, and none of its queue pairs.
    let (server, addr) = site.serve("p0", "")?;
    let run = format!("exec $metaroce perf run {addr} --mode lat --size 8 --duration 10min");
    let packets = || {
        let links: Value =
            serde_json::from_str(&Ending::of(site.start(1, "", "ip -j -s link show p0")?)?.text)?;
        links[0]["stats64"]["rx"]["packets"].as_u64().context("`ip` gave no count")
    };
    let (before, client) = (packets()?, site.start(0, "p0", &run)?);
    wait_for("the run to start", PATIENCE, || Ok(packets()? > before + 200))?;
    drop(server);
    let _successor = site.serve("p0", "")?;
    // Waiting for it to become ready would end in another sentence, after ten seconds.
    let ending = Ending::of(client)?.failed()?;
    ending.says(&["the peer is gone"]).or_else(|_| ending.says(&["is closed or in error"]))
}
