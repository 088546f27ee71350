//! Passes over the endpoint's work, and the progress thread, which makes them while no thread of the program's does.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use streamwire_proto::bell::Urgency;
use streamwire_proto::ring::INLINE_LIMIT;
use streamwire_proto::schedule::Order;

use super::Endpoint;
use super::cpu::Job;
use super::op::OpId;
use super::state::State;
use crate::idle::{self, Idle};
use crate::link::frame::Frame;

/// How long a thread sleeps when only a bell can bring it news.
const TICK: Duration = Duration::from_millis(100);

pub(super) type Guard<'a> = MutexGuard<'a, State>;

impl State {
    /// Takes in mail and fails what has to fail. Says whether there was anything to do.
    pub fn tend(&mut self, endpoint: &Endpoint) -> bool {
        if std::mem::take(&mut self.has_untold) {
            let peers = (0..endpoint.size() as u32).filter_map(|rank| endpoint.peer(rank));
            peers.for_each(|peer| _ = self.tell_untold(endpoint, peer));
        }
        let (mail, chores) = (self.has_mail(endpoint), self.has_chores(endpoint));
        if !(mail || chores) {
            return false;
        }
        let Some(board) = endpoint.shared.control().board.try_lock(endpoint.rank) else {
            return chores && self.do_chores_locked_out(endpoint);
        };
        self.drain(endpoint, &board);
        if chores || !self.doomed.is_empty() {
            self.do_chores(endpoint, Some(&board));
        }
        true
    }

    /// Moves one operation along. A job is returned only if `long`.
    pub fn advance(&mut self, endpoint: &Endpoint, id: OpId, long: bool) -> (Option<Job>, bool) {
        let position = |state: &mut Self| {
            state.op(id).transfer.as_ref().map(|transfer| (transfer.next, transfer.pieces))
        };
        let before = position(self);
        if self.op(id).failed.is_some() {
            self.release(endpoint, id);
        }
        let job = self.run_cpu_steps(endpoint, id, long);
        let moved = position(self) != before;
        (job, self.try_conclude(endpoint, id) | moved)
    }

    fn advance_some(&mut self, endpoint: &Endpoint, long: bool) -> (Option<Job>, bool) {
        let (mut job, mut changed, mut chosen) = (None, false, std::mem::take(&mut self.spare_ids));
        self.agenda.choose(&mut chosen);
        for id in chosen.drain(..) {
            let Some(op) = self.ops.get(id as usize) else { continue };
            // A stream may have hundreds queued, and the time of a pass adds to each of their hops.
            if op.waker.is_none()
                && op.transfer.as_ref().is_some_and(|transfer| transfer.is_held_up(&endpoint.shared))
            {
                continue;
            }
            let (new, moved) = self.advance(endpoint, id, long && job.is_none());
            (job, changed) = (job.or(new), changed | moved);
            let Some(op) = self.ops.get_mut(id as usize) else { continue };
            if op.waker.is_some() && op.has_news(endpoint) {
                self.woken.extend(op.waker.take());
            }
            let has_steps =
                op.transfer.as_ref().is_some_and(|transfer| transfer.has_cpu_steps() || transfer.copying);
            if op.over || !(has_steps || op.failed.is_some() || op.waker.is_some()) {
                self.agenda.remove(id);
                self.remove_if_unused(id);
            }
        }
        self.spare_ids = chosen;
        changed |= job.is_some();
        self.agenda.note(changed);
        (job, changed)
    }

    /// Whether some operation would stand still if no thread made passes.
    fn needs_service(&self, endpoint: &Endpoint) -> bool {
        let unattended = |id: OpId| {
            let op = &self.ops[id as usize];
            // Only the request's own wait depends on a short message that is staged.
            let short = op.status.is_some_and(|status| status.nbytes as u64 <= endpoint.policy.eager_limit);
            let can_wait = short && !op.what.sends && op.form.order == Order::Host && op.has_waiter;
            op.waker.is_some()
                || !op.over && (op.failed.is_some() || !(op.form.is_attended() || op.is_early() || can_wait))
        };
        // Waking a thread for a message would take longer than the network does.
        let awaits_network = self.prompt_receives > 0 && endpoint.network.is_some();
        !self.doomed.is_empty()
            || self.chores
            || self.has_untold
            || !self.arrivals.is_empty()
            || awaits_network
            || self.agenda.is_long()
            || self.agenda.iter().any(unattended)
    }

