//! Connections that are kept busy, and the measuring of their rates.

use std::time::Duration;

use metaroce::proto::Time;
use metaroce_toolkit::figures::gbps;

use crate::Error;
use crate::cluster::{Cluster, Conn, Event};
use crate::graph::HostId;

/// The messages that a stream keeps posted: as many as in perftest.
pub(crate) const DEPTH: u32 = 128;

/// Streams of equal messages that never end.
pub(crate) struct Streams<C> {
    pub cluster: C,
    conns: Vec<Conn>,
    message: u32,
}

impl<C: Cluster> Streams<C> {
    pub(crate) fn new(cluster: C, message: u32) -> Self {
        Self { cluster, conns: Vec::new(), message }
    }

    /// Starts a stream on a new queue pair.
    pub(crate) fn start(&mut self, from: HostId, to: HostId) -> Conn {
        let conn = self.cluster.connect(from, to);
        self.start_on(conn);
        conn
    }

    pub(crate) fn start_on(&mut self, conn: Conn) {
        self.conns.push(conn);
        (0..DEPTH).for_each(|_| self.cluster.send(conn, self.message));
    }

    /// The streams, in the order of their start.
    pub(crate) fn conns(&self) -> &[Conn] {
        &self.conns
    }

    pub(crate) fn run_for(&mut self, span: Duration) -> Result<(), Error> {
        let until = self.cluster.now() + span;
        while let Some(event) = self.cluster.next(until) {
            match event {
                Event::Sent(conn) => self.cluster.send(conn, self.message),
                Event::Failed(_) => return Err(gave_up(self.cluster.now())),
                Event::Received(_) | Event::Alarm(_) => {}
            }
        }
        Ok(())
    }

    /// Runs for `span`, and returns the payload that each stream delivered, in Gbit/s.
    pub(crate) fn measure(&mut self, span: Duration) -> Result<Vec<f64>, Error> {
        let delivered = |streams: &Self| -> Vec<_> {
            streams.conns.iter().map(|&conn| streams.cluster.stats(conn).delivered).collect()
        };
        let before = delivered(self);
        self.run_for(span)?;
        Ok(delivered(self).iter().zip(before).map(|(now, then)| gbps(now - then, span)).collect())
    }

    /// The same for all streams together.
    pub(crate) fn measure_all(&mut self, span: Duration) -> Result<f64, Error> {
        Ok(self.measure(span)?.iter().sum())
    }
}

fn gave_up(at: Time) -> Error {
    Error::Failed(format!("a queue pair gave up after {:?} of simulated time", at - Time::ZERO))
}

/// For each of `hosts`, which are at least two, another one to send to. None gets two senders.
pub(crate) fn permutation(hosts: u32, seed: u64) -> Vec<HostId> {
    // Sattolo's shuffle makes one cycle, so no host is left with itself.
    let (mut rng, mut partners) = (fastrand::Rng::with_seed(seed), Vec::from_iter(0..hosts));
    (1..hosts).rev().for_each(|last| partners.swap(last as usize, rng.u32(..last) as usize));
    partners
}

/// A figure from each of several seeds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spread {
    pub mean: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub(crate) fn scaled(self, factor: f64) -> Self {
        Self { mean: self.mean * factor, least: self.least * factor, most: self.most * factor }
    }

    pub(crate) fn percent(self) -> Self {
        self.scaled(100.0)
    }
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let values = Vec::from_iter(values);
        Self {
            mean: values.iter().sum::<f64>() / values.len() as f64,
            least: values.iter().copied().fold(f64::INFINITY, f64::min),
            most: values.iter().copied().fold(f64::NEG_INFINITY, f64::max),
        }
    }
}

/// The mean, and the range if it shows at the precision that is asked for.
impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = f.precision().unwrap_or(0);
        let [mean, least, most] =
            [self.mean, self.least, self.most].map(|x| format!("{x:.digits$}"));
        if least == most { f.write_str(&mean) } else { write!(f, "{mean} ({least}-{most})") }
    }
}
