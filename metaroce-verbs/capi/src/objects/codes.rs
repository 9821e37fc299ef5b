//! The numbers in which verbs writes addresses, rights, MTUs, waits and tags.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use metaroce_verbs::{Access, Mtu, QpNum, Tag};

use crate::abi::*;
use crate::error::{Result, require};

/// The MTUs in the order of their verbs codes, which start at one. The last is the extension of
/// 10.5.
pub(crate) const MTUS: [Mtu; 6] =
    [Mtu::Mtu256, Mtu::Mtu512, Mtu::Mtu1024, Mtu::Mtu2048, Mtu::Mtu4096, Mtu::Mtu8192];

pub(crate) fn mtu_code(mtu: Mtu) -> u32 {
    MTUS.iter().take_while(|&&smaller| smaller <= mtu).count() as u32
}

pub(crate) fn gid_of(addr: IpAddr) -> Gid {
    match addr {
        IpAddr::V4(addr) => addr.to_ipv6_mapped().octets(),
        IpAddr::V6(addr) => addr.octets(),
    }
}

pub(crate) fn address_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// The address in `dgid`, if it can be a peer's.
pub(crate) fn destination(dgid: Gid) -> Result<IpAddr> {
    let addr = address_of(dgid);
    require!(metaroce_verbs::is_unicast(addr), "`dgid` is {addr}, which is no host");
    Ok(addr)
}

/// `qp_num` as the program sees it: the tag above the 24 bits of the number (10.6.1).
pub(crate) fn tagged_number(num: QpNum, tag: Tag) -> u32 {
    u32::from(tag.0) << 24 | num.0
}

pub(crate) fn split_number(tagged: u32) -> (QpNum, Tag) {
    (QpNum(tagged & 0x00ff_ffff), Tag((tagged >> 24) as u8))
}

/// The rights in the `access` flags of a region or a queue pair.
pub(crate) fn rights(flags: u32) -> Access {
    let known = [
        (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    known.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, right)| right).collect()
}

/// The wait that a `min_rnr_timer` code stands for: from 10 µs, growing by turns by a half and by
/// a third. Zero is the longest.
pub(crate) fn rnr_timer(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

#[test]
fn rnr_timer_codes_are_those_of_the_man_page() {
    let micros = [1, 2, 3, 4, 12, 13, 31, 0].map(|code| rnr_timer(code).as_micros());
    assert_eq!(micros, [10, 20, 30, 40, 640, 960, 491_520, 655_360]);
}
