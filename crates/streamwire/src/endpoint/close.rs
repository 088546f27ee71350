//! Reporting failures that no call was there to return, and ending a rank's part in a job.

use std::sync::Arc;
use std::time::{Duration, Instant};

use streamwire_proto::bell::Urgency;
use streamwire_proto::schedule::Order;

use super::Endpoint;
use super::block::Cue;
use super::fail::Why;
use super::stall::Nudges;
use super::state::State;
use super::vigil::Subject;
use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::interrupt;
use crate::link::frame::Frame;
use crate::link::peer::Fate;

/// How long failed operations get to drain before their streams are given up on.
const DRAIN: Duration = Duration::from_secs(5);

fn desertion() -> Error {
    Error::new(ErrorKind::Closed, "this rank has left the job after a failure")
}

impl State {
    /// Turns away what has not been received, and tells the peers that no more calls will come.
    pub fn announce_closing(&mut self, endpoint: &Endpoint) {
        self.unexpected
            .take_all()
            .iter()
            .for_each(|message| self.turn_away(endpoint, message, Some(Why::Closed)));
        self.connected.iter().chain(&self.remote).for_each(|peer| peer.tell(Frame::Closing {}));
        // Receives from this rank itself are as hopeless as those from any other that closes.
        self.channel(endpoint.rank).fate = Fate::Closing;
        self.chores = true;
    }

    fn is_drained(&self, endpoint: &Endpoint) -> bool {
        self.ops.iter().all(|(_, op)| op.over)
            && endpoint.pairs_are_drained()
            && endpoint.regions_are_drained()
    }

    /// Whether the peers need nothing more of this process.
    fn is_delivered(&mut self, endpoint: &Endpoint) -> bool {
        self.reclaim_all(endpoint);
        // Before the sockets are looked at, which have their last notes by then.
        let is_settled = endpoint.regions_are_settled();
        let flushed = self
            .connected
            .iter()
            .all(|peer| peer.is_gone() || peer.socket().is_none_or(|socket| socket.is_flushed()));
        is_settled && flushed && self.staged_on_device().next().is_none()
    }
}

impl Endpoint {
    /// Returns the oldest failure that has not been reported.
    pub fn check(&self) -> Result<()> {
        self.tidy();
        self.heed_kernels();
        self.catch_up_with_regions();
        let mut state = self.state.lock();
        // A failure that a pass finds is acted on by the next.
        self.pass(&mut state, false);
        self.pass(&mut state, false);
        self.stand_down(&state);
        state.unreported.retain(|failure| !failure.is_seen());
        state.unreported.first().map_or(Ok(()), |failure| Err(failure.report()))
    }

    pub fn catch_up(&self) {
        self.catch_up_with_regions();
        let mut state = self.state.lock();
        state.land_flights(self);
        self.hand_over(&state);
    }

    /// Fails every operation and refuses new ones, and waits a while for the streams to drain.
    pub fn abort(&self, error: &Error) {
        {
            let mut state = self.state.lock();
            state.refusal.get_or_insert_with(|| error.clone());
            state.land_flights(self);
            state.live(|_| true).into_iter().for_each(|id| state.doom(id, error.clone(), None));
        }
        self.abort_pairs(error);
        self.abort_regions(error);
        self.shared.control().ring(None);
        let limit = Instant::now() + DRAIN;
        self.block_on(Some(limit), |state| (state.is_drained(self) || Instant::now() >= limit).then_some(()));
    }

