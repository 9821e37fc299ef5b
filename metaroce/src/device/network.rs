//! Carries packets between the engine and the UDP sockets.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::driver::{Bell, Intake, Network};
use super::sealed::{self, Sealed};
use super::stage::Stage;
use super::{DeviceConfig, OpenError, Plane};
use crate::proto::{Arrival, Engine, PortPair, Time};
use crate::psp::{self, Guard, Mismatches, Path, PspCounters, Purpose};
use crate::udp::{Batch, Sleeper, SocketOptions, Sockets};
use crate::wire;

/// How often a caller that drives the device looks at the links.
const LINK_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// After a train this long, the next is likely to follow within [`STREAM_GAP`]. Staying awake for
/// it costs less than being woken, which the sender pays for as well.
const LONG_TRAIN: usize = 32 << 10;
const STREAM_GAP: Duration = Duration::from_micros(30);

pub(super) struct UdpNetwork {
    stage: Stage,
    /// With a key, packets go through this and not through the stage.
    sealed: Option<Box<Sealed>>,
    /// If we have no key, the peers that seem to have one.
    keyed_peers: Mismatches,
    batch: Batch,
    origin: Instant,
    planes: u8,
    packet_overhead: usize,
    next_link_check: Time,
    bell: UdpBell,
    stream_gap: Duration,
    /// Until when another long train is expected.
    streaming_until: Time,
}

impl UdpNetwork {
    pub(super) fn open(config: &DeviceConfig) -> Result<Self, OpenError> {
        let options = SocketOptions {
            udp_ports: config.addressing.ports(),
            receive_buffer: config.receive_buffer,
            gso: config.gso,
            gro: config.gro,
        };
        let sockets = Sockets::open(&config.planes, &options)?;
        let listening = |plane: &Plane| SocketAddr::new(plane.addr, sockets.udp_port());
        let guard = config.keys.clone().map(|keys| {
            Guard::new(keys, Purpose::Packets, config.planes.iter().map(listening).collect())
        });
        Ok(Self {
            sealed: guard.map(|guard| Box::new(Sealed::new(guard))),
            keyed_peers: Mismatches::default(),
            bell: UdpBell {
                sleeper: sockets.sleeper(),
                link_changed: Arc::default(),
                streaming: Arc::default(),
            },
            stage: Stage::new(sockets),
            batch: Batch::new(),
            origin: Instant::now(),
            planes: config.planes.len() as u8,
            packet_overhead: config.packet_overhead(),
            next_link_check: Time::ZERO,
            stream_gap: config.spin.min(STREAM_GAP),
            streaming_until: Time::ZERO,
        })
    }

    pub(super) fn sockets(&self) -> &Sockets {
        &self.stage.sockets
    }

    pub(super) fn mismatches(&self) -> &Mismatches {
        self.sealed.as_ref().map_or(&self.keyed_peers, |sealed| sealed.guard.mismatches())
    }

    pub(super) fn psp_counters(&self) -> PspCounters {
        let counters = self.sealed.as_ref().map(|sealed| sealed.guard.counters());
        PspCounters {
            psp_key_mismatches: self.mismatches().count(),
            ..counters.unwrap_or_default()
        }
    }

    pub(super) fn prepare_keys(&mut self, pairs: &[PortPair]) {
        let now = self.now();
        if let Some(sealed) = &mut self.sealed {
            pairs.iter().for_each(|it| sealed.guard.prepare(now, Path::new(it.local, it.addr)));
            sealed.flush(&mut self.stage.sockets);
        }
    }

    /// Gives the engine the packets of a batch that came in the clear.
    fn receive_clear(&mut self, engine: &mut Engine, now: Time) {
        // Acks first: one that trails a reply must complete the request before the reply completes.
        for acks in [true, false] {
            for received in self.batch.iter() {
                let unclassed = Arrival::new(received.port, received.from, received.ce);
                let arrival = Arrival { dscp: received.tos >> 2, ..unclassed };
                let (others, trailing) = split_off_acks(received.bytes, received.segment);
                let train = if acks { trailing } else { others };
                if !train.is_empty() || acks && received.bytes.is_empty() {
                    engine.handle_train(now, &arrival, received.segment, train);
                }
            }
        }
    }

