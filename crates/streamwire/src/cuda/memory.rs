//! Device memory and pinned host memory.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use parking_lot::Mutex;

use super::capture::Relaxed;
use super::device::Device;
use super::{engine, graveyard};
use crate::buffer::area::Area;
use crate::error::{Attempt, Error, Result};

/// Counts the library's own frees, after each of which an export may be stale.
pub(crate) static FREES: AtomicU64 = AtomicU64::new(0);

/// What the driver knows of an address.
pub(super) fn identify<const N: usize>(address: u64, mut attributes: [Attribute; N]) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each output has room for the widest attribute, and any address may be asked about.
    unsafe { sys::cuPointerGetAttributes(N as u32, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address) }
        .to("identify a pointer")?;
    Ok(values)
}

/// The allocation that a device pointer lies in.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Allocation {
    /// Never used twice in a process, unlike the address. Zero if only `ordinal` has been found out.
    pub id: u64,
    pub base: u64,
    pub len: u64,
    pub ordinal: usize,
    /// It has an IPC handle.
    pub exportable: bool,
    pub managed: bool,
    pub read_only: bool,
    /// The library allocated it.
    pub ours: bool,
}

impl Allocation {
    /// `None` if `address` is not device memory. The driver must be running.
    pub fn at(address: u64) -> Result<Option<Self>> {
        let attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
        ];
        let [kind, id, base, len, ordinal, exportable, managed, access] = identify(address, attributes)?;
        let on_device = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 || managed != 0;
        Ok(on_device.then_some(Self {
            id,
            base,
            len,
            ordinal: ordinal as usize,
            exportable: exportable != 0 && managed == 0,
            managed: managed != 0,
            read_only: access
                == sys::CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS::CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ as u64,
            ours: false,
        }))
    }

    /// Like [`Self::at`], for an address that has to be device memory.
    pub fn of_device_pointer(address: u64) -> Result<Self> {
        Self::at(address)?.ok_or_else(|| Error::invalid(format_args!("{address:#x} is not device memory")))
    }
}

/// Device memory that the library owns.
pub(crate) struct DeviceMemory {
    pub device: &'static Device,
    pub allocation: Allocation,
}

impl DeviceMemory {
    pub fn new(device: &'static Device, len: usize) -> Result<Self> {
        device.bind()?;
        let (mut base, _relaxed) = (0, Relaxed::new());
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuMemAlloc_v2(&mut base, len.max(1)) }
            .to(format_args!("allocate {len} bytes on the GPU"))?;
        Ok(Self { device, allocation: Allocation { ours: true, ..Allocation::of_device_pointer(base)? } })
    }

    pub fn address(&self) -> u64 {
        self.allocation.base
    }

    /// Queues the zeroing of all of it.
    pub fn clear(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the range is the allocation, and freeing it waits for the stream.
        unsafe { sys::cuMemsetD8Async(self.address(), 0, self.allocation.len as usize, stream) }
            .to("clear GPU memory")
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let base = self.address();
        graveyard::bury(self.device, move || {
            // SAFETY: nothing refers to the memory any more, and the driver waits for kernels that still use it.
            let _ = unsafe { sys::cuMemFree_v2(base) };
            FREES.fetch_add(1, Ordering::Relaxed);
        });
    }
}

/// Registers a range of host memory with CUDA when a GPU first needs it. GPUs then reach it at the same address.
#[derive(Default)]
pub(crate) struct Pin {
    /// The GPU whose context holds the registration.
    owner: OnceLock<&'static Device>,
    pinning: Mutex<()>,
}

impl Pin {
    pub fn is_set(&self) -> bool {
        self.owner.get().is_some()
    }

    /// A CUDA context must be current.
    pub fn ensure(&self, address: usize, len: usize) -> Result<()> {
        if self.is_set() {
            return Ok(());
        }
        let _pinning = self.pinning.lock();
        if self.owner.get().is_none() {
            let (mut ordinal, _relaxed) = (0, Relaxed::new());
            // SAFETY: the pointer is to a local.
            unsafe { sys::cuCtxGetDevice(&mut ordinal) }.to("find the current GPU")?;
            let device = Device::open(ordinal as usize)?;
            let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the owner of this pin keeps the range mapped until it has called `release`.
            unsafe { sys::cuMemHostRegister_v2(address as *mut c_void, len, flags) }
                .to(format_args!("pin {len} bytes of host memory"))?;
            let _ = self.owner.set(device);
        }
        Ok(())
    }

    /// Runs `unmap` once the range at `address` is no longer registered. Makes no CUDA call.
    pub fn release(&self, address: usize, unmap: impl FnOnce() + Send + 'static) {
        let Some(device) = self.owner.get() else { return unmap() };
        graveyard::bury(device, move || {
            // SAFETY: `ensure` registered this address, and no work that uses it is queued.
            let _ = unsafe { sys::cuMemHostUnregister(address as *mut c_void) };
            unmap();
        });
    }
}

/// Copies between host memory and `device`, and waits for it.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and nothing else uses them in a conflicting way.
pub(crate) unsafe fn copy_and_wait(device: &Device, from: Area<'_>, to: Area<'_>, len: u64) -> Result<()> {
    device.bind()?;
    let (stream, _relaxed) = (device.utility.0, Relaxed::new());
    // SAFETY: the caller vouches for the ranges, and the copy is over before this returns.
    unsafe {
        let queued = engine::copy(device.utility, from, to, 0..len);
        sys::cuStreamSynchronize(stream).to("copy GPU memory").and(queued)
    }
}
