//! Sizes, durations and rates, as people write and read them.

use std::time::Duration;

pub(crate) use metaroce_toolkit::figures::{gbps, micros, per_second};
use metaroce_toolkit::parse::{self, duration_between};
use metaroce_verbs::Mtu;

const SIZE_UNITS: [(&str, usize); 4] =
    [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

pub(crate) fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = parse::size(text).and_then(|bytes| bytes.try_into().ok());
    size.ok_or("expected a size such as 4096, 64KiB or 1MiB")
}

/// A year at most, which keeps deadlines far from overflow.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    duration_between(text, "1ns", "365days")
}

pub(crate) fn parse_mtu(text: &str) -> Result<Mtu, &'static str> {
    let mtu = parse_size(text).ok().and_then(Mtu::from_bytes);
    mtu.ok_or("expected a power of two from 256 to 8192")
}

/// `bytes` in the largest unit that it fills, to a tenth.
pub(crate) fn size(bytes: u64) -> String {
    let fills = |(_, scale): &&(_, usize)| bytes >= *scale as u64;
    let (unit, scale) = SIZE_UNITS.iter().find(fills).unwrap_or(&("B", 1));
    format!("{} {unit}", (bytes as f64 / *scale as f64 * 10.0).round() / 10.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [("0", 0), ("7B", 7), ("64KiB", 65536), ("64 k", 65536)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "MiB", "-1", "1.5MiB", "1MB", "1 ", "99999999999999GiB", "１"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1536, 1 << 20].map(size), ["0 B", "1.5 KiB", "1 MiB"]);
    }

    #[test]
    fn durations() {
        assert_eq!(parse_duration("1.5s"), Ok(Duration::from_millis(1500)));
        for text in ["", "2", "0s", "-1s", "2y"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
