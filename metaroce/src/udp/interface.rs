//! What a plane's network interface is set to do.

use std::io;

use super::sys::{self, Feature};
use super::{Plane, link};
use crate::wire::Mtu;

/// The settings of a plane's network interface at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Whether it is up and has a carrier.
    pub up: bool,
    /// Its own MTU, which counts the IP and UDP headers.
    pub link_mtu: usize,
    /// The largest MTU of a queue pair that fits in that, if any does.
    pub mtu: Option<Mtu>,
    /// Whether it computes the checksums of what it sends, if it says. Many kernels refuse
    /// segmentation offload otherwise.
    pub tx_checksum: Option<bool>,
    /// Whether it merges the packets that it receives into trains, if it says.
    pub gro: Option<bool>,
}

impl Plane {
    /// Asks the kernel about the plane's interface. It needs no privilege, and sends nothing.
    ///
    /// ```
    /// let plane = metaroce::device::Plane::from_addr([127, 0, 0, 1].into())?;
    /// assert!(plane.query_interface()?.up);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn query_interface(&self) -> io::Result<Interface> {
        let name = self.interface.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let socket = self.socket()?;
        let link_mtu = sys::interface_mtu(&socket, name)?;
        Ok(Interface {
            up: link::is_up(&socket, self),
            link_mtu,
            mtu: self.mtu_within(link_mtu, 0),
            tx_checksum: sys::interface_has(&socket, name, Feature::TransmitChecksum).ok(),
            gro: sys::interface_has(&socket, name, Feature::Gro).ok(),
        })
    }

    /// The largest MTU that fits a link, if each packet grows by `overhead` bytes.
    pub(crate) fn mtu_within(&self, link_mtu: usize, overhead: usize) -> Option<Mtu> {
        let ip_and_udp = if self.addr.is_ipv4() { 28 } else { 48 };
        Mtu::fitting(link_mtu.saturating_sub(ip_and_udp + overhead))
    }
}
