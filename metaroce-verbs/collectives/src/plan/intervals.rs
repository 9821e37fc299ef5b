//! A value for every index, kept as runs.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each run by its first index. One starts at zero, and the last never ends.
pub(super) struct Intervals<T>(BTreeMap<usize, T>);

impl<T: Clone> Intervals<T> {
    pub(super) fn new(everywhere: T) -> Self {
        Self([(0, everywhere)].into())
    }

    /// The runs that make up `range`, each with its first index.
    pub(super) fn runs(&mut self, range: Range<usize>) -> impl Iterator<Item = (&usize, &mut T)> {
        self.split(range.start);
        self.split(range.end);
        self.0.range_mut(range)
    }

    pub(super) fn set(&mut self, range: Range<usize>, value: T) {
        self.split(range.end);
        if !range.is_empty() {
            self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
            self.0.insert(range.start, value);
        }
    }

    fn split(&mut self, at: usize) {
        if let Some((_, value)) = self.0.range(..=at).next_back().filter(|(start, _)| **start < at)
        {
            self.0.insert(at, value.clone());
        }
    }
}
