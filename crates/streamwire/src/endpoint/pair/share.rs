//! What a call does to the books of one persistent request: the memory that it takes, and the acts that it adds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use streamwire_proto::desk::Act;

use super::calls::Verb;
use super::gpu::Job;
use super::request::{Calls, Request, Round};
use crate::buffer::storage::Extent;
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::cuda::graveyard::Restless;
use crate::endpoint::submit::Target;
use crate::error::Result;
use crate::stream::lane::{Lane, Point};

/// One request's share of a call.
pub(super) struct Share<'a> {
    pub request: &'a Request,
    pub calls: MutexGuard<'a, Calls>,
    leases: SmallVec<[Lease; 2]>,
    pub after: Dependencies,
    /// Which of the call's jobs are its own.
    pub jobs: Range<usize>,
    /// Where they are over, unless they are already.
    pub over: Option<Point>,
}

pub(super) type Jobs<'a> = SmallVec<[Job<'a>; 8]>;

impl<'a> Share<'a> {
    /// It holds the request's lock.
    pub fn new(request: &'a Request) -> Self {
        let (leases, after) = Default::default();
        Self { request, calls: request.calls.lock(), leases, after, jobs: 0..0, over: None }
    }

    fn lease(&mut self, target: &Target<'_>, extent: &Extent, writes: bool) -> Result<Lease> {
        let user = User::Transfer(self.request.what);
        match target {
            Target::Captured(capture) => capture.lease(&extent.view(), writes, user),
            _ => extent.view().lease(writes, user, target.lane(), &mut self.after),
        }
    }

