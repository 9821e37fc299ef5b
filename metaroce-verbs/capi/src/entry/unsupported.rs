//! What must exist for programs to load, and only ever fails.

use crate::error::Refusal;
use crate::export::{MinusOne, Status, callback, refused};

refused! {
    "IBVERBS_1.0" (): ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern;
    "IBVERBS_1.1" (): ibv_copy_ah_attr_from_kern;
    "IBVERBS_1.1" Status: ibv_attach_mcast ibv_detach_mcast ibv_resolve_eth_l2_from_gid;
    "IBVERBS_1.10" *mut (): ibv_import_device ibv_import_pd ibv_import_mr;
    "IBVERBS_1.10" (): ibv_unimport_pd ibv_unimport_mr;
    "IBVERBS_1.10" Status: ibv_query_ece ibv_set_ece;
    "IBVERBS_1.12" *mut (): ibv_reg_dmabuf_mr;
    "IBVERBS_1.13" *mut (): ibv_import_dm;
    "IBVERBS_1.13" (): ibv_unimport_dm;
    "IBVERBS_1.15" *mut (): ibv_alloc_dmah;
    "IBVERBS_1.15" Status: ibv_dealloc_dmah;
    "IBVERBS_1.16" Status: ibv_query_port_speed;
    "IBVERBS_1.16" MinusOne: ibv_dm_export_dmabuf_fd;
    "IBVERBS_1.18" MinusOne: ibv_export_buf_dmabuf_fd;
    "IBVERBS_1.18" *mut (): ibv_create_comp_cntr;
    "IBVERBS_1.18" Status: _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr
        ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr
        ibv_set_comp_cntr ibv_set_err_comp_cntr;
}

/// Exports the names that vendors' libraries, such as libmlx5, bind as they load. They are called
/// only for those vendors' devices. Their version changes with each release, so they have none.
macro_rules! private {
    ($($ret:ty: $($name:ident)+;)*) => {
        callback! {$($(
            #[unsafe(no_mangle)]
            fn $name() -> $ret { Err(Refusal::quiet(libc::EOPNOTSUPP)) }
        )+)*}
    };
}

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: bool = false;

private! {
    *mut (): _verbs_init_and_alloc_context verbs_open_device ibv_dmabuf_heap_alloc
        ibv_dmabuf_heap_cc_shared_init;
    MinusOne: ibv_read_ibdev_sysfs_file;
    (): __verbs_log verbs_init_cq verbs_set_ops verbs_uninit_context ibv_dmabuf_heap_destroy
        ibv_dmabuf_heap_free;
    Status:
        __ioctl_final_num_attrs execute_ioctl ibv_cmd_create_cq_ex2 ibv_cmd_alloc_dmah
        ibv_cmd_free_dmah ibv_cmd_reg_mr_ex ibv_cmd_export_dmabuf_fd ibv_cmd_advise_mr
        ibv_cmd_alloc_dm ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd
        ibv_cmd_create_ah ibv_cmd_create_counters ibv_cmd_create_cq ibv_cmd_create_cq_ex
        ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp ibv_cmd_create_qp_ex
        ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq ibv_cmd_create_srq_ex
        ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd ibv_cmd_dereg_mr ibv_cmd_destroy_ah
        ibv_cmd_destroy_counters ibv_cmd_destroy_cq ibv_cmd_destroy_flow
        ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp ibv_cmd_destroy_rwq_ind_table
        ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast ibv_cmd_free_dm
        ibv_cmd_get_context ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp
        ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp ibv_cmd_open_xrcd
        ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
        ibv_cmd_query_context ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port
        ibv_cmd_query_qp ibv_cmd_query_srq ibv_cmd_read_counters ibv_cmd_reg_dm_mr
        ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_req_notify_cq ibv_cmd_rereg_mr
        ibv_cmd_resize_cq ibv_cmd_query_port_speed ibv_cmd_create_comp_cntr ibv_cmd_destroy_comp_cntr
        ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_qp_attach_comp_cntr
        ibv_cmd_query_comp_cntr_caps ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr
        ibv_cmd_read_comp_cntr ibv_cmd_read_err_comp_cntr;
}

// `verbs_register_driver_N`, for each release N past and to come.
include!(concat!(env!("OUT_DIR"), "/drivers.rs"));
