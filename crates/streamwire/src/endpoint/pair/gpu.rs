//! Queues the acts of ends on a CUDA stream: as kernels, or as memory operations and engine copies.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use streamwire_proto::desk::{self, Act, Step};
use streamwire_proto::pairing::Side;

use super::end::End;
use crate::buffer::area::Area;
use crate::cuda::access::{Put, Walked};
use crate::cuda::capture::Capture;
use crate::cuda::device::RawStream;
use crate::cuda::gpu::{Gpu, Waits};
use crate::cuda::queue::{Memops, Queue};
use crate::cuda::rounds::{self, CLOSE, COPY, ENTER, LEAVE, MANY, PREPARE, START, Stamp, TEST, Task};
use crate::cuda::{engine, graveyard};
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Walk;
use crate::error::{Error, Result};
use crate::idle::poll_until;
use crate::stream::lane::Point;

/// One act of one end.
#[derive(Clone)]
pub(super) struct Job<'a> {
    pub end: &'a Arc<End>,
    pub act: Act,
    /// See [`desk::steps`].
    pub fresh: SmallVec<[Range<usize>; 1]>,
    /// The end's state is in device memory, so kernels do all of its acts.
    pub by_kernels: bool,
}

impl Job<'_> {
    fn task(&self, endpoint: &Endpoint) -> Task {
        let (acts, partitions) = match (&self.act, self.end.side) {
            (Act::Start, _) => (START, 0..0),
            (Act::Prepare, _) => (PREPARE, 0..0),
            (Act::Ready(partitions) | Act::Arrived(partitions), _) => {
                (ENTER | COPY | LEAVE, partitions.clone())
            }
            (Act::Wait, Side::Send) => (CLOSE, 0..0),
            (Act::Wait, Side::Receive) => (ENTER | COPY | LEAVE | CLOSE, self.end.cut.all()),
        };
        let (first, last) = (partitions.start as u32, partitions.end as u32);
        let mut handle = self.end.handle(endpoint);
        // Its kernels would have no other reason to look at the gate.
        handle.flags |= if self.end.has_failed() { rounds::WARY } else { 0 };
        Task { handle, acts, first, last, blocks: 1 }
    }
}

type Tasks = SmallVec<[Task; 8]>;

/// The tasks of some jobs. Different acts of one end are one task.
fn tasks<'a>(endpoint: &Endpoint, jobs: impl Iterator<Item = &'a Job<'a>>) -> Tasks {
    let mut tasks = Tasks::new();
    for next in jobs.map(|job| job.task(endpoint)) {
        match tasks
            .last_mut()
            .filter(|last| last.handle.state == next.handle.state && last.acts & next.acts == 0)
        {
            Some(last) if next.first == next.last => last.acts |= next.acts,
            Some(last) => *last = Task { acts: last.acts | next.acts, ..next },
            None => tasks.push(next),
        }
    }
    tasks
}

struct Writer<'a> {
    endpoint: &'a Endpoint,
    gpu: &'a Gpu,
    stream: RawStream,
    memops: Memops,
    /// What has yet to be stored in the stream's clock.
    stamp: Stamp,
    /// It is a graph's, whose waits tell the CPU that they are under way.
    captured: bool,
    has_unwatched_wait: bool,
}

impl<'a> Writer<'a> {
    fn new(endpoint: &'a Endpoint, gpu: &'a Gpu, stream: RawStream, stamp: Stamp) -> Self {
        let captured = stamp.clock == 0;
        let memops = if captured { Memops::for_graph() } else { Memops::default() };
        Self { endpoint, gpu, stream, memops, stamp, captured, has_unwatched_wait: false }
    }

    /// Makes the stream, or this thread in its place, wait until a word of host memory is at least `value`.
    fn wait(&mut self, address: u64, value: u64, is_over: impl Fn() -> bool) -> Result<()> {
        if self.stamp.reached != 0 {
            self.memops.write(self.stamp.clock, std::mem::take(&mut self.stamp.reached));
        }
        self.has_unwatched_wait = true;
        if self.gpu.waits != Waits::OnTheHost {
            self.memops.wait(address, value);
            return Ok(());
        }
        self.memops.flush(self.stream).map(|()| poll_until(is_over))
    }

