//! A region, as its owner sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cudarc::driver::sys;
use parking_lot::Mutex;
use streamwire_proto::route::{Path, Reason};

use super::Permission;
use super::key::{KEY_LEN, Key, Secret};
use super::note::{Complaint, Grant, Grip, Note, Tie};
use super::signals::{MAX_SIGNALS, Tallies};
use super::waits::Watch;
use crate::buffer::storage::{Bytes, Location, View};
use crate::buffer::uses::{Dependencies, Lease, User};
use crate::cuda::access::DOOR_LEN;
use crate::cuda::capture::Relaxed;
use crate::cuda::gpu::{Exported, Gpu};
use crate::cuda::mappings::Export;
use crate::cuda::memory::Allocation;
use crate::endpoint::reserve::Reserved;
use crate::endpoint::{Call, Endpoint};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::group::Group;
use crate::link::card::random;
use crate::link::peer::Peer;
use crate::link::segment::Segment;
use crate::stream::lane::Point;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Open,
    /// The waits that its owner has queued are finishing.
    Closing,
    /// Its attachments are.
    Revoked,
    /// The memory is the program's again.
    Closed,
}

/// What the owner keeps for an attachment.
pub(super) struct Seat {
    pub peer: Arc<Peer>,
    pub tie: Tie,
    pub mirrors: Option<Reserved<Segment>>,
    /// Its accesses that are being served.
    pub backlog: AtomicUsize,
    /// One of them has failed, and so must the rest.
    pub has_failed: AtomicBool,
}

pub(super) struct Place {
    pub seat: Arc<Seat>,
    pub is_granted: bool,
    pub grip: Grip,
    pub has_left: bool,
}

pub(super) struct Books {
    pub stage: Stage,
    pub held: Option<(Lease, Result<Arc<Export>, Reason>)>,
    /// By rank and attachment.
    pub places: BTreeMap<(u32, u64), Place>,
    /// The living ranks that have ever had one.
    pub guests: BTreeSet<u32>,
    /// The highest value of each counter in the mirrors of attachments that are gone.
    pub mirrored: Vec<u64>,
    /// Ranks that have left signals ungiven. Each fails the waits that are called until one has failed for it.
    pub griefs: Vec<(u32, Arc<Failure>)>,
    pub watches: Vec<Arc<Watch>>,
    pub door_is_shut: bool,
}

pub(crate) struct Exposure {
    pub(super) key: Key,
    pub(super) group: Option<Arc<Group>>,
    pub permission: Permission,
    pub signals: usize,
    pub bytes: Bytes,
    pub(super) tallies: Tallies,
    /// The door and the counters, for device memory of a rank with kernels, and where they are zero.
    pub(super) counters: Option<(Reserved<Exported>, Point)>,
    /// Nothing is attached before these.
    pub(super) ready: Dependencies,
    pub(super) books: Mutex<Books>,
    /// Held while notes are sent, so that they go in order.
    pub(super) tending: Mutex<()>,
    /// When it was last tended, it was waiting for something that rings no bell.
    pub(super) is_restless: AtomicBool,
    /// The one that kernels' handles name.
    pub(super) handle: Mutex<Option<Arc<Watch>>>,
}

/// Names the allocator of device memory that cannot be exported.
fn unshareable(address: usize) -> Error {
    let mut pool = 0u64;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    // SAFETY: the output has room for a handle, and stays zero if the driver refuses.
    let _ = unsafe { sys::cuPointerGetAttribute((&raw mut pool).cast(), attribute, address as u64) };
    let allocator = match Allocation::at(address as u64) {
        Ok(Some(Allocation { managed: true, .. })) => "cudaMallocManaged",
        _ if pool != 0 => {
            "cudaMallocAsync's pool, as do cudarc's slices and PyTorch's backend:cudaMallocAsync"
        }
        _ => "cuMemCreate, without a shareable handle type",
    };
    Error::invalid(format_args!(
        "the memory comes from {allocator}, and cannot be shared with other ranks: use alloc, or cudaMalloc"
    ))
}

