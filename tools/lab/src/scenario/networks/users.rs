//! The kinds of program that a case tries. Host 0 is always the client, or rank 1.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};
use metaroce_verbs::{
    Access, BytesMut, ConnectOptions, Connection, SendWr, connect, listen, parse_planes,
};

use crate::fabric::Routed;
use crate::process::{Job, PATIENCE, sibling, tool};

/// The address of host 1 on plane 0.
pub(super) const SERVER: &str = "10.0.2.1";

#[derive(Clone, Copy, Debug)]
pub(super) enum User {
    /// `metaroce perf`, on the Rust API.
    Perf,
    Job,
    /// A verbs program that exchanges GIDs.
    Verbs,
    RdmaCm,
}

pub(super) const EVERYONE: [User; 4] = [User::Perf, User::Job, User::Verbs, User::RdmaCm];

#[derive(Debug)]
pub(super) struct Site {
    network: Routed,
    last_port: AtomicU16,
    /// The key file of the programs that it starts, if they have one.
    pub key: OnceLock<String>,
}

impl Deref for Site {
    type Target = Routed;

    fn deref(&self) -> &Routed {
        &self.network
    }
}

/// How a program ended.
#[derive(Debug)]
pub(super) struct Ending {
    pub succeeded: bool,
    pub text: String,
}

impl Ending {
    pub(super) fn of(job: Job) -> Result<Self> {
        job.outcome(2 * PATIENCE).map(|(succeeded, text)| Self { succeeded, text })
    }

    pub(super) fn succeeded(self) -> Result<Self> {
        ensure!(self.succeeded, "it failed: {}", self.text);
        Ok(self)
    }

    pub(super) fn failed(self) -> Result<Self> {
        ensure!(!self.succeeded, "it succeeded: {}", self.text);
        Ok(self)
    }

    pub(super) fn says(&self, phrases: &[&str]) -> Result<()> {
        phrases.iter().try_for_each(|phrase| {
            ensure!(self.text.contains(phrase), "no {phrase:?} in: {}", self.text);
            Ok(())
        })
    }

    pub(super) fn omits(&self, phrase: &str) -> Result<()> {
        ensure!(!self.text.contains(phrase), "{phrase:?} in: {}", self.text);
        Ok(())
    }
}

impl Site {
    pub(super) fn build(name: &str, planes: usize) -> Result<Self> {
        Ok(Self {
            network: Routed::build(name, planes)?,
            last_port: AtomicU16::new(7470),
            key: OnceLock::new(),
        })
    }

    pub(super) fn free_port(&self) -> u16 {
        self.last_port.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Starts a shell script on `host`, in which `$metaroce` is the command.
    pub(super) fn start(&self, host: usize, planes: &str, script: &str) -> Result<Job> {
        let mut command = self.hosts[host].command("sh")?;
        let script = &format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
        command.args(["-ec", script]).env("metaroce", sibling("metaroce")?);
        command.envs(self.key.get().map(|path| ("METAROCE_KEY_FILE", path)));
        Job::spawn("a program", command.env("METAROCE_PLANES", planes))
    }

    /// Runs the command on host 0.
    pub(super) fn metaroce(&self, planes: &str, args: &str) -> Result<Ending> {
        Ending::of(self.start(0, planes, &format!("exec $metaroce {args}"))?)
    }

    /// Starts `perf serve` on host 1 after the shell's `limits`, and says where it listens.
    pub(super) fn serve(&self, planes: &str, limits: &str) -> Result<(Job, String)> {
        let port = self.free_port();
        let script = format!("{limits}\nexec $metaroce perf serve --listen {SERVER}:{port}");
        let mut server = self.start(1, planes, &script)?;
        self.hosts[1].await_listener(&mut server, port)?;
        Ok((server, format!("{SERVER}:{port}")))
    }

    /// Runs both ends of `user`, each with its list of `planes`, and says how the client ended.
    pub(super) fn run(&self, user: User, planes: [&str; 2]) -> Result<Ending> {
        let port = self.free_port();
        let verbs = |name| tool(name).map(|path| format!("$metaroce run -- {}", path.display()));
        let (server, client) = match user {
            User::Perf => (
                format!("$metaroce perf serve --once --listen {SERVER}:{port}"),
                format!(
                    "$metaroce perf run {SERVER}:{port} --size 64KiB --depth 2 --duration 50ms --verify"
                ),
            ),
            User::Job => {
                let rank = |rank| {
                    format!(
                        "env RANK={rank} WORLD_SIZE=2 MASTER_ADDR={SERVER} MASTER_PORT={port} {}",
                        "$metaroce collective all-reduce --size 256KiB --iters 2 --verify"
                    )
                };
                (rank(0), rank(1))
            }
            User::Verbs => {
                let program = format!(
                    "{} -g 0 -p {port} -m 4096 -s 65536 -n 4 -c",
                    verbs("ibv_rc_pingpong")?
                );
                (program.clone(), format!("{program} {SERVER}"))
            }
            User::RdmaCm => {
                let program = format!("{} -a {SERVER} -p {port} -S 60000 -C 2 -V", verbs("rping")?);
                (format!("{program} -s"), format!("{program} -c"))
            }
        };
        let mut server = self.start(1, planes[1], &format!("exec {server}"))?;
        self.hosts[1].await_listener(&mut server, port)?;
        Ending::of(self.start(0, planes[0], &format!("exec {client}"))?)
    }

    /// Runs each of `users` in turn, and has `judge` look at how it ended.
    pub(super) fn each(
        &self,
        users: &[User],
        planes: [&str; 2],
        judge: impl Fn(User, Ending) -> Result<()>,
    ) -> Result<()> {
        users.iter().try_for_each(|&user| {
            self.run(user, planes)
                .and_then(|it| judge(user, it))
                .with_context(|| format!("{user:?}"))
        })
    }

    /// Both ends of a connection within this process.
    pub(super) fn connect(&self, planes: [&str; 2]) -> Result<[Connection; 2]> {
        let options = |host: usize| {
            anyhow::Ok(ConnectOptions::new().planes(parse_planes(planes[host])?).timeout(PATIENCE))
        };
        let listener = self.hosts[1].enter(|| Ok(listen(format!("{SERVER}:0"), &options(1)?)?))?;
        let addr = listener.local_addr();
        let host = self.hosts[1].clone();
        // If the client fails, this waits until the lab ends.
        let server = std::thread::spawn(move || host.enter(|| Ok(listener.accept()?)));
        let client = self.hosts[0].enter(|| Ok(connect(addr, &options(0)?)?))?;
        Ok([client, server.join().expect("accepting does not panic")?])
    }

    /// Writes some trains from the end on `host` to the other.
    pub(super) fn write(&self, ends: &[Connection; 2], host: usize) -> Result<()> {
        const LEN: usize = 512 << 10;
        let region = ends[1 - host].pd.reg_mr(BytesMut::zeroed(LEN), Access::all())?;
        // Whoever sends may open source sockets.
        self.hosts[host].enter(|| {
            ends[host].qp.post_send(SendWr::write(0, vec![7; LEN], region.remote()))?;
            ends[host].cq.wait_timeout(PATIENCE).context("the write hangs")?.ok()?;
            Ok(())
        })
    }
}

/// Whether the lab runs with a key, under which a path that works one way looks like a dead one.
pub(super) fn has_key() -> bool {
    std::env::var_os("METAROCE_KEY_FILE").is_some_and(|path| !path.is_empty())
}
