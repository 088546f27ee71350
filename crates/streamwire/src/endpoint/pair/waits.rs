//! How a thread or a task waits for persistent requests, or asks whether it would have to.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use streamwire_proto::desk::Act;

use super::calls::Verb;
use super::end::End;
use super::gpu::{self, Job};
use super::relay::Effort;
use super::request::Request;
use crate::buffer::uses::Dependencies;
use crate::endpoint::block::GPU_CHECK;
use crate::endpoint::handle::GRACE;
use crate::endpoint::vigil::{Subject, Vigil};
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Result};
use crate::group::Numbering;
use crate::idle::{self, Idle};
use crate::interrupt;
use crate::stream::lane::Point;

/// A start copies a message up to this long itself. A longer one is left to its wait or to the service thread.
const SHORT: u64 = 32 << 10;

const SECOND_THOUGHTS: Duration = Duration::from_millis(500);

/// Advances some ends until `is_over`. `about` is what a report is to show of that.
fn tend_until<'a>(
    endpoint: &Endpoint,
    ends: impl Iterator<Item = &'a Arc<End>> + Clone,
    about: impl Fn() -> Vec<Subject>,
    mut is_over: impl FnMut() -> bool,
) {
    let bell = &endpoint.shared.control().callers;
    let (mut idle, mut armed) = (Idle::default(), None);
    let mut vigil = Vigil::new(endpoint, about);
    while !is_over() {
        vigil.count_pass();
        if ends.clone().fold(endpoint.poll_network(), |changed, end| end.tend(endpoint) | changed) {
            idle.reset();
            continue;
        }
        let Some(nap) = idle.pause(1, || false) else { continue };
        // Once armed, it looks once more before it sleeps.
        match armed.take() {
            Some(rings) => {
                vigil.note();
                endpoint.leave_network_alone();
                idle::sleep(bell, rings, nap);
            }
            None => armed = Some(bell.arm()),
        }
    }
}

/// A CPU stream's part in a call: the acts of ends in host memory, and the wait for those that are on the GPU.
pub(super) fn see_through(endpoint: &Endpoint, acts: &[(Arc<End>, Act)], aside: Option<&Point>) {
    let ends = || acts.iter().map(|(end, _)| end);
    for (end, act) in acts {
        tend_until(endpoint, ends(), Vec::new, || {
            let passes = end.would_pass(act);
            if let Some(error) = end.ended.get().filter(|_| *act == Act::Prepare && !end.would_pass(act)) {
                end.fail(endpoint, error.clone(), None);
            }
            passes
        });
        end.act(act);
        end.advance_after(endpoint, act);
    }
    ends().filter(|end| end.needs_service()).for_each(|end| end.watch(endpoint));
    aside.inspect(|point| idle::poll_until(|| point.is_reached()));
}

/// Waits for a round to be over. The service thread carries the round meanwhile.
pub(super) struct Task {
    waker: Waker,
    /// What the round's wait follows.
    after: Dependencies,
    /// When to ask again if only a kernel can tell, since the library's threads launch none.
    asks: Instant,
    /// Another call has ended the round, or a census wants to know whether the task still waits.
    is_released: bool,
}

impl Task {
    fn is_due(&self, end: &End) -> bool {
        let passes = || end.would_pass(&Act::Wait) || end.is_linked() && Instant::now() >= self.asks;
        self.is_released || end.has_failed() || self.after.iter().all(Point::is_reached) && passes()
    }
}

impl End {
    /// Wakes the task that waits for it, if that has something to do.
    pub(super) fn wake_task(&self) {
        let task = self.task.lock().take_if(|task| task.is_due(self));
        task.into_iter().for_each(|task| task.waker.wake());
    }

    /// Has its task woken, by a thread that holds no lock.
    pub(super) fn release_task(&self) {
        self.task.lock().iter_mut().for_each(|task| task.is_released = true);
    }

    /// Goes on from an act that this thread has just done.
    pub(super) fn advance_after(self: &Arc<Self>, endpoint: &Endpoint, act: &Act) {
        match act {
            Act::Ready(near) if self.partitioned || self.cut.size <= SHORT => {
                self.advance(endpoint, Effort::Near(near))
            }
            _ => self.advance(endpoint, Effort::Nothing),
        };
    }
}

/// Whether a thread's call would have to wait.
#[derive(PartialEq)]
enum Due {
    No,
    Yes,
    /// Only a kernel can tell.
    OnTheGpu,
}

