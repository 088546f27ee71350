//! The keeper's loop, which runs one node of a job from its first rank to its last byte of output.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use rustix::process::{Pid, Signal, getppid};
use tempfile::TempDir;

use super::blame::SAME_INSTANT;
use super::head::{Order, Report};
use super::mps::Mps;
use super::nodes::Nodes;
use super::output::Output;
use super::poller::{Poller, Ready};
use super::processes::{self, Scope};
use super::ranks::{self, Ranks};
use super::recording::Recording;
use super::rendezvous::Rendezvous;
use super::roster::Roster;
use super::stop::{Stop, wait_until};
use super::{Job, Outcome, context, signals};

/// As from timeout(1).
const TIMED_OUT: u8 = 124;
const LAUNCHER_FAILED: u8 = 125;
/// How long a job that was told to end waits for its remaining output to be read.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
/// How long the MPS daemon gets to exit after `quit`.
const QUIT_LIMIT: Duration = Duration::from_secs(3);

/// The keeper's link to the process that forked it.
pub(super) struct Launcher<'a> {
    pub(super) pid: Pid,
    /// Each byte from it is a signal to forward.
    pub(super) socket: &'a UnixStream,
}

impl Launcher<'_> {
    /// The byte that asks for a stop. Any other is the number of a signal to pass on.
    pub const STOP: u8 = 0;
}

