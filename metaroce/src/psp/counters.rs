//! What a device with a key has sealed, opened and refused.

use super::session::Rejection;

crate::udp::counters! {
    /// What a device has sealed, opened and refused. Without a key, only mismatches are counted.
    PspCounters:
    /// Packets sealed.
    psp_sealed,
    /// Packets opened.
    psp_opened,
    /// Handshakes completed, each of which gave one path new keys.
    psp_handshakes,
    /// Packets of ours that were lost because their path got no key in time.
    psp_dropped_without_key,
    /// Signs that a peer has another key, has none, or has one while we have none.
    psp_key_mismatches,
    /// Datagrams refused because they were not sealed.
    psp_refused_unsealed,
    /// Packets refused because we have no key of that name, as after a restart.
    psp_refused_unknown_spi,
    /// Packets refused because their ICV was wrong.
    psp_refused_forged,
    /// Packets refused because they had come before.
    psp_refused_replayed,
    /// Packets refused because their queue pair is connected to another device.
    psp_refused_misdirected,
    /// Handshake messages refused because they were not authentic, were late, or were beyond a
    /// limit.
    psp_refused_handshakes,
}

impl PspCounters {
    pub(super) fn count(&mut self, rejection: Rejection) {
        match rejection {
            Rejection::UnknownSpi => self.psp_refused_unknown_spi += 1,
            Rejection::Forged => self.psp_refused_forged += 1,
            Rejection::Replayed => self.psp_refused_replayed += 1,
        }
    }
}
