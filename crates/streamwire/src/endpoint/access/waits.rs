//! Waits for signals: of a thread, of a stream, in a graph and in a kernel.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use streamwire_proto::route::{Reach, Reason};

use super::Tenancy;
use super::census::signal_wait;
use super::exposure::{Books, Exposure, Stage};
use super::fuse::{Fault, Fuse};
use super::relay::{Relay, Step, Timer};
use super::signals::check_signal;
use crate::buffer::storage::Location;
use crate::cuda::access::{DOOR_LEN, RegionHandle, Wait};
use crate::cuda::capture::Capture;
use crate::cuda::gpu::{Gpu, Waits};
use crate::cuda::graveyard::Restless;
use crate::cuda::script::Script;
use crate::endpoint::block::Cue;
use crate::endpoint::submit::Target;
use crate::endpoint::trouble::Flight;
use crate::endpoint::vigil::{Subject, errand};
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::failure::{Era, Failure};
use crate::group::Numbering;
use crate::link::peer::Fate;
use crate::stream::cpu::Work;
use crate::stream::lane::Point;
use crate::{idle, interrupt};

pub(super) fn late() -> Error {
    Error::new(ErrorKind::Timeout, "the signal was not given in time")
}

/// What a wait is for. `peer` is the rank of the job whose end would make it hopeless.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub signal: usize,
    pub take: u32,
    pub peer: Option<u32>,
}

impl Wanted {
    pub(super) const NOTHING: Self = Self { signal: 0, take: 0, peer: None };
}

/// Why a wait is hopeless, and the grief that it would answer for.
type Despair = (Error, Option<Arc<Failure>>);

fn concede((error, grief): Despair) -> Error {
    grief.inspect(|grief| drop(grief.report()));
    error
}

/// How often a [`Watch`] runs.
#[derive(Clone, Copy)]
pub(super) enum Runs {
    /// With the deadline that its kernel has.
    Once(Option<Instant>),
    Repeatedly,
}

/// A wait that no thread of the program makes.
pub(super) struct Watch {
    pub fuse: Arc<Fuse>,
    pub wanted: Wanted,
    /// When it was called, unless it may run any number of times.
    era: Option<Era>,
    deadline: Option<Instant>,
    /// Where its stream reaches it, if it runs once.
    start: OnceLock<Point>,
    /// Set if a CPU waits on behalf of a CUDA stream.
    pub relay: Option<Relay<Timer>>,
    /// Why its kernels were last told to give up.
    despair: Mutex<Option<Despair>>,
    restless: Mutex<Option<Restless>>,
}

impl Watch {
    /// It is `relayed` if a CPU makes it for a CUDA stream.
    pub fn new(
        endpoint: &Endpoint,
        exposure: &Exposure,
        what: Operation,
        wanted: Wanted,
        runs: Runs,
        relayed: bool,
    ) -> Result<Arc<Self>> {
        let (era, deadline) = match runs {
            Runs::Once(deadline) => (Some(Era::now()), deadline),
            Runs::Repeatedly => (None, None),
        };
        Ok(Arc::new(Self {
            fuse: Fuse::new(endpoint, what, &exposure.group)?,
            wanted,
            era,
            deadline,
            relay: relayed.then(|| Relay::new(endpoint, era.is_none())).transpose()?,
            start: OnceLock::new(),
            despair: Mutex::default(),
            restless: Mutex::default(),
        }))
    }

    fn fly(&self, endpoint: &Endpoint, start: &Point) {
        self.fuse.fly(endpoint, self.start.get_or_init(|| start.clone()), true);
        self.trace(endpoint, start);
    }

    /// Follows the run of it that begins at `start`.
    fn trace(&self, endpoint: &Endpoint, start: &Point) {
        if let Some(tracer) = endpoint.tracer.get() {
            let span = tracer.begin_after(&self.fuse.what, 0, Some(&start.lane), std::slice::from_ref(start));
            tracer.end_at(span, Some(&start.lane.at(start.value + 1)), Arc::clone(&self.fuse) as _);
        }
    }

