//! The rank processes: starting, signalling and reaping them.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getppid, getrlimit, kill_process, kill_process_group,
    set_parent_process_death_signal, setrlimit, wait,
};

use super::mps::Mps;
use super::output::Output;
use super::recording::{self, Recording};
use super::roster::Share;
use super::tether::Tether;
use super::{Job, context, signals, wire};

const MAX_CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

#[derive(Default)]
pub(super) struct Ranks {
    /// The rank of the first.
    first: usize,
    pids: Vec<Pid>,
    statuses: Vec<Option<ExitStatus>>,
    tethers: Vec<Tether>,
}

impl Ranks {
    /// Starts every rank. After an error, those already started are still running.
    pub(super) fn start(
        &mut self,
        job: &Job,
        share: &Share,
        directory: &Path,
        mps: Option<&Mps>,
        recording: Option<&Recording>,
        output: &mut Output,
    ) -> io::Result<()> {
        self.first = share.ranks.start;
        let open_files = raise_open_files(job.ranks)?;
        recording.map(Recording::prepare).transpose()?;
        for (local_rank, rank) in share.ranks.clone().enumerate() {
            let mut command = Command::new(&job.program);
            command.args(&job.args);
            if std::env::var_os(MAX_CONNECTIONS).is_none() {
                // The clients of an MPS server share its hardware queues, and fail to start once none is left.
                let queues = if job.meets_mps() { (64 / job.ranks).clamp(2, 8) } else { 32 };
                command.env(MAX_CONNECTIONS, queues.to_string());
            }
            command.envs(job.env.iter().cloned());
            command.env(wire::RANK, rank.to_string()).env(wire::LOCAL_RANK, local_rank.to_string());
            command.env(wire::SIZE, share.size.to_string()).env(wire::LOCAL_SIZE, job.ranks.to_string());
            command.env(wire::JOB_DIR, directory);
            command.envs(recording.map(|recording| (recording::VARIABLE, &recording.folder)));
            if let Some(mps) = mps {
                mps.enrol(&mut command);
            }
            if let Some(seating) = &job.seating {
                seating.apply(local_rank, &mut command);
            }
            let (stdout, stderr) = output.pipes()?;
            command
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
                .stdout(stdout)
                .stderr(stderr);
            // An MPS client must drain before it dies. It learns of the keeper's death by its watch.
            isolate(&mut command, open_files, (!job.mps).then_some(Signal::KILL));
            if !job.mps {
                self.tethers.push(Tether::tie(&mut command)?);
            }
            let child = command.spawn().map_err(|error| {
                context(error, format_args!("cannot start {:?} as rank {rank}", job.program))
            })?;
            self.pids.push(Pid::from_child(&child));
            self.statuses.push(None);
        }
        Ok(())
    }

    /// Reaps every child that has ended, adopted ones too, and gives those that were ranks.
    pub(super) fn reap(&mut self) -> Vec<(usize, ExitStatus)> {
        let mut ended = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let rank = self.running().find(|&(_, running)| running == pid);
            if let Some((rank, _)) = rank {
                let status = ExitStatus::from_raw(status.as_raw());
                self.statuses[rank - self.first] = Some(status);
                ended.push((rank, status));
            }
        }
        ended
    }

    /// The ranks that are not yet reaped, and whose pids therefore cannot have been reused.
    pub(super) fn running(&self) -> impl Iterator<Item = (usize, Pid)> {
        (self.first..)
            .zip(self.pids.iter().copied())
            .filter(|&(rank, _)| self.statuses[rank - self.first].is_none())
    }

    pub(super) fn any_started(&self) -> bool {
        !self.pids.is_empty()
    }

    pub(super) fn statuses(&self) -> Vec<ExitStatus> {
        self.statuses.iter().flatten().copied().collect()
    }

    /// Signals each rank's process group, as a terminal would. The user signals go to the rank
    /// alone, since they would kill children that do not expect them.
    pub(super) fn signal(&self, signal: Signal) {
        for (_, pid) in self.running() {
            if matches!(signal, Signal::USR1 | Signal::USR2) || kill_process_group(pid, signal).is_err() {
                let _ = kill_process(pid, signal);
            }
        }
    }
}

/// Says how a rank ended, in words that follow "rank N".
pub(super) fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", signals::name(signal)),
        None => format!("exited with status {}", shell_code(status)),
    }
}

/// A status as a shell reports it.
pub(super) fn shell_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

/// Makes room for three pipes and a socket for each rank, and gives the limit that was in force.
fn raise_open_files(ranks: usize) -> io::Result<Rlimit> {
    let limit = getrlimit(Resource::Nofile);
    let needed = 4 * ranks as u64 + 32;
    if let Some(maximum) = limit.maximum.filter(|&maximum| maximum < needed) {
        let message =
            format!("{ranks} ranks need {needed} open files, but the limit (ulimit -Hn) is {maximum}");
        return Err(io::Error::other(message));
    }
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    Ok(limit)
}

/// Gives a rank its own process group, and undoes what is special about the keeper.
fn isolate(command: &mut Command, open_files: Rlimit, on_keeper_death: Option<Signal>) {
    let keeper = getpid();
    signals::unblock_in(command.process_group(0));
    // SAFETY: The closure only makes system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            setrlimit(Resource::Nofile, open_files)?;
            set_parent_process_death_signal(on_keeper_death)?;
            if getppid() == Some(keeper) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        })
    };
}
