//! An open device.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use metaroce::device::Device;
use metaroce::proto::{Engine, Notification};
use parking_lot::Mutex;

use crate::monitor::Monitor;
use crate::negotiation::Warned;
use crate::stats::{EngineStats, PspCounters, SocketCounters};
use crate::{
    Cq, DeviceConfig, Event, Keys, Mismatch, Offloads, Pd, Plane, Profiles, Result, parse_planes,
};

/// An open device: a UDP port on each plane, and a thread that keeps it going while the
/// application is busy elsewhere. Clones refer to the same device.
///
/// The device closes with the last handle made from it. That waits a few tens of milliseconds
/// for a peer that may still need an ack, so let handles drop before calling
/// [`std::process::exit`]. Under tokio it is a blocking thread that waits, and the runtime's
/// shutdown waits for that.
///
/// ```
/// use metaroce_verbs::{Context, DeviceConfig, parse_planes};
///
/// let mut config = DeviceConfig::new(parse_planes("127.0.0.1,127.0.0.2")?);
/// config.profiles = config.profiles.with_default("long-distance")?;
/// let context = Context::open(config)?;
/// assert_eq!(context.stats().ports_up.count(), 2);
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Context {
    /// Declared before `device`, since it must be dropped first.
    _monitor: Option<Arc<Monitor>>,
    pub(crate) device: Arc<Device>,
    /// Held for the length of one [`planes_of`](Self::planes_of).
    pub(crate) asking: Arc<Mutex<()>>,
    pub(crate) warned: Arc<Warned>,
    /// Declared after `device`, so that it holds the last reference to the device.
    _closer: Arc<Closer>,
}

/// Keeps the wait for lingering queue pairs off the threads that run tasks.
#[derive(Debug)]
struct Closer(Option<Arc<Device>>);

impl Drop for Closer {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(device) = self.0.take_if(|it| it.with(|engine, _| engine.is_lingering()))
        {
            runtime.spawn_blocking(move || drop(device));
        }
    }
}

impl Context {
    /// Opens a device.
    #[doc(alias = "ibv_open_device")]
    pub fn open(config: DeviceConfig) -> Result<Self> {
        let device = Arc::new(Device::open(config)?);
        let _closer = Arc::new(Closer(Some(Arc::clone(&device))));
        let sends_last = device.config().profiles.iter().all(|(_, it)| it.packets.send_last);
        device.with(|engine, _| engine.promise_send_last(sends_last));
        let (asking, warned) = Default::default();
        Ok(Self { _monitor: Monitor::start(&device), device, asking, warned, _closer })
    }

    /// Opens a device on 127.0.0.1 with the default settings.
    pub fn loopback() -> Result<Self> {
        Self::open(DeviceConfig::new(vec![Plane::from_addr(Ipv4Addr::LOCALHOST.into())?]))
    }

    /// Opens a device on the planes in `METAROCE_PLANES`, or else on 127.0.0.1, with the profiles
    /// and the keys in the files that `METAROCE_PROFILES` and `METAROCE_KEY_FILE` name, if they are set.
    pub fn from_env() -> Result<Self> {
        let mut config = config_from_env()?;
        if config.planes.is_empty() {
            config.planes.push(Plane::from_addr(Ipv4Addr::LOCALHOST.into())?);
        }
        Self::open(config)
    }

    /// Destroys every queue pair, and waits as closing the device would. It is for a program that
    /// must exit without dropping its handles, which are of no more use.
    pub fn shut_down(&self) {
        self.device.with(Engine::destroy_all_qps);
        while self.device.with(|engine, _| engine.is_lingering()) {
            std::thread::sleep(Duration::from_millis(1));
            // Does not rely on the standby thread, which may have panicked.
            self.device.poll(|_| None::<()>);
        }
    }

    /// What the device was opened with.
    pub fn config(&self) -> &DeviceConfig {
        self.device.config()
    }

    /// The UDP port that the device listens on.
    pub fn udp_port(&self) -> u16 {
        self.device.udp_port()
    }

    /// A new protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Pd {
        Pd { context: self.clone(), id: self.device.with(|engine, _| engine.alloc_pd()) }
    }

    /// A completion queue with room for `cqe` completions. It takes memory only as it fills, so
    /// be generous: a completion that finds it full is lost, and its queue pair fails.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, cqe: usize) -> Result<Cq> {
        Cq::new(self, cqe)
    }

    /// The oldest asynchronous event, waiting up to `timeout` for one.
    #[doc(alias = "ibv_get_async_event")]
    pub fn get_async_event(&self, timeout: Duration) -> Option<Event> {
        self.device.wait(Notification::Event, deadline(timeout), Engine::poll_event)
    }

    /// Awaits the next asynchronous event. Dropping the future loses none.
    pub async fn next_async_event(&self) -> Event {
        self.device.wait_async(Notification::Event, Engine::poll_event).await
    }

    /// Stops sending data on a plane, or starts again. Nothing in flight is lost, and peers
    /// leave the plane too as soon as they get an ack from us.
    pub fn set_drained(&self, port: u8, drained: bool) -> Result<()> {
        Ok(self.device.with(|engine, _| engine.set_drained(port, drained))?)
    }

    /// The protocol's counters and the state of the ports.
    pub fn stats(&self) -> EngineStats {
        self.device.with(|engine, _| engine.stats())
    }

    /// Whether the link of any plane is up. Unlike [`stats`](Self::stats), it visits no queue pair.
    #[doc(hidden)]
    pub fn is_any_link_up(&self) -> bool {
        self.device.with(|engine, _| engine.ports_up().count() > 0)
    }

    /// The sockets' counters.
    pub fn socket_counters(&self) -> SocketCounters {
        self.device.socket_counters()
    }

    /// What the device has sealed, opened and refused. It has a key if [`DeviceConfig::keys`] says so.
    pub fn psp_counters(&self) -> PspCounters {
        self.device.psp_counters()
    }

    /// The latest peer that seemed not to share our key, or our lack of one. The packets that
    /// suggest this are not authenticated, so take it only as a hint.
    pub fn key_mismatch(&self) -> Option<(SocketAddr, Mismatch)> {
        self.device.key_mismatch()
    }

    /// The offloads in use on each plane.
    pub fn offloads(&self) -> Vec<Offloads> {
        self.device.offloads()
    }
}

/// The settings in `METAROCE_PLANES`, `METAROCE_PROFILES` and `METAROCE_KEY_FILE`. There are no
/// planes unless the first names some.
pub fn config_from_env() -> Result<DeviceConfig> {
    let setting = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let planes = setting("METAROCE_PLANES").map(|list| parse_planes(&list.to_string_lossy()));
    let mut config = DeviceConfig::new(planes.transpose()?.unwrap_or_default());
    if let Some(path) = setting("METAROCE_PROFILES") {
        config.profiles = Profiles::load(path)?;
    }
    config.keys = Keys::or_from_env(None)?;
    Ok(config)
}

/// When `timeout` will have passed; `None` if that is too far off for an `Instant`.
pub(crate) fn deadline(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}
