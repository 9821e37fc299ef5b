//! Authentication and encryption with PSP (4.1, 9.1). `docs/security.md` has the design.
//!
//! Apart from the key files and `notice`, nothing here does input or output or reads a clock.
//!
//! - `packet` is the format, and `replay` knows which packets have come before.
//! - `handshake` turns the shared [`Keys`] into a fresh `session`: a key for each direction.
//! - A `link` has the sessions of one path, and decides when to make another. The `lobby` has
//!   those that a peer has asked for and not yet used.
//! - A [`Guard`] joins them for a UDP port. A [`Stream`] is one session over TCP, and a
//!   `note` is a value in a store.

mod counters;
mod fork;
mod guard;
mod handshake;
mod keys;
mod link;
mod lobby;
mod mismatch;
mod noise;
pub mod note;
mod notice;
pub mod packet;
mod path;
mod replay;
mod session;
mod stream;
#[cfg(test)]
mod tests;

pub use self::counters::PspCounters;
pub use self::guard::{Guard, Opened};
pub use self::handshake::{MAGIC, Purpose};
pub use self::keys::{KeyError, Keys};
pub use self::link::Expects;
pub use self::mismatch::{Mismatch, Mismatches};
pub use self::path::{Path, Source, Transmit, Way};
pub use self::stream::{Failure, Stream, StreamHello};
