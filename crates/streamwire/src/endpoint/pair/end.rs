//! One end of a pair, as the library's threads see it.

use std::slice::from_ref;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use streamwire_proto::desk::{Desk, Way};
use streamwire_proto::pairing::Side;
use streamwire_proto::partition::Cut;
use streamwire_proto::relay::Outlook;
use streamwire_proto::route::{Memory, Path, Reason};
use streamwire_proto::slot::Window;

use super::fail::Timing;
use super::home::{Home, OnDevice, desk_at};
use super::note::{Label, Note, Profile};
use super::relay::Relay;
use super::request::Calls;
use super::waits::Task;
use super::{Event, Request, Terms};
use crate::buffer::storage::{Bytes, Extent, Location};
use crate::cuda::gpu::Waits;
use crate::cuda::graveyard::Restless;
use crate::cuda::import::Import;
use crate::cuda::mappings::Export;
use crate::cuda::rounds::{self, DeviceHandle};
use crate::endpoint::Endpoint;
use crate::endpoint::op::Spot;
use crate::endpoint::trouble::{Flight, Trouble};
use crate::error::{Error, ErrorKind, Operation, Result};
use crate::group::Group;
use crate::link::peer::Peer;
use crate::stream::lane::Point;

/// The other end, once the pair is final.
pub(super) struct Far {
    pub profile: Profile,
    /// Both are unknown over a link that shares no memory.
    pub desk: Spot,
    pub image: Spot,
    /// The receiver's stage, as notes have told it over such a link.
    pub stage: AtomicU64,
    /// Nothing is left to map.
    pub settled: AtomicBool,
    /// The codes of the paths by the relay and by the landings.
    pub paths: [AtomicU8; 2],
    pub imports: Mutex<Vec<Arc<Import>>>,
}

impl Far {
    pub fn desk(&self) -> Option<Desk<'_>> {
        let Spot::Mapped(address, _) = self.desk else { return None };
        // SAFETY: the mapping lives as long as `self`, and the other end keeps its desk until this one has retired.
        Some(unsafe { desk_at(address, self.profile.partitions) })
    }
}

pub(in crate::endpoint) struct End {
    pub id: u32,
    pub side: Side,
    pub what: Operation,
    pub group: Option<Arc<Group>>,
    pub(super) label: Label,
    pub cut: Cut,
    pub partitioned: bool,
    pub peer: Arc<Peer>,
    pub bytes: Bytes,
    /// Kept until it retires.
    pub buffer: Mutex<Option<Extent>>,
    pub(super) home: Home,
    /// Its kernels do the waiting, and could deal with the other end's.
    pub may_link: bool,
    /// The other end's CPU copies to or from the buffer itself, with no image in between.
    pub direct: bool,
    /// A receiver's buffer, for the sender's kernels.
    pub export: Result<Arc<Export>, Reason>,
    pub request: OnceLock<Weak<Request>>,
    /// For the library's threads, which must not be the ones to drop the request.
    pub(super) calls: OnceLock<Weak<Mutex<Calls>>>,
    pub(super) far: OnceLock<Far>,
    pub(super) relay: Mutex<Relay>,
    /// The task that waits for its round to be over.
    pub(super) task: Mutex<Option<Task>>,
    pub trouble: Mutex<Trouble>,
    pub(super) timing: Mutex<Timing>,
    /// Set from a start to its wait, if the program's kernels may be parked on it.
    pub restless: Mutex<Option<Restless>>,
    /// Why nothing more will come from the other end.
    pub ended: OnceLock<Error>,

    pub engaged: AtomicBool,
    /// A request of the same length is in line for it, or the pair is final.
    pub met: AtomicBool,
    /// The length of a request that is in line for it and does not fit, and since when.
    pub misfit: Mutex<Option<(u64, Instant)>>,
    /// A GPU has had a part in its rounds, and rings no bell.
    pub on_gpu: AtomicBool,
    /// The service thread polls it.
    pub watched: AtomicBool,
    /// Its own rank is through with it, and the other end is.
    pub retired: AtomicBool,
    pub forgotten: AtomicBool,
    /// Its rounds that are not in the rank's counters yet.
    pub uncounted: AtomicU64,
    /// A foreign graph has had it, so the library has not seen all of its rounds.
    pub has_hidden_rounds: AtomicBool,
    /// By [`Holder`].
    holders: [AtomicUsize; 3],
}

