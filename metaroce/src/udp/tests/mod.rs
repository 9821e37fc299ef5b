//! Real sockets on loopback.

mod open;
mod receive;
mod send;
mod sleep;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use super::*;

const FAMILIES: [&str; 2] = ["127.0.0.1", "::1"];
/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(30);

/// Options with ports that no other test of this process uses, below the ephemeral range.
fn options() -> SocketOptions {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + 32 * NEXT.fetch_add(1, Ordering::Relaxed);
    SocketOptions {
        udp_ports: first..=first + 31,
        receive_buffer: 208 * 1024,
        gso: true,
        gro: true,
    }
}

/// Bytes in which a misplaced datagram shows.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}

/// A received datagram.
#[derive(Debug)]
struct Datagram {
    port: u8,
    from: SocketAddr,
    ce: bool,
    tos: u8,
    bytes: Vec<u8>,
}

/// Sockets that send to themselves.
struct Loop {
    planes: Vec<Plane>,
    sockets: Sockets,
    batch: Batch,
}

impl Loop {
    fn new(planes: &str) -> Self {
        Self::with(planes, &options())
    }

    fn with(planes: &str, options: &SocketOptions) -> Self {
        let planes = parse_planes(planes).unwrap();
        Self { sockets: Sockets::open(&planes, options).unwrap(), planes, batch: Batch::new() }
    }

    fn train<'a>(&self, port: u8, segment: usize, bytes: &'a [u8]) -> Train<'a> {
        let to = SocketAddr::new(self.planes[usize::from(port)].addr, self.sockets.udp_port());
        Train { port, entropy: 0, to, tos: 0, segment, bytes }
    }

    fn send(&mut self, port: u8, segment: usize, bytes: &[u8]) {
        self.sockets.send(&self.train(port, segment, bytes));
    }

    /// Backlogs `train` as if the send buffer were full, which on loopback it never is.
    fn hold(&mut self, train: &Train<'_>) {
        let Sockets { sender, counters, .. } = &mut self.sockets;
        let place =
            sender.planes[usize::from(train.port)].0.place(train.entropy, train.tos, counters);
        sender.hold(place, train, counters);
    }

    /// Waits for exactly `count` datagrams.
    fn take(&mut self, count: usize) -> Vec<Datagram> {
        let mut all = Vec::new();
        while all.len() < count {
            let wake = self.sockets.sleeper().watch(Some(HANG));
            assert_ne!(wake, Wake::default(), "{} of {count} datagrams arrived", all.len());
            self.sockets.link_states();
            self.sockets.receive(&mut self.batch);
            for received @ Received { port, from, ce, tos, .. } in self.batch.iter() {
                all.extend(received.datagrams().map(|bytes| Datagram {
                    port,
                    from,
                    ce,
                    tos,
                    bytes: bytes.to_vec(),
                }));
            }
        }
        assert_eq!(all.len(), count);
        all
    }

    /// Waits for `bytes`, in datagrams of `segment`.
    fn expect(&mut self, segment: usize, bytes: &[u8]) -> Vec<Datagram> {
        let all = self.take(bytes.len().div_ceil(segment));
        assert!(all.iter().map(|datagram| &datagram.bytes[..]).eq(bytes.chunks(segment)));
        all
    }
}
