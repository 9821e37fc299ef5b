//! The frames of either file format, plain or gzipped.

use std::error::Error;
use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::PcapNgReadError;
use pcap_file::pcapng::{Block, PcapNgReader};

use super::CaptureError;

/// The longest record that can be read; capture tools stop at a quarter of this.
const MAX_RECORD: usize = 1 << 20;
/// A pcapng reader keeps each interface's description, of up to a record's length, in memory.
const MAX_INTERFACES: usize = 1024;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
/// With microsecond and with nanosecond timestamps, in either byte order.
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];

pub(super) struct Frame<'a> {
    pub(super) link: DataLink,
    pub(super) time: Option<Duration>,
    pub(super) bytes: &'a [u8],
    /// Whether the capture left out the end of it.
    pub(super) snapped: bool,
}

pub(super) fn read(
    mut file: impl Read,
    each: &mut dyn FnMut(Frame<'_>),
) -> Result<(), CaptureError> {
    let magic = read_magic(&mut file)?;
    if magic.starts_with(&GZIP_MAGIC) {
        let mut file = MultiGzDecoder::new(magic.chain(file));
        return read_frames(read_magic(&mut file)?, &mut file, each);
    }
    read_frames(magic, &mut file, each)
}

fn read_magic(file: &mut impl Read) -> Result<[u8; 4], CaptureError> {
    let mut magic = [0; 4];
    file.read_exact(&mut magic).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => CaptureError::NotACapture,
        _ => CaptureError::Io(error),
    })?;
    Ok(magic)
}

fn read_frames(
    magic: [u8; 4],
    rest: &mut dyn Read,
    each: &mut dyn FnMut(Frame<'_>),
) -> Result<(), CaptureError> {
    let file = magic.chain(rest);
    let either_order = [u32::from_be_bytes(magic), u32::from_le_bytes(magic)];
    if magic == PCAPNG_MAGIC {
        read_pcapng(file, each)
    } else if either_order.iter().any(|magic| PCAP_MAGICS.contains(magic)) {
        read_pcap(file, each)
    } else {
        Err(CaptureError::NotACapture)
    }
}

fn read_pcap(file: impl Read, each: &mut dyn FnMut(Frame<'_>)) -> Result<(), CaptureError> {
    let failure = |error| match error {
        PcapReadError::Io(error) => unreadable(error),
        error => damaged(&error),
    };
    let mut reader = PcapReader::with_capacity(file, MAX_RECORD).map_err(failure)?;
    let header = reader.header();
    let tick = match header.ts_resolution {
        PcapTsResolution::MicroSecond => Duration::from_micros(1),
        PcapTsResolution::NanoSecond => Duration::from_nanos(1),
    };
    // The high bits say whether frames end in their FCS, which lies beyond the IP packet anyway.
    let link = DataLink::from(u32::from(header.datalink) & 0xffff);
    // Raw records, because writers often exceed the snapshot length that they declare.
    while let Some(record) = reader.next_raw_packet() {
        let record = record.map_err(failure)?;
        if record.incl_len > record.orig_len {
            return Err(CaptureError::Damaged("a record is longer than its frame".into()));
        }
        each(Frame {
            link,
            time: Some(Duration::from_secs(record.ts_sec.into()) + tick * record.ts_frac),
            bytes: &record.data,
            snapped: record.incl_len < record.orig_len,
        });
    }
    Ok(())
}

fn read_pcapng(file: impl Read, each: &mut dyn FnMut(Frame<'_>)) -> Result<(), CaptureError> {
    let failure = |error| match error {
        PcapNgReadError::Io(error) => unreadable(error),
        error => damaged(&error),
    };
    let mut reader = PcapNgReader::with_capacity(file, MAX_RECORD).map_err(failure)?;
    while let Some(block) = reader.next_block() {
        let (block, state) = block.map_err(failure)?;
        if state.interfaces().len() > MAX_INTERFACES {
            return Err(CaptureError::Damaged(format!("over {MAX_INTERFACES} interfaces")));
        }
        let (interface, time, len, bytes) = match &block {
            Block::EnhancedPacket(block) => {
                (block.interface_id, Some(block.timestamp), block.original_len, &block.data)
            }
            Block::Packet(block) => {
                (block.interface_id.into(), Some(block.timestamp), block.original_len, &block.data)
            }
            Block::SimplePacket(block) => (0, None, block.original_len, &block.data),
            _ => continue,
        };
        let Some(interface) = state.interfaces().get(interface as usize) else {
            return Err(CaptureError::Damaged("a frame is from no known interface".into()));
        };
        each(Frame { link: interface.linktype, time, bytes, snapped: bytes.len() < len as usize });
    }
    Ok(())
}

fn unreadable(error: io::Error) -> CaptureError {
    match error.kind() {
        ErrorKind::UnexpectedEof => CaptureError::CutOff,
        _ => CaptureError::Io(error),
    }
}

/// The innermost cause is the one that says what is wrong.
fn damaged(error: &dyn Error) -> CaptureError {
    error.source().map_or_else(|| CaptureError::Damaged(error.to_string()), damaged)
}
