//! One rank's use of its GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::capture::Relaxed;
use super::device::{Device, new_stream};
use super::kernels::{LAID_TILE, Mirror, TILE};
use super::mappings::{Export, Mappings, is_shadowed};
use super::memory::DeviceMemory;
use super::queue::Queue;
use crate::config::{Config, Engine};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::link::card::Card;
use crate::link::shared::{SLOTS, Shared};
use crate::stream::lane::Lane;
use crate::ucx::Registration;

/// A wait on a side stream holds up the work behind it, so each transfer gets an idle one while there is one.
const SIDE_STREAMS: usize = 8;
/// Ranks that are threads share their context's hardware queues. Each is allowed this many: one for its own
/// stream, one for copies that it waits for, and side streams.
const QUEUES_PER_THREAD: usize = 4;

/// How many streams, and accesses in graphs, may have a [`Counter`].
const COUNTERS: u64 = 1 << 16;

/// What waits for a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waits {
    InKernels,
    /// By stream memory operations. Where processes take turns on a GPU, a kernel that polls wastes its turn.
    InTheStream,
    /// Ranks that share a hardware queue cannot park it: the work that would release it is queued behind.
    OnTheHost,
}

impl Waits {
    /// How `own`, which has a GPU, waits in a job of `all`.
    pub fn choose(own: &Card, all: &[Card]) -> Self {
        let sharing = || all.iter().filter(|other| own.shares_gpu_with(other));
        let threads = sharing().filter(|other| other.process == own.process).count();
        let Some(gpu) = &own.gpu else { return Self::InTheStream };
        if threads > 1 && gpu.hardware_queues < QUEUES_PER_THREAD * threads {
            Self::OnTheHost
        } else if gpu.engine == Engine::NoSm || (gpu.engine == Engine::Auto && own.takes_turns(all)) {
            Self::InTheStream
        } else {
            Self::InKernels
        }
    }
}

/// A block of device memory that peers can map.
pub(crate) struct Exported {
    /// With `gpudirect`, for staging. It goes before the memory.
    pub registration: Option<Arc<Registration>>,
    pub memory: DeviceMemory,
    pub export: Arc<Export>,
}

/// Two words of device memory, of which the first is zero whenever no kernel is counting in it.
pub(crate) struct Counter {
    address: u64,
    free: Arc<Mutex<Vec<u64>>>,
}

impl Counter {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn spare(&self) -> u64 {
        self.address + 8
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.free.lock().push(self.address);
    }
}

pub(crate) struct Gpu {
    pub device: &'static Device,
    pub waits: Waits,
    pub mappings: Mappings,
    /// A mirror for each slot, then the word that kernels set when they see a failure, and then the counters.
    /// Without kernels there are none.
    pub mirrors: Option<Arc<Exported>>,
    /// Some rank is on another GPU.
    pub has_far_peers: bool,
    /// Streams tell when they come to the library's work, also if that does not wait.
    pub is_traced: bool,
    /// A call that launches a kernel returns only when all ahead of that in its stream is done.
    pub blocks_in_launches: bool,
    /// The most blocks that one launch may park.
    pub parked_blocks: u32,
    /// The one lane that may park more than a block or two.
    wide: Mutex<Option<Arc<Lane>>>,
    sides: Mutex<Sides>,
    counters_made: AtomicU64,
    free_counters: Arc<Mutex<Vec<u64>>>,
}

struct Sides {
    queues: Vec<Queue>,
    limit: usize,
    uses: usize,
}

impl Gpu {
    pub fn new(
        device: &'static Device,
        config: &Config,
        own: &Card,
        all: &[Card],
        shared: &Shared,
    ) -> Result<Self> {
        device.bind()?;
        let mappings = Mappings::new(device, config);
        let sharing = || all.iter().filter(|other| own.shares_gpu_with(other));
        let has_threads = sharing().filter(|other| other.process == own.process).count() > 1;
        let limit = if has_threads { QUEUES_PER_THREAD - 2 } else { SIDE_STREAMS };
        let mut gpu = Self {
            device,
            is_traced: config.is_traced(),
            blocks_in_launches: std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1"),
            waits: Waits::choose(own, all),
            mappings,
            mirrors: None,
            has_far_peers: all.iter().any(|other| other.gpu.is_some() && !own.shares_gpu_with(other)),
            // Four such blocks fit on an SM, so all ranks together park on at most half of the GPU.
            parked_blocks: (2 * device.info.sms / sharing().count() as u32).clamp(1, 64),
            wide: Mutex::default(),
            counters_made: AtomicU64::new(0),
            free_counters: Arc::default(),
            sides: Mutex::new(Sides { queues: Vec::new(), limit, uses: 0 }),
        };
        if config.engine != Engine::NoSm {
            let mirrors =
                gpu.allocate((SLOTS + 1) * Mirror::SIZE as usize + 16 * COUNTERS as usize, shared)?;
            mirrors.memory.clear(device.utility.0)?;
            if gpu.waits == Waits::InKernels {
                device.track_unwatched_waits()?;
            }
            // SAFETY: the stream is never destroyed.
            unsafe { sys::cuStreamSynchronize(device.utility.0) }.to("clear GPU memory")?;
            if gpu.waits == Waits::InKernels {
                shared.control().mirrors.set(mirrors.export.window(mirrors.memory.address(), 0));
            }
            gpu.mirrors = Some(Arc::new(mirrors));
        }
        shared.slots.pin()?;
        Ok(gpu)
    }