    /// Finds what the acts have to follow, and fails if their memory is busy.
    pub fn acquire(&mut self, target: &Target<'_>, verb: &Verb<'_>) -> Result<()> {
        let Request { extent, parts, cut, turns, what, partitioned, .. } = self.request;
        if self.request.end().is_none() {
            return Ok(());
        }
        if let Target::Captured(capture) = target {
            capture.keep(&extent.view(), !what.sends)?;
        }
        match verb {
            Verb::Start => {
                let turn = self.lease(target, turns, true)?;
                // A partitioned send holds only what has been marked, and a receive only what has not arrived.
                let whole = (!(*partitioned && what.sends))
                    .then(|| self.lease(target, extent, !what.sends))
                    .transpose()?;
                parts.hold(cut.all(), *partitioned && !what.sends && !self.calls.has_handle);
                let user = (!what.sends, User::Transfer(*what));
                let of_parts = partitioned
                    .then(|| Lease::of_parts(&extent.storage, extent.footprint.clone(), parts, user));
                self.leases.extend([turn].into_iter().chain(of_parts.or(whole)));
            }
            Verb::Ready(sorted) => {
                // Held first, so that no guard slips in after the check.
                let hold = |held| sorted.iter().for_each(|partitions| parts.hold(partitions.clone(), held));
                hold(true);
                let mut check =
                    |partitions| self.lease(target, &self.request.extent_of(partitions), false).map(drop);
                sorted.iter().try_for_each(&mut check).inspect_err(|_| hold(false))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds its jobs, and notes what they will have done.
    pub fn plan(&mut self, verb: &Verb<'_>, capture: Option<u64>, jobs: &mut Jobs<'a>) {
        let (request, calls, first) = (self.request, &mut *self.calls, jobs.len());
        let (all, sends, has_handle) = (request.cut.all(), request.what.sends, calls.has_handle);
        let mut add = |act, fresh| {
            jobs.extend(request.end().map(|end| Job {
                end,
                act,
                fresh,
                by_kernels: end.may_link || has_handle,
            }));
        };
        let mut follows_all = false;
        match verb {
            Verb::Start => {
                calls.rounds += 1;
                calls.done.fill(sends && !request.partitioned);
                calls.left = if calls.done[0] { 0 } else { request.cut.count };
                request
                    .end()
                    .filter(|_| has_handle)
                    .inspect(|end| *end.restless.lock() = Some(Restless::new()));
                calls.round =
                    Some(Round { leases: std::mem::take(&mut self.leases), capture, ..Round::default() });
                add(Act::Start, SmallVec::new());
                (calls.left == 0).then(|| add(Act::Ready(all), SmallVec::new()));
            }
            _ if calls.round.is_none() => {}
            Verb::Prepare if sends => add(Act::Prepare, SmallVec::new()),
            Verb::Prepare => {}
            Verb::Ready(sorted) => {
                for partitions in sorted.iter().filter(|partitions| !partitions.is_empty()) {
                    calls.done[partitions.clone()].fill(true);
                    calls.left -= partitions.len();
                    add(Act::Ready(partitions.clone()), SmallVec::new());
                }
            }
            Verb::Arrived(partitions) => {
                let fresh = calls.fresh(partitions);
                let count: usize = fresh.iter().map(Range::len).sum();
                calls.done[partitions.clone()].fill(true);
                (calls.left, follows_all) = (calls.left - count, count < partitions.len());
                (count > 0).then(|| add(Act::Arrived(partitions.clone()), fresh));
            }
            Verb::Wait => {
                follows_all = true;
                add(Act::Wait, if sends { SmallVec::new() } else { calls.fresh(&all) });
            }
        }
        self.jobs = first..jobs.len();
        if let Some(round) = &calls.round {
            self.after
                .extend(round.opening.iter().chain(round.later.iter().filter(|_| follows_all)).cloned());
        }
    }

    /// Counts a round that is in no graph, and follows it in a trace. It goes ahead of the acts.
    pub fn observe(&mut self, target: &Target<'_>, verb: &Verb<'_>) {
        let (Some(end), Some(round), Verb::Start) = (self.request.end(), &mut self.calls.round, verb) else {
            return;
        };
        if !matches!(target, Target::Captured(_)) {
            end.uncounted.fetch_add(1, Ordering::Relaxed);
            round.span = self.request.endpoint.tracer.get().map(|tracer| {
                let after: Dependencies =
                    self.after.iter().cloned().chain(target.lane().map(Lane::next)).collect();
                tracer.begin_after(&end.what, end.cut.total(), target.lane(), &after)
            });
        }
    }

    /// Notes where its acts are over.
    pub fn conclude(&mut self, verb: &Verb<'_>) {
        let (request, over) = (self.request, self.over.clone());
        let Some(round) = &mut self.calls.round else { return };
        if let (Verb::Arrived(partitions), false) = (verb, self.jobs.is_empty()) {
            let Extent { storage, footprint } = request.extent_of(partitions);
            over.clone()
                .into_iter()
                .for_each(|point| storage.uses.lock().add_settled(footprint.clone(), true, point, None));
            request.parts.hold(partitions.clone(), false);
        }
        match (verb, over) {
            (Verb::Wait, over) => {
                if let (Some(span), Some(tracer), Some(end)) =
                    (round.span, request.endpoint.tracer.get(), request.end())
                {
                    tracer.end_at(span, over.as_ref(), Arc::clone(end) as _);
                }
                request
                    .end()
                    .filter(|_| self.calls.has_handle)
                    .inspect(|end| drop(end.restless.lock().take()));
                request.end().inspect(|end| end.release_task());
                let leases = self.calls.round.take().into_iter().flat_map(|round| round.leases);
                leases.for_each(|mut lease| over.iter().for_each(|point| lease.settle(point.clone(), None)));
            }
            (_, None) => {}
            (Verb::Start | Verb::Prepare, Some(point)) => round.opening = [point].into(),
            (_, Some(point)) => {
                round.later.retain(|earlier| !Arc::ptr_eq(&earlier.lane, &point.lane));
                round.later.push(point);
            }
        }
    }
}

impl Request {
    fn extent_of(&self, partitions: &Range<usize>) -> Extent {
        let footprint = self.parts.footprint(&self.extent.footprint, partitions);
        Extent { storage: Arc::clone(&self.extent.storage), footprint }
    }
}
