//! What can go wrong, and whose fault it is.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Call;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Each displays as one sentence.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable, an option or an argument is missing or bad.
    #[error("{0}")]
    Usage(String),
    /// A rank made the set-up or a collective fail.
    #[error(transparent)]
    Rank(#[from] Fault),
    /// Our own device failed.
    #[error(transparent)]
    Verbs(#[from] metaroce_verbs::Error),
    /// A receive from any rank got no message in this time.
    #[error("no rank sent a message with that tag within {0:?}")]
    NoMessage(Duration),
}

impl Error {
    /// The rank that is to blame, if one is.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Rank(fault) => Some(fault.rank),
            _ => None,
        }
    }
}

/// What one rank did that made a call fail on all ranks. The rank that notices tells the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("rank {rank} {cause}{hint}")]
#[non_exhaustive]
pub struct Fault {
    /// The rank.
    pub rank: usize,
    /// What it did.
    pub cause: Cause,
    /// What only this rank knows of the reason. It is empty, or starts with a semicolon.
    #[serde(skip)]
    hint: String,
}

impl Fault {
    pub(crate) fn new(rank: usize, cause: Cause) -> Self {
        Self { rank, cause, hint: String::new() }
    }

    /// `rank` could not finish the set-up, for this `reason`.
    pub(crate) fn setup(rank: usize, reason: impl ToString) -> Self {
        Self::new(rank, Cause::Setup(reason.to_string()))
    }

    pub(crate) fn hinting(mut self, hint: impl std::fmt::Display) -> Self {
        self.hint += &format!("; {hint}").replace(char::is_control, " ");
        self
    }
}

/// What a rank did. Each displays as the rest of a sentence about that rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// It never came to the set-up.
    #[error("{}did not arrive within {waited:.1?}", and_ranks(.others))]
    Absent {
        /// The other ranks that did not come.
        others: Vec<usize>,
        /// For how long they were awaited.
        waited: Duration,
    },
    /// It came to the set-up, but could not finish it.
    // The words may be another host's, and end up on our terminal.
    #[error("failed the set-up: {}", .0.replace(char::is_control, " "))]
    Setup(String),
    /// It stopped answering.
    #[error("died or cannot be reached")]
    Lost,
    /// It dropped its communicator.
    #[error("left without calling this collective")]
    Left,
    /// It is alive, but kept the others waiting for longer than their timeout.
    #[error("is alive, but did not do its part in a collective within {0:?}")]
    Late(Duration),
    /// Its arguments do not fit each other or the number of ranks.
    #[error("made an invalid call to {}", .0.collective)]
    Invalid(Call),
    /// Its call differs from that of most ranks.
    #[error("called {call}, but rank {witness} called {expected}")]
    Mismatch {
        /// What it called.
        call: Call,
        /// A rank that called something else.
        witness: usize,
        /// What that one called.
        expected: Call,
    },
    /// It made the same call as another rank, but divided the elements among the ranks differently.
    #[error("gave other counts of elements than rank {witness}")]
    Counts {
        /// That rank.
        witness: usize,
    },
    /// It gave up a call that was under way.
    #[error("aborted a call")]
    Aborted,
    /// It is alive, but the link to it has failed.
    #[error(
        "answers small packets, but the data of rank {sender} does not reach it: check the link between them, and its MTU"
    )]
    Link {
        /// The rank at the other end.
        sender: usize,
    },
}

fn and_ranks(others: &[usize]) -> String {
    const SHOWN: usize = 8;
    let named: String = others.iter().take(SHOWN).map(|rank| format!("and rank {rank} ")).collect();
    match others.len().saturating_sub(SHOWN) {
        0 => named,
        more => format!("{named}and {more} more "),
    }
}

#[test]
fn the_words_of_another_rank_stay_on_one_plain_line() {
    assert_eq!(Cause::Setup("a\n\x1b[2Jb".into()).to_string(), "failed the set-up: a  [2Jb");
}
