//! Sees to it that what a rank has sent outlives a process that exits without closing.
//!
//! Nothing is failed on purpose, since other threads may be in calls. What is unfinished goes with the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::op::Op;
use super::stall::Nudges;
use super::state::State;
use super::vigil::Subject;
use super::{ALL, Endpoint};
use crate::idle::poll_until;

/// The exiting thread may hold any lock, as in a signal handler. After this long it is taken to.
const DEADLOCK: Duration = Duration::from_secs(1);

/// After a failure, with `is_normal` false, only the traces are written.
pub(crate) fn deliver_at_exit(is_normal: bool) {
    let all = ALL.try_lock_for(DEADLOCK).map(|all| all.iter().filter_map(Weak::upgrade).collect::<Vec<_>>());
    // A forked child has the list, but none of the threads.
    let is_ours =
        |endpoint: &Arc<Endpoint>| endpoint.cards[endpoint.rank as usize].process.id == std::process::id();
    // Side by side, since ranks need not have joined their jobs in one order, and on threads that have all their locals.
    let start = |endpoint: Arc<Endpoint>| {
        let has_lock = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_lock);
        let thread =
            thread::Builder::new().name("sw-exit".into()).spawn(move || endpoint.deliver(is_normal, &flag));
        Some((thread.ok()?, has_lock))
    };
    let threads: Vec<_> = all.into_iter().flatten().filter(is_ours).filter_map(start).collect();
    let began = Instant::now();
    for (thread, has_lock) in threads {
        poll_until(|| {
            thread.is_finished() || !has_lock.load(Ordering::Relaxed) && began.elapsed() > DEADLOCK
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

impl State {
    fn has_sends_on_their_way(&self) -> bool {
        self.ops.iter().any(|(_, op)| op.is_on_its_way())
    }
}

impl Endpoint {
    fn deliver(&self, is_normal: bool, has_lock: &AtomicBool) {
        let is_open = !self.state.lock().closing;
        has_lock.store(true, Ordering::Relaxed);
        if is_normal && is_open {
            let deadline = self.config.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            self.await_delivery(deadline);
            if let Some(network) = &self.network {
                self.state.lock().is_exiting = true;
                network.leave(false, deadline);
                network.await_end();
            }
        }
        self.tracer.as_ref().inspect(|tracer| tracer.flush());
    }

    fn await_delivery(&self, deadline: Option<Instant>) {
        let mut nudges = Nudges::after_a_moment();
        self.block_for(
            || vec![Subject::Leaving("exit")],
            None,
            deadline,
            |state| {
                state.reclaim_all(self);
                let is_staged = state.staged_on_device().next().is_some();
                // Its receiver may be waiting for something else from this rank, or for this rank to receive.
                if is_staged && !std::mem::replace(&mut state.closing, true) {
                    state.announce_closing(self);
                }
                nudges.send(state, |_| is_staged);
                (!is_staged && !state.has_sends_on_their_way() || crate::interrupt::is_late(deadline))
                    .then_some(())
            },
        );
    }
}
