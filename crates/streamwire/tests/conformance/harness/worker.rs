//! What a copy of the binary does as a rank, or as the process of ranks that are threads.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, thread};

use streamwire::launch::Member;
use streamwire::{Comm, Config};

use super::case::{Case, Ending, Failure, Outcome};
use super::setup::{Launch, SETUPS, Setup};
use super::side::Side;
use crate::cases;
use crate::kit::{Died, Exited, Rank};

pub const SETUP: &str = "STREAMWIRE_TEST_SETUP";
pub const CASES: &str = "STREAMWIRE_TEST_CASES";
pub const FOLDER: &str = "STREAMWIRE_TEST_FOLDER";
/// What a rank's report holds if it has passed.
pub const PASSED: &str = "passed";
const HUNG: &str = "it did not finish";

/// The file in which a rank says how a case went. It exists from the start of the case.
pub fn report_path(folder: &Path, case: &Case, rank: usize) -> PathBuf {
    folder.join(format!("{}.{rank}", case.name))
}

pub enum Assignment {
    /// Tells by its status whether there is a GPU, or UCX.
    Probe {
        ucx: bool,
    },
    Cases(Worker),
}

pub struct Worker {
    setup: &'static Setup,
    cases: Vec<Case>,
    folder: PathBuf,
}

impl Assignment {
    pub fn from_env() -> Option<Self> {
        let name = env::var(SETUP).ok()?;
        let Some(setup) = SETUPS.iter().find(|setup| setup.name == name) else {
            return Some(Self::Probe { ucx: name == "ucx" });
        };
        let all = cases::all();
        let find = |name| *all.iter().find(|case| case.name == name).expect("the name of a case");
        let cases = env::var(CASES).expect(CASES).split(',').map(find).collect();
        Some(Self::Cases(Worker { setup, cases, folder: env::var_os(FOLDER).expect(FOLDER).into() }))
    }

    pub fn run(self) -> ExitCode {
        let outcome = match self {
            Self::Probe { ucx: true } => Config::from_env()
                .and_then(|config| streamwire::ucx(&config))
                .map(drop)
                .map_err(|error| Failure(error.to_string())),
            Self::Probe { ucx: false } => {
                streamwire::gpus().map(drop).map_err(|error| Failure(format!("no GPU: {error}")))
            }
            Self::Cases(worker) => worker.cases.iter().try_for_each(|case| worker.run(case)),
        };
        outcome
            .inspect_err(|failure| eprintln!("{}", failure.0))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }
}

impl Worker {
    /// Fails only if the job cannot go on.
    fn run(&self, case: &Case) -> Outcome {
        let mut config = self.setup.config(Member::from_env()?.map_or(0, |member| member.rank()));
        (case.configure)(&mut config);
        let _watchdog = self.watchdog(case);
        if !self.setup.threads() {
            return self.run_rank(case, &streamwire::init_with(&config)?);
        }
        let ranks = || streamwire::threads(case.ranks, &config, |comm| self.run_rank(case, comm));
        catch_unwind(AssertUnwindSafe(ranks)).map_or(Ok(()), |outcome| outcome.map(drop))
    }

    /// Ends the process if the case hangs, so that the rest get a new job. Under MPS that is left to the
    /// launcher, which drains the GPU first.
    fn watchdog(&self, case: &Case) -> mpsc::Sender<()> {
        let (guard, finished) = mpsc::channel();
        let (name, limit) = (case.name, Duration::from_secs(if self.setup.gpu() { 25 } else { 90 }));
        let may_exit = self.setup.launch != Launch::Mps;
        thread::spawn(move || {
            if finished.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                eprintln!("{name} has hung");
                if may_exit {
                    // SAFETY: it has no preconditions. Exit hooks could wait for the streams that hang.
                    unsafe { libc::_exit(3) }
                }
            }
        });
        guard
    }

    fn run_rank(&self, case: &Case, comm: &Comm) -> Outcome {
        let report = |text: &str| fs::write(report_path(&self.folder, case, comm.rank()), text);
        report(HUNG)?;
        let side = Side::open(&self.folder.join(case.name), comm.rank(), comm.size())?;
        let rank = Rank::new(comm, self.setup, side)?;
        let steps = || {
            rank.side.meet()?;
            (case.body)(&rank)?;
            rank.side.meet()?;
            if case.ending != Ending::Unreported {
                comm.clone().close()?;
            }
            rank.side.meet()
        };
        match catch_unwind(AssertUnwindSafe(steps)) {
            Ok(Ok(())) => {
                report(PASSED)?;
                rank.free_raw_memory()
            }
            Err(panic) if panic.is::<Died>() => {
                report(PASSED)?;
                rank.side.announce_death();
                if !self.setup.threads() {
                    // SAFETY: it has no preconditions.
                    unsafe { libc::raise(libc::SIGKILL) };
                }
                resume_unwind(panic)
            }
            Err(panic) if panic.is::<Exited>() => {
                report(PASSED)?;
                rank.side.announce_death();
                std::process::exit(0)
            }
            failed => {
                let cause = failed.map_or_else(describe, |outcome| outcome.unwrap_err().0);
                report(&format!("{cause}{}", rank.activity()))?;
                rank.side.announce_failure();
                // Whatever else has failed follows from what is reported.
                let _ = comm.with_timeout(Duration::from_secs(1)).close();
                Ok(())
            }
        }
    }
}

fn describe(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").into()
}
