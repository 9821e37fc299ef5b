//! Checks the Meta-RoCE traffic in a pcap or pcapng file.

mod file;
mod frame;
mod psp;
mod train;

use std::io::{self, Read};
use std::ops::RangeInclusive;

use metaroce::wire::DEFAULT_UDP_PORT;

use self::file::Frame;
use self::frame::{Content, Dissector};
pub use self::psp::Unsealer;
use crate::{Checker, Checksum, Observed};

/// The standard port, and those that further processes on one address take.
pub const DEFAULT_PORTS: RangeInclusive<u16> = DEFAULT_UDP_PORT..=DEFAULT_UDP_PORT + 127;

/// Why a file could not be read, or not to its end.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    /// It starts like neither format.
    #[error("it is not a pcap or pcapng capture")]
    NotACapture,
    /// It ends within a record.
    #[error("it is cut off, or a record's length is damaged")]
    CutOff,
    /// A record makes no sense.
    #[error("it is damaged ({0})")]
    Damaged(String),
    /// Reading failed.
    #[error(transparent)]
    Io(io::Error),
}

/// What a capture held, apart from the packets that the checker was shown.
#[derive(Debug, Default)]
pub struct Summary {
    /// All the frames that were read.
    pub frames: u64,
    /// Frames of other traffic.
    pub other: u64,
    /// Frames whose link type is not understood.
    pub unknown_link: u64,
    /// Frames that were, or may have been, Meta-RoCE but were not captured in full.
    pub truncated: u64,
    /// Meta-RoCE datagrams that IP had fragmented. They are not reassembled.
    pub fragmented: u64,
    /// Frames that held several packets, merged by GSO or GRO. Each packet was checked.
    pub merged: u64,
    /// Why reading stopped before the end of the file, if it did.
    pub stopped: Option<CaptureError>,
}

/// Shows `checker` every UDP datagram in `file` that goes to one of `ports`.
///
/// Violations are numbered by frame. Damage after the first frame is left in
/// [`Summary::stopped`], so that what came before can still be reported.
pub fn check(
    file: impl Read,
    ports: RangeInclusive<u16>,
    checker: &mut Checker,
) -> Result<Summary, CaptureError> {
    check_sealed(file, ports, &mut Unsealer::default(), checker)
}

/// Like [`check`], and also shows it the sealed packets that `unsealer` opens.
pub fn check_sealed(
    file: impl Read,
    ports: RangeInclusive<u16>,
    unsealer: &mut Unsealer,
    checker: &mut Checker,
) -> Result<Summary, CaptureError> {
    let dissector = Dissector { ports };
    let mut summary = Summary::default();
    let result = file::read(file, &mut |frame: Frame<'_>| {
        summary.frames += 1;
        match dissector.dissect(&frame) {
            Content::Other => summary.other += 1,
            Content::UnknownLink => summary.unknown_link += 1,
            Content::Truncated => summary.truncated += 1,
            Content::Fragmented => summary.fragmented += 1,
            Content::Datagram(whole)
                if let Some((packets, merged)) = unsealer.open(whole.payload) =>
            {
                summary.merged += u64::from(merged);
                let checksum = if merged { Checksum::Offloaded } else { whole.checksum };
                for payload in &packets {
                    checker
                        .observe_numbered(Observed { payload, checksum, ..whole }, summary.frames);
                }
            }
            Content::Datagram(whole) => match train::segment_size(whole.payload) {
                None => checker.observe_numbered(whole, summary.frames),
                Some(size) => {
                    summary.merged += 1;
                    for payload in whole.payload.chunks(size) {
                        let segment = Observed { payload, checksum: Checksum::Offloaded, ..whole };
                        checker.observe_numbered(segment, summary.frames);
                    }
                }
            },
        }
    });
    match result {
        Err(error) if summary.frames == 0 => Err(error),
        result => Ok(Summary { stopped: result.err(), ..summary }),
    }
}