    pub fn has_kernels(&self) -> bool {
        self.mirrors.is_some()
    }

    pub fn mirror(&self, slot: u32) -> Option<Mirror> {
        self.mirrors.as_ref().map(|mirrors| Mirror(mirrors.memory.address() + u64::from(slot) * Mirror::SIZE))
    }

    pub fn failure_seen(&self) -> u64 {
        self.mirror(SLOTS as u32).map_or(0, Mirror::ready)
    }

    /// For a rank with kernels.
    pub fn counter(&self) -> Result<Counter> {
        let fresh = || {
            let index = self.counters_made.fetch_add(1, Ordering::Relaxed);
            (index < COUNTERS).then(|| self.failure_seen() + Mirror::SIZE + 16 * index)
        };
        let full = || {
            Error::new(ErrorKind::Limit, format_args!("a rank's graphs can hold {COUNTERS} puts and gets"))
        };
        let address = self.free_counters.lock().pop().or_else(fresh).ok_or_else(full)?;
        Ok(Counter { address, free: Arc::clone(&self.free_counters) })
    }

    /// Device memory that every peer can map at once.
    pub fn mappable(&self, len: usize) -> Result<DeviceMemory> {
        // Kept until the end, or the driver would offer them again.
        let mut shadowed = Vec::new();
        loop {
            let memory = DeviceMemory::new(self.device, len)?;
            if !is_shadowed(&memory.allocation) {
                return Ok(memory);
            }
            shadowed.push(memory);
        }
    }

    /// Device memory for the library's own use.
    pub fn allocate(&self, len: usize, shared: &Shared) -> Result<Exported> {
        let memory = self.mappable(len)?;
        Ok(Exported {
            registration: None,
            export: self.mappings.export_own(&memory.allocation, shared)?,
            memory,
        })
    }

    /// Fails once a kernel has crashed, after which no stream of the context runs anything.
    pub fn check_context(&self) -> Result<()> {
        self.device.bind()?;
        let _relaxed = Relaxed::new();
        // SAFETY: the stream is never destroyed.
        match unsafe { sys::cuStreamQuery(self.device.utility.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            other => other.to("go on using the GPU"),
        }
    }

    /// How many blocks share a copy of memory that is not contiguous: enough to fill the GPU, and for a long one few
    /// enough that each has much to copy for what it reads of the walks.
    pub fn blocks_to_walk(&self, len: u64) -> u64 {
        let sms = u64::from(self.device.info.sms);
        let blocks = |each, most| len.div_ceil(each).min(most);
        blocks(LAID_TILE, sms).max(blocks(TILE, 4 * sms)).max(blocks(256 << 10, u64::MAX))
    }

    pub fn may_park_widely(&self, lane: &Arc<Lane>) -> bool {
        let mut wide = self.wide.lock();
        if wide.as_ref().is_none_or(|holder| !Arc::ptr_eq(holder, lane) && holder.is_idle()) {
            *wide = Some(Arc::clone(lane));
        }
        wide.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, lane))
    }

    /// A stream of the library's. The context must be current.
    pub fn side(&self) -> Result<Queue> {
        let mut sides = self.sides.lock();
        if let Some(idle) = sides.queues.iter().find(|queue| queue.lane.is_idle()) {
            return Ok(idle.clone());
        }
        if sides.queues.len() < sides.limit {
            let spare = self.device.spare_streams.lock().pop();
            let queue = Queue::of_raw(spare.map_or_else(new_stream, Ok)?)?;
            sides.queues.push(queue.clone());
            return Ok(queue);
        }
        sides.uses += 1;
        Ok(sides.queues[sides.uses % sides.limit].clone())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let idle = self.sides.get_mut().queues.iter().filter(|queue| queue.lane.is_idle());
        self.device.spare_streams.lock().extend(idle.map(|queue| queue.stream));
    }
}
