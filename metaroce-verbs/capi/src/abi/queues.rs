//! Queues, work requests and completions.

use std::ffi::{c_int, c_void};

use super::declare::{Op, layout};
use super::device::{ibv_ah_attr, ibv_context, ibv_mw, ibv_mw_bind_info, ibv_pd};

layout! {
    struct ibv_comp_channel {
        context: *mut ibv_context, fd: c_int, refcnt: c_int,
    }
    struct ibv_cq {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void,
        handle: u32, cqe: c_int, mutex: libc::pthread_mutex_t, cond: libc::pthread_cond_t,
        comp_events_completed: u32, async_events_completed: u32,
    }
    struct ibv_cq_ex {
        base as "context": ibv_cq, comp_mask: u32, status: u32, wr_id: u64, start_poll: Op,
        next_poll: Op, end_poll: Op, read_opcode: Op, read_vendor_err: Op, read_byte_len: Op,
        read_imm_data: Op, read_qp_num: Op, read_src_qp: Op, read_wc_flags: Op, read_slid: Op,
        read_sl: Op, read_dlid_path_bits: Op, _offloads: [Op; 5],
    }
    struct ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }
    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }
    struct ibv_srq {
        context: *mut ibv_context, srq_context: *mut c_void, pd: *mut ibv_pd, handle: u32,
        mutex: libc::pthread_mutex_t, cond: libc::pthread_cond_t, events_completed: u32,
    }
    struct ibv_srq_attr {
        max_wr: u32, max_sge: u32, srq_limit: u32,
    }
    struct ibv_srq_init_attr {
        srq_context: *mut c_void, attr: ibv_srq_attr,
    }
    struct ibv_ah {
        context: *mut ibv_context, pd: *mut ibv_pd, handle: u32,
    }
    struct ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: *mut ibv_srq, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: libc::pthread_mutex_t, cond: libc::pthread_cond_t, events_completed: u32,
    }
    struct ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32, wr_atomic_cmp_swp: Op,
        wr_atomic_fetch_add: Op, wr_bind_mw: Op, wr_local_inv: Op, wr_rdma_read: Op,
        wr_rdma_write: Op, wr_rdma_write_imm: Op, wr_send: Op, wr_send_imm: Op, wr_send_inv: Op,
        wr_send_tso: Op, wr_set_ud_addr: Op, wr_set_xrc_srqn: Op, wr_set_inline_data: Op,
        wr_set_inline_data_list: Op, wr_set_sge: Op, wr_set_sge_list: Op, wr_start: Op,
        wr_complete: Op, wr_abort: Op, wr_atomic_write: Op,
    }
    struct ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd,
        xrcd: *mut c_void, create_flags: u32, max_tso_header: u16, _rss: [u64; 4], source_qpn: u32,
        send_ops_flags: u64,
    }
    struct ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    struct ibv_sge {
        addr: u64, length: u32, lkey: u32,
    }
    struct ibv_data_buf {
        addr: *const u8, length: usize,
    }
    struct ibv_recv_wr {
        wr_id: u64, next: *mut ibv_recv_wr, sg_list: *const ibv_sge, num_sge: c_int,
    }
    struct ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *const ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, remote_addr as "wr.rdma.remote_addr": u64,
        words as "wr.rdma.rkey": [u32; 2], swap as "wr.atomic.swap": u64,
        atomic_rkey as "wr.atomic.rkey": u32, _xrc: u64, mw as "bind_mw.mw": *mut ibv_mw,
        mw_rkey as "bind_mw.rkey": u32, bind_info as "bind_mw.bind_info": ibv_mw_bind_info,
    }
}

/// The members of the union `wr` that share `words`.
impl ibv_send_wr {
    pub(crate) const fn rdma_rkey(&self) -> u32 {
        self.words[0]
    }

    /// `ah`, `remote_qpn` and `remote_qkey`.
    pub(crate) fn ud(&self) -> (*mut ibv_ah, u32, u32) {
        let ah = std::ptr::with_exposed_provenance_mut(self.remote_addr as usize);
        (ah, self.words[0], self.words[1])
    }

    pub(crate) const fn compare_add(&self) -> u64 {
        let [first, second] = [self.words[0] as u64, self.words[1] as u64];
        if cfg!(target_endian = "little") { second << 32 | first } else { first << 32 | second }
    }
}
