//! The last bytes of a write, held back for an application that polls them.

use std::sync::atomic::{Ordering, fence};

use super::placement::{Placement, Unplaced};
use crate::proto::memory::{Extent, Regions};
use crate::wire::Reth;

const WORD: usize = size_of::<u64>();

/// The last eight bytes of a write, extended back to an aligned address so that no word is stored
/// in two parts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tail {
    bytes: [u8; 2 * WORD - 1],
    len: u8,
}

impl Tail {
    /// Takes the tail off `payload`, which is the last packet of `write` and is not empty.
    pub(super) fn split_off(payload: &mut &[u8], write: Reth) -> Option<Self> {
        let past_word = write.addr.wrapping_add(write.len.into()) as usize % WORD;
        let len = payload.len().min(WORD + past_word);
        let mut bytes = [0; 2 * WORD - 1];
        bytes[..len].copy_from_slice(payload.split_off(payload.len() - len..)?);
        Some(Self { bytes, len: len as u8 })
    }

    /// Stores it at the end of `write`.
    pub(super) fn place(
        self,
        write: Reth,
        placement: Placement<'_>,
        regions: &mut Regions,
    ) -> Result<(), Unplaced> {
        let len = usize::from(self.len);
        let end =
            Extent { key: write.rkey, addr: write.addr + u64::from(write.len) - len as u64, len };
        // The application polls without a lock, so only this fence makes it see the rest first.
        fence(Ordering::Release);
        placement.store(regions, end, &self.bytes[..len])
    }
}
