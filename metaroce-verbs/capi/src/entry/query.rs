//! Asking about the device, its port and its counters.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;

use crate::abi::*;
use crate::error::{Refusal, Result, require};
use crate::export::{MinusOne, Negated, Status, callback, export};
use crate::objects::attributes::{self, PKEY, device_attr, gid_entry};
use crate::objects::context::Context;
use crate::objects::device::{Device, PORT};
use crate::objects::handle::Object;
use crate::pointer::{output, output_sized};

fn port_attr(context: &Context, port_num: u8) -> Result<ibv_port_attr> {
    context.device.plane(port_num, 0)?;
    let up = context.running().is_none_or(|running| running.is_any_link_up());
    Ok(attributes::port_attr(context.device, up))
}

/// # Safety
///
/// The verbs contract.
unsafe fn device_of(context: *mut ibv_context) -> Result<&'static Device> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Context::inherited(context) }?.device)
}

callback! {
    fn query_port(
        context: *mut ibv_context,
        port_num: u8,
        attr: *mut ibv_port_attr,
        size: usize,
    ) -> Status {
        // SAFETY: the verbs contract, by which `attr` has `size` bytes.
        unsafe { output_sized(attr, size, &port_attr(&*Context::from_c(context)?, port_num)?) }
    }

    fn query_device_ex(
        context: *mut ibv_context,
        comp_mask: *const u32,
        attr: *mut ibv_device_attr_ex,
        size: usize,
    ) -> Status {
        // SAFETY: the verbs contract.
        let (device, comp_mask) = unsafe { (device_of(context)?, comp_mask.as_ref()) };
        require!(comp_mask.is_none_or(|&mask| mask == 0), "`comp_mask` is not zero");
        let orig_attr = device_attr(device);
        let extended = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: 1,
            ..Default::default()
        };
        // SAFETY: the verbs contract, by which `attr` has `size` bytes.
        unsafe { output_sized(attr, size, &extended) }
    }
}

export! {
    "IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> Status {
        // SAFETY: the verbs contract.
        unsafe { output(attr, device_attr(device_of(context)?)) }
    }

    /// For programs that were built when the structure ended at `flags`.
    "IBVERBS_1.1" fn ibv_query_port(
        context: *mut ibv_context,
        port_num: u8,
        attr: *mut ibv_port_attr,
    ) -> Status {
        let size = offset_of!(ibv_port_attr, port_cap_flags2);
        // SAFETY: the verbs contract.
        unsafe { output_sized(attr, size, &port_attr(&*Context::from_c(context)?, port_num)?) }
    }

    "IBVERBS_1.1" fn ibv_query_gid(
        context: *mut ibv_context,
        port_num: u8,
        index: u32,
        gid: *mut Gid,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { output(gid, gid_entry(device_of(context)?, port_num.into(), index)?.gid) }?;
        Ok(0)
    }

    "IBVERBS_1.11" fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port_num: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> Status {
        require!(flags == 0, "`flags` is not zero");
        // SAFETY: the verbs contract, by which `entry` has `size` bytes.
        unsafe { output_sized(entry, size, &gid_entry(device_of(context)?, port_num, index)?) }
    }

    /// Fails with the errno negated.
    "IBVERBS_1.11" fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        max_entries: usize,
        flags: u32,
        size: usize,
    ) -> Negated {
        // SAFETY: the verbs contract.
        let device = unsafe { device_of(context) }?;
        let count = device.config.planes.len();
        require!(flags == 0, "`flags` is not zero");
        require!(max_entries >= count, "`max_entries` is below the {count} GIDs");
        for index in 0..count {
            let entry = gid_entry(device, PORT.into(), index as u32)?;
            // SAFETY: by the verbs contract there are `max_entries` of `size` bytes each.
            unsafe { output_sized(entries.wrapping_byte_add(index * size), size, &entry) }?;
        }
        Ok(count as isize)
    }

    "IBVERBS_1.1" fn ibv_query_pkey(
        context: *mut ibv_context,
        port_num: u8,
        index: c_int,
        pkey: *mut u16,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { device_of(context) }?.plane(port_num, 0)?;
        require!(index == 0, "`index` is {index}, and there is one partition");
        // SAFETY: the verbs contract.
        unsafe { output(pkey, PKEY) }?;
        Ok(0)
    }

    "IBVERBS_1.5" fn ibv_get_pkey_index(context: *mut ibv_context, port_num: u8, pkey: u16) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { device_of(context) }?.plane(port_num, 0)?;
        (pkey == PKEY).then_some(0).ok_or(Refusal::quiet(libc::ENOENT))
    }
}

callback! {
    /// Private to rdma-core, where its symbol version changes with each release. So it has none
    /// here.
    #[unsafe(no_mangle)]
    fn ibv_query_gid_type(
        context: *mut ibv_context,
        port_num: u8,
        index: u32,
        gid_type: *mut u32,
    ) -> MinusOne {
        /// RoCE v2, as sysfs numbers it.
        const ROCE_V2: u32 = 1;
        // SAFETY: the verbs contract.
        gid_entry(unsafe { device_of(context) }?, port_num.into(), index)?;
        // SAFETY: the verbs contract.
        unsafe { output(gid_type, ROCE_V2) }?;
        Ok(0)
    }
}

export! {
    /// The one call of our own, which `include/metaroce.h` wraps.
    "METAROCE_1.0" fn metaroce_query_counter(
        context: *mut ibv_context,
        name: *const c_char,
        value: *mut u64,
    ) -> Status {
        require!(!name.is_null(), "`name` is null");
        // SAFETY: the verbs contract, by which `name` is a C string.
        let (context, name) = unsafe { (Context::from_c(context)?, CStr::from_ptr(name)) };
        let counters = context.running().map(|device| device.stats().counters).unwrap_or_default();
        let found = counters.iter().find(|(known, _)| known.as_bytes() == name.to_bytes());
        let unknown = || Refusal::new(libc::ENOENT, format_args!("`name` {name:?} is no counter"));
        // SAFETY: the verbs contract.
        unsafe { output(value, found.ok_or_else(unknown)?.1) }
    }
}
