//! The stencil on a CUDA stream. The kernel is kernels/jacobi.cu.

use std::sync::Arc;

use streamwire::cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use streamwire::cudarc::nvrtc::Ptx;
use streamwire::{Memory, Stream};

use super::grid::Block;
use super::solver::{Arrays, Backend};
use crate::Result;

/// The threads of a block, along x and y.
const TILE: (u32, u32) = (32, 8);

pub struct Gpu {
    stream: Arc<CudaStream>,
    sweep: CudaFunction,
}

impl Gpu {
    /// Loading a module blocks while any stream of the process waits for a peer, so this comes before any transfer.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let module = context.load_module(Ptx::from_src(include_str!("../../../ptx/jacobi.sm_70.ptx")))?;
        Ok(Self { stream: context.new_stream()?, sweep: module.load_function("sweep")? })
    }
}

impl Backend for Gpu {
    const MEMORY: Memory = Memory::Device;

    fn stream(&self) -> Stream<'_> {
        (&self.stream).into()
    }

    fn sweep(&self, block: &Block, arrays: &Arrays) -> Result<()> {
        let (size, faces) = (block.size.map(|side| side as u32), block.faces().map(|face| face.start as u64));
        // Deep columns save loads, but a small block needs shallow ones to have threads for every SM.
        let depth = (block.len() >> 18).clamp(2, 16) as u32;
        let config = LaunchConfig {
            grid_dim: (size[0].div_ceil(TILE.0), size[1].div_ceil(TILE.1), size[2].div_ceil(depth)),
            block_dim: (TILE.0, TILE.1, 1),
            shared_mem_bytes: 0,
        };
        let stream = &self.stream;
        let (field, incoming) = (arrays.field.read_on(stream)?, arrays.incoming.read_on(stream)?);
        let (next, outgoing) = (arrays.next.write_on(stream)?, arrays.outgoing.write_on(stream)?);
        let mut launch = stream.launch_builder(&self.sweep);
        launch.arg(&field).arg(&incoming).arg(&next).arg(&outgoing).arg(&size).arg(&faces).arg(&depth);
        // SAFETY: these are the kernel's parameters. It stays within arrays that were allocated for `block`, and
        // writes only the two that are lent for writing.
        unsafe { launch.launch(config) }?;
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }
}
