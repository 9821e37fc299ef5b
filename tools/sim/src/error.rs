//! The simulator's one error type.

/// Why a scenario could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The scenario is misspelt, cannot be cabled, or is too large.
    #[error("{0}")]
    Invalid(String),
    /// The simulation did not get to its end.
    #[error("{0}")]
    Failed(String),
}