    /// How far its stream's clock is from reaching it. It is over if that is below zero.
    pub fn distance(&self) -> i64 {
        self.start.get().map_or(0, |start| start.value as i64 - start.lane.now() as i64)
    }

    pub fn repeats(&self) -> bool {
        self.era.is_none()
    }

    pub fn is_relayed(&self) -> bool {
        self.relay.is_some()
    }

    fn step(&self, endpoint: &Endpoint, exposure: &Exposure, timer: &mut Timer) -> Result<Step> {
        if self.fuse.has_failed() {
            return Ok(Step::Stuck);
        }
        let Wanted { signal, take, peer } = self.wanted;
        match exposure.attempt(endpoint, &[signal], take, peer, self.era.unwrap_or_else(Era::now))? {
            Some(_) => Ok(Step::Done),
            None if timer.has_run_out() => Err(late()),
            None => Ok(Step::Stuck),
        }
    }

    /// Does a CPU's part, and says whether there was any.
    pub fn tend(&self, endpoint: &Endpoint, exposure: &Exposure) -> bool {
        let served = match (&self.relay, self.fuse.fault()) {
            (_, Some(Fault::Starved)) => Err(self.despair.lock().clone().map_or_else(late, concede)),
            (_, Some(Fault::Other(error))) => Err(error),
            (Some(relay), None) => relay.serve(|timer| self.step(endpoint, exposure, timer)),
            (None, None) => Ok(false),
        };
        let moved = served.unwrap_or_else(|error| {
            self.fuse.blow(endpoint, error, None);
            true
        });
        self.fuse.try_release(|| self.disarm()) | moved
    }

    /// Tells its kernels whether there is still hope.
    pub fn reconsider(&self, endpoint: &Endpoint, exposure: &Exposure, now: Instant) {
        if self.wanted.take == 0 || self.relay.is_some() {
            return;
        }
        let overdue = self.deadline.is_some_and(|deadline| deadline <= now).then(|| (late(), None));
        let despair =
            exposure.despair(endpoint, self.wanted.peer, self.era.unwrap_or_else(Era::now)).or(overdue);
        let is_hopeless = despair.map(|despair| *self.despair.lock() = Some(despair)).is_some();
        self.fuse.set_ended(is_hopeless);
    }

    /// Whether a stream may be about to need a CPU for it.
    pub fn needs_service(&self) -> bool {
        let is_awaited =
            self.relay.as_ref().is_some_and(|relay| !relay.is_idle()) || self.despair.lock().is_some();
        let may_run = || {
            self.fuse.has_flights() || self.relay.is_some() && self.fuse.strangers.load(Ordering::Acquire) > 0
        };
        is_awaited && !self.fuse.is_released() && may_run()
    }

    pub fn disarm(&self) {
        self.relay.iter().for_each(Relay::disarm);
        self.restless.lock().take();
    }
}

/// A graph's wait.
struct Standing {
    endpoint: Arc<Endpoint>,
    exposure: Weak<Exposure>,
    watch: Arc<Watch>,
}

impl Tenancy for Standing {
    fn admit(&self) -> Result<Option<Box<dyn Any>>> {
        self.watch.fuse.outcome()?;
        let open = self.exposure.upgrade().map_or_else(|| Err(closed()), |exposure| exposure.check_open());
        open.map(|()| None).map_err(|error| error.during(self.watch.fuse.what))
    }

    fn launched(&self, start: &Point) {
        self.watch.fuse.take_off(&self.endpoint, Flight::of_graph(start));
        self.watch.trace(&self.endpoint, start);
        self.watch.relay.is_some().then(|| self.endpoint.wake_regions());
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        self.watch.fuse.strangers.store(0, Ordering::Release);
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the region is closed")
}

impl Exposure {
    fn check_open(&self) -> Result<()> {
        (self.books.lock().stage == Stage::Open).then_some(()).ok_or_else(closed)
    }

