//! Errors as Python's exceptions, and the arguments that Rust's types would refuse less clearly.

use std::time::Duration;

use metaroce_collectives::{Cause, Error, Fault};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    metaroce,
    CommunicationError,
    PyRuntimeError,
    "The set-up or a call has failed. `rank` is the rank to blame, or None."
);

/// An error on its way to being an exception. Making that runs Python's code, and so must wait
/// until no lock is held.
#[derive(Clone)]
pub(crate) enum Failure {
    Usage(String),
    Communication(String, Option<usize>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Usage(complaint) => Self::Usage(complaint),
            // People search their logs for these words.
            Error::NoMessage(_)
            | Error::Rank(Fault { cause: Cause::Late(_) | Cause::Absent { .. }, .. }) => {
                Self::Communication(format!("timed out: {error}"), error.rank())
            }
            error => Self::Communication(error.to_string(), error.rank()),
        }
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Usage(complaint) => usage(complaint),
            Failure::Communication(message, rank) => Python::attach(|py| {
                let exception = CommunicationError::new_err(message);
                exception.value(py).setattr("rank", rank).err().unwrap_or(exception)
            }),
        }
    }
}

pub(crate) fn raise(error: Error) -> PyErr {
    Failure::from(error).into()
}

pub(crate) fn usage(complaint: impl ToString) -> PyErr {
    PyValueError::new_err(complaint.to_string())
}

/// A rank, a tag or a count.
#[derive(Clone, Copy)]
pub(crate) struct Natural(pub usize);

impl FromPyObject<'_, '_> for Natural {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let number: i64 = object.extract()?;
        let negative = |_| usage(format!("a rank, a tag or a count cannot be {number}"));
        number.try_into().map(Self).map_err(negative)
    }
}

/// A time. Infinity is as good as for ever.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(usage(format!("a timeout cannot be {seconds} seconds"))),
        }
    }
}
