//! Storing the bytes of an inbound write.

use super::overtakers::{Overflow, Overtakers, Position};
use crate::proto::Access;
use crate::proto::memory::{Arrived, Extent, Party, Regions};

/// Why bytes were not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unplaced {
    /// The key does not allow it, or no longer does.
    Forbidden,
    /// The fault is on our side.
    Failed,
}

impl From<Overflow> for Unplaced {
    fn from(Overflow: Overflow) -> Self {
        Self::Failed
    }
}

/// What it takes to store a part of one write.
pub(super) struct Placement<'a> {
    pub party: Party,
    /// If overlapping writes keep their order: what later ones have stored, and this one's
    /// position.
    pub overtakers: Option<(&'a mut Overtakers, Position)>,
}

impl Placement<'_> {
    /// Stores `bytes` at `target`. The key is checked each time, as it may have been withdrawn.
    #[inline]
    pub(super) fn store(
        self,
        regions: &mut Regions,
        target: Extent,
        bytes: &(impl Arrived + ?Sized),
    ) -> Result<(), Unplaced> {
        let (part, needs) =
            regions.locate(self.party, target, Access::REMOTE_WRITE).ok_or(Unplaced::Forbidden)?;
        let (memory, start) =
            regions.grant(self.party.pd, part, needs).ok_or(Unplaced::Forbidden)?;
        let Some((overtakers, position)) = self.overtakers else {
            return bytes.write_to(0..bytes.len(), memory, start).map_err(|_| Unplaced::Failed);
        };
        let first = memory.identify(part.key, start);
        overtakers.filter(position, first..first + bytes.len() as u128, |free| {
            let within = (free.start - first) as usize..(free.end - first) as usize;
            bytes
                .write_to(within.clone(), memory, start + within.start)
                .map_err(|_| Unplaced::Failed)
        })
    }
}
