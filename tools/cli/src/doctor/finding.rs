//! One thing that the doctor looked at.

use std::fmt;

use serde::Serialize;

use crate::shell::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// It works, but more slowly or with less than it could.
    Warning,
    /// It does not work.
    Error,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    /// A name that scripts can rely on.
    pub(super) check: &'static str,
    /// The plane, unless this is about the whole host.
    pub(super) plane: Option<String>,
    pub(super) status: Status,
    pub(super) found: String,
    pub(super) fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(check: &'static str, found: impl fmt::Display) -> Self {
        Self { check, plane: None, status: Status::Ok, found: found.to_string(), fix: None }
    }

    pub(super) fn warning(
        check: &'static str,
        found: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Self {
        Self { status: Status::Warning, fix: Some(fix.to_string()), ..Self::ok(check, found) }
    }

    pub(super) fn error(
        check: &'static str,
        found: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Self {
        Self { status: Status::Error, ..Self::warning(check, found, fix) }
    }

    /// From one of the library's errors, which say what is wrong and, after a semicolon, what to do.
    pub(super) fn from_error(check: &'static str, error: impl fmt::Display, or_fix: &str) -> Self {
        let text = error.to_string();
        let (found, fix) = text.rsplit_once("; ").unwrap_or((&text, or_fix));
        Self::error(check, found, fix)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Error => "ERROR",
        };
        write!(f, "  {status:9}{:16}{}", self.check, printable(&self.found))?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n  {:25}fix: {}", "", printable(fix)))
    }
}
