//! Splits what GSO or GRO made one datagram.

use crc32fast::Hasher;
use metaroce::wire::{MAX_DATA_OVERHEAD, Mtu};

/// The CRC-32 of any bytes followed by their own CRC-32.
const RESIDUE: u32 = 0x2144_df1c;
/// A base header and an mCRC.
const SHORTEST: usize = 16;
const LONGEST: usize = Mtu::Mtu8192.bytes() + MAX_DATA_OVERHEAD;

/// The size of the packets in `datagram`, if it is a train. The last may be shorter.
///
/// A lone packet may hold a whole packet and its mCRC as data, but it then has a good mCRC itself.
pub(super) fn segment_size(datagram: &[u8]) -> Option<usize> {
    if has_good_mcrc(datagram) {
        return None;
    }
    let mut prefix = Hasher::new();
    let first = datagram.iter().take(LONGEST).zip(1..).find_map(|(&byte, len)| {
        prefix.update(&[byte]);
        (len >= SHORTEST && prefix.clone().finalize() == RESIDUE).then_some(len)
    });
    // If the first packet is the damaged one, the second shows the size: it is found by its queue
    // pair numbers, which are those of the first.
    first.or_else(|| {
        let qps = datagram.get(4..12)?;
        (SHORTEST..=LONGEST.min(datagram.len()))
            .filter(|&size| datagram.get(size + 4..size + 12) == Some(qps))
            .take(8)
            .find(|&size| datagram.chunks(size).nth(1).is_some_and(has_good_mcrc))
    })
}

fn has_good_mcrc(packet: &[u8]) -> bool {
    crc32fast::hash(packet) == RESIDUE
}
