//! The 40 bytes that precede a datagram in its receive.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const UDP: u8 = 17;
const UDP_HEADER_LEN: usize = 8;
const IPV4_LEN: usize = 20;
/// Version 4, and a header of five words.
const IPV4_START: u8 = 0x45;
const DONT_FRAGMENT: u8 = 0x40;
/// The socket does not tell the real one.
const HOP_LIMIT: u8 = 64;

/// Where a datagram came from and went to.
///
/// As on RoCEv2, its bytes are an IPv6 header, or 20 unused bytes and an IPv4 header. They are made
/// up from what the socket tells, so only the addresses, the length and the DSCP are real.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    /// The sender's address.
    pub source: IpAddr,
    /// The address of the plane that it arrived on.
    pub destination: IpAddr,
}

impl Grh {
    /// How many bytes it takes of each receive.
    pub const LEN: usize = 40;

    /// Reads the start of a receive that a datagram has filled.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; Self::LEN] = bytes.first_chunk()?;
        let (source, destination) = if bytes[0] >> 4 == 6 {
            let addr = |at: usize| bytes[at..].first_chunk::<16>().map(|&octets| octets.into());
            (addr(8)?, addr(24)?)
        } else if bytes[IPV4_LEN] == IPV4_START {
            let addr = |at: usize| bytes[at..].first_chunk::<4>().map(|&octets| octets.into());
            (addr(32)?, addr(36)?)
        } else {
            return None;
        };
        Some(Self { source, destination })
    }

    /// The bytes for a UDP payload of `packet_len` bytes.
    pub(super) fn to_bytes(self, packet_len: usize, dscp: u8) -> [u8; Self::LEN] {
        let (mut bytes, len) = ([0; Self::LEN], UDP_HEADER_LEN + packet_len);
        if let IpAddr::V4(source) = self.source {
            let destination = match self.destination {
                IpAddr::V4(addr) => addr,
                IpAddr::V6(_) => Ipv4Addr::UNSPECIFIED,
            };
            let header = &mut bytes[IPV4_LEN..];
            (header[0], header[1], header[6]) = (IPV4_START, dscp << 2, DONT_FRAGMENT);
            header[2..4].copy_from_slice(&((IPV4_LEN + len) as u16).to_be_bytes());
            (header[8], header[9]) = (HOP_LIMIT, UDP);
            header[12..16].copy_from_slice(&source.octets());
            header[16..].copy_from_slice(&destination.octets());
            // Verbs programs tell the two forms apart by it.
            let checksum = checksum(header);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        } else {
            bytes[..2].copy_from_slice(&(6 << 12 | u16::from(dscp) << 6).to_be_bytes());
            bytes[4..6].copy_from_slice(&(len as u16).to_be_bytes());
            (bytes[6], bytes[7]) = (UDP, HOP_LIMIT);
            bytes[8..24].copy_from_slice(&as_v6(self.source).octets());
            bytes[24..].copy_from_slice(&as_v6(self.destination).octets());
        }
        bytes
    }
}

fn as_v6(addr: IpAddr) -> Ipv6Addr {
    match addr {
        IpAddr::V4(addr) => addr.to_ipv6_mapped(),
        IpAddr::V6(addr) => addr,
    }
}

/// The Internet checksum of RFC 1071.
fn checksum(header: &[u8]) -> u16 {
    !header.as_chunks().0.iter().fold(0u16, |sum, &word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_read_back_and_anything_else_does_not() {
        for (source, destination) in [("192.0.2.1", "192.0.2.7"), ("2001:db8::1", "2001:db8::7")] {
            let grh =
                Grh { source: source.parse().unwrap(), destination: destination.parse().unwrap() };
            assert_eq!(Grh::from_bytes(&grh.to_bytes(100, 63)), Some(grh));
            assert_eq!(Grh::from_bytes(&grh.to_bytes(100, 63)[..Grh::LEN - 1]), None);
        }
        assert_eq!(Grh::from_bytes(&[0; Grh::LEN]), None);
    }

    #[test]
    fn the_ipv4_form_is_a_valid_header() {
        let grh = Grh { source: [192, 168, 0, 1].into(), destination: [192, 168, 0, 199].into() };
        let header =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 64, 17, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199];
        assert_eq!(grh.to_bytes(87, 0)[..], [[0; IPV4_LEN], header].concat());
    }
}
