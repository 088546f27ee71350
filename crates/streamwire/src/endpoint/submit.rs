//! Queues the GPU steps of matched operations, and a CPU stream's wait for them.

use std::mem::take;
use std::sync::Arc;

use smallvec::SmallVec;
use streamwire_proto::bell::Urgency;
use streamwire_proto::plan::{Plan, Worker};
use streamwire_proto::schedule::{self, Form, Order, Phase};
use streamwire_proto::shape::Shape;
use streamwire_proto::step::Steps;

use super::Endpoint;
use super::bind::Unbound;
use super::handle::Errand;
use super::op::{OpId, Role};
use super::state::State;
use crate::buffer::uses::Dependencies;
use crate::cuda::capture::Capture;
use crate::cuda::gpu::{Gpu, Waits};
use crate::cuda::import::Import;
use crate::cuda::queue::{self, Queue};
use crate::cuda::submission::{Bindings, Submission};
use crate::error::{Error, Result};
use crate::idle;
use crate::stream::Stream;
use crate::stream::cpu::{self, CpuStream};
use crate::stream::lane::{Lane, Point, Turn};

/// What orders a call.
pub(super) enum Target<'a> {
    Host,
    Cpu(&'a CpuStream),
    Cuda(Queue),
    Captured(Capture),
}

/// A call's turn on its stream.
pub(super) struct Held<'a> {
    pub turn: Option<Turn<'a>>,
    /// As it was before the call's operations were made: a wait that has passed since may have failed them.
    pub wary: bool,
}

impl<'a> Target<'a> {
    pub fn new(endpoint: &Endpoint, stream: Option<Stream<'a>>) -> Result<Self> {
        match Self::or_capture(endpoint, stream)? {
            Self::Captured(_) => Err(Capture::refusal()),
            target => Ok(target),
        }
    }

    /// For a call that can be part of a graph.
    pub fn or_capture(endpoint: &Endpoint, stream: Option<Stream<'a>>) -> Result<Self> {
        let stream = match stream {
            None => return Ok(Self::Host),
            Some(Stream::Cpu(stream)) => return Ok(Self::Cpu(stream)),
            Some(Stream::Cuda(stream)) => stream,
        };
        let gpu = endpoint
            .gpu
            .as_ref()
            .ok_or_else(|| Error::invalid("it names a CUDA stream, and this rank uses no GPU"))?;
        let queue = Queue::or_capture(stream)?;
        if queue.as_ref().map_or(Ok(stream.context().cu_ctx()), Queue::context)?
            != gpu.device.context.cu_ctx()
        {
            return Err(Error::invalid(format_args!(
                "the stream belongs to another device or context than this rank's, the primary context of GPU {}",
                gpu.device.info.ordinal
            )));
        }
        let queue = match queue {
            Ok(queue) => queue,
            Err(capture) => return Ok(Self::Captured(capture)),
        };
        // Pinned now, so that nothing can keep a submission from ending once it is counted on.
        queue.lane.clock_address()?;
        Ok(Self::Cuda(queue))
    }

    pub fn lane(&self) -> Option<&Arc<Lane>> {
        match self {
            Self::Host | Self::Captured(_) => None,
            Self::Cpu(stream) => Some(stream.lane()),
            Self::Cuda(queue) => Some(&queue.lane),
        }
    }

    pub fn turn(&self) -> Held<'_> {
        let turn = self.lane().map(Lane::turn);
        // The first test spares a look at a clock that a GPU is writing.
        let wary = queue::any_wait_in_a_graph()
            || turn
                .as_ref()
                .is_some_and(|turn| *turn.unwatched_until > 0 && turn.lane.now() < *turn.unwatched_until);
        Held { turn, wary }
    }
}

/// What a call takes from an operation to queue its steps with the endpoint unlocked.
#[derive(Default)]
pub(super) struct Work {
    pub id: OpId,
    /// Empty if it has no GPU steps, or has failed.
    plan: Option<Plan>,
    bindings: Bindings,
    shape: Option<Arc<Shape>>,
    unbound: Unbound,
    behind: Dependencies,
    moved: Option<Point>,
    sides: SmallVec<[Point; 1]>,
    import: Option<Arc<Import>>,
    /// After [`Endpoint::submit`], the failure that a stream-ordered call has to return.
    pub error: Option<Error>,
}

