//! Packs the cases of a setup into as few jobs as it can, since starting CUDA takes longer than most cases.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{env, fs};

use streamwire::launch::Job;

use super::case::{Case, Ending, Outcome};
use super::setup::{Launch, Setup};
use super::worker::{self, PASSED};

/// The selected cases of one setup.
pub struct Jobs {
    setup: &'static Setup,
    waiting: Vec<Case>,
    verdicts: HashMap<&'static str, Result<(), String>>,
}

impl Jobs {
    pub fn new(setup: &'static Setup) -> Self {
        Self { setup, waiting: Vec::new(), verdicts: HashMap::new() }
    }

    pub fn select(&mut self, case: Case) {
        self.waiting.push(case);
    }

    /// Runs jobs until one has judged `case`.
    pub fn verdict(&mut self, case: &Case) -> Result<(), String> {
        while !self.verdicts.contains_key(case.name) {
            self.run(&self.batch(case)).map_err(|failure| failure.0)?;
            self.waiting.retain(|case| !self.verdicts.contains_key(case.name));
        }
        self.verdicts[case.name].clone()
    }

    fn processes(&self, case: &Case) -> usize {
        if self.setup.threads() { 1 } else { case.ranks }
    }

    /// The cases that can share a job with `case`. The last one may end it.
    fn batch(&self, case: &Case) -> Vec<Case> {
        let shape = |case: &Case| (self.processes(case), case.hardware_queues);
        let (mut batch, fatal): (Vec<Case>, Vec<Case>) = (self.waiting.iter())
            .filter(|other| shape(other) == shape(case))
            .partition(|other| other.ending == Ending::Clean || self.setup.threads());
        batch.extend(fatal.first());
        batch
    }

    fn run(&mut self, batch: &[Case]) -> Outcome {
        let (setup, first, folder) = (self.setup, &batch[0], tempfile::tempdir()?);
        let names: Vec<_> = batch.iter().map(|case| case.name).collect();
        let mut job = Job::new(env::current_exe()?, self.processes(first))
            .env(worker::SETUP, setup.name)
            .env(worker::CASES, names.join(","))
            .env(worker::FOLDER, folder.path())
            .mps(setup.launch == Launch::Mps)
            .keep_going(setup.launch != Launch::Mps)
            .timeout(Duration::from_secs(if setup.launch == Launch::Mps { 60 } else { 300 }));
        if let Some(queues) = first.hardware_queues.or(setup.hardware_queues()) {
            job = job.env("CUDA_DEVICE_MAX_CONNECTIONS", queues.to_string());
        }
        let statuses = job.run()?.statuses;

        let reports = |case: &Case| -> Vec<_> {
            let read = |rank| fs::read_to_string(worker::report_path(folder.path(), case, rank)).ok();
            (0..case.ranks).map(read).collect()
        };
        // The first case answers for a job that never began, so that every job settles something.
        let begun = batch.iter().take_while(|case| reports(case).iter().any(Option::is_some)).count().max(1);
        let mut all_passed = true;
        for (index, case) in batch[..begun].iter().enumerate() {
            let mut complaints: Vec<_> = (reports(case).into_iter().enumerate())
                .filter(|(_, report)| report.as_deref() != Some(PASSED))
                .map(|(rank, report)| {
                    format!("rank {rank}: {}", report.as_deref().unwrap_or("it never began"))
                })
                .collect();
            // A case that has failed may leave failures unreported, which changes the status of the job.
            if index + 1 == begun
                && (all_passed || !complaints.is_empty())
                && !self.ends_well(case, &statuses)
            {
                let statuses: Vec<_> = statuses.iter().map(ToString::to_string).collect();
                complaints.push(format!("the job ended with {}", statuses.join(", ")));
            }
            all_passed &= complaints.is_empty();
            self.verdicts
                .insert(case.name, if complaints.is_empty() { Ok(()) } else { Err(complaints.join("\n")) });
        }
        Ok(())
    }

    fn ends_well(&self, case: &Case, statuses: &[ExitStatus]) -> bool {
        let first = match case.ending {
            Ending::Death if !self.setup.threads() => statuses[0].signal() == Some(libc::SIGKILL),
            Ending::Unreported => statuses[0].code().is_some_and(|code| code != 0),
            _ => statuses[0].success(),
        };
        first && statuses[1..].iter().all(ExitStatus::success)
    }
}
