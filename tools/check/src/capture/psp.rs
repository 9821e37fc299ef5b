//! Opens the packets of devices that have a key, with the traffic keys that they logged.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use metaroce::psp::MAGIC;
use metaroce::psp::packet::{FRAMING, Header, Spi, TrafficKey};
use metaroce::wire::mcrc;

/// About 400,000 keys, which take 250 MB once they are expanded.
const MAX_LOG: u64 = 16 << 20;
/// The part of a header that all packets of a train share: all but the IV.
const SHARED: usize = 8;

/// The keys of a log, and what became of the datagrams that were not in the clear.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Unsealer {
    /// Two devices may happen to choose one SPI.
    keys: HashMap<Spi, Vec<TrafficKey>>,
    /// Packets that were opened, and checked.
    pub opened: u64,
    /// Packets whose key is not in the log.
    pub without_key: u64,
    /// Packets whose ICV is wrong under the key in the log.
    pub bad_icv: u64,
    /// Handshake messages, and the empty packets that end a handshake.
    pub handshakes: u64,
}

impl Unsealer {
    /// Reads a file that `METAROCE_KEYLOG` has named.
    pub fn from_log(log: impl Read) -> io::Result<Self> {
        let invalid = |why| io::Error::new(ErrorKind::InvalidData, why);
        let (mut unsealer, mut seen) = (Self::default(), HashSet::new());
        let mut log = BufReader::new(log.take(MAX_LOG + 1));
        for (number, line) in (1..).zip(log.by_ref().lines()) {
            let line = line?;
            // Both ends log each key.
            if !line.trim().is_empty() && seen.insert(line.clone()) {
                let key = TrafficKey::from_log(&line);
                let key =
                    key.ok_or_else(|| invalid(format!("line {number} is not an SPI and a key")))?;
                unsealer.keys.entry(key.spi()).or_default().push(key);
            }
        }
        match log.get_ref().limit() {
            0 => Err(invalid(format!("it is longer than {} MiB", MAX_LOG >> 20))),
            _ => Ok(unsealer),
        }
    }

    /// The packets in `datagram` that open, each with the mCRC that it would have had in the
    /// clear, and whether it was a train. Nothing if it is in the clear.
    pub(super) fn open(&mut self, datagram: &[u8]) -> Option<(Vec<Vec<u8>>, bool)> {
        if datagram.starts_with(&MAGIC) {
            self.handshakes += 1;
            return Some((Vec::new(), false));
        }
        // With one reserved bit set, a packet in the clear would have the shape of a sealed one.
        Header::of(datagram).filter(|_| !matches!(datagram[0] >> 5, 0b110 | 0b011))?;
        let mut later = datagram[FRAMING..].windows(SHARED);
        let second = later.position(|bytes| bytes == &datagram[..SHARED]);
        let packets = datagram.chunks(second.map_or(datagram.len(), |at| FRAMING + at));
        Some((packets.filter_map(|packet| self.open_one(packet)).collect(), second.is_some()))
    }

    fn open_one(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        let keys = Header::of(packet).and_then(|header| self.keys.get(&header.spi()));
        let open = |key: &TrafficKey| key.open(&mut packet.to_vec()).map(<[u8]>::to_vec);
        match keys.map(|keys| keys.iter().find_map(open)) {
            _ if packet.len() == FRAMING => self.handshakes += 1,
            None => self.without_key += 1,
            Some(None) => self.bad_icv += 1,
            Some(Some(contents)) => {
                self.opened += 1;
                return Some([&contents[..], &mcrc(&contents)].concat());
            }
        }
        None
    }
}
