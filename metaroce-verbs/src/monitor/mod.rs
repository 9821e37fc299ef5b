//! Lets another process of the same user watch a device and drain its planes, as `metaroce stat`
//! does. A program gets its own [`Metrics`] without that.
//!
//! Every [`Context`](crate::Context) listens on an abstract Unix socket, unless `METAROCE_MONITOR`
//! is `off`. Such a socket leaves nothing behind after a crash, but belongs to one network
//! namespace and has no permissions, so each end asks the kernel who the other is.
//!
//! ```
//! use metaroce_verbs::{Context, monitor};
//!
//! let context = Context::loopback()?;
//! let ours = |device: &monitor::Target| {
//!     device.pid == std::process::id() && device.addr.port() == context.udp_port()
//! };
//! let device = monitor::targets()?.into_iter().find(ours).unwrap();
//! device.set_drained(0, true)?;
//! assert!(context.stats().ports_drained.contains(0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod json;
mod metrics;
mod server;
mod snapshot;
mod target;
mod watched;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use socket2::SockRef;

#[doc(hidden)] // For `metaroce stat`.
pub use self::metrics::Labels;
pub use self::metrics::Metrics;
pub(crate) use self::server::Monitor;
pub use self::target::{Target, targets};

/// How long either end waits for the other.
const TIMEOUT: Duration = Duration::from_secs(5);

// A connection carries one line from the client, then the answer until it closes.
const SNAPSHOT: &str = "snapshot";
const DRAIN: &str = "drain";
const UNDRAIN: &str = "undrain";
/// Starts an answer that is not a refusal.
const OK: &str = "ok\n";

/// Whether the user `client` may use a device of the user `owner`.
fn may_use(client: u32, owner: u32) -> bool {
    client == owner || client == 0
}

fn our_uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}

fn peer_of(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?)
}

/// Writes without SIGPIPE, which would kill a C program whose watcher left early.
struct Quiet<'a>(&'a UnixStream);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        SockRef::from(self.0).send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
