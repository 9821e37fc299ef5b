//! The options of every subcommand that opens a device.

use std::path::PathBuf;

use metaroce_verbs::{DeviceConfig, Keys, Profiles, parse_planes};

use crate::outcome::Failure;
use crate::units::parse_size;

#[derive(clap::Args)]
#[group(id = "device")]
#[command(next_help_heading = "Device")]
pub(crate) struct Args {
    /// Local addresses or interfaces, one for each plane, or eth*, 10.2.0.0/16, ^docker0 [default: the one that leads to the peer].
    #[arg(long, value_name = "LIST", env = "METAROCE_PLANES")]
    planes: Option<String>,
    /// A TOML file of profiles.
    #[arg(long, value_name = "FILE", env = "METAROCE_PROFILES", value_parser = parse_path)]
    profiles: Option<PathBuf>,
    /// The default profile: local, long-distance, hardware, or one from the file.
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The receive buffer to ask for on each listening socket [default: 4MiB].
    #[arg(long, value_name = "N", value_parser = parse_size)]
    socket_buffer: Option<usize>,
}

/// Unlike clap's own parser this takes an empty path, since an empty variable counts as unset.
fn parse_path(text: &str) -> Result<PathBuf, std::convert::Infallible> {
    text.parse()
}

impl Args {
    /// The device's settings. It has no planes unless the user named some.
    pub(crate) fn config(&self) -> Result<DeviceConfig, Failure> {
        let planes = self.planes.as_deref().filter(|list| !list.is_empty()).map(parse_planes);
        let mut config =
            DeviceConfig::new(planes.transpose().map_err(Failure::usage)?.unwrap_or_default());
        if let Some(path) = self.profiles.as_ref().filter(|path| !path.as_os_str().is_empty()) {
            config.profiles = Profiles::load(path).map_err(Failure::usage)?;
        }
        if let Some(name) = &self.profile {
            config.profiles = config.profiles.with_default(name).map_err(Failure::usage)?;
        }
        config.receive_buffer = self.socket_buffer.unwrap_or(config.receive_buffer);
        config.keys = Keys::or_from_env(None).map_err(Failure::usage)?;
        Ok(config)
    }
}
