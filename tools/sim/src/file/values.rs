//! Sizes, times and shares as a file spells them.

use std::fmt;
use std::time::Duration;

use metaroce_toolkit::parse;
use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};

/// The most simulated time in a run.
pub(super) const LONGEST: Duration = Duration::from_secs(10);

/// A number of bytes: `4096` or `"16MiB"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub u64);

/// A time with its unit: `"1.5ms"`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span(pub Duration);

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share(pub f64);

/// A whole number from `LEAST` to `MOST`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Whole<const LEAST: u32, const MOST: u32>(pub u32);

enum Scalar<'a> {
    Integer(i64),
    Float(f64),
    Text(&'a str),
}

/// Takes the scalars that `read` makes something of, and otherwise says what was `expected`.
struct Reader<T> {
    expected: String,
    read: fn(Scalar<'_>) -> Option<T>,
}

fn read<'de, D: Deserializer<'de>, T>(
    from: D,
    expected: impl Into<String>,
    read: fn(Scalar<'_>) -> Option<T>,
) -> Result<T, D::Error> {
    from.deserialize_any(Reader { expected: expected.into(), read })
}

impl<T> Visitor<'_> for Reader<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.expected)
    }

    fn visit_i64<E: de::Error>(self, n: i64) -> Result<T, E> {
        (self.read)(Scalar::Integer(n))
            .ok_or_else(|| E::invalid_value(Unexpected::Signed(n), &self))
    }

    fn visit_f64<E: de::Error>(self, n: f64) -> Result<T, E> {
        (self.read)(Scalar::Float(n)).ok_or_else(|| E::invalid_value(Unexpected::Float(n), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        let value = (self.read)(Scalar::Text(text.trim()));
        value.ok_or_else(|| {
            let whole = text.parse().ok().map(Scalar::Integer);
            match whole.or_else(|| text.parse().ok().map(Scalar::Float)).and_then(self.read) {
                Some(_) => E::custom("write this number without quotes"),
                None => E::invalid_value(Unexpected::Str(text), &self),
            }
        })
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read(from, "a size such as 4096, \"64KiB\" or \"1GiB\"", |scalar| match scalar {
            Scalar::Integer(bytes) => bytes.try_into().ok().map(Self),
            Scalar::Float(_) => None,
            Scalar::Text(text) => parse::size(text).map(Self),
        })
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read(
            from,
            format!("a time of up to {LONGEST:?}, such as \"500ns\" or \"1.5ms\""),
            |scalar| {
                let Scalar::Text(text) = scalar else { return None };
                let span = humantime::parse_duration(&text.replace(['µ', 'μ'], "u")).ok()?;
                (span <= LONGEST).then_some(Self(span))
            },
        )
    }
}

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read(from, "a number from 0 to 1, such as 0.01 for 1%", |scalar| match scalar {
            Scalar::Integer(share @ (0 | 1)) => Some(Self(share as f64)),
            Scalar::Float(share @ 0.0..=1.0) => Some(Self(share)),
            _ => None,
        })
    }
}

impl<'de, const LEAST: u32, const MOST: u32> Deserialize<'de> for Whole<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read(from, format!("a whole number from {LEAST} to {MOST}"), |scalar| {
            let Scalar::Integer(n) = scalar else { return None };
            u32::try_from(n).ok().filter(|n| (LEAST..=MOST).contains(n)).map(Self)
        })
    }
}
