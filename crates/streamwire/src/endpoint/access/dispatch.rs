//! A put, get, signal or flush, from its checks to the queueing of its work.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use streamwire_proto::route::Memory;
use streamwire_proto::shape::Shape;

use super::Tenancy;
use super::attachment::{Attachment, Entered};
use super::carry::{Carry, Patch, unanswered};
use super::legs::{Kept, Kit, Legs};
use super::note::Grip;
use super::relay::{Step, Timer};
use super::signals::check_signal;
use crate::address::Source;
use crate::buffer::argument::Argument;
use crate::buffer::uses::{Dependencies, User};
use crate::cuda::capture::Capture;
use crate::cuda::gpu::Gpu;
use crate::cuda::queue::Queue;
use crate::cuda::script::Script;
use crate::endpoint::entry::Entry;
use crate::endpoint::op::Spot;
use crate::endpoint::state::State;
use crate::endpoint::submit::Target;
use crate::endpoint::tracer::Tracer;
use crate::endpoint::trouble::Flight;
use crate::endpoint::{Call, Endpoint, Item};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::Numbering;
use crate::idle::poll_until;
use crate::interrupt;
use crate::stream::cpu::{CpuStream, Work};
use crate::stream::lane::{Lane, Point};
use crate::trace::recorder::Span;

/// The calls that may be on the books before the finished ones are looked for.
const LANDING_BATCH: usize = 32;

/// Some bytes of a region.
#[derive(Clone, Default)]
pub(crate) struct Far {
    pub offset: usize,
    /// That of a layout. Otherwise they are as many as there are at the near end.
    pub len: Option<usize>,
    pub shape: Option<Arc<Shape>>,
}

/// What a call asks for.
#[derive(Default)]
pub(crate) struct Access<'a> {
    pub near: Option<Argument<'a>>,
    pub gets: bool,
    pub far: Far,
    pub signal: Option<usize>,
    pub flushes: bool,
}

/// A call that has passed its checks.
struct Dispatch<'a, 'e> {
    endpoint: &'a Arc<Endpoint>,
    attachment: &'a Arc<Attachment>,
    entry: Entry<'e>,
    /// All of the access, as if a CPU were to do it.
    carry: Carry,
    _entered: Entered,
}

impl Attachment {
    fn check_access(&self, access: &Access<'_>, len: usize) -> Result<()> {
        let (grant, Far { offset, shape, len: far_len }) = (self.granted(), &access.far);
        access.signal.map_or(Ok(()), |signal| check_signal(signal, grant.signals))?;
        if let Some(far_len) = far_len.filter(|&far_len| far_len != len) {
            return Err(Error::invalid(format_args!(
                "the buffer has {len} bytes, and the region's layout {far_len}"
            )));
        }
        let end = *offset as u128 + shape.as_ref().map_or(len as u128, |shape| shape.reach().into());
        if end > grant.len.into() {
            let len = grant.len;
            return Err(Error::invalid(format_args!(
                "bytes {offset} to {end} are out of bounds: the region has {len}"
            )));
        }
        shape
            .as_ref()
            .filter(|_| !access.gets)
            .map_or(Ok(()), |shape| shape.check_distinct().map_err(Error::invalid))
    }

