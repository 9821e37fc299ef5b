//! Posting lists of work requests.

use metaroce_verbs::{Key, MwType, RemoteAddr, SgList, Sge, WrOpcode};

use crate::abi::*;
use crate::error::{Refusal, Result, at_most, require};
use crate::export::{Status, callback};
use crate::objects::ah::Ah;
use crate::objects::handle::Object;
use crate::objects::mr::Mr;
use crate::objects::mw::Mw;
use crate::objects::qp::{Qp, Request};
use crate::objects::srq::Srq;
use crate::pointer::{input, inputs, output};

/// Posts each receive of a list. The first that is refused is stored in `bad`.
///
/// # Safety
///
/// The verbs contract.
unsafe fn each_receive(
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    post: impl Fn(&ibv_recv_wr) -> Result<()>,
) -> Result<()> {
    let mut pointer = first;
    // SAFETY: the caller's promise.
    while let Some(request) = unsafe { pointer.as_ref() } {
        if let Err(refusal) = post(request) {
            // SAFETY: the caller's promise. A program that gave no `bad` still gets the refusal.
            let _ = unsafe { output(bad, pointer) };
            return Err(refusal);
        }
        pointer = request.next;
    }
    Ok(())
}

pub(super) fn regions(entries: &[ibv_sge]) -> SgList {
    let region = |sge: &ibv_sge| Sge::Region {
        lkey: Key(sge.lkey),
        addr: sge.addr,
        length: sge.length as usize,
    };
    entries.iter().map(region).collect()
}

/// The entries of a request, if there are no more than `max_sge`.
///
/// # Safety
///
/// `list` has `count` entries.
pub(super) unsafe fn entries<'a>(
    list: *const ibv_sge,
    count: impl Into<i64>,
    max_sge: u32,
) -> Result<&'a [ibv_sge]> {
    // SAFETY: the caller's promise.
    unsafe { inputs(list, at_most("num_sge", count, max_sge as usize)?) }
}

fn opcode(wr: &ibv_send_wr) -> Result<WrOpcode> {
    // The bytes of an immediate go on the wire as they are (8.4).
    let imm = u32::from_be(wr.imm_data);
    let rdma = RemoteAddr { addr: wr.remote_addr, rkey: Key(wr.rdma_rkey()) };
    let remote = RemoteAddr { addr: wr.remote_addr, rkey: Key(wr.atomic_rkey) };
    Ok(match wr.opcode {
        IBV_WR_SEND => WrOpcode::Send,
        IBV_WR_SEND_WITH_IMM => WrOpcode::SendWithImm(imm),
        IBV_WR_SEND_WITH_INV => WrOpcode::SendWithInv(Key(wr.imm_data)),
        IBV_WR_LOCAL_INV => WrOpcode::LocalInv(Key(wr.imm_data)),
        IBV_WR_RDMA_WRITE => WrOpcode::RdmaWrite(rdma),
        IBV_WR_RDMA_WRITE_WITH_IMM => WrOpcode::RdmaWriteWithImm(rdma, imm),
        IBV_WR_RDMA_READ => WrOpcode::RdmaRead(rdma),
        IBV_WR_DRIVER1 => WrOpcode::RdmaReadWithImm(rdma, imm),
        IBV_WR_ATOMIC_FETCH_AND_ADD => {
            WrOpcode::AtomicFetchAndAdd { remote, add: wr.compare_add() }
        }
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            WrOpcode::AtomicCmpAndSwp { remote, compare: wr.compare_add(), swap: wr.swap }
        }
        other => return Err(Refusal::unsupported(format_args!("`opcode` {other}"))),
    })
}

/// A copy of the bytes in `pieces`.
///
/// # Safety
///
/// Each piece is readable.
pub(super) unsafe fn inline(
    qp: &Qp,
    pieces: impl Iterator<Item = ibv_data_buf> + Clone,
) -> Result<SgList> {
    let len = pieces.clone().fold(0, |sum, piece| piece.length.saturating_add(sum));
    let limit = qp.cap.max_inline_data as usize;
    require!(len <= limit, "{len} inline bytes are above `max_inline_data`, {limit}");
    // SAFETY: the caller's promise.
    let mut parts = pieces.map(|piece| unsafe { inputs(piece.addr, piece.length) });
    let first = parts.next().transpose()?.unwrap_or_default();
    if first.len() == len {
        return Ok(first.into());
    }
    let mut bytes = first.to_vec();
    for part in parts {
        bytes.extend(part?);
    }
    Ok(bytes.into())
}

