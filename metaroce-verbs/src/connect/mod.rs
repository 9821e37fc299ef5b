//! Connection set-up over TCP. `docs/wire.md` describes the exchange and its format.
//!
//! Everything is written once, as futures. `reactor` lets them run under any executor or none.

mod client;
mod connection;
mod devices;
mod error;
mod exchange;
mod link;
mod listener;
mod message;
mod options;
mod reactor;
mod request;
mod secure;

pub use self::client::{connect, connect_async};
pub use self::connection::{Connection, Peer};
pub use self::error::ConnectError;
pub(crate) use self::listener::addresses;
pub use self::listener::{Listener, MAX_PENDING, listen, listen_async};
pub use self::message::MAX_PRIVATE_DATA;
pub use self::options::ConnectOptions;
pub use self::request::Request;