impl Verb<'_> {
    fn act(&self) -> Act {
        match self {
            Self::Prepare => Act::Prepare,
            Self::Arrived(partitions) => Act::Arrived(partitions.clone()),
            _ => Act::Wait,
        }
    }
}

impl Request {
    fn due(&self, verb: &Verb<'_>) -> Due {
        let (calls, act) = (self.calls.lock(), verb.act());
        let Some(end) = self.end().filter(|end| !end.has_failed()) else { return Due::Yes };
        let round = calls.round.as_ref().filter(|_| act != Act::Prepare || self.what.sends);
        let Some(round) = round else { return Due::Yes };
        let (repeats, follows_all) = match &act {
            Act::Arrived(partitions) => {
                let done = &calls.done[partitions.clone()];
                (done.iter().all(|&done| done), done.contains(&true))
            }
            act => (false, *act == Act::Wait),
        };
        if !round.opening.iter().chain(round.later.iter().filter(|_| follows_all)).all(Point::is_reached) {
            Due::No
        } else if repeats || end.would_pass(&act) || (act == Act::Prepare && end.ended.get().is_some()) {
            Due::Yes
        } else if end.is_linked() && (act != Act::Wait || self.is_all_marked(&calls)) {
            Due::OnTheGpu
        } else {
            Due::No
        }
    }

    /// Waits for points at which the requests' acts are over, or for a while after a failure.
    fn reach(requests: &[&Self], points: &[Point]) {
        let Some(endpoint) = requests.first().map(|request| &*request.endpoint) else { return };
        let ends = || requests.iter().filter_map(|request| request.end());
        let is_overdue = |end: &Arc<End>| {
            end.trouble.lock().failed.as_ref().is_some_and(|failed| failed.at.elapsed() > GRACE)
        };
        let mut checked = None::<Instant>;
        let about = || {
            ends()
                .filter(|end| end.has_flights())
                .map(|end| Subject::Pair(Arc::clone(end), end.cut.all()))
                .collect()
        };
        tend_until(endpoint, ends(), about, || {
            if points.iter().all(Point::is_reached) {
                return true;
            }
            if checked.get_or_insert_with(Instant::now).elapsed() > GPU_CHECK {
                checked = None;
                if let Some(Err(error)) = endpoint.gpu.as_ref().map(|gpu| gpu.check_context()) {
                    endpoint.write_off_pairs(&error);
                }
            }
            // The others have to be waited for all the same, and only a failed one's stream can be stuck.
            ends().any(is_overdue) && ends().all(|end| is_overdue(end) || !end.has_flights())
        });
    }

