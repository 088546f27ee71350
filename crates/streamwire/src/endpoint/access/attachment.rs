//! A region, as a rank that has attached it sees it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use streamwire_proto::route::{Memory, Path, Reason};

use super::Permission;
use super::carry::Wire;
use super::fuse::{Fault, Fuse};
use super::key::Key;
use super::legs::{Kept, Kit};
use super::note::{Grant, Grip, Note, Tie, revoked, windows};
use crate::cuda::access::{Caution, RemoteHandle};
use crate::cuda::gpu::Counter;
use crate::cuda::import::Import;
use crate::endpoint::op::Spot;
use crate::endpoint::{Call, Endpoint};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::{Group, Numbering};
use crate::interrupt;
use crate::link::peer::{Fate, Peer};
use crate::stream::lane::{Lane, Point};

/// How long a stream's kit is kept after its last use.
const KIT_LIFE: Duration = Duration::from_secs(2);

/// Where the region is in this process.
pub(super) struct Mapping {
    /// Both are unknown if the owner serves it.
    pub memory: Spot,
    pub tallies: Spot,
    /// The door and the mirrors, if kernels give the signals.
    pub link: Option<(u64, Spot)>,
    /// A copy between it and this rank's device memory would need SMs, which the rank does not use.
    pub is_out_of_engines_reach: bool,
    path: Path,
}

#[derive(Default)]
pub(super) struct Books {
    /// Why new calls fail.
    refusal: Option<Error>,
    is_dropped: bool,
    /// Calls that are being made.
    entered: usize,
    /// Graphs, and those of them that are foreign with each kind of grip.
    pub graphs: usize,
    pub grips: [usize; 4],
    /// For the handle, if kernels have had one.
    survived: Option<Counter>,
    imports: Vec<Arc<Import>>,
    pub kept: VecDeque<(Point, Kept)>,
    /// With when each was last seen in use.
    pub kits: Vec<(Arc<Lane>, Arc<Kit>, Option<Instant>)>,
    pub graph_kits: Vec<Weak<Kit>>,
}

/// What the owner has been told.
#[derive(Default)]
struct Told {
    grip: Option<Grip>,
    failure: bool,
}

pub(crate) struct Attachment {
    pub(super) tie: Tie,
    pub(super) peer: Arc<Peer>,
    pub(super) fuse: Arc<Fuse>,
    pub(super) grant: OnceLock<Grant>,
    mapping: OnceLock<Mapping>,
    pub(super) wire: Mutex<Wire>,
    pub(super) books: Mutex<Books>,
    /// The owner has been told that no CPU will touch the region again.
    pub(super) is_cut: AtomicBool,
    /// It was cut with all of its accesses known to have taken effect.
    pub(super) is_delivered: AtomicBool,
    /// The owner knows of its failure.
    has_heard: AtomicBool,
    /// Held by the thread that serves its relays.
    tending: Mutex<Told>,
}

/// While it lives, the region is not given back to its owner.
pub(super) struct Entered(Arc<Attachment>);

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.books.lock().entered -= 1;
    }
}

impl Endpoint {
    pub(super) fn attachment(&self, owner: u32, id: u64) -> Option<Arc<Attachment>> {
        self.regions.attachments.lock().get(&id).filter(|one| one.peer.rank == owner).cloned()
    }
}

impl Attachment {
    pub fn new(
        endpoint: &Arc<Endpoint>,
        call: &Call<'_>,
        group: &Option<Arc<Group>>,
        key: &[u8],
    ) -> Result<Arc<Self>> {
        let key = Key::read(endpoint, key).map_err(|error| error.in_call(call.name))?;
        let what = call.operation(group, true, Some(key.owner as u32), None);
        if what.shown.is_none() {
            return Err(Error::invalid("attach: the key's owner is not a rank of this communicator"));
        }
        let blame = |error| group.error(error).during(what);
        let make = || {
            let tie = Tie { region: key.region, attachment: endpoint.next_region_number()? };
            let (grant, mapping, wire, books, is_cut, is_delivered, has_heard, tending) = Default::default();
            let fuse = Fuse::new(endpoint, Operation { call: "access", ..what }, group)?;
            let peer = Arc::clone(endpoint.require(key.owner as u32, call.deadline)?);
            Ok(Arc::new(Self {
                tie,
                peer,
                fuse,
                grant,
                mapping,
                wire,
                books,
                is_cut,
                is_delivered,
                has_heard,
                tending,
            }))
        };
        let attachment = make().map_err(blame)?;
        let attached = attachment.enter().and_then(|_entered| attachment.ask(endpoint, call, &key));
        attached.inspect_err(|_| attachment.abandon(endpoint)).map_err(blame).map(|()| attachment)
    }

