//! Finding the function that one of ours hides.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

/// The next definition of a name after ours. It takes no lock, as callers may be signal handlers.
pub(super) struct Next(AtomicPtr<c_void>);

impl Next {
    pub(super) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Null if there is none.
    pub(super) fn get(&self, name: &CStr) -> *mut c_void {
        if self.0.load(Ordering::Relaxed).is_null() {
            // SAFETY: `name` is a C string.
            self.0.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }, Ordering::Relaxed);
        }
        self.0.load(Ordering::Relaxed)
    }
}
