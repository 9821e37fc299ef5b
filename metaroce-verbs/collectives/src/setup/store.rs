//! How ranks find each other through a key-value store of the caller's.
//!
//! In each round every rank stores a value, and rank 0 stores the table of all, so a rank makes a
//! few requests however large the job is.

use std::io;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::address::{bare, route_to};
use super::channel::after;
use super::meeting::{GRACE, Terms, setup_fault};
use super::random;
use crate::{Cause, Fault};

/// A key-value store that all ranks of a job can reach, such as torch's, etcd, or a shared folder.
///
/// It is used only until [`Communicator::join_through`](crate::Communicator::join_through) returns.
/// Keys start with `metaroce/`. What an earlier job left in the store does no harm, but two that
/// join at once need a store, or a prefix, each.
pub trait Store {
    /// Sets or replaces the value of `key`.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of `key`, if it has one. It does not wait for one.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

/// Holds the random name of the job's latest attempt, under which all other keys are.
const ATTEMPT: &str = "metaroce/2/attempt";

#[derive(Serialize, Deserialize)]
struct Arrival {
    terms: Terms,
    /// Its address on the way to `MASTER_ADDR`, or else loopback.
    address: IpAddr,
}

/// What rank 0 has gathered, with the nonces of the ranks that it heard.
type Table<T> = (Vec<u64>, Result<Vec<T>, Fault>);

pub(super) struct Board<'a> {
    store: &'a dyn Store,
    rank: usize,
    size: usize,
    timeout: Duration,
    /// Tells a table that was made for us from that of an earlier attempt.
    nonce: u64,
}

impl<'a> Board<'a> {
    pub(super) fn new(store: &'a dyn Store, rank: usize, size: usize, timeout: Duration) -> Self {
        Self { store, rank, size, timeout, nonce: random() }
    }

    /// Waits for all ranks, and gives our address as the others can reach it.
    pub(super) fn meet(&self, terms: Terms) -> Result<IpAddr, Fault> {
        if self.rank == 0 {
            self.set(ATTEMPT, &self.nonce)?;
        }
        let master =
            super::variable("MASTER_ADDR").and_then(|host| (bare(&host), 0).to_socket_addrs().ok());
        let routes = master.into_iter().flatten().filter_map(|master| route_to(master.ip()).ok());
        let address = routes.min_by_key(IpAddr::is_ipv6).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let arrivals = self.share("arrivals", Ok(Arrival { terms, address }))?;
        for (rank, arrival) in arrivals.iter().enumerate() {
            arrival
                .terms
                .difference(arrivals[0].terms)
                .map_or(Ok(()), |why| Err(setup_fault(rank, why)))?;
        }
        // The master's own host may know it by a loopback address, which is of no use to others.
        let remote = arrivals.iter().map(|arrival| arrival.address).find(|it| !it.is_loopback());
        let outward =
            remote.filter(|_| address.is_loopback()).and_then(|remote| route_to(remote).ok());
        Ok(outward.unwrap_or(address))
    }

    /// Gives every rank the values of all. If any has a fault instead, all get it.
    pub(super) fn share<T>(&self, round: &str, value: Result<T, Fault>) -> Result<Vec<T>, Fault>
    where
        T: Serialize + DeserializeOwned,
    {
        let key = |attempt: u64| format!("metaroce/2/{attempt:016x}/{round}");
        if self.rank == 0 {
            let table = self.gather(&key(self.nonce), value)?;
            self.set(&key(self.nonce), &table)?;
            return table.1;
        }
        let (start, deadline, mut joined) = (Instant::now(), after(self.timeout) + GRACE, None);
        while Instant::now() < deadline {
            if let Some(attempt) = self.get::<u64>(ATTEMPT)? {
                if joined.replace(attempt) != Some(attempt) {
                    self.set(&format!("{}/{}", key(attempt), self.rank), &(self.nonce, &value))?;
                }
                let table = self.get::<Table<T>>(&key(attempt))?;
                if let Some((_, values)) = table.filter(|table| table.0.contains(&self.nonce)) {
                    return values;
                }
            }
            self.pause();
        }
        Err(Fault::new(0, Cause::Absent { others: Vec::new(), waited: start.elapsed() }))
    }

    fn gather<T: DeserializeOwned>(
        &self,
        key: &str,
        own: Result<T, Fault>,
    ) -> Result<Table<T>, Fault> {
        let (start, deadline) = (Instant::now(), after(self.timeout));
        let (mut nonces, mut values, mut absent) = (Vec::new(), vec![own], Vec::new());
        for rank in 1..self.size {
            let mut entry = self.get(&format!("{key}/{rank}"))?;
            while entry.is_none() && Instant::now() < deadline {
                self.pause();
                entry = self.get(&format!("{key}/{rank}"))?;
            }
            match entry {
                Some((nonce, value)) => {
                    nonces.push(nonce);
                    values.push(value);
                }
                None => absent.push(rank),
            }
        }
        if let Some((&rank, others)) = absent.split_first() {
            let cause = Cause::Absent { others: others.to_vec(), waited: start.elapsed() };
            return Ok((nonces, Err(Fault::new(rank, cause))));
        }
        Ok((nonces, values.into_iter().collect()))
    }

    /// The store gets about as many requests a second from a large job as from a middling one.
    fn pause(&self) {
        sleep(Duration::from_millis(2) + Duration::from_micros(100) * self.size as u32);
    }

    fn set(&self, key: &str, value: &impl Serialize) -> Result<(), Fault> {
        let bytes = postcard::to_stdvec(value).expect("plain data can be encoded");
        self.store.set(key, &bytes).map_err(|error| self.failure(key, error))
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Fault> {
        let bytes = self.store.get(key).map_err(|error| self.failure(key, error))?;
        let value = bytes.map(|bytes| postcard::from_bytes(&bytes)).transpose();
        value.map_err(|_| self.failure(key, "its value is not one of ours"))
    }

    fn failure(&self, key: &str, error: impl std::fmt::Display) -> Fault {
        setup_fault(self.rank, format!("its store failed at the key {key}: {error}"))
    }
}
