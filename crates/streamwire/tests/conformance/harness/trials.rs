//! Presents each case in each setup as a trial.

use std::env;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use parking_lot::Mutex;

use super::jobs::Jobs;
use super::setup::SETUPS;
use super::worker;
use crate::cases;

pub fn run() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // The launcher forks, and some cases measure the whole GPU or the machine's /dev/shm.
    arguments.test_threads = Some(1);
    let (has_gpu, has_ucx, cases) = (has("gpu"), has("ucx"), cases::all());
    let mut trials = Vec::new();
    for setup in &SETUPS {
        let jobs = Arc::new(Mutex::new(Jobs::new(setup)));
        for &case in cases.iter().filter(|case| case.is_listed_in(setup)) {
            let equipped = (has_gpu || !setup.gpu()) && (has_ucx || setup.is_local());
            let (runs, shared) = (case.can_run_in(setup) && equipped, Arc::clone(&jobs));
            let trial =
                Trial::test(format!("{}::{}::{}", setup.name, case.topic, case.name), move || match runs {
                    true => Ok(shared.lock().verdict(&case)?),
                    false => Err("this machine or setup lacks what the case needs".into()),
                });
            let trial = trial.with_ignored_flag(!runs);
            if runs && !arguments.is_filtered_out(&trial) {
                jobs.lock().select(case);
            }
            trials.push(trial);
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Asks a child, because neither CUDA nor UCX survives the launcher's fork.
fn has(what: &str) -> bool {
    let probe = env::current_exe().and_then(|binary| Command::new(binary).env(worker::SETUP, what).status());
    probe.expect("the suite can start itself").success()
}
