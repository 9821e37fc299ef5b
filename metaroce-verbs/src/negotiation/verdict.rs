//! What a survey's findings mean, in words. `docs/operations.md` lists each sentence.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use super::Findings;
use crate::{Mismatch, PathReport, Plane, PortPair};

/// How many of a device's ports a firewall is asked to open: those for the first 128 on an address.
const USUAL_PORTS: u16 = 128;

/// Why no path to a peer could be proven, although its address is known.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NoPath {
    /// What became of each path's probes.
    pub paths: Vec<PathReport>,
    /// Our end of each.
    pub local: Vec<SocketAddr>,
    ports: RangeInclusive<u16>,
    has_route: bool,
    /// What the peer's packets have shown of its key, if that is not ours.
    pub(super) key: Option<Mismatch>,
    /// Whether we have a key. Probes then wait for a handshake, which needs both directions.
    pub(super) is_sealed: bool,
    /// Whether the peer has said which of our probes it got.
    pub(crate) is_peer_heard: bool,
    /// The address of a side that seems to have named no planes, although the other has.
    pub(crate) without_planes: Option<IpAddr>,
}

impl NoPath {
    pub(super) fn new(
        paths: &[PathReport],
        local: impl Fn(PortPair) -> SocketAddr,
        ports: RangeInclusive<u16>,
        has_route: bool,
    ) -> Self {
        let local = paths.iter().map(|path| local(path.pair)).collect();
        let paths = paths.to_vec();
        Self {
            paths,
            local,
            ports,
            has_route,
            key: None,
            is_sealed: false,
            is_peer_heard: false,
            without_planes: None,
        }
    }
}

impl std::error::Error for NoPath {}

impl fmt::Display for NoPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends = self.paths.iter().zip(&self.local);
        let best =
            ends.rev().max_by_key(|(path, _)| u8::from(path.outbound) + u8::from(path.inbound));
        let Some((path, ours)) = best else { return f.write_str("there is no path to the peer") };
        let theirs = path.pair.addr;
        if let Some(mismatch) = self.key {
            return write!(f, "the device at {} {mismatch}", theirs.ip());
        }
        let (from, to) = if path.outbound { (theirs, *ours) } else { (*ours, theirs) };
        match (path.outbound, path.inbound) {
            (true, true) => {
                return write!(
                    f,
                    "UDP gets through between {ours} and {theirs}, but no packet of data's size does; look for a small MTU, heavy loss, or a firewall"
                );
            }
            (false, false) if !self.has_route => {
                write!(f, "no route leads from {} to {}", ours.ip(), theirs.ip())?
            }
            (false, false) if self.is_sealed => write!(
                f,
                "no UDP gets through both ways between {ours} and {theirs}, and with a key it does not show which way fails"
            )?,
            (false, false) if self.is_peer_heard => {
                write!(f, "no UDP gets through in either direction between {ours} and {theirs}")?
            }
            (false, false) => write!(
                f,
                "no UDP from {ours} to {theirs} is answered, and none comes the other way"
            )?,
            _ => write!(
                f,
                "no UDP gets through from {} to {to}, although it does the other way",
                from.ip()
            )?,
        }
        if self.paths.len() > 1 {
            f.write_str(", and no other plane does better")?;
        }
        f.write_str("; ")?;
        if let Some(addr) =
            self.without_planes.filter(|_| self.is_peer_heard && !path.inbound && !path.outbound)
        {
            write!(
                f,
                "{addr} is only the address that set-up ran over, so give that side --planes or METAROCE_PLANES too, or else "
            )?;
        } else if !self.has_route && !path.inbound && !path.outbound {
            return f.write_str(
                "add one, or name matching planes on both sides with --planes or METAROCE_PLANES",
            );
        }
        if !self.is_peer_heard && !path.inbound {
            f.write_str(
                "check that both sides have matching --planes (METAROCE_PLANES) and keys, and ",
            )?;
        }
        let (first, last) = self.ports.clone().into_inner();
        let last =
            last.min(first.saturating_add(USUAL_PORTS - 1)).max(theirs.port()).max(ours.port());
        write!(f, "allow UDP to ports {first}-{last}, from any port, in each firewall on the way")
    }
}

fn name(plane: &Plane) -> String {
    plane.interface.as_ref().map_or(plane.to_string(), |name| format!("{plane} ({name})"))
}

/// What is amiss although some path is proven. Both hosts have the addresses in `shared`.
pub(super) fn warnings<'a>(
    findings: &Findings,
    shared: &[IpAddr],
    plane: impl Fn(PortPair) -> &'a Plane,
) -> Vec<String> {
    let shared = shared.iter().map(|addr| {
        format!("plane {addr} is left out, since both hosts have that address; take it off the list of planes")
    });
    let unproven = findings.paths.iter().filter(|path| path.mtu.is_none()).map(|path| {
        let (ours, theirs) = (name(plane(path.pair)), path.pair.addr);
        format!("plane {ours} does not reach {theirs} yet, and joins when it does; check its link, and its firewall for UDP")
    });
    shared.chain(unproven.filter(|_| findings.mtu.is_some())).collect()
}

/// The warning that `plane` leaves by `interface` and not its own. Linux routes by destination
/// alone unless it is given rules.
pub(super) fn detour(plane: &Plane, interface: &str) -> Option<String> {
    let (ours, own) = (name(plane), plane.interface.as_ref()?);
    Some(format!(
        "plane {ours} leaves by {interface}, since no route takes it through {own}; add source routing, as `metaroce doctor` shows"
    ))
}
