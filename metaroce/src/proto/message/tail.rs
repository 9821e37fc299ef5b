//! The last bytes of a write, held back for an application that polls them.

use std::sync::atomic::{Ordering, fence};

use crate::proto::memory::{Extent, Regions};
use crate::proto::{Access, PdId};
use crate::wire::Reth;

const WORD: usize = size_of::<u64>();

/// One, two, four or eight bytes: what a processor stores at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tail {
    bytes: [u8; WORD],
    len: u8,
}

impl Tail {
    /// Takes the tail off the payload of a write's last packet, unless that is empty.
    pub(super) fn split_off(payload: &mut &[u8]) -> Option<Self> {
        let len = 1 << payload.len().min(WORD).checked_ilog2()?;
        let mut bytes = [0; WORD];
        bytes[..len].copy_from_slice(payload.split_off(payload.len() - len..)?);
        Some(Self { bytes, len: len as u8 })
    }

    /// Stores it at the end of `write`, and says whether the key still allowed that.
    pub(super) fn place(self, write: Reth, pd: PdId, regions: &mut Regions) -> bool {
        let len = usize::from(self.len);
        let end =
            Extent { key: write.rkey, addr: write.addr + u64::from(write.len) - len as u64, len };
        let Some((memory, start)) = regions.grant(pd, end, Access::REMOTE_WRITE) else {
            return false;
        };
        // Whoever polls takes no lock, so nothing else orders this after the rest.
        fence(Ordering::Release);
        memory.write(start, &self.bytes[..len]).is_ok()
    }
}
