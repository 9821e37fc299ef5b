//! Memory windows: keys that grant part of a region, and that work requests bind and take back.

use rustc_hash::FxHashMap;

use super::{Access, Extent, PdId};
use crate::wire::{Key, QpNum};

/// The two kinds of memory window in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MwType {
    /// It serves every queue pair of its domain. Each bind replaces the one before, and a bind of
    /// no bytes leaves it unbound.
    One,
    /// It serves only the queue pair that bound it. Either end of that connection may invalidate
    /// it, and it must be invalidated before it is bound again. This is type 2B.
    Two,
}

/// What a [`WrOpcode::BindMw`](crate::proto::WrOpcode::BindMw) grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MwBind {
    /// The window's new key. All but its lowest byte name the window, and never change.
    pub rkey: Key,
    /// The region's key.
    pub lkey: Key,
    /// The address in the region of the window's first byte.
    pub addr: u64,
    /// How many bytes it covers.
    pub len: usize,
    /// What peers may do. The region needs no remote right, but `LOCAL_WRITE` if they may change it.
    pub access: Access,
    /// Whether peers call the first byte zero, rather than `addr`.
    pub zero_based: bool,
}

impl MwBind {
    /// Grants `len` bytes at `addr` of the region `lkey`, under the region's own addresses.
    pub const fn new(rkey: Key, lkey: Key, addr: u64, len: usize, access: Access) -> Self {
        Self { rkey, lkey, addr, len, access, zero_based: false }
    }

    pub(super) fn extent(&self) -> Extent {
        Extent { key: self.lkey, addr: self.addr, len: self.len }
    }
}

/// The queue pair through which a key is used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Party {
    pub pd: PdId,
    pub qp: QpNum,
}

#[derive(Clone, Copy, Debug)]
struct Binding {
    grant: MwBind,
    by: QpNum,
    /// When it was made, by the count of [`Regions::replacements`](super::Regions::replacements).
    made_at: u64,
}

#[derive(Debug)]
struct Window {
    pd: PdId,
    kind: MwType,
    binding: Option<Binding>,
}

#[derive(Debug, Default)]
pub(crate) struct Windows {
    /// By [`index`].
    table: FxHashMap<u32, Window>,
    /// How many are bound to each region that has any.
    bound: FxHashMap<Key, usize>,
}

/// The part of a key that names a window.
fn index(key: Key) -> u32 {
    key.0 >> u8::BITS
}

/// All the keys that the window of `key` can have.
pub(super) fn keys_like(key: Key) -> impl Iterator<Item = Key> {
    (0..=u8::MAX).map(move |low| Key(index(key) << u8::BITS | u32::from(low)))
}

impl Windows {
    pub(super) fn count(&self) -> usize {
        self.table.len()
    }

    /// Whether `key` is one that some window has, or could be bound under.
    #[inline]
    pub(super) fn owns(&self, key: Key) -> bool {
        !self.table.is_empty() && self.table.contains_key(&index(key))
    }

    pub(super) fn add(&mut self, key: Key, pd: PdId, kind: MwType) {
        self.table.insert(index(key), Window { pd, kind, binding: None });
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.rebind(key, None);
        self.table.remove(&index(key));
    }

    pub(crate) fn are_bound_to(&self, region: Key) -> bool {
        self.bound.contains_key(&region)
    }

    /// Carries out a bind whose region has been checked, and says whether the window allowed it.
    pub(super) fn bind(&mut self, party: Party, grant: MwBind, now: u64) -> bool {
        let allowed = self.table.get(&index(grant.rkey)).is_some_and(|window| {
            window.pd == party.pd
                && (window.kind == MwType::One || window.binding.is_none() && grant.len > 0)
        });
        if allowed {
            let binding = Binding { grant, by: party.qp, made_at: now };
            self.rebind(grant.rkey, (grant.len > 0).then_some(binding));
        }
        allowed
    }

    fn rebind(&mut self, key: Key, binding: Option<Binding>) {
        let Some(window) = self.table.get_mut(&index(key)) else { return };
        if let Some(new) = binding {
            *self.bound.entry(new.grant.lkey).or_default() += 1;
        }
        if let Some(old) = std::mem::replace(&mut window.binding, binding)
            && let Some(count) = self.bound.remove(&old.grant.lkey).filter(|&count| count > 1)
        {
            self.bound.insert(old.grant.lkey, count - 1);
        }
    }

    /// What `key` grants to `party`, and through which kind of window.
    fn granted(&self, party: Party, key: Key) -> Option<(&MwBind, MwType)> {
        let window = self.table.get(&index(key)).filter(|window| window.pd == party.pd)?;
        let binding = window.binding.as_ref().filter(|binding| binding.grant.rkey == key)?;
        (window.kind == MwType::One || binding.by == party.qp)
            .then_some((&binding.grant, window.kind))
    }

    /// The part of a region behind `extent` of a window, if `party` has the `right` to it.
    pub(super) fn behind(&self, party: Party, extent: Extent, right: Access) -> Option<Extent> {
        let (grant, _) = self.granted(party, extent.key)?;
        let offset = extent.addr.checked_sub(if grant.zero_based { 0 } else { grant.addr })?;
        let fits = offset.checked_add(extent.len as u64)? <= grant.len as u64;
        (fits && grant.access.contains(right)).then(|| Extent {
            key: grant.lkey,
            addr: grant.addr + offset,
            len: extent.len,
        })
    }

    /// Whether the window of `key` is bound, and has not been bound anew since
    /// [`Regions::replacements`](super::Regions::replacements) was `then`.
    pub(crate) fn is_unchanged(&self, key: Key, then: u64) -> bool {
        let binding = self.table.get(&index(key)).and_then(|window| window.binding);
        binding.is_some_and(|binding| binding.made_at <= then)
    }

    pub(super) fn may_invalidate(&self, party: Party, key: Key) -> bool {
        self.granted(party, key).is_some_and(|(_, kind)| kind == MwType::Two)
    }

    /// Unbinds the window of `key`, unless that has been bound anew since it was checked.
    pub(super) fn invalidate(&mut self, party: Party, key: Key) {
        if self.may_invalidate(party, key) {
            self.rebind(key, None);
        }
    }
}
