//! A view of any setting that does not depend on its type, and the macros that declare settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Profile, time};

/// One field of a [`Profile`].
#[allow(dead_code, reason = "only profile files and the manual use some fields")]
pub(super) struct Setting {
    pub(super) section: &'static str,
    pub(super) key: &'static str,
    pub(super) range: Range,
    /// The section of the specification, or empty if the setting is our own.
    pub(super) spec: &'static str,
    pub(super) meaning: &'static str,
    pub(super) get: fn(&Profile) -> Value,
    /// Stores a value, unless the field's type cannot hold it. Does not check the range.
    pub(super) set: fn(&mut Profile, Value) -> Option<()>,
}

impl Setting {
    /// `section.key`.
    pub(super) fn name(&self) -> String {
        format!("{}.{}", self.section, self.key)
    }
}

/// The value of a setting. It displays as a profile file spells it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value {
    Whole(u32),
    Number(f64),
    Time(Duration),
    Off,
    Flag(bool),
    Word(&'static str),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(whole) => write!(f, "{whole}"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Time(duration) => write!(f, "\"{}\"", time::format(*duration)),
            Self::Off => f.write_str("\"off\""),
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Word(word) => write!(f, "\"{word}\""),
        }
    }
}

/// The values that a setting allows. It displays as the end of "it must be ...".
#[derive(Clone, Debug)]
pub(super) enum Range {
    Whole(RangeInclusive<u32>),
    Number(RangeInclusive<f64>),
    Time(RangeInclusive<Duration>),
    TimeOrOff(RangeInclusive<Duration>),
    Flag,
    OneOf(&'static [&'static str]),
}

impl Range {
    pub(super) fn contains(&self, value: Value) -> bool {
        match (self, value) {
            (Self::Whole(range), Value::Whole(whole)) => range.contains(&whole),
            (Self::Number(range), Value::Number(number)) => range.contains(&number),
            (Self::Time(range) | Self::TimeOrOff(range), Value::Time(time)) => {
                range.contains(&time)
            }
            (Self::OneOf(words), Value::Word(word)) => words.contains(&word),
            (Self::TimeOrOff(_), Value::Off) | (Self::Flag, Value::Flag(_)) => true,
            _ => false,
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(range) => {
                write!(f, "a whole number from {} to {}", range.start(), range.end())
            }
            Self::Number(range) => write!(f, "a number from {} to {}", range.start(), range.end()),
            Self::Time(range) => {
                let (least, most) = (Value::Time(*range.start()), Value::Time(*range.end()));
                write!(f, "a time from {least} to {most}")
            }
            Self::TimeOrOff(range) => write!(f, "{} or {}", Value::Off, Self::Time(range.clone())),
            Self::Flag => f.write_str("true or false"),
            Self::OneOf(words) => write!(f, "\"{}\"", words.join("\" or \"")),
        }
    }
}

/// A type that a setting can have.
pub(super) trait Field: Sized {
    fn to_value(self) -> Value;
    fn from_value(value: Value) -> Option<Self>;
}

macro_rules! fields {
    ($($type:ty => $variant:ident),*) => {$(
        impl Field for $type {
            fn to_value(self) -> Value {
                Value::$variant(self.into())
            }

            fn from_value(value: Value) -> Option<Self> {
                match value {
                    Value::$variant(inner) => inner.try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}

fields!(u8 => Whole, u16 => Whole, u32 => Whole, f64 => Number, Duration => Time, bool => Flag);

impl Field for Option<Duration> {
    fn to_value(self) -> Value {
        self.map_or(Value::Off, Value::Time)
    }

    fn from_value(value: Value) -> Option<Self> {
        match value {
            Value::Off => Some(None),
            _ => Duration::from_value(value).map(Some),
        }
    }
}

/// Declares an enum that a setting can have as its type, with the word for each variant.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $name {
            const WORDS: &[&str] = &[$($word),+];
        }

        impl super::setting::Field for $name {
            fn to_value(self) -> super::setting::Value {
                super::setting::Value::Word(match self {
                    $(Self::$variant => $word,)+
                })
            }

            fn from_value(value: super::setting::Value) -> Option<Self> {
                match value {
                    $(super::setting::Value::Word($word) => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

/// Declares [`Profile`], a struct for each section, the `local` preset and the list `SETTINGS`.
macro_rules! settings {
    ($(
        $(#[$section_doc:meta])*
        $section:ident: $name:ident {$(
            $(#[doc = $doc:literal])+
            $key:ident: $type:ty = $local:expr, $range:expr $(, $spec:literal)?;
        )+}
    )+) => {
        /// Everything that tunes a queue pair. Start from a preset and change what you need;
        /// [`Profile::validate`] says whether the result is allowed.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Profile {
            $($(#[$section_doc])* pub $section: $name,)+
        }

        $(
            $(#[$section_doc])*
            #[derive(Clone, Debug, PartialEq)]
            #[non_exhaustive]
            pub struct $name {$(
                $(#[doc = $doc])+
                #[doc = concat!("\n Allowed: `", stringify!($range), "`." $(, " See ", $spec, ".")?)]
                pub $key: $type,
            )+}
        )+

        impl Profile {
            /// For software endpoints within one site. This is the default.
            pub fn local() -> Self {
                Self {
                    $($section: $name { $($key: $local,)+ },)+
                }
            }
        }

        /// Every setting, in the order of declaration.
        pub(super) static SETTINGS: &[super::setting::Setting] = &[$($(
            super::setting::Setting {
                section: stringify!($section),
                key: stringify!($key),
                range: $range,
                spec: concat!($($spec)?),
                meaning: concat!($($doc),+),
                get: |profile| super::setting::Field::to_value(profile.$section.$key),
                set: |profile, value| {
                    profile.$section.$key = super::setting::Field::from_value(value)?;
                    Some(())
                },
            },
        )+)+];
    };
}

pub(super) use {choice, settings};
