//! Quantities as people write them.

use std::time::Duration;

/// Reads `4096`, `64KiB` or `1M`, in either case. `kB` and its like are refused, since people
/// disagree on them.
pub fn size(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
    let unit = if unit.is_empty() { "B" } else { unit.trim_start() };
    let is_unit = |name: &&str| [name, &name[..1]].iter().any(|it| unit.eq_ignore_ascii_case(it));
    count.checked_mul(1 << (10 * ["B", "KiB", "MiB", "GiB", "TiB"].iter().position(is_unit)?))
}

/// Reads a duration such as `500ms` or `1.5s`, from `least` to `most`, which are written alike.
///
/// # Panics
///
/// If `least` or `most` is not a duration.
pub fn duration_between(text: &str, least: &str, most: &str) -> Result<Duration, String> {
    let [from, to] = [least, most].map(|end| humantime::parse_duration(end).expect("a duration"));
    match humantime::parse_duration(text) {
        Ok(duration) if (from..=to).contains(&duration) => Ok(duration),
        Ok(_) => Err(format!("expected a duration from {least} to {most}")),
        Err(_) => Err("expected a duration with its unit, such as 500ms or 2s".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_a_unit_and_keeps_to_its_range() {
        let parse = |text| duration_between(text, "1ms", "1h");
        let durations = ["1ms", "1.5s", "60min"].map(|text| parse(text).unwrap().as_millis());
        assert_eq!(durations, [1, 1500, 3_600_000]);
        for (text, complaint) in
            [("", "unit"), ("2", "unit"), ("-1s", "unit"), ("0s", "1ms to 1h"), ("2y", "1ms to 1h")]
        {
            assert!(parse(text).unwrap_err().contains(complaint), "{text}");
        }
    }
}
