//! Event channels.

use nix::errno::Errno;

use super::abi::rdma_event_channel;
use super::errno::Result;
use super::key::{ChannelKey, IdKey};
use super::protocol::Notice;
use crate::mailbox::Mailbox;

/// An event that the application has yet to fetch.
pub(super) enum News {
    AddrResolved,
    AddrError(Errno),
    RouteResolved,
    Request { listener: IdKey },
    Notice(Notice),
}

#[repr(C)]
pub(super) struct Channel {
    public: rdma_event_channel,
    pub(super) mailbox: Mailbox<(IdKey, News)>,
}

impl Channel {
    pub(super) fn new() -> Result<Box<Self>> {
        let mailbox = Mailbox::new()?;
        Ok(Box::new(Self { public: rdma_event_channel { fd: mailbox.fd() }, mailbox }))
    }

    pub(super) fn key(&self) -> ChannelKey {
        ChannelKey::of(&self.public)
    }

    /// The ids of the requests to `id` that have not been fetched.
    pub(super) fn requests_to(&self, id: IdKey) -> Vec<IdKey> {
        let request = |(child, news): &(IdKey, News)| {
            matches!(*news, News::Request { listener } if listener == id).then_some(*child)
        };
        self.mailbox.change(|news| news.iter().filter_map(request).collect())
    }

    /// Takes out the news of `id`.
    pub(super) fn withdraw(&self, id: IdKey) -> Vec<News> {
        self.mailbox.change(|news| {
            let (withdrawn, rest) = news.drain(..).partition(|(about, _)| *about == id);
            *news = rest;
            withdrawn.into_iter().map(|(_, news)| news).collect()
        })
    }
}
