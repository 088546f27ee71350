//! References to operations, and the ways to wait for one.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::step::{Signal, Step, is_landed};

use super::Endpoint;
use super::block::Cue;
use super::op::{Op, OpId};
use super::progress::Guard;
use super::state::State;
use super::submit::Target;
use super::vigil::{Subject, Vigil};
use crate::address::Status;
use crate::buffer::uses::Lease;
use crate::error::{Error, ErrorKind, Result};
use crate::failure::{Era, Failure};
use crate::idle::poll_until;
use crate::interrupt;
use crate::stream::Stream;

/// A failure is reported when its buffer is free again, or after this long if the other end holds on to it.
pub(super) const GRACE: Duration = Duration::from_millis(100);

/// Keeps an operation in the table.
pub(crate) struct Handle {
    endpoint: Arc<Endpoint>,
    /// `None` once it has been let go.
    id: Option<OpId>,
    /// It is the handle that the call gave out, and not a scope's.
    primary: bool,
    /// The buffer is a plain borrow, so nothing may return before the operation is over.
    borrowed: bool,
}

fn about(id: OpId) -> impl Fn() -> Vec<Subject> {
    move || vec![Subject::Operation(id)]
}

impl Op {
    /// Whether the steps that a waiting thread has to queue would run at once.
    fn is_due(&self, endpoint: &Endpoint) -> bool {
        let Some(transfer) = self.transfer.as_ref().filter(|transfer| transfer.finish_due) else {
            return false;
        };
        let Some(&Step::Wait(signal, value)) = transfer.plan.finish.first() else { return false };
        let up = || transfer.flag(signal, &endpoint.shared).is_some_and(|flag| flag.admits(value));
        self.is_live() && !self.submitting && self.status.is_some() && up() && self.is_reached()
    }

    fn is_overdue(&self) -> bool {
        self.failed.as_ref().is_some_and(|failed| failed.at.elapsed() > GRACE)
    }

    /// Whether a task that waits for it has something to do.
    pub fn has_news(&self, endpoint: &Endpoint) -> bool {
        self.over || self.is_overdue() || self.is_due(endpoint)
    }

    fn outcome(&self) -> Result<Status> {
        let Some(failed) = &self.failed else { return Ok(self.status.unwrap_or(Status::NULL)) };
        let error = failed.report();
        Err(if !self.over && self.is_overdue() { error.with_buffer_in_use() } else { error })
    }
}

impl State {
    fn let_go(&mut self, id: OpId, primary: bool) {
        let op = self.op(id);
        op.holders -= 1;
        op.has_waiter &= !primary;
        if let Some(root) = op.failed.as_ref().filter(|_| primary).map(|failed| Arc::clone(&failed.root)) {
            self.orphan(root);
        }
        self.remove_if_unused(id);
    }
}

impl Endpoint {
    /// Queues the last steps of an operation on a side stream, for want of a stream that waits for it.
    fn finish_aside(self: &Arc<Self>, state: &mut Guard<'_>, id: OpId) {
        let mut works = [state.take_finish(self, id)];
        let form = Form { order: Order::Host, blocking: false };
        MutexGuard::unlocked(state, || {
            self.submit(form, &Target::Host, &mut Target::Host.turn(), &mut works, false)
        });
    }

    /// The outcome of an operation, if a thread that waits for it may have it now.
    fn look(self: &Arc<Self>, state: &mut Guard<'_>, id: OpId, borrowed: bool) -> Option<Result<Status>> {
        let op = state.op(id);
        if let Some(transfer) = op.is_due(self).then_some(&mut op.transfer).and_then(Option::as_mut) {
            let landed =
                transfer.flag(Signal::Done, &self.shared).is_some_and(|flag| is_landed(flag.value()));
            let copies = |step: &Step| {
                matches!(step, Step::Copy { .. }) || (matches!(step, Step::Deliver(_)) && landed)
            };
            if transfer.plan.finish.iter().any(copies) {
                self.finish_aside(state, id);
            } else {
                transfer.finish_due = false;
                state.try_conclude(self, id);
            }
        }
        let op = state.op(id);
        (op.over || (!borrowed && op.is_overdue())).then(|| op.outcome())
    }
}

impl Handle {
    /// Takes over the call's hold on an operation.
    pub(super) fn new(endpoint: &Arc<Endpoint>, id: OpId, borrowed: bool) -> Self {
        Self { endpoint: Arc::clone(endpoint), id: Some(id), primary: true, borrowed }
    }

    /// Moves the duty to outlast the buffer's borrow to a second handle. Dropping that one abandons the operation
    /// and waits for it.
    pub fn split_borrow(&mut self) -> Self {
        self.endpoint.state.lock().op(self.id()).holders += 1;
        let borrowed = std::mem::take(&mut self.borrowed);
        Self { endpoint: Arc::clone(&self.endpoint), id: self.id, primary: false, borrowed }
    }

