//! Living in someone else's process: signals, `fork` and `exit`.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use crate::{cancel, log};

const MAX_EXIT_DELAY: Duration = Duration::from_secs(2);

/// One more in a forked child than in its parent.
static GENERATION: AtomicU32 = AtomicU32::new(1);
/// How many [`ExitDelay`]s there are, the longest in microseconds, and the process that they belong
/// to. The last is needed because the child of a `vfork` shares this memory.
static DELAYS: AtomicU32 = AtomicU32::new(0);
static DELAY_MICROS: AtomicU32 = AtomicU32::new(0);
static DELAYED_PROCESS: AtomicU32 = AtomicU32::new(0);

/// Runs after the program's own `atexit` handlers, which may still communicate.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = before_exit;

/// The fork generation of this process, which is never zero.
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Sets the library up, the first time.
pub(crate) fn init() {
    extern "C" fn before_fork() {
        FORKING.set(Some(hold_off_forks()));
    }
    extern "C" fn in_parent() {
        FORKING.take();
    }
    extern "C" fn in_child() {
        FORKING.take();
        GENERATION.fetch_add(1, Relaxed);
        DELAYS.store(0, Relaxed);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers take no arguments, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        log::start();
    });
}

thread_local! {
    static FORKING: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) };
}

fn hold_off_forks() -> MutexGuard<'static, ()> {
    static GATE: Mutex<()> = Mutex::new(());
    GATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value of the whole process, which a forked child never finds locked or half changed.
pub(crate) struct Global<T>(Mutex<T>);

impl<T> Global<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut T) -> R) -> R {
        let _no_forks = hold_off_forks();
        call(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Runs `spawn` so that the threads that it starts take none of the program's signals.
pub(crate) fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = spawn();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// While one exists, the process waits before it ends, so that peers get their last acks.
pub(crate) struct ExitDelay(());

impl ExitDelay {
    pub(crate) fn new(delay: Duration) -> Self {
        DELAY_MICROS.fetch_max(delay.min(MAX_EXIT_DELAY).as_micros() as u32, Relaxed);
        DELAYED_PROCESS.store(std::process::id(), Relaxed);
        DELAYS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        DELAYS.fetch_sub(1, Relaxed);
    }
}

/// Sleeps while the devices' own threads answer peers. It takes no lock and changes no object,
/// since a signal handler may be exiting from within a call, and other threads may still run.
pub(crate) extern "C" fn before_exit() {
    if DELAYS.load(Relaxed) > 0 && DELAYED_PROCESS.load(Relaxed) == std::process::id() {
        let delay = Duration::from_micros(DELAY_MICROS.swap(0, Relaxed).into());
        cancel::shielded(|| std::thread::sleep(delay));
    }
}
