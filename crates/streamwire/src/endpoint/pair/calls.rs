//! A call on persistent requests, from its checks to the queueing of its acts. Nothing here waits for a peer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use smallvec::SmallVec;
use streamwire_proto::desk::Act;

use super::end::{End, Hold, Holder};
use super::request::Request;
use super::share::{Jobs, Share};
use super::waits;
use crate::buffer::uses::Dependencies;
use crate::cuda::capture::Capture;
use crate::cuda::script::Script;
use crate::endpoint::submit::Target;
use crate::endpoint::trouble::Flight;
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, Result};
use crate::failure::Era;
use crate::stream::cpu::{self, CpuStream};
use crate::stream::lane::Point;

/// What a call does to each of its requests.
pub(crate) enum Verb<'a> {
    Start,
    Prepare,
    /// Sorted by their starts.
    Ready(&'a [Range<usize>]),
    Arrived(Range<usize>),
    Wait,
}

/// A call that is being queued.
struct Dispatch<'a, 'c> {
    endpoint: &'a Arc<Endpoint>,
    call: &'c Call<'c>,
    shares: SmallVec<[Share<'a>; 4]>,
    jobs: Jobs<'a>,
}

impl Dispatch<'_, '_> {
    /// Puts an end's acts, which `start` is the place of, on its books. One that is behind a failure fails now.
    fn fly(&self, share: &Share<'_>, start: &Point, ordered: bool) {
        let Some(end) = share.request.end().filter(|_| !share.jobs.is_empty()) else { return };
        let acts = || self.jobs[share.jobs.clone()].iter().map(|job| &job.act);
        let waits = acts().any(Act::waits);
        let flight = Flight {
            start: start.clone(),
            behind: if ordered { [start.clone()].into() } else { share.after.clone() },
            era: Era::now(),
            taints: ordered && waits,
            unattended: ordered || !self.call.blocking && waits,
            deadline: self.call.deadline.filter(|_| waits),
            awaits: Some(acts().next_back().map_or(0..0, |act| end.awaited_by(act))),
        };
        end.fly(self.endpoint, flight);
    }

    fn afters(&self) -> impl Iterator<Item = &Point> {
        self.shares.iter().flat_map(|share| &share.after)
    }

    /// Queues the acts of the ends on device memory on a stream of the library's, and returns where they are over.
    fn aside(&mut self, behind: Option<Point>) -> Result<Option<Point>> {
        let on_device = |share: &Share<'_>| {
            share.request.end().is_some_and(|end| end.on_device()) && !share.jobs.is_empty()
        };
        let Some(gpu) = self.endpoint.gpu.as_ref().filter(|_| self.shares.iter().any(on_device)) else {
            return Ok(None);
        };
        gpu.device.bind()?;
        self.shares
            .iter_mut()
            .filter(|share| on_device(share))
            .for_each(|share| share.after.extend(behind.clone()));
        let shares = || self.shares.iter().filter(|share| on_device(share));
        let after: Dependencies = shares().flat_map(|share| share.after.iter().cloned()).collect();
        let jobs: Jobs<'_> = self.jobs.iter().filter(|job| job.end.on_device()).cloned().collect();
        let before = |start: &Point| shares().for_each(|share| self.fly(share, start, false));
        let over = super::gpu::submit(self.endpoint, gpu, &gpu.side()?, &after, &jobs, before)?;
        self.shares
            .iter_mut()
            .filter(|share| on_device(share))
            .for_each(|share| share.over = Some(over.clone()));
        Ok(Some(over))
    }

