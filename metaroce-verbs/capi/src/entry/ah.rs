//! Address handles.

use metaroce_verbs::Grh;

use crate::abi::*;
use crate::export::{MinusOne, Status, export};
use crate::objects::ah::{Ah, way_back};
use crate::objects::context::Context;
use crate::objects::handle::Object;
use crate::objects::pd::Pd;
use crate::pointer::{input, inputs, output};

export! {
    "IBVERBS_1.1" fn ibv_create_ah(pd: *mut ibv_pd, attr: *const ibv_ah_attr) -> *mut ibv_ah {
        // SAFETY: the verbs contract.
        unsafe { Ah::new(Pd::share(pd)?, input(attr)?) }.map(Ah::publish)
    }

    "IBVERBS_1.1" fn ibv_init_ah_from_wc(
        context: *mut ibv_context,
        port_num: u8,
        wc: *const ibv_wc,
        grh: *const u8,
        attr: *mut ibv_ah_attr,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe {
            let device = Context::from_c(context)?.device;
            output(attr, way_back(device, port_num, input(wc)?, inputs(grh, Grh::LEN)?)?)
        }?;
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_create_ah_from_wc(
        pd: *mut ibv_pd,
        wc: *const ibv_wc,
        grh: *const u8,
        port_num: u8,
    ) -> *mut ibv_ah {
        // SAFETY: the verbs contract.
        unsafe {
            let pd = Pd::share(pd)?;
            let attr = way_back(pd.context.device, port_num, input(wc)?, inputs(grh, Grh::LEN)?)?;
            Ok(Ah::new(pd, &attr)?.publish())
        }
    }

    "IBVERBS_1.1" fn ibv_destroy_ah(ah: *mut ibv_ah) -> Status {
        // SAFETY: the verbs contract.
        unsafe { Ah::release(ah) }
    }
}
