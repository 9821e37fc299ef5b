//! `pthread_cancel`.
//!
//! Cancelling a thread unwinds its stack from the next system call that could block. That would
//! abort the process in most Rust code, and here it would leave a device locked. So cancellation
//! is off during each call, and may act only in these functions, whose callers have nothing to drop.

use std::cell::Cell;
use std::ffi::c_int;

const DISABLED: c_int = 1;
/// How many empty polls pass between two chances to cancel: some tens of milliseconds' worth.
const IDLE_POLLS: u16 = u16::MAX;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
    fn recv(socket: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
}

/// Runs `call`, which must not unwind, with cancellation off.
#[inline(always)]
pub(crate) fn shielded<R: Copy>(call: impl FnOnce() -> R + Copy) -> R {
    let mut before = DISABLED;
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(DISABLED, &mut before) };
    let result = call();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut before) };
    result
}

/// Blocks as `read` would: it returns at once under `O_NONBLOCK`, and a signal interrupts it. Says
/// whether there is a byte; if not, `errno` tells why.
pub(crate) fn await_byte(socket: c_int) -> bool {
    // SAFETY: the buffer has one byte.
    let len = unsafe { recv(socket, &mut 0, 1, libc::MSG_PEEK) };
    if len == 0 {
        nix::errno::Errno::EIO.set();
    }
    len == 1
}

/// Lets a loop that does nothing but poll be cancelled. It offers that rarely, so that a loop with
/// a cancellation point of its own, perhaps outside a lock, is cancelled there as with a NIC.
#[inline]
pub(crate) fn after_empty_poll() {
    thread_local!(static POLLS: Cell<u16> = const { Cell::new(0) });
    if POLLS.replace(POLLS.get().wrapping_add(1)) == IDLE_POLLS {
        pthread_testcancel();
    }
}
