//! A call, from its arguments to its tickets.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaStream, SyncOnDrop};
use parking_lot::MutexGuard;
use smallvec::SmallVec;
use streamwire_proto::bell::Urgency;
use streamwire_proto::board::ENTRIES;
use streamwire_proto::key::Key;
use streamwire_proto::plan::Plan;
use streamwire_proto::route::{Local, Memory, Reach, Reason};
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::slot::Window;
use streamwire_proto::step::{Place, Step};

use super::Endpoint;
use super::handle::Handle;
use super::op::{Op, OpId, Transfer};
use super::progress::Guard;
use super::state::State;
use super::stock::{Limit, Needs, Stall};
use super::submit::{Target, Work};
use crate::address::{Source, Status};
use crate::buffer::argument::{Argument, allocation_of};
use crate::buffer::storage::{Bytes, Location, View};
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::cuda::mappings::Export;
use crate::cuda::memory::Allocation;
use crate::cuda::queue::Queue;
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::stream::Stream;
use crate::stream::lane::Lane;

/// What the messages of one call have in common.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub stream: Option<Stream<'a>>,
    pub blocking: bool,
    pub deadline: Option<Instant>,
    /// Zero for the user's messages.
    pub context: u32,
}

/// One message of a call.
pub(crate) struct Item<'a> {
    /// `None` is an empty message, in whatever memory suits the stream.
    pub argument: Option<Argument<'a>>,
    pub sends: bool,
    pub peer: Source,
    pub tag: Option<u32>,
}

/// What a call leaves of each message.
pub(crate) enum Ticket {
    Over(Result<Status>),
    Pending(Handle),
}

/// A message whose arguments are checked.
pub(super) struct Entry<'a> {
    pub what: Operation,
    pub context: u32,
    pub form: Form,
    pub deadline: Option<Instant>,
    /// It is the only message of its call.
    pub alone: bool,
    pub null: bool,
    pub bytes: Bytes,
    pub behind: Dependencies,
    pub reach: Reach,
    pub export: Option<Arc<Export>>,
    lendable: Result<(), Reason>,
    view: Option<View<'a>>,
    lease: Option<Lease>,
    /// Records cudarc's event when it is dropped, after the call's work is queued.
    _event: Option<SyncOnDrop<'a>>,
}

pub(super) enum Posted {
    Done(Status),
    Pending(OpId),
}

impl Call<'_> {
    pub(super) fn form(&self) -> Form {
        let order = match self.stream {
            None => Order::Host,
            Some(Stream::Cpu(_)) => Order::CpuStream,
            Some(Stream::Cuda(_)) => Order::CudaStream,
        };
        Form { order, blocking: self.blocking }
    }
}

impl Entry<'_> {
    pub fn local(&self) -> Local {
        Local { memory: self.bytes.location.memory(), len: self.bytes.len as u64, lendable: self.lendable }
    }

    /// The key of a send.
    pub fn key(&self, endpoint: &Endpoint) -> Key {
        Key { context: self.context, source: endpoint.rank, tag: self.what.tag.unwrap_or_default() }
    }

    /// Its own buffer as a window.
    pub fn window(&self) -> Window {
        let Bytes { address, len, .. } = self.bytes;
        self.export
            .as_ref()
            .map_or_else(|| self.bytes.host_window(), |export| export.window(address as u64, len as u64))
    }

    /// What it needs to run `plan` as the second end of a message of `len`.
    pub fn needs(&self, plan: &Plan, len: u64) -> Needs {
        let gpu_steps = || plan.announce.iter().chain(&plan.moves).chain(&plan.finish);
        let bounces = gpu_steps().any(|step| {
            matches!(step, Step::Copy { from: Place::Bounce, .. } | Step::Copy { to: Place::Bounce, .. })
        });
        let slot = self.form.order == Order::CudaStream || gpu_steps().next().is_some();
        Needs { slot, host: bounces.then_some(len), device: None }
    }
}

