//! What a stage's function is given.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, sys};

use super::stop::Stop;
use crate::buffer::Buffer;

/// What a stage's function returns. An error fails the run.
pub type StageResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

pub(super) type OnCpu = Arc<dyn Fn(Chunk<'_>) -> StageResult + Send + Sync>;
pub(super) type OnGpu<'a> = Box<dyn FnMut(Launch<'_>) -> StageResult + 'a>;

/// One chunk's work on a CPU. Its pieces are in the order of the graph's flows.
#[non_exhaustive]
pub struct Chunk<'a> {
    /// Its number. [`Flow::piece`](crate::topo::place::Flow::piece) says where its pieces are in their flows.
    pub index: usize,
    /// The pieces that the stage takes.
    pub inputs: Vec<&'a [u8]>,
    /// The pieces that it makes.
    pub outputs: Vec<&'a mut [u8]>,
    /// The run's flag.
    pub stop: &'a Stop,
}

impl<'a> Chunk<'a> {
    /// An input as values. It panics unless the flow's items are whole values.
    pub fn input<T: Pod>(&self, position: usize) -> &'a [T] {
        bytemuck::cast_slice(self.inputs[position])
    }

    /// An output as values. It panics unless the flow's items are whole values.
    pub fn output<T: Pod>(&mut self, position: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(self.outputs[position])
    }
}

/// One chunk's work on a GPU. Its pieces are in the order of the graph's flows.
#[non_exhaustive]
pub struct Launch<'a> {
    /// Its number. [`Flow::piece`](crate::topo::place::Flow::piece) says where its pieces are in their flows.
    pub index: usize,
    /// The stream to queue the work on.
    pub stream: &'a Arc<CudaStream>,
    /// The pieces that the stage takes, for [`Buffer::read_on`].
    pub inputs: &'a [Buffer<u8>],
    /// The pieces that it makes, for [`Buffer::write_on`].
    pub outputs: &'a [Buffer<u8>],
    /// A `const volatile unsigned*` for kernels: [`Stop::may_quit`] is true once that word is not zero. It is in host
    /// memory, so a read takes about a microsecond. After a stop, a kernel's inputs may be unfinished.
    pub quit: sys::CUdeviceptr,
}