impl Endpoint {
    /// Queues the work of a call: all phases if it `starts` its operations, and otherwise their wait. The
    /// operations have been marked as submitting, and are no longer so afterwards.
    pub(super) fn submit(
        self: &Arc<Self>,
        form: Form,
        target: &Target<'_>,
        held: &mut Held<'_>,
        works: &mut [Work],
        starts: bool,
    ) {
        if works.is_empty() {
            return;
        }
        let waits = form.blocking || !starts;
        let mut end = None;
        if let (Target::Cpu(stream), Some(turn)) = (target, &mut held.turn) {
            let errand = Errand::new(self, works.iter().map(|work| work.id), waits);
            end = Some(stream.push(turn, cpu::Work::Errand(errand)));
        }
        let mut error = None;
        if let Some(gpu) = self.gpu.as_ref().filter(|_| works.iter().any(|work| work.plan.is_some())) {
            let phases = [(starts, Phase::Announce), (starts, Phase::Move), (waits, Phase::Finish)];
            let phases = phases.into_iter().filter_map(|(wanted, phase)| wanted.then_some(phase));
            // A CUDA stream's context is current already.
            let bound = if form.order == Order::CudaStream { Ok(()) } else { gpu.device.bind() };
            match bound.and_then(|()| self.queue_steps(gpu, form, target, held, works, phases)) {
                Ok(point) => end = point.or(end),
                Err(cause) => error = Some(cause),
            }
        }

        let mut state = self.state.lock();
        for work in works.iter_mut() {
            state.commit(self, work, end.as_ref(), waits, error.clone());
        }
        if form.order != Order::Host {
            if !state.doomed.is_empty() {
                state.tend(self);
            }
            for work in works {
                let op = state.op(work.id);
                work.error = op.failed.as_ref().map(|failed| failed.report());
                // From here on a failure is the stream's, and comes out of a later call.
                op.has_waiter &= !waits;
            }
        }
        self.hand_over(&state);
        // A CPU stream may be asleep, waiting for this call to be through.
        idle::ring(&self.shared.control().callers, Urgency::Urgent);
    }

    /// Returns the end of the work on the caller's CUDA stream.
    fn queue_steps(
        &self,
        gpu: &Gpu,
        form: Form,
        target: &Target<'_>,
        held: &mut Held<'_>,
        works: &mut [Work],
        phases: impl Iterator<Item = Phase>,
    ) -> Result<Option<Point>> {
        for work in works.iter_mut() {
            let Work { unbound, bindings, import, .. } = work;
            if let Err(error) = take(unbound).resolve(self, gpu, bindings, import) {
                (work.plan, work.error) = (None, Some(error));
            }
        }
        let meanwhile = || _ = self.pass(&mut self.state.lock(), true);
        let mut caller = match (target, &mut held.turn) {
            (Target::Cuda(queue), Some(turn)) => {
                Some(Submission::begin(gpu, queue, turn, gpu.waits, held.wary, &meanwhile)?)
            }
            _ => None,
        };
        let queue_all = || -> Result<()> {
            for phase in phases {
                if phase == Phase::Announce
                    && works.iter().filter_map(|work| work.plan.as_ref()).any(|plan| form.needs_mark(plan))
                {
                    caller.as_mut().map_or(Ok(()), Submission::mark)?;
                }
                for work in works.iter_mut() {
                    work.queue(gpu, form, phase, caller.as_mut(), &meanwhile)?;
                }
            }
            Ok(())
        };
        let queued = queue_all();
        let end =
            caller.as_mut().zip(held.turn.as_mut()).map(|(caller, turn)| caller.finish(turn)).transpose()?;
        if let Err(error) = queued {
            works.iter_mut().for_each(|work| work.error = Some(error.clone()));
        }
        Ok(end)
    }
}

impl Work {
    fn queue(
        &mut self,
        gpu: &Gpu,
        form: Form,
        phase: Phase,
        caller: Option<&mut Submission<'_>>,
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        let Some(plan) = &self.plan else { return Ok(()) };
        let steps = form.steps(phase, plan);
        if steps.is_empty() && self.moved.is_none() {
            return Ok(());
        }
        match (form.queue(phase, plan.worker), caller) {
            (schedule::Queue::Caller, Some(caller)) => {
                if let Some(moved) = self.moved.as_ref().filter(|_| phase == Phase::Finish) {
                    caller.follow(moved)?;
                }
                // SAFETY: the operation keeps all that its bindings name until its flights have landed.
                unsafe { caller.run(steps, &self.bindings, self.shape.as_deref()) }
            }
            // A waiting thread comes back for these, as a call that does not start them.
            (schedule::Queue::WhenDue, _) if form.blocking => Ok(()),
            _ if steps.is_empty() => Ok(()),
            (_, caller) => {
                caller.map_or(Ok(()), Submission::flush)?;
                let side = gpu.side()?;
                let mut turn = side.lane.turn();
                // A kernel that polls would take SMs from the work that this is meant to overlap.
                let waits = if gpu.waits == Waits::InKernels { Waits::InTheStream } else { gpu.waits };
                let mut submission = Submission::begin(gpu, &side, &mut turn, waits, true, meanwhile)?;
                let queued =
                    self.behind.iter().try_for_each(|point| submission.follow(point)).and_then(|()| {
                        // SAFETY: as above.
                        unsafe { submission.run(steps, &self.bindings, self.shape.as_deref()) }
                    });
                let end = submission.finish(&mut turn)?;
                if phase == Phase::Move && plan.worker == Worker::Gpu {
                    self.moved = Some(end.clone());
                }
                self.sides.push(end);
                queued
            }
        }
    }
}

