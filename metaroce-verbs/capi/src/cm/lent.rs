//! An event while the application holds it.

use std::ptr;

use super::abi::{rdma_cm_event, rdma_conn_param};
use super::key::IdKey;
use super::protocol::Offer;

#[repr(C)]
#[derive(Default)]
struct Event {
    public: rdma_cm_event,
    /// Padded with zeros, since programs that were written for InfiniBand may read past its length.
    private_data: [u64; 32],
}

/// An event that the application holds.
#[derive(Debug)]
pub(super) struct Lent {
    /// The id that cannot be destroyed meanwhile. For a request that is the listener.
    pub(super) owner: IdKey,
    event: *mut Event,
}

// SAFETY: it owns the event, which is plain memory.
unsafe impl Send for Lent {}

impl Lent {
    pub(super) fn new(id: IdKey) -> Self {
        let mut event = Box::<Event>::default();
        event.public.id = id.as_ptr();
        Self { owner: id, event: Box::into_raw(event) }
    }

    pub(super) fn as_ptr(&self) -> *mut rdma_cm_event {
        self.event.cast()
    }

    pub(super) fn public(&mut self) -> &mut rdma_cm_event {
        // SAFETY: it owns the event.
        unsafe { &mut (*self.event).public }
    }

    /// Copies `data` in, and returns the `rdma_conn_param` that points to it.
    pub(super) fn attach(&mut self, data: &[u8]) -> &mut rdma_conn_param {
        // SAFETY: it owns the event, there is room for any `u8` of bytes, and zeros are valid.
        unsafe {
            let (copy, len) = (&raw mut (*self.event).private_data, data.len() as u8);
            data.as_ptr().copy_to(copy.cast(), len.into());
            let conn = &mut self.public().param.conn;
            conn.private_data = if len == 0 { ptr::null() } else { copy.cast() };
            conn.private_data_len = len;
            conn
        }
    }

    /// Tells of the peer's offer, with its depths as they apply to us.
    pub(super) fn describe(&mut self, peer: &Offer) {
        let conn = self.attach(&peer.private_data);
        if !peer.datagram {
            conn.responder_resources = peer.params.initiator_depth;
            conn.initiator_depth = peer.params.responder_resources;
            conn.flow_control = peer.params.flow_control;
            conn.retry_count = peer.params.retry_count;
            conn.rnr_retry_count = peer.params.rnr_retry_count;
            conn.srq = peer.params.srq;
            conn.qp_num = peer.endpoint.qp_num.0;
        }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: `new` made the box.
        drop(unsafe { Box::from_raw(self.event) });
    }
}