impl End {
    pub fn new(endpoint: &Endpoint, terms: &Terms, extent: Extent, cut: Cut, rank: u32) -> Result<Arc<Self>> {
        let peer = Arc::clone(endpoint.require(rank, terms.deadline)?);
        let mut bytes = extent.view().bytes();
        endpoint.check_location(&mut bytes)?;
        let (side, total) = (terms.side(), cut.total());
        let (memory, gpu) = (bytes.location.memory(), endpoint.gpu.as_ref());
        let reachable =
            peer.reach.shared.and(if memory == Memory::Shared { Ok(()) } else { peer.reach.pageable });
        let lends = side == Side::Send || (reachable.is_ok() && total > endpoint.policy.eager_limit);
        let direct = memory != Memory::Device && lends && bytes.shape.is_none();
        let may_link = memory == Memory::Device
            && gpu.is_some_and(|gpu| gpu.waits == Waits::InKernels)
            && peer.shares_mirrors
            && peer.reach.device_write.is_ok();

        let walk = bytes
            .shape
            .as_ref()
            .filter(|_| memory == Memory::Device)
            .map_or(Ok(None), |shape| endpoint.walk(shape));
        let home = Home::new(endpoint, cut.count, if direct { 0 } else { total }, walk?)?;
        let mut export = Err(Reason::Eager);
        if let (Some(gpu), Location::Device(allocation)) = (gpu.filter(|_| may_link), &bytes.location) {
            let receives = side == Side::Receive;
            home.equip(endpoint, gpu, if receives { rounds::landings_len(total) } else { 0 })?;
            if receives && total > 0 {
                export = gpu.mappings.export(allocation, (bytes.address, bytes.reach()), &endpoint.shared);
            }
        }
        let id = endpoint.pairs.made.fetch_add(1, Ordering::Relaxed);
        let Operation { context, tag, .. } = terms.what;
        Ok(Arc::new(Self {
            id,
            side,
            what: terms.what,
            group: terms.group.clone(),
            label: match terms.captured {
                Some(sender) => Label::Captured(sender.unwrap_or(id)),
                None => Label::Tag {
                    context,
                    tag: tag.unwrap_or_default(),
                    partitioned: terms.partitions.is_some(),
                },
            },
            cut,
            partitioned: terms.partitions.is_some(),
            peer,
            bytes,
            buffer: Mutex::new(Some(extent)),
            home,
            may_link,
            direct,
            export,
            request: OnceLock::new(),
            calls: OnceLock::new(),
            far: OnceLock::new(),
            relay: Mutex::new(Relay::new(side, cut, endpoint.config.aggregation)),
            task: Mutex::default(),
            trouble: Mutex::default(),
            timing: Mutex::default(),
            restless: Mutex::default(),
            ended: OnceLock::new(),
            engaged: AtomicBool::new(false),
            met: AtomicBool::new(terms.captured.is_some()),
            misfit: Mutex::default(),
            on_gpu: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            retired: AtomicBool::new(false),
            forgotten: AtomicBool::new(false),
            uncounted: AtomicU64::new(0),
            has_hidden_rounds: AtomicBool::new(false),
            holders: Default::default(),
        }))
    }

    /// Puts it in line to be matched.
    pub fn enlist(self: &Arc<Self>, endpoint: &Endpoint) {
        endpoint.pairs.ends.lock().insert(self.id, Arc::clone(self));
        match self.side {
            // Sent now, so that it is ahead of any word that this rank is closing.
            Side::Send => endpoint.tell(&self.peer, Note::Offer(self.label, self.profile())),
            Side::Receive => endpoint.post(Event::Made(Arc::clone(self))),
        }
        endpoint.wake_pairs();
    }

    /// Takes it out of line, ahead of whatever the program makes or starts next.
    pub fn withdraw(self: &Arc<Self>, endpoint: &Endpoint) {
        match self.side {
            Side::Send => endpoint.tell(&self.peer, Note::Withdrawn(self.id)),
            Side::Receive => endpoint.post(Event::Withdrawn(Arc::clone(self))),
        }
    }

    /// Takes note of the length of the request that is in line for it.
    pub fn face(&self, across: Option<u64>) {
        *self.misfit.lock() = across.filter(|&len| len != self.cut.total()).map(|len| (len, Instant::now()));
        self.met.fetch_or(across == Some(self.cut.total()), Ordering::Release);
    }

    /// The error for a request of the other end's with this length.
    pub fn mismatch(&self, other: u64) -> Error {
        let (sent, received) =
            if self.what.sends { (self.cut.total(), other) } else { (other, self.cut.total()) };
        let cause =
            format_args!("the send has {sent} bytes in all and the receive {received}, and they must agree");
        Error::new(ErrorKind::Mismatch, cause)
    }

    pub fn engage(self: &Arc<Self>, endpoint: &Endpoint) {
        if !self.engaged.load(Ordering::Relaxed) && !self.engaged.swap(true, Ordering::AcqRel) {
            endpoint.post(Event::Engaged(Arc::clone(self)));
        }
    }