impl State {
    /// Makes an operation of an entry. The call holds it, as one that is being submitted.
    pub fn enter(
        &mut self,
        endpoint: &Endpoint,
        entry: &mut Entry<'_>,
        transfer: Option<Box<Transfer>>,
        status: Option<Status>,
    ) -> Posted {
        let has_cpu_steps = transfer.as_ref().is_some_and(|transfer| transfer.has_cpu_steps());
        let ordered =
            entry.behind.first().filter(|_| entry.form.blocking && entry.form.order != Order::Host).cloned();
        let id = self.ops.insert(Op {
            what: entry.what,
            form: entry.form,
            bytes: entry.bytes.clone(),
            lease: entry.lease.take(),
            behind: std::mem::take(&mut entry.behind),
            ordered,
            deadline: entry.deadline,
            status,
            failed: None,
            transfer,
            waker: None,
            holders: 1,
            has_waiter: true,
            posted: false,
            submitting: true,
            doomed: false,
            active: false,
            over: false,
        }) as OpId;
        if let Some(deadline) = entry.deadline {
            let attended = entry.form == Form { order: Order::Host, blocking: true };
            endpoint.watch_deadline(self, deadline, attended);
        }
        if has_cpu_steps {
            self.activate(id);
        }
        Posted::Pending(id)
    }
}

/// The inline capacity of a call's lists: a 3-D halo exchange fits.
const USUAL: usize = 12;

