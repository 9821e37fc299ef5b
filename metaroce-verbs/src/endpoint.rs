//! What two queue pairs must know of each other.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use metaroce::device::route_payload;
use metaroce::wire::is_unicast;

use crate::limits::MAX_PORTS;
use crate::{Context, Error, Mtu, OpenError, PortPair, Psn, QpNum, Result, Wiring};

/// Where a queue pair is and how it starts. Get it to the peer by any means.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// let bytes = qp.endpoint().to_bytes();
/// // At the peer:
/// let remote = Endpoint::from_bytes(&bytes)?;
/// assert_eq!((remote.qp_num, remote.udp_port), (qp.qp_num(), context.udp_port()));
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its number.
    pub qp_num: QpNum,
    /// Its first sequence numbers: its `sq_psn` and the peer's `rq_psn`.
    pub psn: Psn,
    /// The UDP port that its device listens on.
    pub udp_port: u16,
    /// Its device's address on each plane. In verbs these are its GIDs.
    pub planes: Vec<IpAddr>,
}

/// The first byte of an endpoint's bytes.
const FORMAT: u8 = 1;

impl Endpoint {
    /// An endpoint from its parts, for a program that exchanges them in a format of its own.
    pub fn new(qp_num: QpNum, psn: Psn, udp_port: u16, planes: Vec<IpAddr>) -> Self {
        Self { qp_num, psn, udp_port, planes }
    }

    /// 12 bytes and 16 for each plane, as `docs/wire.md` lays out.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![FORMAT, u8::try_from(self.planes.len()).unwrap_or(u8::MAX)];
        bytes.extend(self.udp_port.to_be_bytes());
        bytes.extend(self.qp_num.0.to_be_bytes());
        bytes.extend(self.psn.0.to_be_bytes());
        bytes.extend(self.planes.iter().flat_map(|plane| match plane {
            IpAddr::V4(addr) => addr.to_ipv6_mapped().octets(),
            IpAddr::V6(addr) => addr.octets(),
        }));
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) made. It must have a port and 1 to 16 unicast planes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).filter(Self::is_valid).ok_or(Error::BadEndpoint)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[format, count], rest) = bytes.split_first_chunk()?;
        let (udp_port, rest) = rest.split_first_chunk()?;
        let (qp_num, rest) = rest.split_first_chunk()?;
        let (psn, rest) = rest.split_first_chunk()?;
        let (planes, rest) = rest.as_chunks::<16>();
        (format == FORMAT && planes.len() == usize::from(count) && rest.is_empty()).then(|| Self {
            qp_num: QpNum(u32::from_be_bytes(*qp_num)),
            psn: Psn(u32::from_be_bytes(*psn)),
            udp_port: u16::from_be_bytes(*udp_port),
            planes: planes.iter().map(|&octets| Ipv6Addr::from(octets).to_canonical()).collect(),
        })
    }

    fn is_valid(&self) -> bool {
        self.udp_port != 0
            && (1..=MAX_PORTS).contains(&self.planes.len())
            && self.planes.iter().copied().all(is_unicast)
    }
}

impl Context {
    /// The port pairs between this device and `remote` that `wiring` allows and that have one
    /// address family.
    pub fn port_pairs(&self, remote: &Endpoint, wiring: &Wiring) -> Result<Vec<PortPair>> {
        let planes = &self.config().planes;
        let addrs: Vec<_> = remote
            .planes
            .iter()
            .map(|ip| SocketAddr::new(ip.to_canonical(), remote.udp_port))
            .collect();
        let mut pairs = wiring.pairs(planes.len(), &addrs);
        pairs.retain(|pair| planes[usize::from(pair.local)].addr.is_ipv4() == pair.addr.is_ipv4());
        if pairs.is_empty() {
            return Err(self.unreachable(remote.planes.clone()));
        }
        Ok(pairs)
    }

    /// The largest MTU that our routes to all of `pairs` carry without fragments. A pair that has
    /// no route for now is left out, since a plane that is down must not prevent a connection.
    pub fn path_mtu(&self, pairs: &[PortPair]) -> Result<Mtu> {
        let planes = &self.config().planes;
        let mut rooms = Vec::new();
        for pair in pairs {
            let Some(plane) = planes.get(usize::from(pair.local)) else { continue };
            match route_payload(plane, pair.addr.ip()) {
                // A lack of descriptors must not be taken for a missing route.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(
                        OpenError::System { action: "look a route up".into(), error }.into()
                    );
                }
                room => rooms.extend(room),
            }
        }
        let mtu = rooms
            .into_iter()
            .min()
            .and_then(|room| Mtu::fitting(room.saturating_sub(self.config().packet_overhead())));
        mtu.ok_or_else(|| self.unreachable(pairs.iter().map(|pair| pair.addr.ip()).collect()))
    }

    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        self.config().planes.iter().map(|plane| plane.addr).collect()
    }

    fn unreachable(&self, remote: Vec<IpAddr>) -> Error {
        Error::Unreachable { local: self.addresses(), remote }
    }
}
