//! The fault campaign: random programs in which a rank is killed, leaves, is stopped or is cut off.

mod ambush;
pub mod case;
pub mod conductor;
pub mod hosts;
pub mod rank;

use std::collections::BTreeMap;

use self::case::{Case, Fault, Link};
use self::conductor::{Findings, conduct};
use crate::options::Options;
use crate::{Outcome, report};

/// Runs the cases, prints their summary, and fails if any has.
pub fn campaign(cases: &[Case], options: &Options) -> Outcome {
    let outcomes = report::run_all(cases, options.jobs, |&case| {
        conduct(case, options).map_err(|failure| {
            let option = if case.fault == Fault::None { "--calm-case" } else { "--case" };
            format!("{failure}\nTo run it again: {option} {}", case.number).into()
        })
    });
    let mut kinds = BTreeMap::<(Fault, Link), (Case, Vec<&Findings>)>::new();
    for (case, findings) in cases.iter().zip(&outcomes) {
        kinds.entry((case.fault, case.link)).or_insert((*case, Vec::new())).1.extend(findings);
    }
    println!("\n| Fault | Link | Passed | Median | Worst | Promise |\n|---|---|---|---|---|---|");
    for ((fault, link), (case, passed)) in kinds {
        let times = Vec::from_iter(passed.iter().flat_map(|findings| findings.detections.iter().copied()));
        let promise = if times.is_empty() { "no failure".into() } else { format!("{:?}", case.promise()) };
        println!("| {fault} | {link} | {} | {} | {promise} |", passed.len(), report::median_and_worst(times));
    }
    let sum = |figure: fn(&Findings) -> u64| outcomes.iter().flatten().map(figure).sum::<u64>();
    let (steps, checked) = (sum(|findings| findings.steps), sum(|findings| findings.checked) >> 20);
    let at_init = sum(|findings| findings.at_init.into());
    println!(
        "\nThe cases that passed took {steps} steps and checked {checked} MiB. In {at_init}, init was hit."
    );
    report::verdict(&outcomes)
}
