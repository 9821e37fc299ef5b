//! An open device. It has no sockets and no threads until something needs them, so a program may
//! look at it and then fork.

use std::any::Any;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use metaroce_verbs::{self as verbs, QpNum};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::device::Device;
use super::events::Events;
use super::handle::{Object, Visible};
use super::limits::Quota;
use super::relay::Relay;
use crate::abi::{ibv_context, verbs_context};
use crate::error::Result;
use crate::process::{self, ExitDelay};

#[repr(C)]
pub(crate) struct Context {
    c: Visible<verbs_context>,
    pub device: &'static Device,
    pub events: Arc<Events>,
    pub quotas: Quotas,
    /// What the tags of each queue pair share, for adding more. It is `Any` because naming its type
    /// would make this module and `qp` import each other.
    pub pairs: Mutex<FxHashMap<QpNum, Weak<dyn Any + Send + Sync>>>,
    running: Mutex<Option<Running>>,
    /// The [`process::generation`] in which it started running, or zero.
    started_in: AtomicU32,
}

#[derive(Default)]
pub(crate) struct Quotas {
    pub pds: Quota,
    pub cqs: Quota,
    pub srqs: Quota,
    pub ahs: Quota,
}

struct Running {
    device: verbs::Context,
    _relay: Relay,
    /// Set once any queue pair has had a peer.
    exit_delay: Option<ExitDelay>,
}

// SAFETY: it is `repr(C)` and starts with a `verbs_context`.
unsafe impl Object for Context {
    type C = ibv_context;
    const OFFSET: usize = offset_of!(verbs_context, context);
    const MAY_GO_FIRST: bool = true;

    #[inline]
    fn is_inherited(&self) -> bool {
        ![0, process::generation()].contains(&self.started_in.load(Ordering::Relaxed))
    }

    /// Stops all use of the program's memory, and waits until no peer needs an ack from us.
    fn retire(&self) {
        let running = self.running.lock().take();
        running.inspect(|running| running.device.shut_down());
    }
}

impl Context {
    /// `operations` has the functions that the header's inline code calls.
    pub(crate) fn open(device: &'static Device, operations: &verbs_context) -> Result<Arc<Self>> {
        let events = Arc::new(Events::new()?);
        let context = ibv_context {
            device: device.as_c(),
            // It takes no commands, but programs duplicate it before they try to import the device.
            cmd_fd: events.fd(),
            async_fd: events.fd(),
            num_comp_vectors: 1,
            // This says that a `verbs_context` lies before it.
            abi_compat: usize::MAX,
            ..operations.context
        };
        let c =
            Visible::new(verbs_context { sz: size_of::<verbs_context>(), context, ..*operations });
        let (quotas, pairs, running, started_in) = Default::default();
        Ok(Arc::new(Self { c, device, events, quotas, pairs, running, started_in }))
    }

    /// The running device, which this starts if need be.
    pub(crate) fn start(&self) -> Result<verbs::Context> {
        let mut running = self.running.lock();
        if let Some(running) = &*running {
            return Ok(running.device.clone());
        }
        let (device, relay) = process::without_signals(|| -> Result<_> {
            let device = verbs::Context::open(self.device.config.clone())?;
            device.announce_planes();
            Ok((device.clone(), Relay::start(device, Arc::clone(&self.events))?))
        })?;
        *running = Some(Running { device: device.clone(), _relay: relay, exit_delay: None });
        self.started_in.store(process::generation(), Ordering::Relaxed);
        Ok(device)
    }

    /// The device, if it is running.
    pub(crate) fn running(&self) -> Option<verbs::Context> {
        self.running.lock().as_ref().map(|running| running.device.clone())
    }

    /// Has the process wait for `delay` before it ends, unless the context is closed first.
    pub(crate) fn delay_exit(&self, delay: Duration) {
        if let Some(running) = &mut *self.running.lock() {
            running.exit_delay = Some(ExitDelay::new(delay));
        }
    }
}