    pub fn access<'a>(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        call: &Call<'a>,
        mut access: Access<'a>,
    ) -> Result<()> {
        if access.flushes && self.is_delivered.load(Ordering::Acquire) {
            return Ok(());
        }
        let (argument, sends) = (access.near.take(), !access.gets);
        let permitted = argument.as_ref().map_or(Ok(()), |_| self.granted().permission.check(sends));
        let item = Item { argument, sends, peer: Source::Rank(self.owner()), tag: None };
        let entry = endpoint.check_item(call, &self.fuse.group, item)?;
        let what = entry.what;
        let run = || {
            permitted.and_then(|()| self.check_access(&access, entry.bytes.len))?;
            let target = Target::or_capture(endpoint, call.stream)?;
            let far = Patch {
                address: self.mapping().memory.address() + access.far.offset,
                shape: access.far.shape,
            };
            let carry = Carry {
                what,
                near: Patch { address: entry.bytes.address, shape: entry.bytes.shape.clone() },
                far,
                far_is_here: false,
                positions: 0..entry.bytes.len as u64,
                signal: access.signal,
                flushes: access.flushes && matches!(self.mapping().memory, Spot::Unknown),
                timer: Timer::until(call.deadline),
                awaited: VecDeque::new(),
            };
            let _entered = if access.flushes { self.enter_regardless() } else { self.enter()? };
            self.fuse.outcome()?;
            Dispatch { endpoint, attachment: self, entry, carry, _entered }.run(&target, access.flushes)?;
            // The owner may be blocked in the same way, behind an access to this rank.
            if let (Target::Cuda(queue), Spot::Unknown) = (&target, &self.mapping().memory)
                && self.granted().on_device
            {
                endpoint.spare_copier(queue, &queue.lane.at(queue.lane.issued()), &self.fuse, call.deadline);
            }
            Ok(())
        };
        run().map_err(|error| self.fuse.group.error(error).during(what))
    }

    /// A signal or a flush alone is not counted.
    fn count(&self, state: &mut State, what: &Operation, len: u64) {
        (len > 0).then(|| state.count(self.peer.rank, what.sends, self.path(), len));
    }

    fn trace(
        &self,
        tracer: &Tracer,
        what: &Operation,
        len: u64,
        lane: Option<&Arc<Lane>>,
        after: &[Point],
    ) -> Span {
        let span = tracer.begin_after(what, len, lane, after);
        (len > 0).then(|| tracer.matched(span, what, len, self.path(), None));
        span
    }

    fn keep(&self, over: Point, kept: Kept) {
        let mut books = self.books.lock();
        books.kept.push_back((over, kept));
        let is_due = books.kept.len().is_multiple_of(LANDING_BATCH);
        drop(books);
        is_due.then(|| self.land(None));
    }

    fn kit_for(&self, queue: &Queue) -> Arc<Kit> {
        let kits = &mut self.books.lock().kits;
        let index = kits.iter().position(|(lane, ..)| Arc::ptr_eq(lane, &queue.lane)).unwrap_or_else(|| {
            kits.push((Arc::clone(&queue.lane), Arc::default(), None));
            kits.len() - 1
        });
        kits[index].2 = None;
        Arc::clone(&kits[index].1)
    }
}

impl Dispatch<'_, '_> {
    fn run(mut self, target: &Target<'_>, flushes: bool) -> Result<()> {
        let (endpoint, fuse, what) = (self.endpoint, &self.attachment.fuse, self.entry.what);
        if let (Target::Captured(capture), Some(gpu)) = (target, &endpoint.gpu) {
            return self.capture(gpu, capture);
        }
        endpoint.tidy();
        if let Some(view) = &self.entry.view {
            self.entry.lease =
                Some(view.lease(!what.sends, User::Transfer(what), target.lane(), &mut self.entry.behind)?);
        }
        if matches!(target, Target::Host) {
            self.await_earlier_work(flushes)?;
        }
        let ahead = target.lane().map(|lane| lane.next());
        if let Some(failure) = self.entry.behind.iter().chain(&ahead).find_map(Point::failure) {
            // The owner may be waiting for the signal.
            self.carry.signal.inspect(|_| fuse.blow(endpoint, failure.consequence(), Some(&failure)));
            return Err(failure.report());
        }
        let (mut state, len) = (endpoint.state.lock(), self.carry.positions.end);
        state.admit(what)?;
        self.attachment.count(&mut state, &what, len);
        drop(state);
        if self.carry.positions.is_empty() && self.carry.signal.is_none() && !self.carry.flushes {
            return Ok(());
        }
        let Some(tracer) = endpoint.tracer.get() else { return self.queue(target).map(drop) };
        let after: Dependencies = self.entry.behind.iter().chain(&ahead).cloned().collect();
        let span = self.attachment.trace(tracer, &what, len, target.lane(), &after);
        let over = self.queue(target).inspect_err(|error| tracer.fail(span, error, false))?;
        tracer.end_at(span, over.as_ref(), Arc::clone(fuse) as _);
        Ok(())
    }

    /// Returns where it is over, unless a thread has seen it through.
    fn queue(mut self, target: &Target<'_>) -> Result<Option<Point>> {
        let endpoint = self.endpoint;
        let memories = [self.entry.bytes.location.memory(), self.attachment.mapping().memory.memory()];
        let gpu = endpoint
            .gpu
            .as_ref()
            .filter(|_| !self.carry.positions.is_empty() && memories.contains(&Memory::Device));
        let over = match (target, gpu.or(endpoint.gpu.as_ref().filter(|_| matches!(target, Target::Cuda(_)))))
        {
            (Target::Cuda(queue), Some(gpu)) => {
                // Taking the lease may have made another stream's context current.
                gpu.device.bind()?;
                self.entry
                    .behind
                    .iter()
                    .filter(|point| !point.is_behind_us())
                    .try_for_each(|point| queue.follow(point))?;
                self.on_gpu(gpu, queue, None, true)?
            }
            (Target::Cpu(stream), gpu) => self.on_cpu_stream(stream, gpu)?,
            (_, Some(gpu)) => return self.aside(gpu).map(|()| None),
            _ => return self.by_thread().map(|()| None),
        };
        self.entry.lease.iter_mut().for_each(|lease| lease.settle(over.clone(), None));
        Ok(Some(over))
    }

