//! The one place where the engine, sockets, the clock and threads meet.
//!
//! The caller drives: a post transmits at once, and an empty poll runs one turn of receiving,
//! timers and transmission. A standby thread covers for callers that stop or block, so that
//! one-sided operations advance without them. See `driver` for how the two hand over.

mod blocking;
mod config;
mod deferred;
mod driver;
mod network;
mod pace;
mod sealed;
mod stage;
mod sync;
#[cfg(test)]
mod tests;
mod waiters;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use config::DeviceConfig;
#[doc(hidden)] // For the verbs.
pub use waiters::Ticket;

use self::driver::Driver;
use self::network::UdpNetwork;
use crate::proto::{self, Engine, Notification, PortPair, Time};
pub use crate::psp::{KeyError, Keys, Mismatch, PspCounters};
#[doc(hidden)] // For the verbs.
pub use crate::udp::with_numeric_scope;
pub use crate::udp::{Interface, OpenError, Plane, SocketCounters, parse_planes, route_payload};

/// Why a device could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// A plane or a socket is unusable.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// A setting is out of range.
    #[error(transparent)]
    Config(#[from] proto::Error),
    /// The key file or the key log is unusable.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// The system gave no thread or no random numbers.
    #[error("cannot start the device: {0}")]
    System(std::io::Error),
}

/// What the kernel does for one plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloads {
    /// Whether a train is sent as one unit.
    pub gso: bool,
    /// Whether trains are received as units.
    pub gro: bool,
}

/// An [`Engine`] that runs on UDP sockets. Devices share nothing with each other.
///
/// Dropping it blocks while destroyed queue pairs linger: some tens of milliseconds after the
/// last packet that they took.
///
/// ```
/// use metaroce::device::{Device, DeviceConfig, parse_planes};
///
/// let device = Device::open(DeviceConfig::new(parse_planes("127.0.0.1")?))?;
/// let cq = device.with(|engine, _now| engine.create_cq(16))?;
/// assert!(device.poll(|engine| engine.poll_completion(cq)).is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Device {
    driver: Arc<Driver<UdpNetwork>>,
    standby: Option<JoinHandle<()>>,
    config: DeviceConfig,
    udp_port: u16,
}

impl Device {
    /// Binds the sockets and starts the standby thread.
    pub fn open(mut config: DeviceConfig) -> Result<Self, DeviceError> {
        config.keys = Keys::or_from_env(config.keys.as_ref())?;
        config.profiles.validate().map_err(proto::Error::from)?;
        let network = UdpNetwork::open(&config)?;
        let mut seed = [0; 16];
        getrandom::fill(&mut seed)
            .map_err(|error| DeviceError::System(std::io::Error::other(error.to_string())))?;
        let engine = Engine::new(config.for_engine(network.sockets(), u128::from_ne_bytes(seed)))?;
        let udp_port = network.sockets().udp_port();
        let driver = Arc::new(Driver::new(engine, network));
        let standby = thread::Builder::new().name("metaroce".into()).spawn({
            let driver = Arc::clone(&driver);
            move || {
                if catch_unwind(AssertUnwindSafe(|| driver.stand_by())).is_err() {
                    driver.abandon();
                }
            }
        });
        tracing::debug!(udp_port, planes = ?config.planes, "device opened");
        Ok(Self { driver, standby: Some(standby.map_err(DeviceError::System)?), config, udp_port })
    }

    /// What it was opened with.
    pub fn config(&self) -> &DeviceConfig {
        &self.config
    }

    /// The UDP port that it listens on, on every plane.
    pub fn udp_port(&self) -> u16 {
        self.udp_port
    }

    /// Runs `call` on the engine, with the time, and transmits what that made ready.
    ///
    /// The device is locked meanwhile, so `call` must not call it again. The same holds for the
    /// other methods that take a closure. What the engine drops is dropped after the lock.
    #[inline]
    pub fn with<R>(&self, call: impl FnOnce(&mut Engine, Time) -> R) -> R {
        self.driver.with(call)
    }

    /// Tries `take`; if it finds nothing, runs one bounded turn and tries again. Never blocks.
    #[inline]
    pub fn poll<R>(&self, take: impl FnMut(&mut Engine) -> Option<R>) -> Option<R> {
        self.driver.poll(take).0
    }

