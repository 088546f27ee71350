//! Forks the keeper, and waits for its report.
//!
//! The keeper is a separate process so that it outlives a launcher that is killed, and so that it
//! can adopt orphans, block signals and raise limits without touching the calling program. It is
//! forked without an exec because that program, a Python interpreter say, has no entry point for it.
//!
//! Another thread of the launcher may hold a lock at the fork. So the keeper starts no thread, does
//! not use `std::io::stdout` or `stderr`, and takes no lock but the allocator's, which the C library
//! makes safe across a fork, and the environment's, for reading.

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use super::mps::Mps;
use super::processes::{self, Scope};
use super::recording::Recording;
use super::roster::Roster;
use super::signals::{self, Blocked, Forwarding};
use super::stop::{DRAIN_LIMIT, wait_until};
use super::supervisor::{Launcher, Supervisor};
use super::{Job, Outcome, context, directory, wire};
use crate::interrupt;
use crate::link::tenancy::Tenancy;

/// The kinds of error that a report preserves. Others become the first.
const KINDS: [ErrorKind; 6] = [
    ErrorKind::Other,
    ErrorKind::NotFound,
    ErrorKind::PermissionDenied,
    ErrorKind::InvalidInput,
    ErrorKind::Unsupported,
    ErrorKind::StorageFull,
];

/// A line of JSON from the keeper to the launcher.
#[derive(Serialize, Deserialize)]
enum Report {
    Directory(OsString),
    Ended { statuses: Vec<i32>, first_failure: Option<(usize, i32)>, timed_out: bool, exit_code: u8 },
    Error { kind: usize, message: String },
}

impl Report {
    fn of(result: io::Result<Outcome>) -> Self {
        match result {
            Ok(Outcome { statuses, first_failure, timed_out, exit_code }) => Self::Ended {
                statuses: statuses.into_iter().map(ExitStatus::into_raw).collect(),
                first_failure: first_failure.map(|(rank, status)| (rank, status.into_raw())),
                timed_out,
                exit_code,
            },
            Err(error) => Self::Error {
                kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0),
                message: error.to_string(),
            },
        }
    }

    fn send(&self, socket: &UnixStream) {
        // The keeper has its work to finish whether or not the launcher is there to hear of it.
        if let Ok(line) = serde_json::to_string(self) {
            let _ = wire::send_all(socket, (line + "\n").as_bytes());
        }
    }
}

pub(super) fn run(job: &Job, roster: Roster) -> io::Result<Outcome> {
    let (socket, keeper_socket) = UnixStream::pair()?;
    let _forwarding = job.forward_signals.then(|| Forwarding::start(socket.as_fd())).transpose()?;
    let node = roster.node;
    let keeper = fork(job, roster, keeper_socket)?;

    let (mut directory, mut _tenancy) = (None, None);
    let (mut reports, mut stopping) = (BufReader::new(&socket), false);
    let result = loop {
        if !stopping && reports.buffer().is_empty() && interrupt::before_reading(socket.as_fd(), None) {
            stopping = true;
            // A keeper that is gone shows at the read.
            let _ = wire::send_all(&socket, &[Launcher::STOP]);
        }
        match (&mut reports).lines().next().and_then(|line| serde_json::from_str(&line.ok()?).ok()) {
            Some(Report::Directory(path)) => {
                _tenancy = Tenancy::enter(path.clone().into()).ok();
                directory = Some(PathBuf::from(path));
            }
            Some(Report::Ended { statuses, first_failure, timed_out, exit_code }) => {
                let statuses: Vec<_> = statuses.into_iter().map(ExitStatus::from_raw).collect();
                let first_failure = first_failure.map(|(rank, status)| (rank, ExitStatus::from_raw(status)));
                break Ok(Outcome { statuses, first_failure, timed_out, exit_code });
            }
            Some(Report::Error { kind, message }) => break Err(io::Error::new(KINDS[kind], message)),
            None => {
                let mut lines = vec!["the job's keeper process died, so the job was killed".to_owned()];
                if let Some(directory) = &directory {
                    kill_orphans(keeper, job, directory);
                    let finish =
                        |recording: Recording| recording.finish(false, |line| lines.push(line.into()));
                    let traced = Recording::of(job, node, false, directory).map(finish);
                    lines.extend(traced.and_then(Result::err).map(|error| error.to_string()));
                    let _ = fs::remove_dir_all(directory);
                }
                break Err(io::Error::other(lines.join("; ")));
            }
        }
    };
    // This fails if the calling program ignores SIGCHLD or reaps every child itself.
    let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(keeper), WaitOptions::empty()));
    result
}

