//! The figures that reports give, from what was counted.

use std::time::Duration;

/// The rate of `bytes` in `time`, in Gbit/s. Zero if no time has passed.
pub fn gbps(bytes: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { 8.0 * bytes as f64 / time.as_nanos() as f64 }
}

/// The rate of `count` events in `time`. Zero if no time has passed.
pub fn per_second(count: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// `time` in microseconds, with their fraction.
pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// Jain's index: 1 if all `rates` are equal, 1/n if one of n has everything, 0 if none has any.
pub fn fairness(rates: &[f64]) -> f64 {
    let squares: f64 = rates.iter().map(|rate| rate * rate).sum();
    let sum: f64 = rates.iter().sum();
    if squares > 0.0 { sum * sum / (rates.len() as f64 * squares) } else { 0.0 }
}

/// Three significant digits, or all that stand before the point.
pub fn significant(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fairness_spans_its_range() {
        let rates = [[2.0; 4], [0.0, 3.0, 0.0, 0.0], [0.0; 4]];
        assert_eq!(rates.map(|rates| fairness(&rates)), [1.0, 0.25, 0.0]);
    }

    #[test]
    fn a_figure_has_three_digits_or_more() {
        let texts = [0.0, 0.012_34, 31.26, 4321.6].map(significant);
        assert_eq!(texts, ["0", "0.0123", "31.3", "4322"]);
    }
}
