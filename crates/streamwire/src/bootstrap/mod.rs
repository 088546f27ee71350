//! How processes that share no memory yet find each other, and tell members from strangers.

pub(crate) mod connection;
pub(crate) mod gate;
pub(crate) mod launcher;
pub(crate) mod muster;
pub(crate) mod pmix;
pub(crate) mod secret;
mod session;
pub(crate) mod star;

use crate::comm::assemble::MAX_SAYING;

/// The most runs of numbers that a message lists.
const MAX_RUNS: usize = 32;

/// Names ascending numbers, as in "ranks 1, 4-7".
pub(crate) fn listing(noun: &str, numbers: impl Iterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.collect();
    let mut runs = numbers.chunk_by(|before, after| before + 1 == *after);
    let show = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown: Vec<_> = runs.by_ref().take(MAX_RUNS).map(show).collect();
    let rest = match runs.flatten().count() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    format!("{noun}{} {}{rest}", if numbers.len() == 1 { "" } else { "s" }, shown.join(", "))
}

/// Divides ranks' lines into groups that each fit a message, even as JSON.
pub(crate) fn batches(mut lines: &[String]) -> impl Iterator<Item = &[String]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = lines.iter().take_while(|line| {
            bytes += line.len() + 1;
            bytes <= MAX_SAYING
        });
        let batch;
        (batch, lines) = lines.split_at_checked(fitting.count().max(1))?;
        Some(batch)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_stays_short() {
        assert_eq!(listing("node", 3..4), "node 3");
        assert_eq!(listing("rank", [1].into_iter().chain(4..60_000)), "ranks 1, 4-59999");
        assert!(listing("rank", (0..200).step_by(2)).ends_with("60, 62 and 68 more"));
    }
}
