//! The table of memory regions: keys, rights, and who is using which range.

use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::windows::{MwBind, MwType, Party, Windows, keys_like};
use super::{Access, Discards, Guarded, Loan, Memory, OwnedMemory, PdId, SgList, SharedLoan};
use crate::proto::{Error, limits};
use crate::wire::Key;

/// A range of a region, as a peer or a scatter/gather entry names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub key: Key,
    pub addr: u64,
    pub len: usize,
}

/// Why an extent may not be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denied {
    /// The key, domain, rights or range are wrong.
    Forbidden,
    /// Not now: the application holds part of it.
    Leased,
}

#[derive(Debug)]
struct Region {
    pd: PdId,
    access: Access,
    /// The address of the first byte.
    base: u64,
    memory: Guarded,
    /// Whether `memory` is owned. Only then does it matter which ranges are pinned.
    leasable: bool,
    leases: usize,
    /// How many pins it has. A region that is being retired waits for this to reach zero.
    users: usize,
    /// Whether peers' new messages are turned away, while those under way go on.
    retiring: bool,
    /// The value of [`Regions::replacements`] when this region took over another's key, or zero.
    replaced_at: u64,
    /// The ranges that messages and posted work are using, and how many use each.
    pins: FxHashMap<(u64, usize), u32>,
}

impl Region {
    fn range(&self, addr: u64, len: usize) -> Option<Range<usize>> {
        let start = usize::try_from(addr.checked_sub(self.base)?).ok()?;
        let end = start.checked_add(len)?;
        (end <= self.memory.size()).then_some(start..end)
    }

    fn permit(&self, pd: PdId, extent: Extent, needs: Access) -> Result<Range<usize>, Denied> {
        let allowed = self.pd == pd && self.access.contains(needs);
        let range =
            self.range(extent.addr, extent.len).filter(|_| allowed).ok_or(Denied::Forbidden)?;
        if self.is_leased(range.clone(), needs) { Err(Denied::Leased) } else { Ok(range) }
    }

    fn is_leased(&self, range: Range<usize>, needs: Access) -> bool {
        self.leases > 0
            && self.memory.owned().is_some_and(|owned| {
                !if needs.writes() { owned.holds(range) } else { owned.can_read(range) }
            })
    }

    /// The memory to lend `range` from, unless a message or posted work is using part of that.
    fn lender(&mut self, range: &Range<usize>) -> Result<&mut OwnedMemory, Error> {
        let (start, end) = (self.base + range.start as u64, self.base + range.end as u64);
        if self.pins.keys().any(|&(addr, len)| addr.max(start) < (addr + len as u64).min(end)) {
            return Err(Error::Busy);
        }
        self.memory.owned_mut().ok_or(Error::Invalid("only owned memory can be leased"))
    }
}

#[derive(Debug)]
pub(crate) struct Regions {
    table: FxHashMap<Key, Region>,
    pub windows: Windows,
    secret: u128,
    keys_drawn: u64,
    /// Whether a pin or a lease has ended since this was last cleared. Somebody may wait for that.
    pub unpinned: bool,
    /// Counts the times that a key has passed to another region or range. A check of a key holds
    /// only while this is unchanged.
    pub replacements: u64,
}

impl Regions {
    pub(crate) fn new(secret: u128) -> Self {
        Self {
            table: FxHashMap::default(),
            windows: Windows::default(),
            secret,
            keys_drawn: 0,
            unpinned: false,
            replacements: 0,
        }
    }

    pub(crate) fn register(
        &mut self,
        pd: PdId,
        base: u64,
        memory: Box<dyn Memory>,
        access: Access,
        discards: &mut Discards,
    ) -> Result<Key, Error> {
        let memory = Guarded::new(memory);
        let wraps = Error::Invalid("the region's addresses would wrap");
        if let Err(error) = limits::check("memory regions", self.count() + 1, limits::MAX_REGIONS)
            .and(base.checked_add(memory.size() as u64).ok_or(wraps))
        {
            discards.other(memory);
            return Err(error);
        }
        let leasable = memory.owned().is_some();
        let key = self.draw_key();
        self.table.insert(
            key,
            Region {
                pd,
                access,
                base,
                memory,
                leasable,
                leases: 0,
                users: 0,
                retiring: false,
                replaced_at: 0,
                pins: FxHashMap::default(),
            },
        );
        Ok(key)
    }

