//! Targets, and whether a figure meets its own.

use std::fmt;

use serde::Serialize;

/// What a figure should be. No bound admits a NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    /// This or more.
    AtLeast(f64),
    /// This or less.
    AtMost(f64),
    /// Less than this.
    Under(f64),
}

impl Bound {
    /// Whether `value` keeps to it.
    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(least) => value >= least,
            Self::AtMost(most) => value <= most,
            Self::Under(limit) => value < limit,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (words, number) = match self {
            Self::AtLeast(least) => ("at least", least),
            Self::AtMost(most) => ("at most", most),
            Self::Under(limit) => ("under", limit),
        };
        write!(f, "{words} {}", (number * 100.0).round() / 100.0)
    }
}

/// Whether a target is met. It displays as a cell of a Markdown table, and is `true`, `false` or
/// `null` in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "Option<bool>")]
pub enum Verdict {
    /// The figure meets it.
    Met,
    /// The figure does not.
    Missed,
    /// There is no figure.
    NotMeasured,
}

impl From<bool> for Verdict {
    fn from(met: bool) -> Self {
        if met { Self::Met } else { Self::Missed }
    }
}

impl From<Verdict> for Option<bool> {
    fn from(verdict: Verdict) -> Self {
        (verdict != Verdict::NotMeasured).then_some(verdict == Verdict::Met)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Met => "yes",
            Self::Missed => "**no**",
            Self::NotMeasured => "not measured",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Bound::*;

    #[test]
    fn each_bound_ends_where_it_says() {
        let admitted = |value| [AtLeast(1.0), AtMost(1.0), Under(1.0)].map(|it| it.admits(value));
        assert_eq!(admitted(0.9), [false, true, true]);
        assert_eq!(admitted(1.0), [true, true, false]);
        assert_eq!(admitted(1.1), [true, false, false]);
        assert_eq!(admitted(f64::NAN), [false; 3]);
    }
}
