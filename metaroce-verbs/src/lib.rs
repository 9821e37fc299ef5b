//! RDMA over plain UDP, with the names of ibverbs and no `unsafe`.
//!
//! ```
//! use metaroce_verbs::{BytesMut, Context, Mtu, QpInitAttr, RecvWr, SendWr};
//!
//! let context = Context::loopback()?;
//! let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
//! let a = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
//! let b = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
//! a.handshake(&b.endpoint(), Mtu::Mtu4096)?;
//! b.handshake(&a.endpoint(), Mtu::Mtu4096)?;
//!
//! b.post_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
//! a.post_send(SendWr::send(2, b"hello").unsignaled())?;
//! assert_eq!(cq.wait().ok()?.data(), Some(&b"hello"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Between processes, [`listen`] and [`connect`] do the set-up in one call each. For an async
//! program, [`net`] has connections that are as easy to use as a TCP stream.
//!
//! Two things differ from ibverbs, and they are what makes the API safe:
//!
//! - A work request owns its buffers, and its completion hands them back. They need no
//!   registration. A refused post hands them back too.
//! - Memory that a peer can reach is an [`Mr`], which has no slice to borrow. Copy in and out, or
//!   take a [`Lease`] on a range, which peers cannot touch while it lasts.
//!
//! Every handle keeps alive what it was made from, so they can be dropped in any order, and all
//! can be shared between threads.
//!
//! | To | See |
//! |---|---|
//! | Open a device on several planes | [`Context`], [`parse_planes`] |
//! | Connect | [`listen`], [`connect`], [`ConnectOptions`]; by hand, [`Qp::handshake`] |
//! | Send, write, read, or run an atomic | [`SendWr`], [`Qp::post_send`] |
//! | Poll, block or await | [`Cq`], [`Wc`] |
//! | Authenticate and encrypt | [`Keys`], or `METAROCE_KEY_FILE` |
//! | Tune | [`profile`], [`congestion`] |
//! | Watch | [`stats`], [`monitor`], [`echo`] |
//!
//! # Stability
//!
//! All that is documented here follows semantic versioning. Types that may gain fields or variants
//! are `#[non_exhaustive]`: make one with `new` or `default`, and then set its fields.
#![forbid(unsafe_code)]

pub mod congestion;
mod connect;
mod context;
mod cq;
mod cq_fd;
mod discovery;
pub mod echo;
mod endpoint;
mod error;
mod lease;
pub mod limits;
pub mod monitor;
mod mr;
mod mw;
#[doc(hidden)] // For the collectives and the C library.
pub mod negotiation;
pub mod net;
mod pd;
mod qp;
mod srq;
pub mod stats;
mod ud;

pub use bytes::{Bytes, BytesMut};
pub use metaroce::device::{
    DeviceConfig, DeviceError, Interface, KeyError, Keys, Mismatch, Offloads, OpenError, Plane,
    parse_planes,
};
pub use metaroce::profile::{self, Profile, Profiles};
pub use metaroce::proto::{
    Access, Addressing, Ah, CqId, Error as VerbError, Event, Grh, Inline, Memory, MwBind, MwType,
    PathReport, PortPair, PostError, Psn, QpState, RecvWr, RemoteAddr, RtrAttr, RtsAttr, SendFlags,
    SendWr, SgIter, SgList, Sge, UdTarget, Wc, WcOpcode, WcStatus, Wiring, WrOpcode,
};
#[doc(hidden)] // For the C library.
pub use metaroce::wire::is_unicast;
pub use metaroce::wire::{FlowId, Key, Mtu, PortSet, QKey, QpNum, Tag};
#[doc(hidden)] // For the C library and the collectives.
pub use metaroce::{proto::Time, psp};

pub use self::connect::{
    ConnectError, ConnectOptions, Connection, Listener, Peer, Request, connect, connect_async,
    listen, listen_async,
};
pub use self::context::{Context, config_from_env};
pub use self::cq::Cq;
pub use self::cq_fd::CqFd;
pub use self::endpoint::Endpoint;
pub use self::error::{Error, Result};
pub use self::lease::{Lease, SharedLease};
pub use self::mr::Mr;
pub use self::mw::Mw;
pub use self::negotiation::NoPath;
pub use self::pd::Pd;
pub use self::qp::{Qp, QpCap, QpInitAttr};
pub use self::srq::Srq;
pub use self::ud::UdQp;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Context, Pd, Cq, Mr, Mw, Qp, UdQp, Srq, Connection, Listener, Request, Error)>();
    shareable::<(net::Endpoint, net::Connection, net::Stream, CqFd)>();
};