    fn ask(self: &Arc<Self>, endpoint: &Endpoint, call: &Call<'_>, key: &Key) -> Result<()> {
        endpoint.tidy();
        endpoint.regions.attachments.lock().insert(self.tie.attachment, Arc::clone(self));
        let has_kernels = endpoint.gpu.as_ref().is_some_and(|gpu| gpu.has_kernels());
        endpoint.confide(&self.peer, self.tie, Note::Attach(key.secret, has_kernels));
        endpoint.stir_regions();
        let grant =
            endpoint.attend(Some(&Operation { call: call.name, ..self.fuse.what }), call.deadline, || {
                let late = || Error::new(ErrorKind::Timeout, "the region was not ready in time");
                let refusal = self.check().err().or_else(|| interrupt::is_late(call.deadline).then(late));
                self.grant.get().map(Ok).or(refusal.map(Err))
            })?;
        // The owner has asked by now for what it has freed to be unmapped, which takes a quiet moment.
        endpoint.tidy();
        let served =
            Grant { mapped: Err(Path::Staged(Reason::AddressReused).code()), linked: None, ..*grant };
        let retry = |error| if grant.is_shadowed { self.map(endpoint, &served) } else { Err(error) };
        self.map(endpoint, grant).or_else(retry).map(|mapping| _ = self.mapping.set(mapping))
    }

    fn map(&self, endpoint: &Endpoint, grant: &Grant) -> Result<Mapping> {
        let find = |window| match (Spot::of(window, &self.peer)?, &endpoint.gpu) {
            (Spot::Exported(window), Some(gpu)) => {
                gpu.device.bind()?;
                let (address, import) = gpu.mappings.import(&self.peer, window)?;
                self.books.lock().imports.extend(import);
                Ok::<_, Error>(Spot::Here(address as usize, Memory::Device))
            }
            (spot, _) => Ok(spot),
        };
        let both = |places| windows(places).map(find);
        let [memory, tallies] = grant.mapped.map_or([Ok(Spot::Unknown), Ok(Spot::Unknown)], both);
        let link = grant.linked.map(both).map(|[door, mirrors]| {
            let (door, mirrors) = (door?.address() as u64, mirrors?);
            mirrors.pin().map(|()| (door, mirrors))
        });
        let shares_gpu =
            endpoint.cards[endpoint.rank as usize].shares_gpu_with(&endpoint.cards[self.peer.rank as usize]);
        let is_out_of_engines_reach =
            grant.on_device && shares_gpu && endpoint.gpu.as_ref().is_some_and(|gpu| !gpu.has_kernels());
        let direct = if is_out_of_engines_reach { Path::Staged(Reason::NoSm) } else { Path::Direct };
        let path = grant.mapped.map_or_else(Path::from_code, |_| direct);
        Ok(Mapping {
            path,
            memory: memory?,
            tallies: tallies?,
            link: link.transpose()?,
            is_out_of_engines_reach,
        })
    }

    pub(super) fn granted(&self) -> &Grant {
        self.grant.get().expect("it has been attached")
    }

    pub(super) fn mapping(&self) -> &Mapping {
        self.mapping.get().expect("it has been attached")
    }

    /// The owner's rank in the communicator.
    pub fn owner(&self) -> usize {
        self.fuse.what.shown.unwrap_or_default() as usize
    }

    /// The length, the number of signals and the permission, and whether it is device memory.
    pub fn terms(&self) -> (usize, usize, Permission, bool) {
        let Grant { len, signals, permission, on_device, .. } = *self.granted();
        (len as usize, signals, permission, on_device)
    }

    pub fn path(&self) -> Path {
        self.mapping().path
    }

