//! Bringing the ranks of a job together.
//!
//! TCP or the caller's store carries the addresses and is then left, so nothing later depends on
//! it or on its plane.

mod address;
mod assembly;
mod channel;
mod launch;
mod meeting;
mod options;
mod store;

use std::net::{Ipv4Addr, TcpListener};
use std::thread;
use std::time::Duration;

use metaroce_verbs::{Keys, Plane};

use self::assembly::assemble;
pub(crate) use self::assembly::open;
pub use self::launch::{Launch, MAX_RANKS};
use self::meeting::{Greeting, own_failure};
pub(crate) use self::meeting::{Meeting, Terms};
pub use self::options::Options;
use self::options::check_range;
pub use self::store::Store;
use self::store::StoreMeeting;
use crate::{Communicator, Error, Result, v1};

/// The most communicators from one [`Communicator::join_many`].
pub const MAX_COMMUNICATORS: usize = 128;

/// An address has room for 128 devices of full size, and other programs may want some.
const RANKS_PER_LOOPBACK_ADDRESS: usize = 32;

impl Communicator {
    /// Meets all other ranks of the job, which must do the same.
    pub fn join(launch: &Launch, options: &Options) -> Result<Self> {
        Ok(Self::join_many(launch, options, 1)?.remove(0))
    }

    /// Like [`join`](Self::join), for `count` communicators over the same ranks.
    ///
    /// They share a device and its queue pairs, and so a view of congestion and of failed paths.
    /// But threads can use them at once, and none waits for another.
    pub fn join_many(launch: &Launch, options: &Options, count: usize) -> Result<Vec<Self>> {
        join(launch, options, count, None)
    }

    /// Like [`join`](Self::join), as `rank` of `size`, with no port but the device's own.
    ///
    /// With no planes in `options`, it takes the address that leads to the store's
    /// [host](Store::host), or else to that of another rank, or loopback.
    ///
    /// ```
    /// # use std::collections::HashMap;
    /// # use std::io;
    /// # use std::sync::Mutex;
    /// # use metaroce_collectives::*;
    /// #[derive(Default)]
    /// struct InMemory(Mutex<HashMap<String, Vec<u8>>>);
    ///
    /// impl Store for InMemory {
    ///     fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
    ///         self.0.lock().unwrap().insert(key.into(), value.into());
    ///         Ok(())
    ///     }
    ///     fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
    ///         Ok(self.0.lock().unwrap().get(key).cloned())
    ///     }
    /// }
    ///
    /// let store = InMemory::default();
    /// let run = |rank| Communicator::join_through(&store, rank, 2, &Options::default())?.barrier();
    /// std::thread::scope(|scope| {
    ///     let other = scope.spawn(|| run(1));
    ///     run(0).and(other.join().unwrap())
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn join_through(
        store: &dyn Store,
        rank: usize,
        size: usize,
        options: &Options,
    ) -> Result<Self> {
        let terms = terms(rank, size, 1, options)?;
        let mut meeting =
            StoreMeeting::new(store, rank, size, keys(options)?, options.setup_timeout);
        let (address, share) = (meeting.meet(terms)?, |card| meeting.share("cards", card));
        Ok(assemble((rank, address), terms, options, meeting.timeout, share)?.remove(0))
    }

    /// A whole job within this process: the communicator of each rank, to give to a thread each.
    /// With no planes in `options`, they use loopback.
    pub fn loopback(ranks: usize, options: &Options) -> Result<Vec<Self>> {
        check_range("the number of ranks", ranks, 1..=MAX_RANKS)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(own_failure(0))?;
        let place = listener.local_addr().map_err(own_failure(0))?;
        let join = |rank: usize, listener| {
            let mut options = options.clone();
            if options.device.planes.is_empty() {
                let address =
                    Ipv4Addr::new(127, 0, 0, 1 + (rank / RANKS_PER_LOOPBACK_ADDRESS) as u8);
                let plane =
                    Plane::from_addr(address.into()).map_err(metaroce_verbs::Error::from)?;
                options.device.planes.push(plane);
            }
            let launch = Launch::new(rank, ranks, place.ip().to_string(), place.port());
            Ok(join(&launch, &options, 1, listener)?.remove(0))
        };
        thread::scope(|scope| {
            let spawn = |rank| {
                let thread = thread::Builder::new().spawn_scoped(scope, move || join(rank, None));
                thread.map_err(own_failure(rank))
            };
            let others = (1..ranks).map(spawn).collect::<Result<Vec<_>>>()?;
            let first = join(0, Some(listener));
            let others = others.into_iter().map(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            std::iter::once(first).chain(others).collect()
        })
    }
}

/// Rank 0 makes a `listener` unless it is given one.
fn join(
    launch: &Launch,
    options: &Options,
    communicators: usize,
    listener: Option<TcpListener>,
) -> Result<Vec<Communicator>> {
    let Launch { rank, size, .. } = *launch;
    let (terms, timeout) = (terms(rank, size, communicators, options)?, options.setup_timeout);
    let greeting = Greeting::new(options.protocol, launch.job.as_deref());
    let keys = keys(options)?;
    let meeting = if size == 1 {
        Meeting::alone(options.protocol)
    } else if rank == 0 {
        let listener = listener.map_or_else(|| address::listen(launch), Ok)?;
        Meeting::host(listener, terms, greeting, keys.as_ref(), timeout)?
    } else {
        Meeting::attend(launch, terms, greeting, keys.as_ref(), timeout)?
    };
    match meeting.version {
        1 => v1::connect(&meeting, rank, terms, options),
        _ => assemble((rank, meeting.address), terms, options, Duration::ZERO, move |card| {
            meeting.share(card)
        }),
    }
}

/// The keys that the device will have.
fn keys(options: &Options) -> Result<Option<Keys>> {
    Keys::or_from_env(options.device.keys.as_ref()).map_err(|error| Error::Usage(error.to_string()))
}

fn terms(rank: usize, size: usize, communicators: usize, options: &Options) -> Result<Terms> {
    check_range("the number of ranks", size, 1..=MAX_RANKS)?;
    check_range("the rank", rank, 0..=size - 1)?;
    check_range("the number of communicators", communicators, 1..=MAX_COMMUNICATORS)?;
    options.check()?;
    Ok(Terms { size, communicators, tuning: options.tuning })
}