    pub fn desk(&self) -> Desk<'_> {
        self.home.desk()
    }

    pub fn on_device(&self) -> bool {
        self.bytes.location.memory() == Memory::Device
    }

    /// Where the relay reads or writes its bytes.
    pub fn image(&self) -> usize {
        if self.direct { self.bytes.address } else { self.home.image() }
    }

    /// Its device block from `offset` past its state, which the peer is now allowed to map.
    pub fn lend(&self, offset: u64) -> Option<Window> {
        let OnDevice { block, state, .. } = self.home.device.get().filter(|_| self.may_link)?;
        block.memory.export.lend(&self.peer);
        Some(block.memory.export.window(state + offset, block.address() + block.len - state - offset))
    }

    pub(super) fn profile(&self) -> Profile {
        let host = &self.home.host;
        let image = match self.direct {
            true => self.bytes.host_window(),
            false => host.memory.window(self.home.image(), self.cut.total()),
        };
        Profile {
            id: self.id,
            partitions: self.cut.count,
            size: self.cut.size,
            on_device: self.on_device(),
            desk: host.window().into(),
            image: image.into(),
            direct: self.direct,
            is_contiguous: self.bytes.shape.is_none(),
            state: self.lend(0).map(Into::into),
        }
    }

    /// For a sender: what it knows of its receiver.
    pub fn outlook(&self) -> Option<Outlook> {
        let far = self.far.get()?;
        let stage = far.desk().map_or(&far.stage, |desk| &desk.head.counter.stage).load(Ordering::Acquire);
        Some(Outlook { stage, direct: far.profile.direct, settled: far.settled.load(Ordering::Acquire) })
    }

    /// Whether its kernels may be dealing with the other end's, unseen by any CPU.
    pub fn is_linked(&self) -> bool {
        self.desk().head.orders.linked.is_up()
    }

    /// The path of its last round.
    pub fn path(&self) -> Option<Path> {
        let way = self.desk().head.reports.way.load(Ordering::Acquire);
        let code = &self.far.get()?.paths[usize::from(way == Way::Landing as u64)];
        Some(if way == Way::Direct as u64 {
            Path::Direct
        } else {
            Path::from_code(code.load(Ordering::Relaxed))
        })
    }

    /// It must have device state.
    pub fn handle(&self, endpoint: &Endpoint) -> DeviceHandle {
        let (state, gpu) = (self.home.device.get().map_or(0, |device| device.state), endpoint.gpu.as_ref());
        let flags = [
            (self.side == Side::Send, rounds::SENDS),
            (self.may_link, rounds::MAY_LINK),
            (gpu.is_some_and(|gpu| gpu.has_far_peers), rounds::FAR),
            (self.partitioned, rounds::PARTITIONED),
            (self.bytes.shape.is_some(), rounds::LAID),
        ];
        let words =
            gpu.filter(|_| self.may_link).and_then(|gpu| Some([gpu.failure_seen(), gpu.device.unwatched()?]));
        let [failure_seen, unwatched] = words.unwrap_or([state + rounds::SPARE; 2]);
        DeviceHandle {
            state,
            desk: self.home.host.address() as u64,
            data: self.bytes.address as u64,
            failure_seen,
            unwatched,
            size: self.cut.size,
            count: self.cut.count as u64,
            flags: flags.into_iter().filter_map(|(set, flag)| set.then_some(flag)).sum(),
        }
    }

    pub(super) fn is_held_by(&self, holder: Holder) -> bool {
        self.holders[holder as usize].load(Ordering::Acquire) > 0
    }

    pub fn is_in_a_graph(&self) -> bool {
        self.is_held_by(Holder::Graph) || self.is_held_by(Holder::ForeignGraph)
    }

    /// Has the service thread poll it for as long as it needs that.
    pub fn watch(self: &Arc<Self>, endpoint: &Endpoint) {
        if !self.watched.swap(true, Ordering::SeqCst) {
            endpoint.pairs.unwatched.lock().push(Arc::clone(self));
        }
        endpoint.wake_pairs();
    }
}

/// What may queue rounds of an end.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Program,
    Graph,
    ForeignGraph,
}

/// Keeps an end from retiring. Dropping it makes no CUDA call.
pub(crate) struct Hold {
    endpoint: Arc<Endpoint>,
    pub(super) end: Arc<End>,
    holder: Holder,
    /// How many rounds each launch of its graph starts.
    pub(super) rounds: u64,
}

impl Hold {
    pub(super) fn new(endpoint: &Arc<Endpoint>, end: &Arc<End>, holder: Holder) -> Self {
        end.holders[holder as usize].fetch_add(1, Ordering::AcqRel);
        Self { endpoint: Arc::clone(endpoint), end: Arc::clone(end), holder, rounds: 0 }
    }

    /// Fails if the pair has.
    pub fn check(&self) -> Result<()> {
        self.end.outcome()
    }

    /// Takes note of a launch of the graph that holds it.
    pub fn launched(&self, start: &Point) {
        self.end.fly(&self.endpoint, Flight::of_graph(start));
        self.end.uncounted.fetch_add(self.rounds, Ordering::Relaxed);
        if let Some(tracer) = self.endpoint.tracer.get() {
            for _ in 0..self.rounds {
                let span = tracer.begin_after(
                    &self.end.what,
                    self.end.cut.total(),
                    Some(&start.lane),
                    from_ref(start),
                );
                tracer.end_at(span, Some(&start.lane.at(start.value + 1)), Arc::clone(&self.end) as _);
            }
        }
        if self.end.needs_service() {
            self.end.watch(&self.endpoint);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.end.holders[self.holder as usize].fetch_sub(1, Ordering::AcqRel);
        self.endpoint.stir_pairs();
    }
}
