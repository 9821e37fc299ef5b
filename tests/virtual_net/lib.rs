//! Real engines on a network that exists only in virtual time.
//!
//! A run depends on its seed alone, which is printed; `METAROCE_SEED` replays or varies it. Every
//! packet that an engine sends is held to the rules of 9.2, and every train to what GSO can send.
//!
//! ```
//! use metaroce::proto::{RecvWr, SendWr};
//! use metaroce_tests::{Net, Setup, pattern};
//!
//! let mut net = Net::new(Setup { planes: 4, ..Setup::default() });
//! net.each_plane(|plane| plane.loss = 0.1);
//! let (a, b) = net.connect(0, 1);
//! net.post_recv(b, RecvWr::new(1, vec![0; 1 << 20]));
//! net.post_send(a, SendWr::send(2, pattern(7, 1 << 20)));
//! assert_eq!(net.wait(b).data(), Some(&pattern(7, 1 << 20)[..]));
//! ```
#![forbid(unsafe_code)]

mod digest;
mod nat;
mod net;
mod packet;
mod plane;
mod rival;
mod verbs;

use std::time::Duration;

pub use nat::Nat;
pub use net::{Net, Setup};
pub use packet::{Action, Held, Sent};
pub use plane::Plane;
pub use rival::Cubic;
pub use verbs::End;

/// `len` bytes that differ from offset to offset and from `id` to `id`.
pub fn pattern(id: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(id).fill(&mut bytes);
    bytes
}

/// So many microseconds.
pub const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

/// So many milliseconds.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