    /// How long a thread may sleep before something that rings no bell needs a look.
    pub fn longest_sleep(&self, polls: bool, nap: Duration, deadline: Option<Instant>) -> Duration {
        let deadlines = [self.next_deadline, deadline].into_iter().flatten();
        let until = deadlines.min().map_or(TICK, |at| at.saturating_duration_since(Instant::now()));
        until.min(if polls { nap } else { TICK })
    }
}

impl Endpoint {
    /// One pass. It unlocks the state to poll the network, and if `long` for one copy. Says whether anything happened.
    pub(super) fn pass(&self, state: &mut Guard<'_>, long: bool) -> bool {
        let mut changed = state.tend(self) | state.land_flights(self);
        if !state.agenda.is_empty() {
            let (job, moved) = state.advance_some(self, long);
            changed |= moved;
            if let Some(job) = job {
                // SAFETY: the job's operation is marked as copying until the job is finished.
                let result = MutexGuard::unlocked(state, || unsafe { job.run() });
                state.finish_job(self, &job, result);
            }
        }
        // A pass that has done something may be the last of its wait, and a poll is a system call.
        if self.network.as_ref().is_some_and(|network| !changed || network.has_mail()) {
            changed |= MutexGuard::unlocked(state, || self.poll_network());
        }
        if changed {
            // A sleeper armed its bell before it last held the lock.
            idle::ring(&self.shared.control().callers, Urgency::Urgent);
        }
        if !state.woken.is_empty() {
            let woken = std::mem::take(&mut state.woken);
            MutexGuard::unlocked(state, || woken.into_iter().for_each(std::task::Waker::wake));
        }
        changed
    }

    /// Leaves what is under way to the progress thread, unless a waiting thread looks after it.
    pub(super) fn hand_over(&self, state: &State) {
        if state.pollers == 0 && state.needs_service(self) {
            self.wake_progress_thread();
        }
    }

    /// Like [`Self::hand_over`], after a call that has waited. With nothing left to look out for, peers are spared
    /// the system call that would wake the progress thread.
    pub(super) fn stand_down(&self, state: &State) {
        if state.needs_service(self) {
            self.hand_over(state);
        } else if state.prompt_receives == 0 {
            self.shared.control().progress.set_attentive(false);
        }
    }

    pub(super) fn wake_progress_thread(&self) {
        idle::ring(&self.shared.control().progress, Urgency::Urgent);
    }

    /// Notes a new deadline, which the progress thread must not sleep through.
    pub(super) fn watch_deadline(&self, state: &mut State, deadline: Instant, attended: bool) {
        if state.next_deadline.is_none_or(|next| deadline < next) {
            state.next_deadline = Some(deadline);
            if !attended && deadline < Instant::now() + TICK {
                self.wake_progress_thread();
            }
        }
    }

    /// The progress thread. It touches only host memory.
    pub(super) fn serve(&self) {
        let bell = &self.shared.control().progress;
        let (mut idle, mut armed, mut ticked) = (Idle::default(), None, Instant::now());
        let mut state = self.state.lock();
        while !state.stopped {
            // Waiting callers do the work, and would only be held up.
            if state.pollers == 0 && self.pass(&mut state, true) {
                idle.reset();
                MutexGuard::bump(&mut state);
                continue;
            }
            let polls = state.pollers == 0 && (state.needs_service(self) || state.has_mail(self));
            bell.set_attentive(polls || state.prompt_receives > 0);
            let nap =
                if polls { MutexGuard::unlocked(&mut state, || idle.pause(8, || false)) } else { Some(TICK) };
            let Some(nap) = nap else { continue };
            let Some(rings) = armed.take() else {
                armed = Some(bell.arm());
                state.agenda.widen();
                continue;
            };
            let limit = if state.pollers == 0 { state.longest_sleep(polls, nap, None) } else { TICK };
            if state.pollers == 0 {
                self.leave_network_alone();
            }
            MutexGuard::unlocked(&mut state, || idle::sleep(bell, rings, limit));
            bell.disarm();
            if !polls || bell.futex().load(Ordering::Relaxed) != rings {
                idle.reset();
            }
            if ticked.elapsed() >= TICK {
                ticked = Instant::now();
                self.give_up_memory(&mut state);
            }
        }
    }

    fn give_up_memory(&self, state: &mut State) {
        state.reclaim_all(self);
        state.spare_payloads.retain(|spare| spare.capacity() <= INLINE_LIMIT);
        state.stock.host.trim(self.config.staging_limit);
        state.stock.device.trim(self.config.staging_limit);
        for start in self.shared.file.take_released() {
            self.shared.forget_segment(start);
            state.connected.iter().for_each(|peer| peer.tell(Frame::Released { start }));
        }
    }
}
