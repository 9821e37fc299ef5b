//! Jobs whose packets all pass through a relay that can lose them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread;
use std::time::Duration;

use metaroce_collectives::{Communicator, Options, Store};
use metaroce_verbs::{Addressing, Plane};
use socket2::SockRef;

use crate::in_parallel;

/// The second byte of the hosts' addresses, and of the relay's stand-ins for them.
const REAL: u8 = 68;
const RELAYED: u8 = 69;

#[derive(Default)]
pub(crate) struct InMemory(pub(crate) Mutex<HashMap<String, Vec<u8>>>);

impl Store for InMemory {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

/// Gives out the relay's addresses for the real ones. Only rank 0 sees one of those: its own.
struct Redirecting(InMemory);

impl Store for Redirecting {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let mut value = value.to_vec();
        for at in 3..value.len() {
            if value[at - 3..=at] == [0xff, 0xff, 127, REAL] {
                value[at] = RELAYED;
            }
        }
        self.0.set(key, &value)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.0.get(key)
    }
}

/// Runs `work` on a rank for each of `hosts`, of which the first must have no other rank. `passes`
/// is given the hosts that a packet is from and for, and its length.
pub(crate) fn relayed_job(
    hosts: &[u8],
    options: &Options,
    passes: impl Fn([u8; 2], usize) -> bool + Sync,
    work: impl Fn(Communicator) + Sync,
) {
    static JOBS: AtomicU8 = AtomicU8::new(0);
    let job = JOBS.fetch_add(1, Relaxed) % 31;
    let address =
        |kind, host: u8| Ipv4Addr::new(127, kind, std::process::id() as u8, 1 + 8 * job + host);
    // Devices that share an address take one port after another.
    let first_port = Addressing::default().base_port;
    let mut sockets = HashMap::new();
    for &host in hosts {
        let port = (first_port..).find(|&port| !sockets.contains_key(&(host, port))).unwrap();
        let socket = UdpSocket::bind((address(RELAYED, host), port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
        sockets.insert((host, port), socket);
    }
    let source = |&host| (host, UdpSocket::bind((address(RELAYED, host), 0)).unwrap());
    let sources: HashMap<_, _> = hosts.iter().map(source).collect();
    let (store, done) = (Redirecting(InMemory::default()), AtomicBool::new(false));
    let forward = |&(host, port): &(u8, u16)| {
        let mut packet = [0; 1 << 14];
        while !done.load(Relaxed) {
            let Ok((len, from)) = sockets[&(host, port)].recv_from(&mut packet) else { continue };
            let sender = hosts.iter().find(|&&host| from.ip() == IpAddr::from(address(REAL, host)));
            if let Some(&sender) = sender.filter(|&&sender| passes([sender, host], len)) {
                // Answers through NAT go back to a listening port, so no other port may pass for one.
                let stand_in = sockets.get(&(sender, from.port())).unwrap_or(&sources[&sender]);
                let _ = stand_in.send_to(&packet[..len], (address(REAL, host), port));
            }
        }
    };
    let run_rank = |rank: usize| {
        let mut options = options.clone();
        options.device.planes = vec![Plane::from_addr(address(REAL, hosts[rank]).into()).unwrap()];
        work(Communicator::join_through(&store, rank, hosts.len(), &options).unwrap());
    };
    thread::scope(|scope| {
        sockets.keys().for_each(|key| drop(scope.spawn(|| forward(key))));
        let outcome = scope.spawn(|| in_parallel(0..hosts.len(), run_rank)).join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}