impl Exposure {
    pub fn new(
        endpoint: &Arc<Endpoint>,
        call: &Call<'_>,
        group: &Option<Arc<Group>>,
        view: &View<'_>,
        (permission, signals): (Permission, usize),
    ) -> Result<Arc<Self>> {
        if signals > MAX_SIGNALS {
            return Err(Error::invalid(format_args!(
                "a region may have {MAX_SIGNALS} signals, not {signals}"
            )));
        }
        let (mut bytes, mut ready) = (view.bytes(), Dependencies::new());
        endpoint.check_location(&mut bytes)?;
        endpoint.refuse_graphs(call.stream)?;
        endpoint.tidy();
        let (id, mut export, mut counters) = (endpoint.next_region_number()?, Err(Reason::Eager), None);
        let lease = view.lease(permission.allows(true), User::Region, None, &mut ready)?;
        ready.extend(call.stream.map(|stream| stream.mark()).transpose()?);
        if let (Location::Device(allocation), Some(gpu)) = (&bytes.location, &endpoint.gpu) {
            gpu.device.bind()?;
            if bytes.len > 0 {
                export = gpu.mappings.export_region(allocation, (bytes.address, bytes.len), &endpoint.shared);
            }
            if export.as_ref().is_err_and(|&reason| reason == Reason::NotExportable) {
                return Err(unshareable(bytes.address));
            }
            endpoint.regions.copier.start(endpoint, gpu)?;
            counters = gpu.has_kernels().then(|| Self::counters(endpoint, gpu, signals)).transpose()?;
            ready.extend(counters.as_ref().map(|(_, cleared)| cleared.clone()));
        }
        let (places, guests, griefs, watches) = Default::default();
        let (held, mirrored) = (Some((lease, export)), vec![0; signals]);
        let exposure = Arc::new(Self {
            key: Key::new(endpoint, id, random()?),
            group: group.clone(),
            permission,
            signals,
            bytes,
            tallies: Tallies::new(endpoint, signals)?,
            counters,
            ready,
            books: Mutex::new(Books {
                stage: Stage::Open,
                held,
                places,
                guests,
                mirrored,
                griefs,
                watches,
                door_is_shut: false,
            }),
            tending: Mutex::default(),
            is_restless: AtomicBool::new(false),
            handle: Mutex::default(),
        });
        endpoint.regions.exposures.lock().insert(id, Arc::clone(&exposure));
        endpoint.stir_regions();
        Ok(exposure)
    }

    fn counters(endpoint: &Endpoint, gpu: &Gpu, signals: usize) -> Result<(Reserved<Exported>, Point)> {
        let _relaxed = Relaxed::new();
        let (side, block) = (gpu.side()?, endpoint.reserve_device(gpu, DOOR_LEN + 8 * signals as u64)?);
        // SAFETY: the range is the block, which the region keeps until the point that is marked next.
        unsafe { sys::cuMemsetD8Async(block.address(), 0, block.len as usize, side.stream.0) }
            .to("clear GPU memory")?;
        Ok((block, side.mark()?))
    }

    pub fn key(&self) -> &[u8; KEY_LEN] {
        bytemuck::cast_ref(&self.key)
    }

    pub(super) fn watches(&self) -> Vec<Arc<Watch>> {
        self.books.lock().watches.clone()
    }

    /// The watches that may be running, and whether a CPU will be needed for any that are further back.
    pub(super) fn current_watches(&self) -> (Vec<Arc<Watch>>, bool) {
        let (books, mut has_more) = (self.books.lock(), false);
        let is_current = |watch: &&Arc<Watch>| match watch.distance() {
            ..0 => false,
            0 | 1 => true,
            _ => {
                has_more |= watch.is_relayed();
                false
            }
        };
        (books.watches.iter().filter(is_current).cloned().collect(), has_more)
    }

