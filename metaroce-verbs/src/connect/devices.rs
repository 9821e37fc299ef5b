//! Finds or opens the device for a connection.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;

use super::ConnectOptions;
use super::options::{Source, check_private_data};
use crate::{Context, DeviceConfig, Keys, Pd, Plane, Result, config_from_env};

/// How many addresses' devices a listener keeps. It needs a bound, since clients can reach a
/// wildcard listener at any address of 127.0.0.0/8.
const MAX_KEPT: usize = 16;

#[derive(Debug)]
pub(super) enum Devices {
    Pd(Pd),
    One(Context),
    /// No planes were named, so each local address of a TCP connection gets a device.
    PerAddress(DeviceConfig, Mutex<VecDeque<(IpAddr, Context)>>),
}

impl Devices {
    /// Finds what is wrong with `options` before any peer is involved.
    pub(super) fn new(options: &ConnectOptions) -> Result<Self> {
        check_private_data(&options.private_data)?;
        let devices = match &options.source {
            Source::Environment => Self::open(config_from_env()?, options)?,
            Source::Config(config) => Self::open(config.clone(), options)?,
            Source::Context(context) => Self::One(context.clone()),
            Source::Pd(pd) => Self::Pd(pd.clone()),
        };
        options.chosen_profile(&devices.config().profiles)?;
        Ok(devices)
    }

    fn open(mut config: DeviceConfig, options: &ConnectOptions) -> Result<Self> {
        config.keys = Keys::or_from_env(config.keys.as_ref())?;
        if !options.planes.is_empty() {
            config.planes.clone_from(&options.planes);
        }
        if config.planes.is_empty() {
            return Ok(Self::PerAddress(config, Mutex::default()));
        }
        Context::open(config).map(Self::One)
    }

    pub(super) fn config(&self) -> &DeviceConfig {
        match self {
            Self::Pd(pd) => pd.context().config(),
            Self::One(context) => context.config(),
            Self::PerAddress(config, _) => config,
        }
    }

    /// The protection domain for a connection that is set up over our address `local`.
    pub(super) fn pd(&self, local: SocketAddr) -> Result<Pd> {
        let (config, kept) = match self {
            Self::Pd(pd) => return Ok(pd.clone()),
            Self::One(context) => return Ok(context.alloc_pd()),
            Self::PerAddress(config, kept) => (config, kept),
        };
        let mut kept = kept.lock();
        if let Some((_, context)) = kept.iter().find(|(addr, _)| *addr == local.ip()) {
            return Ok(context.alloc_pd());
        }
        let mut config = config.clone();
        config.planes.push(Plane::from_socket_addr(local)?);
        let context = Context::open(config)?;
        kept.truncate(MAX_KEPT - 1);
        kept.push_front((local.ip(), context.clone()));
        Ok(context.alloc_pd())
    }
}