pub(super) struct Supervisor<'a> {
    job: &'a Job,
    /// `None` once it has died.
    launcher: Option<Launcher<'a>>,
    child_events: OwnedFd,
    ranks: Ranks,
    output: Output,
    rendezvous: Rendezvous,
    mps: Option<Mps<'a>>,
    meets_mps: bool,
    recording: Option<Recording>,
    node: usize,
    nodes: Nodes,
    next_exit_scan: Instant,
    deadline: Option<Instant>,
    stop: Option<Stop>,
    /// Whether every process of the job on this node is gone, the MPS daemon aside.
    over: bool,
    /// Whether node 0 has been told so.
    is_done: bool,
    /// Whether this node has stopped for a reason of its own.
    has_quit: bool,
    /// Whether other nodes were still in the job then.
    left_others: bool,
    /// Whether another node has, or is lost.
    has_dropout: bool,
    /// The first failure that was seen here, which stands if node 0 is lost before its verdict.
    own_failure: Option<(usize, ExitStatus)>,
    first_failure: Option<(usize, ExitStatus)>,
    timed_out: bool,
    /// The first signal that told the job to end. A closed stdout counts as SIGPIPE.
    interruption: Option<Signal>,
    error: Option<io::Error>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn run(
        job: &'a Job,
        roster: Roster,
        directory: TempDir,
        launcher: Launcher<'a>,
    ) -> io::Result<Outcome> {
        let now = Instant::now();
        let (share, secret) = (roster.share.clone(), roster.secret.clone().unwrap_or_default());
        let mut this = Self {
            job,
            launcher: Some(launcher),
            child_events: signals::child_events()?,
            ranks: Ranks::default(),
            output: Output::open()?,
            rendezvous: Rendezvous::bind(directory.path(), share.ranks.clone(), secret)?,
            mps: Mps::of(job, directory.path()),
            meets_mps: job.meets_mps(),
            recording: Recording::of(job, roster.node, share.is_traced, directory.path()),
            node: roster.node,
            nodes: Nodes::new(roster, now),
            next_exit_scan: now,
            deadline: job.timeout.and_then(|limit| now.checked_add(limit)),
            stop: None,
            over: false,
            is_done: false,
            has_quit: false,
            left_others: false,
            has_dropout: false,
            own_failure: None,
            first_failure: None,
            timed_out: false,
            interruption: None,
            error: None,
        };
        if let Some(Err(error)) = this.mps.as_ref().map(Mps::start) {
            this.nodes.report(Report::Stopping(error.to_string()), now);
            this.kill_the_rest();
            return Err(error);
        }
        let (mps, recording) = (this.mps.as_ref(), this.recording.as_ref());
        if let Err(error) = this.ranks.start(job, &share, directory.path(), mps, recording, &mut this.output)
        {
            this.abort(error);
        }
        this.check_if_over();
        let supervised = this.supervise();

        // Clean up before the last output, which may wait on its reader for ever.
        this.quit_mps();
        this.kill_the_rest();
        this.write_trace();
        if let Err(error) = directory.close() {
            this.output.say(&format!("cannot remove the job directory: {error}"));
        }
        supervised?;
        if let Some((rank, status)) =
            this.own_failure.filter(|_| this.first_failure.is_none() && this.has_dropout)
        {
            this.output
                .say(&format!("rank {rank} failed first on this node: it {}", ranks::describe(status)));
            this.first_failure = this.own_failure;
        }
        let flushed = this.flush()?;
        this.outcome(flushed)
    }

    fn supervise(&mut self) -> io::Result<()> {
        loop {
            self.sign_off(Instant::now());
            self.obey(Instant::now());
            let may_leave = self.has_quit
                && self.job.keep_going
                && !self.recording.as_ref().is_some_and(Recording::is_owed);
            // The other nodes' ranks may yet fail, so the job is waited for, unless it goes on without this node.
            if self.over && (self.nodes.is_finished() || may_leave) {
                return Ok(());
            }
            let mut poller = Poller::default();
            self.register_io(&mut poller);
            self.rendezvous.register(&mut poller);
            self.nodes.register(&mut poller);
            poller.wake_at(self.stop.as_ref().filter(|_| !self.over).map(Stop::deadline));
            let ready = poller.wait()?;

            let now = Instant::now();
            self.nodes.serve(&ready, now);
            self.serve_ranks(&ready, now);
            // Before a rank's exit can fail a round that is complete.
            self.obey(now);
            self.handle_io(&ready, now);
            let children_ended = ready.has(&self.child_events);
            if children_ended {
                self.reap(now);
                self.obey(now);
            }
            if !self.over && (self.advance_stop(now) || children_ended) {
                self.check_if_over();
            }
        }
    }

    /// Once this node's processes are gone, sends node 0 their records, and then says that it is done.
    fn sign_off(&mut self, now: Instant) {
        while self.over && !self.is_done && self.nodes.has_room() {
            let piece = self.recording.as_mut().and_then(Recording::next_piece);
            self.is_done = piece.is_none();
            self.nodes.report(piece.unwrap_or(Report::Done), now);
        }
    }

    /// The job's own failure counts for more than a trace that cannot be written.
    fn write_trace(&mut self) {
        let Some(recording) = self.recording.take() else { return };
        let Err(error) = recording.finish(self.ranks.any_started(), |line| self.output.say(line)) else {
            return;
        };
        if self.error.is_none() && self.own_failure.is_none() && self.exit_code(true) == 0 {
            self.error = Some(error);
        } else {
            self.output.say(&error.to_string());
        }
    }

    fn obey(&mut self, now: Instant) {
        while let Some(order) = self.nodes.next_order(now) {
            match order {
                Order::Lines(lines) => self.rendezvous.add_lines(&lines),
                Order::Answer(tickets) => self.rendezvous.answer(tickets),
                Order::Failure(reason) => {
                    self.scan_for_exits(now);
                    self.stop_unless_kept_going(&reason);
                }
                Order::Verdict(rank, status) => self.blame(rank, ExitStatus::from_raw(status)),
                Order::Dropout(node, reason) if node != self.node => {
                    if !std::mem::replace(&mut self.has_dropout, true) || self.job.keep_going {
                        self.output.say(&reason);
                    }
                    if self.nodes.is_finished() {
                        self.rendezvous.fail_from_now_on(&reason);
                    }
                    self.stop_unless_kept_going(&reason);
                }
                Order::Records { node, file, text } => {
                    self.recording.iter_mut().for_each(|recording| recording.add(node, file, &text))
                }
                Order::Noted => self.recording.iter_mut().for_each(Recording::note_receipt),
                Order::Dropout(..) | Order::End => {}
            }
        }
    }

    fn blame(&mut self, rank: usize, status: ExitStatus) {
        self.first_failure = Some((rank, status));
        self.output.say(&format!("rank {rank} failed first: it {}", ranks::describe(status)));
    }

    /// Writes the remaining output, and says whether all of it went.
    fn flush(&mut self) -> io::Result<bool> {
        self.output.finish();
        let mut give_up = None;
        while !self.output.is_finished() {
            let signalled = self.interruption.is_some_and(|signal| signal != Signal::PIPE);
            if signalled || self.timed_out || self.launcher.is_none() {
                give_up.get_or_insert(Instant::now() + FLUSH_LIMIT);
            }
            if give_up.is_some_and(|time| time <= Instant::now()) {
                return Ok(false);
            }
            let mut poller = Poller::default();
            self.register_io(&mut poller);
            poller.wake_at(give_up);
            let ready = poller.wait()?;
            self.handle_io(&ready, Instant::now());
        }
        Ok(true)
    }

    fn register_io<'p>(&'p self, poller: &mut Poller<'p>) {
        poller.add(self.child_events.as_fd(), PollFlags::IN);
        if let Some(launcher) = &self.launcher {
            poller.add(launcher.socket.as_fd(), PollFlags::IN);
        }
        poller.wake_at(self.deadline);
        self.output.register(poller, Instant::now());
    }

    fn handle_io(&mut self, ready: &Ready, now: Instant) {
        match self.output.pump(ready, now) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.interruption.get_or_insert(Signal::PIPE);
                self.quit("the launcher's stdout was closed", Signal::TERM);
            }
            Err(error) => self.abort(context(error, "cannot write to stdout")),
        }
        if ready.has(&self.child_events) {
            let _ = rustix::io::read(&self.child_events, &mut [0; 2 * size_of::<libc::signalfd_siginfo>()]);
        }
        if self
            .launcher
            .as_ref()
            .is_some_and(|launcher| ready.has(launcher.socket) || ready.has(&self.child_events))
        {
            self.hear_launcher();
        }
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() && (self.stop.is_none() || self.over)
        {
            let reason =
                format!("the job ran past its timeout of {:?}", self.job.timeout.unwrap_or_default());
            self.timed_out = true;
            self.output.say(&reason);
            self.quit(&reason, Signal::TERM);
        }
    }

    fn hear_launcher(&mut self) {
        let Some(launcher) = &self.launcher else { return };
        let mut bytes = [0; 64];
        // A fork of the launcher can keep the socket open, so its end is not the only sign of death.
        match (recv(launcher.socket, &mut bytes, RecvFlags::DONTWAIT), getppid() == Some(launcher.pid)) {
            (Ok((count @ 1.., _)), true) => {
                if bytes[..count].contains(&Launcher::STOP) {
                    self.interruption.get_or_insert(Signal::INT);
                    self.quit("the launcher was interrupted", Signal::TERM);
                }
                for signal in bytes[..count].iter().filter_map(|&byte| Signal::from_named_raw(byte.into())) {
                    self.forward(signal);
                }
            }
            (Err(Errno::AGAIN), true) => {}
            _ => {
                self.launcher = None;
                self.quit("the launcher died", Signal::TERM);
                // It may have been suspended when it was killed.
                self.ranks.signal(Signal::CONT);
            }
        }
    }

    fn forward(&mut self, signal: Signal) {
        let terminating = match signal {
            // The kernel may discard a SIGTSTP in a session that has no terminal.
            Signal::TSTP => return self.ranks.signal(Signal::STOP),
            Signal::CONT => false,
            Signal::USR1 | Signal::USR2 => {
                self.ranks.running().any(|(_, pid)| !processes::handles(pid, signal))
            }
            _ => true,
        };
        if terminating {
            self.interruption.get_or_insert(signal);
        }
        // With no rank left to pass it to, it is meant for those of the other nodes.
        let is_left_over = self.over && !matches!(signal, Signal::CONT | Signal::USR1 | Signal::USR2);
        if terminating && (self.mps.is_some() || is_left_over) {
            self.quit(&format!("the launcher received {}", signals::name(signal.as_raw())), signal);
        } else {
            self.ranks.signal(signal);
        }
    }

    fn serve_ranks(&mut self, ready: &Ready, now: Instant) {
        let mut hung_up = false;
        for report in self.rendezvous.serve(ready, now) {
            hung_up |= matches!(report, Report::HungUp(_));
            self.nodes.report(report, now);
        }
        // The hang-up may be a reaction to a crash whose own connection is yet to close.
        if hung_up && self.next_exit_scan <= now {
            self.scan_for_exits(now);
        }
    }

    fn scan_for_exits(&mut self, now: Instant) {
        for (rank, _) in self.ranks.running().filter(|&(_, pid)| processes::is_exiting(pid)) {
            self.nodes.report(Report::Exiting(rank), now);
        }
        self.next_exit_scan = Instant::now() + SAME_INSTANT;
    }

    fn reap(&mut self, now: Instant) {
        for (rank, status) in self.ranks.reap() {
            self.nodes.report(Report::Exited(rank, status.into_raw()), now);
            self.rendezvous.rank_exited(rank, &ranks::describe(status));
            if !status.success() && self.stop.is_none() {
                self.own_failure.get_or_insert((rank, status));
            }
        }
    }

    fn abort(&mut self, error: io::Error) {
        self.quit(&error.to_string(), Signal::TERM);
        self.error.get_or_insert(error);
    }

    /// Stops this node for a reason that the others do not know.
    fn quit(&mut self, reason: &str, first: Signal) {
        if !std::mem::replace(&mut self.has_quit, true) {
            self.left_others = self.nodes.has_company();
            self.nodes.report(Report::Stopping(reason.into()), Instant::now());
        }
        self.begin_stop(reason, first);
    }

    fn stop_unless_kept_going(&mut self, reason: &str) {
        if !self.job.keep_going {
            self.begin_stop(reason, Signal::TERM);
        }
    }

    fn begin_stop(&mut self, reason: &str, first: Signal) {
        if self.stop.is_none() {
            self.rendezvous.announce_stop(reason);
            self.stop = Some(Stop::new(first, self.meets_mps, Instant::now()));
        }
    }

    /// Sends the signal that is due, and says whether there was one.
    fn advance_stop(&mut self, now: Instant) -> bool {
        let Some(stop) = &mut self.stop else { return false };
        let Some(signal) = stop.due(self.rendezvous.drained(), now) else { return false };
        if let Some(Err(error)) = self.mps.as_ref().map(Mps::terminate_clients) {
            self.output.say(&format!("cannot terminate the MPS clients: {error}"));
        }
        let targets = processes::descendants(Scope::WithoutMps);
        processes::signal_all(&targets, signal);
        // A stopped process acts on nothing but SIGKILL.
        processes::signal_all(&targets, Signal::CONT);
        if signal == Signal::KILL {
            // A rank that bears the MPS daemon's name is not among the targets.
            self.ranks.signal(signal);
        }
        stop.sent(Instant::now());
        true
    }

    fn check_if_over(&mut self) {
        if self.ranks.running().next().is_none() {
            self.over = processes::descendants(Scope::WithoutMps).is_empty()
                || self.stop.as_ref().is_some_and(Stop::is_exhausted);
            self.begin_stop("every rank has exited", Signal::TERM);
        }
    }

    fn quit_mps(&mut self) {
        match self.mps.take().map(|mps| mps.quit()) {
            Some(Ok(())) => drop(wait_until(QUIT_LIMIT, || self.remaining().is_empty())),
            Some(Err(error)) => self.output.say(&error.to_string()),
            None => {}
        }
    }

    fn kill_the_rest(&mut self) {
        let gone = wait_until(QUIT_LIMIT, || {
            let remaining = self.remaining();
            processes::signal_all(&remaining, Signal::KILL);
            remaining.is_empty()
        });
        if !gone {
            let pids: Vec<_> = self.remaining().into_iter().map(Pid::as_raw_pid).collect();
            self.output.say(&format!("cannot kill the processes {pids:?}"));
        }
    }

    fn remaining(&mut self) -> Vec<Pid> {
        self.ranks.reap();
        processes::descendants(Scope::Everything)
    }

    fn outcome(self, flushed: bool) -> io::Result<Outcome> {
        if let Some(error) = self.error {
            return Err(error);
        }
        let (statuses, exit_code) = (self.ranks.statuses(), self.exit_code(flushed));
        Ok(Outcome { statuses, first_failure: self.first_failure, timed_out: self.timed_out, exit_code })
    }

    fn exit_code(&self, flushed: bool) -> u8 {
        let cut_short =
            !flushed || self.left_others || !self.ranks.statuses().iter().all(ExitStatus::success);
        match self.first_failure {
            Some((_, status)) => ranks::shell_code(status),
            None if self.timed_out => TIMED_OUT,
            None if self.has_dropout && self.interruption.is_none() => LAUNCHER_FAILED,
            None if cut_short => 128 + self.interruption.unwrap_or(Signal::TERM).as_raw() as u8,
            None => 0,
        }
    }
}