    fn by_thread(&mut self) -> Result<()> {
        for index in 0..self.shares.len() {
            let share = &self.shares[index];
            let Some(end) = share.request.end().filter(|end| !end.on_device()) else { continue };
            // In this order, since a stream is tainted before it goes on.
            let is_due = share.after.iter().all(Point::is_reached);
            if let Some(failure) = share.after.iter().find_map(Point::failure) {
                end.spoil(self.endpoint, &failure);
            }
            let mut over = None;
            for job in &self.jobs[share.jobs.clone()] {
                if over.is_none() && is_due && end.would_pass(&job.act) {
                    end.act(&job.act);
                } else {
                    // Only this call defers, and it holds the request, so the place is still the same below.
                    let start = end.relay.lock().next_deferred();
                    self.fly(share, &start, false);
                    over = Some(end.relay.lock().defer(share.after.clone(), job.act.clone()));
                }
            }
            self.shares[index].over = over;
        }
        self.aside(None).map(drop)
    }

    fn by_cpu_stream(&mut self, stream: &CpuStream) -> Result<()> {
        let is_foreign = |point: &&Point| !Arc::ptr_eq(&point.lane, stream.lane()) && !point.is_behind_us();
        self.afters().filter(is_foreign).for_each(|point| stream.follow(point));
        let aside = self.aside(Some(stream.end()))?;
        let acts = self.jobs.iter().filter(|job| !job.end.on_device());
        let acts: Vec<_> = acts.map(|job| (Arc::clone(job.end), job.act.clone())).collect();
        let endpoint = Arc::clone(self.endpoint);
        let work = move || waits::see_through(&endpoint, &acts, aside.as_ref());

        let mut turn = stream.lane().turn();
        self.shares.iter().for_each(|share| self.fly(share, &stream.lane().next(), true));
        let over = stream.push(&mut turn, cpu::Work::Closure(Box::new(work)));
        self.shares.iter_mut().for_each(|share| share.over = Some(over.clone()));
        Ok(())
    }

    fn run(&mut self, target: &Target<'_>) -> Result<()> {
        let endpoint = self.endpoint;
        match (target, &endpoint.gpu) {
            (Target::Cpu(stream), _) => self.by_cpu_stream(stream),
            (Target::Cuda(queue), Some(gpu)) => {
                // Taking the leases may have made another stream's context current.
                gpu.device.bind()?;
                let is_foreign =
                    |point: &&Point| !Arc::ptr_eq(&point.lane, &queue.lane) && !point.is_behind_us();
                self.afters().filter(is_foreign).try_for_each(|point| queue.follow(point))?;
                let before =
                    |start: &Point| self.shares.iter().for_each(|share| self.fly(share, start, true));
                let over = super::gpu::submit(endpoint, gpu, queue, &[], &self.jobs, before)?;
                self.shares.iter_mut().for_each(|share| share.over = Some(over.clone()));
                Ok(())
            }
            (Target::Captured(capture), Some(gpu)) => {
                self.shares.iter_mut().for_each(|share| share.calls.was_captured = true);
                self.jobs.iter().for_each(|job| {
                    job.end.join(endpoint, capture, self.call.deadline, job.act == Act::Start)
                });
                super::gpu::capture(endpoint, gpu, capture, &self.jobs)
            }
            _ => self.by_thread(),
        }
    }
}

impl End {
    /// Makes it part of a graph, whose waits for it may each take as long as the call had.
    pub(super) fn join(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        capture: &Capture,
        deadline: Option<Instant>,
        starts: bool,
    ) {
        self.timing.lock().patience =
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let holds = &mut capture.recording.contents.lock().holds;
        let index = holds.iter().position(|hold| Arc::ptr_eq(&hold.end, self)).unwrap_or_else(|| {
            let holder = if capture.is_foreign() { Holder::ForeignGraph } else { Holder::Graph };
            holds.push(Hold::new(endpoint, self, holder));
            holds.len() - 1
        });
        holds[index].rounds += u64::from(starts);
        self.has_hidden_rounds.fetch_or(capture.is_foreign(), Ordering::Relaxed);
    }
}

