//! How a scenario is run: its seeds, its threads, and who hears of its progress.

use std::fmt;
use std::num::NonZero;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use metaroce::profile::{Profile, Profiles};

use crate::Error;
use crate::graph::Graph;
use crate::net::Switching;
use crate::nic::{Capture, Nics};
use crate::world::World;

/// The profiles of connections within a site, and between sites.
pub(crate) const NEAR: &str = "hardware";
pub(crate) const FAR: &str = "hardware-long-distance";

/// The steps in which one simulation reports its progress.
const STEPS: u32 = 200;

/// The options of a run.
pub struct Run<'a> {
    seed: u64,
    /// Whether to run the version for tests, which takes a second or so.
    pub(crate) small: bool,
    progress: &'a (dyn Fn(f64) + Sync),
    profiles: Profiles,
    capture: Option<Arc<Capture>>,
    /// Whether a simulation has taken the capture.
    capturing: AtomicBool,
}

impl<'a> Run<'a> {
    /// A run whose seeds count up from `seed`.
    pub fn new(seed: u64) -> Self {
        let (profiles, capturing) = (Profiles::default(), AtomicBool::new(false));
        Self { seed, small: false, progress: &|_| {}, profiles, capture: None, capturing }
    }

    /// Uses `profiles` in place of the built-in ones.
    #[must_use]
    pub fn with_profiles(self, profiles: Profiles) -> Self {
        Self { profiles, ..self }
    }

    /// Writes the first Meta-RoCE `packets` of the first simulation to a new pcap file.
    pub fn with_capture(self, path: &Path, packets: u64) -> Result<Self, Error> {
        Ok(Self { capture: Some(Arc::new(Capture::create(path, packets)?)), ..self })
    }

    pub(crate) fn profile(&self, name: &str) -> Result<&Arc<Profile>, Error> {
        self.profiles.require(name).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Hosts that run Meta-RoCE with the profile for one site.
    pub(crate) fn world(
        &self,
        graph: &Graph,
        switching: Switching,
        seed: u64,
    ) -> Result<World<Nics>, Error> {
        let mut nics = Nics::new(graph, Profile::clone(self.profile(NEAR)?), seed)?;
        nics.capture = self.capture.clone().filter(|_| !self.capturing.swap(true, Relaxed));
        World::new(graph, switching, nics, seed)
    }

    /// Completes the capture, if there is one.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        self.capture.as_deref().map_or(Ok(()), Capture::flush)
    }

    /// Tells `progress` now and then what share of the work is done, from any thread.
    #[must_use]
    pub fn with_progress(self, progress: &'a (dyn Fn(f64) + Sync)) -> Self {
        Self { progress, ..self }
    }

    #[cfg(test)]
    pub(crate) fn small(seed: u64) -> Self {
        Self { small: true, ..Self::new(seed) }
    }

    /// The first `count` seeds, or one in a small run.
    pub(crate) fn seeds(&self, count: u64) -> Vec<u64> {
        (0..if self.small { 1 } else { count }).map(|n| self.seed.wrapping_add(n)).collect()
    }

    /// Simulates each case with each seed, as [`map`](Self::map) does. The results are by case.
    pub(crate) fn sweep<C: Sync, R: Send + Sync>(
        &self,
        cases: &[C],
        seeds: &[u64],
        simulate: impl Fn(&C, u64, &dyn Fn(f64)) -> Result<R, Error> + Sync,
    ) -> Result<Vec<Vec<R>>, Error> {
        let jobs = cases.iter().flat_map(|case| seeds.iter().map(move |&seed| (case, seed)));
        let one =
            |&(case, seed): &(&C, u64), progress: &dyn Fn(f64)| simulate(case, seed, progress);
        let mut results = self.map(&Vec::from_iter(jobs), one)?.into_iter();
        Ok(cases.iter().map(|_| results.by_ref().take(seeds.len()).collect()).collect())
    }

    /// Runs independent simulations on all cores, and returns their results in order. Each may
    /// report what share of it is done. One call fills the progress bar, so a scenario makes one.
    pub(crate) fn map<J: Sync, R: Send + Sync>(
        &self,
        jobs: &[J],
        simulate: impl Fn(&J, &dyn Fn(f64)) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let results: Vec<_> = jobs.iter().map(|_| OnceLock::new()).collect();
        let (next, all_steps) = (AtomicUsize::new(0), AtomicU32::new(0));
        let work = || {
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(job) = jobs.get(index) else { return };
                let steps = std::cell::Cell::new(0);
                let report = |share: f64| {
                    let reached = (share.min(1.0) * f64::from(STEPS)) as u32;
                    if reached > steps.get() {
                        let gain = reached - steps.replace(reached);
                        let done = all_steps.fetch_add(gain, Relaxed) + gain;
                        (self.progress)(f64::from(done) / f64::from(STEPS) / jobs.len() as f64);
                    }
                };
                results[index].get_or_init(|| simulate(job, &report));
                report(1.0);
            }
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        // With more than one thread, chance would decide which simulation is the first.
        let threads = if self.capture.is_some() { 1 } else { cores.min(jobs.len()) };
        thread::scope(|scope| {
            (1..threads).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("seed", &self.seed).finish_non_exhaustive()
    }
}