    /// Tells the peers whose hellos are in the batch that we have no key.
    #[cold]
    fn turn_keyed_peers_away(&mut self, now: Time) {
        for it in self.batch.iter() {
            let hello = it.datagrams().next().unwrap_or_default();
            if let Some(refusal) = self.keyed_peers.turn_away(now, it.port, it.from, hello) {
                sealed::send_transmit(&mut self.stage.sockets, &refusal);
            }
        }
    }

    fn check_links(&mut self, engine: &mut Engine, now: Time) {
        if now < self.next_link_check && !self.bell.link_changed.load(Ordering::Relaxed) {
            return;
        }
        self.bell.link_changed.store(false, Ordering::Relaxed);
        self.next_link_check = now + LINK_CHECK_INTERVAL;
        if let Some(up) = self.stage.sockets.link_states() {
            (0..self.planes).for_each(|port| engine.set_link(port, up.contains(port)));
            for (port, mtu) in self.stage.sockets.link_mtus(self.packet_overhead) {
                engine.set_link_mtu(port, mtu);
            }
        }
    }
}

impl Network for UdpNetwork {
    type Bell = UdpBell;

    fn bell(&self) -> UdpBell {
        self.bell.clone()
    }

    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    fn receive(&mut self, engine: &mut Engine, now: Time) -> Intake {
        self.check_links(engine, now);
        if self.stage.sockets.receive(&mut self.batch) == 0 {
            if let Some(sealed) = &mut self.sealed {
                sealed.guard.handle_timeout(now);
            }
            self.bell.streaming.store(now < self.streaming_until, Ordering::Relaxed);
            return Intake::Nothing;
        }
        // The thread may have been held up since `now`. An ack that came meanwhile would show a
        // round trip shorter than the path's, and all later ones would look like a queue.
        let now = self.now();
        match &mut self.sealed {
            Some(sealed) => sealed.receive(engine, &mut self.batch, now),
            None => self.receive_clear(engine, now),
        }
        let (mut long, mut hello) = (false, false);
        for received in self.batch.iter() {
            long |= received.bytes.len() >= LONG_TRAIN;
            hello |= received.bytes.starts_with(&psp::MAGIC);
        }
        if long {
            self.streaming_until = self.now() + self.stream_gap;
        }
        if hello && self.sealed.is_none() {
            self.turn_keyed_peers_away(now);
        }
        if self.batch.is_full() { Intake::Some } else { Intake::All }
    }

    fn transmit(&mut self, engine: &mut Engine, budget: usize) -> bool {
        self.stage.sockets.flush_backlog();
        if let Some(sealed) = &mut self.sealed {
            let clock = || Time::ZERO + self.origin.elapsed();
            return sealed.transmit(engine, &mut self.stage.sockets, clock, budget);
        }
        self.stage.spent = 0;
        while self.stage.spent < budget
            && engine.wants_transmit()
            && engine.poll_transmit(self.now(), &mut self.stage)
        {}
        self.stage.spent > 0
    }

    fn is_lingering(&self) -> bool {
        self.sealed.as_ref().is_some_and(|sealed| sealed.is_lingering())
    }

    fn deadline(&self) -> Option<Time> {
        self.sealed.as_ref()?.guard.next_deadline()
    }
}

/// Splits a train before the acks that end it.
fn split_off_acks(train: &[u8], segment: usize) -> (&[u8], &[u8]) {
    let acks = train.chunks(segment.max(1)).rev().take_while(|datagram| wire::is_ack(datagram));
    train.split_at(train.len() - acks.map(<[u8]>::len).sum::<usize>())
}

impl fmt::Debug for UdpNetwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UdpNetwork")
            .field("udp_port", &self.sockets().udp_port())
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug)]
pub(super) struct UdpBell {
    sleeper: Arc<Sleeper>,
    /// Set when a sleep ended because of a link, so that the next turn looks at once.
    link_changed: Arc<AtomicBool>,
    /// Set while a long train is expected at any moment, so that a watch ends at once.
    streaming: Arc<AtomicBool>,
}

impl Bell for UdpBell {
    fn ring(&self) {
        self.sleeper.ring();
    }

    fn nap(&self, span: Duration) {
        self.sleeper.nap(span);
    }

    fn prolong_nap(&self, span: Duration) {
        self.sleeper.set_alarm(span);
    }

    fn watch(&self, limit: Option<Duration>) {
        if !self.streaming.load(Ordering::Relaxed) && self.sleeper.watch(limit).link_changed {
            self.link_changed.store(true, Ordering::Relaxed);
        }
    }
}
