//! Which local ports reach which remote ones (7.5.2).

use std::net::SocketAddr;

use crate::proto::limits::MAX_PORTS;
use crate::wire::PortSet;

/// One way to a peer: a port of ours and a port of theirs that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortPair {
    /// Our port.
    pub local: u8,
    /// The peer's number for its port, which is its bit in the Active Port Set.
    pub remote: u8,
    /// The address of that port, with the UDP port that the peer listens on.
    pub addr: SocketAddr,
}

/// A wiring table: for each local port, the remote ports that it reaches.
///
/// ```
/// use metaroce::proto::Wiring;
///
/// let peer = ["10.0.0.2:2766".parse()?, "10.1.0.2:2766".parse()?];
/// assert_eq!(Wiring::planes().pairs(2, &peer).len(), 2);
/// assert_eq!(Wiring::full().pairs(2, &peer).len(), 4);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wiring([PortSet; MAX_PORTS]);

impl Wiring {
    /// Disjoint planes: each port reaches the remote port of the same number (table 7.1).
    pub fn planes() -> Self {
        Self::from_fn(|local, remote| local == remote)
    }

    /// One fabric: each port reaches every remote port (table 7.2).
    pub fn full() -> Self {
        Self::from_fn(|_, _| true)
    }

    /// Any other table (table 7.3). A port that `reaches` never names is disabled.
    pub fn from_fn(reaches: impl Fn(u8, u8) -> bool) -> Self {
        Self(std::array::from_fn(|local| {
            let mut row = PortSet::default();
            (0..MAX_PORTS as u8).for_each(|remote| row.set(remote, reaches(local as u8, remote)));
            row
        }))
    }

    /// Whether `local` reaches `remote`.
    pub fn reaches(&self, local: u8, remote: u8) -> bool {
        self.0.get(usize::from(local)).is_some_and(|row| row.contains(remote))
    }

    /// The table as the peer would write it.
    #[must_use]
    pub fn reversed(&self) -> Self {
        Self::from_fn(|local, remote| self.reaches(remote, local))
    }

    /// The pairs between `local_ports` ports and a peer whose ports have the addresses `remote`.
    ///
    /// They come diagonal by diagonal, so that consecutive flows differ in both ports (7.5.3).
    pub fn pairs(&self, local_ports: usize, remote: &[SocketAddr]) -> Vec<PortPair> {
        let (locals, remotes) = (local_ports.min(MAX_PORTS), remote.len().min(MAX_PORTS));
        (0..remotes)
            .flat_map(|shift| (0..locals).map(move |local| (local, (local + shift) % remotes)))
            .map(|(local, port)| PortPair {
                local: local as u8,
                remote: port as u8,
                addr: remote[port],
            })
            .filter(|pair| self.reaches(pair.local, pair.remote))
            .collect()
    }
}

impl Default for Wiring {
    fn default() -> Self {
        Self::planes()
    }
}
