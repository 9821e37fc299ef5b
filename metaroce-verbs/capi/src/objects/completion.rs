//! A completion as C sees it.

use metaroce_verbs::{Wc, WcOpcode, WcStatus};

use super::codes::tagged_number;
use crate::abi::*;

/// `vendor_err` of a flushed request whose data was all delivered (5.3.3).
const DELIVERED: u32 = 1;
/// On Ethernet, NICs give the type of a datagram's network header in `sl`, and UCX reads it there.
const IPV6_HEADER: u8 = 1;
const IPV4_HEADER: u8 = 2;

pub(super) fn to_c(wc: &Wc) -> ibv_wc {
    let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
    let invalidated = wc.invalidated_rkey.map(|key| key.0);
    ibv_wc {
        wr_id: wc.wr_id,
        status: status(wc.status),
        opcode: opcode(wc.opcode),
        vendor_err: if wc.status == WcStatus::CompleteFlushed { DELIVERED } else { 0 },
        byte_len: wc.byte_len as u32,
        imm_data: wc.imm_data.map(u32::to_be).or(invalidated).unwrap_or(0),
        qp_num: tagged_number(wc.qp_num, wc.tag),
        src_qp: wc.src_qp.map_or(0, |qp| qp.0),
        wc_flags: flag(wc.imm_data.is_some(), IBV_WC_WITH_IMM)
            | flag(invalidated.is_some(), IBV_WC_WITH_INV)
            | flag(wc.src_qp.is_some(), IBV_WC_GRH),
        sl: wc.src_qp.map_or(0, |_| if wc.over_ipv6 { IPV6_HEADER } else { IPV4_HEADER }),
        ..Default::default()
    }
}

fn status(status: WcStatus) -> u32 {
    match status {
        WcStatus::Success => IBV_WC_SUCCESS,
        WcStatus::LocLenErr => IBV_WC_LOC_LEN_ERR,
        WcStatus::LocProtErr => IBV_WC_LOC_PROT_ERR,
        WcStatus::LocAccessErr => IBV_WC_LOC_ACCESS_ERR,
        WcStatus::WrFlushErr | WcStatus::CompleteFlushed => IBV_WC_WR_FLUSH_ERR,
        WcStatus::MwBindErr => IBV_WC_MW_BIND_ERR,
        WcStatus::BadRespErr => IBV_WC_BAD_RESP_ERR,
        WcStatus::RemInvReqErr => IBV_WC_REM_INV_REQ_ERR,
        WcStatus::RemAccessErr => IBV_WC_REM_ACCESS_ERR,
        WcStatus::RemOpErr => IBV_WC_REM_OP_ERR,
        WcStatus::RetryExcErr | WcStatus::LocMtuErr => IBV_WC_RETRY_EXC_ERR,
        WcStatus::RnrRetryExcErr => IBV_WC_RNR_RETRY_EXC_ERR,
        WcStatus::RespTimeoutErr => IBV_WC_RESP_TIMEOUT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

fn opcode(opcode: WcOpcode) -> u32 {
    match opcode {
        WcOpcode::RdmaWrite => IBV_WC_RDMA_WRITE,
        WcOpcode::RdmaRead => IBV_WC_RDMA_READ,
        WcOpcode::CompSwap => IBV_WC_COMP_SWAP,
        WcOpcode::FetchAdd => IBV_WC_FETCH_ADD,
        WcOpcode::BindMw => IBV_WC_BIND_MW,
        WcOpcode::LocalInv => IBV_WC_LOCAL_INV,
        WcOpcode::RecvRdmaWithImm => IBV_WC_RECV_RDMA_WITH_IMM,
        WcOpcode::RecvReadWithImm => IBV_WC_DRIVER1,
        other if other.is_recv() => IBV_WC_RECV,
        _ => IBV_WC_SEND,
    }
}
