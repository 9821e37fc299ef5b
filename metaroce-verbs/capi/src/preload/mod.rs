//! What takes the place of other libraries' functions, because this one is loaded before them.

mod files;
mod next;
mod sysfs;

use std::ffi::{c_char, c_int};

use crate::process;

/// Forked workers end with `_exit`, which runs no exit handlers. Their peers need their last acks
/// too.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    process::before_exit();
    loop {
        // SAFETY: it ends the process, which is all that libc's function does.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}

/// AddressSanitizer refuses to be loaded second, lest its `malloc` be replaced. We replace none.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
