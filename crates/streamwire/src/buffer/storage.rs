//! The memory behind a buffer.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use streamwire_proto::route::Memory;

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
    pub address: usize,
    pub len: usize,
    pub location: Location,
}

pub(crate) struct Storage {
    pub address: usize,
    pub location: Location,
    /// The GPU of device memory.
    pub device: Option<&'static Device>,
    pub uses: Mutex<Uses>,
    /// Dropping it frees the memory.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Storage {
    pub fn on_host(address: usize, location: Location, owner: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self {
            address,
            location,
            device: None,
            uses: Mutex::default(),
            owner: Some(Box::new(owner)),
        })
    }

    pub fn on_device(
        address: usize,
        allocation: Allocation,
        owner: impl Any + Send + Sync,
    ) -> Result<Arc<Self>> {
        let (location, device) = (Location::Device(allocation), Some(Device::open(allocation.ordinal)?));
        Ok(Arc::new(Self { address, location, device, uses: Mutex::default(), owner: Some(Box::new(owner)) }))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // The last holder may be one of the library's threads, and kernels may still be running on it.
        if let Some(device) = self.device {
            let (owner, uses) = (self.owner.take(), std::mem::take(self.uses.get_mut()));
            graveyard::bury(device, move || {
                // A stream that has failed runs nothing more.
                uses.unfinished_streams().for_each(|stream| _ = stream.synchronize());
                drop(owner);
            });
        }
    }
}

/// A range of a [`Storage`], whatever its element type.
#[derive(Clone)]
pub(crate) struct View<'a> {
    pub storage: &'a Arc<Storage>,
    pub range: Range<usize>,
    pub read_only: bool,
}

impl View<'_> {
    pub fn bytes(&self) -> Bytes {
        let location = self.storage.location.clone();
        Bytes { address: self.storage.address + self.range.start, len: self.range.len(), location }
    }

    /// See [`Lease::take`].
    pub fn lease(
        &self,
        writes: bool,
        user: User,
        lane: Option<&Arc<Lane>>,
        after: &mut Dependencies,
    ) -> Result<Lease> {
        if writes && self.read_only {
            return Err(Error::invalid("the buffer is read-only"));
        }
        Lease::take(self.storage, self.range.clone(), (writes, user), lane, after)
    }
}
