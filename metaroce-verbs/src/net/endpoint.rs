//! Where connections come from.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use super::Connection;
use super::buffers::Buffers;
use super::lanes::CLASSES;
use crate::connect::addresses;
use crate::limits::{MAX_CQ_DEPTH, MAX_QUEUE_DEPTH};
use crate::{
    Access, Bytes, ConnectError, ConnectOptions, Context, Listener, Mr, Pd, Plane, QpCap, Result,
    VerbError, config_from_env, connect_async, listen_async,
};

/// Listens on the TCP address `addr`, such as `10.0.0.1:7471`, with a device of its own.
///
/// The device has the planes in `METAROCE_PLANES`. If that names none it has the address of
/// `addr`, or for `0.0.0.0` and `[::]` that of the first interface that is up.
pub async fn listen(addr: impl Display) -> Result<Endpoint> {
    let (name, mut config, options) = (addr.to_string(), config_from_env()?, ConnectOptions::new());
    if config.planes.is_empty() {
        config.planes.push(default_plane(addresses(name.clone(), &options).await?[0].ip())?);
    }
    Endpoint::server(name, &Context::open(config)?, &options).await
}

/// Connects to the [`Endpoint`] that listens at `addr`, with a device of its own. For many
/// connections, make one [`Endpoint::client`] and let them share its device.
pub async fn connect(addr: impl Display) -> Result<Connection> {
    let name = addr.to_string();
    let queues = connect_async(name, &for_this_layer(ConnectOptions::new())).await?;
    Ok(Connection::new(queues, Buffers::default()))
}

/// One device and one protection domain, for any number of connections. Clones refer to the same
/// endpoint. Dropping the last stops the listening, and leaves the connections alone.
#[derive(Clone, Debug)]
pub struct Endpoint(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pd: Pd,
    options: ConnectOptions,
    listener: Option<Listener>,
    buffers: Buffers,
}

impl Endpoint {
    /// An endpoint that only connects.
    ///
    /// Of `options`, those for the device, the queues, the tags, the rights and keepalive are not used.
    pub fn client(context: &Context, options: &ConnectOptions) -> Self {
        Self(Arc::new(Shared::new(context, options)))
    }

    /// An endpoint that also listens, on the TCP address `addr`.
    pub async fn server(
        addr: impl Display,
        context: &Context,
        options: &ConnectOptions,
    ) -> Result<Self> {
        let shared = Shared::new(context, options);
        let listener = Some(listen_async(addr, &shared.options).await?);
        Ok(Self(Arc::new(Shared { listener, ..shared })))
    }

    /// Awaits the next client. Dropping the future loses none.
    pub async fn accept(&self) -> Result<Connection> {
        let listener = self.0.listener.as_ref();
        let listener = listener.ok_or(VerbError::Invalid("a client's endpoint does not listen"))?;
        Ok(Connection::new(listener.accept_async().await?, self.0.buffers.clone()))
    }

    /// Connects to the endpoint that listens at `addr`.
    pub async fn connect(&self, addr: impl Display) -> Result<Connection> {
        Ok(Connection::new(connect_async(addr, &self.0.options).await?, self.0.buffers.clone()))
    }

    /// Lets every peer that is told [`Mr::remote`] read `bytes`, which are not copied.
    ///
    /// Dropping the result refuses further reads, and those under way. [`Mr::retire`] lets the
    /// latter end first.
    pub fn publish(&self, bytes: impl Into<Bytes>) -> Result<Mr> {
        self.0.pd.reg_bytes(bytes)
    }

    /// Where to register any other memory that its peers may reach.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// The address that it listens on, if it does, with the port that it got.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.listener.as_ref().map(Listener::local_addr)
    }
}

impl Shared {
    fn new(context: &Context, options: &ConnectOptions) -> Self {
        let pd = context.alloc_pd();
        let options = for_this_layer(options.clone()).pd(&pd);
        Self { pd, options, listener: None, buffers: Buffers::default() }
    }
}

/// The session bounds what it posts, so the queues need not. Queues take memory only as they fill.
fn for_this_layer(mut options: ConnectOptions) -> ConnectOptions {
    options.independent_requests = true;
    let cap = QpCap { max_send_wr: MAX_QUEUE_DEPTH, max_recv_wr: MAX_QUEUE_DEPTH };
    let options = options.cap(cap).cq_depth(MAX_CQ_DEPTH).tags(CLASSES.map(|class| class.tag));
    options.access(Access::all()).keepalive(true)
}

/// The plane for a listener at `ip`. It must be chosen now, because memory can be published
/// before any client has shown which address it will use.
fn default_plane(ip: IpAddr) -> Result<Plane> {
    if !ip.is_unspecified() {
        return Ok(Plane::from_addr(ip)?);
    }
    let interfaces = getifaddrs().map_err(|errno| ConnectError::System(errno.into()))?;
    let running = interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING));
    let addrs = running.filter_map(|interface| {
        let addr = interface.address?;
        let v6 = addr.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        addr.as_sockaddr_in().map(|it| IpAddr::from(it.ip())).or(v6.map(IpAddr::from))
    });
    // `[::]` takes IPv4 clients too, so it makes do with an IPv4 address.
    let usable = addrs.filter(|addr| addr.is_ipv4() || ip.is_ipv6());
    let best = usable.min_by_key(|addr| (addr.is_loopback(), addr.is_ipv4()));
    Ok(Plane::from_addr(best.unwrap_or(ip))?)
}
