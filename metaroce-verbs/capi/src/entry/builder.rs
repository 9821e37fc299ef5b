//! `ibv_wr_*`: requests built a call at a time, and posted together.

use metaroce_verbs::{Key, MwType, RemoteAddr, SgList, WrOpcode};

use super::post::{bind, entries, inline, regions};
use crate::abi::*;
use crate::error::{Refusal, Result};
use crate::export::{Status, callback, export};
use crate::objects::ah::Ah;
use crate::objects::handle::Object;
use crate::objects::qp::{Qp, Request};
use crate::pointer::{input, inputs};

/// Runs one step on the open batch, and keeps its refusal for the end.
///
/// # Safety
///
/// The verbs contract.
unsafe fn step(
    qp: *mut ibv_qp,
    step: impl FnOnce(&Qp, &mut Vec<Request>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let qp = unsafe { Qp::from_c(qp) }?;
    qp.draft()?.step(|draft| {
        if draft.refusal.is_none() {
            draft.refusal = step(&qp, &mut draft.requests).err();
        }
        Ok(())
    })
}

/// Adds the request that `make` makes of the `wr_id` and the flags that the program has set.
///
/// # Safety
///
/// As for [`step`].
unsafe fn begin(qp: *mut ibv_qp_ex, make: impl FnOnce(u64, u32) -> Result<Request>) -> Result<()> {
    // SAFETY: the caller's promise. `step` has checked `qp` before the closure runs.
    unsafe {
        step(qp.cast(), |this, requests| {
            if requests.len() >= this.cap.max_send_wr as usize {
                return Err(Refusal::new(libc::ENOMEM, "the batch is above `max_send_wr`"));
            }
            make((*qp).wr_id, (*qp).wr_flags).map(|request| requests.push(request))
        })
    }
}

/// Gives the newest request its data.
///
/// # Safety
///
/// As for [`step`].
unsafe fn fill(qp: *mut ibv_qp, data: impl FnOnce(&Qp) -> Result<SgList>) -> Result<()> {
    let fill = |qp: &Qp, requests: &mut Vec<Request>| {
        let request = requests.last_mut().ok_or_else(|| Refusal::invalid("data came first"))?;
        if request.stand_in.is_none() {
            request.wr.sg_list = data(qp)?;
        }
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { step(qp, fill) }
}

fn at(rkey: u32, addr: u64) -> RemoteAddr {
    RemoteAddr { addr, rkey: Key(rkey) }
}

/// Defines the functions that begin a request, and the table of all operations.
macro_rules! openers {
    ($($name:ident($($arg:ident: $type:ty),*) => $opcode:expr;)*) => {
        callback! {$(
            fn $name(qp: *mut ibv_qp_ex, $($arg: $type),*) -> () {
                // SAFETY: the verbs contract.
                unsafe { begin(qp, |wr_id, flags| Ok(Request::new(wr_id, $opcode, flags))) }
            }
        )*}

        pub(super) fn operations() -> ibv_qp_ex {
            let absent = wr_unsupported as Op;
            ibv_qp_ex {
                wr_start: wr_start as Op,
                wr_complete: wr_complete as Op,
                wr_abort: wr_abort as Op,
                wr_set_sge: wr_set_sge as Op,
                wr_set_sge_list: wr_set_sge_list as Op,
                wr_set_inline_data: wr_set_inline_data as Op,
                wr_set_inline_data_list: wr_set_inline_data_list as Op,
                $($name: $name as Op,)*
                wr_set_ud_addr: wr_set_ud_addr as Op,
                wr_bind_mw: wr_bind_mw as Op,
                wr_send_tso: absent,
                wr_set_xrc_srqn: absent,
                wr_atomic_write: absent,
                ..Default::default()
            }
        }
    };
}

openers! {
    wr_send() => WrOpcode::Send;
    wr_send_imm(imm: u32) => WrOpcode::SendWithImm(u32::from_be(imm));
    wr_send_inv(rkey: u32) => WrOpcode::SendWithInv(Key(rkey));
    wr_local_inv(rkey: u32) => WrOpcode::LocalInv(Key(rkey));
    wr_rdma_write(rkey: u32, addr: u64) => WrOpcode::RdmaWrite(at(rkey, addr));
    wr_rdma_write_imm(rkey: u32, addr: u64, imm: u32) =>
        WrOpcode::RdmaWriteWithImm(at(rkey, addr), u32::from_be(imm));
    wr_rdma_read(rkey: u32, addr: u64) => WrOpcode::RdmaRead(at(rkey, addr));
    wr_atomic_fetch_add(rkey: u32, addr: u64, add: u64) =>
        WrOpcode::AtomicFetchAndAdd { remote: at(rkey, addr), add };
    wr_atomic_cmp_swp(rkey: u32, addr: u64, compare: u64, swap: u64) =>
        WrOpcode::AtomicCmpAndSwp { remote: at(rkey, addr), compare, swap };
}

callback! {
    fn wr_start(qp: *mut ibv_qp) -> () {
        // SAFETY: the verbs contract.
        unsafe { Qp::from_c(qp) }?.draft()?.start(|draft| {
            draft.requests.clear();
            draft.refusal = None;
            Ok(())
        })
    }

    fn wr_bind_mw(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) -> () {
        // SAFETY: the verbs contract.
        unsafe { begin(qp, |wr_id, flags| bind((wr_id, flags), mw, (MwType::Two, rkey), input(info)?)) }
    }

    fn wr_unsupported(qp: *mut ibv_qp) -> () {
        // SAFETY: the verbs contract.
        unsafe { step(qp, |_, _| Err(Refusal::unsupported("an `ibv_wr_*` call of the batch"))) }
    }

    fn wr_set_ud_addr(qp: *mut ibv_qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) -> () {
        // SAFETY: the verbs contract.
        unsafe {
            step(qp, |qp, requests| {
                let request = requests.last_mut().ok_or_else(|| Refusal::invalid("`ah` came first"))?;
                qp.address(request, &*Ah::from_c(ah)?, (remote_qpn, remote_qkey))
            })
        }
    }

    fn wr_set_sge(qp: *mut ibv_qp, lkey: u32, addr: u64, length: u32) -> () {
        // SAFETY: the verbs contract.
        unsafe { fill(qp, |_| Ok(regions(&[ibv_sge { addr, length, lkey }]))) }
    }

    fn wr_set_sge_list(qp: *mut ibv_qp, num_sge: usize, list: *const ibv_sge) -> () {
        // SAFETY: the verbs contract.
        unsafe { fill(qp, |qp| entries(list, num_sge as i64, qp.cap.max_send_sge).map(regions)) }
    }

    fn wr_set_inline_data(qp: *mut ibv_qp, addr: *const u8, length: usize) -> () {
        // SAFETY: the verbs contract.
        unsafe { fill(qp, |qp| inline(qp, [ibv_data_buf { addr, length }].into_iter())) }
    }

    fn wr_set_inline_data_list(qp: *mut ibv_qp, count: usize, list: *const ibv_data_buf) -> () {
        // SAFETY: the verbs contract.
        unsafe { fill(qp, |qp| inline(qp, inputs(list, count)?.iter().copied())) }
    }

    fn wr_complete(qp: *mut ibv_qp) -> Status {
        // SAFETY: the verbs contract.
        let qp = unsafe { Qp::from_c(qp) }?;
        qp.draft()?.end(|draft| {
            draft.refusal.take().map_or(Ok(()), Err)?;
            qp.post_sends(draft.requests.drain(..).map(Ok), true).map_err(|(_, refusal)| refusal)
        })
    }

    fn wr_abort(qp: *mut ibv_qp) -> () {
        // SAFETY: the verbs contract.
        unsafe { Qp::from_c(qp) }?.draft()?.end(|_| Ok(()))
    }
}

export! {
    "IBVERBS_1.6" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
        // SAFETY: the verbs contract.
        unsafe { Qp::from_c(qp) }?.draft()?;
        Ok(qp.cast())
    }
}
