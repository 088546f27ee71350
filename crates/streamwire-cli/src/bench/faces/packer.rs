//! What a program does without layouts: it packs a face, and unpacks one. The kernels are kernels/faces.cu.

use std::sync::Arc;

use streamwire::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use streamwire::cudarc::nvrtc::Ptx;
use streamwire::{Buffer, Comm, CpuStream, Stream};

use crate::Result;

/// The threads of a block, along a row and across rows.
const TILE: (u32, u32) = (64, 4);

/// A square of an array of 8-byte words.
#[derive(Clone, Copy)]
pub struct Face {
    pub first: usize,
    /// From row to row, and within a row.
    pub strides: [usize; 2],
    pub side: usize,
}

impl Face {
    /// The index of each word.
    pub fn cells(self) -> impl Iterator<Item = usize> {
        let row = move |row| {
            (0..self.side).map(move |at| self.first + row * self.strides[0] + at * self.strides[1])
        };
        (0..self.side).flat_map(row)
    }
}

pub enum Packer {
    Cpu(CpuStream),
    /// With the kernels that pack and unpack.
    Cuda(Arc<CudaStream>, [CudaFunction; 2]),
}

impl Packer {
    /// Loading a module blocks while any stream of the process waits for a peer, so this comes before any transfer.
    pub fn new(comm: &Comm) -> Result<Self> {
        let Some(context) = comm.device() else { return Ok(Self::Cpu(CpuStream::new()?)) };
        let module = context.load_module(Ptx::from_src(include_str!("../../../ptx/faces.sm_70.ptx")))?;
        Ok(Self::Cuda(
            context.new_stream()?,
            [module.load_function("pack")?, module.load_function("unpack")?],
        ))
    }

    pub fn stream(&self) -> Stream<'_> {
        match self {
            Self::Cpu(stream) => stream.into(),
            Self::Cuda(stream, _) => stream.into(),
        }
    }

    /// Queues a copy out of a face of `from`, or if it `unpacks` into one of `into`.
    ///
    /// Kernels get bare pointers, so that the host spends on them only what a C program would.
    ///
    /// # Safety
    /// The face is within its array, and the other buffer is as long as the face. Both stay alive until the stream is
    /// synchronised, and until then have no use on another.
    pub unsafe fn copy(&self, face: Face, from: &Buffer<u8>, into: &Buffer<u8>, unpacks: bool) -> Result<()> {
        match self {
            Self::Cpu(stream) => stream.run((from.reads(), into.writes()), move |(from, into)| {
                let (from, into) = (from.as_chunks::<8>().0, into.as_chunks_mut::<8>().0);
                match unpacks {
                    false => face.cells().enumerate().for_each(|(packed, cell)| into[packed] = from[cell]),
                    true => face.cells().enumerate().for_each(|(packed, cell)| into[cell] = from[packed]),
                }
            })?,
            Self::Cuda(stream, kernels) => {
                let (side, pointers) = (face.side as u32, [from, into].map(|buffer| buffer.as_ptr() as u64));
                let face = [face.first, face.strides[0], face.strides[1], face.side];
                let config = LaunchConfig {
                    grid_dim: (side.div_ceil(TILE.0), side.div_ceil(TILE.1), 1),
                    block_dim: (TILE.0, TILE.1, 1),
                    shared_mem_bytes: 0,
                };
                let mut launch = stream.launch_builder(&kernels[usize::from(unpacks)]);
                // SAFETY: these are the parameters of both kernels. The rest is the caller's promise.
                unsafe { launch.arg(&pointers[0]).arg(&pointers[1]).arg(&face).launch(config) }?;
            }
        }
        Ok(())
    }
}
