//! Two hosts as a distribution sets them up: a network namespace each, joined by a veth pair. Both
//! are in a user namespace of their own, so that this needs no root.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};

use super::Partner;

/// The most that such a host grants a socket. A namespace cannot lower that, so we ask for no more.
pub(super) const SOCKET_BUFFER: usize = 208 << 10;

/// Moves this process, which must have one thread, to its host. Returns its address there.
pub(super) fn enter(partner: &mut Partner, link_mtu: u16) -> Result<Ipv4Addr> {
    if partner.we_lead {
        let (user, group) = (geteuid(), getegid());
        unshare(CloneFlags::CLONE_NEWUSER).context("user namespaces are not allowed")?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    let theirs = partner.swap(process::id())?;
    if !partner.we_lead {
        setns(File::open(format!("/proc/{theirs}/ns/user"))?, CloneFlags::CLONE_NEWUSER)?;
    }
    unshare(CloneFlags::CLONE_NEWNET)?;
    partner.barrier()?;
    if partner.we_lead {
        ip(&format!("link add eth0 type veth peer name eth0 netns {theirs}"))?;
    }
    partner.barrier()?;
    let addr = Ipv4Addr::new(10, 0, 0, 1 + u8::from(partner.we_lead));
    ip(&format!("address add {addr}/24 dev eth0"))?;
    ip(&format!("link set eth0 mtu {link_mtu} up"))?;
    partner.barrier()?;
    Ok(addr)
}

fn ip(words: &str) -> Result<()> {
    let status = Command::new("ip").args(words.split(' ')).status().context("cannot start ip")?;
    ensure!(status.success(), "`ip {words}` has failed");
    Ok(())
}
