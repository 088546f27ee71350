//! Memory that queued work can safely hold on to.

pub(crate) mod area;
pub(crate) mod argument;
pub(crate) mod guard;
pub(crate) mod layout;
pub(crate) mod storage;
pub(crate) mod uses;

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, DevicePtrMut};

use self::layout::{Layout, range_of};
use self::storage::{Footprint, Location, Storage, View};
use self::uses::{Dependencies, User};
use crate::cuda::capture::Relaxed;
use crate::cuda::device::gpus;
use crate::cuda::gpu::Gpu;
use crate::cuda::graveyard;
use crate::cuda::memory::Allocation;
use crate::error::{Error, Result};
use crate::link::segment::SharedFile;
use crate::stream::task::{Reads, Writes};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Memory {
    Host,
    Device,
}

/// What the caller of [`Buffer::from_owner`] knows of its memory. Knowing spares a question to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Whereabouts {
    /// Nothing.
    Unknown,
    /// The CPU can use it.
    Host,
    /// The GPU with this ordinal can.
    Gpu(usize),
}

/// A shared array in host or device memory, or a [range](Self::slice) or [selection](Self::select) of one.
///
/// Clones and slices refer to the same memory, which lives until they and all work queued on it are gone. Every
/// use is checked against the others. One that conflicts with work on another stream waits for that work. One that
/// conflicts with a live guard, or with a request that nothing has waited for, fails with
/// [`Busy`](crate::ErrorKind::Busy).
pub struct Buffer<T> {
    storage: Held,
    footprint: Footprint,
    /// In elements.
    len: usize,
    read_only: bool,
    element: PhantomData<fn() -> T>,
}

/// The user's reference. Dropping one is a call of the user's, and so a chance to free what is due.
#[derive(Clone)]
struct Held(Arc<Storage>, Reaps);

#[derive(Clone)]
struct Reaps;

impl Drop for Reaps {
    fn drop(&mut self) {
        graveyard::reap();
    }
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { storage: self.storage.clone(), footprint: self.footprint.clone(), ..*self }
    }
}

impl<T: Pod> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Buffer")
            .field("memory", &self.memory())
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl<T: Pod + Send + Sync> From<Vec<T>> for Buffer<T> {
    fn from(mut values: Vec<T>) -> Self {
        let (address, len) = (values.as_mut_ptr() as usize, values.len());
        Self::whole(Storage::on_host(address, Location::Pageable, values), len)
    }
}

/// Takes over a slice, after the work that is queued on it.
impl<T: Pod> TryFrom<CudaSlice<T>> for Buffer<T> {
    type Error = Error;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self> {
        let (stream, len) = (Arc::clone(slice.stream()), slice.len());
        stream.context().bind_to_thread()?;
        let (address, _) = slice.device_ptr_mut(&stream);
        let allocation = argument::allocation_of(address, slice.num_bytes(), &stream)?;
        let buffer = Self::whole(Storage::on_device(address as usize, allocation, slice)?, len);
        buffer.write_on(&stream)?;
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    fn whole(storage: Storage, len: usize) -> Self {
        Self {
            storage: Held(Arc::new(storage), Reaps),
            footprint: (0..len * size_of::<T>()).into(),
            len,
            read_only: false,
            element: PhantomData,
        }
    }

    fn size_of(len: usize) -> Result<usize> {
        let too_large =
            || Error::invalid(format_args!("{len} elements of {} bytes cannot be addressed", size_of::<T>()));
        len.checked_mul(size_of::<T>()).filter(|&bytes| bytes < 1 << 48).ok_or_else(too_large)
    }

    pub(crate) fn in_shared_memory(file: &Arc<SharedFile>, len: usize) -> Result<Self> {
        let segment = file.extend(Self::size_of(len)? as u64)?;
        Ok(Self::whole(Storage::on_host(segment.address, Location::Shared(segment), ()), len))
    }

    pub(crate) fn on_gpu(gpu: &Gpu, len: usize) -> Result<Self> {
        let _relaxed = Relaxed::new();
        let memory = gpu.mappable(Self::size_of(len)?)?;
        let side = gpu.side()?;
        memory.clear(side.stream.0)?;
        let buffer =
            Self::whole(Storage::on_device(memory.address() as usize, memory.allocation, memory)?, len);
        buffer.view().lease(true, User::Guard, None, &mut Dependencies::new())?.settle(side.mark()?, None);
        Ok(buffer)
    }

    /// Wraps memory that something else owns: host memory, or device memory of any kind.
    ///
    /// # Safety
    /// `pointer` is aligned and valid for `len` elements, for writing too unless the buffer is used only
    /// [read-only](Self::read_only). It stays so until every operation on the buffer has finished, and the buffer is
    /// not used after that. Other accesses to the memory, through another wrapper too, are ordered with those
    /// operations by the caller.
    pub unsafe fn from_raw(pointer: *mut T, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::from_owner(pointer, len, Whereabouts::Unknown, ()) }
    }

