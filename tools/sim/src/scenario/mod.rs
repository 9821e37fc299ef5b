//! The built-in scenarios, one in each file.

mod collectives;
mod incast;
mod long_path;
mod loss;
mod multiplane;
mod plane_failure;
mod rail_only;
mod scale_across;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use crate::file::{self, Plan};
use crate::graph::Cable;
use crate::{Error, Report, Run};

/// Runs a built-in scenario. It fills in all of the report but its name.
type BuiltIn = fn(&Run<'_>) -> Result<Report, Error>;

const BUILT_IN: &[(&str, BuiltIn)] = &[
    ("multiplane", multiplane::run),
    ("plane-failure", plane_failure::run),
    ("scale-across", scale_across::run),
    ("incast", incast::run),
    ("loss", loss::run),
    ("long-path", long_path::run),
    ("collectives", collectives::run),
    ("rail-only", rail_only::run),
];

const SEEDS: u64 = 3;
/// The rate of a host in most scenarios, and each of its eight links. Through one switch, a full
/// packet and its ack take 10 µs.
const LINE_GBPS: f64 = 800.0;
const EIGHT_PLANES: Cable = Cable { gbps: 100, delay: Duration::from_nanos(2327) };

const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

/// Something to simulate.
///
/// ```
/// use metaroce_sim::{Run, Scenario};
///
/// let text = r#"
///     topology = { nodes = 4 }
///     traffic = [{ pattern = "incast", size = "1MiB" }]
/// "#;
/// let report = Scenario::from_toml("example", text)?.run(&Run::new(1))?;
/// assert_eq!(report.figures["traffic"][0]["finished"], 3);
/// # Ok::<(), metaroce_sim::Error>(())
/// ```
#[derive(Debug)]
pub struct Scenario {
    name: String,
    source: Source,
}

#[derive(Debug)]
enum Source {
    BuiltIn(BuiltIn),
    File(Box<Plan>),
}

impl Scenario {
    /// The names of the built-in scenarios.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    /// The built-in scenario called `name`.
    pub fn built_in(name: &str) -> Result<Self, Error> {
        let unknown = || file::unknown_name("scenario", name, &Vec::from_iter(Self::names()));
        let found = BUILT_IN.iter().find(|(known, _)| *known == name);
        let (_, run) = found.ok_or_else(|| Error::Invalid(unknown()))?;
        Ok(Self { name: name.to_owned(), source: Source::BuiltIn(*run) })
    }

    /// The scenario in a TOML file, named after the file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, source: Source::File(file::load(path)?.into()) })
    }

    /// The scenario that `text` describes, as a file would.
    pub fn from_toml(name: &str, text: &str) -> Result<Self, Error> {
        Ok(Self { name: name.to_owned(), source: Source::File(file::parse(name, text)?.into()) })
    }

    /// Simulates it.
    pub fn run(&self, run: &Run<'_>) -> Result<Report, Error> {
        let mut report = match &self.source {
            Source::BuiltIn(built_in) => built_in(run)?,
            Source::File(plan) => plan.run(&self.name, run)?,
        };
        run.finish()?;
        // A plot is soon passed on without the page that explains it.
        report.plots.iter_mut().for_each(|plot| plot.title += " (simulated)");
        Ok(Report { scenario: self.name.clone(), ..report })
    }
}
