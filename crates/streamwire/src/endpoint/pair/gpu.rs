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
use crate::cuda::engine;
use crate::cuda::gpu::Gpu;
use crate::cuda::queue::Queue;
use crate::cuda::rounds::{self, CLOSE, COPY, ENTER, LEAVE, MANY, PREPARE, START, TEST, Task};
use crate::cuda::script::Script;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::Walk;
use crate::error::Result;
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

struct Writer<'a, 'b> {
    endpoint: &'a Endpoint,
    script: &'a mut Script<'b>,
}

impl Writer<'_, '_> {
    fn step(&mut self, end: &End, step: Step) -> Result<()> {
        let address = |name| std::ptr::from_ref(end.desk().token(name)) as u64;
        match step {
            Step::Raise(name) => self.script.memops.write_half(address(name), 1),
            Step::Lower(name) => self.script.memops.write_half(address(name), 0),
            Step::Await(name) => {
                self.script.wait(address(name), 1, || end.desk().token(name).lets_through())?
            }
            Step::Copy(partitions) if end.on_device() && end.cut.size > 0 => {
                self.script.flush()?;
                let buffer =
                    Walked { area: end.bytes.area(), walk: end.home.walk.as_ref().map_or(0, Walk::address) };
                let image = Walked::plain(Area::plain(end.image()));
                let (from, to) = if end.side == Side::Send { (buffer, image) } else { (image, buffer) };
                let bytes = end.cut.bytes(&partitions);
                // SAFETY: the end keeps all of it until its flights are over, and a graph keeps the end.
                unsafe {
                    match end.home.walk {
                        Some(_) => {
                            Put::copy(from, to, bytes, true).launch(self.script.gpu, self.script.stream)
                        }
                        None => engine::copy(self.script.stream, from.area, to.area, bytes),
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
        let is_timed = self.script.is_captured() && job.act.waits() && end.timing.lock().patience.is_some();
        is_timed.then(|| self.script.memops.write(parked, desk::PARKED));
        desk::steps(end.side, &job.act, &job.fresh, |step| {
            if result.is_ok()
                && (!job.by_kernels || job.act == Act::Prepare || matches!(step, Step::Await(_)))
            {
                result = self.step(end, step);
            }
        });
        is_timed.then(|| self.script.memops.write(parked, 0));
        result
    }

    /// `is_last` says that nothing follows them in the call.
    fn launch(&mut self, tasks: &[Task], is_last: bool) -> Result<()> {
        let (gpu, batches) = (self.script.gpu, tasks.len().div_ceil(MANY));
        for (index, batch) in tasks.chunks(MANY).enumerate() {
            // Blocks count each other at their first end, where another call may be marking partitions too.
            let counts = batch.len() == 1
                || batch[0].handle.state != batch[1].handle.state && batch[0].acts != ENTER | COPY | LEAVE;
            // SAFETY: each end keeps all that its handle names until its flights are over, and a graph keeps the end.
            let run = |stream, stamp| unsafe { rounds::run(gpu, stream, batch, stamp) };
            self.script.launch(is_last && index + 1 == batches && counts, run)?;
            self.script.stamp.reached = 0;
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
        if !waits && self.script.memops.is_empty() {
            // Nothing can need it before the end.
            self.script.stamp.reached = 0;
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
    let (over, queued) = Script::submit(gpu, queue, before, |script| {
        let mut points =
            after.iter().chain(clearings(jobs)).filter(|point| !Arc::ptr_eq(&point.lane, &queue.lane));
        points.try_for_each(|point| script.follow(point))?;
        Writer { endpoint, script }.queue(jobs)
    });
    queued.map(|()| over)
}

/// Adds jobs to a graph.
pub(super) fn capture(endpoint: &Endpoint, gpu: &Gpu, capture: &Capture, jobs: &[Job<'_>]) -> Result<()> {
    clearings(jobs).try_for_each(|point| capture.follow(point))?;
    Script::capture(gpu, capture, |script| Writer { endpoint, script }.queue(jobs))
}

/// Has a kernel answer whether an act would pass, and returns where the answer is in the desk.
pub(super) fn ask(endpoint: &Endpoint, gpu: &Gpu, job: &Job<'_>) -> Result<Point> {
    gpu.device.bind()?;
    let task = job.task(endpoint);
    let (over, queued) = Script::submit(
        gpu,
        &gpu.side()?,
        |_| (),
        |script| {
            script.stamp.reached = 0;
            Writer { endpoint, script }.launch(&[Task { acts: task.acts | TEST, ..task }], true)
        },
    );
    queued.map(|()| over)
}
