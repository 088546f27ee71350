//! A rank's side of its connection to the launcher.

use std::env;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::net::sockopt::socket_peercred;

use super::context;
use super::wire::{self, Reply, Request};
use crate::comm::assemble::MAX_JOB_RANKS;
use crate::interrupt;

/// The launcher times a join, since only it knows who is missing. A rank waits this much longer in
/// case the launcher is stuck.
const LAUNCHER_SLACK: Duration = Duration::from_secs(10);
const LAUNCHER_DIED: &str = "the launcher died";

type Connection = BufReader<UnixStream>;

/// This process's place in a job that `streamwire run` started.
#[derive(Debug)]
pub struct Member {
    rank: usize,
    size: usize,
    directory: PathBuf,
    connection: Option<Connection>,
    launcher_pid: Option<u32>,
}

impl Member {
    /// Reads the launcher's variables. Gives `None` if none is set, and an error that names the
    /// variable if one is missing or malformed.
    pub fn from_env() -> io::Result<Option<Member>> {
        if [wire::RANK, wire::SIZE, wire::JOB_DIR].iter().all(|name| env::var_os(name).is_none()) {
            return Ok(None);
        }
        let size = number(wire::SIZE, 1..MAX_JOB_RANKS + 1)?;
        Ok(Some(Member {
            rank: number(wire::RANK, 0..size)?,
            size,
            directory: variable(wire::JOB_DIR)?.into(),
            connection: None,
            launcher_pid: None,
        }))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The job's private directory, in which a socket name of 24 bytes fits. The names `launcher`
    /// and `mps` are taken.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The launcher's keeper process, which is an ancestor of all ranks and of nothing outside the
    /// job. Known after [`allgather`](Self::allgather).
    pub(crate) fn launcher_pid(&self) -> Option<u32> {
        self.launcher_pid
    }

    /// Gives every rank's card, in rank order. A card is one line of up to 64 KiB.
    ///
    /// The n-th join of each rank forms round n. A join that fails is withdrawn and can be retried.
    ///
    /// # Errors
    ///
    /// - `ConnectionAborted`: a rank exited without joining, the job is being stopped, or the
    ///   launcher died.
    /// - `TimedOut`: the message lists the ranks that are missing.
    /// - `InvalidInput`: the card is malformed, two processes have one rank number, or the launcher
    ///   is of another version.
    pub fn allgather(&mut self, card: &str, timeout: Duration) -> io::Result<Vec<String>> {
        if card.len() > wire::MAX_CARD || card.contains('\n') {
            return Err(invalid(format!("a card must be one line of at most {} bytes", wire::MAX_CARD)));
        }
        let mut connection = self.take_connection()?;
        let limit = Some(timeout.saturating_add(LAUNCHER_SLACK));
        connection.get_ref().set_read_timeout(limit)?;
        connection.get_ref().set_write_timeout(limit)?;
        wire::send_all(connection.get_ref(), Request::Join { timeout, card }.encode().as_bytes())
            .map_err(lost)?;
        if interrupt::before_reading(connection.get_ref().as_fd(), Instant::now().checked_add(timeout)) {
            return Err(io::Error::new(ErrorKind::TimedOut, "the other ranks did not join in time"));
        }
        let cards = (0..self.size).map(|_| read_card(&mut connection)).collect::<io::Result<_>>()?;
        self.connection = Some(connection);
        Ok(cards)
    }

    /// What all ranks know, if the job has several nodes. Otherwise its allgather is private.
    pub(crate) fn secret(&mut self, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        let mut connection = self.take_connection()?;
        connection.get_ref().set_read_timeout(Some(timeout.saturating_add(LAUNCHER_SLACK)))?;
        wire::send_all(connection.get_ref(), Request::Secret.encode().as_bytes()).map_err(lost)?;
        let secret = read_card(&mut connection)?;
        self.connection = Some(connection);
        Ok(Some(secret.into_bytes()).filter(|secret| !secret.is_empty()))
    }

    /// Starts a thread that sleeps until the launcher sends its stop notice, or dies. The thread
    /// then calls `stop` with the reason, and answers "drained" when that returns.
    pub(crate) fn watch(mut self, stop: impl FnOnce(&str) + Send + 'static) -> io::Result<Watch> {
        let mut connection = self.take_connection()?;
        connection.get_ref().set_read_timeout(None)?;
        let stream = connection.get_ref().try_clone()?;
        let dropped = Arc::new(AtomicBool::new(false));
        let thread = thread::Builder::new().name("sw-watch".into()).spawn({
            let dropped = Arc::clone(&dropped);
            move || {
                let reason = await_stop(&mut connection);
                if !dropped.load(Ordering::Acquire) {
                    stop(&reason);
                    // A dead launcher needs no answer.
                    let _ = wire::send_all(connection.get_ref(), Request::Drained.encode().as_bytes());
                }
            }
        })?;
        Ok(Watch { stream, dropped, thread: Some(thread) })
    }

    fn take_connection(&mut self) -> io::Result<Connection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let path = self.directory.join(wire::SOCKET);
        let stream = UnixStream::connect(&path).map_err(|error| {
            context(
                error,
                format_args!("cannot reach the launcher at {} (from {})", path.display(), wire::JOB_DIR),
            )
        })?;
        let hello = Request::Hello { version: wire::VERSION, rank: self.rank };
        wire::send_all(&stream, hello.encode().as_bytes()).map_err(lost)?;
        // The launcher has no pid if this rank is in a pid namespace of its own.
        self.launcher_pid = socket_peercred(&stream).ok().map(|peer| peer.pid.as_raw_pid().cast_unsigned());
        Ok(BufReader::new(stream))
    }
}