    /// Finishes what is under way, and leaves the job. Returns the failures that have not been reported.
    pub fn close(&self, deadline: Option<Instant>) -> Vec<Arc<Failure>> {
        let closed = Error::new(ErrorKind::Closed, "the communicator is closed");
        let mut first = false;
        self.with_board(
            |_| true,
            |state, board| {
                if state.has_deserted {
                    return;
                }
                first = !std::mem::replace(&mut state.closing, true);
                state.refusal = Some(closed.clone());
                for id in state.live(|op| op.form.order == Order::Host && op.posted) {
                    state.withdraw(self, board, id);
                }
                for id in state.live(|op| !op.form.blocking && op.ordered.is_none()) {
                    let op = state.op(id);
                    if op.posted || op.transfer.as_ref().is_some_and(|transfer| transfer.finish_due) {
                        state.doom(
                            id,
                            Error::new(
                                ErrorKind::Closed,
                                "the communicator was closed before the request's wait",
                            ),
                            None,
                        );
                    }
                }
                state.announce_closing(self);
            },
        );
        if !first {
            return Vec::new();
        }
        self.close_pairs();
        self.close_regions();
        let mut nudges = Nudges::after_a_moment();
        let in_time = self.block_for(
            || vec![Subject::Leaving("close")],
            Cue::Anything,
            deadline,
            |state| {
                if state.is_drained(self) && state.is_delivered(self) {
                    return Some(true);
                }
                if state.has_deserted {
                    return Some(false);
                }
                nudges.send(state, |_| true);
                interrupt::is_late(deadline).then_some(false)
            },
        );
        let has_deserted = self.state.lock().has_deserted;
        if !in_time {
            let late = "the communicator was closed, and its messages were not delivered in time";
            let error = if has_deserted { desertion() } else { Error::new(ErrorKind::Timeout, late) };
            self.give_accesses_up(&error);
            self.abort(&error);
            let mut state = self.state.lock();
            if state.unreported.is_empty() {
                state.orphan(Failure::new(error));
            }
        }
        self.leave(
            !has_deserted,
            if has_deserted || interrupt::has_fired() { Some(Instant::now()) } else { deadline },
        )
    }

    /// Leaves the job without a word, so that the peers take this rank for dead.
    pub fn desert(&self) {
        let mut state = self.state.lock();
        if state.stopped || std::mem::replace(&mut state.has_deserted, true) {
            return;
        }
        drop(state);
        self.abort(&desertion());
        // A thread that is closing does the rest.
        if std::mem::replace(&mut self.state.lock().closing, true) {
            return;
        }
        // Another thread may be about to synchronise with what has failed, so none of it counts as reported.
        let failures = self.leave(false, Some(Instant::now()));
        failures.iter().for_each(|failure| failure.pardon());
        self.state.lock().unreported.extend(failures);
    }

    fn leave(&self, in_order: bool, deadline: Option<Instant>) -> Vec<Arc<Failure>> {
        self.shared.file.seal();
        let mut state = self.state.lock();
        state
            .staged_on_device()
            .for_each(|(_, slot)| self.shared.slot(slot).close(Why::Closed.at(self.rank)));
        for (_, op) in state.ops.iter_mut().filter(|(_, op)| !op.over) {
            // A stream or a peer that never drained may yet use its buffer, which therefore has to stay.
            std::mem::forget(op.lease.take());
        }
        state.kept.drain(..).filter(|(point, _)| !point.is_reached()).for_each(std::mem::forget);
        drop(state);
        self.stop_threads(in_order, deadline);
        self.gpu.as_ref().inspect(|gpu| gpu.mappings.forget_imports());
        let unreported = std::mem::take(&mut self.state.lock().unreported);
        unreported.into_iter().filter(|failure| !failure.is_seen()).collect()
    }

    /// Peers over the network have until `deadline` to answer the goodbye.
    pub(super) fn stop_threads(&self, in_order: bool, deadline: Option<Instant>) {
        self.state.lock().stopped = true;
        self.host_reserve.seal();
        self.device_reserve.seal();
        self.stop_pairs();
        self.stop_regions();
        self.surveys.stop();
        self.tracer.get().inspect(|tracer| tracer.stop());
        self.shared.control().ring(Some(Urgency::Urgent));
        self.hub.shut(in_order);
        self.network.as_ref().inspect(|network| network.leave(in_order, deadline));
        let current = std::thread::current().id();
        // A task that the progress thread has woken may be the one that closes.
        for thread in std::mem::take(&mut *self.threads.lock())
            .into_iter()
            .filter(|other| other.thread().id() != current)
        {
            // A thread that has panicked has said so.
            let _ = thread.join();
        }
    }
}
