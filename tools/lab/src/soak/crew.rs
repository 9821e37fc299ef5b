//! The peers' processes, as the supervisor sees them.

use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;

use super::board::{self, ORDERS, Orders, Status};
use super::{HOSTS, VICTIM};
use crate::fabric::Fabric;
use crate::process::{Job, PATIENCE, Signal, wait_for};

const KEY_FILE: &str = "METAROCE_KEY_FILE";

#[derive(Debug)]
pub(super) struct Crew<'a> {
    pub fabric: &'a Fabric,
    /// One for each host, but for the victim's while it is dead.
    jobs: Vec<Job>,
    orders: Orders,
    seeds: Rng,
    key_file: Option<PathBuf>,
}

impl<'a> Crew<'a> {
    /// Starts the peers, which rest until they are told to [`work`](Self::work).
    pub(super) fn start(fabric: &'a Fabric, seeds: Rng, key_file: Option<PathBuf>) -> Result<Self> {
        let mut crew =
            Self { fabric, jobs: Vec::new(), orders: Orders::default(), seeds, key_file };
        crew.order(|orders| orders.rest = true)?;
        (0..HOSTS).try_for_each(|_| crew.start_next())?;
        Ok(crew)
    }

    fn start_next(&mut self) -> Result<()> {
        let host = self.jobs.len();
        let mut command = self.fabric.command(host, env::current_exe()?)?;
        command.args(["soak-peer", &host.to_string(), &self.seeds.u64(..).to_string()]);
        // Without a fixed threshold glibc keeps the memory of freed regions, which would hide a
        // leak in the resident size.
        command.env("MALLOC_MMAP_THRESHOLD_", "524288");
        command.env_remove(KEY_FILE).envs(self.key_file.iter().map(|path| (KEY_FILE, path)));
        self.jobs.push(Job::spawn(&format!("h{host}"), &mut command)?);
        wait_for("a peer to start", PATIENCE, || self.check().map(|()| self.status(host).is_ok()))
    }

    fn order(&mut self, change: impl FnOnce(&mut Orders)) -> Result<()> {
        change(&mut self.orders);
        board::post(ORDERS, &self.orders)
    }

    /// Fails with the complaint of a peer that has found a fault.
    fn check(&mut self) -> Result<()> {
        self.jobs.iter_mut().try_for_each(|job| job.running().map(drop))
    }

    pub(super) fn status(&self, host: usize) -> Result<Status> {
        let status = Some(board::read::<Status>(&board::status_of(host))?);
        status.filter(|status| status.process == self.jobs[host].id()).context("it has not started")
    }

    pub(super) fn wait(&mut self, span: Duration) -> Result<()> {
        let start = Instant::now();
        wait_for("time to pass", Duration::MAX, || self.check().map(|()| start.elapsed() >= span))
    }

    pub(super) fn work(&mut self) -> Result<()> {
        self.order(|orders| orders.rest = false)
    }

    /// Waits until every connection has ended or is idle, and returns each peer's status then.
    pub(super) fn rest(&mut self) -> Result<Vec<Status>> {
        self.order(|orders| orders.rest = true)?;
        let mut all = Vec::new();
        wait_for("all connections to end", 3 * PATIENCE, || {
            self.check()?;
            all = (0..HOSTS).map(|host| self.status(host)).collect::<Result<_>>()?;
            Ok(all.iter().all(|status| status.at_rest.is_some()))
        })?;
        Ok(all)
    }

    pub(super) fn stop(&mut self, host: usize, span: Duration) -> Result<()> {
        self.jobs[host].signal(Signal::SIGSTOP)?;
        self.wait(span)?;
        self.jobs[host].signal(Signal::SIGCONT)
    }

    /// Kills the victim, and starts another after `span`.
    pub(super) fn kill_victim(&mut self, span: Duration) -> Result<()> {
        self.check()?;
        self.jobs[VICTIM].signal(Signal::SIGKILL)?;
        self.jobs.truncate(VICTIM);
        self.wait(span)?;
        self.start_next()
    }

    /// Runs `absence`, and tells the peers that the victim's connections may fail meanwhile.
    pub(super) fn excused(&mut self, absence: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.order(|orders| orders.absences += 1)?;
        absence(self)?;
        self.order(|orders| orders.absences += 1)
    }
}