/// Keeps the thread of [`Member::watch`] alive.
///
/// Dropping it ends the thread and the connection, and waits for a `stop` call that is under way.
#[derive(Debug)]
#[must_use = "dropping the guard ends the watch"]
pub(crate) struct Watch {
    stream: UnixStream,
    dropped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.dropped.store(true, Ordering::Release);
        // The launcher takes a closed connection as drained, so the writing half outlives `stop`.
        let _ = self.stream.shutdown(Shutdown::Read);
        // `stop` itself may drop the last owner of this guard.
        if let Some(thread) =
            self.thread.take().filter(|watcher| watcher.thread().id() != thread::current().id())
        {
            let _ = thread.join();
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }
}

fn read_line(connection: &mut Connection) -> io::Result<String> {
    let mut line = String::new();
    connection.take(wire::MAX_LINE as u64).read_line(&mut line)?;
    match line.pop() {
        Some('\n') => Ok(line),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

fn read_card(connection: &mut Connection) -> io::Result<String> {
    let line = read_line(connection).map_err(lost)?;
    let (kind, message) = match Reply::parse(&line) {
        Some(Reply::Card(card)) => return Ok(card.into()),
        Some(Reply::TimedOut(why)) => (ErrorKind::TimedOut, why.into()),
        Some(Reply::Aborted(why)) => (ErrorKind::ConnectionAborted, why.into()),
        Some(Reply::Refused(why)) => (ErrorKind::InvalidInput, why.into()),
        Some(Reply::Stop(why)) => (ErrorKind::ConnectionAborted, format!("the job is being stopped: {why}")),
        None => (ErrorKind::InvalidData, "the launcher's answer is malformed".into()),
    };
    Err(io::Error::new(kind, message))
}

fn await_stop(connection: &mut Connection) -> String {
    while let Ok(line) = read_line(connection) {
        if let Some(Reply::Stop(reason)) = Reply::parse(&line) {
            return reason.into();
        }
    }
    LAUNCHER_DIED.into()
}

fn lost(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "the launcher does not answer"),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            io::Error::new(ErrorKind::ConnectionAborted, LAUNCHER_DIED)
        }
        _ => context(error, "cannot talk to the launcher"),
    }
}

fn variable(name: &str) -> io::Result<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty()).ok_or_else(|| {
        invalid(format!("{name} has no value, though other variables of `streamwire run` are set"))
    })
}

fn number(name: &str, range: Range<usize>) -> io::Result<usize> {
    let value = variable(name)?;
    value.to_str().and_then(|text| text.parse().ok()).filter(|number| range.contains(number)).ok_or_else(
        || invalid(format!("{name} must be from {} to {}, not {value:?}", range.start, range.end - 1)),
    )
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}
