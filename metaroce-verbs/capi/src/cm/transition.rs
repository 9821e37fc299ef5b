//! The attributes that take an id's queue pair from state to state.

use nix::errno::Errno;

use super::abi::RDMA_UDP_QKEY;
use super::errno::Result;
use super::id::{HOP_LIMIT, Id};
use crate::abi::*;
use crate::entry::qp::ibv_modify_qp;
use crate::objects::codes::{gid_of, mtu_code};
use crate::objects::device::PORT;

/// About a second for each try.
const ACK_TIMEOUT: u8 = 18;
/// 0.64 ms.
const MIN_RNR_TIMER: u8 = 12;

/// The way to its peer.
pub(super) fn ah_attr(id: &Id) -> Result<ibv_ah_attr> {
    let (plane, remote) = id.plane.zip(id.remote).ok_or(Errno::EINVAL)?;
    let mut attr = ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
    (attr.grh.dgid, attr.grh.sgid_index) = (gid_of(remote.ip()), plane as u8);
    (attr.grh.hop_limit, attr.grh.traffic_class) = (HOP_LIMIT, id.options.tos);
    Ok(attr)
}

/// The attributes for going to `qp_state`, and their mask.
pub(super) fn qp_attr(id: &Id, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
    let mut attr = ibv_qp_attr { qp_state, port_num: PORT, sq_psn: id.psn, ..Default::default() };
    let port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    let mask = match (qp_state, id.datagram, &id.peer) {
        _ if id.plane.is_none() => return Err(Errno::EINVAL),
        (IBV_QPS_INIT, true, _) => {
            attr.qkey = RDMA_UDP_QKEY;
            port | IBV_QP_QKEY
        }
        (IBV_QPS_RTR, true, _) => 0,
        (IBV_QPS_RTS, true, _) => IBV_QP_SQ_PSN,
        (IBV_QPS_INIT, false, _) => {
            attr.qp_access_flags =
                IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
            port | IBV_QP_ACCESS_FLAGS
        }
        (IBV_QPS_RTR, false, Some(peer)) => {
            (attr.ah_attr, attr.path_mtu) = (ah_attr(id)?, mtu_code(id.mtu));
            (attr.dest_qp_num, attr.rq_psn) = (peer.endpoint.qp_num.0, peer.endpoint.psn.0);
            attr.max_dest_rd_atomic = id.params.responder_resources;
            attr.min_rnr_timer = MIN_RNR_TIMER;
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPS_RTS, false, Some(peer)) => {
            attr.timeout = id.options.ack_timeout.unwrap_or(ACK_TIMEOUT);
            // Each side says how long the other is to wait for its receives.
            (attr.retry_cnt, attr.rnr_retry) = (id.params.retry_count, peer.params.rnr_retry_count);
            attr.max_rd_atomic = id.params.initiator_depth.min(peer.params.responder_resources);
            IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_SQ_PSN
                | IBV_QP_MAX_QP_RD_ATOMIC
        }
        _ => return Err(Errno::EINVAL),
    };
    Ok((attr, mask | IBV_QP_STATE))
}

/// Takes its queue pair, if it has one, through `states`.
pub(super) fn move_qp(id: &mut Id, states: &[u32]) -> Result {
    let qp = id.public().id.qp;
    for &qp_state in states.iter().filter(|_| !qp.is_null()) {
        let (attr, mask) = match qp_state {
            IBV_QPS_ERR => (ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE),
            _ => qp_attr(id, qp_state)?,
        };
        // SAFETY: an id's queue pair is alive.
        unsafe { ibv_modify_qp(qp, &attr, mask) }.into_result()?;
    }
    Ok(())
}

pub(super) fn start_qp(id: &mut Id) -> Result {
    move_qp(id, &[IBV_QPS_RTR, IBV_QPS_RTS])
}

pub(super) fn flush_qp(id: &mut Id) -> Result {
    move_qp(id, &[IBV_QPS_ERR])
}
