//! Learning all of a peer's planes from the address of one, as the C library must: a verbs program
//! exchanges a single GID. A Rust program has the whole `Endpoint`, so this is not in the API.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use metaroce::proto::{Engine, Notification};

use crate::Context;
use crate::echo::EchoRequest;

/// The waits after each attempt, in milliseconds. They outlast a peer that is descheduled.
const WAITS: [u64; 10] = [5, 10, 20, 40, 80, 100, 100, 150, 200, 300];

/// After this many of our echoes are answered and no query is, the peer is taken to be another
/// implementation.
const ECHOES_ENOUGH: usize = 4;

impl Context {
    /// Lets peers ask for this device's addresses with [`planes_of`](Self::planes_of).
    #[doc(hidden)]
    pub fn announce_planes(&self) {
        self.device.with(|engine, _| engine.announce_planes());
    }

    /// Asks the device at `peer`, first over our plane `port` and then over the others too, for its address on each of its planes.
    ///
    /// A device that does not announce them lists none. If nothing answers within a second, the
    /// result is `None`. Meanwhile the replies to other echoes are dropped.
    #[doc(hidden)]
    pub fn planes_of(&self, port: u8, peer: SocketAddr) -> Option<Vec<IpAddr>> {
        // Two queries at once would take each other's replies.
        let _lock = self.asking.lock();
        let (nonce, mut echoes) = (getrandom::u64().unwrap_or_default(), 0);
        let planes = (0..).zip(&self.config().planes);
        let alike = planes.filter(|(_, plane)| plane.addr.is_ipv4() == peer.is_ipv4());
        for (attempt, wait) in WAITS.into_iter().enumerate() {
            // The two hosts may list their planes in different orders.
            for (from, _) in alike.clone().filter(|&(from, _)| from == port || attempt > 0) {
                self.device.with(|engine, _| engine.ask_planes(from, peer, nonce)).ok()?;
            }
            let deadline = Instant::now() + Duration::from_millis(wait);
            let planes = self.device.wait(Notification::Echo, Some(deadline), Engine::poll_planes);
            if planes.is_some() {
                return planes;
            }
            let replies = std::iter::from_fn(|| self.wait_echo(Duration::ZERO));
            echoes += replies.filter(|reply| reply.id == nonce as u16).count();
            if echoes >= ECHOES_ENOUGH {
                return Some(Vec::new());
            }
            self.post_echo(EchoRequest::new(port, peer, nonce as u16)).ok()?;
        }
        (echoes > 0).then(Vec::new)
    }
}
