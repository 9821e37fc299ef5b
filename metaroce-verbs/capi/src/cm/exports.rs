//! The C functions. Each only unwraps its arguments.

use std::ffi::{c_char, c_int, c_void};

use super::abi::*;
use super::addrinfo::{self, Failure};
use super::connection::{self, ConnParam, bytes};
use super::key::{ChannelKey, IdKey};
use super::{address, endpoint, event, lifecycle, queues, service, sockaddr, transition};
use crate::abi::*;
use crate::error::{Refusal, Result, require};
use crate::export::{MinusOne, Plain, export, guard, refused, version};
use crate::pointer::{input, output};

type Id = *mut rdma_cm_id;
type Channel = *mut rdma_event_channel;
type Devices = [*mut ibv_context; 2];

/// Exports calls whose first argument is an id, and which give zero or -1. Their bodies see the id
/// as an [`IdKey`].
macro_rules! on_id {
    ($($version:literal fn $name:ident($id:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {
        export! {$(
            $version fn $name($id: Id $(, $arg: $type)*) -> MinusOne {
                let $id = IdKey::of($id);
                #[allow(unused_unsafe, reason = "not every body follows a pointer")]
                // SAFETY: the verbs contract.
                unsafe { $body }?;
                Ok(0)
            }
        )*}
    };
}

/// Exports calls that a peer answers. On a synchronous id they then wait for that, in a second step
/// so that the thread can be cancelled meanwhile. Their bodies say whether an answer will come.
macro_rules! answered {
    ($(fn $name:ident($id:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($id: Id $(, $arg: $type)*) -> MinusOne {
            let $id = IdKey::of($id);
            #[allow(unused_unsafe, reason = "not every body follows a pointer")]
            // SAFETY: the verbs contract.
            match guard(stringify!($name), || Ok(unsafe { $body }?.into())) {
                MinusOne(1) => guard(stringify!($name), || event::complete($id).map(|()| 0)),
                outcome => outcome,
            }
        }
        version!($name, "RDMACM_1.0");
    )*};
}

answered! {
    fn rdma_connect(id, param: *const rdma_conn_param) { connection::connect(id, ConnParam::read(param)) }
    fn rdma_accept(id, param: *const rdma_conn_param) { connection::accept(id, ConnParam::read(param)) }
    fn rdma_disconnect(id) { connection::disconnect(id) }
}

/// Stores what `make` makes, which is called only if there is a place for it.
unsafe fn deliver<T, E>(
    place: *mut T,
    make: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<c_int>
where
    Refusal: From<E>,
{
    require!(!place.is_null(), "the place for the result is null");
    // SAFETY: the verbs contract.
    unsafe { output(place, make()?) }.map(|()| 0)
}

on_id! {
    "RDMACM_1.0" fn rdma_destroy_id(id) { lifecycle::destroy(id) }
    "RDMACM_1.0" fn rdma_migrate_id(id, channel: Channel) { lifecycle::migrate(id, channel) }
    "RDMACM_1.0" fn rdma_set_option(id, level: c_int, name: c_int, value: *const c_void, len: usize) {
        lifecycle::set_option(id, level, name, bytes(value, len))
    }

    "RDMACM_1.0" fn rdma_bind_addr(id, addr: *const libc::sockaddr) {
        address::bind(id, sockaddr::read(addr)?)
    }
    "RDMACM_1.0" fn rdma_resolve_addr(id, from: *const libc::sockaddr, to: *const libc::sockaddr) {
        address::resolve_addr(id, sockaddr::read(from)?, sockaddr::read(to)?)
    }
    "RDMACM_1.0" fn rdma_resolve_route(id) { address::resolve_route(id) }

    "RDMACM_1.0" fn rdma_listen(id, backlog: c_int) { address::listen(id, backlog) }
    "RDMACM_1.0" fn rdma_get_request(id, request: *mut Id) {
        deliver(request, || endpoint::get_request(id))
    }
    "RDMACM_1.0" fn rdma_reject(id, data: *const c_void, len: u8) {
        connection::reject(id, bytes(data, len.into()))
    }
    "RDMACM_1.2" fn rdma_establish(id) { connection::establish(id) }
    "RDMACM_1.0" fn rdma_notify(id) { connection::notify(id) }

    "RDMACM_1.0" fn rdma_create_qp(id, pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) {
        queues::create_qp(id, pd, attr)
    }
    "RDMACM_1.0" fn rdma_create_qp_ex(id, attr: *mut ibv_qp_init_attr_ex) {
        queues::create_extended_qp(id, attr)
    }
    "RDMACM_1.0" fn rdma_create_srq(id, pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) {
        queues::create_srq(id, pd, attr)
    }
    "RDMACM_1.0" fn rdma_create_srq_ex(id, attr: *mut ibv_srq_init_attr_ex) {
        queues::create_extended_srq(id, attr)
    }
    "RDMACM_1.2" fn rdma_init_qp_attr(id, attr: *mut ibv_qp_attr, mask: *mut u32) {
        let state = input(attr)?.qp_state;
        let (values, bits) = service::with(|manager| transition::qp_attr(manager.id(id)?, state))?;
        output(attr, values).and(output(mask, bits))
    }
    // In C these three return nothing, and their callers ignore the register.
    "RDMACM_1.0" fn rdma_destroy_qp(id) { queues::destroy_qp(id) }
    "RDMACM_1.0" fn rdma_destroy_srq(id) { queues::destroy_srq(id) }
    "RDMACM_1.0" fn rdma_destroy_ep(id) { endpoint::destroy(id) }
}

export! {
    "RDMACM_1.0" fn rdma_create_event_channel() -> Channel { Ok(lifecycle::create_channel()?) }
    "RDMACM_1.0" fn rdma_destroy_event_channel(channel: Channel) -> () { Ok(lifecycle::destroy_channel(channel)?) }

    "RDMACM_1.0" fn rdma_get_cm_event(channel: Channel, event: *mut *mut rdma_cm_event) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { deliver(event, || event::next(ChannelKey::of(channel))) }
    }
    "RDMACM_1.0" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> MinusOne {
        Ok(event::acknowledge(event).map(|()| 0)?)
    }
    "RDMACM_1.0" fn rdma_event_str(event: c_int) -> *const c_char { Ok(event::name(event).as_ptr()) }

    "RDMACM_1.0" fn rdma_create_id(channel: Channel, id: *mut Id, context: *mut c_void, ps: c_int) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe { deliver(id, || lifecycle::create(channel, context, ps)) }
    }
    "RDMACM_1.0" fn rdma_create_ep(
        id: *mut Id,
        info: *const rdma_addrinfo,
        pd: *mut ibv_pd,
        attr: *mut ibv_qp_init_attr,
    ) -> MinusOne {
        // SAFETY: the verbs contract.
        unsafe {
            let info = input(info)?;
            deliver(id, || endpoint::create(info, pd, attr.as_mut()))
        }
    }
    "RDMACM_1.0" fn rdma_get_src_port(id: Id) -> Plain<u16> { Ok(address::port(IdKey::of(id), |id| id.local)) }
    "RDMACM_1.0" fn rdma_get_dst_port(id: Id) -> Plain<u16> { Ok(address::port(IdKey::of(id), |id| id.remote)) }

    "RDMACM_1.0" fn rdma_get_devices(count: *mut c_int) -> *mut Devices {
        let verbs = service::with(|manager| Ok(manager.device.verbs));
        // SAFETY: by the verbs contract it is null, which is allowed, or writable.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = verbs.is_ok().into();
        }
        Ok(Box::into_raw(Box::new([verbs?, std::ptr::null_mut()])))
    }
    "RDMACM_1.0" fn rdma_free_devices(list: *mut Devices) -> () {
        // SAFETY: by the verbs contract it is null or the box that the function above made.
        drop((!list.is_null()).then(|| unsafe { Box::from_raw(list) }));
        Ok(())
    }

    "RDMACM_1.0" fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: *const rdma_addrinfo,
        result: *mut *mut rdma_addrinfo,
    ) -> MinusOne {
        require!(!result.is_null(), "`res` is null");
        // SAFETY: the verbs contract.
        unsafe {
            match addrinfo::get(node, service, hints.as_ref()) {
                Ok(info) => output(result, info).map(|()| 0),
                Err(Failure::Lookup(code)) => Ok(code),
                Err(Failure::System(errno)) => Err(errno.into()),
            }
        }
    }
    "RDMACM_1.0" fn rdma_freeaddrinfo(info: *mut rdma_addrinfo) -> () {
        // SAFETY: the verbs contract.
        unsafe { addrinfo::free(info) };
        Ok(())
    }
}

refused! {
    "RDMACM_1.0" MinusOne: rdma_join_multicast rdma_leave_multicast;
    "RDMACM_1.1" MinusOne: rdma_join_multicast_ex;
    "RDMACM_1.3" MinusOne: rdma_reject_ece rdma_set_local_ece rdma_get_remote_ece;
    "RDMACM_1.4" MinusOne: rdma_resolve_addrinfo rdma_query_addrinfo rdma_write_cm_event;
    "RDMACM_1.5" MinusOne: repoll_create repoll_ctl repoll_wait;
    "RDMACM_1.0" MinusOne: rsocket rbind rlisten raccept rconnect rshutdown rclose rpoll rselect
        rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl riounmap;
    "RDMACM_1.0" MinusOne<isize>: rrecv rrecvfrom rrecvmsg rsend rsendto rsendmsg rread rreadv
        rwrite rwritev riomap riowrite;
}
