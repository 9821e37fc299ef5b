//! Memory windows.

use std::sync::Arc;

use metaroce_verbs::{self as verbs, Key, MwBind, MwType, WrOpcode};

use super::codes::rights;
use super::handle::{Object, Visible};
use super::mr::Mr;
use super::pd::Pd;
use super::qp::Request;
use crate::abi::*;
use crate::error::{Refusal, Result};

/// The part of a window's key that the program chooses.
const OWN_BYTE: u32 = 0xff;

#[repr(C)]
pub(crate) struct Mw {
    c: Visible<ibv_mw>,
    inner: verbs::Mw,
    kind: MwType,
    pd: Arc<Pd>,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_mw`.
unsafe impl Object for Mw {
    type C = ibv_mw;

    fn is_inherited(&self) -> bool {
        self.pd.is_inherited()
    }
}

impl Mw {
    pub(crate) fn new(pd: Arc<Pd>, code: u32) -> Result<Arc<Self>> {
        let kind = match code {
            IBV_MW_TYPE_1 => MwType::One,
            IBV_MW_TYPE_2 => MwType::Two,
            _ => return Err(Refusal::invalid(format_args!("`type` is {code}"))),
        };
        let inner = pd.inner.alloc_mw(kind)?;
        let (context, rkey) = (pd.context.as_c(), inner.rkey().0);
        let c = Visible::new(ibv_mw { context, pd: pd.as_c(), rkey, handle: 0, kind: code });
        Ok(Arc::new(Self { c, inner, kind, pd }))
    }

    /// Its key, with the lowest byte taken from `wanted`.
    pub(crate) fn key_like(&self, wanted: u32) -> u32 {
        self.inner.rkey().0 & !OWN_BYTE | wanted & OWN_BYTE
    }

    /// Makes `request` bind the window to the part of `mr` that `info` names. `kind` is the type of
    /// window that the program's call is meant for.
    pub(crate) fn bind(
        &self,
        request: &mut Request,
        (kind, rkey): (MwType, u32),
        mr: Option<&Mr>,
        info: &ibv_mw_bind_info,
    ) {
        let (lkey, access) = mr.map(Mr::key_and_access).unwrap_or((Key(0), 0));
        let (rkey, rights) = (Key(self.key_like(rkey)), rights(info.mw_access_flags));
        let mut grant = MwBind::new(rkey, lkey, info.addr, info.length as usize, rights);
        grant.zero_based = info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
        request.wr.opcode = WrOpcode::BindMw(grant);
        if kind != self.kind {
            request.fail(IBV_WC_MW_BIND_ERR, "the window is of the other type");
        } else if info.length > 0 && access & IBV_ACCESS_MW_BIND == 0 {
            request.fail(IBV_WC_MW_BIND_ERR, "the region lacks IBV_ACCESS_MW_BIND");
        }
    }
}
