//! A client that waits for an answer.

use std::net::SocketAddr;
use std::sync::Arc;

use super::connection::Unconnected;
use super::devices::Devices;
use super::exchange::respond;
use super::link::{Deadline, Link};
use super::message::{Message, Offer};
use super::reactor::{block_on, run};
use super::{ConnectOptions, Connection, Peer};
use crate::{Endpoint, Pd, Qp, Result, Tag};

/// What a listener shares with its requests.
#[derive(Debug)]
pub(super) struct Host {
    pub(super) options: ConnectOptions,
    pub(super) devices: Devices,
}

/// A client's wish to connect, from [`Listener::request`](crate::Listener::request).
///
/// Accept it or reject it before the client's timeout. Dropping it hangs up without a reason.
#[derive(Debug)]
pub struct Request {
    link: Link,
    offer: Offer,
    host: Arc<Host>,
}

impl Request {
    pub(super) async fn read(mut link: Link, host: Arc<Host>) -> Result<Self> {
        let request =
            |message| if let Message::Request(offer) = message { Some(offer) } else { None };
        let secured = link.secure_as_listener(host.devices.config().keys.as_ref()).await;
        link.report(secured.map_err(Into::into))?;
        let offer = link.receive(request).await;
        Ok(Self { offer: link.report(offer.map_err(Into::into))?, link, host })
    }

    /// The client's end of the TCP connection.
    pub fn peer_addr(&self) -> SocketAddr {
        self.link.peer
    }

    /// Our end of it.
    pub fn local_addr(&self) -> SocketAddr {
        self.link.local
    }

    /// What the client's application sent along.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// The client's queue pair and planes.
    pub fn endpoint(&self) -> &Endpoint {
        &self.offer.endpoint
    }

    /// The client's tags, lowest first and with tag zero. Ours must be the same.
    pub fn tags(&self) -> &[Tag] {
        &self.offer.tags
    }

    /// A protection domain on the listener's device for this request, to make a queue pair and
    /// regions in. Each call gives a new one, unless [`ConnectOptions::pd`] named one.
    pub fn alloc_pd(&self) -> Result<Pd> {
        self.host.devices.pd(self.link.local)
    }

    /// Connects a new queue pair as the listener's options say, and replies with `private_data`.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        block_on(self.accept_async(private_data))
    }

    /// Like [`accept`](Self::accept), under tokio or any other runtime.
    pub async fn accept_async(self, private_data: &[u8]) -> Result<Connection> {
        let queues = self.alloc_pd().and_then(|pd| Unconnected::new(&pd, &self.host.options));
        let queues = self.link.report(queues)?;
        let peer = self.accept_into_async(&queues.qp, private_data).await?;
        Ok(queues.connected_to(peer))
    }

    /// Connects `qp`, which may be on any device, and replies with `private_data`. The rules
    /// for its state are those of [`Qp::connect`].
    pub fn accept_into(self, qp: &Qp, private_data: &[u8]) -> Result<Peer> {
        block_on(self.accept_into_async(qp, private_data))
    }

    /// Like [`accept_into`](Self::accept_into), under tokio or any other runtime.
    pub async fn accept_into_async(self, qp: &Qp, private_data: &[u8]) -> Result<Peer> {
        let Self { mut link, offer, host } = self;
        link.deadline = Deadline::after(host.options.timeout);
        let outcome = run(respond(&mut link, qp, &host.options, offer, private_data)).await;
        link.report(outcome)
    }

    /// Says no, without blocking. The client's error has the first 1024 bytes of `reason`.
    pub fn reject(self, reason: &str) {
        self.link.reject(reason);
    }
}