    fn id(&self) -> OpId {
        self.id.expect("only a handle that is being dropped has let go")
    }

    fn block<T>(&self, deadline: Option<Instant>, ready: impl FnMut(&mut Guard<'_>) -> Option<T>) -> T {
        self.endpoint.block_for(about(self.id()), Cue::Operations(&[self.id()], None), deadline, ready)
    }

    pub fn set_deadline(&self, deadline: Option<Instant>) {
        let mut state = self.endpoint.state.lock();
        state.op(self.id()).deadline = deadline;
        deadline.inspect(|&deadline| self.endpoint.watch_deadline(&mut state, deadline, false));
    }

    /// Blocks until the operation is over. `source` is a hint: the rank that its message is due from.
    pub fn wait(mut self, source: Option<usize>) -> Result<Status> {
        let (endpoint, id) = (&self.endpoint, self.id());
        let mut state = endpoint.state.lock();
        if state.op(id).over {
            let outcome = state.op(id).outcome();
            state.let_go(id, self.primary);
            self.id = None;
            return outcome;
        }
        let expected = source
            .filter(|&rank| endpoint.neighbour(rank).is_some())
            .map(|rank| endpoint.shared.ring_from(rank as u32));
        let mut hurried = false;
        let outcome =
            endpoint.block_locked(state, about(id), Cue::Operations(&[id], expected), None, |state| {
                if interrupt::has_fired() && !std::mem::replace(&mut hurried, true) {
                    let now = Instant::now();
                    state.op(id).deadline = Some(now);
                    endpoint.watch_deadline(state, now, true);
                }
                endpoint.look(state, id, self.borrowed).inspect(|_| state.let_go(id, self.primary))
            });
        self.id = None;
        outcome
    }

    /// Like [`Self::wait`], but a wait that is given up leaves the operation as it is.
    pub fn wait_until(&self, deadline: Option<Instant>) -> Option<Result<Status>> {
        self.block(deadline, |state| {
            let outcome = self.endpoint.look(state, self.id(), self.borrowed);
            (outcome.is_some() || interrupt::is_late(deadline)).then_some(outcome)
        })
    }

    /// Blocks until the operation is over, and returns its failure unless that has been reported.
    pub fn see_out(self) -> Result<()> {
        self.block(None, |state| {
            let seen = state.op(self.id()).failed.as_ref().is_some_and(|failed| failed.root.is_seen());
            self.endpoint
                .look(state, self.id(), true)
                .map(|outcome| if seen { Ok(()) } else { outcome.map(drop) })
        })
    }

    /// Whether the operation is over, with nothing to report.
    pub fn is_spent(&self) -> bool {
        let mut state = self.endpoint.state.lock();
        let op = state.op(self.id());
        op.over && op.failed.as_ref().is_none_or(|failed| failed.root.is_seen())
    }

    /// Blocks until the operation is matched.
    pub fn status(&self) -> Result<Status> {
        self.block(None, |state| {
            let op = state.op(self.id());
            let late = || Err(Error::new(ErrorKind::Timeout, "it was not matched in time").during(op.what));
            let is_known = op.failed.is_some() || op.status.is_some() && !op.doomed;
            is_known.then(|| op.outcome()).or_else(|| interrupt::has_fired().then(late))
        })
    }

    /// The outcome, if the operation is over. If not, `waker` is woken when it is worth asking again.
    pub fn test(&self, waker: Option<&Waker>) -> Option<Result<Status>> {
        let (endpoint, id, waker) = (&self.endpoint, self.id(), waker.cloned());
        let mut state = endpoint.state.lock();
        // Dropped after the lock, since that may run any code.
        let _stale = state.op(id).waker.take();
        // An executor's thread leaves long copies to the progress thread.
        endpoint.pass(&mut state, waker.is_none());
        let outcome = endpoint.look(&mut state, id, self.borrowed);
        if outcome.is_none() && waker.is_some() {
            state.op(id).waker = waker;
            state.agenda.add(id);
        }
        endpoint.hand_over(&state);
        drop(state);
        outcome
    }

    /// Makes `stream`, on which the operation was started, wait for it.
    pub fn order(&self, stream: Stream<'_>) -> Result<()> {
        let (endpoint, id) = (&self.endpoint, self.id());
        let target = Target::new(endpoint, Some(stream))?;
        let mut held = target.turn();
        let mut state = endpoint.state.lock();
        endpoint.pass(&mut state, false);
        let op = state.op(id);
        if op.over || op.failed.is_some() {
            return op.outcome().map(drop);
        }
        let form = op.form;
        (op.ordered, op.eras[1]) = (target.lane().map(|lane| lane.next()), Era::now());
        let mut works = [state.take_finish(endpoint, id)];
        state.doom_if_hopeless(endpoint, id);
        drop(state);
        endpoint.submit(form, &target, &mut held, &mut works, false);
        works[0].error.take().map_or(Ok(()), Err)
    }

    /// Puts back an error that [`Self::order`] has returned to a caller who cannot pass it on.
    pub fn escalate(&self, stream: Stream<'_>, error: Error) {
        let failure = Failure::new(error);
        if let Ok(target) = Target::new(&self.endpoint, Some(stream)) {
            target.lane().inspect(|lane| lane.taint(lane.issued(), &failure));
        }
        self.endpoint.state.lock().orphan(failure);
    }

    /// Cancels the operation unless it is matched or over, and then returns its error.
    pub fn cancel(&self) -> Option<Error> {
        let mut error = None;
        // Only the board can tell whether a receive is matched.
        let gives_up = |state: &State| !state.ops[self.id() as usize].posted || interrupt::has_fired();
        self.endpoint
            .with_board(gives_up, |state, board| error = state.cancel(&self.endpoint, board, self.id()));
        error
    }

    /// Gives up on a host-ordered operation: a receive that has no message yet is withdrawn, and anything else
    /// finishes unattended.
    pub fn abandon(&self) {
        let (endpoint, id) = (&self.endpoint, self.id());
        if endpoint.state.lock().op(id).posted {
            endpoint.with_board(|_| true, |state, board| state.withdraw(endpoint, board, id));
        }
        let mut state = endpoint.state.lock();
        let _stale = state.op(id).waker.take();
        if state.op(id).transfer.as_ref().is_some_and(|transfer| transfer.finish_due) {
            endpoint.finish_aside(&mut state, id);
        }
        state.op(id).has_waiter &= !self.primary;
        state.advance(endpoint, id, false);
        endpoint.hand_over(&state);
        drop(state);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        if self.borrowed || !self.primary {
            self.abandon();
            self.block(None, |state| state.op(id).over.then_some(()));
        }
        let mut state = self.endpoint.state.lock();
        let is_busy = |op: &Op| {
            op.failed.is_some() && op.lease.as_ref().is_some_and(Lease::is_held) && !op.is_overdue()
        };
        if is_busy(state.op(id)) {
            // The program has heard of the failure, and may be about to use the buffer again.
            let freed = || self.endpoint.block_on(None, |state| (!is_busy(state.op(id))).then_some(()));
            MutexGuard::unlocked(&mut state, freed);
        }
        state.let_go(id, self.primary);
    }
}

/// Blocks until one of the operations is over, and says which.
pub(crate) fn wait_any<'a>(
    handles: impl Iterator<Item = (usize, &'a Handle)> + Clone,
) -> Option<(usize, Result<Status>)> {
    let endpoint = &handles.clone().next()?.1.endpoint;
    if handles.clone().all(|(_, handle)| Arc::ptr_eq(&handle.endpoint, endpoint)) {
        let ids: SmallVec<[_; 32]> = handles.clone().map(|(_, handle)| handle.id()).collect();
        let about = || ids.iter().copied().map(Subject::Operation).collect();
        return Some(endpoint.block_for(about, Cue::Operations(&ids, None), None, |state| {
            handles.clone().find_map(|(index, handle)| {
                Some((index, endpoint.look(state, handle.id(), handle.borrowed)?))
            })
        }));
    }
    let mut found = None;
    let vigil = |(_, handle): (_, &'a Handle)| Vigil::new(&handle.endpoint, about(handle.id()));
    let (began, mut vigils) = (Instant::now(), handles.clone().map(vigil).collect::<SmallVec<[_; 8]>>());
    poll_until(|| {
        if began.elapsed() > GRACE {
            vigils.iter_mut().for_each(Vigil::note);
        }
        found = handles.clone().find_map(|(index, handle)| Some((index, handle.test(None)?)));
        found.is_some()
    });
    found
}

/// What a CPU stream does when it reaches a call: it sets its operations going, and perhaps waits for them.
pub(crate) struct Errand {
    endpoint: Arc<Endpoint>,
    ops: SmallVec<[OpId; 12]>,
    waits: bool,
}

impl Errand {
    /// Takes a hold on each operation.
    pub(super) fn new(endpoint: &Arc<Endpoint>, ops: impl Iterator<Item = OpId>, waits: bool) -> Self {
        let mut state = endpoint.state.lock();
        Self {
            ops: ops.inspect(|&id| state.op(id).holders += 1).collect(),
            endpoint: Arc::clone(endpoint),
            waits,
        }
    }

    pub fn run(self) {
        let Self { endpoint, ops, waits } = &self;
        let mut state = endpoint.state.lock();
        if let Some(tracer) = endpoint.tracer.get().filter(|_| *waits) {
            ops.iter().filter_map(|&id| state.op(id).span).for_each(|span| tracer.ready(span));
        }
        ops.iter().for_each(|&id| state.set_going(id));
        endpoint.block_locked(state, Vec::new, Cue::Operations(ops, None), None, |state| {
            let over = !waits || ops.iter().all(|&id| state.op(id).over);
            over.then(|| ops.iter().for_each(|&id| state.let_go(id, false)))
        });
    }
}
