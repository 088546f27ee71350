//! A rank's CUDA streams, the suite's kernels, and device memory that the library did not allocate.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use parking_lot::Mutex;
use streamwire::{Buffer, Persistent};

use super::Outcome;

const SHAPE: LaunchConfig = LaunchConfig { grid_dim: (8, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

#[derive(Clone)]
pub struct Kernels {
    pub hold: CudaFunction,
    fill: CudaFunction,
    verify: CudaFunction,
    fill_next: CudaFunction,
    verify_next: CudaFunction,
    pub produce: CudaFunction,
    pub consume: CudaFunction,
    pub mark_two: CudaFunction,
    pub use_region: CudaFunction,
}

impl Kernels {
    pub fn load(context: &Arc<CudaContext>) -> Outcome<Self> {
        let module = context.load_module(Ptx::from_src(include_str!("../ptx/testing.sm_70.ptx")))?;
        let load = |name| module.load_function(name);
        Ok(Self {
            hold: load("hold")?,
            fill: load("fill")?,
            verify: load("verify")?,
            fill_next: load("fill_next")?,
            verify_next: load("verify_next")?,
            produce: load("produce")?,
            consume: load("consume")?,
            mark_two: load("mark_two")?,
            use_region: load("use_region")?,
        })
    }

    /// Queues a kernel that writes a pattern after `delay`.
    pub fn fill(&self, stream: &Arc<CudaStream>, buffer: &Buffer<u8>, seed: u32, delay: Duration) -> Outcome {
        let (data, len, delay) = (buffer.write_on(stream)?, buffer.len() as u64, delay.as_nanos() as u64);
        let mut launch = stream.launch_builder(&self.fill);
        // SAFETY: these are the kernel's parameters, and it stays within `len` bytes.
        unsafe { launch.arg(&data).arg(&len).arg(&seed).arg(&delay).launch(SHAPE) }?;
        Ok(())
    }

    /// Queues a kernel that, after `delay`, adds the number of bytes that are not the pattern's to `wrong`.
    pub fn verify(
        &self,
        stream: &Arc<CudaStream>,
        buffer: &Buffer<u8>,
        seed: u32,
        delay: Duration,
        wrong: &Buffer<u32>,
    ) -> Outcome {
        let (data, len, delay) = (buffer.read_on(stream)?, buffer.len() as u64, delay.as_nanos() as u64);
        assert!(!wrong.is_empty());
        let (wrong, mut launch) = (wrong.write_on(stream)?, stream.launch_builder(&self.verify));
        // SAFETY: these are the kernel's parameters, and it stays within `len` bytes and one counter.
        unsafe { launch.arg(&data).arg(&len).arg(&seed).arg(&delay).arg(&wrong).launch(SHAPE) }?;
        Ok(())
    }

    /// Queues a kernel that counts up `tally[0]`, and then writes the pattern of that seed, or else adds the bytes that
    /// differ from it to `tally[1]`.
    pub fn step(
        &self,
        stream: &Arc<CudaStream>,
        buffer: &Buffer<u8>,
        writes: bool,
        tally: &Buffer<u32>,
    ) -> Outcome {
        assert!(tally.len() >= 2);
        let data = if writes { buffer.write_on(stream) } else { buffer.read_on(stream) }?;
        let (len, tally) = (buffer.len() as u64, tally.write_on(stream)?);
        let mut launch = stream.launch_builder(if writes { &self.fill_next } else { &self.verify_next });
        // SAFETY: these are the kernel's parameters, and it stays within `len` bytes and two counters.
        unsafe {
            launch.arg(&data).arg(&len).arg(&tally).launch(LaunchConfig { grid_dim: (1, 1, 1), ..SHAPE })
        }?;
        Ok(())
    }
}

type Lasting = (Arc<CudaStream>, Arc<CudaStream>, Kernels);

/// By rank, for the life of the process: streams that came and went would end up sharing hardware queues.
static LASTING: Mutex<BTreeMap<usize, Lasting>> = Mutex::new(BTreeMap::new());

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub second_stream: Arc<CudaStream>,
    pub kernels: Kernels,
    raw: Mutex<Vec<u64>>,
}

impl Gpu {
    pub fn new(context: &Arc<CudaContext>, rank: usize) -> Outcome<Self> {
        context.bind_to_thread()?;
        let (stream, second_stream, kernels) = match LASTING.lock().entry(rank) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                entry.insert((context.new_stream()?, context.new_stream()?, Kernels::load(context)?)).clone()
            }
        };
        Ok(Self { context: Arc::clone(context), stream, second_stream, kernels, raw: Mutex::default() })
    }

    /// Queues one of the kernels that take a request, between its start and its wait.
    pub fn on_partitions(
        &self,
        kernel: &CudaFunction,
        request: &Persistent,
        (width, seed): (u32, u32),
        tally: &Buffer<u32>,
    ) -> Outcome {
        assert!(tally.len() >= 3 && [1, 32, 256].contains(&width));
        let (handle, tally) = (request.device_handle()?, tally.write_on(&self.stream)?);
        let mut launch = self.stream.launch_builder(kernel);
        // SAFETY: these are the kernel's parameters, and it stays within the request's buffer and three counters.
        unsafe { launch.arg(&handle).arg(&width).arg(&seed).arg(&tally).launch(SHAPE) }?;
        Ok(())
    }

    /// Part of an allocation of `cuMemAlloc`'s, at an odd offset. It lasts until the case is over.
    pub fn raw(&self, len: usize) -> Outcome<Buffer<u8>> {
        const OFFSET: usize = 259;
        self.context.bind_to_thread()?;
        // SAFETY: the context is current.
        let address = unsafe { result::malloc_sync(OFFSET + len + 1) }?;
        self.raw.lock().push(address);
        // SAFETY: the range is within the allocation, which is freed after the communicator is closed.
        Ok(unsafe { Buffer::from_raw((address as usize + OFFSET) as *mut u8, len) }?)
    }

    /// Runs `body` on a whole allocation of `cuMemAlloc`'s, and frees it. `body` finishes all that it starts.
    pub fn with_allocation<T>(&self, len: usize, body: impl FnOnce(&Buffer<u8>) -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the context has been current since `new`.
        let address = unsafe { result::malloc_sync(len) }?;
        // SAFETY: it is the whole allocation, which outlives the buffer's operations.
        let value = body(&unsafe { Buffer::from_raw(address as *mut u8, len) }?)?;
        // SAFETY: nothing uses it any more.
        unsafe { result::free_sync(address) }?;
        Ok(value)
    }

    pub fn free_raw_memory(&self) -> Outcome {
        // SAFETY: the case is over, and each address is freed once.
        Ok(self.raw.lock().drain(..).try_for_each(|address| unsafe { result::free_sync(address) })?)
    }
}
