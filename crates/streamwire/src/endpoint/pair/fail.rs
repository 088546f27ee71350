//! How a pair fails: see [`trouble`](crate::endpoint::trouble).

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use streamwire_proto::desk::{PARKED, gate};

use super::end::{End, Holder};
use super::{Event, Pairs};
use crate::endpoint::Endpoint;
use crate::endpoint::op::Failed;
use crate::endpoint::tracer::Tracer;
use crate::endpoint::trouble::{Fallible, Flight, LAST_CHANCE, Phase, Trouble};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::failure::Failure;
use crate::group::Numbering;
use crate::trace::record::Strand;
use crate::trace::recorder::Span;

#[derive(Default)]
pub(super) struct Timing {
    /// The flight that was last seen to wait past its deadline, by its start, and since when.
    overdue: Option<(u64, Instant)>,
    /// What a graph or a kernel was last seen to wait for, and since when.
    pub parked: Option<((u64, u64), Instant)>,
    /// The longest that a wait in a graph may take.
    pub patience: Option<Duration>,
}

impl Fallible for End {
    fn trouble(&self) -> &Mutex<Trouble> {
        &self.trouble
    }

    fn is_foreign(&self) -> bool {
        self.is_held_by(Holder::ForeignGraph)
    }

    fn close(self: Arc<Self>, endpoint: &Endpoint, error: Error, root: Option<&Arc<Failure>>) -> bool {
        let mut trouble = self.trouble.lock();
        if trouble.failed.is_some() {
            return false;
        }
        self.desk().head.set(gate::FAILED);
        // Once this end has retired, the other's desk may be another's.
        let far = self.far.get().filter(|_| !self.retired.load(Ordering::Acquire));
        far.and_then(|far| far.desk()).inspect(|desk| desk.head.set(gate::FAILED));
        trouble.fail(self.group.error(error).during(self.what), root, self.is_foreign());
        drop(trouble);
        endpoint.post(Event::Failed(self));
        true
    }

    fn has_spread(self: Arc<Self>, endpoint: &Endpoint) {
        self.watch(endpoint);
    }

    fn trace_match(&self, tracer: &Tracer, span: Span) {
        let (Some(far), Some(path)) = (self.far.get(), self.path()) else { return };
        let (from, request) =
            if self.what.sends { (tracer.rank(), self.id) } else { (self.peer.rank, far.profile.id) };
        let strand =
            (!self.has_hidden_rounds.load(Ordering::Relaxed)).then_some(Strand::Rounds { from, request });
        tracer.matched(span, &self.what, self.cut.total(), path, strand);
    }
}

impl End {
    pub fn has_failed(&self) -> bool {
        self.desk().head.has(gate::FAILED) && self.trouble.lock().failed.is_some()
    }

    /// Its failure, for a call that is about to return it.
    pub fn outcome(&self) -> Result<()> {
        let closed = self.desk().head.has(gate::FAILED);
        closed.then(|| self.trouble.lock().failed.as_ref().map(Failed::report)).flatten().map_or(Ok(()), Err)
    }

    /// Its failure, unreported.
    pub fn failure(&self) -> Option<Arc<Failure>> {
        self.trouble.lock().failed.as_ref().map(|failed| Arc::clone(&failed.root))
    }

    pub fn is_awaited_by_a_stream(&self) -> bool {
        self.trouble.lock().open_flights().any(|flight| flight.taints)
    }

    pub fn is_released(&self) -> bool {
        self.desk().head.has(gate::RELEASED)
    }

    pub fn has_flights(&self) -> bool {
        !self.trouble.lock().land()
    }

    /// Whether it has failed, and nothing of it is left on any stream.
    pub fn is_wound_up(&self) -> bool {
        self.is_released() && !self.has_flights()
    }

    /// Whether it has failed, and its peer or a stream may yet touch its buffer.
    pub fn is_winding_up(&self) -> bool {
        self.has_failed() && !self.retired.load(Ordering::Acquire) && !self.is_wound_up()
    }

    /// Must come before the acts are queued, so that they find the gate closed if they are behind a failure.
    pub fn fly(self: &Arc<Self>, endpoint: &Endpoint, flight: Flight) {
        let spoiler = self.trouble.lock().fly(flight);
        spoiler.inspect(|failure| self.spoil(endpoint, failure));
    }

    /// The endpoint must be unlocked.
    pub fn fail(self: &Arc<Self>, endpoint: &Endpoint, error: Error, root: Option<&Arc<Failure>>) {
        if Arc::clone(self).close(endpoint, error, root) {
            endpoint.start_spreading();
        }
    }

    /// Fails it for having been queued behind `failure`.
    pub fn spoil(self: &Arc<Self>, endpoint: &Endpoint, failure: &Arc<Failure>) {
        self.fail(endpoint, failure.consequence(), Some(failure));
    }