    /// Why nothing more is to be expected from `peer`, for a wait that was called in `era`.
    fn despair(&self, endpoint: &Endpoint, peer: Option<u32>, era: Era) -> Option<Despair> {
        let books = self.books.lock();
        let concerns = |(rank, grief): &&(u32, Arc<Failure>)| {
            peer.is_none_or(|peer| peer == *rank) && !grief.was_seen_by(era)
        };
        if let Some((_, grief)) = books.griefs.iter().find(concerns) {
            return Some((grief.error().clone(), Some(Arc::clone(grief))));
        }
        let is_seated =
            |rank| books.places.range((rank, 0)..=(rank, u64::MAX)).any(|(_, place)| place.is_active());
        let is_closing = endpoint.regions.closing.load(Ordering::Acquire);
        let has_ended =
            |rank| endpoint.fate_of(rank).get() != Fate::Alive || rank == endpoint.rank && is_closing;
        let is_silent = |rank| has_ended(rank) && !is_seated(rank);
        let mut others = endpoint.members(&self.group).filter(|&rank| rank != endpoint.rank);
        // Alone, a rank can still hear from itself, until it closes.
        let last = peer.or(others.clone().next()).unwrap_or(endpoint.rank);
        let is_hopeless =
            is_silent(last) && (peer.is_some() || !is_seated(endpoint.rank) && others.all(is_silent));
        let silent = is_hopeless.then_some(last);
        let loss = silent.map(|rank| endpoint.fate_of(rank).loss(rank));
        loss.or((books.stage == Stage::Closed).then(closed)).map(|error| (error, None))
    }

    /// Takes from the first of some signals that has enough, or fails if none ever will.
    fn attempt(
        &self,
        endpoint: &Endpoint,
        signals: &[usize],
        take: u32,
        peer: Option<u32>,
        era: Era,
    ) -> Result<Option<usize>> {
        let look = || signals.iter().copied().find(|&signal| self.take(signal, take.into()));
        let found = look();
        match found.map_or_else(|| self.despair(endpoint, peer, era), |_| None) {
            // Its last signal may have come since.
            Some(despair) => look().map(Some).ok_or_else(|| concede(despair)),
            None => Ok(found),
        }
    }

    /// Checks a call, and connects to the ranks whose end it has to notice.
    fn admit(
        &self,
        endpoint: &Endpoint,
        call: &Call<'_>,
        signals: &[usize],
        what: Operation,
    ) -> Result<Reach> {
        signals.iter().try_for_each(|&signal| check_signal(signal, self.signals))?;
        endpoint.state.lock().admit(what)?;
        self.check_open()?;
        endpoint.reach_of(&self.group, what.peer, call.deadline)
    }

    /// A thread's wait for any of some signals. Unless the call blocks, it looks only once.
    pub fn wait_any(
        &self,
        endpoint: &Endpoint,
        call: &Call<'_>,
        signals: &[usize],
        take: u32,
        peer: Option<u32>,
    ) -> Result<Option<usize>> {
        let (what, era) = (call.operation(&self.group, false, peer, None), Era::now());
        let wait = || {
            if signals.is_empty() {
                return Err(Error::invalid("the list of signals is empty"));
            }
            self.admit(endpoint, call, signals, what)?;
            let about = || vec![Subject::Call(signal_wait(&what, signals[0]).into())];
            endpoint.block_for(about, Cue::Anything, call.deadline, |state| {
                match self.attempt(endpoint, signals, take, peer, era) {
                    Ok(None) if state.refusal.is_some() => state.refusal.clone().map(Err),
                    Ok(None) if call.blocking => interrupt::is_late(call.deadline).then(|| Err(late())),
                    outcome => Some(outcome),
                }
            })
        };
        let tracer = endpoint.tracer.get().filter(|_| call.blocking);
        let span = tracer.map(|tracer| tracer.begin_after(&what, 0, None, &[]));
        let outcome = wait().map_err(|error| self.group.error(error).during(what));
        if let Some((tracer, span)) = tracer.zip(span) {
            outcome.as_ref().map_or_else(|error| tracer.fail(span, error, false), |_| tracer.finish(span));
        }
        outcome
    }

