//! The library's memory that an end has to itself.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use cudarc::driver::sys;
use streamwire_proto::desk::{Desk, Head, Token};
use streamwire_proto::shape::WALK_HEAD;

use crate::cuda::capture::Relaxed;
use crate::cuda::gpu::{Exported, Gpu};
use crate::cuda::rounds;
use crate::endpoint::Endpoint;
use crate::endpoint::reserve::{Reserved, Walk};
use crate::error::{Attempt, Result};
use crate::link::segment::Segment;
use crate::stream::lane::Point;

/// An end's walk in device memory, then its state, and then a receiver's landings.
pub(super) struct OnDevice {
    pub block: Reserved<Exported>,
    /// The address of the state.
    pub state: u64,
    /// Where the state is zero and the walk is there.
    pub cleared: Point,
}

pub(super) struct Home {
    partitions: usize,
    /// The desk, and after it the image, if there is one.
    pub host: Reserved<Segment>,
    /// For device memory that is not contiguous.
    pub walk: Option<Walk>,
    pub device: OnceLock<OnDevice>,
}

impl Home {
    fn desk_len(partitions: usize) -> u64 {
        (size_of::<Head>() + partitions * (size_of::<Token>() + size_of::<AtomicU64>())).next_multiple_of(256)
            as u64
    }

    pub fn new(endpoint: &Endpoint, partitions: usize, image: u64, walk: Option<Walk>) -> Result<Self> {
        // The image too is cleared, since a failed round is copied from it.
        let host = endpoint.reserve_zeros(Self::desk_len(partitions) + image)?;
        Ok(Self { partitions, host, walk, device: OnceLock::new() })
    }

    pub fn desk(&self) -> Desk<'_> {
        // SAFETY: the block begins with a desk of this size, and lives as long as `self`.
        unsafe { desk_at(self.host.address(), self.partitions) }
    }

    pub fn image(&self) -> usize {
        self.host.address() + Self::desk_len(self.partitions) as usize
    }

    /// Gives it device state, with `landings` bytes after that. Only one thread may call this at a time.
    pub fn equip(&self, endpoint: &Endpoint, gpu: &Gpu, landings: u64) -> Result<&OnDevice> {
        if let Some(device) = self.device.get() {
            return Ok(device);
        }
        gpu.device.bind()?;
        let walk = self.walk.as_ref().map_or(8 * WALK_HEAD as u64, |walk| walk.0.len).next_multiple_of(256);
        let (zeros, _relaxed) = (walk + rounds::state_len(self.partitions), Relaxed::new());
        let (side, block) = (gpu.side()?, endpoint.reserve_device(gpu, zeros + landings)?);
        let (state, stream) = (block.address() + walk, side.stream.0);
        // SAFETY: the ranges are those of the two blocks, which are this end's and outlast the point that is marked next.
        unsafe {
            sys::cuMemsetD8Async(block.address(), 0, zeros as usize, stream).to("clear GPU memory")?;
            if let Some(Walk(walk)) = &self.walk {
                sys::cuMemcpyAsync(state - walk.len, walk.address() as u64, walk.len as usize, stream)
                    .to("queue a copy")?;
            }
        }
        let cleared = side.mark()?;
        Ok(self.device.get_or_init(|| OnDevice { block, state, cleared }))
    }

    /// Keeps its device memory from being used again, because the other end may yet write to it.
    pub fn condemn(&self) {
        self.device.get().inspect(|device| device.block.condemn());
    }

    pub fn is_cleared(&self) -> bool {
        self.device.get().is_none_or(|device| device.cleared.is_reached())
    }
}

/// # Safety
/// A desk with this many partitions lies at `address` for as long as the result is used.
pub(super) unsafe fn desk_at<'a>(address: usize, partitions: usize) -> Desk<'a> {
    let marks = address + size_of::<Head>();
    let tallies = marks + partitions * size_of::<Token>();
    // SAFETY: the parts follow each other, aligned. They began as zeros, and consist of atomics alone.
    unsafe {
        Desk {
            head: &*(address as *const Head),
            marks: std::slice::from_raw_parts(marks as *const Token, partitions),
            tallies: std::slice::from_raw_parts(tallies as *const AtomicU64, partitions),
        }
    }
}
