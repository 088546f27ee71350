//! Runs cases side by side, and sums them up.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::Outcome;

/// Runs `jobs` cases at a time. One that fails is printed at once, and gives `None`.
pub fn run_all<C: Display + Sync, T: Send + Sync>(
    cases: &[C],
    jobs: usize,
    run: impl Fn(&C) -> Outcome<T> + Sync,
) -> Vec<Option<T>> {
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(cases.iter().map(|_| OnceLock::new())));
    let work = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && let Some(case) = cases.get(index)
        {
            match run(case) {
                Ok(result) => _ = results[index].set(result),
                Err(failure) => println!("\nFAILED: {case}: {failure}"),
            }
            if (index + 1).is_multiple_of(if cases.len() > 200 { 100 } else { 25 }) {
                println!("{} of {}", index + 1, cases.len());
            }
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));
    results.into_iter().map(OnceLock::into_inner).collect()
}

/// Two cells of a table.
pub fn median_and_worst(mut times: Vec<Duration>) -> String {
    times.sort();
    let show = |time: Option<&Duration>| time.map(|time| format!("{:.1} ms", time.as_secs_f64() * 1e3));
    [times.get(times.len() / 2), times.last()].map(|time| show(time).unwrap_or_default()).join(" | ")
}

pub fn verdict<T>(results: &[Option<T>]) -> Outcome {
    let (passed, all) = (results.iter().flatten().count(), results.len());
    println!("{passed} of {all} have passed.");
    if passed == all && all > 0 {
        Ok(())
    } else {
        Err(format!("{} of {all} have failed", all - passed).into())
    }
}
