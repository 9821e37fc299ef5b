//! Ranks as threads, over real sockets on loopback.

mod faults;
mod handles;
mod keys;
mod messages;
mod names;
mod properties;
mod relay;
mod results;
mod setup;
mod versions;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use metaroce_collectives::{Cause, Communicator, Error, Launch, Options, Result};
use metaroce_verbs::Plane;

/// Runs `work` on each of `inputs` at once.
fn in_parallel<T: Send, R: Send>(
    inputs: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn job<R: Send>(
    ranks: usize,
    options: &Options,
    work: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    // The jobs of all tests together may have more ranks than one address has room for.
    static JOBS: AtomicU8 = AtomicU8::new(1);
    let address = Ipv4Addr::new(127, 66, std::process::id() as u8, JOBS.fetch_add(1, Relaxed));
    let mut options = options.clone();
    options.device.planes = vec![Plane::from_addr(address.into()).unwrap()];
    in_parallel(Communicator::loopback(ranks, &options).unwrap(), work)
}

#[track_caller]
fn assert_blames(outcome: Result<()>, culprit: usize, is_cause: impl Fn(&Cause) -> bool) {
    match outcome {
        Err(Error::Rank(fault)) if fault.rank == culprit && is_cause(&fault.cause) => {}
        other => panic!("rank {culprit} is not blamed in {other:?}"),
    }
}

/// Rank 0 of a job that meets at a free port. Each test has a `host` of its own, so that no other
/// socket can take that port in the meantime.
fn launch(host: u8, size: usize) -> Launch {
    let host = Ipv4Addr::new(127, 67, std::process::id() as u8, host);
    let port = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port();
    Launch::new(0, size, host.to_string(), port)
}
