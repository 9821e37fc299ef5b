//! Trains that wait for room in one socket's send buffer.

use std::collections::VecDeque;

use super::Train;

/// What one socket may hold back. Beyond it, loss tells the sender to slow down.
const MAX_BYTES: usize = 512 * 1024;
const MAX_TRAINS: usize = 512;

/// A bounded queue of trains. It allocates only while it grows to its greatest depth so far.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// Each train without its bytes, and how many of `bytes` are its own.
    trains: VecDeque<(Train<'static>, usize)>,
    bytes: VecDeque<u8>,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    /// Copies `train` to the back, and returns whether there was room.
    pub(super) fn push(&mut self, train: &Train<'_>) -> bool {
        let fits =
            self.trains.len() < MAX_TRAINS && self.bytes.len() + train.bytes.len() <= MAX_BYTES;
        if fits {
            self.trains.push_back((Train { bytes: &[], ..*train }, train.bytes.len()));
            self.bytes.extend(train.bytes);
        }
        fits
    }

    /// Offers the trains in order to `send`, until it hands back an unsent tail.
    pub(super) fn flush(&mut self, mut send: impl for<'a> FnMut(&Train<'a>) -> Option<&'a [u8]>) {
        while let Some((train, len)) = self.trains.front_mut() {
            // The train wraps around the end of the ring, which happens once in each lap.
            if self.bytes.as_slices().0.len() < *len {
                self.bytes.make_contiguous();
            }
            let bytes = &self.bytes.as_slices().0[..*len];
            let unsent = send(&Train { bytes, ..*train }).map(<[u8]>::len);
            self.bytes.drain(..*len - unsent.unwrap_or(0));
            if let Some(unsent) = unsent {
                *len = unsent;
                return;
            }
            self.trains.pop_front();
        }
    }
}
