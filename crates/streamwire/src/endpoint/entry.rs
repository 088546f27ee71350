//! Checks the arguments of a call, and gets each of its messages ready to be matched.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaStream, SyncOnDrop};
use smallvec::SmallVec;
use streamwire_proto::key::Key;
use streamwire_proto::plan::Plan;
use streamwire_proto::route::{Local, Memory, Reach, Reason};
use streamwire_proto::schedule::{Form, Order};
use streamwire_proto::slot::{Slot, Window};
use streamwire_proto::step::{Place, Step};

use super::Endpoint;
use super::call::{Call, Item, Posted};
use super::reserve::Walk;
use super::stock::Needs;
use crate::address::{Source, Status};
use crate::buffer::argument::{Argument, allocation_of};
use crate::buffer::storage::{Bytes, Location, View};
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::cuda::mappings::Export;
use crate::cuda::memory::Allocation;
use crate::cuda::queue::Queue;
use crate::error::{Error, Operation, Result};
use crate::group::{Group, Numbering, Traffic, check_rank};
use crate::scratch::{Scratch, spare};
use crate::stream::Stream;
use crate::stream::lane::Lane;
use crate::trace::recorder;

spare!(SORTED: &'static Entry<'static>);

/// A message whose arguments are checked.
pub(super) struct Entry<'a> {
    pub what: Operation,
    pub group: Option<Arc<Group>>,
    pub context: u32,
    pub form: Form,
    pub deadline: Option<Instant>,
    /// When it was called, if the rank is traced.
    pub called: u64,
    /// It is the only message of its call.
    pub alone: bool,
    pub null: bool,
    pub bytes: Bytes,
    pub behind: Dependencies,
    pub reach: Reach,
    pub export: Option<Arc<Export>>,
    pub walk: Option<Walk>,
    lendable: Result<(), Reason>,
    pub view: Option<View<'a>>,
    pub lease: Option<Lease>,
    /// What has come of matching it.
    pub posted: Posted,
    pub error: Option<Error>,
    /// Records cudarc's event when it is dropped, after the call's work is queued.
    _event: Option<SyncOnDrop<'a>>,
}

impl Entry<'_> {
    pub fn local(&self) -> Local {
        Local { memory: self.bytes.location.memory(), len: self.bytes.len as u64, lendable: self.lendable }
    }

    /// Makes an error of the endpoint's this message's.
    pub fn blame(&self, error: Error) -> Error {
        self.group.error(error).during(self.what)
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

    /// Shows the other end its walk, if its own buffer is the slot's window and has one. Says whether it has.
    pub fn show_walk(&self, slot: &Slot, direct: bool) -> bool {
        self.walk.as_ref().filter(|_| direct).inspect(|walk| slot.walk.set(walk.window())).is_some()
    }

    /// What it needs to run `plan` as the second end of a message of `len`.
    pub fn needs(&self, plan: &Plan, len: u64) -> Needs {
        let bounces = plan.gpu_steps().chain(&plan.cpu).any(|step| {
            matches!(step, Step::Copy { from: Place::Bounce, .. } | Step::Copy { to: Place::Bounce, .. })
        });
        let slot = self.form.order == Order::CudaStream || plan.gpu_steps().next().is_some();
        Needs { slot, host: bounces.then_some(len), device: None }
    }
}