    /// Blocks until `take` finds something, which `signal` announces, or until `deadline`.
    ///
    /// The caller drives the device while packets flow and for [`DeviceConfig::spin`] after.
    /// Then it sleeps. A wait for an event sleeps at once.
    ///
    /// # Panics
    ///
    /// Instead of sleeping for ever, if the standby thread has panicked: in a
    /// [`Controller`](proto::Controller), say.
    pub fn wait<R>(
        &self,
        signal: Notification,
        deadline: Option<Instant>,
        take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        // Events are rare: their waiter would spin for as long as other threads' packets flow.
        let spin = if signal == Notification::Event { Duration::ZERO } else { self.config.spin };
        self.driver.wait(signal, deadline, spin, take)
    }

    /// Like [`wait`](Self::wait), under any async runtime. Dropping the future loses nothing.
    pub async fn wait_async<R>(
        &self,
        signal: Notification,
        mut take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> R {
        let mut waiter = self.driver.waiter(signal);
        poll_fn(|context| waiter.poll(context.waker(), &mut take)).await
    }

    /// One poll of [`wait_async`](Self::wait_async), for a caller that keeps the registration
    /// itself. It must end by [`cancel_wait`](Self::cancel_wait).
    #[doc(hidden)] // For the verbs.
    pub fn poll_wait<R>(
        &self,
        signal: Notification,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
        take: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Poll<R> {
        let mut waiter = self.driver.resume(signal, ticket.take());
        let found = waiter.poll(waker, take);
        *ticket = waiter.suspend();
        found
    }

    /// Takes back the registration, if any, of [`poll_wait`](Self::poll_wait).
    #[doc(hidden)] // For the verbs.
    pub fn cancel_wait(&self, signal: Notification, ticket: Option<Ticket>) {
        drop(self.driver.resume(signal, ticket));
    }

    /// Has `waker` called each time that `signal` comes, or with `None` ends that. Only the standby
    /// thread calls it, between two turns, so it may take locks that callers hold while they call
    /// the device.
    #[doc(hidden)] // For the async layer.
    pub fn subscribe(&self, signal: Notification, waker: Option<Waker>) {
        self.driver.with_waiters(|waiters| waiters.subscribe(signal, waker));
    }

    /// Has the subscriber of `signal` called as if that had come.
    #[doc(hidden)] // For the async layer.
    pub fn call_subscriber(&self, signal: Notification) {
        self.driver.with_waiters(|waiters| waiters.call_subscriber(signal));
    }

    /// Repeats `step` until it gives something, and lets other threads in between two steps.
    #[doc(hidden)] // For the verbs.
    pub fn in_steps<R>(&self, step: impl FnMut(&mut Engine) -> Option<R>) -> R {
        self.driver.in_steps(step)
    }

    /// The sockets' counters of calls, errors and drops.
    pub fn socket_counters(&self) -> SocketCounters {
        self.driver.with_network(|network| network.sockets().counters())
    }

    /// What it has sealed, opened and refused.
    pub fn psp_counters(&self) -> PspCounters {
        self.driver.with_network(|network| network.psp_counters())
    }

    /// The latest peer that seemed to have another key, to have none while we do, or to have one
    /// while we do not. It is only a hint, since such packets cannot be authenticated.
    pub fn key_mismatch(&self) -> Option<(SocketAddr, Mismatch)> {
        self.driver.with_network(|network| network.mismatches().latest())
    }

    /// Starts to make the keys for `pairs`, if it uses keys, so that no packet need wait for them.
    #[doc(hidden)] // For the verbs.
    pub fn prepare_keys(&self, pairs: &[PortPair]) {
        if self.config.keys.is_some() {
            self.driver.with_network(|network| network.prepare_keys(pairs));
        }
    }

    /// The offloads in use on each plane. One that the kernel refuses later is turned off then.
    pub fn offloads(&self) -> Vec<Offloads> {
        self.driver.with_network(|network| {
            let (sockets, ports) = (network.sockets(), 0..self.config.planes.len() as u8);
            ports.map(|port| Offloads { gso: sockets.gso(port), gro: sockets.gro(port) }).collect()
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.driver.close();
        // A waker that the standby thread runs may own the last handle.
        if let Some(standby) =
            self.standby.take().filter(|standby| standby.thread().id() != thread::current().id())
            && standby.join().is_err()
        {
            tracing::error!("the standby thread had panicked");
        }
    }
}
