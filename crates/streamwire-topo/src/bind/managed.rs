//! Binds and locates memory that CUDA has allocated for its GPUs.

use std::ops::Range;

use cudarc::driver::sys::{self, CUmem_advise, CUmem_range_attribute, CUpointer_attribute};

use super::{Policy, blocks, fill};
use crate::cuda::{self, KeepContext, refused};
use crate::error::{Error, Result};
use crate::graph::Topology;
use crate::node::{Kind, Node};

/// The driver's number for host memory, where it takes a GPU's.
const HOST: i32 = -1;
/// What the driver moves at a time.
const BLOCK: usize = 2 << 20;

/// A range of managed memory, or of plain device memory, which can only be located.
pub(super) struct Managed {
    range: Range<usize>,
    can_move: bool,
    /// The GPU that it was allocated on.
    ordinal: i32,
}

impl Managed {
    pub fn at(range: &Range<usize>) -> Result<Option<Self>> {
        if range.is_empty() || !cuda::is_loaded() {
            return Ok(None);
        }
        let mut attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let (mut kind, mut managed, mut ordinal, mut start, mut len) = (0u32, 0u32, 0i32, 0usize, 0usize);
        let mut values = [
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut len).cast(),
        ];
        // SAFETY: each value is a local that is large enough for its attribute, and any address may be asked about.
        let asked = unsafe {
            sys::cuPointerGetAttributes(5, attributes.as_mut_ptr(), values.as_mut_ptr(), range.start as u64)
        };
        // It fails if CUDA has not been started.
        if asked.result().is_err() || managed == 0 && kind != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
            return Ok(None);
        } else if range.end > start + len {
            return Err(Error::invalid(format_args!(
                "the {} bytes at {:#x} run past the end of their allocation",
                range.len(),
                range.start
            )));
        }
        Ok(Some(Self { range: range.clone(), can_move: managed != 0, ordinal }))
    }

    pub fn bind(&self, topology: &Topology, memories: &[&Node], policy: Policy, migrate: bool) -> Result<()> {
        if !self.can_move {
            return Err(Error::invalid("plain device memory stays on its GPU: allocate managed memory"));
        }
        let (_kept, failed) = (KeepContext::new(), refused("bind managed memory"));
        let (mut places, mut room, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
        for memory in memories {
            let Some(gpu) = topology.neighbours(topology.index(&memory.id)?, Kind::Gpu).next() else {
                places.push(HOST);
                room.push(usize::MAX);
                continue;
            };
            let gpu = &topology.nodes[gpu];
            let hidden = || Error::invalid(format_args!("CUDA does not see {:?} in this process", gpu.id));
            let ordinal = cuda::ordinal(gpu).ok_or_else(hidden)?;
            contexts.push(cuda::open(ordinal)?);
            places.push(ordinal);
            room.push(cudarc::driver::result::mem_get_info().map_err(failed)?.0);
        }
        let total = room.iter().fold(0usize, |total, &room| total.saturating_add(room));
        if policy == Policy::Strict && total < self.range.len() {
            return Err(Error::invalid(format_args!(
                "the memories have {total} bytes free, and the range has {}",
                self.range.len()
            )));
        }
        let parts: Vec<_> = match policy {
            Policy::Interleaved => blocks(&self.range, BLOCK).zip(places.iter().copied().cycle()).collect(),
            _ => {
                // What no GPU has room for stays on the host.
                room.push(usize::MAX);
                fill(&self.range, room.into_iter(), BLOCK)
                    .into_iter()
                    .zip(places.into_iter().chain([HOST]))
                    .collect()
            }
        };
        let _context = cuda::open(self.ordinal)?;
        let stream =
            cudarc::driver::result::stream::create(cudarc::driver::result::stream::StreamKind::NonBlocking)
                .map_err(failed)?;
        let place = |(part, place): (Range<usize>, i32)| {
            let (start, advice) = (part.start as u64, CUmem_advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION);
            // SAFETY: the part is within a managed allocation, whose contents neither call changes.
            unsafe {
                sys::cuMemAdvise(start, part.len(), advice, place).result()?;
                if migrate {
                    sys::cuMemPrefetchAsync(start, part.len(), place, stream).result()
                } else {
                    Ok(())
                }
            }
        };
        let placed = parts.into_iter().filter(|(part, _)| !part.is_empty()).try_for_each(place);
        // SAFETY: the stream is this function's own, and is not used again.
        let ended = unsafe {
            sys::cuStreamSynchronize(stream).result().and(sys::cuStreamDestroy_v2(stream).result())
        };
        placed.and(ended).map_err(failed)
    }

    /// The driver does not say which host memory has a block, so that is the one nearest to the GPU.
    pub fn locate<'a>(&self, topology: &'a Topology) -> Result<Vec<(Option<&'a Node>, Range<usize>)>> {
        let (_kept, _context) = (KeepContext::new(), cuda::open(self.ordinal)?);
        let mut known = Vec::new();
        for gpu in topology.local(Kind::Gpu) {
            let Some(ordinal) = cuda::ordinal(gpu) else { continue };
            known.extend(
                topology
                    .neighbours(topology.index(&gpu.id)?, Kind::Memory)
                    .map(|memory| (ordinal, &topology.nodes[memory])),
            );
            if ordinal == self.ordinal {
                known.extend(
                    topology
                        .host_memory(topology.index(&gpu.id)?)
                        .map(|memory| (HOST, &topology.nodes[memory])),
                );
            }
        }
        let locate = |block: Range<usize>| {
            let (mut place, which) =
                (self.ordinal, CUmem_range_attribute::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION);
            if self.can_move {
                // SAFETY: the attribute is a 32-bit number, and the block is within a managed allocation.
                unsafe {
                    sys::cuMemRangeGetAttribute(
                        (&raw mut place).cast(),
                        4,
                        which,
                        block.start as u64,
                        block.len(),
                    )
                }
                .result()
                .map_err(refused("locate managed memory"))?;
            }
            match known.iter().find(|&&(ordinal, _)| ordinal == place) {
                None if place >= HOST => Err(Error::invalid("the range is on a GPU that the graph lacks")),
                found => Ok((found.map(|&(_, memory)| memory), block)),
            }
        };
        blocks(&self.range, BLOCK).map(locate).collect()
    }
}
