//! The settings of connection set-up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::{ConnectError, MAX_PRIVATE_DATA};
use crate::{
    Access, Bytes, Context, DeviceConfig, Mtu, Pd, Plane, Profile, Profiles, QpCap, Result, Tag,
    Wiring,
};

/// Where a connection's device comes from.
#[derive(Clone, Debug)]
pub(super) enum Source {
    Environment,
    Config(DeviceConfig),
    Context(Context),
    Pd(Pd),
}

#[derive(Clone, Debug)]
enum ProfileChoice {
    ByDestination,
    Named(String),
    Given(Arc<Profile>),
}

/// How to [`connect`](crate::connect) or [`listen`](crate::listen). The defaults suit most uses.
///
/// The device, the queue depths and the tags describe a queue pair that set-up makes. They are
/// ignored for one that the caller made.
///
/// ```
/// use metaroce_verbs::{ConnectOptions, Context, Mtu, Tag, connect, listen};
///
/// let context = Context::loopback()?;
/// let options = ConnectOptions::new().context(&context).tags([Tag(1)]).max_mtu(Mtu::Mtu1024);
/// let listener = listen("127.0.0.1:0", &options)?;
/// let addr = listener.local_addr();
/// let server = std::thread::spawn(move || listener.accept());
/// let client = connect(addr, &options)?;
/// assert!(client.tag(Tag(1)).is_some() && client.peer.mtu == Mtu::Mtu1024);
/// # server.join().unwrap()?;
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectOptions {
    pub(super) source: Source,
    pub(super) planes: Vec<Plane>,
    profile: ProfileChoice,
    pub(super) cap: QpCap,
    pub(super) cq_depth: Option<usize>,
    pub(super) tags: BTreeSet<Tag>,
    /// Whether the requests on those tags complete in any order, and fail alone.
    pub(crate) independent_requests: bool,
    pub(super) access: Access,
    pub(super) max_mtu: Mtu,
    pub(super) wiring: Wiring,
    pub(super) keepalive: bool,
    pub(super) timeout: Duration,
    pub(super) retry: bool,
    pub(super) private_data: Bytes,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            source: Source::Environment,
            planes: Vec::new(),
            profile: ProfileChoice::ByDestination,
            cap: QpCap::default(),
            cq_depth: None,
            tags: BTreeSet::new(),
            independent_requests: false,
            access: Access::all(),
            max_mtu: Mtu::Mtu4096,
            wiring: Wiring::planes(),
            keepalive: true,
            timeout: Duration::from_secs(10),
            retry: false,
            private_data: Bytes::new(),
        }
    }
}

impl ConnectOptions {
    /// The defaults: a device as `METAROCE_PLANES`, `METAROCE_PROFILES` and `METAROCE_KEY_FILE`
    /// describe it. If no planes are named, it is opened on the address that the TCP connection
    /// runs over.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the device with `config` instead of reading the environment. It may have no planes.
    pub fn device(self, config: DeviceConfig) -> Self {
        Self { source: Source::Config(config), ..self }
    }

    /// Opens the device on `planes`, instead of those in the environment or the configuration. An
    /// empty list changes nothing.
    pub fn planes(self, planes: Vec<Plane>) -> Self {
        Self { planes, ..self }
    }

    /// Uses an open device. Each connection gets a protection domain of its own.
    pub fn context(self, context: &Context) -> Self {
        Self { source: Source::Context(context.clone()), ..self }
    }

    /// Uses this protection domain and its device, so that every peer can reach its regions.
    pub fn pd(self, pd: &Pd) -> Self {
        Self { source: Source::Pd(pd.clone()), ..self }
    }

    /// Uses `profile` instead of the one that the device has for the peer's address.
    pub fn profile(self, profile: impl Into<Arc<Profile>>) -> Self {
        Self { profile: ProfileChoice::Given(profile.into()), ..self }
    }

    /// Uses the device's profile of this name, such as `long-distance`.
    pub fn profile_name(self, name: impl Into<String>) -> Self {
        Self { profile: ProfileChoice::Named(name.into()), ..self }
    }

    /// The depths of each tag's queues: 1024 each by default.
    pub fn cap(self, cap: QpCap) -> Self {
        Self { cap, ..self }
    }

    /// The depth of the completion queue. By default it is the largest there is, which costs
    /// nothing until it fills.
    pub fn cq_depth(self, cqe: usize) -> Self {
        Self { cq_depth: Some(cqe), ..self }
    }

    /// The tags to add to tag zero. The peer must name the same ones.
    pub fn tags(self, tags: impl IntoIterator<Item = Tag>) -> Self {
        Self { tags: tags.into_iter().filter(|&tag| tag != Tag(0)).collect(), ..self }
    }

    /// What the peer may do where a region allows it too: everything by default. A queue pair
    /// that is in INIT already keeps its own.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// The largest MTU to agree to: 4096 by default. Either side's routes may lower it.
    pub fn max_mtu(self, max_mtu: Mtu) -> Self {
        Self { max_mtu, ..self }
    }

    /// Which of our planes reach which of the peer's. By default they are paired by subnet and
    /// route, and then by number. A pair is used if the tables of both sides have it.
    pub fn wiring(self, wiring: Wiring) -> Self {
        Self { wiring, ..self }
    }

    /// Whether to probe a silent peer, so that posted receives fail if it dies. On by default.
    pub fn keepalive(self, keepalive: bool) -> Self {
        Self { keepalive, ..self }
    }

    /// How long one set-up may take: 10 s by default. A listener waits for clients without limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to retry a refused connection until the timeout, for a peer that may start later.
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// Up to [`MAX_PRIVATE_DATA`] bytes for the peer's application. Without a key they are sent in the clear.
    pub fn private_data(self, data: impl AsRef<[u8]>) -> Self {
        Self { private_data: Bytes::copy_from_slice(data.as_ref()), ..self }
    }

    /// The profile that was asked for, if one was.
    pub(super) fn chosen_profile(&self, profiles: &Profiles) -> Result<Option<Arc<Profile>>> {
        Ok(match &self.profile {
            ProfileChoice::ByDestination => None,
            ProfileChoice::Named(name) => Some(Arc::clone(profiles.require(name)?)),
            ProfileChoice::Given(profile) => Some(Arc::clone(profile)),
        })
    }
}

pub(super) fn check_private_data(data: &[u8]) -> Result<(), ConnectError> {
    if data.len() > MAX_PRIVATE_DATA { Err(ConnectError::PrivateData(data.len())) } else { Ok(()) }
}
