//! What the device says about itself.

use std::ffi::c_int;

use metaroce_verbs::Mtu;
use metaroce_verbs::limits::{
    MAX_CQ_DEPTH, MAX_QPS, MAX_QUEUE_DEPTH, MAX_REGIONS, MAX_SGE, MAX_WINDOWS,
};

use super::codes::{gid_of, mtu_code};
use super::device::{Device, text};
use super::limits::{MAX_OBJECTS, MAX_RD_ATOMIC};
use crate::abi::*;
use crate::error::Result;

/// A locally administered OUI, which no maker of NICs can have: 02, then "MR".
const VENDOR_ID: u32 = 0x02_4d52;
/// Full membership of the default partition, which is the only one.
pub(crate) const PKEY: u16 = 0xffff;

/// A limit as verbs reports it.
fn int(limit: usize) -> c_int {
    limit.try_into().unwrap_or(c_int::MAX)
}

pub(crate) fn device_attr(device: &Device) -> ibv_device_attr {
    ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        node_guid: device.guid(),
        sys_image_guid: device.guid(),
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        vendor_id: VENDOR_ID,
        vendor_part_id: 1,
        hw_ver: 1,
        max_qp: int(MAX_QPS),
        max_qp_wr: int(MAX_QUEUE_DEPTH),
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: int(MAX_SGE),
        max_sge_rd: int(MAX_SGE),
        max_cq: int(MAX_OBJECTS),
        max_cqe: int(MAX_CQ_DEPTH),
        max_mr: int(MAX_REGIONS),
        max_pd: int(MAX_OBJECTS),
        max_qp_rd_atom: int(MAX_RD_ATOMIC),
        max_res_rd_atom: int(MAX_RD_ATOMIC * MAX_QPS),
        max_qp_init_rd_atom: int(MAX_RD_ATOMIC),
        atomic_cap: IBV_ATOMIC_GLOB,
        max_mw: int(MAX_WINDOWS),
        max_ah: int(MAX_OBJECTS),
        max_srq: int(MAX_OBJECTS),
        max_srq_wr: int(MAX_QUEUE_DEPTH),
        max_srq_sge: int(MAX_SGE),
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

/// The port, which is `up` while any plane is.
pub(crate) fn port_attr(device: &Device, up: bool) -> ibv_port_attr {
    ibv_port_attr {
        state: if up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        max_mtu: mtu_code(Mtu::Mtu4096),
        active_mtu: mtu_code(device.active_mtu()),
        gid_tbl_len: int(device.config.planes.len()),
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        // What a queue pair carries with any MTU.
        max_msg_sz: Mtu::Mtu256.max_message() as u32,
        pkey_tbl_len: 1,
        lid: device.lid(),
        max_vl_num: 1,
        // Four lanes of 25 Gbit/s, as in `DeviceConfig::port_gbps`.
        active_width: 2,
        active_speed: 32,
        // "Link up" or "disabled".
        phys_state: if up { 5 } else { 3 },
        link_layer: IBV_LINK_LAYER_ETHERNET,
        ..Default::default()
    }
}

pub(crate) fn gid_entry(device: &Device, port_num: u32, gid_index: u32) -> Result<ibv_gid_entry> {
    let narrow = |number| u8::try_from(number).unwrap_or(u8::MAX);
    let plane = device.plane(narrow(port_num), narrow(gid_index))?;
    let plane = &device.config.planes[usize::from(plane)];
    Ok(ibv_gid_entry {
        gid: gid_of(plane.addr),
        gid_index,
        port_num,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: plane.index,
    })
}
