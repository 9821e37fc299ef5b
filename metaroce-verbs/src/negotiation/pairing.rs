//! Which of our planes should reach which of the peer's, going by addresses and routes alone.

use std::cell::LazyCell;
use std::net::{IpAddr, SocketAddr};

use super::Remote;
use crate::{Plane, PortPair, Wiring};

#[derive(Debug)]
pub(super) struct Pairing {
    pub pairs: Vec<PortPair>,
    /// The pairs to try if some of those do not answer.
    pub spares: Vec<PortPair>,
    /// The addresses that were left out because both hosts have them.
    pub shared: Vec<IpAddr>,
}

/// Pairs our planes with the peer's, or returns `None` if no pair could work. `is_detour` says
/// whether a plane's packets for an address would leave by another plane's interface.
pub(super) fn pair(
    ours: &[Plane],
    remote: &Remote,
    is_on_this_host: impl FnOnce() -> bool,
    is_detour: impl Fn(&Plane, IpAddr) -> bool,
) -> Option<Pairing> {
    let is_on_this_host = LazyCell::new(is_on_this_host);
    let theirs = remote.planes.iter().map(|ip| SocketAddr::new(ip.to_canonical(), remote.udp_port));
    let theirs = Vec::from_iter(theirs);
    let plane = |pair: &PortPair| &ours[usize::from(pair.local)];
    let ends = |pair: &PortPair| [plane(pair).addr, pair.addr.ip()];
    let is_order_free = remote.wiring == Wiring::planes();
    let mut all =
        if is_order_free { Wiring::full() } else { remote.wiring }.pairs(ours.len(), &theirs);
    // A loopback plane leads nowhere between two hosts, and must not lead a peer to our own.
    all.retain(|pair| {
        let [from, to] = ends(pair);
        from.is_ipv4() == to.is_ipv4()
            && (!from.is_loopback() && !to.is_loopback() || *is_on_this_host)
    });
    // An address that both hosts have, such as that of Docker's bridge, leads each host to itself,
    // so it is left out. But if no other pair remains it is kept: the peer is then in a container,
    // and its packets may yet come through NAT.
    let mut shared = Vec::from_iter(ours.iter().map(|plane| plane.addr));
    shared.retain(|&addr| {
        !addr.is_loopback() && theirs.iter().any(|it| it.ip() == addr) && !*is_on_this_host
    });
    let is_apart = |pair: &PortPair| ends(pair).iter().all(|addr| !shared.contains(addr));
    if all.iter().any(is_apart) {
        all.retain(is_apart);
    } else {
        shared.clear();
    }
    let is_off_link =
        |it: &PortPair| !plane(it).subnet.is_some_and(|net| net.contains(&it.addr.ip()));
    let is_detour = |it: &PortPair| is_off_link(it) && is_detour(plane(it), it.addr.ip());
    let (mut pairs, mut spares) = (all.clone(), Vec::new());
    if is_order_free {
        (pairs, spares) = partners(&all, is_off_link);
        // Looking up a route costs a system call, so those of all pairs are looked up only if a
        // chosen pair would leave by the wrong interface.
        if !spares.is_empty() && pairs.iter().any(is_detour) {
            (pairs, spares) = partners(&all, |pair| (is_off_link(pair), is_detour(pair)));
        }
    }
    let alias = remote.alias.filter(|&alias| theirs.iter().all(|it| it.ip() != alias));
    spares.extend(alias.into_iter().flat_map(|alias| {
        let addr = SocketAddr::new(alias, remote.udp_port);
        let alike = pairs.iter().filter(move |pair| pair.addr.is_ipv4() == alias.is_ipv4());
        alike.map(move |&pair| PortPair { addr, ..pair })
    }));
    (!pairs.is_empty()).then_some(Pairing { pairs, spares, shared })
}

/// Gives each plane one partner: that of the least `cost`, and of its own number if that leaves a
/// choice. Returns those pairs, and the rest.
fn partners<C: Ord>(
    all: &[PortPair],
    cost: impl Fn(&PortPair) -> C,
) -> (Vec<PortPair>, Vec<PortPair>) {
    let mut all = all.to_vec();
    all.sort_by_cached_key(|pair| (cost(pair), pair.local != pair.remote, pair.local, pair.remote));
    let (mut pairs, mut rest) = (Vec::<PortPair>::new(), Vec::new());
    for pair in all {
        let is_free = pairs.iter().all(|it| it.local != pair.local && it.remote != pair.remote);
        if is_free { &mut pairs } else { &mut rest }.push(pair);
    }
    pairs.sort_by_key(|pair| pair.local);
    (pairs, rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ports of the pairs between planes with these addresses, each on a /24.
    fn ports(ours: &[&str], theirs: &[&str], is_on_this_host: bool) -> Vec<(u8, u8)> {
        let plane = |text: &&str| {
            let mut plane = Plane::from_addr([127, 0, 0, 1].into()).unwrap();
            (plane.addr, plane.subnet) = (text.parse().unwrap(), format!("{text}/24").parse().ok());
            plane
        };
        // The routes of plane 10.7.0.1 lead to 10.7.0.0/16, and likewise for 10.8.0.1.
        let is_detour = |plane: &Plane, to: IpAddr| {
            let [from, to] = [plane.addr, to].map(|addr| addr.to_string()[..4].to_owned());
            ["10.7", "10.8"].contains(&&to[..]) && from != to
        };
        let remote = Remote::new(theirs.iter().map(|text| text.parse().unwrap()).collect(), 2766);
        let found =
            pair(&Vec::from_iter(ours.iter().map(plane)), &remote, || is_on_this_host, is_detour);
        found.iter().flat_map(|it| &it.pairs).map(|pair| (pair.local, pair.remote)).collect()
    }

    #[test]
    fn a_common_subnet_or_a_route_outweighs_the_order_of_the_lists() {
        let ours = ["10.0.0.1", "10.1.0.1"];
        assert_eq!(ports(&ours, &["10.1.0.2", "10.0.0.2"], false), [(0, 1), (1, 0)]);
        assert_eq!(ports(&ours, &["10.1.0.2"], false), [(1, 0)]);
        assert_eq!(ports(&ours, &["10.1.9.2", "10.0.9.2"], false), [(0, 0), (1, 1)]);
        let routed = ports(&["10.7.0.1", "10.8.0.1"], &["10.8.9.2", "10.7.9.2"], false);
        assert_eq!(routed, [(0, 1), (1, 0)]);
        let flat = ports(&["10.0.0.1", "10.0.0.2"], &["10.0.0.4", "10.0.0.3"], false);
        assert_eq!(flat, [(0, 0), (1, 1)]);
    }

    #[test]
    fn addresses_that_both_hosts_have_are_used_only_within_one() {
        for common in ["172.17.0.1", "127.0.0.1"] {
            let (ours, theirs) = ([common, "10.0.0.1"], ["10.9.0.2", common]);
            assert_eq!(ports(&ours, &theirs, false), [(1, 0)]);
            assert_eq!(ports(&ours, &theirs, true), [(0, 1), (1, 0)]);
        }
        assert_eq!(ports(&["172.17.0.2"], &["172.17.0.2"], false), [(0, 0)]);
        assert_eq!(ports(&["127.0.0.1"], &["127.0.0.1"], false), []);
    }

    #[test]
    fn a_pair_has_one_address_family() {
        let ours = ["10.0.0.1", "fd00::1"];
        assert_eq!(ports(&ours, &["fe00::2", "10.9.0.2"], false), [(0, 1), (1, 0)]);
        assert_eq!(ports(&ours[..1], &["fd00::2"], false), []);
    }
}
