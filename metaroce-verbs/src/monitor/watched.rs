//! The monitor's hold on a device, which does not keep that open.

use std::io;
use std::sync::{Arc, Weak};

use metaroce::device::Device;
use parking_lot::Mutex;

/// A device that may close at any moment, except during [`with`](Self::with).
#[derive(Debug)]
pub(super) struct Watched(Mutex<Weak<Device>>);

impl Watched {
    pub(super) fn new(device: &Arc<Device>) -> Self {
        Self(Mutex::new(Arc::downgrade(device)))
    }

    pub(super) fn with<R>(&self, call: impl FnOnce(&Device) -> R) -> io::Result<R> {
        let held = self.0.lock();
        let device = held.upgrade().ok_or_else(|| io::Error::other("the device has closed"))?;
        Ok(call(&device))
    }

    /// Waits for a call of [`with`](Self::with) that is under way, and makes later ones fail.
    pub(super) fn close(&self) {
        *self.0.lock() = Weak::new();
    }
}