    fn hash(&self, counter: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.secret, counter).hash(&mut hasher);
        hasher.finish()
    }

    /// A number that depends on the secret and may show on the wire without giving it away.
    pub(crate) fn public_hash(&self) -> u64 {
        self.hash(0)
    }

    /// A keyed hash of a counter, so that one key says nothing about another.
    fn draw_key(&mut self) -> Key {
        loop {
            self.keys_drawn += 1;
            let key = Key(self.hash(self.keys_drawn) as u32);
            if key != Key(0) && !self.table.contains_key(&key) && !self.windows.owns(key) {
                return key;
            }
        }
    }

    /// Adds an unbound window, none of whose keys is a region's, and gives the first of them.
    pub(crate) fn add_window(&mut self, pd: PdId, kind: MwType) -> Result<Key, Error> {
        limits::check("memory windows", self.windows.count() + 1, limits::MAX_WINDOWS)?;
        loop {
            let key = self.draw_key();
            if keys_like(key).all(|key| key != Key(0) && !self.table.contains_key(&key)) {
                self.windows.add(key, pd, kind);
                return Ok(key);
            }
        }
    }

    /// Binds a window, and says whether it and the region allowed that.
    pub(crate) fn bind(&mut self, party: Party, grant: MwBind) -> bool {
        let allowed = self.check(party.pd, grant.extent(), grant.access.behind_window());
        self.replacements += 1;
        (grant.len == 0 || allowed != Err(Denied::Forbidden))
            && self.windows.bind(party, grant, self.replacements)
    }

    /// The part of a region that a peer names by `extent`, and the right that the region must give
    /// for it. `None` if the key is a memory window's, and the window does not allow the access.
    #[inline]
    pub(crate) fn locate(
        &self,
        party: Party,
        extent: Extent,
        right: Access,
    ) -> Option<(Extent, Access)> {
        if !self.windows.owns(extent.key) {
            return Some((extent, right));
        }
        Some((self.windows.behind(party, extent, right)?, right.behind_window()))
    }

    /// Checks a peer's new message, and gives the part of a region that it is for.
    pub(crate) fn admit(
        &self,
        party: Party,
        extent: Extent,
        right: Access,
    ) -> Result<Extent, (Denied, Key)> {
        let forbidden = (Denied::Forbidden, extent.key);
        let (part, needs) = self.locate(party, extent, right).ok_or(forbidden)?;
        let region = self.table.get(&part.key).filter(|it| !it.retiring).ok_or(forbidden)?;
        region.permit(party.pd, part, needs).map(|_| part).map_err(|denied| (denied, part.key))
    }

    pub(crate) fn deregister(&mut self, key: Key) -> Option<Box<dyn Memory>> {
        self.table.remove(&key).map(|region| region.memory.into_inner())
    }

    /// Turns peers' new messages away, and says whether nothing uses the region any more.
    pub(crate) fn retire(&mut self, key: Key) -> bool {
        self.table.get_mut(&key).is_none_or(|region| {
            region.retiring = true;
            region.users == 0
        })
    }

    /// Gives the region `new` the key of `old`, whose memory it returns.
    pub(crate) fn replace(&mut self, old: Key, new: Key) -> Result<Option<Guarded>, Error> {
        for key in [old, new] {
            let region = self.table.get(&key).ok_or(Error::NotFound("memory region"))?;
            if region.leases > 0 || !region.pins.is_empty() {
                return Err(Error::Busy);
            }
        }
        self.replacements += 1;
        let (replaced_at, users) = (self.replacements, self.table[&old].users);
        let region = self.table.remove(&new).map(|region| Region { replaced_at, users, ..region });
        Ok(region.and_then(|region| self.table.insert(old, region)).map(|former| former.memory))
    }

    /// Checks key, domain, rights and range for our own work that is about to start (5.5.1).
    pub(crate) fn check(&self, pd: PdId, extent: Extent, needs: Access) -> Result<(), Denied> {
        self.table.get(&extent.key).ok_or(Denied::Forbidden)?.permit(pd, extent, needs).map(drop)
    }

    /// The memory behind an extent, and its offset there, if work under way may still use it.
    pub(crate) fn grant(
        &mut self,
        pd: PdId,
        extent: Extent,
        needs: Access,
    ) -> Option<(&mut Guarded, usize)> {
        let region = self.table.get_mut(&extent.key)?;
        let range = region.permit(pd, extent, needs).ok()?;
        Some((&mut region.memory, range.start))
    }

    /// The memory behind an extent that was checked earlier, if its region still exists.
    pub(crate) fn resolve(&self, extent: Extent) -> Option<(&Guarded, usize)> {
        let region = self.table.get(&extent.key)?;
        Some((&region.memory, region.range(extent.addr, extent.len)?.start))
    }

    /// Like [`resolve`](Self::resolve), unless the key has since passed to another region, which
    /// the peer was never granted. `checked_at` is what `replacements` was then.
    pub(crate) fn resolve_granted(
        &self,
        extent: Extent,
        checked_at: u64,
    ) -> Option<(&Guarded, usize)> {
        let region = self.table.get(&extent.key).filter(|it| it.replaced_at <= checked_at)?;
        Some((&region.memory, region.range(extent.addr, extent.len)?.start))
    }

    pub(crate) fn resolve_mut(&mut self, extent: Extent) -> Option<(&mut Guarded, usize)> {
        let region = self.table.get_mut(&extent.key)?;
        let offset = region.range(extent.addr, extent.len)?.start;
        Some((&mut region.memory, offset))
    }

    /// Whether the regions of `list` still exist and may be written. A replaced one may not.
    pub(crate) fn takes(&self, list: &SgList) -> bool {
        list.extents().all(|extent| {
            self.table.get(&extent.key).is_some_and(|region| {
                region.access.contains(Access::LOCAL_WRITE)
                    && region.range(extent.addr, extent.len).is_some()
            })
        })
    }

    /// Keeps leases off a checked extent until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, extent: Extent) {
        let Some(region) = self.table.get_mut(&extent.key) else { return };
        region.users += 1;
        if region.leasable {
            *region.pins.entry((extent.addr, extent.len)).or_default() += 1;
        }
    }

    pub(crate) fn unpin(&mut self, extent: Extent) {
        let Some(region) = self.table.get_mut(&extent.key) else { return };
        // A pin may have been taken on an earlier region with the same key.
        region.users = region.users.saturating_sub(1);
        self.unpinned |= region.retiring;
        if region.leasable
            && let Entry::Occupied(mut users) = region.pins.entry((extent.addr, extent.len))
        {
            *users.get_mut() -= 1;
            if *users.get() == 0 {
                users.remove();
                self.unpinned = true;
            }
        }
    }

    /// Checks and pins all the extents of `list`, or none.
    pub(crate) fn pin_list(
        &mut self,
        pd: PdId,
        list: &SgList,
        needs: Access,
    ) -> Result<(), Denied> {
        list.extents().try_for_each(|extent| self.check(pd, extent, needs))?;
        list.extents().for_each(|extent| self.pin(extent));
        Ok(())
    }

    pub(crate) fn unpin_list(&mut self, list: &SgList) {
        list.extents().for_each(|extent| self.unpin(extent));
    }

    pub(crate) fn may_invalidate(&self, party: Party, key: Key) -> bool {
        self.windows.may_invalidate(party, key)
            || self.table.get(&key).is_some_and(|region| {
                region.pd == party.pd && region.access.contains(Access::REMOTE_INVALIDATE)
            })
    }

    /// Ends all remote access under the key of a region (8.8.4) or a window.
    pub(crate) fn invalidate(&mut self, party: Party, key: Key) {
        self.windows.invalidate(party, key);
        if let Some(region) = self.table.get_mut(&key) {
            region.access &= Access::LOCAL_WRITE;
        }
    }

    /// The region `key` and the range of `len` bytes at `offset`, for the application's own use.
    /// Fails if a lease conflicts with what it `needs`.
    fn for_owner(
        &mut self,
        key: Key,
        offset: usize,
        len: usize,
        needs: Access,
    ) -> Result<(&mut Region, Range<usize>), Error> {
        let region = self.table.get_mut(&key).ok_or(Error::NotFound("memory region"))?;
        let end = offset.checked_add(len).filter(|&end| end <= region.memory.size());
        let range = offset..end.ok_or(Error::OutOfRange)?;
        if region.is_leased(range.clone(), needs) {
            Err(Error::Leased)
        } else {
            Ok((region, range))
        }
    }

    /// The memory for its owner's own copy, and the extent that the copy covers.
    pub(super) fn for_copy(
        &mut self,
        key: Key,
        offset: usize,
        len: usize,
        needs: Access,
    ) -> Result<(&mut Guarded, Extent), Error> {
        let (region, _) = self.for_owner(key, offset, len, needs)?;
        Ok((&mut region.memory, Extent { key, addr: region.base + offset as u64, len }))
    }

    pub(crate) fn lease(&mut self, key: Key, offset: usize, len: usize) -> Result<Loan, Error> {
        let (region, range) = self.for_owner(key, offset, len, Access::LOCAL_WRITE)?;
        let bytes = region.lender(&range)?.lend(range).ok_or(Error::Leased)?;
        region.leases += 1;
        Ok(Loan { key, offset, bytes })
    }

    pub(crate) fn share(
        &mut self,
        key: Key,
        offset: usize,
        len: usize,
    ) -> Result<SharedLoan, Error> {
        let (region, range) = self.for_owner(key, offset, len, Access::empty())?;
        // Whatever pins a range that readers hold already can only be reading it too.
        let joined = region.memory.owned().and_then(|owned| owned.join_readers(range.clone()));
        let (piece, within) = match joined {
            Some(joined) => joined,
            None => (region.lender(&range)?.share(range).ok_or(Error::Leased)?, 0..len),
        };
        region.leases += 1;
        Ok(SharedLoan { key, piece, within })
    }

    pub(crate) fn end_lease(&mut self, loan: Loan, discards: &mut Discards) {
        match self.take_back(loan.key) {
            Some(owned) => owned.restore(loan.offset, loan.bytes),
            None => discards.other(loan),
        }
    }

    pub(crate) fn end_share(&mut self, loan: SharedLoan, discards: &mut Discards) {
        let Some(owned) = self.take_back(loan.key) else { return discards.other(loan) };
        drop(loan);
        owned.reclaim();
    }

    /// Counts the end of a loan, and gives the memory that it returns to, if that still exists.
    fn take_back(&mut self, key: Key) -> Option<&mut OwnedMemory> {
        let region = self.table.get_mut(&key)?;
        let owned = region.memory.owned_mut()?;
        region.leases -= 1;
        self.unpinned = true;
        Some(owned)
    }

    pub(crate) fn count(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn pinned_ranges(&self) -> usize {
        self.table.values().map(|region| region.pins.len()).sum()
    }
}
