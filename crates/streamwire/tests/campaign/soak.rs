//! One job that runs a program for a long time, while what its ranks hold is sampled.

use std::time::{Duration, Instant};

use crate::Outcome;
use crate::faults::case::{Case, Link};
use crate::faults::conductor::role;
use crate::job::Job;
use crate::ledger::{Stage, now};
use crate::options::Options;
use crate::usage::Usage;

const SAMPLES: u32 = 400;
const MIB: f64 = (1 << 20) as f64;

struct Gauge {
    name: &'static str,
    read: fn(&Usage) -> f64,
    /// By how much a rank's reading may grow and still be flat: a part of it, and an amount.
    play: (f64, f64),
}

const GAUGES: [Gauge; 6] = [
    Gauge { name: "Private memory, MiB", read: |usage| usage.private as f64 / MIB, play: (0.1, 4.0) },
    Gauge { name: "Resident memory, MiB", read: |usage| usage.resident as f64 / MIB, play: (0.15, 16.0) },
    Gauge {
        name: "Shared memory mapped, MiB",
        read: |usage| usage.shared.iter().map(|(len, _)| *len as f64 / MIB).sum(),
        play: (0.1, 16.0),
    },
    Gauge { name: "Shared mappings", read: |usage| usage.shared.len() as f64, play: (0.1, 4.0) },
    Gauge { name: "Descriptors", read: |usage| usage.descriptors.len() as f64, play: (0.0, 2.0) },
    Gauge { name: "Threads", read: |usage| usage.threads.len() as f64, play: (0.0, 1.0) },
];

/// Soaks ranks that have both kinds of link, or without `ucx` only shared memory.
pub fn soak(span: Duration, ucx: bool, options: &Options) -> Outcome {
    let link = if ucx { Link::Mixed } else { Link::Memory };
    let mut cases = (crate::first_case(options.seed)..).map(|number| Case::new(number, true));
    let case =
        cases.find(|case| case.link == link && case.program.ranks == 4).expect("there is no last case");
    Job::run(case.program.ranks, &role(case, options.slack), options.patience, |job| {
        let (all, mut samples) = (Vec::from_iter(case.ranks()), Vec::new());
        job.await_stage(&all, Stage::Running)?;
        let (start, mut steps) = (Instant::now(), 0);
        for sample in 1..=SAMPLES {
            job.watch((span * sample / SAMPLES).saturating_sub(start.elapsed()))?;
            job.await_ranks(&all[..1], "taken another step", |_| job.ledger.steps() > steps)?;
            steps = job.ledger.steps();
            let pids = job.rows().iter().filter_map(|row| row.pid.get());
            samples.push(pids.map(|pid| Usage::of(&pid.to_string())).collect::<Result<Vec<_>, _>>()?);
        }
        job.ledger.end_program(0);
        job.ledger.lifted.set_time(now());
        if let Some(status) = job.finish()?.into_iter().find(|status| !status.success()) {
            return Err(format!("a rank has ended with {status}").into());
        }
        let checked = job.rows().iter().filter_map(|row| row.checked.get()).sum::<u64>() >> 20;
        println!(
            "\n{} ranks over {link} took {steps} steps in {span:?}, and checked {checked} MiB.",
            all.len()
        );
        judge(&samples)
    })
}

/// Compares the medians of the second and the last quarter, at the rank where they differ most. In the first, pools fill.
fn judge(samples: &[Vec<Usage>]) -> Outcome {
    let quarters = Vec::from_iter(samples.chunks(samples.len() / 4));
    let mut growing = Vec::new();
    println!("\n| In the rank that grew most | Second quarter | Last quarter |\n|---|---|---|");
    for Gauge { name, read, play: (part, amount) } in GAUGES {
        let median = |quarter: usize, rank: usize| {
            let mut readings = Vec::from_iter(quarters[quarter].iter().map(|ranks| read(&ranks[rank])));
            readings.sort_by(f64::total_cmp);
            readings[readings.len() / 2]
        };
        let ranks = (0..samples[0].len()).map(|rank| (median(1, rank), median(3, rank)));
        let (early, late) =
            ranks.max_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0))).expect("there are ranks");
        println!("| {name} | {early:.0} | {late:.0} |");
        growing.extend((late > early * (1.0 + part) + amount).then_some(name));
    }
    if growing.is_empty() { Ok(()) } else { Err(format!("these are not flat: {growing:?}").into()) }
}