    fn follow(&mut self, point: &Point) -> Result<()> {
        if point.is_reached() {
            Ok(())
        } else {
            self.wait(point.lane.clock_address()?, point.value, || point.is_reached())
        }
    }

    fn step(&mut self, end: &End, step: Step) -> Result<()> {
        let address = |name| std::ptr::from_ref(end.desk().token(name)) as u64;
        match step {
            Step::Raise(name) => self.memops.write_half(address(name), 1),
            Step::Lower(name) => self.memops.write_half(address(name), 0),
            Step::Await(name) => self.wait(address(name), 1, || end.desk().token(name).lets_through())?,
            Step::Copy(partitions) if end.on_device() && end.cut.size > 0 => {
                self.memops.flush(self.stream)?;
                let buffer =
                    Walked { area: end.bytes.area(), walk: end.home.walk.as_ref().map_or(0, Walk::address) };
                let image = Walked::plain(Area::plain(end.image()));
                let (from, to) = if end.side == Side::Send { (buffer, image) } else { (image, buffer) };
                let bytes = end.cut.bytes(&partitions);
                // SAFETY: the end keeps all of it until its flights are over, and a graph keeps the end.
                unsafe {
                    match end.home.walk {
                        Some(_) => Put::copy(from, to, bytes, true).launch(self.gpu, self.stream),
                        None => engine::copy(self.stream, from.area, to.area, bytes),
                    }
                }?;
            }
            Step::Copy(_) => {}
        }
        Ok(())
    }

    /// Queues the steps of a job. If kernels do its acts, that is only its waits, which they then find over.
    fn steps(&mut self, job: &Job<'_>) -> Result<()> {
        let (end, mut result) = (job.end, Ok(()));
        let parked = end.desk().head.reports.parked.as_ptr() as u64;
        let is_timed = self.captured && job.act.waits() && end.trouble.lock().patience.is_some();
        is_timed.then(|| self.memops.write(parked, desk::PARKED));
        desk::steps(end.side, &job.act, &job.fresh, |step| {
            if result.is_ok()
                && (!job.by_kernels || job.act == Act::Prepare || matches!(step, Step::Await(_)))
            {
                result = self.step(end, step);
            }
        });
        is_timed.then(|| self.memops.write(parked, 0));
        result
    }

    /// `is_last` says that nothing follows them in the call.
    fn launch(&mut self, tasks: &[Task], is_last: bool) -> Result<()> {
        let batches = tasks.len().div_ceil(MANY);
        for (index, batch) in tasks.chunks(MANY).enumerate() {
            self.memops.flush(self.stream)?;
            // Blocks count each other at their first end, where another call may be marking partitions too.
            let counts = batch.len() == 1
                || batch[0].handle.state != batch[1].handle.state && batch[0].acts != ENTER | COPY | LEAVE;
            let finished = if is_last && index + 1 == batches && counts { self.stamp.finished } else { 0 };
            // SAFETY: each end keeps all that its handle names until its flights are over, and a graph keeps the end.
            unsafe { rounds::run(self.gpu, self.stream, batch, Stamp { finished, ..self.stamp }) }?;
            self.stamp = Stamp { reached: 0, finished: self.stamp.finished - finished, ..self.stamp };
        }
        Ok(())
    }

