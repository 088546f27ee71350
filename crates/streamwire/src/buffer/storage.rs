//! The memory behind a buffer.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use streamwire_proto::route::Memory;
use streamwire_proto::shape::{Shape, overlap};

use super::area::Area;
use super::uses::{Dependencies, Lease, User, Uses};
use crate::cuda::device::Device;
use crate::cuda::graveyard;
use crate::cuda::memory::Allocation;
use crate::error::{Error, Result};
use crate::link::segment::Segment;
use crate::stream::lane::Lane;

/// What kind of memory an address is in.
#[derive(Clone)]
pub(crate) enum Location {
    Pageable,
    Shared(Arc<Segment>),
    Device(Allocation),
}

impl Location {
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(_))
    }

    pub fn memory(&self) -> Memory {
        match self {
            Self::Pageable => Memory::Pageable,
            Self::Shared(_) => Memory::Shared,
            Self::Device(_) => Memory::Device,
        }
    }
}

/// The bytes of one transfer.
#[derive(Clone)]
pub(crate) struct Bytes {
    /// That of the lowest.
    pub address: usize,
    pub len: usize,
    pub shape: Option<Arc<Shape>>,
    pub location: Location,
}

impl Bytes {
    pub fn area(&self) -> Area<'_> {
        Area { address: self.address, shape: self.shape.as_deref() }
    }

    /// The distance from the lowest to the end of the highest.
    pub fn reach(&self) -> usize {
        self.shape.as_ref().map_or(self.len, |shape| shape.reach() as usize)
    }

    /// In the address space.
    pub fn footprint(&self) -> Footprint {
        Footprint { range: self.address..self.address + self.reach(), shape: self.shape.clone() }
    }
}

/// Some bytes of a range, from its first to its last: all of them, unless there is a shape.
#[derive(Clone)]
pub(crate) struct Footprint {
    pub range: Range<usize>,
    pub shape: Option<Arc<Shape>>,
}

impl From<Range<usize>> for Footprint {
    fn from(range: Range<usize>) -> Self {
        Self { range, shape: None }
    }
}

impl Footprint {
    pub fn len(&self) -> usize {
        self.shape.as_ref().map_or(self.range.len(), |shape| shape.size() as usize)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let exactly = || {
            let [ours, theirs] = [self, other].map(|one| one.range.start as u64..one.range.end as u64);
            overlap((&ours, self.shape.as_deref()), (&theirs, other.shape.as_deref()))
        };
        self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
            && (self.shape.is_none() && other.shape.is_none() || exactly())
    }

    /// Whether it plainly has every byte of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        match (&self.shape, &other.shape) {
            (None, _) => self.range.start <= other.range.start && other.range.end <= self.range.end,
            (Some(ours), Some(theirs)) => {
                self.range == other.range && (Arc::ptr_eq(ours, theirs) || ours == theirs)
            }
            (Some(_), None) => false,
        }
    }
}

pub(crate) struct Storage {
    pub address: usize,
    pub location: Location,
    /// The GPU of device memory.
    pub device: Option<&'static Device>,
    pub uses: Mutex<Uses>,
    /// The program has promised to order its uses itself.
    pub unchecked: bool,
    /// Dropping it frees the memory.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Storage {
    pub fn on_host(address: usize, location: Location, owner: impl Any + Send + Sync) -> Self {
        Self {
            address,
            location,
            device: None,
            uses: Mutex::default(),
            unchecked: false,
            owner: Some(Box::new(owner)),
        }
    }

    pub fn on_device(address: usize, allocation: Allocation, owner: impl Any + Send + Sync) -> Result<Self> {
        let mut storage = Self::on_host(address, Location::Device(allocation), owner);
        storage.device = Some(Device::open(allocation.ordinal)?);
        Ok(storage)
    }

    /// The same memory, with no record of its uses.
    pub fn alias(self: &Arc<Self>) -> Self {
        let mut alias = Self::on_host(self.address, self.location.clone(), Arc::clone(self)).unchecked();
        alias.device = self.device;
        alias
    }

    pub fn unchecked(mut self) -> Self {
        self.unchecked = true;
        self
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // The last holder may be one of the library's threads, and kernels may still be running on it.
        let Some(device) = self.device else { return };
        let streams: Vec<_> = self.uses.get_mut().unfinished_streams().cloned().collect();
        // Unchecked memory is freed by another storage, or by the program.
        if !self.unchecked || !streams.is_empty() {
            let owner = self.owner.take();
            graveyard::bury_after(device, streams, move || drop(owner));
        }
    }
}

/// A part of a [`Storage`], whatever its element type.
#[derive(Clone)]
pub(crate) struct View<'a> {
    pub storage: &'a Arc<Storage>,
    pub footprint: Footprint,
    pub read_only: bool,
}

/// A [`View`] that keeps its memory alive.
#[derive(Clone)]
pub(crate) struct Extent {
    pub storage: Arc<Storage>,
    pub footprint: Footprint,
}

impl Extent {
    pub fn view(&self) -> View<'_> {
        View { storage: &self.storage, footprint: self.footprint.clone(), read_only: false }
    }
}

impl View<'_> {
    /// Fails if it is to be written, and is read-only or has a byte twice.
    pub fn extent(&self, writes: bool) -> Result<Extent> {
        self.allow(writes)
            .map(|()| Extent { storage: Arc::clone(self.storage), footprint: self.footprint.clone() })
    }

    pub fn allow(&self, writes: bool) -> Result<()> {
        if writes && self.read_only {
            return Err(Error::invalid("the buffer is read-only"));
        }
        let destination = self.footprint.shape.as_ref().filter(|_| writes);
        destination.map_or(Ok(()), |shape| shape.check_distinct().map_err(Error::invalid))
    }

    pub fn bytes(&self) -> Bytes {
        let (Footprint { range, shape }, location) = (self.footprint.clone(), self.storage.location.clone());
        Bytes { address: self.storage.address + range.start, len: self.footprint.len(), shape, location }
    }

    /// See [`Lease::take`].
    pub fn lease(
        &self,
        writes: bool,
        user: User,
        lane: Option<&Arc<Lane>>,
        after: &mut Dependencies,
    ) -> Result<Lease> {
        self.allow(writes)?;
        Lease::take(self.storage, self.footprint.clone(), (writes, user), lane, after)
    }
}
