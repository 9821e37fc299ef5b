//! A NAT, or a firewall, that lets in only the replies to what has gone out.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use metaroce::proto::Time;
use metaroce::wire::DEFAULT_UDP_PORT;

/// It gives each source and destination a port of its own, which is the hardest kind to pass.
#[derive(Debug)]
pub struct Nat {
    inside: IpAddr,
    outside: IpAddr,
    timeout: Duration,
    /// By the inner and the far end: what the far end sees, and when it was last used.
    mappings: HashMap<(SocketAddr, SocketAddr), (SocketAddr, Time)>,
    next_port: u16,
}

impl Nat {
    /// Shows `inside` as `outside`, or only filters if they are the same. A mapping lasts for
    /// `timeout` after its last packet.
    pub fn new(inside: IpAddr, outside: IpAddr, timeout: Duration) -> Self {
        Self { inside, outside, timeout, mappings: HashMap::new(), next_port: 10_000 }
    }

    /// Forgets all mappings.
    pub fn flush(&mut self) {
        self.mappings.clear();
    }

    /// The source and destination with which a packet goes on, if it does.
    pub(crate) fn translate(
        &mut self,
        now: Time,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Option<(SocketAddr, SocketAddr)> {
        self.mappings.retain(|_, (_, used)| now - *used < self.timeout);
        if from.ip() == self.inside {
            let (seen, used) = self.mappings.entry((from, to)).or_insert_with(|| {
                self.next_port += 1;
                let translated = SocketAddr::new(self.outside, self.next_port);
                (if self.inside == self.outside { from } else { translated }, now)
            });
            *used = now;
            Some((*seen, to))
        } else if to.ip() == self.inside || to.ip() == self.outside {
            let mut mappings = self.mappings.iter();
            let (&(inner, _), _) =
                mappings.find(|((_, far), (seen, _))| (*far, *seen) == (from, to))?;
            // Nothing reads a source socket.
            (inner.port() == DEFAULT_UDP_PORT).then_some((from, inner))
        } else {
            Some((from, to))
        }
    }
}
