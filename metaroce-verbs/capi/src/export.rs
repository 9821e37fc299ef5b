//! Entry points: symbol versions, the C conventions for failure, and the guard against panics.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;

use crate::cancel;
use crate::error::{Refusal, Result};

/// A C return type, which says how failure is reported. All of them also set `errno`.
pub(crate) trait Convention: Copy {
    type Success;
    fn success(value: Self::Success) -> Self;
    fn failure(errno: c_int) -> Self;
}

/// Zero, or the errno.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(pub c_int);

impl Status {
    /// For an entry point that calls another.
    pub(crate) fn into_result(self) -> Result<()> {
        if self.0 == 0 { Ok(()) } else { Err(Refusal::quiet(self.0)) }
    }
}

/// A number, or -1.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct MinusOne<T = c_int>(pub T);

/// A count, or the errno negated.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Negated(isize);

/// A value from a call that has no way to fail, or else zero.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Plain<T>(T);

macro_rules! conventions {
    ($([$($generics:tt)*] $type:ty: $success:ty, |$value:pat_param| $ok:expr, |$errno:pat_param| $err:expr;)*) => {$(
        impl<$($generics)*> Convention for $type {
            type Success = $success;
            fn success($value: $success) -> Self {
                $ok
            }
            fn failure($errno: c_int) -> Self {
                $err
            }
        }
    )*};
}

conventions! {
    [] Status: (), |()| Self(0), |errno| Self(errno);
    [T: Copy + From<i8>] MinusOne<T>: T, |value| Self(value), |_| Self(T::from(-1));
    [] Negated: isize, |value| Self(value), |errno| Self(-errno as isize);
    [T: Copy + Default] Plain<T>: T, |value| Self(value), |_| Self(T::default());
    [T] *mut T: Self, |value| value, |_| std::ptr::null_mut();
    [T] *const T: Self, |value| value, |_| std::ptr::null();
    [] (): (), |()| {}, |_| {};
}

/// Runs the body of the entry point `name`. A cancelled thread unwinds through this, so it holds
/// only values that need no dropping.
#[inline(always)]
pub(crate) fn guard<C: Convention>(name: &str, body: impl Fn() -> Result<C::Success> + Copy) -> C {
    loop {
        match cancel::shielded(|| attempt(name, body)) {
            Ok(outcome) => return outcome,
            Err(socket) if cancel::await_byte(socket) => {}
            Err(_) => return C::failure(Errno::last_raw()),
        }
    }
}

/// What the call returns, or else the socket to wait on before the next attempt.
#[inline(never)]
fn attempt<C: Convention>(
    name: &str,
    body: impl Fn() -> Result<C::Success>,
) -> std::result::Result<C, c_int> {
    let panicked = |_| Err(Refusal::new(libc::EIO, "it panicked"));
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) {
        Ok(value) => Ok(C::success(value)),
        Err(Refusal { retry_on: Some(socket), .. }) => Err(socket),
        Err(refusal) => Ok(C::failure(report(name, refusal))),
    }
}

/// Logs a refusal by the entry point `name`, and sets `errno`.
#[cold]
pub(crate) fn report(name: &str, Refusal { errno, why, .. }: Refusal) -> c_int {
    if !why.is_empty() {
        tracing::warn!("{name} is refused: {why}");
    }
    drop(why);
    Errno::set_raw(errno);
    errno
}

/// Defines functions for a table of operations. Each body gives a [`Result`] of what its return
/// type's [`Convention`] takes for success.
macro_rules! callback {
    ($($(#[$meta:meta])* fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $ret:ty $body:block)*) => {$(
        $(#[$meta])*
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $ret {
            $crate::export::guard(stringify!($name), || $body)
        }
    )*};
}
pub(crate) use callback;

/// Like [`callback`], and exports each function with the symbol version before it.
macro_rules! export {
    ($($(#[$meta:meta])* $version:literal fn $name:ident($($args:tt)*) -> $ret:ty $body:block)*) => {$(
        $crate::export::callback! {
            $(#[$meta])*
            #[unsafe(no_mangle)]
            fn $name($($args)*) -> $ret $body
        }
        $crate::export::version!($name, $version);
    )*};
}
pub(crate) use export;

/// Gives an exported function its symbol version. This works only in the function's own codegen
/// unit, that is, in its module.
macro_rules! version {
    ($name:ident, $version:literal) => {
        #[cfg(all(symbol_versions, not(test)))]
        std::arch::global_asm!(concat!(
            ".symver ",
            stringify!($name),
            ", ",
            stringify!($name),
            "@@@",
            $version
        ));
    };
}
pub(crate) use version;

/// Exports functions that ignore their arguments and fail with `EOPNOTSUPP`.
macro_rules! refused {
    ($($version:literal $ret:ty: $($name:ident)+;)*) => {
        $crate::export::export! {$($(
            $version fn $name() -> $ret { Err($crate::error::Refusal::unsupported("it")) }
        )+)*}
    };
}
pub(crate) use refused;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_eio() {
        let Status(status) = guard("test", || panic!("on purpose"));
        assert_eq!(status, libc::EIO);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
    }
}
