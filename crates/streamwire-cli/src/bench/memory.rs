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

/// Device memory is written and checked in pieces that the host's cache holds.
const PIECE: usize = 4 << 20;

/// Each with the index of its first word.
fn pieces(buffer: &Buffer<u8>) -> impl Iterator<Item = (usize, streamwire::Result<Buffer<u8>>)> {
    let piece = |start| (start / 8, buffer.slice(start..buffer.len().min(start + PIECE)));
    (0..buffer.len()).step_by(PIECE).map(piece)
}

/// Shows `visit` a copy of each piece, with the index of its first word.
pub fn scan(buffer: &Buffer<u8>, mut visit: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
    pieces(buffer).try_for_each(|(first, piece)| visit(first, &mut piece?.to_vec()?))
}

pub fn fill(buffer: &Buffer<u8>, pattern: Pattern) -> Result<()> {
    if buffer.memory() == Memory::Host {
        pattern.fill(&mut buffer.write()?);
        return Ok(());
    }
    pieces(buffer).try_for_each(|(first, piece)| {
        let piece = piece?;
        let mut bytes = vec![0; piece.len()];
        pattern.fill_from(first, &mut bytes);
        Ok(piece.copy_from(&bytes)?)
    })
}

/// See [`Pattern::check`].
pub fn check(buffer: &Buffer<u8>, pattern: Pattern, touches: u32) -> Result<()> {
    match buffer.memory() {
        Memory::Host => pattern.check(&buffer.read()?, touches),
        Memory::Device => scan(buffer, |first, bytes| pattern.check_from(first, bytes, touches)),
    }
}
