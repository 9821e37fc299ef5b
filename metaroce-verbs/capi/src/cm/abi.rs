//! The structures and numbers of `<rdma/rdma_cma.h>`.

use std::ffi::{c_char, c_int, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::abi::declare::{constants, layout};
use crate::abi::*;

constants! {
    c_int {
        RDMA_PS_IPOIB = 0x0002, RDMA_PS_TCP = 0x0106, RDMA_PS_UDP = 0x0111, RDMA_PS_IB = 0x013f,
        RAI_PASSIVE = 1, RAI_NUMERICHOST = 2, RAI_NOROUTE = 4, RAI_FAMILY = 8,
        RDMA_OPTION_ID = 0, RDMA_OPTION_IB = 1, RDMA_OPTION_ID_TOS = 0,
        RDMA_OPTION_ID_REUSEADDR = 1, RDMA_OPTION_ID_AFONLY = 2, RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    }
    u32 {
        RDMA_UDP_QKEY = 0x0123_4567,
        IBV_SRQ_INIT_ATTR_TYPE = 1, IBV_SRQ_INIT_ATTR_PD = 1 << 1, IBV_SRQT_BASIC = 0,
    }
}

/// Those of `rdma_cm_event_type` that occur.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EventType {
    AddrResolved = 0,
    AddrError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    ConnectError = 6,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
}

layout! {
    struct rdma_event_channel {
        fd: c_int,
    }
    struct ibv_sa_path_rec {
        _align: [u64; 0], dgid: Gid, sgid: Gid, dlid: u16, slid: u16, raw_traffic: c_int,
        flow_label: u32, hop_limit: u8, traffic_class: u8, reversible: c_int, numb_path: u8,
        pkey: u16, sl: u8, mtu_selector: u8, mtu: u8, _rates: [u8; 5],
    }
    struct rdma_addr {
        src_storage: sockaddr_storage, dst_storage: sockaddr_storage,
        sgid as "addr.ibaddr.sgid": Gid, dgid as "addr.ibaddr.dgid": Gid,
        pkey as "addr.ibaddr.pkey": u16,
    }
    struct rdma_route {
        addr: rdma_addr, path_rec: *mut ibv_sa_path_rec, num_paths: c_int,
    }
    struct rdma_cm_id {
        verbs: *mut ibv_context, channel: *mut rdma_event_channel, context: *mut c_void,
        qp: *mut ibv_qp, route: rdma_route, ps: c_int, port_num: u8, event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel, send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        pd: *mut ibv_pd, qp_type: u32,
    }
    struct rdma_conn_param {
        private_data: *const c_void, private_data_len: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8,
        qp_num: u32,
    }
    struct rdma_ud_param {
        private_data: *const c_void, private_data_len: u8, ah_attr: ibv_ah_attr, qp_num: u32,
        qkey: u32,
    }
    struct rdma_cm_event {
        id: *mut rdma_cm_id, listen_id: *mut rdma_cm_id, event: c_int, status: c_int,
        param: rdma_event_param,
    }
    struct rdma_addrinfo {
        ai_flags: c_int, ai_family: c_int, ai_qp_type: u32, ai_port_space: c_int,
        ai_src_len: socklen_t, ai_dst_len: socklen_t, ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr, ai_src_canonname: *mut c_char, ai_dst_canonname: *mut c_char,
        ai_route_len: usize, ai_route: *mut c_void, ai_connect_len: usize, ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }
    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void, attr: ibv_srq_attr, comp_mask: u32, srq_type: u32,
        pd: *mut ibv_pd, _absent: [u64; 3],
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(non_camel_case_types)]
pub(crate) union rdma_event_param {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
}

#[test]
#[ignore = "needs a C compiler and librdmacm-dev"]
fn the_installed_header_agrees() {
    check::against("rdma/rdma_cma.h", &[LAYOUT, CONSTANTS]);
}