    /// Makes whatever replays it from now on drain, with no failure to report. For a rank that is leaving.
    pub fn shut(&self) {
        let error = Error::new(ErrorKind::Closed, "the communicator is closed").during(self.what);
        self.trouble.lock().shut(error);
        self.desk().head.set(gate::FAILED | gate::PEER_GONE);
        self.desk().release();
        self.restless.lock().take();
    }

    /// Ends the waits of a failed end, if that is safe by now.
    pub fn try_release(&self, endpoint: &Endpoint) {
        let is_free = || !self.desk().head.is_visited() || self.peer.is_gone();
        if self.trouble.lock().phase == Phase::Spread && !self.relay.lock().is_copying() && is_free() {
            self.desk().release();
            self.trouble.lock().phase = Phase::Released;
            endpoint.shared.control().ring(None);
        }
    }

    /// Fails it for what its kernels have reported.
    pub fn heed_kernels(self: &Arc<Self>, endpoint: &Endpoint) {
        let Some((why, partition)) = self.desk().head.fault().filter(|_| !self.has_failed()) else { return };
        let misuse = |what: std::fmt::Arguments<'_>| Some(Error::invalid(format_args!("on the GPU, {what}")));
        let error = match why {
            // If the other end has failed, its note is on the way.
            1 => self.ended.get().cloned(),
            2 => misuse(format_args!("partition {partition} was named, and there are {}", self.cut.count)),
            3 => misuse(format_args!("partition {partition} was marked ready twice in one round")),
            4 => misuse(format_args!(
                "partition {partition} was marked ready while the request was not active"
            )),
            5 => misuse(format_args!("pready was called on a receive, or parrived on a send")),
            _ => misuse(format_args!("the request was started while it was active")),
        };
        error.into_iter().for_each(|error| self.fail(endpoint, error, None));
    }

    pub fn time_out(self: &Arc<Self>, endpoint: &Endpoint) {
        let cause = match (self.met.load(Ordering::Acquire), self.what.sends) {
            (false, _) => "no request to match it was made in time",
            (true, true) => "the receive did not start, or some partitions were not marked ready, in time",
            (true, false) => "the message did not arrive in time",
        };
        self.fail(endpoint, Error::new(ErrorKind::Timeout, cause), None);
    }

    /// Fails it if a stream or a graph has waited for it too long.
    pub fn mind_deadlines(self: &Arc<Self>, endpoint: &Endpoint, now: Instant) {
        let clear = |value| (value != PARKED && value != 0).then_some(0);
        let parked =
            self.desk().head.reports.parked.fetch_update(Ordering::Relaxed, Ordering::Relaxed, clear);
        let parked = (parked.unwrap_or_else(|value| value), self.relay.lock().round());
        let (mut trouble, mut timing) = (self.trouble.lock(), self.timing.lock());
        trouble.land();
        // One of the program's kernels may be waiting for it, ahead of the flight.
        let waits = |flight: &Flight| flight.start.is_reached() || parked.0 != 0;
        let is_late =
            |flight: &Flight| flight.deadline.is_some_and(|deadline| deadline <= now) && waits(flight);
        let late = trouble.open_flights().find(|flight| is_late(flight)).map(|flight| flight.start.value);
        timing.overdue =
            late.map(|late| timing.overdue.filter(|&(known, _)| known == late).unwrap_or((late, now)));
        let since = timing.parked.filter(|&(known, _)| known == parked).map_or(now, |(_, since)| since);
        timing.parked = (parked.0 != 0).then_some((parked, since));
        let patience = timing.patience.filter(|_| parked.0 != 0 && self.is_in_a_graph());
        let expired = timing.overdue.is_some_and(|(_, since)| now - since > LAST_CHANCE)
            || patience.is_some_and(|patience| now - since > patience);
        drop((trouble, timing));
        if expired {
            self.time_out(endpoint);
        }
    }
}

impl Pairs {
    pub(in crate::endpoint) fn fallibles(&self) -> impl Iterator<Item = Arc<dyn Fallible>> {
        self.all().into_iter().map(|end| end as _)
    }

    pub(in crate::endpoint) fn winding_up(&self) -> Option<Operation> {
        self.ends.lock().values().find(|end| end.is_winding_up()).map(|end| end.what)
    }
}

impl Endpoint {
    /// Fails every pair.
    pub(in crate::endpoint) fn abort_pairs(&self, error: &Error) {
        self.pairs.aborted.store(true, Ordering::Release);
        self.pairs.all().iter().for_each(|end| end.fail(self, error.clone(), None));
    }

    /// Fails the pairs that kernels have stopped, without waiting for the service thread to notice.
    pub(in crate::endpoint) fn heed_kernels(&self) {
        self.pairs.all().iter().for_each(|end| end.heed_kernels(self));
    }
}
