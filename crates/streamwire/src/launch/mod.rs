//! Starts the ranks of a job as processes on this host, and sees them to their end.
//!
//! ```no_run
//! use streamwire::launch::Job;
//!
//! let outcome = Job::new("./solver", 4).args(["--steps", "100"]).run()?;
//! if let Some((rank, status)) = outcome.first_failure {
//!     eprintln!("rank {rank} failed: {status}");
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The process that calls [`Job::run`] is the *launcher*. It forks a *keeper*, which is the parent
//! of every rank and does all the work. The launcher only passes signals on and waits, so a job is
//! ended in good order even when the launcher is killed.
//!
//! A job on [several nodes](Job::nodes) has a launcher and a keeper on each. Node 0's keeper is connected to the
//! others, and decides what concerns them all.

mod blame;
pub(crate) mod directory;
mod head;
mod keeper;
mod member;
mod mps;
mod nodes;
mod output;
mod poller;
mod processes;
mod ranks;
mod recording;
mod rendezvous;
mod roster;
mod rounds;
pub(crate) mod seating;
mod signals;
mod sink;
mod stop;
mod supervisor;
#[cfg(test)]
mod tests;
mod tether;
mod wire;

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

#[doc(hidden)]
pub use self::member::Member;
pub(crate) use self::member::Watch;
use self::roster::{Roster, Spread};
use self::seating::Seating;
use crate::bootstrap::launcher::Launcher;
use crate::trace::destination::Destination;

/// The most ranks that a job can have on one node.
pub const MAX_RANKS: usize = 1024;

/// Whether a launcher has started this process as a rank, so that [`init`](crate::init) would join a job.
///
/// # Errors
///
/// As from `init`, if the launcher is one that cannot be used, or its variables are malformed.
#[doc(hidden)]
pub fn is_rank() -> io::Result<bool> {
    let invalid = |error: crate::Error| io::Error::new(io::ErrorKind::InvalidInput, error.to_string());
    Ok(Member::from_env()?.is_some() || Launcher::find().map_err(invalid)? != Launcher::None)
}

/// A program to run as several ranks.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    program: OsString,
    ranks: usize,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    mps: bool,
    keep_going: bool,
    forward_signals: bool,
    timeout: Option<Duration>,
    spread: Option<Spread>,
    seating: Option<Seating>,
    trace: Option<PathBuf>,
}

impl Job {
    /// A job of `ranks` copies of `program`, which is looked up on `PATH` if it has no slash.
    pub fn new(program: impl Into<OsString>, ranks: usize) -> Self {
        Self {
            program: program.into(),
            ranks,
            args: Vec::new(),
            env: Vec::new(),
            mps: false,
            keep_going: false,
            forward_signals: false,
            timeout: None,
            spread: None,
            seating: None,
            trace: None,
        }
    }

    /// Adds arguments for every rank.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for every rank and for the MPS daemon, on top of those they inherit.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// The value that the ranks will see.
    fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.env.iter().rev().find(|(given, _)| given == name).map(|(_, value)| value.clone());
        given.or_else(|| std::env::var_os(name))
    }

    /// Makes this node number `node` of `nodes`, counted from 0. Ranks are numbered in the order of their nodes.
    ///
    /// Every node runs such a job, with any number of ranks. Node 0 listens at `rendezvous`, which is `HOST:PORT`, and
    /// the others connect to it. They prove `STREAMWIRE_SECRET` to each other, or else the contents of
    /// `~/.streamwire/secret`. No rank starts until all have come, which may take `STREAMWIRE_INIT_TIMEOUT`.
    pub fn nodes(mut self, nodes: usize, node: usize, rendezvous: impl Into<String>) -> Self {
        self.spread = Some(Spread { nodes, node, rendezvous: rendezvous.into() });
        self
    }

    /// Runs a private MPS daemon for the job, and drains the ranks before any signal ends them.
    pub fn mps(mut self, on: bool) -> Self {
        self.mps = on;
        self
    }

    /// Whether the ranks will be clients of an MPS daemon: the job's own, or one that is running already.
    fn meets_mps(&self) -> bool {
        let pipes = self.variable("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
        self.mps || std::path::Path::new(&pipes).join("control").exists()
    }

    /// Lets the other ranks run on when one fails, or a node drops out. All nodes must agree.
    pub fn keep_going(mut self, on: bool) -> Self {
        self.keep_going = on;
        self
    }

    /// Passes SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 and Ctrl-Z on to the ranks.
    ///
    /// This replaces the process's handlers until [`run`](Self::run) returns, so only one job at a
    /// time can use it. It is off by default.
    pub fn forward_signals(mut self, on: bool) -> Self {
        self.forward_signals = on;
        self
    }

    /// Stops the job once it has run this long, and sets [`Outcome::timed_out`].
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Has the ranks record their transfers, and writes [one timeline](crate::trace::merge) of them to `file`, however
    /// the job ends.
    ///
    /// Node 0's has the ranks of every node. Another node writes one only if node 0 has not taken its records, to
    /// `file` with the extension `node-I.json`.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.trace = Some(file.into());
        self
    }

    /// Runs the job, and returns when its processes and files are gone, on every node.
    ///
    /// The ranks' output goes to this process's descriptors 1 and 2, and rank 0 reads descriptor 0.
    ///
    /// # Errors
    ///
    /// A rank that fails is part of the [`Outcome`]. An error means that the job itself could not
    /// be run: the number of ranks is out of range, the nodes did not meet, the program or the MPS
    /// daemon did not start, or the output could not be written. So does a trace that cannot be written
    /// before the ranks start, or after they have all succeeded.
    pub fn run(mut self) -> io::Result<Outcome> {
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            let message = format!("the number of ranks must be from 1 to {MAX_RANKS}, not {}", self.ranks);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if let Some(file) = &mut self.trace {
            Destination::check(file)?;
            *file = std::path::absolute(&file)?;
        }
        keeper::run(&self, Roster::of(&self)?)
    }
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The status of each rank of this node, in rank order.
    pub statuses: Vec<ExitStatus>,
    /// The rank that failed first, on any node. Ranks that fail once the job is being stopped do not count.
    pub first_failure: Option<(usize, ExitStatus)>,
    /// Whether the job was stopped because it ran past [`Job::timeout`].
    pub timed_out: bool,
    exit_code: u8,
}

impl Outcome {
    /// The status that a command which ran this job should exit with.
    ///
    /// That is the first failure's status (128 + the signal, if it was killed). With no such
    /// failure it is 124 after a timeout, 128 + the signal if a signal or a closed stdout cut the
    /// job short, 125 if another node stopped or was lost, and otherwise 0.
    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }
}

/// Says what was being done when `error` happened, and keeps its kind.
fn context(error: impl Into<io::Error>, doing: impl Display) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{doing}: {error}"))
}
