//! Quantities in few characters.

use std::time::Duration;

/// `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    scaled(count, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

/// `12.3k`.
pub fn count(count: u64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "G", "T", "P"])
}

fn scaled(count: u64, step: f64, units: &[&str]) -> String {
    let (mut value, mut index) = (count as f64, 0);
    while value >= 999.95 && index + 1 < units.len() {
        (value, index) = (value / step, index + 1);
    }
    format!("{value:.*}{}", usize::from(index > 0), units[index])
}

/// `4.20s`, `3m07s` or `2h05m`.
pub fn time(nanoseconds: u64) -> String {
    let time = Duration::from_nanos(nanoseconds);
    match time.as_secs() {
        ..60 => format!("{:.2}s", time.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// `part` as a percentage of `whole`, rounded down so that 100% means all.
pub fn share(part: u64, whole: u64) -> String {
    let permille = (u128::from(part) * 1000).checked_div(whole.into());
    permille.map_or("-".into(), |permille| format!("{}.{}%", permille / 10, permille % 10))
}

/// The word that the JSON has for a value of an enum.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        assert_eq!([bytes(999), bytes(1536), count(999_999), count(7)], ["999 B", "1.5 KiB", "1.0M", "7"]);
        assert_eq!(
            [time(4_200_000_000), time(187_000_000_000), share(9999, 10000), share(0, 0)],
            ["4.20s", "3m07s", "99.9%", "-"]
        );
    }
}
