//! One job that runs a program for a long time, while what its ranks hold is sampled.

use std::time::{Duration, Instant};

use crate::Outcome;
use crate::faults::case::{Case, Link};
use crate::faults::conductor::role;
use crate::job::Job;
use crate::ledger::{Row, now};
use crate::options::Options;
use crate::usage::Usage;

/// The steps in which the ranks connect and their pools fill, before the time begins.
const WARM_UP: u64 = 600;
const SAMPLES: u32 = 100;
const MIB: f64 = (1 << 20) as f64;

struct Sample {
    usage: Usage,
    heap: Option<u64>,
}

struct Gauge {
    name: &'static str,
    read: fn(&Sample) -> f64,
    /// Which of a quarter's readings stands for it: 0 is the least, and 0.5 the median.
    quantile: f64,
    /// By how much that may grow and still be flat.
    play: f64,
}

const fn gauge(name: &'static str, read: fn(&Sample) -> f64, play: f64) -> Gauge {
    Gauge { name, read, quantile: 0.5, play }
}

const GAUGES: [Gauge; 7] = [
    Gauge {
        quantile: 0.0,
        ..gauge("Heap at its lowest, MiB", |now| now.heap.unwrap_or(u64::MAX) as f64 / MIB, 1.0)
    },
    gauge("Private memory, MiB", |now| now.usage.private as f64 / MIB, 8.0),
    gauge("Resident memory, MiB", |now| now.usage.resident as f64 / MIB, 32.0),
    gauge(
        "Shared memory mapped, MiB",
        |now| now.usage.shared.iter().map(|(len, _)| *len as f64 / MIB).sum(),
        48.0,
    ),
    gauge("Shared mappings", |now| now.usage.shared.len() as f64, 16.0),
    gauge("Descriptors", |now| now.usage.descriptors.len() as f64, 2.0),
    gauge("Threads", |now| now.usage.threads.len() as f64, 1.0),
];

/// Soaks ranks that have both kinds of link, or without `ucx` only shared memory.
pub fn soak(span: Duration, ucx: bool, options: &Options) -> Outcome {
    let link = if ucx { Link::Mixed } else { Link::Memory };
    let mut cases = (crate::first_case(options.seed)..).map(|number| Case::new(number, true));
    let case =
        cases.find(|case| case.link == link && case.program.ranks == 4).expect("there is no last case");
    Job::run(case.program.ranks, &role(case, options.slack), options.patience, |job| {
        let (all, mut samples) = (Vec::from_iter(case.ranks()), Vec::new());
        let await_step = |number| job.await_ranks(&all, "gone on", |row| row.step.get() >= Some(number));
        (0..WARM_UP).try_for_each(await_step)?;
        let start = Instant::now();
        for sample in 1..=SAMPLES {
            await_step(job.ledger.steps())?;
            job.watch((span * sample / SAMPLES).saturating_sub(start.elapsed()))?;
            let read = |row: &Row| {
                let usage = Usage::of(&row.pid.get().unwrap_or(0).to_string());
                usage.map(|usage| Sample { usage, heap: row.heap.take() })
            };
            samples.push(job.rows().iter().map(read).collect::<Result<Vec<_>, _>>()?);
        }
        let (steps, span) = (job.ledger.steps(), start.elapsed());
        job.ledger.end_program(0);
        job.ledger.lifted.set_time(now());
        if let Some(status) = job.finish()?.into_iter().find(|status| !status.success()) {
            return Err(format!("a rank has ended with {status}").into());
        }
        let checked = job.rows().iter().filter_map(|row| row.checked.get()).sum::<u64>() >> 20;
        println!(
            "\n{} ranks over {link} took {steps} steps in {span:.0?}, and checked {checked} MiB.",
            all.len()
        );
        judge(&samples)
    })
}

/// Compares the second quarter with the last, at the rank where they differ most.
fn judge(samples: &[Vec<Sample>]) -> Outcome {
    let quarters = Vec::from_iter(samples.chunks(samples.len() / 4));
    let mut growing = Vec::new();
    println!("\n| In the rank that grew most | Second quarter | Last quarter |\n|---|---|---|");
    for Gauge { name, read, quantile, play } in GAUGES {
        let level = |quarter: usize, rank: usize| {
            let mut readings = Vec::from_iter(quarters[quarter].iter().map(|ranks| read(&ranks[rank])));
            readings.sort_by(f64::total_cmp);
            readings[(readings.len() as f64 * quantile) as usize]
        };
        let ranks = (0..samples[0].len()).map(|rank| (level(1, rank), level(3, rank)));
        let (early, late) =
            ranks.max_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0))).expect("there are ranks");
        let [early_shown, late_shown] = [early, late].map(|level| (level * 100.0).round() / 100.0);
        println!("| {name} | {early_shown} | {late_shown} |");
        growing.extend((late > early + play).then_some(name));
    }
    if growing.is_empty() { Ok(()) } else { Err(format!("these are not flat: {growing:?}").into()) }
}