    /// A stream's wait.
    pub fn queue_wait(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        call: &Call<'_>,
        wanted: Wanted,
    ) -> Result<()> {
        let what = call.operation(&self.group, false, wanted.peer, None);
        self.try_queue_wait(endpoint, call, what, wanted)
            .map_err(|error| self.group.error(error).during(what))
    }

    fn try_queue_wait(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        call: &Call<'_>,
        what: Operation,
        wanted: Wanted,
    ) -> Result<()> {
        let target = Target::or_capture(endpoint, call.stream)?;
        if let Some(failure) = target.lane().and_then(|lane| lane.next().failure()) {
            return Err(failure.report());
        }
        let reach = self.admit(endpoint, call, &[wanted.signal], what)?;
        if wanted.take == 0 {
            return Ok(());
        }
        let by_kernel =
            self.counters.is_some() && endpoint.gpu.as_ref().is_some_and(|gpu| gpu.waits == Waits::InKernels);
        let watch = |runs, relayed| Watch::new(endpoint, self, what, wanted, runs, relayed);
        match (&target, &endpoint.gpu) {
            (Target::Cuda(queue), Some(gpu)) => {
                let watch = self.enlist(watch(Runs::Once(call.deadline), !by_kernel)?)?;
                let before = |start: &Point| watch.fly(endpoint, start);
                let body = |script: &mut Script<'_>| {
                    self.write_wait(endpoint, script, &watch, Timer::until(call.deadline), None)
                };
                let (over, queued) = Script::submit(gpu, queue, before, body);
                queued.inspect_err(|error| watch.fuse.blow(endpoint, error.clone(), None))?;
                let is_served = reach.shared.is_err() || reach.device_read == Err(Reason::NoPeerAccess);
                if is_served && matches!(self.bytes.location, Location::Device(_)) {
                    endpoint.spare_copier(queue, &over, &watch.fuse, call.deadline);
                }
                Ok(())
            }
            (Target::Captured(capture), Some(gpu)) => {
                Script::check_capture(gpu)?;
                let watch = self.enlist(watch(Runs::Repeatedly, !by_kernel)?)?;
                self.capture_wait(endpoint, gpu, capture, watch, call.deadline)
            }
            (Target::Cpu(stream), _) => {
                let (watch, mut turn) = (self.enlist(watch(Runs::Once(None), false)?)?, stream.lane().turn());
                watch.fly(endpoint, &stream.lane().next());
                let (endpoint, exposure, timer) =
                    (Arc::clone(endpoint), Arc::clone(self), Timer::until(call.deadline));
                stream.push(
                    &mut turn,
                    Work::Closure(Box::new(move || exposure.see_through(&endpoint, &watch, timer))),
                );
                Ok(())
            }
            _ => unreachable!("the call has a stream"),
        }
    }

    fn enlist(&self, watch: Arc<Watch>) -> Result<Arc<Watch>> {
        let Books { stage: Stage::Open, watches, .. } = &mut *self.books.lock() else { return Err(closed()) };
        if watches.len() == watches.capacity() {
            watches.retain(|watch| Arc::strong_count(watch) > 1 || watch.fuse.has_flights());
        }
        watches.push(Arc::clone(&watch));
        Ok(watch)
    }

    /// On a CPU stream.
    fn see_through(&self, endpoint: &Endpoint, watch: &Watch, mut timer: Timer) {
        let step = || watch.step(endpoint, self, &mut timer);
        endpoint.see_through(&watch.fuse, None, None, step);
        idle::poll_until(|| !watch.fuse.has_failed() || watch.fuse.is_released());
    }

