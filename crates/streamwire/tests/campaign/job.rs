//! A job of copies of this binary, as its conductor sees it.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use rustix::process::{
    Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal,
};
use tempfile::TempDir;

use crate::Outcome;
use crate::ledger::{Ledger, Row, Stage, within};

/// The variable that holds a job's folder. It also marks the job's processes.
pub const FOLDER: &str = "CAMPAIGN_FOLDER";

/// The file in that folder in which a rank says what is wrong.
pub const COMPLAINT: &str = "complaint";

pub struct Job {
    pub ledger: Ledger,
    /// A process of its own, since the launcher forks and the conductor has threads.
    launcher: Child,
    ranks: usize,
    /// How long a rank may stand still before it has hung.
    patience: Duration,
    folder: TempDir,
}

impl Job {
    /// Runs `conduct` beside ranks that have `role` as their arguments. A failure comes with all that is known of them.
    pub fn run<T>(
        ranks: usize,
        role: &[String],
        patience: Duration,
        conduct: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        // Short, or the launcher would put its sockets elsewhere than in `TMPDIR`.
        let folder = tempfile::Builder::new().prefix("campaign-").tempdir_in("/tmp")?;
        let (ledger, log) = (Ledger::open(folder.path())?, File::create(folder.path().join("log"))?);
        let scratch = folder.path().join("tmp");
        fs::create_dir(&scratch)?;
        let mut launcher = Command::new(env::current_exe()?);
        launcher.args(["--as", "launcher", &ranks.to_string()]).args(role);
        launcher.env(FOLDER, folder.path()).env("TMPDIR", &scratch);
        launcher.current_dir(&scratch).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut job = Self { ledger, launcher: launcher.spawn()?, ranks, patience, folder };
        conduct(&mut job).map_err(|failure| format!("{failure}\n{}", job.describe()).into())
    }

    pub fn rows(&self) -> &[Row] {
        &self.ledger.rows[..self.ranks]
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Lets `span` pass, unless a rank raises the alarm.
    pub fn watch(&self, span: Duration) -> Outcome {
        match within(span, || self.ledger.alarm.get().is_some()) {
            true => Err("a check has failed".into()),
            false => Ok(()),
        }
    }

    /// Waits until each of `ranks` is `ready`, which is to say that it has done `what`. One that takes steps is not hung.
    pub fn await_ranks(&self, ranks: &[usize], what: &str, ready: impl Fn(&Row) -> bool) -> Outcome {
        for (rank, row) in ranks.iter().map(|&rank| (rank, &self.rows()[rank])) {
            while let step = row.step.get()
                && !ready(row)
            {
                let has_news = || self.ledger.alarm.get().is_some() || ready(row) || row.step.get() != step;
                within(self.patience, has_news)
                    .then_some(())
                    .ok_or(format!("a hang: rank {rank} has not {what}"))?;
                self.watch(Duration::ZERO)?;
            }
        }
        self.watch(Duration::ZERO)
    }

    pub fn await_stage(&self, ranks: &[usize], stage: Stage) -> Outcome {
        self.await_ranks(ranks, &format!("come to {stage:?}"), |row| row.stage() >= stage)
    }

    /// Gives a way to signal a rank that cannot hit a later process with its number.
    pub fn aim_at(&self, rank: usize) -> Outcome<impl Fn(Signal) -> io::Result<()> + use<>> {
        let pid = self.rows()[rank].pid.get().and_then(|pid| Pid::from_raw(pid as i32));
        let process = pidfd_open(pid.ok_or("the rank has not started")?, PidfdFlags::empty())?;
        Ok(move |signal| Ok(pidfd_send_signal(&process, signal)?))
    }

    /// Waits for the job's end, makes sure that nothing of it is left, and gives the status of each rank.
    pub fn finish(&mut self) -> Outcome<Vec<ExitStatus>> {
        let (launcher, alarm) = (&mut self.launcher, &self.ledger.alarm);
        within(self.patience, || alarm.get().is_some() || !matches!(launcher.try_wait(), Ok(None)));
        self.watch(Duration::ZERO)?;
        let status = self.launcher.try_wait()?.ok_or("a hang: the job has not ended")?;
        let (processes, files) = (self.processes(), fs::read_dir(self.folder().join("tmp"))?);
        let files: Vec<_> = files.flatten().map(|file| file.file_name()).collect();
        if !status.success() {
            return Err(format!("the launcher ended with {status}").into());
        } else if !processes.is_empty() || !files.is_empty() {
            return Err(
                format!("a leak: the job has left processes {processes:?} and files {files:?}").into()
            );
        }
        Ok(self.rows().iter().filter_map(status_of).collect())
    }

    fn processes(&self) -> Vec<u32> {
        let mark = format!("{FOLDER}={}", self.folder().display());
        let is_marked = |pid: &u32| {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
        };
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_marked).collect()
    }

    fn describe(&self) -> String {
        let line = |(rank, row): (usize, &Row)| {
            let [pid, step] = [&row.pid, &row.step].map(|entry| entry.get().unwrap_or(0));
            let status = status_of(row).map(|status| format!(", {status}")).unwrap_or_default();
            format!("rank {rank} (process {pid}): {:?}, step {step}{status}\n", row.stage())
        };
        let texts = ["log", COMPLAINT].map(|name| fs::read(self.folder().join(name)).unwrap_or_default());
        self.rows().iter().enumerate().map(line).collect::<String>()
            + &String::from_utf8_lossy(&texts.concat())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The keeper stops the ranks of a launcher that is killed.
        if matches!(self.launcher.try_wait(), Ok(None)) {
            let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
            within(self.patience, || self.processes().is_empty());
        }
    }
}

fn status_of(row: &Row) -> Option<ExitStatus> {
    row.status.get().map(|raw| ExitStatus::from_raw(raw as i32))
}

/// What the launcher's process does.
pub fn launch(ledger: &Ledger, ranks: usize, role: &[&str]) -> Outcome {
    // A program has no end of its own, so it must not outlive its conductor.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let job = streamwire::launch::Job::new(env::current_exe()?, ranks).args(["--as"]).args(role);
    for (row, status) in ledger.rows.iter().zip(job.keep_going(true).run()?.statuses) {
        row.status.set(status.into_raw() as u64);
    }
    Ok(())
}