    /// A thread's flush also follows what is queued on streams.
    fn await_earlier_work(&self, flushes: bool) -> Result<()> {
        let (Entry { behind, deadline, .. }, fuse) = (&self.entry, &self.attachment.fuse);
        let end = |flight: &Flight| flight.start.lane.at(flight.start.value + 1);
        let queued: Vec<_> =
            if flushes { fuse.trouble.lock().open_flights().map(end).collect() } else { Vec::new() };
        let is_over =
            || behind.iter().chain(&queued).all(|point| point.is_reached() || point.failure().is_some());
        let late = || Err(Error::new(ErrorKind::Timeout, "earlier work did not finish in time"));
        let ready =
            || if is_over() { Some(fuse.outcome()) } else { interrupt::is_late(*deadline).then(late) };
        self.endpoint.attend(Some(&self.entry.what), *deadline, ready)
    }

    fn by_thread(mut self) -> Result<()> {
        let step = || match self.carry.step(self.endpoint, self.attachment)? {
            Step::Stuck if interrupt::has_fired() => Err(unanswered()),
            step => Ok(step),
        };
        self.endpoint.see_through(&self.attachment.fuse, Some(&self.entry.what), self.entry.deadline, step);
        self.attachment.fuse.outcome()
    }

    fn legs<'l>(&'l self, kit: &Arc<Kit>, door: bool) -> Result<Legs<'l>> {
        // A list's walk is long, and the room of the last is pinned already.
        (self.carry.near.shape.is_some() || self.carry.far.shape.is_some())
            .then(|| self.attachment.land(None));
        let storage = self.entry.view.as_ref().map(|view| Arc::clone(view.storage));
        Legs::new(
            self.endpoint,
            self.attachment,
            &self.carry,
            &self.entry.bytes.location,
            Kept::new(storage, kit),
            door,
        )
    }

    /// Queues it on a CUDA stream, which is the program's if the call is `ordered` by it.
    fn on_gpu(&self, gpu: &Gpu, queue: &Queue, after: Option<&Point>, ordered: bool) -> Result<Point> {
        let (fuse, legs) = (&self.attachment.fuse, self.legs(&self.attachment.kit_for(queue), false)?);
        let before = |start: &Point| fuse.fly(self.endpoint, start, ordered);
        let body = |script: &mut Script<'_>| {
            after.map_or(Ok(()), |point| script.follow(point)).and_then(|()| legs.write(script))
        };
        let (over, queued) = Script::submit(gpu, queue, before, body);
        self.attachment.keep(over.clone(), legs.kept);
        queued.inspect_err(|error| fuse.blow(self.endpoint, error.clone(), None)).map(|()| over)
    }

    /// For a thread, on a stream of the library's.
    fn aside(mut self, gpu: &Gpu) -> Result<()> {
        gpu.device.bind()?;
        let (over, fuse) = (self.on_gpu(gpu, &gpu.side()?, None, false)?, &self.attachment.fuse);
        // Nothing keeps a borrowed slice for the GPU.
        let may_leave = self.entry.view.is_some() || self.entry.bytes.location.memory() != Memory::Device;
        self.endpoint.attend(Some(&self.entry.what), self.entry.deadline, || {
            while self.attachment.tend(self.endpoint) {}
            let is_over = over.is_reached();
            if !is_over && interrupt::is_late(self.entry.deadline) {
                fuse.blow(self.endpoint, unanswered().during(self.entry.what), None);
            }
            (is_over || may_leave && fuse.is_released()).then_some(())
        });
        self.entry.lease.iter_mut().for_each(|lease| lease.settle(over.clone(), None));
        self.attachment.land(None);
        fuse.outcome()
    }

    fn on_cpu_stream(&self, stream: &CpuStream, gpu: Option<&Gpu>) -> Result<Point> {
        self.entry.behind.iter().for_each(|point| stream.follow(point));
        let (endpoint, attachment, mut turn) =
            (Arc::clone(self.endpoint), Arc::clone(self.attachment), stream.lane().turn());
        let start = stream.lane().next();
        // Ahead of the GPU's part, which the gate keeps from giving a signal behind a failure.
        attachment.fuse.fly(&endpoint, &start, true);
        let aside = gpu.map(|gpu| {
            gpu.device.bind().and_then(|()| self.on_gpu(gpu, &gpu.side()?, Some(&stream.end()), false))
        });
        let (over, queued) = match aside.transpose() {
            Ok(over) => (over, Ok(())),
            Err(error) => (None, Err(error)),
        };
        queued.as_ref().err().inspect(|&error| attachment.fuse.blow(&endpoint, error.clone(), None));
        let (mut carry, storage) =
            (self.carry.clone(), self.entry.view.as_ref().map(|view| Arc::clone(view.storage)));
        let work = move || {
            match over {
                Some(over) => endpoint.attend(None, None, || over.is_reached().then_some(())),
                None => {
                    endpoint.see_through(&attachment.fuse, None, None, || carry.step(&endpoint, &attachment))
                }
            }
            poll_until(|| !attachment.fuse.has_failed() || attachment.fuse.is_released());
            drop(storage);
        };
        let over = stream.push(&mut turn, Work::Closure(Box::new(work)));
        queued.map(|()| over)
    }

    fn capture(mut self, gpu: &Gpu, capture: &Capture) -> Result<()> {
        let (what, attachment) = (self.entry.what, self.attachment);
        Script::check_capture(gpu)?;
        let _lease = match &self.entry.view {
            Some(view) => Some(capture.lease(view, !what.sends, User::Transfer(what))?),
            None if self.entry.bytes.len == 0 => None,
            None => return Err(Error::invalid("a graph outlives a borrowed slice: use a Buffer")),
        };
        self.carry.timer = Timer::for_graph(self.entry.deadline);
        let (kit, foreign) = (Arc::new(Kit::for_graph()), capture.is_foreign());
        let legs = self.legs(&kit, foreign && attachment.mapping().link.is_some())?;
        let (grip, mut books) = (foreign.then(|| legs.grip()), attachment.books.lock());
        books.graphs += 1;
        books.graph_kits.push(Arc::downgrade(&kit));
        grip.inspect(|&grip| books.grips[grip as usize] += 1);
        attachment.fuse.strangers.fetch_add(foreign.into(), Ordering::AcqRel);
        drop(books);
        let queued = Script::capture(gpu, capture, |script| legs.write(script));
        let (endpoint, attachment) = (Arc::clone(self.endpoint), Arc::clone(attachment));
        endpoint.stir_regions();
        capture.recording.contents.lock().tenancies.push(Box::new(Standing {
            endpoint,
            attachment,
            what,
            len: self.carry.positions.end,
            grip,
            kept: legs.kept,
        }));
        // It may have failed before its relay could be found.
        queued.and(
            self.attachment
                .fuse
                .outcome()
                .inspect_err(|_| kit.relay.get().iter().for_each(|relay| relay.disarm())),
        )
    }
}

