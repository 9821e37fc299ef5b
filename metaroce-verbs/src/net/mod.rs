//! Connections for async programs: messages, one-sided operations and byte streams as futures.
//!
//! ```
//! use metaroce_verbs::{RemoteAddr, net};
//!
//! # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
//! let endpoint = net::listen("127.0.0.1:0").await?;
//! let addr = endpoint.local_addr().unwrap();
//! let region = endpoint.publish("hello")?;
//! let remote = region.remote();
//! tokio::spawn(async move {
//!     let client = endpoint.accept().await?;
//!     client.send(remote.to_bytes().to_vec()).await?;
//!     Ok::<_, metaroce_verbs::Error>(client.closed().await?)
//! });
//!
//! let server = net::connect(addr).await?;
//! let remote = RemoteAddr::from_bytes(&server.recv().await?.unwrap()).unwrap();
//! assert_eq!(server.read(remote, 5).await?, "hello");
//! server.close().await?;
//! # Ok::<(), metaroce_verbs::Error>(()) }).unwrap();
//! ```
//!
//! There is no task to spawn, and any runtime will do: the device's own thread takes the
//! completions and wakes the tasks that wait for them. Both ends must use this module.

// `docs/wire.md` describes the protocol. `session` and its parts are that protocol, with no I/O
// or lock; `link` joins a session to its queue pair and its tasks.
mod buffers;
mod connection;
mod endpoint;
mod error;
mod frame;
mod inbox;
mod lanes;
mod link;
mod outbox;
mod session;
mod stream;
mod transfer;

pub use self::connection::Connection;
pub use self::endpoint::{Endpoint, connect, listen};
pub use self::error::{Error, Result};
pub use self::stream::Stream;