    fn check(&self) -> Result<()> {
        self.fuse.outcome()?;
        let loss = || self.peer.is_gone().then(|| self.peer.fate.loss(self.peer.rank));
        loss().or_else(|| self.books.lock().refusal.clone()).map_or(Ok(()), Err)
    }

    pub(super) fn enter(self: &Arc<Self>) -> Result<Entered> {
        let entered = self.enter_regardless();
        self.check().map(|()| entered)
    }

    /// For a flush, which may follow the region's closing: its owner does not wait for that.
    pub(super) fn enter_regardless(self: &Arc<Self>) -> Entered {
        self.books.lock().entered += 1;
        Entered(Arc::clone(self))
    }

    pub(super) fn refuse(&self, why: Error) {
        self.books.lock().refusal.get_or_insert(why);
    }

    /// Spares the owner the news of its failure.
    pub(super) fn keep_quiet(&self) {
        self.has_heard.store(true, Ordering::Release);
    }

    /// For a failure at the owner's.
    pub(super) fn fail_unasked(&self, endpoint: &Endpoint, error: Error) {
        self.keep_quiet();
        match self.grant.get() {
            Some(_) => self.fuse.blow_aloud(endpoint, error),
            None => self.refuse(error),
        }
    }

    /// For when the program has let go of it. What is queued finishes, and graphs keep it working.
    pub fn abandon(&self, endpoint: &Endpoint) {
        self.books.lock().is_dropped = true;
        endpoint.stir_regions();
    }

    fn relays(&self) -> Vec<Arc<Kit>> {
        let books = self.books.lock();
        let kits = books.kits.iter().map(|(_, kit, _)| Arc::clone(kit));
        kits.chain(books.graph_kits.iter().filter_map(Weak::upgrade))
            .filter(|kit| kit.relay.get().is_some())
            .collect()
    }

    /// The number of an access that a graph waits for, by the address of its relay.
    pub(super) fn awaited_in_a_graph(&self) -> Option<(usize, u64)> {
        let kits: Vec<_> = self.books.try_lock()?.graph_kits.iter().filter_map(Weak::upgrade).collect();
        kits.iter().find_map(|kit| Some((Arc::as_ptr(kit) as usize, kit.relay.get()?.awaited()?)))
    }

    pub(super) fn disarm(&self) {
        self.relays().iter().filter_map(|kit| kit.relay.get()).for_each(|relay| relay.disarm());
    }

    /// Whether a stream may be about to need a CPU for it, or the owner waits for its streams.
    pub(super) fn needs_service(&self) -> bool {
        let is_awaited =
            || self.relays().iter().filter_map(|kit| kit.relay.get()).any(|relay| !relay.is_idle());
        let is_foreign = self.fuse.strangers.load(Ordering::Acquire) > 0;
        let is_wanted = self.books.lock().refusal.is_some() && !self.is_cut.load(Ordering::Acquire);
        is_wanted || (is_foreign || self.fuse.has_flights()) && is_awaited()
    }

    /// Does a CPU's part, unless another thread is at it, and says whether there was any.
    pub(super) fn tend(&self, endpoint: &Endpoint) -> bool {
        let Some(mut told) = self.tending.try_lock() else { return false };
        let (relays, mut moved) = (self.relays(), false);
        let relays = || relays.iter().filter_map(|kit| kit.relay.get());
        let blow = |error| {
            self.fuse.blow(endpoint, error, None);
            true
        };
        for relay in relays() {
            moved |= relay.serve(|carry| carry.step(endpoint, self)).unwrap_or_else(blow);
        }
        let fate = self.peer.fate.get();
        let is_cut_short = || {
            self.fuse.has_flights() || fate == Fate::Died && self.fuse.strangers.load(Ordering::Acquire) > 0
        };
        match self.fuse.fault() {
            Some(Fault::Other(error)) => _ = blow(error),
            Some(Fault::Starved) => _ = blow(self.check().err().unwrap_or_else(|| revoked(self.peer.rank))),
            None if fate.is_gone() && !self.fuse.has_failed() && is_cut_short() => {
                _ = blow(self.peer.fate.loss(self.peer.rank))
            }
            None => {}
        }
        moved |= self.fuse.try_release(|| self.disarm());
        if self.fuse.has_failed()
            && !std::mem::replace(&mut told.failure, true)
            && !self.has_heard.load(Ordering::Acquire)
        {
            let why = self.fuse.trouble.lock().failed.as_ref().map(|failed| failed.error.to_string());
            endpoint.confide(&self.peer, self.tie, Note::GaveUp(why.unwrap_or_default()));
        }
        if !relays().any(|relay| relay.is_asked()) {
            self.let_go(endpoint, &mut told);
        }
        moved
    }

