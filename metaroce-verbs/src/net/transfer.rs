//! One read, write or atomic of any size, as the work requests that carry it.

use std::collections::BTreeMap;

use super::{Error, Result};
use crate::{Bytes, BytesMut, RemoteAddr, SendWr, SgList, Wc, WcStatus, WrOpcode};

/// The bytes of one work request. Any MTU allows it.
pub(super) const PIECE: usize = 1 << 20;

#[derive(Debug)]
enum Kind {
    /// With the part of the buffer that is not posted yet.
    Read(RemoteAddr, BytesMut),
    Write(RemoteAddr, Bytes),
    Atomic(WrOpcode),
}

/// What a transfer brought back.
#[derive(Debug, Default)]
pub(super) struct Fetched {
    pub(super) bytes: BytesMut,
    /// What an atomic found.
    pub(super) value: u64,
}

#[derive(Debug)]
pub(super) struct Transfer {
    kind: Kind,
    len: usize,
    /// How many pieces are to be posted, have been, and have completed.
    pieces: u32,
    posted: u32,
    completed: u32,
    /// The pieces of a read that have arrived with none missing before them.
    fetched: Fetched,
    /// The pieces that arrived ahead of an earlier one, by number.
    early: BTreeMap<u32, BytesMut>,
    refused: bool,
}

impl Transfer {
    /// `buffer` has the capacity for `len` bytes. It is grown and zeroed a piece at a time, so that
    /// memory is touched only as data comes, and no call takes long.
    pub(super) fn read(from: RemoteAddr, len: usize, buffer: BytesMut) -> Self {
        Self::new(Kind::Read(from, buffer), len)
    }

    pub(super) fn write(to: RemoteAddr, bytes: Bytes) -> Self {
        let len = bytes.len();
        Self::new(Kind::Write(to, bytes), len)
    }

    pub(super) fn atomic(opcode: WrOpcode) -> Self {
        Self::new(Kind::Atomic(opcode), size_of::<u64>())
    }

    fn new(kind: Kind, len: usize) -> Self {
        let (pieces, fetched, early) =
            (len.div_ceil(PIECE).max(1) as u32, <_>::default(), [].into());
        Self { kind, len, pieces, posted: 0, completed: 0, fetched, early, refused: false }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn has_more(&self) -> bool {
        self.posted < self.pieces
    }

    /// Nobody wants the result. A read stops after its next piece, but a write is not left half done.
    pub(super) fn abandon(&mut self) {
        if let Kind::Read(..) = self.kind {
            self.pieces = self.pieces.min(self.posted + 1);
        }
    }

    /// Appends the requests of the next piece. `wr_id` makes their id from the piece's number.
    pub(super) fn post(&mut self, wr_id: impl FnOnce(u32) -> u64, wrs: &mut Vec<SendWr>) {
        let (id, offset) = (wr_id(self.posted), self.posted as usize * PIECE);
        let len = PIECE.min(self.len - offset);
        self.posted += 1;
        match &mut self.kind {
            Kind::Read(from, rest) if offset + len == self.len => {
                rest.resize(len, 0);
                wrs.push(SendWr::read(id, std::mem::take(rest), from.offset(offset)));
            }
            Kind::Read(from, rest) => {
                rest.resize(rest.len().max(len), 0);
                wrs.push(SendWr::read(id, rest.split_to(len), from.offset(offset)));
            }
            // The ack of a write does not say whether it was refused. The response to the empty
            // read after it does.
            Kind::Write(to, bytes) => wrs.extend([
                SendWr::write(id, bytes.split_to(len), to.offset(offset)).unsignaled(),
                SendWr::read(id, SgList::new(), *to),
            ]),
            Kind::Atomic(opcode) => wrs.push(SendWr::new(id, *opcode, SgList::new())),
        }
    }

    /// Takes the completion of a piece, and gives the outcome if it was the last.
    pub(super) fn on_completion(&mut self, piece: u32, wc: Wc) -> Option<Result<Fetched>> {
        self.completed += 1;
        if wc.status != WcStatus::Success {
            (self.refused, self.pieces) = (true, self.posted);
        }
        self.fetched.value = wc.atomic_value.unwrap_or_default();
        if let Some(part) = wc.sg_list.into_buffer() {
            self.join(piece, part);
        }
        (self.completed == self.pieces).then(|| match self.refused {
            true => Err(Error::Refused),
            false => Ok(std::mem::take(&mut self.fetched)),
        })
    }

    /// Neighbouring parts of one buffer are joined without a copy.
    fn join(&mut self, piece: u32, part: BytesMut) {
        let whole = &mut self.fetched.bytes;
        if piece as usize != whole.len() / PIECE {
            self.early.insert(piece, part);
            return;
        }
        whole.unsplit(part);
        while let Some(part) = self.early.remove(&((whole.len() / PIECE) as u32)) {
            whole.unsplit(part);
        }
    }
}
