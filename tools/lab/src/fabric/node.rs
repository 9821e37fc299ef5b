//! One network namespace: a host or a switch.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use metaroce_toolkit::process::Protocol;
use nix::sched::{CloneFlags, setns};

use crate::process::{Job, PATIENCE, tool, wait_for};
use crate::sandbox::SCRATCH;

/// A named network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node(pub(super) String);

impl Node {
    /// Runs `work` on a thread in this namespace. The sockets that it opens stay there.
    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            let namespace = File::open(format!("/run/netns/{}", self.0))?;
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|e| panic::resume_unwind(e))
    }

    /// A command that runs `program` in this namespace.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(tool("ip")?);
        command.args(["netns", "exec", &self.0]).arg(program);
        // Process numbers repeat from lab to lab, so files named after them must stay inside.
        command.env("TMPDIR", SCRATCH).env("XDG_RUNTIME_DIR", SCRATCH);
        Ok(command)
    }

    /// Waits until a TCP or UDP socket listens on `port` here, or `server` has ended. It fails with
    /// the server's complaint if that has failed.
    pub(crate) fn await_listener(&self, server: &mut Job, port: u16) -> Result<()> {
        let listens = || Ok(Protocol::Tcp.listens_on(port)? || Protocol::Udp.listens_on(port)?);
        wait_for(
            "the server to listen",
            PATIENCE,
            || Ok(self.enter(listens)? || !server.running()?),
        )
    }

    /// Runs one `ip` command for each line.
    pub(crate) fn ip(&self, lines: &str) -> Result<String> {
        self.enter(|| feed("ip", &["-batch", "-"], lines))
    }

    /// Runs one `tc` command for each line.
    pub(super) fn tc(&self, lines: &str) -> Result<String> {
        self.enter(|| feed("tc", &["-batch", "-"], lines))
    }

    /// Applies an nftables script, all at once.
    pub(crate) fn nft(&self, script: &str) -> Result<String> {
        self.enter(|| feed("nft", &["-f", "-"], script))
    }

    /// Sets values under `/proc/sys/net`.
    pub(crate) fn sysctl(&self, settings: &[(&str, &str)]) -> Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(key, value)| {
                fs::write(format!("/proc/sys/net/{key}"), value)
                    .with_context(|| format!("cannot set net/{key} on {}", self.0))
            })
        })
    }
}

/// Runs a tool to its end on `input`, and returns what it printed.
pub(super) fn feed(name: &str, args: &[&str], input: &str) -> Result<String> {
    let mut child = Command::new(tool(name)?)
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut stdin = child.stdin.take().context("no pipe")?;
    let output = thread::scope(|scope| {
        // A tool that stops reading has failed, and says why itself.
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.lines().take(2).collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "`{name}` could not set up the fabric: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}
