//! Protection domains.

use std::sync::Arc;

use metaroce_verbs as verbs;

use super::context::Context;
use super::handle::{Object, Visible};
use super::limits::Quota;
use crate::abi::ibv_pd;
use crate::error::Result;

#[repr(C)]
pub(crate) struct Pd {
    c: Visible<ibv_pd>,
    pub inner: verbs::Pd,
    pub context: Arc<Context>,
    _place: Quota,
}

// SAFETY: it is `repr(C)` and starts with an `ibv_pd`.
unsafe impl Object for Pd {
    type C = ibv_pd;

    fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }
}

impl Pd {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let c = Visible::new(ibv_pd { context: context.as_c(), handle: 0 });
        let _place = context.quotas.pds.take("protection domains")?;
        Ok(Arc::new(Self { c, inner: context.start()?.alloc_pd(), context, _place }))
    }
}
