//! The one manager of a process, and the thread that answers peers between the program's calls.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};

use super::errno::{Result, errno};
use super::key::IdKey;
use super::manager::Manager;
use crate::process::{generation, without_signals};

struct Process {
    generation: u32,
    manager: OnceLock<Mutex<Manager>>,
    /// Held while the manager is being started.
    starting: Mutex<()>,
    acknowledged: Condvar,
}

/// A forked child has no thread and may have copied a held lock, so it starts afresh.
fn process() -> &'static Process {
    static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: it is null or comes from a box that is never freed.
        match unsafe { current.as_ref() } {
            Some(process) if process.generation == generation() => return process,
            _ => {}
        }
        let fresh = Process {
            generation: generation(),
            manager: OnceLock::new(),
            starting: Mutex::new(()),
            acknowledged: Condvar::new(),
        };
        let fresh = Box::into_raw(Box::new(fresh));
        let _ = CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

fn start() -> Result<Mutex<Manager>> {
    let manager = Manager::new()?;
    let epoll = Arc::clone(&manager.epoll);
    let thread = thread::Builder::new().name("metaroce-cm".into());
    without_signals(|| thread.spawn(move || serve(&epoll))).map_err(errno)?;
    Ok(Mutex::new(manager))
}

/// A start that fails is tried again by the next call, as its cause may pass.
fn manager() -> Result<&'static Mutex<Manager>> {
    let Process { manager, starting, .. } = process();
    let _starting = manager.get().is_none().then(|| starting.lock());
    match manager.get() {
        Some(manager) => Ok(manager),
        None => start().map(|started| manager.get_or_init(|| started)),
    }
}

fn lock() -> Result<MutexGuard<'static, Manager>> {
    Ok(manager()?.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Calls the manager, which the first call starts.
pub(super) fn with<R>(call: impl FnOnce(&mut Manager) -> Result<R>) -> Result<R> {
    let mut manager = lock()?;
    let lent = manager.lent.len();
    let outcome = manager.run(call);
    if manager.lent.len() < lent {
        process().acknowledged.notify_all();
    }
    outcome
}

/// Like [`with`], once every event of `id` has been acknowledged.
pub(super) fn when_acknowledged<R>(
    id: IdKey,
    call: impl FnOnce(&mut Manager) -> Result<R>,
) -> Result<R> {
    let owed = |manager: &mut Manager| manager.lent.values().any(|event| event.owner == id);
    let waited = process().acknowledged.wait_while(lock()?, owed);
    waited.unwrap_or_else(PoisonError::into_inner).run(call)
}

fn serve(epoll: &Epoll) {
    let mut ready = [EpollEvent::empty(); 16];
    loop {
        let count = match epoll.wait(&mut ready, EpollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            Err(_) => return,
            Ok(count) => count,
        };
        for event in &ready[..count] {
            let _ = with(|manager| {
                manager.serve_source(event.data());
                Ok(())
            });
        }
    }
}
