//! The kinds of memory that messages are measured in.

use std::sync::Arc;

use clap::ValueEnum;
use serde::Serialize;
use streamwire::cudarc::driver::{CudaStream, result};
use streamwire::{Buffer, Comm, Memory};

use super::pattern::Pattern;
use crate::Result;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Allocator {
    /// The program's own: cuMemAlloc, or a Vec on the host
    Plain,
    /// cudarc's slices, from the GPU's memory pool
    Pool,
    /// The library's Comm::alloc
    Alloc,
}

impl Allocator {
    /// Device memory if there is a stream, and otherwise host memory.
    pub fn allocate(self, comm: &Comm, stream: Option<&Arc<CudaStream>>, len: usize) -> Result<Buffer<u8>> {
        // CUDA has no empty allocations.
        let len = len.max(1);
        Ok(match (self, stream) {
            (Self::Alloc, None) => comm.alloc(len, Memory::Host)?,
            (Self::Alloc, Some(_)) => comm.alloc(len, Memory::Device)?,
            (Self::Plain | Self::Pool, None) => vec![0; len].into(),
            (Self::Pool, Some(stream)) => stream.alloc_zeros::<u8>(len)?.try_into()?,
            (Self::Plain, Some(stream)) => {
                stream.context().bind_to_thread()?;
                // SAFETY: the allocation holds `len` bytes. It is left to the end of the process, so it also
                // outlives the transfers that a failed run abandons.
                unsafe { Buffer::from_raw(result::malloc_sync(len)? as *mut u8, len) }?
            }
        })
    }
}

/// `count` equal parts of `whole`.
pub fn parts(whole: &Buffer<u8>, count: usize) -> Result<Vec<Buffer<u8>>> {
    let len = whole.len() / count;
    (0..count).map(|index| Ok(whole.slice(index * len..(index + 1) * len)?)).collect()
}

pub fn fill(buffer: &Buffer<u8>, pattern: Pattern) -> Result<()> {
    if buffer.memory() == Memory::Host {
        pattern.fill(&mut buffer.write()?);
    } else if !buffer.is_empty() {
        let mut bytes = vec![0; buffer.len()];
        pattern.fill(&mut bytes);
        buffer.copy_from(&bytes)?;
    }
    Ok(())
}

/// See [`Pattern::check`].
pub fn check(buffer: &Buffer<u8>, pattern: Pattern, touches: u32) -> Result<()> {
    match buffer.memory() {
        Memory::Host => pattern.check(&buffer.read()?, touches),
        Memory::Device if buffer.is_empty() => Ok(()),
        Memory::Device => pattern.check(&buffer.to_vec()?, touches),
    }
}
