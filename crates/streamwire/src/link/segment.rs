//! A rank's shared memory: one anonymous file, and mappings of its ranges.
//!
//! The file has no name, so only a process that is handed its descriptor can open it, nothing is left behind, and
//! none of it counts against `/dev/shm`.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, Mode};
use streamwire_proto::slot::{Region, Window};

use crate::cuda::memory::Pin;
use crate::error::{Attempt, Result};

/// Ranges begin on a multiple of this, which any page size divides.
pub(crate) const GRANULE: u64 = 64 << 10;

pub(crate) struct SharedFile {
    file: File,
    /// For the owner: the end of the last range. No range is used twice.
    end: Mutex<u64>,
    /// Ranges that the owner has given up, of which its peers have yet to be told.
    released: Mutex<Vec<u64>>,
    /// The owner has closed, and what it staged must stay for its receivers.
    sealed: AtomicBool,
}

impl SharedFile {
    pub fn create() -> Result<Arc<Self>> {
        let fd = rustix::fs::memfd_create("streamwire", MemfdFlags::CLOEXEC).to("create shared memory")?;
        rustix::fs::fchmod(&fd, Mode::RUSR | Mode::WUSR).to("protect shared memory")?;
        Ok(Self::of(fd))
    }

    pub fn of(fd: OwnedFd) -> Arc<Self> {
        let (end, released, sealed) = Default::default();
        Arc::new(Self { file: fd.into(), end, released, sealed })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// For the owner: a new range of zeros, whose pages come into being when they are touched.
    pub fn extend(self: &Arc<Self>, len: u64) -> Result<Arc<Segment>> {
        let mut end = self.end.lock();
        let (start, len) = (*end, len.max(1).next_multiple_of(GRANULE));
        self.file.set_len(start + len).to(format_args!("allocate {len} bytes of shared memory"))?;
        let mut segment = self.mapping(start, len)?;
        segment.owner = Some(Arc::clone(self));
        *end += len;
        Ok(Arc::new(segment))
    }

    /// For a peer: a range that the owner has made.
    pub fn map(&self, start: u64, len: u64) -> Result<Arc<Segment>> {
        self.mapping(start, len).map(Arc::new)
    }

    fn mapping(&self, start: u64, len: u64) -> Result<Segment> {
        let map = MmapOptions::new().offset(start).len(len as usize).map_raw(&self.file);
        let map = map.to(format_args!("map {len} bytes of shared memory"))?;
        Ok(Segment {
            address: map.as_ptr() as usize,
            map: Some(map),
            start,
            len,
            pin: Pin::default(),
            owner: None,
        })
    }

    pub fn take_released(&self) -> Vec<u64> {
        std::mem::take(&mut self.released.lock())
    }

    pub fn seal(&self) {
        self.sealed.store(true, Ordering::Release);
    }

    fn release(&self, start: u64, len: u64) {
        if !self.sealed.load(Ordering::Acquire) {
            // If this fails, the pages go with the file.
            let _ = rustix::fs::fallocate(
                &self.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                start,
                len,
            );
            self.released.lock().push(start);
        }
    }
}

/// A mapped range of a [`SharedFile`].
pub(crate) struct Segment {
    pub address: usize,
    pub len: u64,
    start: u64,
    /// Taken only on drop.
    map: Option<MmapRaw>,
    pin: Pin,
    owner: Option<Arc<SharedFile>>,
}

impl Segment {
    pub fn belongs_to(&self, file: &Arc<SharedFile>) -> bool {
        self.owner.as_ref().is_some_and(|owner| Arc::ptr_eq(owner, file))
    }

    pub fn is_pinned(&self) -> bool {
        self.pin.is_set()
    }

    /// Lets GPUs reach it. A CUDA context must be current.
    pub fn pin(&self) -> Result<()> {
        self.pin.ensure(self.address, self.len as usize)
    }

    pub fn window(&self, address: usize, len: u64) -> Window {
        let region = Region::File { start: self.start, len: self.len };
        Window { region, offset: (address - self.address) as u64, len }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let (map, owner, start, len) = (self.map.take(), self.owner.take(), self.start, self.len);
        self.pin.release(self.address, move || {
            drop(map);
            owner.inspect(|file| file.release(start, len));
        });
    }
}
