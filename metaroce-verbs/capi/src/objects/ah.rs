//! Address handles, which unreliable datagrams are sent with.

use std::sync::Arc;

use metaroce_verbs::{self as verbs, Grh, QKey, UdTarget};

use super::codes::{gid_of, split_number};
use super::device::Device;
use super::handle::{Object, Visible};
use super::limits::Quota;
use super::pd::Pd;
use crate::abi::*;
use crate::error::{Refusal, Result, require};

#[repr(C)]
pub(crate) struct Ah {
    c: Visible<ibv_ah>,
    inner: verbs::Ah,
    pub pd: Arc<Pd>,
    _place: Quota,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_ah`.
unsafe impl Object for Ah {
    type C = ibv_ah;

    fn is_inherited(&self) -> bool {
        self.pd.is_inherited()
    }
}

impl Ah {
    pub(crate) fn new(pd: Arc<Pd>, attr: &ibv_ah_attr) -> Result<Arc<Self>> {
        require!(attr.is_global != 0 || attr.dlid != 0, "`ah_attr` has neither a GID nor a LID");
        let device = pd.context.device;
        let (port, addr) = device.route(attr)?;
        let from = device.config.planes[usize::from(port)].addr;
        require!(from.is_ipv4() == addr.is_ipv4(), "the source GID, {from}, cannot reach {addr}");
        let mut inner = pd.inner.context().create_ah(addr)?;
        inner.port = port;
        if attr.is_global != 0 && attr.grh.traffic_class != 0 {
            inner.dscp = attr.grh.traffic_class >> 2;
        }
        let c = Visible::new(ibv_ah { context: pd.context.as_c(), pd: pd.as_c(), handle: 0 });
        let _place = pd.context.quotas.ahs.take("address handles")?;
        Ok(Arc::new(Self { c, inner, pd, _place }))
    }

    /// Whom a datagram with this handle is for.
    pub(crate) fn target(&self, qp_num: u32, qkey: u32) -> UdTarget {
        UdTarget { ah: self.inner, qp_num: split_number(qp_num).0, qkey: QKey(qkey) }
    }
}

/// The way back to the sender of the datagram that `wc` completes, and that begins with `grh`.
pub(crate) fn way_back(
    device: &Device,
    port_num: u8,
    wc: &ibv_wc,
    grh: &[u8],
) -> Result<ibv_ah_attr> {
    let grh = Grh::from_bytes(grh).filter(|_| wc.wc_flags & IBV_WC_GRH != 0);
    let grh = grh.ok_or_else(|| Refusal::invalid("`wc` and `grh` are not those of a datagram"))?;
    let plane = device.config.planes.iter().position(|plane| plane.addr == grh.destination);
    let plane = plane.ok_or_else(|| Refusal::new(libc::ENOENT, "`grh` names no GID of ours"))?;
    let mut attr = ibv_ah_attr { is_global: 1, port_num, ..Default::default() };
    attr.grh.sgid_index = device.plane(port_num, plane as u8)?;
    (attr.grh.dgid, attr.grh.hop_limit) = (gid_of(grh.source), u8::MAX);
    Ok(attr)
}
