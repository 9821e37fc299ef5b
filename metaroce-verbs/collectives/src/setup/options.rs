//! The settings of a communicator.

use std::ops::RangeInclusive;
use std::time::Duration;

use metaroce_verbs::{DeviceConfig, Wiring, config_from_env};

use crate::schedule::Tuning;
use crate::{Error, Result};

/// The settings of a communicator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device to open. With no planes, it takes the address that the set-up runs over.
    pub device: DeviceConfig,
    /// Which of our planes reach which of a peer's.
    pub wiring: Wiring,
    /// How data is cut into messages, which must be the same on all ranks.
    pub tuning: Tuning,
    /// How long to wait for all ranks to arrive: 30 seconds.
    pub setup_timeout: Duration,
    /// How long a collective waits for a rank that is alive, but busy elsewhere: 10 minutes. A
    /// dead one is noticed within seconds, whatever this says.
    pub timeout: Duration,
    /// The round-trip time to choose schedules for, instead of the one that the set-up measures.
    pub rtt: Option<Duration>,
    /// For tests: the newest version of the protocol to offer.
    #[doc(hidden)]
    pub protocol: u8,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: DeviceConfig::new(Vec::new()),
            wiring: Wiring::planes(),
            tuning: Tuning::default(),
            setup_timeout: Duration::from_secs(30),
            timeout: Duration::from_secs(600),
            rtt: None,
            protocol: 2,
        }
    }
}

impl Options {
    /// The defaults, changed by `METAROCE_PLANES`, `METAROCE_PROFILES`, `METAROCE_KEY_FILE`,
    /// `METAROCE_SETUP_TIMEOUT`, `METAROCE_COLLECTIVE_TIMEOUT` and `METAROCE_COLLECTIVE_RTT`.
    pub fn from_env() -> Result<Self> {
        Self::with_device(config_from_env().map_err(|error| Error::Usage(error.to_string()))?)
    }

    /// Like [`from_env`](Self::from_env), but only the times come from the environment.
    pub fn with_device(device: DeviceConfig) -> Result<Self> {
        let defaults = Self::default();
        Ok(Self {
            device,
            setup_timeout: duration("METAROCE_SETUP_TIMEOUT")?.unwrap_or(defaults.setup_timeout),
            timeout: duration("METAROCE_COLLECTIVE_TIMEOUT")?.unwrap_or(defaults.timeout),
            rtt: duration("METAROCE_COLLECTIVE_RTT")?,
            ..defaults
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let Tuning { chunk_bytes, depth, .. } = self.tuning;
        check_range("the chunk size in bytes", chunk_bytes, 8..=64 << 20)?;
        check_range("the depth", depth, 1..=256)
    }
}

fn duration(name: &str) -> Result<Option<Duration>> {
    let Some(text) = variable(name) else { return Ok(None) };
    humantime::parse_duration(&text).map(Some).map_err(|_| {
        Error::Usage(format!("{name} is {text:?}, but must be a time such as 500ms, 90s or 1h"))
    })
}

pub(super) fn check_range(what: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    let (least, most) = (range.start(), range.end());
    let complaint =
        || Error::Usage(format!("{what} is {value}, but must be from {least} to {most}"));
    range.contains(&value).then_some(()).ok_or_else(complaint)
}

/// An environment variable. One that is blank counts as not set.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