impl Request {
    /// Makes a call that does not block, and returns the first failure of its requests.
    pub fn call(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<()> {
        Self::perform(call, requests, verb)?;
        requests.iter().map(|request| request.outcome()).fold(Ok(()), Result::and)
    }

    /// Queues a call's acts, or does them if it can. A wrong argument changes nothing. Returns what a thread has to
    /// wait for until they are over.
    pub(super) fn perform(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<Dependencies> {
        let Some(first) = requests.first() else { return Ok(Dependencies::new()) };
        let endpoint = &first.endpoint;
        let target =
            Target::or_capture(endpoint, call.stream).map_err(|error| first.blame(call.name, error))?;
        let own_capture = match &target {
            Target::Captured(capture) => {
                endpoint
                    .gpu
                    .iter()
                    .try_for_each(Script::check_capture)
                    .map_err(|error| first.blame(call.name, error))?;
                (!capture.is_foreign()).then_some(capture.recording.id)
            }
            _ => None,
        };
        if matches!(verb, Verb::Start) {
            endpoint.tidy();
        }
        let mut dispatch =
            Dispatch { endpoint, call, shares: Self::lock(call, requests)?, jobs: Jobs::new() };
        let behind_failure = target.lane().is_some_and(|lane| lane.next().failure().is_some());
        for share in &mut dispatch.shares {
            let request = share.request;
            let mut admit = || {
                request.check(&share.calls, verb, call.stream.is_some(), own_capture)?;
                if matches!(verb, Verb::Start) && !behind_failure {
                    endpoint.state.lock().admit(request.what)?;
                }
                share.acquire(&target, verb)
            };
            admit().map_err(|error| request.blame(call.name, error))?;
        }
        for share in &mut dispatch.shares {
            share.plan(verb, own_capture, &mut dispatch.jobs);
            share.observe(&target, verb);
            if let (Some(end), Verb::Start | Verb::Prepare) = (share.request.end(), verb) {
                end.engage(endpoint);
                // Its kernels would go on for a round or two without noticing.
                if let Some(error) = end.ended.get().filter(|_| end.what.sends && matches!(verb, Verb::Start))
                {
                    end.fail(endpoint, error.clone(), None);
                }
            }
        }

        let idle = dispatch.jobs.is_empty() && dispatch.afters().next().is_none();
        let queued = if idle { Ok(()) } else { dispatch.run(&target) };
        let Dispatch { shares, jobs, .. } = dispatch;
        let mut points = Dependencies::new();
        for mut share in shares {
            share.conclude(verb);
            points.extend(share.over.take().map_or(share.after, |over| [over].into()));
        }
        for job in &jobs {
            match &queued {
                Err(error) => job.end.fail(endpoint, error.clone(), None),
                Ok(()) if call.stream.is_some() || job.end.on_device() => {}
                Ok(()) => job.end.advance_after(endpoint, &job.act),
            }
        }
        jobs.iter().filter(|job| job.end.needs_service()).for_each(|job| job.end.watch(endpoint));
        if let (Target::Captured(capture), Verb::Start) = (&target, verb) {
            let started = requests
                .iter()
                .filter(|_| own_capture.is_some())
                .filter_map(|request| request.this.upgrade());
            capture.recording.contents.lock().started.extend(started);
        }
        Ok(points)
    }

    /// In the order of their addresses, so that threads with overlapping lists do not deadlock.
    fn lock<'a>(call: &Call<'_>, requests: &[&'a Self]) -> Result<SmallVec<[Share<'a>; 4]>> {
        let mut sorted: SmallVec<[&Self; 8]> = requests.into();
        sorted.sort_unstable_by_key(|&request| std::ptr::from_ref(request));
        for pair in sorted.windows(2) {
            let problem =
                match (std::ptr::eq(pair[0], pair[1]), Arc::ptr_eq(&pair[0].endpoint, &pair[1].endpoint)) {
                    (true, _) => "the request is listed twice",
                    (_, false) => "the requests belong to different jobs or ranks",
                    _ => continue,
                };
            return Err(pair[0].blame(call.name, Error::invalid(problem)));
        }
        Ok(sorted.into_iter().map(Share::new).collect())
    }
}