    /// Tells the owner how much of a grip is left, once no more calls can come and those that came are over.
    fn let_go(&self, endpoint: &Endpoint, told: &mut Told) {
        let mut books = self.books.lock();
        let is_over = books.is_dropped && books.graphs == 0;
        let is_winding_up = || self.fuse.has_failed() && !self.fuse.is_released();
        let is_ended = is_over || books.refusal.is_some() || self.peer.is_gone();
        if !is_ended || books.entered > 0 || self.fuse.has_flights() || is_winding_up() {
            return;
        }
        if !self.fuse.has_failed() && !self.peer.is_gone() && !self.wire.lock().is_answered() {
            drop(books);
            return self.ask_for_all(endpoint);
        }
        self.is_delivered.store(!self.fuse.has_failed() && self.wire.lock().is_answered(), Ordering::Release);
        self.is_cut.store(true, Ordering::Release);
        self.fuse.set_ended(true);
        let grip = match books.grips {
            [.., unstoppable] if unstoppable > 0 => Grip::Unstoppable,
            [_, at_the_door, ..] if at_the_door > 0 || books.survived.is_some() && !books.is_dropped => {
                Grip::AtTheDoor
            }
            _ => Grip::Nothing,
        };
        let _imports = (grip == Grip::Nothing).then(|| std::mem::take(&mut books.imports));
        drop(books);
        if told.grip.replace(grip) != Some(grip) {
            let note = if grip == Grip::Nothing { Note::Left } else { Note::Quiet(grip) };
            endpoint.confide(&self.peer, self.tie, note);
        }
        if is_over {
            endpoint.regions.attachments.lock().remove(&self.tie.attachment);
        }
    }

    /// Whether the owner has been told of all that is going to happen.
    pub(super) fn is_settled(&self) -> bool {
        self.tending.try_lock().is_some_and(|told| told.grip.is_some())
    }

    /// Lets go of what finished calls had, and with `now` of the kits of streams that make no more.
    pub(super) fn land(&self, now: Option<Instant>) {
        let mut books = self.books.lock();
        while books.kept.front().is_some_and(|(over, _)| over.is_reached()) {
            books.kept.pop_front();
        }
        let Some(now) = now else { return };
        books.kept.retain(|(over, _)| !over.is_reached());
        books.graph_kits.retain(|kit| kit.strong_count() > 0);
        books.kits.retain_mut(|(_, kit, used)| {
            Arc::strong_count(kit) > 1 || now - *used.get_or_insert(now) < KIT_LIFE
        });
    }

    pub fn device_handle(self: &Arc<Self>, endpoint: &Endpoint) -> Result<RemoteHandle> {
        let _entered = self.enter()?;
        let (Some(gpu), Some((door, mirrors))) = (&endpoint.gpu, &self.mapping().link) else {
            return Err(Error::invalid(format_args!(
                "kernels can reach only device memory that is mapped, on a GPU that they have atomics on, and not under \
                 the no-sm engine; the path is {}",
                self.path()
            )));
        };
        gpu.device.bind()?;
        let (fuse, mut books) = (self.fuse.address()?, self.books.lock());
        let survived = match &mut books.survived {
            Some(survived) => survived,
            none => {
                let survived = none.insert(gpu.counter()?);
                self.fuse.strangers.fetch_add(1, Ordering::AcqRel);
                survived
            }
        };
        let Grant { len, signals, permission, .. } = *self.granted();
        Ok(RemoteHandle {
            data: self.mapping().memory.address() as u64,
            len,
            door: *door,
            mirrors: mirrors.address() as u64,
            caution: Caution::new(gpu, fuse, survived, false),
            signals: signals as u64,
            flags: permission as u64 | u64::from(gpu.has_far_peers) << 2,
        })
    }
}
