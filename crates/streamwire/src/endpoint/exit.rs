//! Sees to it that what a rank has sent outlives a process that exits without closing.
//!
//! Other threads may be in calls, and the program's own exit handlers may yet make some, so the rank stays in the job
//! if it can. What is unfinished goes with the process.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::block::Cue;
use super::op::Op;
use super::progress::Guard;
use super::stall::Nudges;
use super::vigil::Subject;
use super::{ALL, Endpoint};
use crate::error::{Error, ErrorKind};
use crate::failure::Failure;
use crate::idle::poll_until;
use crate::interrupt::is_late;
use crate::link::frame::Frame;

/// The exiting thread may hold any lock, as in a signal handler. A delivery with no pulse for this long is taken to
/// need one of those.
const DEADLOCK: Duration = Duration::from_secs(1);
/// A receiver that leaves a message on this rank's GPU for so long may be waiting for something else from it.
const DISCRETION: Duration = Duration::from_millis(400);

/// When a delivery last found the locks free.
type Pulse = Mutex<Instant>;

/// After a failure, with `is_normal` false, only the traces are written.
pub(crate) fn deliver_at_exit(is_normal: bool) {
    let all = ALL.try_lock_for(DEADLOCK).map(|all| all.iter().filter_map(Weak::upgrade).collect::<Vec<_>>());
    // A forked child has the list, but none of the threads.
    let is_due = |endpoint: &Arc<Endpoint>| {
        endpoint.cards[endpoint.rank as usize].process.id == std::process::id()
            && (is_normal || endpoint.tracer.get().is_some())
    };
    // Side by side, since ranks need not have joined their jobs in one order, and on threads that have all their locals.
    let start = |endpoint: Arc<Endpoint>| {
        let pulse = Arc::new(Pulse::new(Instant::now()));
        let own = Arc::clone(&pulse);
        let deliver = move || {
            is_normal.then(|| endpoint.deliver(&own));
            endpoint.tracer.get().inspect(|tracer| tracer.flush());
        };
        Some((thread::Builder::new().name("sw-exit".into()).spawn(deliver).ok()?, pulse))
    };
    let threads: Vec<_> = all.into_iter().flatten().filter(is_due).filter_map(start).collect();
    for (thread, pulse) in threads {
        // Naps are counted, and not the time, in which the process may have been suspended.
        let (mut last, mut naps) = (*pulse.lock(), 0);
        poll_until(|| {
            let now = *pulse.lock();
            naps = if std::mem::replace(&mut last, now) == now {
                naps + u32::from(now.elapsed() > DEADLOCK)
            } else {
                0
            };
            thread.is_finished() || naps > 100
        });
    }
}

impl Op {
    /// Whether it is a send that its program may take for done, and that only this rank's CPU has yet to pass on.
    fn is_on_its_way(&self) -> bool {
        let is_past = self.ordered.as_ref().is_some_and(|start| start.lane.now() > start.value);
        let is_left_to_cpu =
            self.transfer.as_ref().is_some_and(|transfer| transfer.has_cpu_steps() && !transfer.direct);
        self.what.sends
            && self.is_live()
            && is_left_to_cpu
            && (is_past || !self.has_waiter && self.is_reached())
    }
}

impl Endpoint {
    fn deliver(&self, pulse: &Pulse) {
        let mut state = self.state.lock();
        if state.closing {
            return;
        }
        state.is_exiting = true;
        drop(state);
        let (began, mut nudges) = (Instant::now(), Nudges::after_a_moment());
        let deadline = self.config.timeout.and_then(|timeout| began.checked_add(timeout));
        let is_delivered = self.linger(pulse, deadline, |state| {
            state.reclaim_all(self);
            let is_staged = state.staged_on_device().next().is_some();
            if is_staged && began.elapsed() > DISCRETION && !std::mem::replace(&mut state.closing, true) {
                state.refusal = Some(Error::new(ErrorKind::Closed, "the process is exiting"));
                state.announce_closing(self);
            }
            nudges.send(state, |_| is_staged);
            !is_staged && !state.ops.iter().any(|(_, op)| op.is_on_its_way())
        });
        if !is_delivered {
            let late =
                Error::new(ErrorKind::Timeout, "exit: this rank's messages were not delivered in time");
            return self.state.lock().orphan(Failure::new(late));
        }

        let Some(patience) = self.network.as_ref().map(|network| network.patience()) else { return };
        let mut peers = self.state.lock().remote.clone();
        peers.iter().for_each(|peer| peer.tell(Frame::Confirm {}));
        self.linger(pulse, Instant::now().checked_add(patience), |state| {
            peers.retain(|peer| {
                !state.channel(peer.rank).fate.is_gone() && !state.channel(peer.rank).ledger.is_confirmed
            });
            peers.is_empty()
        });
        peers.iter().for_each(|peer| self.report_unconfirmed(peer.rank, patience));
    }

    /// Says whether `is_over` has come true in time.
    fn linger(
        &self,
        pulse: &Pulse,
        deadline: Option<Instant>,
        mut is_over: impl FnMut(&mut Guard<'_>) -> bool,
    ) -> bool {
        self.block_for(
            || vec![Subject::Leaving("exit")],
            Cue::Anything,
            deadline,
            |state| {
                if !self.network.as_ref().is_some_and(|network| network.is_taken()) {
                    *pulse.lock() = Instant::now();
                }
                is_over(state).then_some(true).or(is_late(deadline).then_some(false))
            },
        )
    }
}
