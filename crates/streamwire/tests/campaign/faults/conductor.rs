//! Runs one case: starts its job, brings its fault about, and sees the ranks to their end.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use super::case::{Case, Fault, Link};
use super::hosts::Hosts;
use crate::Outcome;
use crate::job::Job;
use crate::ledger::{Row, Stage, now, within};
use crate::options::Options;
use crate::program::Pace;

/// How many steps the program goes on for once every rank has met the fault.
const AFTERMATH: u64 = 40;
/// The length of a program that has no fault.
const CALM_STEPS: u64 = 150;

/// A slow machine takes fewer steps before the fault.
const LONGEST_PRELUDE: Duration = Duration::from_secs(1);

/// What a case that has passed has measured.
pub struct Findings {
    pub detections: Vec<Duration>,
    /// The fault has failed `init`.
    pub at_init: bool,
    pub steps: u64,
    pub checked: u64,
}

pub fn conduct(case: Case, options: &Options) -> Outcome<Findings> {
    let hosts = case.host(case.program.ranks - 1) + 1;
    let hosts = (case.link == Link::Namespaces).then(|| Hosts::new(hosts)).transpose()?;
    let role = role(case, options.slack).into_iter().chain(hosts.iter().flat_map(Hosts::doors));
    Job::run(case.program.ranks, &Vec::from_iter(role), options.patience, |job| {
        let dice = Rng::with_seed(case.number);
        let outcome =
            Conductor { case, job, hosts: hosts.as_ref(), dice }.run().and_then(|()| conclude(case, job));
        outcome.map_err(|failure| {
            let steps = BTreeSet::from_iter(job.rows().iter().filter_map(|row| row.step.get()));
            let steps = steps.into_iter().map(|number| format!("\n{}", case.program.step(number)));
            format!("{failure}{}", String::from_iter(steps)).into()
        })
    })
}

fn conclude(case: Case, job: &mut Job) -> Outcome<Findings> {
    let is_killed = matches!(case.fault, Fault::Kill | Fault::KillInLoop | Fault::KillAtStart);
    for (rank, status) in job.finish()?.into_iter().enumerate() {
        let as_due = match is_killed && rank == case.victim {
            true => status.signal() == Some(libc::SIGKILL),
            false => status.success(),
        };
        as_due.then_some(()).ok_or(format!("rank {rank} ended with {status}"))?;
    }
    let witnesses = job.rows().iter().enumerate().filter(|&(rank, _)| case.lasts(rank));
    Ok(Findings {
        detections: witnesses.filter_map(|(_, row)| row.detection.time()).collect(),
        at_init: job.rows().iter().all(|row| row.step.get().is_none()),
        steps: job.ledger.steps(),
        checked: job.rows().iter().filter_map(|row| row.checked.get()).sum(),
    })
}

/// The arguments of a case's ranks.
pub fn role(case: Case, slack: Duration) -> [String; 3] {
    let name = if case.fault == Fault::None { "calm" } else { "fault" };
    [name.into(), case.number.to_string(), slack.as_secs_f64().to_string()]
}

struct Conductor<'a> {
    case: Case,
    job: &'a Job,
    hosts: Option<&'a Hosts>,
    dice: Rng,
}

impl Conductor<'_> {
    fn run(&mut self) -> Outcome {
        let (case, ledger) = (self.case, &self.job.ledger);
        let all = Vec::from_iter(case.ranks());
        if case.fault == Fault::KillAtStart {
            self.job.await_stage(
                if self.dice.bool() { &all } else { &all[case.victim..][..1] },
                Stage::Joining,
            )?;
            self.dawdle(if case.link == Link::Memory { 4 } else { 40 });
        } else {
            self.job.await_stage(&all, Stage::Running)?;
            // Some faults come while the ranks are still connecting.
            let most = if case.program.pace.tight { 12 } else { 120 };
            let steps = if self.dice.u32(..5) == 0 { 0 } else { self.dice.u64(..most) };
            within(LONGEST_PRELUDE, || self.job.rows()[case.victim].step.get() >= Some(steps));
            self.dawdle(10);
        }
        self.strike()?;

        // A victim that is stopped sees nothing until the fault is lifted.
        let is_witness = |&rank: &usize| rank != case.victim || case.fault == Fault::Cut;
        let witnesses = Vec::from_iter(case.ranks().filter(is_witness));
        if !matches!(case.fault, Fault::None | Fault::Pause) {
            self.job.await_ranks(&witnesses, "noticed the fault", |row| row.detection.get().is_some())?;
        }
        ledger.end_program(match case.program.pace {
            Pace { timed: true, .. } => 0,
            Pace { tight: true, .. } => AFTERMATH / 4,
            _ => AFTERMATH,
        });
        if case.fault != Fault::Stall {
            self.job.await_stage(&witnesses, Stage::Reuniting)?;
        }
        match (case.fault, self.hosts) {
            (Fault::Stall | Fault::Freeze, _) => self.job.aim_at(case.victim)?(Signal::CONT)?,
            (_, Some(hosts)) => hosts.mend(case.host(case.victim))?,
            _ => {}
        }
        ledger.lifted.set_time(now());
        self.job.await_stage(&Vec::from_iter(case.ranks().filter(|&rank| case.lasts(rank))), Stage::Done)
    }

    /// Sleeps for up to so many milliseconds.
    fn dawdle(&mut self, most: u64) {
        thread::sleep(Duration::from_micros(self.dice.u64(..1000 * most)));
    }

    fn strike(&mut self) -> Outcome {
        let (case, ledger) = (self.case, &self.job.ledger);
        let signal_now = |signal| -> Outcome {
            let send = self.job.aim_at(case.victim)?;
            ledger.struck.set_time(now());
            Ok(send(signal)?)
        };
        match case.fault {
            Fault::None => {
                let has_come = |row: &Row| row.step.get() >= Some(CALM_STEPS - AFTERMATH);
                self.job.await_ranks(&[case.victim], "taken its steps", has_come)?;
            }
            _ if case.ambush().is_some() => {
                ledger.cue.set_time(now());
                self.job.await_ranks(&[case.victim], "struck", |_| ledger.struck.get().is_some())?;
            }
            Fault::Kill | Fault::KillInLoop | Fault::KillAtStart => signal_now(Signal::KILL)?,
            Fault::Stall | Fault::Freeze => signal_now(Signal::STOP)?,
            Fault::Close | Fault::Exit | Fault::Abort => ledger.cue.set_time(now()),
            Fault::Pause => {
                let send = self.job.aim_at(case.victim)?;
                // The last is longer than a death may take to be noticed on a host.
                let last = if self.dice.u32(..3) == 0 { 1300 } else { 250 };
                for pause in [1, 5, 20, 5, last] {
                    send(Signal::STOP)?;
                    thread::sleep(Duration::from_millis(pause));
                    send(Signal::CONT)?;
                    self.dawdle(20);
                }
            }
            Fault::Cut => {
                // No rank can miss another before the cut, so it is timed from when it is sure to have been made.
                self.hosts.ok_or("a cut needs hosts")?.cut(case.host(case.victim))?;
                ledger.struck.set_time(now());
            }
        }
        Ok(())
    }
}