    /// Gives an attachment a seat, of which it is told once the memory is ready.
    pub(super) fn seat(
        &self,
        endpoint: &Endpoint,
        peer: &Arc<Peer>,
        tie: Tie,
        (secret, has_kernels): (Secret, bool),
    ) {
        let complain = |error| endpoint.confide(peer, tie, Note::Failed(Complaint::of(&error)));
        if blake3::hash(&secret) != blake3::hash(&self.key.secret) {
            return complain(Error::invalid("the key is not that of any region"));
        }
        let is_linked = has_kernels && peer.shares_mirrors && self.counters.is_some();
        let mirrors = match is_linked.then(|| endpoint.reserve_zeros(8 * self.signals as u64)).transpose() {
            Ok(mirrors) => mirrors,
            Err(error) => return complain(error),
        };
        let (backlog, has_failed) = Default::default();
        let seat = Arc::new(Seat { peer: Arc::clone(peer), tie, mirrors, backlog, has_failed });
        let mut books = self.books.lock();
        if books.stage >= Stage::Revoked {
            drop(books);
            return endpoint.confide(peer, tie, Note::Revoked);
        }
        let place = Place { seat, is_granted: false, grip: Grip::Finishing, has_left: false };
        books.guests.insert(peer.rank);
        books.places.insert((peer.rank, tie.attachment), place);
    }

    pub(super) fn grant(&self, seat: &Seat, export: &Result<Arc<Export>, Reason>) -> Note {
        if let Some(failure) = self.ready.iter().find_map(Point::failure) {
            let cause = format_args!("the region was registered behind a failure ({})", failure.error());
            return Note::Failed(Complaint::of(&Error::new(ErrorKind::Aborted, cause)));
        }
        let (Bytes { address, len, location, .. }, peer) = (&self.bytes, &seat.peer);
        let lend = |export: &Arc<Export>| {
            export.lend(peer);
            export.window(*address as u64, *len as u64)
        };
        let window = peer.reach.shared.and_then(|()| match location {
            Location::Device(_) if peer.reach.device_read == Err(Reason::NoPeerAccess) => {
                Err(Reason::NoPeerAccess)
            }
            Location::Device(_) if *len > 0 => export.as_ref().map(lend).map_err(|&reason| reason),
            Location::Pageable if *len > 0 => peer.reach.pageable.map(|()| self.bytes.host_window()),
            _ => Ok(self.bytes.host_window()),
        });
        let linked = self.counters.as_ref().zip(seat.mirrors.as_ref()).filter(|_| window.is_ok());
        Note::Granted(Grant {
            len: *len as u64,
            signals: self.signals,
            permission: self.permission,
            on_device: matches!(location, Location::Device(_)),
            mapped: window
                .map(|window| (window.words(), self.tallies.block.window().words()))
                .map_err(|reason| Path::Staged(reason).code()),
            is_shadowed: export.as_ref().is_ok_and(|export| export.was_shadowed),
            linked: linked.map(|((counters, _), mirrors)| {
                counters.memory.export.lend(peer);
                (counters.window().words(), mirrors.window().words())
            }),
        })
    }

    pub(super) fn hear(&self, (rank, attachment): (u32, u64), note: Note) {
        let mut books = self.books.lock();
        let Some(place) = books.places.get_mut(&(rank, attachment)) else { return };
        match note {
            Note::Quiet(grip) => place.grip = grip,
            Note::GaveUp(why) if !place.seat.has_failed.load(Ordering::Acquire) => {
                let cause = format_args!("rank {rank} gave its attachment up: {why}");
                books.griefs.push((rank, Failure::new(Error::new(ErrorKind::Aborted, cause))));
            }
            Note::GaveUp(_) => {}
            _ => (place.grip, place.has_left) = (Grip::Nothing, true),
        }
    }

    /// Consumes some of a signal, if that many have been given.
    pub(super) fn take(&self, signal: usize, take: u64) -> bool {
        let books = self.books.lock();
        let mirrors = books.places.values().filter_map(|place| place.seat.mirrors.as_ref());
        let mirrored = mirrors.map(|mirrors| mirrors.words()[signal].load(Ordering::Acquire));
        self.tallies.take(signal, take, mirrored.fold(books.mirrored[signal], u64::max))
    }
}
