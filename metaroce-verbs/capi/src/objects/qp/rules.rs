//! Which attributes each change of state takes, and the values that they may have.

use crate::abi::*;
use crate::error::{Refusal, Result, at_most, only_bits, require};
use crate::objects::codes::MTUS;
use crate::objects::device::PORT;
use crate::objects::limits::MAX_RD_ATOMIC;

/// The attributes that going from `from` to `to` needs, and those that it allows as well.
fn connected_masks(from: u32, to: u32) -> Option<(u32, u32)> {
    let port = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    let live = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    Some(match (from, to) {
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (port, 0),
        // With more address vectors (10.8.1), and a tag's own sequence numbers (10.3).
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, port | IBV_QP_AV | IBV_QP_RQ_PSN | IBV_QP_SQ_PSN),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER,
            // `Paths` insists on an address vector, now or earlier.
            IBV_QP_AV | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX,
        ),
        (IBV_QPS_RTR, IBV_QPS_RTR) => (0, IBV_QP_SQ_PSN),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (
            IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_SQ_PSN
                | IBV_QP_MAX_QP_RD_ATOMIC,
            live,
        ),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, live),
        _ => return None,
    })
}

/// Like [`connected_masks`], for a datagram queue pair.
fn datagram_masks(from: u32, to: u32) -> Option<(u32, u32)> {
    let port = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    Some(match (from, to) {
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (port, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, port),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, IBV_QP_QKEY),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_QKEY),
        _ => return None,
    })
}

/// Refuses a change that verbs does not allow, and otherwise gives the new state.
pub(super) fn check_transition(
    is_ud: bool,
    from: u32,
    attr: &ibv_qp_attr,
    mask: u32,
) -> Result<u32> {
    let absent = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE | IBV_QP_CAP | IBV_QP_RATE_LIMIT;
    only_bits("attr_mask", mask, !absent)?;
    let to = if mask & IBV_QP_STATE == 0 { from } else { attr.qp_state };
    if (from, to) == (IBV_QPS_RTS, IBV_QPS_SQD) {
        return Err(Refusal::unsupported("`qp_state` SQD"));
    }
    require!(
        mask & IBV_QP_CUR_STATE == 0 || attr.cur_qp_state == from,
        "`cur_qp_state` is {}, and the state is {from}",
        attr.cur_qp_state
    );
    let masks = if is_ud { datagram_masks } else { connected_masks };
    let (needed, allowed) = masks(from, to)
        .ok_or_else(|| Refusal::invalid(format_args!("`qp_state` {to} cannot follow {from}")))?;
    let (missing, extra) = (needed & !mask, mask & !(needed | allowed));
    let extra = extra & !(IBV_QP_STATE | IBV_QP_CUR_STATE);
    require!(missing == 0, "`attr_mask` lacks {missing:#x} to go from state {from} to {to}");
    require!(extra == 0, "`attr_mask` may not have {extra:#x} to go from state {from} to {to}");
    Ok(to)
}

/// `current`, with the fields of `attr` that `mask` names. The others may hold anything.
pub(super) fn merge(
    mut current: ibv_qp_attr,
    attr: &ibv_qp_attr,
    mask: u32,
) -> Result<ibv_qp_attr> {
    macro_rules! fields {
        ($($bit:ident: $field:ident $(<= $limit:expr)?,)*) => {$(
            if mask & $bit != 0 {
                $(at_most(stringify!($field), attr.$field, $limit)?;)?
                current.$field = attr.$field;
            }
        )*};
    }
    fields! {
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_PKEY_INDEX: pkey_index <= 0,
        IBV_QP_PORT: port_num,
        IBV_QP_QKEY: qkey,
        IBV_QP_AV: ah_attr,
        IBV_QP_PATH_MTU: path_mtu <= MTUS.len(),
        IBV_QP_TIMEOUT: timeout <= 31,
        IBV_QP_RETRY_CNT: retry_cnt <= 7,
        IBV_QP_RNR_RETRY: rnr_retry <= 7,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic <= MAX_RD_ATOMIC,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic <= MAX_RD_ATOMIC,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer <= 31,
        IBV_QP_DEST_QPN: dest_qp_num,
    }
    require!(mask & IBV_QP_PORT == 0 || attr.port_num == PORT, "`port_num` is not {PORT}");
    require!(mask & IBV_QP_PATH_MTU == 0 || attr.path_mtu > 0, "`path_mtu` is zero");
    Ok(current)
}
