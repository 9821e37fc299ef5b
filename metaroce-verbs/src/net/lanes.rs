//! The transfers under way. Each class of sizes has a tag of its own, and the engine gives tags
//! turns, so a small transfer never queues behind a large one.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Result;
use super::transfer::{Fetched, PIECE, Transfer};
use crate::{SendWr, Tag, Wc};

#[derive(Clone, Copy, Debug)]
pub(super) struct Class {
    pub(super) tag: Tag,
    /// The longest transfer.
    longest: usize,
    /// How many pieces may be posted at once. The three depths add up to the queue pair's limit of
    /// 128 outstanding reads.
    pub(super) depth: usize,
}

/// The tags also name this version of the protocol, since set-up fails unless they match.
pub(super) const CLASSES: [Class; 3] = [
    Class { tag: Tag(201), longest: 16 << 10, depth: 64 },
    Class { tag: Tag(202), longest: PIECE, depth: 32 },
    Class { tag: Tag(203), longest: usize::MAX, depth: 32 },
];

pub(super) fn class_of(len: usize) -> usize {
    CLASSES.partition_point(|class| class.longest < len)
}

/// Who gets the outcome of a transfer.
#[derive(Debug)]
pub(super) enum Recipient {
    /// The permit stays with the transfer, so that cancelled ones count until they end.
    Task(oneshot::Sender<Result<Fetched>>, OwnedSemaphorePermit),
    /// The inbox, for the message with this number.
    Inbox(u64),
}

#[derive(Debug, Default)]
struct Lane {
    /// The transfers that have pieces to post. They take turns, a piece each.
    line: VecDeque<u32>,
    posted: usize,
}

#[derive(Debug, Default)]
pub(super) struct Lanes {
    lanes: [Lane; CLASSES.len()],
    transfers: FxHashMap<u32, (Transfer, Recipient)>,
    last_id: u32,
}

impl Lanes {
    pub(super) fn start(&mut self, transfer: Transfer, recipient: Recipient) {
        self.last_id = self.last_id.wrapping_add(1);
        while self.transfers.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        self.lanes[class_of(transfer.len())].line.push_back(self.last_id);
        self.transfers.insert(self.last_id, (transfer, recipient));
    }

    /// Appends the requests that the lane of `class` has room for.
    pub(super) fn post(&mut self, class: usize, wrs: &mut Vec<SendWr>) {
        let lane = &mut self.lanes[class];
        while lane.posted < CLASSES[class].depth
            && let Some(id) = lane.line.pop_front()
        {
            // A refusal may have cut it short while it stood in line.
            let Some((transfer, recipient)) =
                self.transfers.get_mut(&id).filter(|(transfer, _)| transfer.has_more())
            else {
                continue;
            };
            if matches!(recipient, Recipient::Task(task, _) if task.is_closed()) {
                transfer.abandon();
            }
            transfer.post(|piece| u64::from(id) << 32 | u64::from(piece), wrs);
            lane.posted += 1;
            lane.line.extend(transfer.has_more().then_some(id));
        }
    }

    /// Takes the completion of a piece, and gives the outcome of its transfer if that has ended.
    pub(super) fn on_completion(&mut self, wc: Wc) -> Option<(Recipient, Result<Fetched>)> {
        let (id, piece) = ((wc.wr_id >> 32) as u32, wc.wr_id as u32);
        let (transfer, _) = self.transfers.get_mut(&id)?;
        self.lanes[class_of(transfer.len())].posted -= 1;
        let outcome = transfer.on_completion(piece, wc)?;
        Some((self.transfers.remove(&id)?.1, outcome))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Gives up all transfers, and returns those who wait for them.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = Recipient> + use<> {
        std::mem::take(self).transfers.into_values().map(|(_, recipient)| recipient)
    }
}