impl Endpoint {
    /// Starts the messages of a call, and gives a ticket for each. After an error nothing has been started.
    pub fn start<'a>(
        self: &Arc<Self>,
        call: Call<'a>,
        items: impl IntoIterator<Item = Item<'a>>,
        mut ticket: impl FnMut(Ticket),
    ) -> Result<()> {
        let mut entries = SmallVec::<[Entry<'a>; USUAL]>::new();
        for item in items {
            entries.push(self.check_item(&call, item)?);
        }
        self.tidy();
        let target = Target::new(self, call.stream).map_err(|error| blame_first(&entries, error))?;
        check_overlaps(&entries)?;
        let alone = entries.len() == 1;
        for entry in entries.iter_mut().filter(|entry| !entry.null) {
            entry.alone = alone;
            self.prepare(entry, call.stream, target.lane()).map_err(|error| error.during(entry.what))?;
        }
        if let Some(gpu) =
            self.gpu.as_ref().filter(|_| entries.iter().any(|entry| entry.local().memory == Memory::Device))
        {
            gpu.device.bind()?;
        }

        let mut turn = target.turn();
        for entry in &mut entries {
            entry.behind.extend(target.lane().map(Lane::next));
        }
        if let Some(failure) =
            entries.iter().flat_map(|entry| &entry.behind).find_map(|point| point.failure())
        {
            for entry in entries.iter().filter(|entry| entry.what.sends && !entry.null) {
                self.send_failure(entry.what.peer.unwrap_or_default(), entry.key(self), call.deadline);
            }
            return Err(failure.report());
        }

        let mut works = SmallVec::<[Work; USUAL]>::new();
        let mut results = SmallVec::<[Result<Posted>; USUAL]>::new();
        let mut stalled = None;
        for entry in &mut entries {
            let posted = match entry.null {
                true => Ok(Posted::Done(Status::NULL)),
                false => self.post(entry, &mut stalled, &mut works).map_err(|error| error.during(entry.what)),
            };
            results.push(posted);
        }
        self.submit(call.form(), &target, &mut turn, &mut works, true);

        let mut works = works.into_iter().peekable();
        for (posted, entry) in results.into_iter().zip(&entries) {
            ticket(match posted {
                Ok(Posted::Done(status)) => Ticket::Over(Ok(status)),
                Ok(Posted::Pending(id)) => match works
                    .next_if(|work| work.id == id)
                    .and_then(|work| work.error)
                {
                    Some(error) if call.stream.is_some() => {
                        drop(Handle::new(self, id, false));
                        Ticket::Over(Err(error))
                    }
                    _ => {
                        Ticket::Pending(Handle::new(self, id, call.stream.is_none() && entry.view.is_none()))
                    }
                },
                Err(error) => Ticket::Over(Err(error)),
            });
        }
        Ok(())
    }

    /// Checks what needs no lock, and finds the bytes.
    fn check_item<'a>(&self, call: &Call<'a>, item: Item<'a>) -> Result<Entry<'a>> {
        let peer = match item.peer {
            Source::Rank(rank) => Some(self.check_rank(call.name, rank)?),
            Source::Any | Source::Null => None,
        };
        let what = Operation {
            call: call.name,
            sends: item.sends,
            peer,
            tag: item.tag,
            internal: call.context != 0,
        };
        let mut entry = Entry {
            what,
            context: call.context,
            form: call.form(),
            deadline: call.deadline,
            alone: false,
            null: item.peer == Source::Null,
            bytes: Bytes { address: 1, len: 0, location: Location::Pageable },
            behind: Dependencies::new(),
            reach: Reach::FULL,
            export: None,
            lendable: Ok(()),
            view: None,
            lease: None,
            _event: None,
        };
        if !entry.null {
            self.locate(&mut entry, item.argument, call.stream).map_err(|error| error.during(what))?;
        }
        Ok(entry)
    }

    pub fn check_rank(&self, call: &str, rank: usize) -> Result<u32> {
        let wrong = || {
            Error::invalid(format_args!(
                "{call}: there is no rank {rank}: the ranks are 0 to {}",
                self.size() - 1
            ))
        };
        (rank < self.size()).then_some(rank as u32).ok_or_else(wrong)
    }

    fn locate<'a>(
        &self,
        entry: &mut Entry<'a>,
        argument: Option<Argument<'a>>,
        stream: Option<Stream<'a>>,
    ) -> Result<()> {
        let unqueueable = |what: &str| {
            Err(Error::invalid(format_args!(
                "{what} cannot be queued on this stream, which outlives the borrow: use a Buffer"
            )))
        };
        match (argument, stream) {
            (None, Some(Stream::Cuda(_))) => {
                let ordinal = self.gpu.as_ref().map_or(0, |gpu| gpu.device.info.ordinal);
                entry.bytes.location = Location::Device(Allocation { ordinal, ..Allocation::default() });
            }
            (None, _) => {}
            (Some(Argument::Buffer(view)), _) => (entry.bytes, entry.view) = (view.bytes(), Some(view)),
            (Some(Argument::Borrowed { address, len, .. }), None) => {
                (entry.bytes.address, entry.bytes.len) = (address, len)
            }
            (Some(Argument::Borrowed { .. }), Some(_)) => return unqueueable("borrowed host memory"),
            (Some(_), Some(Stream::Cpu(_))) => return unqueueable("a borrowed device slice"),
            (Some(Argument::Slice(slice)), _) => {
                entry.borrow_slice(Arc::clone(slice.home()), slice.size(), stream, |on| slice.on(on))?;
            }
            (Some(Argument::SliceMut(slice)), _) => {
                entry.borrow_slice(Arc::clone(slice.home()), slice.size(), stream, |on| slice.on_mut(on))?;
            }
        }
        match (&entry.bytes.location, &self.gpu) {
            (Location::Shared(segment), _) if !segment.belongs_to(&self.shared.file) => {
                entry.bytes.location = Location::Pageable
            }
            (Location::Device(_), None) => {
                return Err(Error::invalid("the buffer is on a GPU, and this rank uses none"));
            }
            (Location::Device(at), Some(gpu)) if !at.managed && at.ordinal != gpu.device.info.ordinal => {
                let ours = gpu.device.info.ordinal;
                return Err(Error::invalid(format_args!(
                    "the buffer is on GPU {}, and this rank uses GPU {ours}",
                    at.ordinal
                )));
            }
            _ => {}
        }
        Ok(())
    }

    /// Does what may take long: leases the buffer, connects, and exports.
    fn prepare(
        &self,
        entry: &mut Entry<'_>,
        stream: Option<Stream<'_>>,
        lane: Option<&Arc<Lane>>,
    ) -> Result<()> {
        if let Some(view) = &entry.view {
            entry.lease =
                Some(view.lease(!entry.what.sends, User::Transfer(entry.what), lane, &mut entry.behind)?);
        }
        if let Some(stream) = stream {
            entry.behind.drain(..).try_for_each(|point| stream.follow(&point))?;
        }
        entry.reach = self.reach_of(entry.what.peer, entry.deadline)?;
        let mappable = if entry.what.sends { entry.reach.device_read } else { entry.reach.device_write };
        if let (Location::Device(allocation), Some(gpu)) = (&entry.bytes.location, &self.gpu)
            && self.policy.may_lend(entry.bytes.len as u64)
            && mappable.is_ok()
        {
            gpu.device.bind()?;
            entry.lendable =
                gpu.mappings.export(allocation, &self.shared).map(|export| entry.export = Some(export));
        }
        Ok(())
    }

    /// Matches one entry, waiting for room if it must. `stalled` is when its call first met a limit.
    fn post(
        &self,
        entry: &mut Entry<'_>,
        stalled: &mut Option<Instant>,
        works: &mut SmallVec<[Work; USUAL]>,
    ) -> Result<Posted> {
        // Whatever is in the way was started by calls that are complete, so it needs nothing more of this thread.
        let safe = works.is_empty() && entry.alone;
        self.persist(entry.what, entry.deadline, safe, stalled, |state| {
            state.admit(entry.what)?;
            if state.ops.len() >= ENTRIES {
                return Err(Stall::Limit(Limit::Operations));
            }
            state.land_flights(self);
            let posted = match entry.what.peer.filter(|_| entry.what.sends) {
                Some(rank) => state.try_send(self, entry, rank)?,
                None => state.try_recv(self, entry)?,
            };
            if let Posted::Pending(id) = posted {
                state.doom_if_hopeless(self, id);
                works.extend(state.take_work(self, id));
            }
            Ok(posted)
        })
    }

    /// Tells a receiver that its message will not come.
    pub fn send_failure(&self, rank: u32, key: Key, deadline: Option<Instant>) {
        let what =
            Operation { call: "send", sends: true, peer: Some(rank), tag: Some(key.tag), internal: false };
        // The caller is returning an error already. A peer that cannot be told finds out when this rank closes.
        if let Ok(Some(peer)) = self.connect(rank, deadline.filter(|&deadline| deadline > Instant::now())) {
            let _ = self
                .persist(what, deadline, false, &mut None, |state| state.try_send_failure(self, peer, key));
        }
    }

    /// Tries until `attempt` no longer stalls.
    fn persist<T>(
        &self,
        what: Operation,
        deadline: Option<Instant>,
        safe: bool,
        stalled: &mut Option<Instant>,
        mut attempt: impl FnMut(&mut State) -> Result<T, Stall>,
    ) -> Result<T> {
        if let Some(result) = settled(attempt(&mut self.state.lock())) {
            return result;
        }
        let (mut warned, mut nudged) = (false, None::<Instant>);
        self.block_on(None, deadline, |state| {
            let limit = loop {
                match attempt(state) {
                    Err(Stall::Grow(memory, len)) => match self.grow(state, memory, len) {
                        Ok(()) => continue,
                        // Memory comes back as staged messages are received.
                        Err(_)
                            if state.stock.has_staged()
                                && stalled.is_none_or(|since| since.elapsed() < self.config.patience) =>
                        {
                            break Some(Limit::Staging);
                        }
                        Err(error) => return Some(Err(error)),
                    },
                    Err(Stall::Limit(limit)) => break Some(limit),
                    Err(Stall::Peer) => break None,
                    result => return settled(result),
                }
            };
            let now = Instant::now();
            if nudged.is_none_or(|at| now - at > Duration::from_millis(1)) {
                // Peers empty their rings, and leave the slots of finished transfers, only in a pass.
                nudged = Some(now);
                let concerned =
                    state.connected.iter().filter(|peer| limit.is_some() || what.peer == Some(peer.rank));
                concerned
                    .filter_map(|peer| peer.memory.as_ref())
                    .for_each(|memory| memory.control().ring(Some(Urgency::Urgent)));
            }
            let describe =
                || limit.map_or("the peer is not responding".into(), |limit| limit.describe(&self.config));
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Some(Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("timed out because {}", describe()),
                )));
            }
            if limit.is_none() || now - *stalled.get_or_insert(now) < self.config.patience {
                return None;
            }
            if !safe || self.open_requests.load(Ordering::Relaxed) > 0 {
                return Some(Err(Error::new(ErrorKind::Limit, describe())));
            }
            if !std::mem::replace(&mut warned, true) {
                eprintln!("streamwire: rank {}: {what} is waiting because {}", self.rank, describe());
            }
            None
        })
    }

    fn grow(&self, state: &mut Guard<'_>, memory: Memory, len: u64) -> Result<()> {
        let limit = self.config.staging_limit;
        match self.gpu.as_ref().filter(|_| memory == Memory::Device) {
            Some(gpu) => {
                let len = state.stock.device.plan_growth(len, limit);
                let arena = MutexGuard::unlocked(state, || {
                    self.tidy();
                    gpu.allocate(len as usize, &self.shared)
                })?;
                state.stock.device.add(Arc::new(arena), len);
            }
            None => {
                let len = state.stock.host.plan_growth(len, limit);
                state.stock.host.add(self.shared.file.extend(len)?, len);
            }
        }
        Ok(())
    }
}

