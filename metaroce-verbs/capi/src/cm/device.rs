//! The open device that all ids share.

use std::net::{IpAddr, SocketAddr};

use metaroce_verbs::{self as verbs, Endpoint, Mtu, Plane, PortPair};

use super::errno::{Result, made};
use crate::abi::{ibv_context, ibv_pd};
use crate::entry::device::{ibv_alloc_pd, ibv_open_device};
use crate::objects::context::Context;
use crate::objects::handle::Object;

pub(super) struct Device {
    pub(super) verbs: *mut ibv_context,
    /// The protection domain for a program that names none.
    pub(super) default_pd: *mut ibv_pd,
    pub(super) running: verbs::Context,
    pub(super) mtu: Mtu,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Device {}

impl Device {
    pub(super) fn open() -> Result<Self> {
        let device = crate::objects::device::Device::get()?;
        // SAFETY: each call is given what the one before has made.
        let (verbs, default_pd, running) = unsafe {
            let verbs = made(ibv_open_device(device.as_c()))?;
            (verbs, made(ibv_alloc_pd(verbs))?, Context::from_c(verbs)?.start()?)
        };
        Ok(Self { verbs, default_pd, running, mtu: device.active_mtu() })
    }

    pub(super) fn planes(&self) -> &[Plane] {
        &self.running.config().planes
    }

    pub(super) fn mtu_towards(&self, plane: usize, addr: SocketAddr) -> Mtu {
        self.mtu_over(&[PortPair { local: plane as u8, remote: 0, addr }])
    }

    pub(super) fn mtu_for(&self, peer: &Endpoint) -> Mtu {
        self.mtu_over(&self.running.expected_pairs(&peer.into()).unwrap_or_default())
    }

    fn mtu_over(&self, pairs: &[PortPair]) -> Mtu {
        self.running.path_mtu(pairs).map_or(self.mtu, |mtu| mtu.min(self.mtu))
    }

    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        self.planes().iter().map(|plane| plane.addr).collect()
    }
}
