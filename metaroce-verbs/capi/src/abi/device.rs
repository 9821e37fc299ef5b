//! Devices, contexts and their attributes.

use std::ffi::{c_int, c_void};

use super::declare::{Op, layout};

/// An IPv6 address, or an IPv4 address mapped to one.
pub(crate) type Gid = [u8; 16];

layout! {
    struct ibv_device {
        _ops: [Op; 2], node_type: u32, transport_type: u32, name: [u8; 64], dev_name: [u8; 64],
        dev_path: [u8; 256], ibdev_path: [u8; 256],
    }
    struct ibv_context_ops {
        _before: [Op; 7], alloc_mw: Op, bind_mw: Op, dealloc_mw: Op, _create_cq: Op, poll_cq: Op,
        req_notify_cq: Op, _cq_and_srq: [Op; 7], post_srq_recv: Op,
        _qp: [Op; 4], post_send: Op, post_recv: Op, _after: [Op; 5],
    }
    struct ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: c_int, mutex: libc::pthread_mutex_t, abi_compat: usize,
    }
    struct verbs_context {
        query_port: Op, _before: [Op; 24], create_cq_ex: Op, _private: Op, query_device_ex: Op,
        _flows: [Op; 5], create_qp_ex: Op, _xrc: [Op; 4], _reserved: u64, sz: usize,
        context: ibv_context,
    }
    struct ibv_device_attr {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: c_int, max_qp_wr: c_int,
        device_cap_flags: u32, max_sge: c_int, max_sge_rd: c_int, max_cq: c_int, max_cqe: c_int,
        max_mr: c_int, max_pd: c_int, max_qp_rd_atom: c_int, max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int, max_qp_init_rd_atom: c_int, max_ee_init_rd_atom: c_int,
        atomic_cap: u32, _datagram_domains: [c_int; 2], max_mw: c_int, _absent: [c_int; 5],
        max_ah: c_int, _fmr: [c_int; 2], max_srq: c_int,
        max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16, local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr, _odp_and_clock: [u64; 6], device_cap_flags_ex: u64,
        _offloads: [u32; 27], phys_port_cnt_ex: u32,
    }
    struct ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        port_cap_flags2: u16,
    }
    struct ibv_gid_entry {
        gid: Gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    struct ibv_async_event {
        element: usize, event_type: u32,
    }
    struct ibv_pd {
        context: *mut ibv_context, handle: u32,
    }
    struct ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32,
        lkey: u32, rkey: u32,
    }
    struct ibv_mw {
        context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32, handle: u32, kind as "type": u32,
    }
    struct ibv_mw_bind_info {
        mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32,
    }
    struct ibv_mw_bind {
        wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info,
    }
    struct ibv_global_route {
        _align: [u64; 0], dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8,
        traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }
}

/// Declared apart from the structures above, because only headers from rdma-core 59 on have it to
/// check against.
#[repr(C)]
#[allow(non_camel_case_types)]
pub(crate) struct ibv_mr_init_attr {
    pub length: usize,
    pub access: u32,
    pub comp_mask: u64,
    pub iova: u64,
    pub addr: *mut c_void,
}

pub(crate) const IBV_REG_MR_MASK_IOVA: u64 = 1;
pub(crate) const IBV_REG_MR_MASK_ADDR: u64 = 1 << 1;
pub(crate) const IBV_REG_MR_MASK_BUF: u64 = 1 << 5;
