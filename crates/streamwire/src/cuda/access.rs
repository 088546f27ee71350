//! Launches the kernels of `kernels/access.cu`, whose structures are repeated here and explained there.

use std::ops::Range;

use cudarc::driver::{DeviceRepr, sys};

use super::device::RawStream;
use super::gpu::{Counter, Gpu};
use super::kernels::{TILE, Walks, read_walks};
use super::rounds::Stamp;
use crate::buffer::area::Area;
use crate::error::Result;

/// The words of a region's device memory that come before its counters.
pub(crate) const DOOR_LEN: u64 = 128;

pub(super) struct Functions {
    pub put: sys::CUfunction,
    pub laid_put: sys::CUfunction,
    pub wait: sys::CUfunction,
    pub shut: sys::CUfunction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Caution {
    fuse: u64,
    failure_seen: u64,
    unwatched: u64,
    survived: u64,
}

impl Caution {
    /// A kernel that is `wary` always reads the gate.
    pub fn new(gpu: &Gpu, fuse: u64, counter: &Counter, wary: bool) -> Self {
        let unwatched = gpu.device.unwatched().filter(|_| !wary).unwrap_or(0);
        Self { fuse, failure_seen: gpu.failure_seen(), unwatched, survived: counter.spare() }
    }
}

/// What a kernel passes to `sw_put`, `sw_get` and `sw_signal` of `streamwire_region.cuh`. A reference to it is an
/// argument for cudarc's `launch_builder`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RemoteHandle {
    pub(crate) data: u64,
    pub(crate) len: u64,
    pub(crate) door: u64,
    pub(crate) mirrors: u64,
    pub(crate) caution: Caution,
    pub(crate) signals: u64,
    pub(crate) flags: u64,
}

/// Like [`RemoteHandle`], for `sw_wait_signal`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RegionHandle {
    pub(crate) counters: u64,
    pub(crate) tallies: u64,
    pub(crate) claims: u64,
    pub(crate) fuse: u64,
    pub(crate) failure_seen: u64,
    pub(crate) patience: u64,
    pub(crate) signals: u64,
    pub(crate) unused: u64,
}

// SAFETY: it is plain words, laid out as the header has them.
unsafe impl DeviceRepr for RemoteHandle {}
// SAFETY: as above.
unsafe impl DeviceRepr for RegionHandle {}

/// Memory, with the address of its walk if it has a shape.
#[derive(Clone, Copy)]
pub(crate) struct Walked<'a> {
    pub area: Area<'a>,
    pub walk: u64,
}

impl<'a> Walked<'a> {
    pub fn plain(area: Area<'a>) -> Self {
        Self { area, walk: 0 }
    }
}

#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C)]
pub(crate) struct Put {
    addresses: [u64; 2],
    first: u64,
    len: u64,
    pub far: u64,
    pub stamp: Stamp,
    pub blocks_done: u64,
    pub caution: Caution,
    pub door: u64,
    pub counter: u64,
    pub mirror: u64,
    /// Their heads. Kernels take them apart from the rest.
    walks: [u64; 2],
}

#[repr(C)]
struct LaidPut([u64; PUT_WORDS], Walks);

const PUT_WORDS: usize = size_of::<Put>() / 8 - 2;

impl Put {
    /// A copy that nothing follows. It is `far` if the data or its reader may be outside this GPU.
    pub fn copy(from: Walked<'_>, to: Walked<'_>, positions: Range<u64>, far: bool) -> Self {
        Self {
            addresses: [from, to].map(|end| end.area.address as u64),
            walks: [from.walk, to.walk],
            first: positions.start,
            len: positions.end - positions.start,
            far: far.into(),
            ..Self::default()
        }
    }

    /// # Safety
    /// Every address in it stays valid until the kernel has ended.
    pub unsafe fn launch(mut self, gpu: &Gpu, stream: RawStream) -> Result<()> {
        let (kernels, sms) = (&gpu.device.kernels, u64::from(gpu.device.info.sms));
        if self.walks == [0; 2] {
            let blocks = self.len.div_ceil(TILE / 2).min(6 * sms).max(self.len / (4 * TILE)).max(1);
            // SAFETY: the kernel takes the start of a put. The rest is the caller's promise.
            return unsafe { kernels.start(kernels.access.put, (blocks as u32, 256), stream, &mut self) };
        }
        let (words, blocks) =
            (&bytemuck::bytes_of(&self)[..8 * PUT_WORDS], gpu.blocks_to_walk(self.len).max(1));
        // SAFETY: this is what the kernel takes. The rest is the caller's promise.
        unsafe {
            let mut laid = LaidPut(bytemuck::pod_read_unaligned(words), read_walks(self.walks));
            kernels.start(kernels.access.laid_put, (blocks as u32, 256), stream, &mut laid)
        }
    }
}

#[repr(C)]
pub(crate) struct Wait {
    pub region: RegionHandle,
    pub signal: u64,
    pub take: u64,
    pub stamp: Stamp,
}

impl Wait {
    /// # Safety
    /// As for [`Put::launch`].
    pub unsafe fn launch(mut self, gpu: &Gpu, stream: RawStream) -> Result<()> {
        let kernels = &gpu.device.kernels;
        // SAFETY: the kernel takes a wait. The rest is the caller's promise.
        unsafe { kernels.start(kernels.access.wait, (1, 1), stream, &mut self) }
    }
}

/// Queues the shutting of a region's door.
///
/// # Safety
/// The door and the fuse stay valid until the kernel has ended.
pub(crate) unsafe fn shut_door(gpu: &Gpu, stream: RawStream, door: u64, fuse: u64) -> Result<()> {
    let kernels = &gpu.device.kernels;
    // SAFETY: the kernel takes these two addresses. The rest is the caller's promise.
    unsafe { kernels.start(kernels.access.shut, (1, 1), stream, &mut [door, fuse]) }
}
