//! Quantities as people write and read them.

const DECIMAL: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];

/// Parses a size such as `512`, `8 GB` or `1.5GiB`.
pub(crate) fn parse_bytes(text: &str) -> Result<u64, String> {
    let binary = ["KiB", "MiB", "GiB", "TiB", "PiB"].into_iter().zip(1..);
    let units = decimal("B").chain(binary.map(|(unit, power)| (unit.to_owned(), 1024f64.powi(power))));
    let bytes = parse(text, units, "B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")?;
    if bytes < 2f64.powi(63) { Ok(bytes.round() as u64) } else { Err(format!("{text:?} is too large")) }
}

/// Parses a number of operations such as `2e9` or `40 TFLOP`.
pub(crate) fn parse_work(text: &str) -> Result<f64, String> {
    parse(text, decimal("FLOP").chain(decimal("OP")), "FLOP or OP, alone or after k, M, G, T, P or E")
}

fn decimal(unit: &str) -> impl Iterator<Item = (String, f64)> {
    DECIMAL.into_iter().zip(0..).map(move |(prefix, power)| (format!("{prefix}{unit}"), 1000f64.powi(power)))
}

fn parse(text: &str, mut units: impl Iterator<Item = (String, f64)>, known: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let unit = &text.trim()[number.len()..];
    let value = number.trim().parse::<f64>().ok().filter(|value| value.is_finite() && *value >= 0.0);
    let value = value.ok_or_else(|| format!("{text:?} is not a number from 0 up, with or without a unit"))?;
    // `Gb` would be bits.
    let found = units.find(|(name, _)| name.eq_ignore_ascii_case(unit) && !is_bits(unit));
    let scale = found.map(|(_, scale)| scale).or(unit.is_empty().then_some(1.0));
    Ok(value * scale.ok_or_else(|| format!("unknown unit {unit:?} in {text:?}: use {known}"))?)
}

fn is_bits(unit: &str) -> bool {
    unit.ends_with('b') && unit.starts_with(char::is_uppercase)
}

/// Three significant digits, with a decimal prefix before `unit`.
pub(crate) fn show(mut value: f64, unit: &str) -> String {
    let mut power = 0;
    while value >= 999.5 && power + 1 < DECIMAL.len() {
        (value, power) = (value / 1000.0, power + 1);
    }
    format!("{} {}{unit}", digits(value), DECIMAL[power])
}

pub(crate) fn show_bytes(bytes: u64) -> String {
    show(bytes as f64, "B")
}

pub(crate) fn show_time(seconds: f64) -> String {
    let scales = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (scale, unit) =
        scales.into_iter().find(|&(scale, _)| seconds >= 0.9995 * scale).unwrap_or((1e-9, "ns"));
    format!("{} {unit}", digits(seconds / scale))
}

fn digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

/// Numbers as ranges, such as `0-3,8`.
pub(crate) fn show_ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut sorted: Vec<_> = numbers.into_iter().collect();
    sorted.sort_unstable();
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    sorted.chunk_by(|a, b| b - a == 1).map(range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_people_write_them() {
        let sizes = ["8 GB", "8gb", " 1.5GiB ", "2e3", "4 KB", "7 B"].map(|text| parse_bytes(text).unwrap());
        assert_eq!(sizes, [8_000_000_000, 8_000_000_000, 3 << 29, 2000, 4000, 7]);
        assert_eq!(["40 TFLOP", "3 Gop"].map(|text| parse_work(text).unwrap()), [4e13, 3e9]);
        for text in ["8 Gb", "8 G", "-1", "GB", "1,5 GB", "inf", "8 GB/s", "1e30"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_have_three_digits() {
        assert_eq!(
            [15.753e9, 999.7e6, 100.0, 0.0].map(|bytes| show(bytes, "B")),
            ["15.8 GB", "1 GB", "100 B", "0 B"]
        );
        assert_eq!([2.5, 0.9999, 0.0301, 8e-8].map(show_time), ["2.5 s", "1 s", "30.1 ms", "80 ns"]);
        assert_eq!(show_ranges([8, 0, 1, 2, 3, 10, 11]), "0-3,8,10-11");
    }
}
