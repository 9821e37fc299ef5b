//! The 256-bit vector of a selective acknowledgment (8.5.9).

use std::fmt;
use std::ops::BitOr;

/// A set of numbers below 256. Larger numbers are never members.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Bits256([u64; 4]);

impl Bits256 {
    /// How many bits there are.
    pub const LEN: usize = 256;
    /// No bit set.
    pub const EMPTY: Self = Self([0; 4]);

    /// Whether `bit` is set.
    #[inline]
    pub fn get(&self, bit: usize) -> bool {
        self.word(bit / 64) >> (bit % 64) & 1 == 1
    }

    /// Sets or clears `bit`, if it is below 256.
    #[inline]
    pub fn set(&mut self, bit: usize, value: bool) {
        if let Some(word) = self.0.get_mut(bit / 64) {
            *word = *word & !(1 << (bit % 64)) | u64::from(value) << (bit % 64);
        }
    }

    #[inline]
    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    /// Whether no bit is set.
    #[inline]
    pub fn is_empty(&self) -> bool {
        // A wide comparison would stall on a word that was just written.
        self.0.iter().all(|&word| word == 0)
    }

    /// The vector with its lowest `count` bits dropped and the rest moved down.
    #[must_use]
    pub fn shifted_down(self, count: usize) -> Self {
        Self(std::array::from_fn(|index| {
            let [low, high] = [0, 1].map(|next| u128::from(self.word(count / 64 + index + next)));
            ((high << 64 | low) >> (count % 64)) as u64
        }))
    }

    /// How many bits are set in an unbroken run from bit 0.
    pub fn leading_run(&self) -> usize {
        Self(self.0.map(|word| !word)).first_from(0).unwrap_or(Self::LEN)
    }

    /// One more than the highest set bit, or zero.
    pub fn extent(&self) -> usize {
        let highest = self.0.iter().rposition(|&word| word != 0);
        highest.map_or(0, |index| 64 * (index + 1) - self.0[index].leading_zeros() as usize)
    }

    /// The lowest set bit at or above `start`.
    #[inline]
    pub fn first_from(&self, start: usize) -> Option<usize> {
        let mut index = start / 64;
        let mut word = self.0.get(index)? & u64::MAX << (start % 64);
        while word == 0 {
            index += 1;
            word = *self.0.get(index)?;
        }
        Some(64 * index + word.trailing_zeros() as usize)
    }

    /// Clears the lowest set bit, and returns it.
    #[inline]
    pub(crate) fn take_first(&mut self) -> Option<usize> {
        let (index, word) = self.0.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
        let bit = word.trailing_zeros() as usize;
        *word &= *word - 1;
        Some(64 * index + bit)
    }

    /// The set bits, lowest first.
    #[inline]
    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || self.take_first())
    }

    /// Reads as many whole words as `bytes` holds; absent bits are zero (8.5.10).
    #[inline]
    pub(super) fn read(bytes: &[u8]) -> Self {
        let mut bits = Self::EMPTY;
        for (index, word) in bytes.as_chunks().0.iter().take(8).enumerate() {
            bits.0[index / 2] |= u64::from(u32::from_be_bytes(*word)) << (index % 2 * 32);
        }
        bits
    }

    /// Fills `bytes`, at most 32 of them, with the lowest words.
    pub(super) fn write(&self, bytes: &mut [u8]) {
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = ((self.0[index / 2] >> (index % 2 * 32)) as u32).to_be_bytes();
        }
    }
}

impl BitOr for Bits256 {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl FromIterator<usize> for Bits256 {
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Self {
        let mut bits = Self::EMPTY;
        members.into_iter().for_each(|bit| bits.set(bit, true));
        bits
    }
}

impl fmt::Debug for Bits256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
