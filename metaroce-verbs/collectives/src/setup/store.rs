//! How ranks find each other through a key-value store of the caller's.
//!
//! In each round every rank stores a value, and rank 0 stores the table of all, so a rank makes a
//! few requests however large the job is.

use std::io;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use metaroce_verbs::psp::note;
use metaroce_verbs::{Keys, Mismatch};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::address::{bare, route_to};
use super::channel::after;
use super::meeting::{GRACE, Terms, key_fault};
use super::options::variable;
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

    /// The name or address of a host that all ranks reach, such as the store's own. A rank with no
    /// planes takes the address that leads there. Without one, that host is `MASTER_ADDR`.
    fn host(&self) -> Option<String> {
        None
    }
}

/// Holds the random name of the job's latest attempt, under which all other keys are. It alone is
/// never sealed, so that a rank with the wrong key can still store its entry, and learn why it is
/// refused.
const ATTEMPT: &str = "metaroce/2/attempt";
/// The most time for the rest of the set-up once all ranks are there, however long they may take
/// to come: a rank that is silent after that has died, or is behind a firewall.
const ONCE_MET: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Arrival {
    terms: Terms,
    /// Its address on the way to the [host](Store::host) that all reach, if it knows one.
    address: Option<IpAddr>,
    /// The name of its own host.
    hostname: String,
}

/// What rank 0 has gathered, with the nonces of the ranks that it heard.
type Table<T> = (Vec<u64>, Result<Vec<T>, Fault>);

type Opened<T> = Result<T, (Mismatch, Vec<u8>)>;

pub(super) struct StoreMeeting<'a> {
    store: &'a dyn Store,
    rank: usize,
    size: usize,
    keys: Option<Keys>,
    /// How long one round may take. Ranks may finish a round this far apart.
    pub timeout: Duration,
    /// Tells a table that was made for us from that of an earlier attempt.
    nonce: u64,
}

impl<'a> StoreMeeting<'a> {
    pub(super) fn new(
        store: &'a dyn Store,
        rank: usize,
        size: usize,
        keys: Option<Keys>,
        timeout: Duration,
    ) -> Self {
        Self { store, rank, size, keys, timeout, nonce: getrandom::u64().unwrap_or_default() }
    }

    /// Waits for all ranks, and gives our address as the others can reach it.
    pub(super) fn meet(&mut self, terms: Terms) -> Result<IpAddr, Fault> {
        if self.rank == 0 {
            self.set_bytes(ATTEMPT, &encode(&self.nonce))?;
        }
        let master = self.store.host().or_else(|| variable("MASTER_ADDR"));
        let address = master.and_then(|host| route_to_host(&host));
        let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let own = Arrival { terms, address, hostname: hostname.trim().to_owned() };
        let arrivals = self.share("arrivals", Ok(own))?;
        self.timeout = self.timeout.min(ONCE_MET);
        for (rank, arrival) in arrivals.iter().enumerate() {
            arrival
                .terms
                .difference(arrivals[0].terms)
                .map_or(Ok(()), |why| Err(Fault::setup(rank, why)))?;
        }
        let lost = || Fault::setup(0, "it sent the arrivals of another number of ranks");
        Ok(own_address(arrivals.get(self.rank).ok_or_else(lost)?, &arrivals))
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
        let mut entry = None;
        while Instant::now() < deadline {
            if let Some(attempt) = self.get_bytes(ATTEMPT)? {
                let attempt = self.decode(ATTEMPT, &attempt)?;
                let ours = format!("{}/{}", key(attempt), self.rank);
                if joined.replace(attempt) != Some(attempt) {
                    entry = Some(self.set(&ours, &(self.nonce, &value))?);
                }
                match self.get::<Table<T>>(&key(attempt))? {
                    Some(Ok((nonces, values))) if nonces.contains(&self.nonce) => return values,
                    // Rank 0 stores a copy of each entry that it could not open. Without a copy of
                    // ours, a table that we cannot open is an earlier job's.
                    Some(Err((why, _))) if self.get_bytes(&format!("{ours}/refused"))? == entry => {
                        return Err(key_fault(0, why));
                    }
                    _ => {}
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
                Some(Err((why, bytes))) => {
                    self.set_bytes(&format!("{key}/{rank}/refused"), &bytes)?;
                    values.push(Err(key_fault(rank, why)));
                }
                Some(Ok((nonce, value))) => {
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

    /// The pause grows with the job, so that the store gets a bounded number of requests a second.
    fn pause(&self) {
        sleep(Duration::from_millis(2) + Duration::from_micros(100) * self.size as u32);
    }

    /// Stores `value`, sealed if we have a key, and gives the bytes that it became.
    fn set(&self, key: &str, value: &impl Serialize) -> Result<Vec<u8>, Fault> {
        let mut bytes = encode(value);
        if let Some(keys) = &self.keys {
            let sealed = note::seal(keys, key, &bytes);
            bytes = sealed.ok_or_else(|| self.failure(key, "there are no random numbers"))?;
        }
        self.set_bytes(key, &bytes).map(|()| bytes)
    }

    /// The value of `key`, or else why it does not open and the bytes that it is.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Opened<T>>, Fault> {
        let Some(bytes) = self.get_bytes(key)? else { return Ok(None) };
        Ok(Some(match note::open(self.keys.as_ref(), key, &bytes) {
            Ok(contents) => Ok(self.decode(key, &contents)?),
            Err(mismatch) => Err((mismatch, bytes)),
        }))
    }

    fn set_bytes(&self, key: &str, bytes: &[u8]) -> Result<(), Fault> {
        self.store.set(key, bytes).map_err(|error| self.failure(key, error))
    }

    fn get_bytes(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        self.store.get(key).map_err(|error| self.failure(key, error))
    }

    fn decode<T: DeserializeOwned>(&self, key: &str, bytes: &[u8]) -> Result<T, Fault> {
        postcard::from_bytes(bytes).map_err(|_| self.failure(key, "its value is not one of ours"))
    }

    fn failure(&self, key: &str, error: impl std::fmt::Display) -> Fault {
        Fault::setup(self.rank, format!("its store failed at the key {key}: {error}"))
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

fn route_to_host(host: &str) -> Option<IpAddr> {
    let addresses = (bare(host), 0).to_socket_addrs().ok()?;
    addresses.filter_map(|it| route_to(it.ip()).ok()).min_by_key(IpAddr::is_ipv6)
}

/// Loopback, unless that is known to be of no use to another rank.
fn own_address(own: &Arrival, all: &[Arrival]) -> IpAddr {
    let is_outward = |address: &IpAddr| !address.is_loopback();
    // The master's own host may know it by a loopback address.
    let towards_address =
        || route_to(all.iter().filter_map(|it| it.address).find(is_outward)?).ok();
    // A store such as a shared folder has no host, which leaves the host names of the other ranks.
    let towards_name =
        || route_to_host(&all.iter().find(|it| it.hostname != own.hostname)?.hostname);
    (own.address.filter(is_outward).or_else(towards_address).or(own.address).or_else(towards_name))
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}

#[test]
fn with_no_common_host_a_rank_takes_the_address_that_leads_to_another_rank() {
    let terms = Terms { size: 2, communicators: 1, tuning: Default::default() };
    let address = |hostnames: [&str; 2]| {
        let all = hostnames.map(|name| Arrival { terms, address: None, hostname: name.into() });
        own_address(&all[0], &all).to_string()
    };
    assert_eq!(address(["::1", "::1"]), "127.0.0.1");
    assert_eq!(address(["here", "::1"]), "::1");
}