/// The request that binds `mw` under a new key. It also stores that key in the program's `ibv_mw`.
///
/// # Safety
///
/// The verbs contract.
pub(super) unsafe fn bind(
    (wr_id, flags): (u64, u32),
    mw: *mut ibv_mw,
    (kind, rkey): (MwType, u32),
    info: &ibv_mw_bind_info,
) -> Result<Request> {
    let mut request = Request::new(wr_id, WrOpcode::Send, flags);
    // SAFETY: the caller's promise, by which no other thread uses the window meanwhile.
    unsafe {
        let (window, mr) = (Mw::from_c(mw)?, Mr::share_optional(info.mr)?);
        window.bind(&mut request, (kind, rkey), mr.as_deref(), info);
        (*mw).rkey = window.key_like(rkey);
    }
    Ok(request)
}

/// # Safety
///
/// The verbs contract.
unsafe fn request(qp: &Qp, wr: &ibv_send_wr) -> Result<Request> {
    if wr.opcode == IBV_WR_BIND_MW && !qp.is_ud() {
        let key = (MwType::Two, wr.mw_rkey);
        // SAFETY: the caller's promise.
        return unsafe { bind((wr.wr_id, wr.send_flags), wr.mw, key, &wr.bind_info) };
    }
    let mut request = Request::new(wr.wr_id, opcode(wr)?, wr.send_flags);
    if wr.opcode == IBV_WR_LOCAL_INV && !qp.is_ud() {
        return Ok(request);
    }
    // SAFETY: the caller's promise.
    let entries = unsafe { entries(wr.sg_list, wr.num_sge, qp.cap.max_send_sge) }?;
    // The flag means nothing on a request that fetches.
    let sends = wr.opcode < IBV_WR_RDMA_READ || wr.opcode == IBV_WR_SEND_WITH_INV;
    request.wr.sg_list = if sends && wr.send_flags & IBV_SEND_INLINE != 0 {
        let piece = |sge: &ibv_sge| ibv_data_buf {
            addr: std::ptr::with_exposed_provenance(sge.addr as usize),
            length: sge.length as usize,
        };
        // SAFETY: the caller's promise.
        unsafe { inline(qp, entries.iter().map(piece)) }?
    } else {
        regions(entries)
    };
    if qp.is_ud() {
        let (ah, qp_num, qkey) = wr.ud();
        // SAFETY: the caller's promise.
        qp.address(&mut request, &*unsafe { Ah::from_c(ah) }?, (qp_num, qkey))?;
    }
    Ok(request)
}

callback! {
    fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> Status {
        // SAFETY: the verbs contract covers the queue pair, the list and each request's entries.
        unsafe {
            let list = std::iter::successors(first.as_ref(), |wr| wr.next.as_ref());
            let posted = Qp::from_c(qp).map_err(|refusal| (0, refusal));
            let posted = posted.and_then(|qp| qp.post_sends(list.map(|wr| request(&qp, wr)), false));
            posted.map_err(|(count, refusal)| {
                let _ = output(bad, (0..count).fold(first, |wr, _| (*wr).next));
                refusal
            })
        }
    }

    fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, asked: *const ibv_mw_bind) -> Status {
        // SAFETY: the verbs contract.
        unsafe {
            let (qp, asked, before) = (Qp::from_c(qp)?, input(asked)?, input(mw)?.rkey);
            require!(!qp.is_ud(), "a UD queue pair binds no window");
            let key = (MwType::One, before.wrapping_add(1));
            let request = bind((asked.wr_id, asked.send_flags), mw, key, &asked.bind_info);
            qp.post_sends(std::iter::once(request), true).map_err(|(_, refusal)| {
                (*mw).rkey = before;
                refusal
            })
        }
    }

    fn post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> Status {
        // SAFETY: the verbs contract covers the queue pair, the list and each request's entries.
        unsafe {
            each_receive(first, bad, |wr| {
                let qp = Qp::from_c(qp)?;
                qp.post_recv(wr.wr_id, regions(entries(wr.sg_list, wr.num_sge, qp.cap.max_recv_sge)?))
            })
        }
    }

    fn post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> Status {
        // SAFETY: the verbs contract covers the queue, the list and each request's entries.
        unsafe {
            each_receive(first, bad, |wr| {
                let srq = Srq::from_c(srq)?;
                srq.post(wr.wr_id, regions(entries(wr.sg_list, wr.num_sge, srq.attr().max_sge)?))
            })
        }
    }
}
