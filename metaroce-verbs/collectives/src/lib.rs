//! All-reduce and the other collectives, and messages between two ranks, over Meta-RoCE.
//!
//! ```
//! use metaroce_collectives::{Communicator, Op, Options};
//!
//! let ranks = Communicator::loopback(3, &Options::default())?;
//! std::thread::scope(|scope| {
//!     for mut communicator in ranks {
//!         scope.spawn(move || {
//!             let mut data = [communicator.rank() as f32; 100];
//!             communicator.all_reduce(&mut data, Op::Sum).unwrap();
//!             assert_eq!(data, [3.0; 100]);
//!         });
//!     }
//! });
//! # Ok::<(), metaroce_collectives::Error>(())
//! ```
//!
//! Across hosts, torchrun, mpirun or Slurm starts the ranks, and each gives its
//! [`Launch::from_env`] to [`Communicator::join`]. A caller with a key-value store can use that
//! instead: [`Communicator::join_through`].
//!
//! A [`Request`] names any call. [`Communicator::start`] gives a [`Handle`] for it, so that several
//! can go on while the caller computes.
//!
//! A rank that dies, never arrives or makes a different call gives every other rank an
//! [`Error::Rank`] that names it.
//!
//! All that is documented here follows semantic versioning.

mod call;
mod communicator;
mod element;
mod error;
mod handle;
mod kernels;
mod memory;
mod node;
mod parts;
#[doc(hidden)]
pub mod plan;
mod request;
pub mod schedule;
mod setup;
mod v1;

pub use half::{bf16, f16};

pub use self::call::Call;
pub use self::communicator::Communicator;
pub use self::element::{DataType, Element, Op};
pub use self::error::{Cause, Error, Fault, Result};
pub use self::handle::Handle;
pub use self::node::MAX_CALLS;
pub use self::parts::{Parts, Readable, Writable};
pub use self::request::{Received, Request};
pub use self::setup::{Launch, MAX_COMMUNICATORS, MAX_RANKS, Options, Store};

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Communicator, Handle<Vec<f32>>, Error)>();
};