    fn capture_wait(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        gpu: &Gpu,
        capture: &Capture,
        watch: Arc<Watch>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        watch.fuse.strangers.store(capture.is_foreign().into(), Ordering::Release);
        let standing = Standing {
            endpoint: Arc::clone(endpoint),
            exposure: Arc::downgrade(self),
            watch: Arc::clone(&watch),
        };
        capture.recording.contents.lock().tenancies.push(Box::new(standing));
        self.counters.iter().try_for_each(|(_, cleared)| capture.follow(cleared))?;
        let patience = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let body = |script: &mut Script<'_>| {
            self.write_wait(endpoint, script, &watch, Timer::for_graph(deadline), patience)
        };
        Script::capture(gpu, capture, body).map(|()| endpoint.stir_regions())
    }

    fn write_wait(
        &self,
        endpoint: &Endpoint,
        script: &mut Script<'_>,
        watch: &Watch,
        timer: Timer,
        patience: Option<Duration>,
    ) -> Result<()> {
        if let Some(relay) = &watch.relay {
            return relay.hand_over(endpoint, script, timer);
        }
        if let Some((_, cleared)) = self.counters.as_ref().filter(|_| !script.is_captured()) {
            script.follow(cleared)?;
        }
        let (gpu, Wanted { signal, take, .. }) = (script.gpu, watch.wanted);
        let region = self.handle_for(gpu, watch, patience)?;
        let (signal, take) = (signal as u64, take.into());
        // SAFETY: the region keeps all that the handle names until the watch's flights, and its graph, are over.
        script
            .launch(true, |stream, stamp| unsafe { Wait { region, signal, take, stamp }.launch(gpu, stream) })
    }

    fn handle_for(&self, gpu: &Gpu, watch: &Watch, patience: Option<Duration>) -> Result<RegionHandle> {
        self.tallies.block.memory.pin()?;
        Ok(RegionHandle {
            counters: self.counters.as_ref().map_or(0, |(block, _)| block.address() + DOOR_LEN),
            tallies: self.tallies.block.address() as u64,
            claims: self.tallies.claims_address(),
            fuse: watch.fuse.address()?,
            failure_seen: gpu.failure_seen(),
            patience: patience.map_or(0, |time| time.as_nanos().clamp(1, u64::MAX.into()) as u64),
            signals: self.signals as u64,
            unused: 0,
        })
    }

    /// A handle whose waits may each take as long as the call has.
    pub fn device_handle(&self, endpoint: &Endpoint, call: &Call<'_>) -> Result<RegionHandle> {
        let (Some(gpu), Some((_, cleared))) = (&endpoint.gpu, &self.counters) else {
            return Err(Error::invalid(
                "kernels can wait only at a region in device memory, and not under the no-sm engine",
            ));
        };
        let what = Operation { call: "wait in a kernel", ..call.operation(&self.group, false, None, None) };
        let patience = call.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.admit(endpoint, call, &[], what)?;
        let is_over =
            || (cleared.is_reached() || interrupt::is_late(call.deadline)).then(|| cleared.is_reached());
        if !endpoint.attend(Some(&errand(call.name, None)), call.deadline, is_over) {
            return Err(Error::new(ErrorKind::Timeout, "the GPU did not clear the region's signals in time"));
        }
        let mut handle = self.handle.lock();
        let watch = match handle.take_if(|watch| !watch.fuse.has_failed()) {
            Some(watch) => watch,
            None => {
                let wanted = Wanted { take: 1, ..Wanted::NOTHING };
                let watch = Watch::new(endpoint, self, what, wanted, Runs::Repeatedly, false)?;
                // Kernels may still have the last one's address.
                handle.take().inspect(|failed| failed.fuse.retire());
                watch.fuse.strangers.store(1, Ordering::Release);
                *watch.restless.lock() = Some(Restless::new());
                self.enlist(watch)?
            }
        };
        gpu.device.bind()?;
        self.handle_for(gpu, handle.insert(watch), patience)
    }
}
