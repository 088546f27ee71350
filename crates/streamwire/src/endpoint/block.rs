//! How a thread is blocked in a call: it makes the passes itself, and sleeps once they find nothing to do.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use streamwire_proto::board::Locked;
use streamwire_proto::ring::Ring;

use super::Endpoint;
use super::op::OpId;
use super::progress::Guard;
use super::state::State;
use super::vigil::{Subject, Vigil};
use crate::idle::{self, Idle};

/// How often a thread that waits for the GPU checks that it still runs.
pub(super) const GPU_CHECK: Duration = Duration::from_millis(500);

/// What a blocked thread is looking out for.
#[derive(Clone, Copy)]
pub(super) enum Cue<'a> {
    /// Anything, such as a flag. A GPU raises those without ringing a bell, so they are polled.
    Anything,
    /// An envelope, which rings the bell whatever its link.
    Envelope,
    /// News of these operations, and the ring that it is likely to come by.
    Operations(&'a [OpId], Option<&'a Ring>),
}

impl Cue<'_> {
    /// Whether the bell is sure to ring for it.
    fn rings(self, state: &State) -> bool {
        match self {
            Self::Anything => false,
            Self::Envelope => true,
            Self::Operations(ids, _) => {
                ids.iter().map(|&id| &state.ops[id as usize]).all(|op| op.over || op.posted && op.is_live())
            }
        }
    }
}

impl Endpoint {
    /// Makes passes until `ready` gives a value. `deadline` is a time at which `ready` wants to be asked.
    pub(super) fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        ready: impl FnMut(&mut Guard<'_>) -> Option<T>,
    ) -> T {
        self.block_for(Vec::new, Cue::Anything, deadline, ready)
    }

    /// Like [`Self::block_on`], for a wait that may be long. `about` is what a report is to show, and must take no lock.
    pub(super) fn block_for<T>(
        &self,
        about: impl Fn() -> Vec<Subject>,
        cue: Cue<'_>,
        deadline: Option<Instant>,
        ready: impl FnMut(&mut Guard<'_>) -> Option<T>,
    ) -> T {
        self.block_locked(self.state.lock(), about, cue, deadline, ready)
    }

    /// Like [`Self::block_for`], for a thread that has the lock.
    pub(super) fn block_locked<T>(
        &self,
        mut state: Guard<'_>,
        about: impl Fn() -> Vec<Subject>,
        cue: Cue<'_>,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Guard<'_>) -> Option<T>,
    ) -> T {
        let bell = &self.shared.control().callers;
        let expected = if let Cue::Operations(_, ring) = cue { ring } else { None };
        let (mut idle, mut armed, mut gpu_checked) = (Idle::default(), None, None);
        // It ends before the lock is let go.
        let mut vigil = Vigil::new(self, about);
        state.pollers += 1;
        loop {
            let changed = self.pass(&mut state, true);
            if let Some(value) = ready(&mut state) {
                state.pollers -= 1;
                self.stand_down(&state);
                return value;
            }
            vigil.count_pass();
            if changed {
                idle.reset();
                armed = None;
                MutexGuard::bump(&mut state);
                continue;
            }
            let is_busy = !state.agenda.is_empty()
                || state.has_flights()
                || state.has_chores(self)
                || state.has_mail(self);
            let expected = expected.filter(|_| !is_busy);
            let pause = || {
                idle.pause(if expected.is_some() { 64 } else { 2 }, || {
                    expected.is_some_and(|ring| !ring.is_empty())
                })
            };
            let Some(nap) = MutexGuard::unlocked(&mut state, pause) else { continue };
            // Once armed, it makes one more pass before it sleeps.
            let Some(rings) = armed.take() else {
                armed = Some(bell.arm());
                state.agenda.widen();
                continue;
            };
            vigil.note();
            let polls = is_busy || !cue.rings(&state);
            self.doze(&mut state, polls, rings, nap, deadline);
            // It is back to make the passes for what another thread has started, whose flags may be about to rise.
            if !polls && !state.agenda.is_empty() {
                idle.reset();
            }
            if (state.has_flights() || state.closing)
                && gpu_checked.get_or_insert_with(Instant::now).elapsed() > GPU_CHECK
            {
                gpu_checked = None;
                self.check_gpu(&mut state);
            }
        }
    }

    /// Sleeps for a `nap` if the thread `polls`. Otherwise it sleeps until the bell, and leaves what other threads
    /// start meanwhile to the progress thread.
    fn doze(&self, state: &mut Guard<'_>, polls: bool, rings: u32, nap: Duration, deadline: Option<Instant>) {
        let limit = state.longest_sleep(polls, nap, deadline);
        state.pollers -= usize::from(!polls);
        self.hand_over(state);
        self.leave_network_alone();
        MutexGuard::unlocked(state, || idle::sleep(&self.shared.control().callers, rings, limit));
        state.pollers += usize::from(!polls);
    }

    /// Fails all GPU work if the context has crashed, since its streams will never finish it.
    fn check_gpu(&self, state: &mut Guard<'_>) {
        let Some(Err(error)) =
            MutexGuard::unlocked(state, || self.gpu.as_ref().map(|gpu| gpu.check_context()))
        else {
            return;
        };
        MutexGuard::unlocked(state, || (self.write_off_pairs(&error), self.write_off_regions(&error)));
        for id in state.live(|op| op.transfer.as_ref().is_some_and(|transfer| transfer.flights > 0)) {
            state.doom(id, error.clone(), None);
        }
        if state.tend(self) || state.doomed.is_empty() {
            state.flights.iter().for_each(|flights| flights.lane.advance(flights.lane.issued()));
        }
    }

    /// Runs `action` with the board held and the rings drained. In a [lockout](super::lockout) it runs without, as soon as
    /// `gives_up` says so.
    pub(super) fn with_board(
        &self,
        gives_up: impl Fn(&State) -> bool,
        action: impl FnOnce(&mut State, Option<&Locked<'_>>),
    ) {
        let mut action = Some(action);
        self.block_on(None, |state| {
            let board = self.shared.control().board.try_lock(self.rank);
            let is_forced = board.is_none() && state.is_locked_out() && gives_up(state);
            match &board {
                Some(board) => {
                    state.drain(self, board);
                    let has_arrears = state.end_lockout();
                    state.chores |= has_arrears;
                }
                None if is_forced => {}
                None => return None,
            }
            action.take()?(state, board.as_ref());
            Some(())
        });
    }
}
