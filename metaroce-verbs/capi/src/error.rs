//! Why a call is refused: an errno for the program, and a sentence for the log.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use metaroce_verbs::{Error, VerbError};

use crate::log::tell_user;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub errno: c_int,
    /// Names the field at fault. Empty for an everyday outcome, which is not logged.
    pub why: String,
    /// A socket to wait on before trying the whole call again.
    pub retry_on: Option<c_int>,
}

impl Refusal {
    #[cold]
    pub(crate) fn new(errno: c_int, why: impl Display) -> Self {
        Self { errno, why: why.to_string(), retry_on: None }
    }

    pub(crate) const fn quiet(errno: c_int) -> Self {
        Self { errno, why: String::new(), retry_on: None }
    }

    /// Has the entry point block until `socket` is readable, and start again.
    pub(crate) const fn wait_on(socket: c_int) -> Self {
        Self { errno: libc::EAGAIN, why: String::new(), retry_on: Some(socket) }
    }

    pub(crate) fn invalid(why: impl Display) -> Self {
        Self::new(libc::EINVAL, why)
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::new(libc::EOPNOTSUPP, format_args!("{what} is not supported"))
    }
}

/// Returns `EINVAL`, with a formatted reason, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($why:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Refusal::invalid(format_args!($($why)+)));
        }
    };
}
pub(crate) use require;

/// Refuses a `field` that has bits other than the `supported` ones.
pub(crate) fn only_bits(
    field: &str,
    bits: impl Into<u64>,
    supported: impl Into<u64>,
) -> Result<()> {
    match bits.into() & !supported.into() {
        0 => Ok(()),
        rest => Err(Refusal::unsupported(format_args!("{rest:#x} in `{field}`"))),
    }
}

/// Refuses a `field` that is negative or above `limit`.
pub(crate) fn at_most(field: &str, value: impl Into<i64>, limit: usize) -> Result<usize> {
    let value = value.into();
    usize::try_from(value)
        .ok()
        .filter(|&value| value <= limit)
        .ok_or_else(|| Refusal::invalid(format_args!("`{field}` is {value}, not 0 to {limit}")))
}

impl From<VerbError> for Refusal {
    fn from(error: VerbError) -> Self {
        let is_full = match error {
            VerbError::Limit { what, .. } => {
                ["queue pairs", "memory regions", "memory windows"].contains(&what)
            }
            _ => error == VerbError::QueueFull,
        };
        Self::new(if is_full { libc::ENOMEM } else { libc::EINVAL }, error)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let errno = match error {
            Error::Verb(error) => return error.into(),
            Error::Unreachable { .. } => libc::ENETUNREACH,
            Error::Device(_) | Error::Profiles(_) => libc::ENODEV,
            _ => return Self::invalid(error),
        };
        // The program knows nothing of our settings, so it cannot explain these.
        tell_user(&error);
        Self::quiet(errno)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        match errno {
            libc::EAGAIN | libc::EINTR => Self::quiet(errno),
            _ => Self::new(errno, error),
        }
    }
}