    /// Like [`Self::from_raw`], for memory that `owner` keeps alive. That is dropped once the buffer and all of its
    /// transfers, requests and graphs are gone: on any thread, where it must not block or call CUDA or this library.
    ///
    /// # Safety
    /// As for [`Self::from_raw`], with the memory where it is said to be for as long as `owner` lives.
    pub unsafe fn from_owner(
        pointer: *mut T,
        len: usize,
        whereabouts: Whereabouts,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let (address, bytes) = (pointer as usize, Self::size_of(len)?);
        if bytes == 0 && (address == 0 || !pointer.is_aligned()) {
            return Ok(Self::whole(
                Storage::on_host(align_of::<T>(), Location::Pageable, owner).unchecked(),
                len,
            ));
        }
        if address == 0 || !pointer.is_aligned() {
            return Err(Error::invalid(format_args!("the pointer {pointer:p} is null or misaligned")));
        }
        let allocation = match whereabouts {
            Whereabouts::Gpu(ordinal) => Some(Allocation { ordinal, ..Allocation::default() }),
            // A process that has not loaded the driver has no device pointers.
            Whereabouts::Unknown if crate::cuda::device::is_loaded() && gpus().is_ok() => {
                Allocation::at(address as u64)?
            }
            _ => None,
        };
        let Some(allocation) = allocation else {
            return Ok(Self::whole(Storage::on_host(address, Location::Pageable, owner).unchecked(), len));
        };
        if allocation.exportable && (address + bytes) as u64 > allocation.base + allocation.len {
            return Err(Error::invalid(format_args!(
                "{bytes} bytes at {pointer:p} run past the end of their allocation"
            )));
        }
        Ok(Self {
            read_only: allocation.read_only,
            ..Self::whole(Storage::on_device(address, allocation, owner)?.unchecked(), len)
        })
    }

    /// The same memory, kept alive, whose uses are not checked against those of this buffer.
    ///
    /// # Safety
    /// As for [`Self::from_raw`], the caller orders the operations on it with all other accesses to the memory.
    #[must_use]
    pub unsafe fn alias(&self) -> Self {
        Self {
            storage: Held(Arc::new(self.storage.0.alias()), Reaps),
            footprint: self.footprint.clone(),
            ..*self
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first element, or of the lowest byte of a selection, in host or device memory. Accesses
    /// through it are not checked or ordered.
    pub fn as_ptr(&self) -> *mut T {
        self.address() as *mut T
    }

    /// Where it lives.
    pub fn memory(&self) -> Memory {
        if self.storage.0.device.is_some() { Memory::Device } else { Memory::Host }
    }

    /// A range of its elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.require_contiguous("sliced")?;
        let Range { start, end } = range_of(range, self.len);
        if start > end || end > self.len {
            return Err(Error::invalid(format_args!(
                "{start}..{end} is not within a buffer of {} elements",
                self.len
            )));
        }
        let [low, high] = [start, end].map(|index| self.footprint.range.start + index * size_of::<T>());
        Ok(Self { footprint: (low..high).into(), len: end - start, ..self.clone() })
    }

    /// The bytes that `layout` selects, as a buffer that any send, receive, put or get takes.
    ///
    /// Its uses conflict only with those that share a byte with it, so a kernel can work on the inside of an array
    /// while its faces travel.
    pub fn select(&self, layout: &Layout) -> Result<Self> {
        self.require_contiguous("selected from")?;
        let (Footprint { range, .. }, Layout { bytes, shape }) = (&self.footprint, layout);
        if bytes.end > range.len() {
            let (end, len) = (bytes.end, range.len());
            return Err(Error::invalid(format_args!(
                "the layout ends at byte {end}, and the buffer has {len}"
            )));
        }
        let size = size_of::<T>().max(1);
        if !layout.nbytes().is_multiple_of(size) || !bytes.start.is_multiple_of(align_of::<T>()) {
            return Err(Error::invalid(format_args!(
                "the layout does not select whole elements of {size} bytes"
            )));
        }
        let footprint =
            Footprint { range: range.start + bytes.start..range.start + bytes.end, shape: shape.clone() };
        Ok(Self { footprint, len: layout.nbytes() / size, ..self.clone() })
    }

    /// Whether its elements are in a row. Only a [selection](Self::select)'s may not be.
    pub fn is_contiguous(&self) -> bool {
        self.footprint.shape.is_none()
    }

    pub(crate) fn require_contiguous(&self, done: &str) -> Result<()> {
        let refusal = || Error::invalid(format_args!("a buffer that is not contiguous cannot be {done}"));
        self.is_contiguous().then_some(()).ok_or_else(refusal)
    }

    /// A view through which it cannot be written or received into.
    pub fn read_only(&self) -> Self {
        Self { read_only: true, ..self.clone() }
    }

    /// Declares that a closure on a [`CpuStream`](crate::CpuStream) reads it.
    pub fn reads(&self) -> Reads<T> {
        Reads(self.clone())
    }

    /// Declares that a closure on a [`CpuStream`](crate::CpuStream) writes it.
    pub fn writes(&self) -> Writes<T> {
        Writes(self.clone())
    }

    pub(crate) fn as_bytes(&self) -> Buffer<u8> {
        let Self { storage, footprint, read_only, .. } = self.clone();
        Buffer { len: footprint.len(), storage, footprint, read_only, element: PhantomData }
    }

    pub(crate) fn address(&self) -> usize {
        self.storage.0.address + self.footprint.range.start
    }

    pub(crate) fn view(&self) -> View<'_> {
        View { storage: &self.storage.0, footprint: self.footprint.clone(), read_only: self.read_only }
    }

    /// Fails unless it can be lent as a slice.
    pub(crate) fn require_host(&self) -> Result<()> {
        match self.memory() {
            Memory::Host => self.require_contiguous("lent as a slice"),
            Memory::Device => {
                Err(Error::invalid("the buffer is in device memory, which the CPU cannot address"))
            }
        }
    }
}
