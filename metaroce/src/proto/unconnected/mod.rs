//! What a device sends and answers outside any connection. All of it passes the [`Endpoint`].

mod directory;
mod echoes;
mod endpoint;
mod prober;

pub(super) use self::directory::Directory;
pub(super) use self::echoes::Echoes;
pub use self::echoes::{EchoReply, EchoRequest};
pub(super) use self::endpoint::Endpoint;
pub(super) use self::prober::Prober;
