//! The one device, `metaroce0`, whose planes are the GIDs of its one port.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::sync::OnceLock;

use metaroce_verbs::{DeviceConfig, Error, Mtu, Plane, config_from_env};

use super::codes::{address_of, destination, gid_of};
use super::handle::Visible;
use crate::abi::{IBV_NODE_CA, ibv_ah_attr, ibv_device};
use crate::error::{Refusal, Result, require};
use crate::log::tell_user;
use crate::process;

pub(crate) const NAME: &str = "metaroce0";
/// The number of the port.
pub(crate) const PORT: u8 = 1;

#[repr(C)]
pub(crate) struct Device {
    c: Visible<ibv_device>,
    /// Vendors' libraries look just past the structure to see whether a device is theirs.
    tail: [usize; 32],
    pub config: DeviceConfig,
    /// Whether writes end with their last bytes, for programs that poll those.
    pub last_bytes_last: bool,
}

impl Device {
    /// The device, with the settings that the environment had when it was first asked for.
    pub(crate) fn get() -> Result<&'static Self> {
        static DEVICE: OnceLock<Device> = OnceLock::new();
        process::init();
        if let Some(device) = DEVICE.get() {
            return Ok(device);
        }
        let mut config = config_from_env()?;
        if config.planes.is_empty() {
            config.planes.push(Plane::from_addr(Ipv4Addr::LOCALHOST.into()).map_err(Error::from)?);
        }
        config.addressing.base_port = udp_port()?.unwrap_or(config.addressing.base_port);
        config.addressing.shared = is_on("METAROCE_SHARE_ADDRESS");
        let c = Visible::new(ibv_device {
            node_type: IBV_NODE_CA,
            name: text(NAME),
            dev_name: text(NAME),
            dev_path: text(&format!("/sys/class/infiniband_verbs/{NAME}")),
            ibdev_path: text(&format!("/sys/class/infiniband/{NAME}")),
            ..Default::default()
        });
        let last_bytes_last = is_on("METAROCE_LAST_BYTES_LAST");
        Ok(DEVICE.get_or_init(|| Self { c, tail: [0; 32], config, last_bytes_last }))
    }

    pub(crate) fn from_c(pointer: *mut ibv_device) -> Result<&'static Self> {
        let device = Self::get()?;
        require!(pointer == device.as_c(), "`device` is not from `ibv_get_device_list`");
        Ok(device)
    }

    pub(crate) fn as_c(&self) -> *mut ibv_device {
        self.c.get()
    }

    /// A locally administered identifier that follows from the first plane, in network order.
    pub(crate) fn guid(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.config.planes[0].addr.hash(&mut hasher);
        (0x02 << 56 | hasher.finish() >> 8).to_be()
    }

    /// The largest MTU that verbs has a name for and that every plane carries.
    pub(crate) fn active_mtu(&self) -> Mtu {
        let link_mtu = |plane: &Plane| self.config.link_mtu(plane);
        let links = self.config.planes.iter().map(|plane| link_mtu(plane).unwrap_or(Mtu::Mtu1024));
        links.fold(Mtu::Mtu4096, Ord::min)
    }

    /// The last 16 bits of the first plane's address. That is all that some programs exchange.
    pub(crate) fn lid(&self) -> u16 {
        let [.., high, low] = gid_of(self.config.planes[0].addr);
        u16::from_be_bytes([high, low])
    }

    /// The plane that `sgid_index` names on `port_num`.
    pub(crate) fn plane(&self, port_num: u8, sgid_index: u8) -> Result<u8> {
        require!(port_num == PORT, "`port_num` is {port_num}, and the only port is {PORT}");
        let planes = self.config.planes.len();
        require!(
            usize::from(sgid_index) < planes,
            "the GID index is {sgid_index}, and METAROCE_PLANES has {planes}"
        );
        Ok(sgid_index)
    }

    /// Our plane and the peer's address. Without a GID, the peer's address is that of our first
    /// plane but for its LID; without a LID too, the peer is on this host.
    pub(crate) fn route(&self, attr: &ibv_ah_attr) -> Result<(u8, IpAddr)> {
        if attr.is_global == 0 {
            let mut gid = gid_of(self.config.planes[0].addr);
            if attr.dlid != 0 {
                gid[14..].copy_from_slice(&attr.dlid.to_be_bytes());
            }
            return Ok((self.plane(attr.port_num, 0)?, address_of(gid)));
        }
        Ok((self.plane(attr.port_num, attr.grh.sgid_index)?, destination(attr.grh.dgid)?))
    }
}

/// Whether a setting that is on by default has been left on.
fn is_on(name: &str) -> bool {
    env::var_os(name).is_none_or(|value| value != "0")
}

/// The UDP port that the user has named.
fn udp_port() -> Result<Option<u16>> {
    let Some(text) = env::var_os("METAROCE_UDP_PORT").filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let port = text.to_string_lossy().parse::<NonZeroU16>().map_err(|_| {
        tell_user(format_args!("METAROCE_UDP_PORT={text:?} is not a port from 1 to 65535"));
        Refusal::quiet(libc::ENODEV)
    })?;
    Ok(Some(port.get()))
}

/// `string` as a C array, which must have room for the terminator too.
pub(crate) fn text<const N: usize>(string: &str) -> [u8; N] {
    std::array::from_fn(|index| string.as_bytes().get(index).copied().unwrap_or(0))
}
