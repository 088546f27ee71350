//! Times copies to, from, within and between GPUs.

use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, result, sys};

use super::{Timing, best_of};
use crate::cuda::{self, refused};
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, LinkKind};

/// Larger than a GPU's caches.
const BYTES: usize = 256 << 20;
/// Short copies that are timed together.
const REPEATS: usize = 32;

/// A GPU's node and its ordinal.
type Gpu = (usize, i32);

/// Device memory or pinned host memory.
struct Block {
    address: u64,
    on_host: bool,
    context: Arc<CudaContext>,
}

impl Block {
    fn new(context: &Arc<CudaContext>, on_host: bool) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: the context is current. The memory is only ever copied, so its contents do not matter.
        let address = unsafe {
            if on_host { result::malloc_host(BYTES, 0)? as u64 } else { result::malloc_sync(BYTES)? }
        };
        Ok(Self { address, on_host, context: Arc::clone(context) })
    }

    /// The seconds that a copy of `bytes` takes, of `repeats` that are queued together.
    fn copy_to(&self, to: &Self, bytes: usize, repeats: usize) -> Result<f64, DriverError> {
        self.context.bind_to_thread()?;
        let stream = self.context.per_thread_stream();
        let seconds = best_of(|| {
            let copy = |_| {
                // SAFETY: both blocks are long enough, and live until the stream is synchronised.
                unsafe { sys::cuMemcpyAsync(to.address, self.address, bytes, stream.cu_stream()) }.result()
            };
            let queued = (0..repeats).try_for_each(copy);
            stream.synchronize().and(queued)
        });
        Ok(seconds? / repeats as f64)
    }

    /// The bandwidth and the latency of copies.
    fn time(&self, to: &Self) -> Result<(f64, Option<f64>), DriverError> {
        Ok((BYTES as f64 / self.copy_to(to, BYTES, 2)?, Some(self.copy_to(to, 8, REPEATS)?)))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: `new` allocated it, and every copy has finished.
        let _ = unsafe {
            if self.on_host {
                result::free_host(self.address as *mut _)
            } else {
                result::free_sync(self.address)
            }
        };
    }
}

pub(super) fn time(topology: &Topology, (gpu, ordinal): Gpu) -> Result<Vec<Timing>> {
    let memories = topology.host_memory(gpu).zip(topology.neighbours(gpu, Kind::Memory).next());
    let (host, own) = memories.ok_or_else(|| Error::invalid("it reaches no host memory"))?;
    // The pinned block then comes from the nearest memory.
    topology.pin(&[&topology.nodes[gpu].id])?;
    let context = cuda::open(ordinal)?;
    let copies = || {
        let [pinned, first, second] = [true, false, false].map(|on_host| Block::new(&context, on_host));
        let (pinned, first, second) = (pinned?, first?, second?);
        // A copy within a memory both reads and writes it.
        let within = (2.0 * BYTES as f64 / first.copy_to(&second, BYTES, 16)?, None);
        Ok([
            (host, own, (LinkKind::Pcie, true), pinned.time(&first)?),
            (own, host, (LinkKind::Pcie, false), first.time(&pinned)?),
            (gpu, own, (LinkKind::Memory, true), within),
            (own, gpu, (LinkKind::Memory, true), within),
        ])
    };
    let timing = |(from, to, link, (bandwidth, latency))| Timing { from, to, link, bandwidth, latency };
    Ok(copies().map_err(refused("time copies"))?.map(timing).into())
}

pub(super) fn time_peers(from: Gpu, to: Gpu) -> Result<Vec<Timing>> {
    let (source, target) = (cuda::open(from.1)?, cuda::open(to.1)?);
    let copies = || {
        let (theirs, ours) = (Block::new(&target, false)?, Block::new(&source, false)?);
        // SAFETY: the source's context is current, and the target's is alive.
        match unsafe { sys::cuCtxEnablePeerAccess(target.cu_ctx(), 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            status => status.result()?,
        }
        ours.time(&theirs)
    };
    let (bandwidth, latency) = copies().map_err(refused("time copies"))?;
    Ok(vec![Timing { from: from.0, to: to.0, link: (LinkKind::Nvlink, false), bandwidth, latency }])
}
