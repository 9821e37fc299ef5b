//! What ids and channels are known by.

use std::ptr;

use super::abi::{rdma_cm_id, rdma_event_channel};

/// The address of an `rdma_cm_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct IdKey(pub(super) u64);

impl IdKey {
    pub(super) fn of(id: *mut rdma_cm_id) -> Self {
        Self(id.expose_provenance() as u64)
    }

    pub(super) fn as_ptr(self) -> *mut rdma_cm_id {
        ptr::with_exposed_provenance_mut(self.0 as usize)
    }
}

/// The address of an `rdma_event_channel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ChannelKey(usize);

impl ChannelKey {
    pub(super) fn of(channel: *const rdma_event_channel) -> Self {
        Self(channel.expose_provenance())
    }

    pub(super) fn as_ptr(self) -> *mut rdma_event_channel {
        ptr::with_exposed_provenance_mut(self.0)
    }
}
