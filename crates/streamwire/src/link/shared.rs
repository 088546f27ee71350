//! The layout of the start of a rank's shared memory file: its control block, a ring from each rank, and its slots.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustix::mm::{Advice, madvise};
use streamwire_proto::bell::{self, Bell, Urgency};
use streamwire_proto::board::Board;
use streamwire_proto::ring::Ring;
use streamwire_proto::slot::{Slot, WindowCell};

use super::segment::{GRANULE, Segment, SharedFile};
use crate::error::Result;
use crate::idle;

/// How many transfers that are not inline a rank may have under way or unreceived.
pub(crate) const SLOTS: usize = 1 << 15;
/// How many device allocations a rank may have exported.
pub(crate) const EXPORTS: usize = 1 << 12;

const SLOTS_LEN: u64 = (SLOTS * size_of::<Slot>()) as u64;

/// What a peer needs to map a device allocation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExportRecord {
    pub base: u64,
    pub len: u64,
    pub ordinal: u64,
    /// How many chunks a span has, or zero for an allocation with a handle.
    pub chunks: u64,
    pub handle: [u8; 64],
}

#[derive(Zeroable)]
#[repr(C)]
struct ExportRow {
    id: AtomicU64,
    record: [AtomicU64; size_of::<ExportRecord>() / 8],
}

#[derive(Zeroable)]
#[repr(C)]
pub(crate) struct Control {
    /// Wakes threads that are blocked in a call.
    pub callers: Bell,
    /// Wakes the progress thread.
    pub progress: Bell,
    /// Wakes the thread that looks after persistent pairs.
    pub pairs: Bell,
    /// The same for regions and attachments.
    pub regions: Bell,
    /// Changes whenever a peer has failed one of this rank's transfers.
    pub alerts: AtomicU64,
    /// The mirrors of this rank's slots, if its kernels poll them.
    pub mirrors: WindowCell,
    pub board: Board,
    exports: [ExportRow; EXPORTS],
}

impl Control {
    /// Announces news to the rank. `None` is for news that the progress thread need not act on.
    pub fn ring(&self, urgency: Option<Urgency>) {
        bell::publish();
        idle::ring(&self.callers, Urgency::Urgent);
        if let Some(urgency) = urgency {
            idle::ring(&self.progress, urgency);
        }
    }

    /// Announces news of a persistent pair.
    pub fn ring_pairs(&self, urgency: Urgency) {
        self.ring(None);
        idle::ring(&self.pairs, urgency);
    }

    /// Announces a signal, or the answer to an access.
    pub fn ring_regions(&self) {
        self.ring(None);
        idle::ring(&self.regions, Urgency::Routine);
    }

    /// Tells the rank to look for failed transfers.
    pub fn alert(&self) {
        self.alerts.fetch_add(1, Ordering::Release);
        self.ring(Some(Urgency::Urgent));
    }
}

/// A rank's shared memory, as it or a peer has it mapped.
pub(crate) struct Shared {
    pub file: Arc<SharedFile>,
    /// The slots are apart because they alone get pinned.
    pub slots: Arc<Segment>,
    control: Arc<Segment>,
    ranks: usize,
    /// Other ranges that have been asked for, by where they start.
    segments: Mutex<HashMap<u64, Arc<Segment>>>,
}

impl Shared {
    fn control_len(ranks: usize) -> u64 {
        ((size_of::<Control>() + ranks * size_of::<Ring>()) as u64).next_multiple_of(GRANULE)
    }

    pub fn create(ranks: usize) -> Result<Arc<Self>> {
        let file = SharedFile::create()?;
        let (slots, control) = (file.extend(SLOTS_LEN)?, file.extend(Self::control_len(ranks))?);
        Ok(Arc::new(Self { file, slots, control, ranks, segments: Mutex::default() }))
    }

    pub fn attach(fd: OwnedFd, ranks: usize) -> Result<Arc<Self>> {
        let file = SharedFile::of(fd);
        let (slots, control) = (file.map(0, SLOTS_LEN)?, file.map(SLOTS_LEN, Self::control_len(ranks))?);
        Ok(Arc::new(Self { file, slots, control, ranks, segments: Mutex::default() }))
    }

    /// # Safety
    /// A `T` lies at `offset`, aligned, inside the segment, and consists of atomics alone.
    unsafe fn view<T: Zeroable + Sync>(segment: &Segment, offset: usize) -> &T {
        // SAFETY: the memory began as zeros, every process writes it only through atomics, and it stays mapped.
        unsafe { &*((segment.address + offset) as *const T) }
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the control block begins its segment.
        unsafe { Self::view(&self.control, 0) }
    }

    pub fn ring_from(&self, source: u32) -> &Ring {
        assert!((source as usize) < self.ranks);
        // SAFETY: a ring for each rank follows the control block, which is as strictly aligned.
        unsafe { Self::view(&self.control, size_of::<Control>() + source as usize * size_of::<Ring>()) }
    }

    /// Gives a ring all of its pages at once, where its first lap would take a page fault every four messages.
    #[cold]
    pub fn populate_ring_from(&self, source: u32) {
        let start = std::ptr::from_ref(self.ring_from(source)) as usize;
        let skew = start % rustix::param::page_size();
        // SAFETY: the range is mapped, and this changes none of its bytes. Linux before 5.14 refuses, which does no harm.
        let _ = unsafe {
            madvise((start - skew) as *mut _, skew + size_of::<Ring>(), Advice::LinuxPopulateWrite)
        };
    }

    pub fn slot(&self, index: u32) -> &Slot {
        assert!((index as usize) < SLOTS);
        // SAFETY: the segment is an array of that many slots.
        unsafe { Self::view(&self.slots, index as usize * size_of::<Slot>()) }
    }

    /// A range that one of the rank's windows names.
    pub fn segment(&self, start: u64, len: u64) -> Result<Arc<Segment>> {
        let mut segments = self.segments.lock();
        if let Some(segment) = segments.get(&start) {
            return Ok(Arc::clone(segment));
        }
        Ok(Arc::clone(segments.entry(start).or_insert(self.file.map(start, len)?)))
    }

    /// Drops the mapping of a range that the rank has released.
    pub fn forget_segment(&self, start: u64) {
        self.segments.lock().remove(&start);
    }

    /// For the owner. A row is written again only when no peer can be reading it.
    pub fn publish_export(&self, row: u32, id: u64, record: ExportRecord) {
        let row = &self.control().exports[row as usize];
        for (word, value) in row.record.iter().zip(bytemuck::cast::<_, [u64; 12]>(record)) {
            word.store(value, Ordering::Relaxed);
        }
        row.id.store(id, Ordering::Release);
    }

    pub fn export(&self, row: u64, id: u64) -> Option<ExportRecord> {
        let row =
            self.control().exports.get(row as usize).filter(|row| row.id.load(Ordering::Acquire) == id)?;
        Some(bytemuck::cast(row.record.each_ref().map(|word| word.load(Ordering::Relaxed))))
    }
}
