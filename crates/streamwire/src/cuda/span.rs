//! Memory of the driver's virtual memory API, such as PyTorch's expandable segments.
//!
//! It has no IPC handle. It is a row of *chunks*, each mapped by itself and shared as a descriptor. The chunks under
//! one buffer are a *span*, which a peer maps side by side.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use smallvec::SmallVec;

use super::capture::Relaxed;
use super::memory::{Allocation, identify};
use crate::error::{Attempt, Result};
use crate::link::private::Private;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

#[derive(Clone, Copy, Hash)]
pub(crate) struct Chunk {
    /// Never used twice in a process, unlike the address.
    pub id: u64,
    base: u64,
    pub len: u64,
}

impl Chunk {
    /// `None` unless `address` is in a chunk that can be shared.
    fn at(address: u64) -> Option<Self> {
        let attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
            Attribute::CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let [id, base, len, handles, pool] = identify(address, attributes).ok()?;
        (handles & u64::from(DESCRIPTOR.0) != 0 && pool == 0 && len > 0).then_some(Self { id, base, len })
    }

    /// The descriptor keeps the chunk's memory alive. The context must be current.
    pub fn share(self) -> Result<Private> {
        let (mut handle, mut fd, _relaxed) = (0, -1i32, Relaxed::new());
        // SAFETY: the pointers are to locals, the driver checks the address, and the descriptor is new.
        unsafe {
            sys::cuMemRetainAllocationHandle(&mut handle, self.base as *mut c_void)
                .to("export GPU memory")?;
            let exported = sys::cuMemExportToShareableHandle((&raw mut fd).cast(), handle, DESCRIPTOR, 0);
            let _ = sys::cuMemRelease(handle);
            exported.to("export GPU memory").map(|()| OwnedFd::from_raw_fd(fd).into())
        }
    }
}

pub(crate) struct Span {
    /// All of the chunks. Its id has the top bit set, which none of the driver's has.
    pub allocation: Allocation,
    pub chunks: SmallVec<[Chunk; 4]>,
}

impl Span {
    /// The chunks that are under these bytes of GPU `ordinal` now, if all of them can be shared.
    pub fn under(address: u64, len: u64, ordinal: usize) -> Option<Self> {
        let (mut chunks, mut end) = (SmallVec::<[Chunk; 4]>::new(), address);
        while end < address + len {
            let chunk = Chunk::at(end)?;
            end = chunk.base + chunk.len;
            chunks.push(chunk);
        }
        let (base, mut hasher) = (chunks.first()?.base, DefaultHasher::new());
        chunks.hash(&mut hasher);
        let id = hasher.finish() | 1 << 63;
        Some(Self {
            allocation: Allocation { id, base, len: end - base, ordinal, ..Allocation::default() },
            chunks,
        })
    }
}

/// Lets GPU `ordinal` read and write some whole chunks.
pub(crate) fn open_to(ordinal: usize, base: u64, len: u64) -> Result<()> {
    let access = sys::CUmemAccessDesc {
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: ordinal as i32,
        },
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: the pointer is to one descriptor, and the driver checks the range.
    unsafe { sys::cuMemSetAccess(base, len as usize, &access, 1) }.to("get access to a peer's GPU memory")
}

/// A peer's span in this process.
pub(crate) struct Mapping {
    pub base: u64,
    reserved: u64,
    /// The lengths of the chunks that are mapped.
    mapped: Vec<u64>,
}

impl Mapping {
    /// Reserves addresses. The context must be current.
    pub fn reserve(len: u64) -> Result<Self> {
        let mut base = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuMemAddressReserve(&mut base, len as usize, 0, 0, 0) }.to("reserve GPU addresses")?;
        Ok(Self { base, reserved: len, mapped: Vec::new() })
    }

    /// Maps chunks, each given with its length, for GPU `ordinal`.
    pub fn fill(&mut self, chunks: &[(Private, u64)], ordinal: usize) -> Result<()> {
        for (fd, len) in chunks {
            let (mut handle, at) = (0, self.base + self.mapped.iter().sum::<u64>());
            let fd = fd.as_fd().as_raw_fd() as usize as *mut c_void;
            // SAFETY: the pointer is to a local, the descriptor is open, and the driver checks the range.
            unsafe {
                sys::cuMemImportFromShareableHandle(&mut handle, fd, DESCRIPTOR)
                    .to("map a peer's GPU memory")?;
                let mapped = sys::cuMemMap(at, *len as usize, 0, handle, 0);
                let _ = sys::cuMemRelease(handle);
                mapped.to("map a peer's GPU memory")?;
            }
            self.mapped.push(*len);
        }
        open_to(ordinal, self.base, self.reserved)
    }

    /// # Safety
    /// No work that uses it is queued.
    pub unsafe fn unmap(self) {
        self.mapped.iter().fold(self.base, |at, &len| {
            // SAFETY: it is one whole chunk, which the caller vouches is unused.
            let _ = unsafe { sys::cuMemUnmap(at, len as usize) };
            at + len
        });
        // SAFETY: it is the whole reservation, in which nothing is mapped now.
        let _ = unsafe { sys::cuMemAddressFree(self.base, self.reserved as usize) };
    }
}