    /// The jobs of each end are together and in order. No wait is queued ahead of an act that waits for nothing.
    fn queue(&mut self, jobs: &[Job<'_>]) -> Result<()> {
        for job in jobs {
            job.end.home.host.memory.pin()?;
            job.end.on_gpu.store(true, Ordering::SeqCst);
        }
        let all = tasks(self.endpoint, jobs.iter().filter(|job| job.end.may_link));
        let waits = jobs.iter().any(|job| job.act.waits());
        let is_mixed = waits && jobs.iter().any(|job| !job.act.waits());
        let fits = all.len() <= MANY && !all.iter().any(Task::is_long);
        if !waits && self.memops.is_empty() {
            // Nothing can need it before the end.
            self.stamp.reached = 0;
        }
        if jobs.iter().all(|job| job.end.may_link) && (fits || !is_mixed) {
            return self.launch(&all, true);
        }
        for phase in [false, true] {
            let jobs = || jobs.iter().filter(|job| job.act.waits() == phase);
            jobs().filter(|job| !job.end.may_link).try_for_each(|job| self.steps(job))?;
            let by_kernels =
                jobs().filter(|job| job.end.may_link || job.by_kernels && job.act != Act::Prepare);
            self.launch(&tasks(self.endpoint, by_kernels), phase == waits)?;
        }
        Ok(())
    }

    /// Must be called even after an error, or whatever waits for the stream would hang.
    fn finish(&mut self) -> Result<()> {
        if self.stamp.finished != 0 {
            self.memops.write(self.stamp.clock, self.stamp.finished);
        }
        self.memops.flush(self.stream)
    }
}

fn clearings<'a>(jobs: &'a [Job<'_>]) -> impl Iterator<Item = &'a Point> {
    let devices = jobs.iter().filter_map(|job| job.end.home.device.get());
    devices.map(|device| &device.cleared).filter(|point| !point.is_reached())
}

/// Queues jobs after some points, and returns where they are over. `before` gets the point at which they start.
pub(super) fn submit(
    endpoint: &Endpoint,
    gpu: &Gpu,
    queue: &Queue,
    after: &[Point],
    jobs: &[Job<'_>],
    before: impl FnOnce(&Point),
) -> Result<Point> {
    let (clock, mut turn) = (queue.lane.clock_address()?, queue.lane.turn());
    before(&queue.lane.next());
    let _queueing = graveyard::disturb();
    let reached = turn.issue();
    let mut writer =
        Writer::new(endpoint, gpu, queue.stream, Stamp { clock, reached, finished: reached + 1 });
    let mut points =
        after.iter().chain(clearings(jobs)).filter(|point| !Arc::ptr_eq(&point.lane, &queue.lane));
    let queued = points.try_for_each(|point| writer.follow(point)).and_then(|()| writer.queue(jobs));
    if writer.has_unwatched_wait {
        *turn.unwatched_until = reached + 1;
    }
    writer.finish().and(queued).map(|()| queue.lane.at(reached + 1))
}

/// Fails if this rank's waits cannot be part of a graph.
pub(super) fn check_capture(gpu: &Gpu) -> Result<()> {
    match gpu.waits {
        Waits::OnTheHost => Err(Error::invalid(
            "ranks that are threads need four hardware queues each to be in a graph: raise CUDA_DEVICE_MAX_CONNECTIONS",
        )),
        _ => Ok(()),
    }
}

/// Adds jobs to a graph.
pub(super) fn capture(endpoint: &Endpoint, gpu: &Gpu, capture: &Capture, jobs: &[Job<'_>]) -> Result<()> {
    clearings(jobs).try_for_each(|point| capture.follow(point))?;
    let mut writer = Writer::new(endpoint, gpu, capture.stream, Stamp::default());
    let queued = writer.queue(jobs);
    writer.finish().and(queued)
}

/// Has a kernel answer whether an act would pass, and returns where the answer is in the desk.
pub(super) fn ask(endpoint: &Endpoint, gpu: &Gpu, job: &Job<'_>) -> Result<Point> {
    gpu.device.bind()?;
    let (queue, task) = (gpu.side()?, job.task(endpoint));
    let (clock, mut turn) = (queue.lane.clock_address()?, queue.lane.turn());
    let _queueing = graveyard::disturb();
    let finished = turn.issue() + 1;
    let mut writer = Writer::new(endpoint, gpu, queue.stream, Stamp { clock, reached: 0, finished });
    let queued = writer.launch(&[Task { acts: task.acts | TEST, ..task }], true);
    writer.finish().and(queued).map(|()| queue.lane.at(finished))
}