impl State {
    /// Adds the work of an operation that has just been matched or posted. One that needs none is left to run.
    pub fn take_work(&mut self, endpoint: &Endpoint, id: OpId, works: &mut Vec<Work>) {
        let op = self.op(id);
        let (form, live, before) = (op.form, op.is_live(), works.len());
        if let Some(mut transfer) = op.transfer.take_if(|_| live) {
            if form.order != Order::CudaStream && transfer.role == Role::Offer {
                // All that is left is a wait, which needs no GPU.
                transfer.plan.cpu.extend(transfer.plan.finish.drain(..));
            }
            transfer.finish_due =
                !transfer.plan.finish.is_empty() && (!form.blocking || form.order == Order::Host);
            if form.order == Order::CudaStream || transfer.plan.gpu_steps().next().is_some() {
                let (unbound, bindings) = (endpoint.bind(op, &mut transfer), transfer.bindings);
                let Plan { worker, announce, moves, finish, .. } = &mut transfer.plan;
                let finish = if transfer.finish_due { Steps::new() } else { take(finish) };
                let plan = Plan {
                    worker: *worker,
                    announce: take(announce),
                    moves: take(moves),
                    finish,
                    cpu: Steps::new(),
                };
                let aside = form.order != Order::CudaStream || !plan.moves.is_empty();
                let behind = if aside { op.behind.clone() } else { Dependencies::new() };
                let shape = op.bytes.shape.clone();
                works.push(Work {
                    id,
                    plan: Some(plan),
                    bindings,
                    shape,
                    unbound,
                    behind,
                    ..Work::default()
                });
            }
            op.transfer = Some(transfer);
            self.set_going(id);
        }
        if works.len() > before {
            return;
        }
        if form.order == Order::Host {
            self.op(id).submitting = false;
            self.advance(endpoint, id, false);
        } else {
            works.push(Work { id, ..Work::default() });
        }
    }

    /// The work of a wait for an operation that has been started.
    pub fn take_finish(&mut self, endpoint: &Endpoint, id: OpId) -> Work {
        let op = self.op(id);
        op.submitting = true;
        let mut work = Work { id, ..Work::default() };
        let Some(transfer) = op.transfer.as_mut().filter(|_| op.failed.is_none()) else { return work };
        let mut plan = Plan { worker: transfer.plan.worker, ..Plan::default() };
        if take(&mut transfer.finish_due) {
            let kernels = endpoint.gpu.as_ref().is_some_and(Gpu::has_kernels);
            plan.finish = match (op.status, &transfer.kit.host) {
                (Some(status), Some(landing)) if transfer.role == Role::Expect && !kernels && !op.doomed => {
                    Plan::expect_in_host_landing(status.nbytes as u64, landing.len).finish
                }
                _ => transfer.plan.finish.clone(),
            };
        }
        if op.form.order == Order::CudaStream || !plan.finish.is_empty() {
            (work.plan, work.bindings, work.shape) = (Some(plan), transfer.bindings, op.bytes.shape.clone());
            (work.behind, work.moved) = (op.behind.clone(), transfer.moved.clone());
        }
        work
    }

    /// Records what has been queued for an operation. `end` is on the caller's stream.
    fn commit(
        &mut self,
        endpoint: &Endpoint,
        work: &mut Work,
        end: Option<&Point>,
        waits: bool,
        error: Option<Error>,
    ) {
        let (id, op) = (work.id, self.op(work.id));
        op.submitting = false;
        if let (Some(transfer), Some(_)) = (&mut op.transfer, &work.plan) {
            transfer.bindings = work.bindings;
            transfer.import = transfer.import.take().or(work.import.take());
            transfer.moved = work.moved.take();
        }
        // A stream that has no steps for an operation does not wait for it.
        let end = end.filter(|_| op.form.order == Order::CpuStream || work.plan.is_some());
        if let (Some(lease), Some(end)) = (&mut op.lease, end.filter(|_| waits)) {
            lease.settle(end.clone(), None);
        }
        let on_gpu = end.filter(|_| op.form.order == Order::CudaStream);
        let only_flies = on_gpu.is_some() && op.failed.is_none() && !self.agenda.contains(id);
        work.sides.iter().for_each(|point| self.add_flight(id, point));
        on_gpu.inspect(|point| self.add_flight(id, point));
        if let Some(error) = work.error.take().or(error) {
            self.doom(id, error, None);
        }
        if !only_flies {
            self.advance(endpoint, id, false);
        }
    }
}
