//! Sizes as people write them, in a scenario and on the command line alike.

/// Reads `4096`, `64KiB` or `1M`, in either case. `kB` and its like are refused, since people
/// disagree on them.
pub fn parse_size(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
    let unit = if unit.is_empty() { "B" } else { unit.trim_start() };
    let is_unit = |name: &&str| [name, &name[..1]].iter().any(|it| unit.eq_ignore_ascii_case(it));
    count.checked_mul(1 << (10 * ["B", "KiB", "MiB", "GiB", "TiB"].iter().position(is_unit)?))
}
