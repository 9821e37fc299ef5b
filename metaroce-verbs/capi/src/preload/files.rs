//! The device's files under `/sys` and `/dev`, which only programs that have this library see.
//!
//! Programs look there for the device, its GIDs' types and its place in the machine. So each libc
//! function that takes a path is replaced by one that leads those paths to [`sysfs::root`].

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use nix::errno::Errno;

use super::next::Next;
use super::sysfs;
use crate::cancel;

/// Each is served with all that is below it.
const FOLDERS: [&[u8]; 3] =
    [b"/sys/class/infiniband", b"/sys/class/infiniband_verbs", b"/dev/infiniband"];
const PATH_MAX: usize = libc::PATH_MAX as usize;

fn is_served(path: &[u8]) -> bool {
    let below = |folder: &&[u8]| path.strip_prefix(*folder);
    FOLDERS.iter().filter_map(below).any(|rest| matches!(rest, [] | [b'/', ..]))
}

/// Calls `call` with the path that stands for `path`. A cancelled thread unwinds through this.
///
/// # Safety
///
/// `path` is null or a C string.
#[inline]
unsafe fn redirect<R>(path: *const c_char, call: impl FnOnce(*const c_char) -> R + Copy) -> R {
    // SAFETY: the caller's promise.
    match (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }) {
        Some(path) if is_served(path.to_bytes()) => within_root(path, call),
        _ => call(path),
    }
}

/// A function of its own, so that other paths do not pay for its large buffer on what may be a
/// signal handler's small stack.
#[cold]
#[inline(never)]
fn within_root<R>(path: &CStr, call: impl FnOnce(*const c_char) -> R + Copy) -> R {
    let root = cancel::shielded(sysfs::root).map_or(&[][..], |root| root.as_os_str().as_bytes());
    let mut joined = [MaybeUninit::<u8>::uninit(); PATH_MAX];
    if root.len() + path.count_bytes() >= PATH_MAX {
        return call(path.as_ptr());
    }
    for (place, &byte) in joined.iter_mut().zip(root.iter().chain(path.to_bytes_with_nul())) {
        place.write(byte);
    }
    call(joined.as_ptr().cast())
}

/// Defines functions that pass their arguments on to libc's, with `@path` redirected.
///
/// `open` and its like are variadic. On the platforms that we support, a variadic integer is
/// passed as a fixed one is, so `mode` is passed on whether or not the caller gave one.
macro_rules! interpose {
    ($($($name:ident)+: $signature:tt -> $ret:ty = $failure:expr;)*) => {
        $($(interpose!(@one $name $signature -> $ret = $failure);)+)*
    };
    (@one $name:ident ($($before:ident: $before_type:ty,)* @path $(, $after:ident: $after_type:ty)*)
        -> $ret:ty = $failure:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            $($before: $before_type,)*
            path: *const c_char,
            $($after: $after_type,)*
        ) -> $ret {
            type Call = unsafe extern "C-unwind" fn($($before_type,)* *const c_char, $($after_type,)*) -> $ret;
            static NEXT: Next = Next::new();
            // SAFETY: the name ends with a zero, libc's function of that name has this type, and
            // `path` is null or a string.
            unsafe {
                let name = CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes());
                let Some(call) = std::mem::transmute::<*mut c_void, Option<Call>>(NEXT.get(name)) else {
                    Errno::ENOSYS.set();
                    return $failure;
                };
                redirect(path, |path| call($($before,)* path, $($after,)*))
            }
        }
    };
}

type Any = *mut c_void;

// Names with two underscores are what `_FORTIFY_SOURCE` calls, or what `stat` was before glibc 2.33.
interpose! {
    open open64: (@path, flags: c_int, mode: c_uint) -> c_int = -1;
    openat openat64: (folder: c_int, @path, flags: c_int, mode: c_uint) -> c_int = -1;
    __open_2 __open64_2 access eaccess euidaccess: (@path, flags: c_int) -> c_int = -1;
    __openat_2 __openat64_2: (folder: c_int, @path, flags: c_int) -> c_int = -1;
    faccessat: (folder: c_int, @path, mode: c_int, flags: c_int) -> c_int = -1;
    fopen fopen64: (@path, mode: Any) -> Any = null_mut();
    opendir canonicalize_file_name: (@path) -> Any = null_mut();
    chdir: (@path) -> c_int = -1;
    scandir scandir64: (@path, list: Any, filter: Any, order: Any) -> c_int = -1;
    glob glob64: (@path, flags: c_int, on_error: Any, found: Any) -> c_int = libc::GLOB_ABORTED;
    stat stat64 lstat lstat64: (@path, status: Any) -> c_int = -1;
    __xstat __xstat64 __lxstat __lxstat64: (version: c_int, @path, status: Any) -> c_int = -1;
    fstatat fstatat64: (folder: c_int, @path, status: Any, flags: c_int) -> c_int = -1;
    __fxstatat __fxstatat64:
        (version: c_int, folder: c_int, @path, status: Any, flags: c_int) -> c_int = -1;
    statx: (folder: c_int, @path, flags: c_int, mask: c_uint, status: Any) -> c_int = -1;
    getxattr lgetxattr: (@path, name: Any, value: Any, size: usize) -> isize = -1;
    readlink: (@path, target: Any, size: usize) -> isize = -1;
    __readlink_chk: (@path, target: Any, size: usize, room: usize) -> isize = -1;
    readlinkat: (folder: c_int, @path, target: Any, size: usize) -> isize = -1;
    __realpath_chk: (@path, resolved: Any, room: usize) -> Any = null_mut();
}

/// Before glibc 2.36, looking `realpath` up finds an old version that refuses a null `resolved`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realpath(path: *const c_char, resolved: Any) -> Any {
    // SAFETY: the caller's promise, by which `resolved` is null or has `PATH_MAX` bytes.
    unsafe { __realpath_chk(path, resolved, PATH_MAX) }
}

#[test]
fn only_the_folders_and_what_is_below_them_are_served() {
    assert!(is_served(b"/sys/class/infiniband") && is_served(b"/dev/infiniband/metaroce0"));
    assert!(!is_served(b"/sys/class/infiniband_mad") && !is_served(b"/sys/class/net/lo"));
}