/// A graph's access.
struct Standing {
    endpoint: Arc<Endpoint>,
    attachment: Arc<Attachment>,
    what: Operation,
    len: u64,
    /// If the graph is foreign.
    grip: Option<Grip>,
    kept: Kept,
}

impl Tenancy for Standing {
    fn admit(&self) -> Result<Option<Box<dyn Any>>> {
        let blame = |error| self.attachment.fuse.group.error(error).during(self.attachment.fuse.what);
        self.attachment.enter().map(|entered| Some(Box::new(entered) as _)).map_err(blame)
    }

    fn launched(&self, start: &Point) {
        self.attachment.fuse.take_off(&self.endpoint, Flight::of_graph(start));
        self.attachment.count(&mut self.endpoint.state.lock(), &self.what, self.len);
        if let Some(tracer) = self.endpoint.tracer.get() {
            let span = self.attachment.trace(
                tracer,
                &self.what,
                self.len,
                Some(&start.lane),
                std::slice::from_ref(start),
            );
            tracer.end_at(
                span,
                Some(&start.lane.at(start.value + 1)),
                Arc::clone(&self.attachment.fuse) as _,
            );
        }
        self.kept.kit.relay.get().inspect(|_| self.endpoint.wake_regions());
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        let mut books = self.attachment.books.lock();
        books.graphs -= 1;
        self.grip.inspect(|&grip| books.grips[grip as usize] -= 1);
        self.attachment.fuse.strangers.fetch_sub(self.grip.is_some().into(), Ordering::AcqRel);
        drop(books);
        self.endpoint.stir_regions();
    }
}