/// The outcome of an attempt, unless it is worth repeating.
fn settled<T>(attempt: Result<T, Stall>) -> Option<Result<T>> {
    match attempt {
        Ok(value) => Some(Ok(value)),
        Err(Stall::Fail(error)) => Some(Err(error)),
        Err(_) => None,
    }
}

impl<'a> Entry<'a> {
    /// Takes one of cudarc's slices: on the call's CUDA stream, or else after what is queued on the slice's own.
    fn borrow_slice(
        &mut self,
        home: Arc<CudaStream>,
        len: usize,
        stream: Option<Stream<'a>>,
        borrow: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Result<()> {
        home.context().bind_to_thread()?;
        let address = if let Some(Stream::Cuda(stream)) = stream {
            let (address, event) = borrow(stream);
            self._event = Some(event);
            address
        } else {
            // SAFETY: the reference is used only by the guard, which is dropped at once, while `home` lives.
            let (address, _) = borrow(unsafe { &*Arc::as_ptr(&home) });
            self.behind.push(Queue::of(&home)?.mark()?);
            address
        };
        self.bytes = Bytes {
            address: address as usize,
            len,
            location: Location::Device(allocation_of(address, len, &home)?),
        };
        Ok(())
    }
}

fn blame_first(entries: &[Entry<'_>], error: Error) -> Error {
    entries.iter().filter(|entry| !entry.null).take(1).fold(error, |error, entry| error.during(entry.what))
}

/// Fails if a receive buffer overlaps another buffer of the same call.
fn check_overlaps(entries: &[Entry<'_>]) -> Result<()> {
    let mut sorted: SmallVec<[&Entry<'_>; USUAL]> =
        entries.iter().filter(|entry| entry.bytes.len > 0).collect();
    sorted.sort_unstable_by_key(|entry| entry.bytes.address);
    let end = |entry: &Entry<'_>| entry.bytes.address + entry.bytes.len;
    // Of the entries so far, the one that reaches farthest, and the receive that does.
    let (mut any, mut receive) = (None::<&Entry<'_>>, None::<&Entry<'_>>);
    for entry in sorted {
        if let Some(other) =
            if entry.what.sends { receive } else { any }.filter(|other| end(other) > entry.bytes.address)
        {
            return Err(Error::invalid(format_args!("its buffer overlaps that of the {}", other.what))
                .during(entry.what));
        }
        any = any.filter(|other| end(other) > end(entry)).or(Some(entry));
        receive = if entry.what.sends { receive } else { Some(entry) };
    }
    Ok(())
}