fn fork(job: &Job, mut roster: Roster, socket: UnixStream) -> io::Result<Pid> {
    let links = roster.bequeath();
    let launcher = process::getpid();
    // The keeper never unblocks them: it takes orders from the launcher alone.
    let _blocked = Blocked::all();
    // SAFETY: The child keeps to the rules at the top of this file, and leaves by `_exit` without
    // returning or unwinding into the caller.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(context(io::Error::last_os_error(), "cannot fork the job's keeper process"));
    }
    Pid::from_raw(pid).ok_or_else(|| {
        let kept = catch_unwind(AssertUnwindSafe(|| keep(job, roster, links, launcher, socket)));
        // SAFETY: `_exit` runs none of the calling program's exit handlers.
        unsafe { libc::_exit(i32::from(!matches!(kept, Ok(Ok(()))))) }
    })
}

/// The keeper's whole life.
fn keep(
    job: &Job,
    roster: Roster,
    mut kept: Vec<RawFd>,
    launcher: Pid,
    inherited: UnixStream,
) -> io::Result<()> {
    // A clone is never descriptor 0, 1 or 2, as the original is if the launcher has closed those.
    let socket = inherited.try_clone()?;
    drop(inherited);
    kept.push(socket.as_raw_fd());
    let result = detach(&kept).and_then(|()| directory::create()).and_then(|directory| {
        // The user's next job removes the directory if both the keeper and the launcher are killed.
        let _tenancy = Tenancy::found(directory.path().into());
        Report::Directory(directory.path().into()).send(&socket);
        Supervisor::run(job, roster, directory, Launcher { pid: launcher, socket: &socket })
    });
    Report::of(result).send(&socket);
    Ok(())
}

fn detach(kept: &[RawFd]) -> io::Result<()> {
    // In a new session the terminal's signals reach the job only through the launcher, and so only
    // once. Rank 0 can still read that terminal, since job control no longer applies to it.
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    // Under the launcher's name, killing by name would take out both at once.
    rustix::thread::set_name(c"sw-keeper")?;
    signals::reset_handlers();

    // Close what an exec would. The rest, such as a shell's `<(...)`, is for the ranks to inherit.
    let entries =
        fs::read_dir("/proc/self/fd").map_err(|error| context(error, "cannot read /proc/self/fd"))?;
    let open: Vec<RawFd> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| !kept.contains(fd)) {
        // SAFETY: Their owners belong to the calling program, which never runs again in this process.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::close(fd);
            }
        }
    }
    loop {
        let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(());
        }
        let _standard_stream = null.into_raw_fd();
    }
}

/// Ends the processes of a keeper that was killed.
fn kill_orphans(keeper: Pid, job: &Job, directory: &Path) {
    let orphans = |scope| processes::orphans(keeper, directory, scope);
    let kill = |scope| {
        wait_until(DRAIN_LIMIT, || {
            let orphans = orphans(scope);
            processes::signal_all(&orphans, Signal::KILL);
            orphans.is_empty()
        })
    };
    if let Some(mps) = Mps::of(job, directory) {
        // The ranks have lost their connections, which tells them to drain.
        wait_until(DRAIN_LIMIT, || orphans(Scope::WithoutMps).is_empty());
        let _ = mps.terminate_clients();
        kill(Scope::WithoutMps);
        let _ = mps.quit();
    }
    kill(Scope::Everything);
}
