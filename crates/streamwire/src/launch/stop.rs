//! The timetable by which a job is stopped, from the stop notice to SIGKILL.

use std::time::{Duration, Instant};

use rustix::process::Signal;

/// How long MPS clients get to answer the stop notice.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long processes get to exit by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// The same for MPS clients, whose contexts can take seconds to close.
const MPS_GRACE: Duration = Duration::from_secs(5);
/// How long they get to act on a signal that they can catch.
const SIGNAL_GRACE: Duration = Duration::from_secs(3);
/// SIGKILL is repeated, to catch a process that was forked while the last one was on its way.
const KILL_INTERVAL: Duration = Duration::from_millis(100);
const KILL_ROUNDS: u32 = 100;

pub(super) struct Stop {
    draining: bool,
    next: Signal,
    deadline: Instant,
    kills: u32,
}

impl Stop {
    /// Begins when the notice is sent. With `drain`, the grace starts once it has been answered.
    pub(super) fn new(first: Signal, drain: bool, now: Instant) -> Self {
        Self {
            draining: drain,
            next: first,
            deadline: now + if drain { DRAIN_LIMIT } else { GRACE },
            kills: 0,
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The signal that is now due, if any. Call [`sent`](Self::sent) after sending it.
    pub(super) fn due(&mut self, drained: bool, now: Instant) -> Option<Signal> {
        if self.draining && (drained || self.deadline <= now) {
            self.draining = false;
            self.deadline = now + MPS_GRACE;
        }
        (self.deadline <= now).then_some(self.next)
    }

    pub(super) fn sent(&mut self, now: Instant) {
        self.kills += u32::from(self.next == Signal::KILL);
        (self.next, self.deadline) = match self.next {
            Signal::KILL => (Signal::KILL, now + KILL_INTERVAL),
            Signal::TERM => (Signal::KILL, now + SIGNAL_GRACE),
            _ => (Signal::TERM, now + SIGNAL_GRACE),
        };
    }

    /// Whether what is left cannot be killed, as when it belongs to another user.
    pub(super) fn is_exhausted(&self) -> bool {
        self.kills >= KILL_ROUNDS
    }
}

/// Waits up to `limit` for `done`, and says whether it came.
pub(super) fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !done() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}
