//! The addresses that are reached only from our listening port, as NAT or a firewall demands.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use crate::proto::{Arrival, PathReport, Route};

/// For each such address, and our port that leads there, how many paths need it so.
#[derive(Debug, Default)]
pub(crate) struct Pins(FxHashMap<(u8, SocketAddr), u32>);

fn pinned(paths: &[PathReport]) -> impl Iterator<Item = (u8, SocketAddr)> {
    paths.iter().filter(|path| path.pinned).map(|path| (path.pair.local, path.pair.addr))
}

impl Pins {
    pub(crate) fn replace(&mut self, before: &[PathReport], after: &[PathReport]) {
        pinned(after).for_each(|pin| *self.0.entry(pin).or_default() += 1);
        for pin in pinned(before) {
            if let Entry::Occupied(mut count) = self.0.entry(pin) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }

    #[inline]
    fn has(&self, port: u8, addr: SocketAddr) -> bool {
        !self.0.is_empty() && self.0.contains_key(&(port, addr))
    }

    /// `route`, from the listening port if its destination is pinned.
    #[inline]
    pub(crate) fn apply(&self, route: Route) -> Route {
        let entropy = if self.has(route.port, route.to) { Route::LISTENING } else { route.entropy };
        Route { entropy, ..route }
    }

    /// Where to answer `arrival`, whose sender says that it has this `listening_port`.
    #[inline]
    pub(crate) fn answer_to(&self, arrival: &Arrival, listening_port: u16) -> SocketAddr {
        let from = arrival.source();
        if self.has(arrival.port, from) { from } else { SocketAddr::new(from.ip(), listening_port) }
    }
}
