//! Stalls a stream of either kind until the host lets it go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cudarc::driver::{CudaStream, LaunchConfig, PushKernelArg, result, sys};

use super::{Order, Outcome, Rank, eventually};

const WORDS: usize = 1024;
const OPEN: usize = 0;
const EXPIRED: usize = 1;
const STARTED: usize = 2;
/// How long a kernel waits at a gate.
const LIMIT: Duration = Duration::from_secs(3);

/// Dropping it opens it. Its words are never freed, since freeing pinned memory waits for parked streams.
pub struct Gate(&'static [AtomicU32; WORDS]);

impl Gate {
    /// Make it before any stream is parked.
    pub fn new(rank: &Rank) -> Outcome<Self> {
        if !rank.setup.gpu() {
            return Ok(Self(Box::leak(Box::new([const { AtomicU32::new(0) }; WORDS]))));
        }
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the memory is aligned, of the array's size, zeroed before it is shared, and never freed.
        unsafe {
            let words = result::malloc_host(size_of::<[u32; WORDS]>(), flags)?.cast::<[AtomicU32; WORDS]>();
            words.write_bytes(0, 1);
            Ok(Self(&*words))
        }
    }

    /// Stalls the rank's stream of that order.
    pub fn stall(&self, rank: &Rank, order: Order) -> Outcome {
        if order == Order::Cuda {
            return self.launch(rank, &rank.gpu().stream, 1, 1);
        }
        let words = self.0;
        Ok(rank.cpu.run((), move |()| {
            words[STARTED].store(1, Ordering::SeqCst);
            let opened = eventually(|| words[OPEN].load(Ordering::SeqCst) != 0);
            words[EXPIRED].store(u32::from(!opened), Ordering::SeqCst);
        })?)
    }

    /// Takes every thread of every SM, and returns once it has them.
    pub fn hold_every_sm(&self, rank: &Rank, stream: &Arc<CudaStream>) -> Outcome {
        use sys::CUdevice_attribute as Attribute;
        let sms = stream.context().attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads =
            stream.context().attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        self.launch(rank, stream, 2 * sms as u32, threads as u32 / 2)?;
        let started = &self.0[STARTED..][..2 * sms as usize];
        let resident = || started.iter().all(|word| word.load(Ordering::SeqCst) != 0);
        assert!(eventually(resident) && self.has_held(), "the kernel's blocks were never all resident");
        Ok(())
    }

    fn launch(&self, rank: &Rank, stream: &Arc<CudaStream>, blocks: u32, threads: u32) -> Outcome {
        assert!(STARTED + blocks as usize <= WORDS);
        let shape =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        let (words, limit) = (self.0.as_ptr() as u64, LIMIT.as_nanos() as u64);
        let mut launch = stream.launch_builder(&rank.gpu().kernels.hold);
        // SAFETY: these are the kernel's parameters, and the pinned words have room for every block.
        unsafe { launch.arg(&words).arg(&limit).launch(shape) }?;
        Ok(())
    }

    /// Whether its stream has come to it.
    pub fn is_reached(&self) -> bool {
        self.0[STARTED].load(Ordering::SeqCst) != 0
    }

    fn has_held(&self) -> bool {
        self.0[EXPIRED].load(Ordering::SeqCst) == 0
    }

    /// Opens it, and asserts that nothing so far has had to wait for it to give up.
    #[track_caller]
    pub fn open(self) {
        assert!(self.has_held(), "something waited for a stalled stream");
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0[OPEN].store(1, Ordering::SeqCst);
    }
}
