//! The open device that all ids share.

use std::net::{IpAddr, SocketAddr};

use metaroce_verbs::{self as verbs, Endpoint, Mtu, Plane, PortPair};

use super::errno::{Result, made};
use crate::abi::{ibv_context, ibv_pd};
use crate::entry::device::{ibv_alloc_pd, ibv_open_device};
use crate::objects::context::Context;
use crate::objects::handle::Object;
use crate::objects::pd::Pd;

pub(super) struct Device {
    pub(super) verbs: *mut ibv_context,
    /// The protection domain for a program that names none.
    pub(super) default_pd: *mut ibv_pd,
    pub(super) running: verbs::Context,
    pub(super) mtu: Mtu,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Device {}

/// Only a manager that fails to start drops its device.
impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: `open` made both, and the program has seen neither.
        let _ = unsafe { (Pd::release(self.default_pd), Context::release(self.verbs)) };
    }
}

impl Device {
    pub(super) fn open() -> Result<Self> {
        let device = crate::objects::device::Device::get()?;
        // SAFETY: it is the device.
        let verbs = made(unsafe { ibv_open_device(device.as_c()) })?;
        let start = || -> Result<_> {
            // SAFETY: the context has just been opened.
            unsafe { Ok((Context::from_c(verbs)?.start()?, made(ibv_alloc_pd(verbs))?)) }
        };
        let (running, default_pd) = start().inspect_err(|_| {
            // SAFETY: nothing else has the context.
            let _ = unsafe { Context::release(verbs) };
        })?;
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
