//! How ranks find each other: all connect to rank 0, which passes values between them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::thread::sleep;
use std::time::{Duration, Instant};

use metaroce_verbs::psp::Failure;
use metaroce_verbs::{Keys, Mismatch};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::address::{self, local_address, route_to};
use super::channel::{Channel, after, until};
use super::{Launch, MAX_RANKS};
use crate::node::digest;
use crate::schedule::Tuning;
use crate::{Cause, Error, Fault, Result};

/// Every version starts as the first does, and the ranks then take the newest that all know.
const PROTOCOL: [u8; 16] = *b"metaroce-coll/1\0";
/// How much longer than rank 0 the others wait, so that they hear from it who was missing.
pub(super) const GRACE: Duration = Duration::from_secs(3);
const ACCEPT_PAUSE: Duration = Duration::from_millis(2);
/// Connections that are kept, beyond one for each rank, while they have not said who they are.
const MAX_UNIDENTIFIED: usize = 64;
/// With more of a job's name, a hello would be too long for version 1.
const NAME_BYTES: usize = 64;

/// What all ranks must agree on before they connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub size: usize,
    pub communicators: usize,
    pub tuning: Tuning,
}

impl Terms {
    pub(super) fn difference(self, ours: Self) -> Option<String> {
        let contrast =
            |what, theirs, ours| format!("it has {theirs} {what}, but rank 0 has {ours}");
        if self.size != ours.size {
            Some(contrast("as the number of ranks", self.size, ours.size))
        } else if self.communicators != ours.communicators {
            Some(contrast("communicators", self.communicators, ours.communicators))
        } else {
            (self != ours).then(|| "its tuning differs from that of rank 0".to_owned())
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Hello {
    protocol: [u8; 16],
    rank: usize,
    terms: Terms,
    /// How much longer it will wait.
    time_left: Duration,
}

/// What follows a [`Hello`] from version 2 on.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Greeting {
    version: u8,
    job: Option<String>,
}

impl Greeting {
    /// None for version 1.
    pub(super) fn new(version: u8, job: Option<&str>) -> Option<Self> {
        let shorten = |name: &str| match name.len() <= NAME_BYTES {
            true => name.to_owned(),
            false => format!(
                "{}..{:016x}",
                &name[..name.floor_char_boundary(NAME_BYTES - 18)],
                digest(&name)
            ),
        };
        (version > 1).then(|| Self { version, job: job.map(shorten) })
    }

    fn describe_job(&self) -> String {
        self.job.as_ref().map_or("a job with no name".to_owned(), |name| format!("job {name:?}"))
    }
}

/// All ranks, connected through rank 0.
pub(crate) struct Meeting {
    rank: usize,
    /// On rank 0, the other ranks in order. On the others, rank 0.
    streams: Vec<Channel>,
    timeout: Duration,
    /// Our address, as other ranks can reach it.
    pub address: IpAddr,
    /// The newest version of the protocol that all ranks know.
    pub version: u8,
}

impl Meeting {
    /// A job of one rank, which needs no network.
    pub(super) fn alone(version: u8) -> Self {
        let address = Ipv4Addr::LOCALHOST.into();
        Self { rank: 0, streams: Vec::new(), timeout: GRACE, address, version }
    }

    /// The part of rank 0.
    pub(super) fn host(
        listener: TcpListener,
        terms: Terms,
        greeting: Option<Greeting>,
        keys: Option<&Keys>,
        timeout: Duration,
    ) -> Result<Self> {
        let mut arrivals = Arrivals::new(terms, greeting, keys.cloned(), timeout);
        let verdict = arrivals.gather(&listener).map_err(own_failure(0))?;
        let Arrivals { mut arrived, version, .. } = arrivals;
        arrived.sort_by_key(|(rank, _)| *rank);
        let streams: Vec<_> = arrived.into_iter().map(|(_, stream)| stream).collect();
        // Choose the address that the others are to reach us at. Loopback comes last, since other
        // hosts cannot use it. IPv6 comes before IPv4, since a rank uses it only if it has no other
        // way.
        let addresses = streams.iter().filter_map(|it| local_address(&it.stream).ok());
        let address = addresses.min_by_key(|address| (address.is_loopback(), address.is_ipv4()));
        let welcome = verdict.map(|()| address.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        for stream in &streams {
            // A rank that has gone is noticed in the first exchange.
            let _ = stream.send(&(&welcome, version), after(GRACE));
        }
        Ok(Self { rank: 0, streams, timeout, address: welcome?, version })
    }

    /// The part of every other rank.
    pub(super) fn attend(
        launch: &Launch,
        terms: Terms,
        greeting: Option<Greeting>,
        keys: Option<&Keys>,
        timeout: Duration,
    ) -> Result<Self> {
        let (rank, deadline) = (launch.rank, after(timeout));
        let place = format!("{} port {}", launch.host, launch.port);
        let stream = address::connect(launch, deadline).map_err(|error| {
            let fault = Fault::setup(0, format!("it was not at {place} within {timeout:.1?}: {error}"));
            match error.kind() == ErrorKind::ConnectionRefused && address::is_public(launch) {
                true => fault.hinting("if it is running, its MASTER_ADDR may be localhost, so that it listens on loopback only"),
                false => fault,
            }
        })?;
        let mut stream = Channel::new(stream);
        let gone = || Fault::setup(0, format!("it died, or another program listens at {place}"));
        match keys.map(|keys| stream.initiate(keys, deadline)) {
            None | Some(Ok(Ok(()))) => {}
            Some(Ok(Err(Failure::Mismatch(mismatch)))) => Err(key_fault(0, mismatch))?,
            Some(_) => Err(gone())?,
        }
        let hello = Hello { protocol: PROTOCOL, rank, terms, time_left: until(deadline) };
        let sent = match greeting {
            Some(greeting) => stream.send(&(hello, greeting), deadline),
            None => stream.send(&hello, deadline),
        };
        let (welcome, version): (Result<IpAddr, Fault>, _) =
            sent.and_then(|()| stream.receive_extended(deadline + GRACE)).map_err(|_| gone())?;
        let (hosts, own) = (welcome?, local_address(&stream.stream).map_err(own_failure(rank))?);
        let address = match own {
            _ if own.is_loopback() && !hosts.is_loopback() => hosts,
            _ if own.is_ipv4() != hosts.is_ipv4() => route_to(hosts).unwrap_or(own),
            _ => own,
        };
        Ok(Self { rank, streams: vec![stream], timeout, address, version: version.unwrap_or(1) })
    }

    /// Gives every rank the values of all. If any has a fault instead, all get it.
    pub(super) fn share<T>(&self, value: Result<T, Fault>) -> Result<Vec<T>, Fault>
    where
        T: Serialize + DeserializeOwned,
    {
        if self.rank > 0 {
            return self.ask_host(&value);
        }
        let all = std::iter::once(value).chain(self.hear_others()).collect();
        for stream in &self.streams {
            // A rank that has gone is noticed when a link to it fails.
            let _ = stream.send(&all, after(GRACE));
        }
        all
    }

    fn ask_host<T: DeserializeOwned>(&self, question: &impl Serialize) -> Result<T, Fault> {
        let (host, deadline) = (&self.streams[0], after(self.timeout));
        let answer = host.send(question, deadline).and_then(|()| host.receive(deadline + GRACE));
        answer.unwrap_or_else(|_| lost(0))
    }

    /// All are heard even after a fault: closing on unread data would reset their connections.
    fn hear_others<T: DeserializeOwned>(&self) -> Vec<Result<T, Fault>> {
        let deadline = after(self.timeout);
        let hear =
            |(stream, rank): (&Channel, _)| stream.receive(deadline).unwrap_or_else(|_| lost(rank));
        self.streams.iter().zip(1..).map(hear).collect()
    }

    /// Gives value `j` to rank `j`, and returns the value of each rank for us. If any rank has a
    /// fault instead, all get it.
    pub(crate) fn exchange<T>(&self, values: Result<Vec<T>, Fault>) -> Result<Vec<T>, Fault>
    where
        T: Serialize + DeserializeOwned,
    {
        if self.rank > 0 {
            let answer: Vec<T> = self.ask_host(&values)?;
            return if values.is_ok_and(|ours| ours.len() == answer.len()) {
                Ok(answer)
            } else {
                lost(0)
            };
        }
        let size = self.streams.len() + 1;
        let rows = std::iter::once(values).chain(self.hear_others()).enumerate();
        let rows = rows.map(|(rank, row)| {
            row.and_then(|row| if row.len() == size { Ok(row) } else { lost(rank) })
        });
        let mut rows: Result<Vec<_>, Fault> = rows.map(|row| row.map(Vec::into_iter)).collect();
        let mut next_column = || match &mut rows {
            Ok(rows) => Ok(rows.iter_mut().filter_map(Iterator::next).collect()),
            Err(fault) => Err(fault.clone()),
        };
        let own = next_column();
        for stream in &self.streams {
            // A rank that has gone is noticed in the next exchange, or by its queue pairs.
            let _ = stream.send(&next_column(), after(GRACE));
        }
        own
    }
}

/// Rank 0, while the others arrive.
struct Arrivals {
    terms: Terms,
    greeting: Option<Greeting>,
    keys: Option<Keys>,
    /// The earliest deadline of all ranks so far, ours included.
    deadline: Instant,
    arrived: Vec<(usize, Channel)>,
    version: u8,
    fault: Option<Fault>,
    /// The last other job that a rank came from.
    refused: Option<String>,
    /// The last caller whose key did not match.
    locked_out: Option<(IpAddr, Mismatch)>,
}

impl Arrivals {
    fn new(
        terms: Terms,
        greeting: Option<Greeting>,
        keys: Option<Keys>,
        timeout: Duration,
    ) -> Self {
        let (deadline, version) = (after(timeout), greeting.as_ref().map_or(1, |it| it.version));
        let (arrived, fault, refused, locked_out) = Default::default();
        Self { terms, greeting, keys, deadline, arrived, version, fault, refused, locked_out }
    }

    /// Takes connections until all ranks are there, or until the deadline.
    fn gather(&mut self, listener: &TcpListener) -> io::Result<Result<(), Fault>> {
        listener.set_nonblocking(true)?;
        // All ranks may come at once, and one that overflows the backlog loses a second or more.
        SockRef::from(listener).listen(MAX_RANKS as i32)?;
        let (start, mut unidentified) = (Instant::now(), Vec::new());
        while self.arrived.len() + 1 < self.terms.size && Instant::now() < self.deadline {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_nonblocking(true)?;
                    if unidentified.len() == self.terms.size + MAX_UNIDENTIFIED {
                        unidentified.remove(0);
                    }
                    unidentified.push(Channel::new(stream));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(ACCEPT_PAUSE),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
            for mut caller in std::mem::take(&mut unidentified) {
                match caller.has_short_frame(self.keys.as_ref()) {
                    Ok(true) => self.admit(caller)?,
                    Ok(false) => unidentified.push(caller),
                    Err(error) => {
                        error.downcast().into_iter().for_each(|why| self.lock_out(&caller, why));
                    }
                }
            }
        }
        let place = listener.local_addr()?.ip();
        Ok(self.fault.take().or_else(|| self.absence(start.elapsed(), place)).map_or(Ok(()), Err))
    }

    /// Anybody can connect, so a wrong key fails only that caller. It is remembered, since it may
    /// explain why a rank is absent.
    fn lock_out(&mut self, caller: &Channel, why: Mismatch) {
        let address = caller.stream.peer_addr().ok();
        self.locked_out = address.map(|address| (address.ip().to_canonical(), why));
        self.locked_out.inspect(|&(address, why)| why.report(address));
    }

    fn admit(&mut self, stream: Channel) -> io::Result<()> {
        let words = stream.receive_extended::<Hello, Greeting>(self.deadline).ok();
        let Some((hello, greeting)) = words.filter(|(hello, _)| hello.protocol == PROTOCOL) else {
            return Ok(());
        };
        let rank = hello.rank;
        if self.keys.is_some() && !stream.is_sealed() {
            let refusal = Err::<IpAddr, _>(key_fault(0, Mismatch::WeHaveNone));
            let _ = stream.send(&refusal, self.deadline);
            self.lock_out(&stream, Mismatch::TheyHaveNone);
            return Ok(());
        }
        // Version 1 has no name for its job, so it cannot be told from one of ours.
        if let Some((theirs, ours)) = greeting.as_ref().zip(self.greeting.as_ref())
            && theirs.job != ours.job
        {
            let (theirs, ours) = (theirs.describe_job(), ours.describe_job());
            let why = format!(
                "it belongs to {theirs}, but reached rank 0 of {ours}; give each job a MASTER_PORT of its own, or one job a single METAROCE_JOB_ID"
            );
            let _ = stream.send(&Err::<IpAddr, _>(Fault::setup(rank, why)), self.deadline);
            self.refused = Some(theirs);
            return Ok(());
        }
        let taken = !(1..self.terms.size).contains(&rank) || self.has(rank);
        let complaint = (hello.terms.difference(self.terms))
            .or_else(|| taken.then(|| "two processes claim to be that rank".to_owned()));
        // The rest are still awaited, so that they too learn why the job fails.
        self.fault = self.fault.take().or(complaint.map(|complaint| Fault::setup(rank, complaint)));
        self.deadline = self.deadline.min(after(hello.time_left));
        self.version = self.version.min(greeting.map_or(1, |greeting| greeting.version));
        stream.stream.set_nonblocking(false)?;
        stream.stream.set_nodelay(true)?;
        self.arrived.push((rank, stream));
        Ok(())
    }

    fn has(&self, rank: usize) -> bool {
        self.arrived.iter().any(|it| it.0 == rank)
    }

    /// Blames the ranks that have not come to `place`, if there are any.
    fn absence(&self, waited: Duration, place: IpAddr) -> Option<Fault> {
        let mut absent = (1..self.terms.size).filter(|&rank| !self.has(rank));
        let mut fault =
            Fault::new(absent.next()?, Cause::Absent { others: absent.collect(), waited });
        if place.is_loopback() {
            fault = fault.hinting("rank 0 listens on loopback only, since its MASTER_ADDR is localhost or the like, so other hosts cannot reach it");
        }
        if let Some((theirs, ours)) = self.refused.as_ref().zip(self.greeting.as_ref()) {
            fault = fault.hinting(format!(
                "this is {}, and a rank of {theirs} was refused",
                ours.describe_job()
            ));
        }
        if let Some((caller, mismatch)) = self.locked_out {
            fault = fault.hinting(format!("a caller at {caller} was refused, since it {mismatch}"));
        }
        Some(fault)
    }
}

fn lost<T>(rank: usize) -> Result<T, Fault> {
    Err(Fault::new(rank, Cause::Lost))
}

pub(super) fn key_fault(rank: usize, mismatch: Mismatch) -> Fault {
    Fault::setup(rank, format!("it {mismatch}"))
}

pub(super) fn own_failure(rank: usize) -> impl Fn(io::Error) -> Error {
    move |error| Fault::setup(rank, error).into()
}
