//! Why a run failed.

use metaroce_verbs::{Error, PostError, WcStatus};

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("verification failed: {0}")]
    Mismatch(String),
    #[error(transparent)]
    Verbs(#[from] Error),
    #[error("{0}")]
    TooLong(String),
    #[error("the peer reports: {0}")]
    Reported(String),
    #[error("the peer does not speak this release's perf protocol")]
    Protocol,
    #[error("the peer is there, but has stopped taking part")]
    Stalled,
}

impl From<WcStatus> for Fault {
    fn from(status: WcStatus) -> Self {
        // Only the first request to fail carries the cause, and the rest are flushed. A queue may
        // have only flushed ones, so those are reported as a peer that stopped answering.
        let flushed = matches!(status, WcStatus::WrFlushErr | WcStatus::CompleteFlushed);
        Self::Verbs(if flushed { WcStatus::RetryExcErr } else { status }.into())
    }
}

impl<W> From<PostError<W>> for Fault {
    fn from(refused: PostError<W>) -> Self {
        Self::Verbs(refused.into())
    }
}
