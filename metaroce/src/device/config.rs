//! How a device is opened.

use std::time::Duration;

use super::{Keys, Plane};
use crate::profile::Profiles;
use crate::proto::{Addressing, EngineConfig};
use crate::psp::packet::OVERHEAD;
use crate::udp::Sockets;
use crate::wire::Mtu;

/// The least time that a socket buffer must cover, whatever ω is. A process cannot be relied on to
/// read sooner.
const MIN_HEADROOM: Duration = Duration::from_micros(50);

/// How a device is opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceConfig {
    /// The local address on each plane: 1 to 16. A plane's place here is its port number.
    pub planes: Vec<Plane>,
    /// The UDP port, and whether devices may share an address.
    pub addressing: Addressing,
    /// The settings for queue pairs.
    pub profiles: Profiles,
    /// The rate of each plane in Gbit/s, which bounds the rate hints that we give and take.
    pub port_gbps: u32,
    /// The receive buffer to ask for on each listening socket. Without `CAP_NET_ADMIN`, Linux grants
    /// at most `net.core.rmem_max`. A plane that gets little listens on up to eight sockets.
    pub receive_buffer: usize,
    /// Whether to send trains with UDP segmentation offload where the kernel allows.
    pub gso: bool,
    /// Whether to receive trains whole where the kernel allows.
    pub gro: bool,
    /// How long a blocking wait keeps polling an idle device before it sleeps.
    pub spin: Duration,
    /// With keys, all that the device sends is authenticated and encrypted, and it takes nothing
    /// else. If there are none here, it takes those that `METAROCE_KEY_FILE` names, if any.
    pub keys: Option<Keys>,
}

impl DeviceConfig {
    /// The defaults, on `planes`.
    pub fn new(planes: Vec<Plane>) -> Self {
        Self {
            planes,
            addressing: Addressing::default(),
            profiles: Profiles::default(),
            port_gbps: 100,
            receive_buffer: 4 << 20,
            gso: true,
            gro: true,
            spin: Duration::from_micros(100),
            keys: None,
        }
    }

    /// How many bytes its [`keys`](Self::keys) add to each packet: 28 or none.
    pub fn packet_overhead(&self) -> usize {
        if self.keys.is_some() { OVERHEAD } else { 0 }
    }

    /// The largest MTU that the interface of `plane` carries for this device, if it says.
    #[doc(hidden)] // For the C library and the command.
    pub fn link_mtu(&self, plane: &Plane) -> Option<Mtu> {
        plane.mtu_within(plane.query_interface().ok()?.link_mtu, self.packet_overhead())
    }

    pub(super) fn for_engine(&self, sockets: &Sockets, seed: u128) -> EngineConfig {
        let profile = self.profiles.default_profile();
        // A full socket drops without marking, so the hint must keep the senders' windows within
        // the buffer that was granted. On a short path a window is about rate × ω.
        let headroom = profile.rate.omega.max(MIN_HEADROOM).as_nanos();
        let receive_gbps =
            u32::try_from(8 * sockets.receive_capacity() as u128 / headroom).unwrap_or(u32::MAX);
        EngineConfig {
            port_gbps: self.port_gbps,
            receive_gbps: receive_gbps.max(1),
            entropy_values: sockets.entropy_values(),
            addressing: self.addressing,
            udp_port: sockets.udp_port(),
            profile: profile.clone(),
            addresses: self.planes.iter().map(|plane| plane.addr).collect(),
            ..EngineConfig::new(self.planes.len(), seed)
        }
    }
}