    fn complete(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<()> {
        Self::reach(requests, &Self::perform(call, requests, verb)?);
        let outcome = requests.iter().map(|request| request.outcome()).fold(Ok(()), Result::and);
        let is_held = || requests.iter().filter_map(|request| request.end()).any(|end| end.is_winding_up());
        outcome.map_err(|error| if is_held() { error.with_buffer_in_use() } else { error })
    }

    /// Checks a thread's call before it waits. `false` means that it has a match to wait for, and does not block.
    fn begin(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<bool> {
        for request in requests {
            request
                .check(&request.calls.lock(), verb, false, None)
                .map_err(|error| request.blame(call.name, error))?;
        }
        if !matches!(verb, Verb::Prepare) {
            return Ok(true);
        }
        let only_matches =
            requests.iter().copied().filter(|request| !request.what.sends || !request.is_active());
        Self::find_match(call, &only_matches.collect::<SmallVec<[_; 8]>>())
    }

    /// Blocks the thread until the acts of a call are over.
    pub fn block(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<()> {
        let Some(endpoint) = requests.first().map(|request| &*request.endpoint) else { return Ok(()) };
        Self::begin(call, requests, verb)?;
        let waiting = RefCell::new(SmallVec::<[&Self; 8]>::from(requests));
        let about = || {
            let subject = |end: &Arc<End>| Subject::Pair(Arc::clone(end), end.awaited_by(&verb.act()));
            waiting.borrow().iter().filter_map(|request| request.end()).map(subject).collect()
        };
        tend_until(endpoint, requests.iter().filter_map(|request| request.end()), about, || {
            let mut waiting = waiting.borrow_mut();
            waiting.retain(|request| request.due(verb) == Due::No);
            if !waiting.is_empty() && interrupt::is_late(call.deadline) {
                waiting.iter().filter_map(|request| request.end()).for_each(|end| end.time_out(endpoint));
            }
            waiting.is_empty()
        });
        Self::complete(call, requests, verb)
    }

    /// Does the acts of a call if none of them would wait for a peer, and says whether it has.
    pub fn attempt(call: &Call<'_>, requests: &[&Self], verb: &Verb<'_>) -> Result<bool> {
        if !Self::begin(&Call { blocking: false, ..*call }, requests, verb)? {
            return Ok(false);
        }
        for (request, end) in requests.iter().filter_map(|request| Some((request, request.end()?))) {
            let endpoint = &request.endpoint;
            match verb {
                Verb::Arrived(near) if !end.on_device() => end.advance(endpoint, Effort::Near(near)),
                _ => end.tend(endpoint),
            };
            let is_due = match request.due(verb) {
                Due::OnTheGpu => {
                    request.ask_gpu(end, verb).map_err(|error| request.blame(call.name, error))?
                }
                due => due == Due::Yes,
            };
            if !is_due {
                return Ok(false);
            }
        }
        Self::complete(call, requests, verb).map(|()| true)
    }

    /// Wakes `waker` when it is worth attempting the round's wait again, in place of any earlier one.
    pub fn wake_when_due(&self, waker: &Waker) {
        let (mut calls, waker, now) = (self.calls.lock(), waker.clone(), Instant::now());
        let (Some(end), Some(round)) = (self.end(), &mut calls.round) else {
            drop(calls);
            return waker.wake();
        };
        let asks = now + ((now - *round.awaited.get_or_insert(now)) / 8).min(idle::LONGEST_NAP);
        let after = round.opening.iter().chain(&round.later).cloned().collect();
        // Dropped after the lock, since that may run any code.
        let _stale = end.task.lock().replace(Task { waker, after, asks, is_released: false });
        drop(calls);
        end.watch(&self.endpoint);
    }

    fn ask_gpu(&self, end: &Arc<End>, verb: &Verb<'_>) -> Result<bool> {
        // The desk has room for one answer.
        let calls = self.calls.lock();
        let Some(gpu) = self.endpoint.gpu.as_ref().filter(|_| calls.round.is_some()) else { return Ok(true) };
        let job = Job { end, act: verb.act(), fresh: SmallVec::new(), by_kernels: true };
        Self::reach(&[self], &[gpu::ask(&self.endpoint, gpu, &job)?]);
        Ok(end.desk().head.reports.answer.load(Ordering::Acquire) != 0)
    }

    /// Engages the requests, and says whether each has a peer's in line for it. Running out of time fails none.
    pub fn find_match(call: &Call<'_>, requests: &[&Self]) -> Result<bool> {
        let ends = || requests.iter().filter_map(|request| Some((*request, request.end()?)));
        ends().for_each(|(request, end)| end.engage(&request.endpoint));
        let is_late = || interrupt::is_late(call.deadline);
        for (request, end) in ends() {
            let is_met = || end.met.load(Ordering::Acquire);
            // One that is about to be freed unstarted is no mismatch, so it gets a moment.
            let misfit =
                || end.misfit.lock().filter(|(_, since)| since.elapsed() > SECOND_THOUGHTS || is_late());
            let is_over = || is_met() || end.has_failed() || end.ended.get().is_some() || misfit().is_some();
            let about = || vec![Subject::Pair(Arc::clone(end), 0..0)];
            tend_until(&request.endpoint, [end].into_iter(), about, || {
                !call.blocking || is_over() || is_late()
            });
            end.outcome()?;
            let error = match (end.ended.get(), misfit()) {
                _ if is_met() => continue,
                (_, Some((len, _))) => end.mismatch(len),
                (Some(error), _) => end.group.error(error.clone()),
                _ if call.blocking => {
                    Error::new(ErrorKind::Timeout, "no request to match it was made in time")
                }
                _ => return Ok(false),
            };
            return Err(request.blame(call.name, error));
        }
        Ok(true)
    }
}

impl Endpoint {
    /// Fails the pairs with work on a GPU whose context has crashed, since their streams will never finish that.
    pub(in crate::endpoint) fn write_off_pairs(&self, error: &Error) {
        for end in self.pairs.all().iter().filter(|end| end.on_gpu.load(Ordering::Relaxed)) {
            end.fail(self, error.clone(), None);
            end.trouble.lock().write_off_flights();
        }
    }
}
