//! An id: what the application sees of it, and what we know.

use std::net::SocketAddr;

use metaroce_verbs::Mtu;
use nix::errno::Errno;

use super::abi::*;
use super::device::Device;
use super::errno::Result;
use super::key::{ChannelKey, IdKey};
use super::protocol::{Key, Offer, Params};
use super::sockaddr;
use super::sockets::Sockets;
use crate::abi::{IBV_QPT_RC, IBV_QPT_UD, ibv_pd, ibv_qp_init_attr};
use crate::objects::attributes::PKEY;
use crate::objects::codes::{gid_of, mtu_code};
use crate::objects::device::PORT;

pub(super) const HOP_LIMIT: u8 = 64;

/// How a listening endpoint makes the queue pairs of its requests.
#[derive(Clone, Copy)]
pub(super) struct Template(pub *mut ibv_pd, pub ibv_qp_init_attr);

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Template {}

/// How far an id has come, as the application knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening {
        backlog: usize,
    },
    AddrResolved,
    RouteResolved,
    Connecting,
    /// It awaits `rdma_accept`.
    Requested,
    /// It awaits `rdma_establish`.
    Responded,
    Connected,
    Disconnected,
    /// Set-up failed, or has ended with no connection.
    Finished,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) tos: u8,
    pub(super) v6_only: bool,
    pub(super) ack_timeout: Option<u8>,
}

/// What an `rdma_cm_id` points to, in one allocation.
#[repr(C)]
#[derive(Default)]
pub(super) struct Public {
    pub(super) id: rdma_cm_id,
    pub(super) path: ibv_sa_path_rec,
}

pub(super) struct Id {
    pub(super) key: IdKey,
    pub(super) channel: ChannelKey,
    /// Whether calls wait for their events, on a channel that is the id's own.
    pub(super) synchronous: bool,
    pub(super) datagram: bool,
    pub(super) phase: Phase,
    pub(super) options: Options,
    pub(super) local: Option<SocketAddr>,
    pub(super) remote: Option<SocketAddr>,
    /// The plane of `local`, unless that is a wildcard.
    pub(super) plane: Option<usize>,
    /// The port that it is bound to.
    pub(super) sockets: Option<Sockets>,
    pub(super) session: Option<Key>,
    pub(super) psn: u32,
    pub(super) mtu: Mtu,
    pub(super) params: Params,
    pub(super) peer: Option<Offer>,
    pub(super) template: Option<Template>,
}

impl Id {
    pub(super) fn new(channel: ChannelKey, datagram: bool, mtu: Mtu) -> Self {
        let mut public = Box::<Public>::default();
        public.id.channel = channel.as_ptr();
        (public.id.ps, public.id.qp_type) =
            if datagram { (RDMA_PS_UDP, IBV_QPT_UD) } else { (RDMA_PS_TCP, IBV_QPT_RC) };
        let key = IdKey::of(Box::into_raw(public).cast());
        Self {
            key,
            channel,
            synchronous: false,
            datagram,
            phase: Phase::Idle,
            options: Options::default(),
            local: None,
            remote: None,
            plane: None,
            sockets: None,
            session: None,
            psn: getrandom::u32().unwrap_or_default() & 0x00ff_ffff,
            mtu,
            params: Params::default(),
            peer: None,
            template: None,
        }
    }

    /// The application's side of it.
    pub(super) fn public(&mut self) -> &mut Public {
        // SAFETY: it lives as long as `self`, and the application leaves it alone during a call.
        unsafe { &mut *self.key.as_ptr().cast() }
    }

    pub(super) fn require(&mut self, phase: Phase) -> Result<&mut Self> {
        if self.phase == phase { Ok(self) } else { Err(Errno::EINVAL) }
    }

    /// Copies what is known of its addresses to where the application reads them.
    pub(super) fn publish(&mut self, device: &Device) {
        let (local, remote, has_plane) = (self.local, self.remote, self.plane.is_some());
        let has_route = !matches!(self.phase, Phase::Bound | Phase::AddrResolved);
        let (mtu, traffic_class) = (mtu_code(self.mtu) as u8, self.options.tos);
        let public = self.public();
        let route = &mut public.id.route;
        if let Some(local) = local {
            route.addr.src_storage = sockaddr::store(local).0;
            route.addr.sgid = gid_of(local.ip());
        }
        if let Some(remote) = remote {
            route.addr.dst_storage = sockaddr::store(remote).0;
            route.addr.dgid = gid_of(remote.ip());
        }
        if has_route {
            public.path = ibv_sa_path_rec {
                dgid: route.addr.dgid,
                sgid: route.addr.sgid,
                hop_limit: HOP_LIMIT,
                traffic_class,
                reversible: 1,
                numb_path: 1,
                pkey: PKEY,
                mtu,
                ..ibv_sa_path_rec::default()
            };
            (route.path_rec, route.num_paths) = (&raw mut public.path, 1);
        }
        if has_plane && public.id.verbs.is_null() {
            route.addr.pkey = PKEY;
            (public.id.verbs, public.id.pd, public.id.port_num) =
                (device.verbs, device.default_pd, PORT);
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: `new` made the box, and nothing else frees it.
        drop(unsafe { Box::<Public>::from_raw(self.key.as_ptr().cast()) });
    }
}
