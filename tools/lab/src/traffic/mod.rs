//! A trial: bulk traffic over one transport, while a schedule of faults plays.

mod monitor;
mod perf;
pub(crate) mod probe;
mod stream;

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use self::monitor::Monitor;
pub(crate) use self::monitor::{Arrivals, await_traffic};
pub(crate) use self::stream::{Rival, Tcp, congestion_control, has_mptcp};
use crate::fabric::{Fabric, Fault};

/// The size of a message. Progress is seen only when a whole one completes.
const MESSAGE: usize = 256 << 10;
/// The size where many clients share a link, so that each still completes some in every second.
const SMALL_MESSAGE: usize = 32 << 10;
/// The time that one point of a timeline covers.
const INTERVAL: Duration = Duration::from_millis(10);
/// The host that serves. All others are its clients.
pub(crate) const SERVER: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Transport {
    Metaroce,
    Tcp,
    Mptcp,
}

impl Transport {
    pub(crate) const ALL: [Self; 3] = [Self::Metaroce, Self::Tcp, Self::Mptcp];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Metaroce => "metaroce",
            Self::Tcp => "TCP",
            Self::Mptcp => "MPTCP",
        }
    }
}

/// Something that happens during a trial.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Everywhere(Fault),
    Plane {
        plane: usize,
        host: Option<usize>,
        fault: Fault,
    },
    /// The operator of `host` takes a plane out of use, or gives it back.
    Drain {
        plane: usize,
        host: usize,
        drained: bool,
    },
}

/// What to run. Times count from the first traffic.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trial {
    pub duration: Duration,
    pub schedule: Vec<(Duration, Event)>,
    /// Whether the clients fetch from the server instead of sending to it.
    pub pull: bool,
    /// The text of a profile file, for the hosts that get one.
    pub profiles: BTreeMap<usize, String>,
    /// The receive buffer that `metaroce` may ask for.
    pub socket_buffer: Option<&'static str>,
    /// The queue pairs of each client, if not one, and whether their messages are small.
    pub qps: Option<u32>,
    pub small: bool,
    pub tcp: Tcp,
    /// The plane on which TCP connects.
    pub tcp_plane: usize,
}

/// What one client's connection achieved.
#[derive(Debug, Default)]
pub(crate) struct Transfer {
    /// Gbit/s of payload in each `INTERVAL`. It may end early if nothing more arrived.
    timeline: Vec<f64>,
    pub max_stall: Duration,
    pub verified: bool,
    counters: BTreeMap<String, u64>,
}

impl Transfer {
    /// The mean Gbit/s of payload during `window`.
    pub(crate) fn gbps(&self, window: &Range<Duration>) -> f64 {
        let index = |time: Duration| (time.as_nanos() / INTERVAL.as_nanos()) as usize;
        let count = index(window.end).saturating_sub(index(window.start)).max(1);
        let intervals = self.timeline.iter().skip(index(window.start)).take(count);
        intervals.fold(0.0, |sum, gbps| sum + gbps) / count as f64
    }
}

/// What came of a trial.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub transport: Transport,
    /// One for each client.
    pub transfers: Vec<Transfer>,
    /// When each event of the schedule really began and ended.
    pub events: Vec<Range<Duration>>,
    pub arrivals: Arrivals,
}

impl Outcome {
    /// The clients' mean Gbit/s of payload during `window`, added up.
    pub(crate) fn gbps(&self, window: &Range<Duration>) -> f64 {
        self.transfers.iter().map(|transfer| transfer.gbps(window)).sum()
    }

    /// The longest that any client waited for a completion, in milliseconds.
    pub(crate) fn max_stall_ms(&self) -> f64 {
        let longest = self.transfers.iter().map(|transfer| transfer.max_stall).max();
        longest.unwrap_or_default().as_secs_f64() * 1e3
    }

    /// The clients' counters, added up.
    pub(crate) fn counters(&self) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for (name, count) in self.transfers.iter().flat_map(|transfer| &transfer.counters) {
            *sums.entry(name.clone()).or_default() += count;
        }
        sums
    }
}

/// Traffic that is under way.
trait Load {
    /// Fails if it has already failed.
    fn check(&mut self) -> Result<()>;
    fn drain(&self, plane: usize, host: usize, drained: bool) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<Vec<Transfer>>;
}

impl Trial {
    pub(crate) fn steady(duration: Duration) -> Self {
        Self { duration, ..Self::default() }
    }

    /// Leaves the fabric healed.
    pub(crate) fn run(&self, fabric: &Fabric, transport: Transport) -> Result<Outcome> {
        let receiver = if self.pull { SERVER + 1 } else { SERVER };
        let mut monitor = Monitor::new(fabric, receiver)?;
        let mut load: Box<dyn Load> = match transport {
            Transport::Metaroce => Box::new(perf::start(fabric, self)?),
            _ => Box::new(stream::start(fabric, self, transport == Transport::Mptcp)?),
        };
        let start = monitor.await_bytes(MESSAGE as u64 / 2, || load.check())?;
        let duration = self.duration;
        let recording = thread::spawn(move || monitor.record(start, duration));
        let mut events = Vec::new();
        for &(time, event) in &self.schedule {
            thread::sleep(time.saturating_sub(start.elapsed()));
            load.check()?;
            let began = start.elapsed();
            match event {
                Event::Everywhere(fault) => fabric.inject_everywhere(fault),
                Event::Plane { plane, host, fault } => fabric.inject(plane, host, fault),
                Event::Drain { plane, host, drained } => load.drain(plane, host, drained),
            }?;
            events.push(began..start.elapsed());
        }
        let arrivals = recording.join().expect("the monitor does not panic")?;
        fabric.inject_everywhere(Fault::Healed)?;
        Ok(Outcome { transport, transfers: load.finish()?, events, arrivals })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_after_the_last_completion_counts_as_zero() {
        let transfer = Transfer { timeline: vec![9.0, 2.0, 4.0], ..Transfer::default() };
        assert_eq!(transfer.gbps(&(INTERVAL..INTERVAL * 3)), 3.0);
        assert_eq!(transfer.gbps(&(INTERVAL..INTERVAL * 7)), 1.0);
    }
}