impl Endpoint {
    /// Checks what needs no lock, and finds the bytes.
    pub(super) fn check_item<'a>(
        &self,
        call: &Call<'a>,
        group: &Option<Arc<Group>>,
        item: Item<'a>,
    ) -> Result<Entry<'a>> {
        let peer = match item.peer {
            Source::Rank(rank) => Some(self.job_rank(group, call.name, rank)?),
            Source::Any | Source::Null => {
                group.as_ref().map_or(Ok(()), |group| group.check_open(call.name))?;
                None
            }
        };
        let what = call.operation(group, item.sends, peer, item.tag);
        let mut entry = Entry {
            what,
            group: group.clone(),
            context: call.context,
            form: call.form(),
            deadline: call.deadline,
            called: self.tracer.get().map_or(0, |_| recorder::now()),
            alone: false,
            null: item.peer == Source::Null,
            bytes: Bytes { address: 1, len: 0, shape: None, location: Location::Pageable },
            behind: Dependencies::new(),
            reach: Reach::FULL,
            export: None,
            walk: None,
            lendable: Ok(()),
            view: None,
            lease: None,
            posted: Posted::Done(Status::NULL),
            error: None,
            _event: None,
        };
        if !entry.null {
            self.locate(&mut entry, item.argument, call.stream).map_err(|error| error.during(what))?;
        }
        Ok(entry)
    }

    /// The rank in the job of a rank of `group`, which must be open.
    pub fn job_rank(&self, group: &Option<Arc<Group>>, call: &str, rank: usize) -> Result<u32> {
        group.as_ref().map_or_else(|| check_rank(call, rank, self.size()), |group| group.job_rank(call, rank))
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
        self.check_location(&mut entry.bytes)
    }

    /// Fails for memory that this rank cannot use, and takes another rank's shared memory for ordinary.
    pub(super) fn check_location(&self, bytes: &mut Bytes) -> Result<()> {
        match (&bytes.location, &self.gpu) {
            (Location::Shared(segment), _) if !segment.belongs_to(&self.shared.file) => {
                bytes.location = Location::Pageable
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
    pub(super) fn prepare(
        &self,
        entry: &mut Entry<'_>,
        stream: Option<Stream<'_>>,
        lane: Option<&Arc<Lane>>,
    ) -> Result<()> {
        if let Some(view) = &entry.view {
            entry.lease =
                Some(view.lease(!entry.what.sends, User::Transfer(entry.what), lane, &mut entry.behind)?);
        }
        if let Some(stream) = stream.filter(|_| !entry.behind.is_empty()) {
            entry.behind.drain(..).try_for_each(|point| stream.follow(&point))?;
        }
        if let Some(rank) = entry.what.peer.filter(|_| entry.what.sends) {
            self.connect(rank, entry.deadline)?;
        }
        entry.reach = self.reach_of(&entry.group, entry.what.peer, entry.deadline)?;
        let mappable = if entry.what.sends { entry.reach.device_read } else { entry.reach.device_write };
        let memory = entry.bytes.location.memory();
        if let Some(shape) = entry.bytes.shape.as_ref().filter(|_| memory != Memory::Pageable) {
            entry.walk = self.walk(shape)?;
        }
        // Only kernels follow another rank's layout.
        let is_followed = memory == Memory::Device && entry.reach.device_write.is_ok();
        if entry.what.sends && (Traffic::Label.is_in(entry.context) || Traffic::Part.is_in(entry.context)) {
            entry.lendable = Err(Reason::Channel);
        } else if entry.bytes.shape.as_ref().is_some_and(|shape| !is_followed || shape.is_sparse()) {
            entry.lendable = Err(Reason::Layout);
        } else if let (Location::Device(allocation), Some(gpu)) = (&entry.bytes.location, &self.gpu)
            && self.policy.may_lend(entry.bytes.len as u64)
            && mappable.is_ok()
        {
            entry.lendable = gpu
                .mappings
                .export(allocation, (entry.bytes.address, entry.bytes.reach()), &self.shared)
                .map(|export| entry.export = Some(export));
        }
        Ok(())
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
            shape: None,
            location: Location::Device(allocation_of(address, len, &home)?),
        };
        Ok(())
    }
}

/// Fails if a receive buffer overlaps another buffer of the same call.
pub(super) fn check_overlaps(entries: &[Entry<'_>]) -> Result<()> {
    if entries.len() < 2 {
        return Ok(());
    }
    let mut sorted = Scratch::<&Entry<'_>, _>::borrow(&SORTED);
    sorted.extend(entries.iter().filter(|entry| entry.bytes.len > 0));
    sorted.sort_unstable_by_key(|entry| entry.bytes.address);
    let end = |entry: &Entry<'_>| entry.bytes.address + entry.bytes.reach();
    // Of the entries so far, the sends and the receives that reach as far as the next.
    let mut open: [SmallVec<[&Entry<'_>; 8]>; 2] = Default::default();
    for &entry in sorted.iter() {
        for others in &mut open[usize::from(entry.what.sends)..] {
            others.retain(|other| end(other) > entry.bytes.address);
            if let Some(other) =
                others.iter().find(|other| other.bytes.footprint().overlaps(&entry.bytes.footprint()))
            {
                let cause = format_args!("its buffer overlaps that of the {}", other.what);
                return Err(Error::invalid(cause).during(entry.what));
            }
        }
        open[usize::from(!entry.what.sends)].push(entry);
    }
    Ok(())
}
